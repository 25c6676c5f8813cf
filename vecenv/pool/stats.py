"""A run's counters."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Sequence

import numpy as np

from vecenv.records import Stats
from vecenv.transport.queues import STEP_TIMES, Queues

_RECENT = 100
_MOST_UNREAD = 1 << 16  # bytes


class Counters:
    def __init__(self, queues: Queues) -> None:
        self.steps = self._episodes = self.restarts = self.recycles = 0
        self.began: float | None = None
        self.ended: float | None = None
        self._queues = queues
        self._recent: deque[tuple[float, int]] = deque(maxlen=_RECENT)
        self._timed = 0
        self._unread, self._outcome_type = bytearray(), np.dtype([])

    def add_episodes(self, episodes: Sequence[tuple[float, int]]) -> None:
        self._episodes += len(episodes)
        self._recent.extend(episodes)

    def add_outcomes(self, outcome_type: np.dtype, outcomes: bytes) -> None:
        """Some rows' records, in which episodes may have ended. Reading many at once costs a step less."""
        if outcome_type is not self._outcome_type or len(self._unread) > _MOST_UNREAD:
            self._read_outcomes()
            self._outcome_type = outcome_type
        self._unread += outcomes

    def _read_outcomes(self) -> None:
        unread, self._unread = self._unread, bytearray()
        if unread:
            records = np.frombuffer(unread, self._outcome_type)
            ended = records["episode_length"].nonzero()[0]
            self._episodes += len(ended)
            latest = ended[-_RECENT:]
            self._recent.extend(
                zip(records["episode_return"][latest].tolist(), records["episode_length"][latest].tolist())
            )

    def add_step_time(self, worker: int, seconds: float) -> None:
        """For a step that was completed by message. Workers note the others themselves."""
        self._timed += 1
        self._queues.step_times[worker, self._timed % STEP_TIMES] = seconds

    def stats(self, workers: int) -> Stats:
        self._read_outcomes()
        seconds = 0.0 if self.began is None else (self.ended or time.monotonic()) - self.began
        times = self._queues.step_times[:workers]
        times = times[times > 0]
        p50, p90, p99 = np.percentile(times, (50, 90, 99)).tolist() if times.size else [None] * 3
        return {
            "steps": self.steps,
            "seconds": seconds,
            "steps_per_second": self.steps / seconds if seconds else 0.0,
            "episodes": self._episodes,
            "recent_returns": [total for total, _ in self._recent],
            "recent_lengths": [length for _, length in self._recent],
            "restarts": self.restarts,
            "recycles": self.recycles,
            "step_time": {"p50": p50, "p90": p90, "p99": p99},
        }
