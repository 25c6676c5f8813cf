"""A run's events: in memory, in the logger, and in `events.jsonl`."""

from __future__ import annotations

import dataclasses
import json
import logging
from collections import deque

from vecenv.log_folder import EVENTS, EVENTS_FORMAT, LogFolder
from vecenv.records import Event

logger = logging.getLogger("vecenv")


class EventLog:
    """Events and warnings wait here until the caller's thread logs them."""

    def __init__(self, folder: LogFolder) -> None:
        self.run = folder.run
        self.events: deque[Event] = deque(maxlen=1000)
        self._file = folder.path and folder.path / EVENTS
        self._unlogged: deque[tuple[int, str]] = deque()
        self._warned_of: set[str] = set()

    def add(self, event: Event, is_raised: bool) -> None:
        """One that `is_raised` reaches the caller as an error, and so needs no warning."""
        self.events.append(event)
        level = logging.INFO if is_raised or event.kind == "recycle" else logging.WARNING
        self._unlogged.append((level, event.message))
        if self._file is not None:
            try:
                with self._file.open("a", encoding="utf-8") as file:
                    file.write(json.dumps({"format": EVENTS_FORMAT, **dataclasses.asdict(event)}) + "\n")
            except OSError as error:  # a full disk must not end the run
                self.warn(f"Could not write to {self._file}: {error}")

    def warn(self, message: str) -> None:
        self._unlogged.append((logging.WARNING, message))

    def warn_once(self, message: str, subject: str | None = None) -> None:
        if (subject or message) not in self._warned_of:
            self._warned_of.add(subject or message)
            self.warn(message)

    def flush(self) -> None:
        """Log from the caller's own thread, where its handlers expect to run."""
        while self._unlogged:
            level, message = self._unlogged.popleft()
            logger.log(level, "%s", message)
