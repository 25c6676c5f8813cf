"""The pipes through which workers print, read without blocking."""

from __future__ import annotations

import os
import selectors
import sys
from collections.abc import Callable
from typing import NamedTuple

_CHUNK = 1 << 16
_MOST_CHUNKS = 32  # at once: a writer that is still alive may never stop

if sys.platform == "win32":
    import _winapi
    import msvcrt

    _SELECTABLE = False

    def open_pipe() -> tuple[int, int]:
        """Large enough for what a worker prints between two polls."""
        reading, writing = _winapi.CreatePipe(None, _CHUNK * _MOST_CHUNKS)
        return msvcrt.open_osfhandle(reading, os.O_NOINHERIT), msvcrt.open_osfhandle(writing, os.O_NOINHERIT)

    def _read(pipe: int) -> bytes:
        try:
            waiting = _winapi.PeekNamedPipe(msvcrt.get_osfhandle(pipe))[0]
        except BrokenPipeError:
            return b""
        if not waiting:
            raise BlockingIOError
        return os.read(pipe, _CHUNK)

else:
    _SELECTABLE = True

    def open_pipe() -> tuple[int, int]:
        reading, writing = os.pipe()
        os.set_blocking(reading, False)
        return reading, writing

    def _read(pipe: int) -> bytes:
        return os.read(pipe, _CHUNK)


class _Pipe(NamedTuple):
    """One pipe that is being read."""

    launch: int
    take: Callable[[bytes], None]


class Pipes:
    """The output pipes of all workers."""

    def __init__(self, selector: selectors.BaseSelector) -> None:
        self._selector = selector
        self._readers: dict[int, _Pipe] = {}

    def watch(self, pipe: int, launch: int, take: Callable[[bytes], None]) -> None:
        self._readers[pipe] = _Pipe(launch, take)
        if _SELECTABLE:
            self._selector.register(pipe, selectors.EVENT_READ, lambda: self._pass_on(pipe))

    def poll(self) -> None:
        """Read those that the selector cannot watch."""
        for pipe in () if _SELECTABLE else list(self._readers):
            self._drain(pipe)

    def drain(self, launch: int) -> None:
        for pipe in self._of(launch):
            self._drain(pipe)

    def close(self, launch: int) -> None:
        for pipe in self._of(launch):
            self._close(pipe)

    def _of(self, launch: int) -> list[int]:
        return [pipe for pipe, reader in self._readers.items() if reader.launch == launch]

    def _drain(self, pipe: int) -> None:
        for _ in range(_MOST_CHUNKS):
            if not self._pass_on(pipe):
                break

    def _pass_on(self, pipe: int) -> bool:
        """Returns whether there may be more."""
        if pipe not in self._readers:  # closed since the selector named it
            return False
        try:
            data = _read(pipe)
        except BlockingIOError:
            return False
        if data:
            self._readers[pipe].take(data)
        else:
            self._close(pipe)
        return bool(data)

    def _close(self, pipe: int) -> None:
        del self._readers[pipe]
        if _SELECTABLE:
            self._selector.unregister(pipe)
        os.close(pipe)
