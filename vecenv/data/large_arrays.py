"""The large arrays in a pool's factories: written once, and mapped copy-on-write by each env, as after a fork."""

from __future__ import annotations

import mmap
import pickle
from typing import BinaryIO, NamedTuple

import numpy as np

from vecenv.system.trees import system

_LARGE = 1 << 20  # bytes


class Place(NamedTuple):
    """Where one large array lies in the file."""

    path: str
    offset: int
    size: int

    def map(self) -> memoryview:
        return system.map_privately(*self)


class LargeArrays:
    """For workers on this machine. They can be mapped until `close`."""

    def __init__(self) -> None:
        self._file: BinaryIO | None = None
        # By address and size. Holding the buffer keeps another from getting that address.
        self._known: dict[tuple[int, int], tuple[memoryview, Place]] = {}

    def add(self, buffer: pickle.PickleBuffer) -> Place | None:
        """`None` for one that is to go in the pickle."""
        data = buffer.raw()
        if data.nbytes < _LARGE:
            return None
        key = np.frombuffer(data, np.uint8).ctypes.data, data.nbytes
        if key not in self._known:
            if self._file is None:
                self._file, self._path = system.scratch_file()
            offset = self._file.seek(-self._file.tell() % mmap.PAGESIZE, 1)
            with open(self._file.fileno(), "wb", closefd=False) as whole_writes:
                whole_writes.write(data)
            self._known[key] = data, Place(self._path, offset, data.nbytes)
        return self._known[key][1]

    def forget_originals(self) -> None:
        self._known.clear()

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
