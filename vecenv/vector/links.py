"""Copying arrays to a device."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

_PORTABLE = 1  # the memory counts as pinned for every GPU
_SMALL = 1 << 16  # bytes that CUDA takes from any memory without waiting
# By address. Were such memory unmapped, CUDA would read its old pages for whatever is mapped there next.
_REGISTERED: dict[int, np.ndarray] = {}


class Link:
    """For any device. A copy has ended when `upload` returns."""

    def __init__(self, device: Any) -> None:
        import torch

        self._torch = torch
        self._device = device

    def pin(self, memory: np.ndarray) -> None:
        pass

    def unpin(self) -> None:
        pass

    def upload(self, array: np.ndarray) -> Any:
        """The array must not change before `wait` has returned."""
        return self._torch.from_numpy(array).to(self._device, copy=True)

    def wait(self) -> None:
        pass


class CudaLink(Link):
    """The GPU reads the workers' memory itself. Other large arrays are staged in torch's pinned memory."""

    _pinned: np.ndarray | None = None

    def pin(self, memory: np.ndarray) -> None:
        self._owner = os.getpid()
        if self._try("cudaHostRegister", memory.ctypes.data, memory.nbytes, _PORTABLE):
            _REGISTERED[memory.ctypes.data] = memory
            self._pinned = memory

    def unpin(self) -> None:
        memory, self._pinned = self._pinned, None
        if memory is None or os.getpid() != self._owner:  # a fork cannot use CUDA
            return
        if self._try("cudaHostUnregister", memory.ctypes.data):
            del _REGISTERED[memory.ctypes.data]

    def _try(self, name: str, *arguments: int) -> bool:
        """CUDA keeps a thread's last error, and torch would raise it later. So another thread calls."""

        def call() -> bool:
            self._torch.cuda.set_device(self._device)
            return not int(getattr(self._torch.cuda.cudart(), name)(*arguments))

        try:
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(call).result()
        except (RuntimeError, AttributeError):  # no such call, or no new thread, as at the interpreter's exit
            return False

    def upload(self, array: np.ndarray) -> Any:
        source = self._torch.from_numpy(array)
        if array.nbytes > _SMALL and (self._pinned is None or not np.may_share_memory(array, self._pinned)):
            source = source.pin_memory()
        return source.to(self._device, non_blocking=True)

    def wait(self) -> None:
        self._torch.cuda.current_stream(self._device).synchronize()


class MpsLink(Link):
    """Apple's GPUs have no float64."""

    def upload(self, array: np.ndarray) -> Any:
        return super().upload(array.astype(np.float32) if array.dtype == np.float64 else array)


_LINKS = {"cuda": CudaLink, "mps": MpsLink}


def link_to(device: Any) -> Link:
    return _LINKS.get(device.type, Link)(device)
