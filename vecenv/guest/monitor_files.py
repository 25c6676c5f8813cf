"""The file of SB3's `Monitor`, which it empties as it is built, before anything outside the factory can reach it."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vecenv.guest.imports import wrap_imports
from vecenv.guest.layers import field

_MODULE = "stable_baselines3.common.monitor"
_ENDING = "monitor.csv"
_SET_ASIDE = ".earlier"
_HEADER_LINES = 2


@contextlib.contextmanager
def sparing_monitor_files(appends: bool) -> Iterator[None]:
    """Monitors that are built in this block append to their files, or else set the rows there aside."""
    originals: dict[Any, Any] = {}

    def patch() -> None:
        writer: Any = getattr(sys.modules.get(_MODULE), "ResultsWriter", None)
        if writer is not None and writer not in originals:
            originals[writer] = writer.__init__
            writer.__init__ = functools.partialmethod(_open_file, writer.__init__, appends)

    @contextlib.contextmanager
    def patching_after(name: str) -> Iterator[None]:
        yield
        if name == _MODULE:
            patch()

    undo = wrap_imports(patching_after)
    try:
        patch()
        yield
    finally:
        undo()
        for writer, original in originals.items():
            writer.__init__ = original


def _open_file(writer: Any, original: Any, appends: bool, *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(original).bind(writer, *args, **kwargs).arguments
    original(**{**given, "override_existing": False})
    if not given.get("override_existing", True) or (appends and writer.file_handler.tell()):
        return
    writer.close()
    path = writer.file_handler.name
    with open(path, "rb") as file:
        has_rows = any(number >= _HEADER_LINES for number, _ in enumerate(file))
    if has_rows:
        os.replace(path, path + _SET_ASIDE)
    original(**given)


def _file_of(monitor: Any) -> Any:
    return getattr(field(monitor, "results_writer"), "file_handler", None)


def file_size(monitor: Any) -> int:
    file = _file_of(monitor)
    return 0 if file is None else os.fstat(file.fileno()).st_size


class MutedMonitor:
    """In a replay it writes nothing. Afterwards it leaves out the rows that the earlier instance got to write."""

    def __init__(self, monitor: Any, size_at_start: int) -> None:
        self._is_muted = True
        self._written: collections.deque[list[str]] = collections.deque()  # each return and length
        file = _file_of(monitor)
        if file is None:
            return
        with open(file.name, "rb") as same:
            same.seek(size_at_start)
            self._written.extend(line.decode(errors="replace").split(",")[:2] for line in same)
        self._write_row = monitor.results_writer.write_row
        monitor.results_writer.write_row = self._write_if_new

    def unmute(self) -> None:
        self._is_muted = False

    def _write_if_new(self, row: dict[str, Any]) -> None:
        if self._written and self._written.popleft() == [str(row["r"]), str(row["l"])]:
            return
        self._written.clear()
        if not self._is_muted:
            self._write_row(row)


def recover_rows(monitor: Any) -> None:
    """Put back the rows that were set aside, if they are of the run whose statistics it has been given."""
    file = _file_of(monitor)
    if file is None or not file.name.endswith(_ENDING):
        return
    earlier = Path(file.name + _SET_ASIDE)
    try:
        text = earlier.read_bytes()
        began = json.loads(text.partition(b"\n")[0][1:])["t_start"]
    except (OSError, ValueError, LookupError):
        return
    if began != monitor.t_start:
        return
    rows = Path(file.name).read_bytes().splitlines(keepends=True)[_HEADER_LINES:]
    file.seek(0)
    file.truncate()
    file.buffer.write(text + b"".join(rows))
    file.flush()
    earlier.unlink()
