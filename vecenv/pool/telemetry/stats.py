"""A run's counters."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from vecenv.pool.telemetry.episodes import EpisodeLog
from vecenv.records import Stats
from vecenv.transport.queues import Queues


class Counters:
    """What `stats()` reports."""

    def __init__(self, queues: Queues) -> None:
        self.steps = self.restarts = self.recycles = self.resumed = 0
        self.inherited_steps = 0  # those of `steps` that came with a checkpoint
        self.episodes = EpisodeLog()
        self.began: float | None = None
        self.ended: float | None = None
        self._queues = queues
        self._earlier = 0.0  # seconds, from a checkpoint

    def step_times(self) -> np.ndarray:
        """The seconds for one env's recent steps, each averaged over its worker's batch."""
        times = self._queues.step_times
        return times[times > 0]

    def _seconds(self) -> float:
        return self._earlier + (
            0.0 if self.began is None else (self.ended or time.perf_counter()) - self.began
        )

    def resume(self, stats: Mapping[str, Any]) -> None:
        self.inherited_steps += stats["steps"] - self.steps
        self.steps, self.restarts, self.recycles = stats["steps"], stats["restarts"], stats["recycles"]
        self.resumed = stats["resumed"]
        self._earlier += stats["seconds"] - self._seconds()
        self.episodes.resume(stats["episodes"], zip(stats["recent_returns"], stats["recent_lengths"]))

    def stats(self) -> Stats:
        episodes, recent = self.episodes.summary()
        seconds = self._seconds()
        times = self.step_times()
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
            "resumed": self.resumed,
        }
