"""Noticing that an env's package has been upgraded, since a new worker would load the new code."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path

from vecenv.data.text import LINE_LIMIT, plain_text


def _digest(path: str) -> bytes | None:
    try:
        return hashlib.sha256(Path(path).read_bytes()).digest()
    except OSError:  # deleted, or on another machine
        return None


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return status.st_ctime_ns, status.st_size


class InstalledFiles:
    """The user's own modules need no watching: workers get those as they were."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._first: dict[str, tuple[tuple[int, int] | None, bytes | None]] = {}

    def add(self, paths: Iterable[str]) -> None:
        for path in paths:
            if path not in self._first:
                self._first[path] = _stamp(path), _digest(path)

    def changes(self) -> str:
        """A sentence for an event's message, or nothing. Each new one is also a warning."""
        changed = [
            path
            for path, (stamp, digest) in self._first.items()
            if _stamp(path) != stamp and _digest(path) != digest
        ]
        if not changed:
            return ""
        names = plain_text(", ".join(changed), LINE_LIMIT)
        text = f"The env's installed code has changed since the pool started ({names}), and new workers run the new code."
        self._warn(f"{text} To have one env in the pool, undo that change or start the run again.")
        return f". {text}"
