"""Telling whether an env's call has mostly waited, as for a server."""

from __future__ import annotations

import sys
from collections.abc import Callable
from time import perf_counter, process_time

from vecenv.system.trees import system
from vecenv.transport import messages as m
from vecenv.worker.driver import EnvDriver
from vecenv.worker.host import Host
from vecenv.worker.reporter import Reporter

_SHORTEST = 0.002  # seconds; beside a shorter wait, a process of its own would cost more than it saves
_MOST_BUSY = 1 / 3


def _counts() -> tuple[int, int]:
    """How often this process has gone to sleep, and how often for a disk."""
    if sys.platform == "win32":  # which tells neither
        return 0, 0
    import resource

    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_nvcsw, usage.ru_majflt + usage.ru_inblock


def _clock() -> float:
    """It stands still while this thread waits for a core."""
    return perf_counter() - system.waited_for_a_core()


class IdleWatch:
    """It counts from when it is made."""

    def __init__(self) -> None:
        self._sleeps, self._reads = _counts()
        self._busy = process_time()
        self._began = _clock()

    def verdict(self) -> bool | None:
        """Whether it has mostly waited. `None` if it has slept, but also read a disk or computed."""
        seconds = _clock() - self._began
        busy = process_time() - self._busy
        sleeps, reads = _counts()
        if sleeps == self._sleeps or seconds - busy < _SHORTEST:
            return False
        return (reads == self._reads and busy <= _MOST_BUSY * seconds) or None


class IdleProbe:
    """A worker's part in a move: see `pool/recovery/moves.py`."""

    def __init__(self, host: Host, driver: EnvDriver, reporter: Reporter) -> None:
        self._host = host
        self._driver = driver
        self._reporter = reporter
        self._has_waited: bool | None = None
        self._timed: m.Timed | None = None

    def size_if_idle(self, has_waited: bool | None) -> int | None:
        """Async envs need no further workers, and a call that has failed shows nothing."""
        is_idle = has_waited and self._host.awaiter is None and not self._reporter.unproven
        return self._host.size_with_one_env if is_idle else None

    def _watch(self, step: Callable[[], bool]) -> bool:
        """The env's own part, since the worker has much to do around a first step."""
        self._driver.around_step = None
        watch = IdleWatch()
        has_ended = step()
        self._has_waited = watch.verdict()
        return has_ended

    def step(self, message: m.Step, take: Callable[[m.Step], None]) -> None:
        env_ids = message.env_ids
        if self._timed is None:
            count = 0
            # A process's first step may load what its later ones need not.
            while self._has_waited is None and count < min(2, len(env_ids)):
                self._driver.around_step = self._watch
                take(m.part_of(message, count, count + 1))
                count += 1
            self._timed = m.Timed(env_ids[:count], self.size_if_idle(self._has_waited))
            self._reporter.reply(self._timed)
            if len(env_ids) > count and not self._timed.idle_size:
                take(m.part_of(message, count, len(env_ids)))
        elif not self._timed.idle_size:
            take(message)
        else:  # the others may be about to move
            for place in [place for place, env in enumerate(env_ids) if env in self._timed.env_ids]:
                take(m.part_of(message, place, place + 1))
