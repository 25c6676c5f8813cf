"""A run's events: in memory, in the logger, and in `events.jsonl`."""

from __future__ import annotations

import dataclasses
import json
import logging
import time
from collections import deque
from collections.abc import Hashable

from vecenv.log_folder import EVENTS, EVENTS_FORMAT, LogFolder
from vecenv.pool.recovery.failures import name_envs
from vecenv.records import Event

logger = logging.getLogger("vecenv")
KEPT_EVENTS = 1000


class OpenEvent:
    """An event that waits until it is known which of its envs have gone on."""

    def __init__(self, event: Event, doubted: int | None = None) -> None:
        """If the env that is `doubted` is not resumed, this was an earlier failure over again, and no event."""
        self.event = event
        self.doubted = doubted
        self.opened_at = time.perf_counter()
        self.awaited: set[Hashable] = set()  # envs, and a process that has yet to end
        self.reasons: dict[int, str | None] = {}  # by env; `None` for one that was resumed

    def conclude(self, env: int, reason: str | None) -> None:
        self.awaited.discard(env)
        self.reasons[env] = reason

    def outcome(self) -> Event:
        by_reason: dict[str | None, list[int]] = {}
        unknown = {env: "its replay is under way" for env in self.awaited if isinstance(env, int)}
        for env, reason in sorted({**self.reasons, **unknown}.items()):
            by_reason.setdefault(reason, []).append(env)
        resumed = tuple(by_reason.pop(None, ()))
        if len(by_reason) == 1 and not resumed:
            reasons = [str(reason) for reason in by_reason]
        else:
            reasons = [f"{name_envs(env_ids)}: {reason}" for reason, env_ids in by_reason.items()]
        env_ids = tuple(sorted({*self.event.env_ids, *self.reasons}))
        not_resumed = "; ".join(reasons[:8]) or None
        return dataclasses.replace(self.event, env_ids=env_ids, resumed=resumed, not_resumed=not_resumed)


class EventLog:
    """Events and warnings wait here until the caller's thread logs them."""

    def __init__(self, folder: LogFolder) -> None:
        self.run = folder.run
        self.events: deque[Event] = deque(maxlen=KEPT_EVENTS)
        self._file = folder.path and folder.path / EVENTS
        self._unlogged: deque[tuple[int, str]] = deque()
        self._warned_of: set[str] = set()

    def announce(self, event: Event, is_raised: bool) -> None:
        """One that `is_raised` reaches the caller as an error, and so needs no warning."""
        level = logging.INFO if is_raised or event.kind == "recycle" else logging.WARNING
        self._unlogged.append((level, event.message))

    def add(self, event: Event) -> None:
        self.events.append(event)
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
