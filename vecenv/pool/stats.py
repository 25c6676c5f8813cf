"""A run's counters."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Sequence

import numpy as np

from vecenv.records import Stats
from vecenv.transport.queues import STEP_TIMES, Queues


class Counters:
    def __init__(self, queues: Queues) -> None:
        self.steps = self.episodes = self.restarts = self.recycles = 0
        self.began: float | None = None
        self.ended: float | None = None
        self._queues = queues
        self._recent: deque[tuple[float, int]] = deque(maxlen=100)
        self._timed = 0

    def add_episodes(self, episodes: Sequence[tuple[float, int]]) -> None:
        self.episodes += len(episodes)
        self._recent.extend(episodes)

    def add_step_time(self, worker: int, seconds: float) -> None:
        """For a step that was completed by message. Workers note the others themselves."""
        self._timed += 1
        self._queues.step_times[worker, self._timed % STEP_TIMES] = seconds

    def stats(self, workers: int) -> Stats:
        seconds = 0.0 if self.began is None else (self.ended or time.monotonic()) - self.began
        times = self._queues.step_times[:workers]
        times = times[times > 0]
        p50, p90, p99 = np.percentile(times, (50, 90, 99)).tolist() if times.size else [None] * 3
        return {
            "steps": self.steps,
            "seconds": seconds,
            "steps_per_second": self.steps / seconds if seconds else 0.0,
            "episodes": self.episodes,
            "recent_returns": [total for total, _ in self._recent],
            "recent_lengths": [length for _, length in self._recent],
            "restarts": self.restarts,
            "recycles": self.recycles,
            "step_time": {"p50": p50, "p90": p90, "p99": p99},
        }
