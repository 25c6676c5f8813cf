"""Everything that the commands print. Text from an env stays text: no markup, no escape codes."""

from __future__ import annotations

import contextlib
import json
import logging
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from vecenv.data.text import escaped

REPORT_FORMAT = 1
Report = dict[str, Any]

errors = Console(stderr=True, highlight=False)


def text(value: Any) -> Text:
    return Text(escaped(str(value)))


def say(message: Any) -> None:
    Console(highlight=False).print(
        text(message) if isinstance(message, str) else message, soft_wrap=isinstance(message, str)
    )


def note(message: str) -> None:
    errors.print(text(message), soft_wrap=True)


def table(title: str, headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> Table:
    result = Table(title=text(title), title_justify="left", box=box.SIMPLE_HEAD, show_header=any(headers))
    for header in headers:
        result.add_column(header, overflow="fold")
    for row in rows:
        result.add_row(*map(text, row))
    return result


class LogHandler(logging.Handler):
    """Prints the pool's warnings as text."""

    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


@contextlib.contextmanager
def reporting(as_json: bool, show: Callable[[Report], None]) -> Iterator[Report]:
    """Yields a report to fill, and then prints it."""
    report: Report = {"format": REPORT_FORMAT}
    with _stdout_to_stderr() if as_json else contextlib.nullcontext():
        yield report
    if as_json:
        print(json.dumps(_finite(report)), flush=True)
        # What a library prints at exit must not follow the object.
        os.dup2(2, 1)
    else:
        show(report)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """By descriptor, since envs print from C and from other processes."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
