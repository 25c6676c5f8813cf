"""A run's counters."""

from __future__ import annotations

import time

import numpy as np

from vecenv.pool.episodes import EpisodeLog
from vecenv.records import Stats
from vecenv.transport.queues import STEP_TIMES, Queues


class Counters:
    def __init__(self, queues: Queues) -> None:
        self.steps = self.restarts = self.recycles = 0
        self.episodes = EpisodeLog()
        self.began: float | None = None
        self.ended: float | None = None
        self._queues = queues
        self._timed = 0

    def add_step_time(self, worker: int, seconds: float) -> None:
        """For a step that was completed by message. Workers note the others themselves."""
        self._timed += 1
        self._queues.step_times[worker, self._timed % STEP_TIMES] = seconds

    def step_times(self, workers: int) -> np.ndarray:
        """The seconds for one env's recent steps, each averaged over its worker's batch."""
        times = self._queues.step_times[:workers]
        return times[times > 0]

    def stats(self, workers: int) -> Stats:
        episodes, recent = self.episodes.summary()
        seconds = 0.0 if self.began is None else (self.ended or time.monotonic()) - self.began
        times = self.step_times(workers)
        p50, p90, p99 = np.percentile(times, (50, 90, 99)).tolist() if times.size else [None] * 3
        return {
            "steps": self.steps,
            "seconds": seconds,
            "steps_per_second": self.steps / seconds if seconds else 0.0,
            "episodes": episodes,
            "recent_returns": [total for total, _ in recent],
            "recent_lengths": [length for _, length in recent],
            "restarts": self.restarts,
            "recycles": self.recycles,
            "step_time": {"p50": p50, "p90": p90, "p99": p99},
        }
