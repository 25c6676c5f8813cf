"""Telling whether an env's call has mostly waited, as for a server."""

from __future__ import annotations

import sys
from time import perf_counter, process_time

import psutil

_SHORTEST = 0.002  # seconds; beside a shorter wait, a process of its own would cost more than it saves
_MOST_BUSY = 0.25


def _counts() -> tuple[int, int]:
    """How often this process has gone to sleep, and how often for a disk."""
    if sys.platform == "win32":  # which tells neither
        return 0, 0
    import resource

    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_nvcsw, usage.ru_majflt + usage.ru_inblock


class IdleWatch:
    """It counts from when it is made."""

    def __init__(self) -> None:
        self._sleeps, self._reads = _counts()
        self._busy = process_time()
        self._began = perf_counter()

    def has_mostly_waited(self) -> bool:
        """Waits for a core or for a cold file do not count."""
        seconds = perf_counter() - self._began
        busy = process_time() - self._busy
        sleeps, reads = _counts()
        has_slept = sleeps > self._sleeps and reads == self._reads
        return has_slept and seconds >= _SHORTEST and busy <= _MOST_BUSY * seconds


def own_size() -> int:
    """The bytes that a further worker like this one would take."""
    return psutil.Process().memory_full_info().uss
