"""Blocks of memory, private or shared, and the limits that can refuse them."""

from __future__ import annotations

import errno
import mmap
import os
from typing import Any

import numpy as np

from vecenv.errors import InsufficientMemoryError
from vecenv.sizes import format_size
from vecenv.system.trees import system

_CACHE_LINE = 64
# The type and shape of each array in a block.
Layout = list[tuple[Any, tuple[int, ...]]]


def _padded_size(dtype: Any, shape: tuple[int, ...]) -> int:
    size = np.dtype(dtype).itemsize
    for length in shape:
        size *= length
    return -(-size // _CACHE_LINE) * _CACHE_LINE


def size_of(layout: Layout) -> int:
    return max(_CACHE_LINE, sum(_padded_size(*entry) for entry in layout))


class Block:
    """Arrays in one mapping, each on cache lines of its own. Pages take memory only once they are written."""

    def __init__(self, layout: Layout, *, shared: bool = False, fd: int | None = None) -> None:
        """A `shared` block is a new file. With `fd`, which it then owns, it is another process's."""
        self.fd = fd
        size = size_of(layout)
        try:
            if shared:
                self.fd = system.memory_file("vecenv-buffers")
                os.ftruncate(self.fd, size)
            source, access = (-1, mmap.ACCESS_COPY) if self.fd is None else (self.fd, mmap.ACCESS_WRITE)
            memory = mmap.mmap(source, size, access=access)
        except OSError as error:
            if error.errno not in (errno.EFBIG, errno.ENOMEM):
                raise
            limit = "ulimit -f" if error.errno == errno.EFBIG else "ulimit -v"
            raise InsufficientMemoryError(
                f"The system refused {format_size(size)} for the envs' buffers ({error.strerror}). "
                f"Check `{limit}`, or use fewer envs."
            ) from None
        self.memory = np.ndarray(size, np.uint8, memory)
        self.arrays: list[np.ndarray] = []
        offset = 0
        for dtype, shape in layout:
            self.arrays.append(np.ndarray(shape, dtype, memory, offset))
            offset += _padded_size(dtype, shape)

    def __del__(self) -> None:
        if self.fd is not None:
            os.close(self.fd)


def limits_in_force() -> list[str]:
    """The limits on size that this process and its children run under."""
    if os.name == "nt":
        return []
    import resource

    known = {"-v": resource.RLIMIT_AS, "-d": resource.RLIMIT_DATA, "-f": resource.RLIMIT_FSIZE}
    sizes = {flag: resource.getrlimit(kind)[0] for flag, kind in known.items()}
    return [
        f"`ulimit {flag}` is {format_size(size)}"
        for flag, size in sizes.items()
        if size != resource.RLIM_INFINITY
    ]
