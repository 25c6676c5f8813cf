"""Workers' output: the last lines for error messages, and the rest to a log or the terminal."""

from __future__ import annotations

import contextlib
import os
import select
import stat
import sys
import threading
import time
from pathlib import Path
from typing import Protocol

LOG_SIZE = 8 << 20
_TAIL_BYTES, _TAIL_LINES = 4000, 20
_LAST_WAIT = 0.25  # seconds


class Sink(Protocol):
    """Where a worker's output goes."""

    def write(self, data: bytes) -> None: ...


class Tail:
    """The last lines that a worker has printed."""

    def __init__(self) -> None:
        self._data = b""

    def write(self, data: bytes) -> None:
        self._data = (self._data + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]

    def __str__(self) -> str:
        return "\n".join(self._data.decode(errors="replace").splitlines()[-_TAIL_LINES:])


class WorkerLogs:
    """A run's files for its workers' output, which outlast their launches."""

    def __init__(self, folder: str, name: str, run: str) -> None:
        """`name` has a `{}` for the worker's index."""
        self._folder, self._name, self._run = folder, name, run
        self._files: dict[int, LogFile] = {}

    def of(self, worker: int) -> LogFile:
        if worker not in self._files:
            self._files[worker] = LogFile(Path(self._folder, self._name.format(worker)), self._run)
        return self._files[worker]


class LogFile:
    """Keeps the newest output in `path`, and what came before it in `path.1`."""

    def __init__(self, path: Path, run: str) -> None:
        self._path, self._heading = path, b""
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            if path.stat().st_size:  # an earlier run's
                self._heading = f"\n[vecenv: the output of run {run} follows]\n".encode()

    def write(self, data: bytes) -> None:
        # A full disk must not take the run along.
        with contextlib.suppress(OSError):
            with self._path.open("ab") as file:
                file.write(self._heading + data)
                full = file.tell() >= LOG_SIZE
            self._heading = b""
            if full:
                self._path.replace(f"{self._path}.1")


class Terminal:
    """Standard output or error. A reader that stalls loses output, and never stalls the supervisor."""

    def __init__(self, fd: int) -> None:
        self.backlog = bytearray()
        self._fd = fd
        self._dropping = False
        self._writer = threading.Thread()  # only for Windows
        self._may_block = False
        with contextlib.suppress(OSError):
            self._may_block = not stat.S_ISREG(os.fstat(fd).st_mode)

    def write(self, data: bytes) -> None:
        if len(self.backlog) < LOG_SIZE:
            self.backlog += data
            self._dropping = False
        elif not self._dropping:
            self.backlog += b"\n[vecenv: worker output was dropped here, since nothing was reading it]\n"
            self._dropping = True
        self.flush()

    def finish(self) -> None:
        """Give a reader that is behind a moment to take the rest."""
        deadline = time.monotonic() + _LAST_WAIT
        while (self.backlog or self._writer.is_alive()) and time.monotonic() < deadline:
            time.sleep(0.001)
            self.flush()

    if sys.platform == "win32":  # where there is no asking whether a write would block

        def flush(self) -> None:
            if self.backlog and not self._writer.is_alive():
                self._writer = threading.Thread(target=self._write_all, args=[self.backlog], daemon=True)
                self.backlog = bytearray()
                self._writer.start()
                self._writer.join(0.05)

        def _write_all(self, data: bytes) -> None:
            # A file object, unlike `os.write`, decodes UTF-8 for a console.
            with contextlib.suppress(OSError), open(self._fd, "wb", closefd=False) as stream:
                stream.write(data)

    else:

        def flush(self) -> None:
            try:
                while self.backlog:
                    if self._may_block and not select.select([], [self._fd], [], 0)[1]:
                        return
                    size = select.PIPE_BUF if self._may_block else len(self.backlog)
                    del self.backlog[: os.write(self._fd, self.backlog[:size])]
            except BlockingIOError:
                pass
            except OSError:
                self.backlog.clear()
