"""What has happened in a run: its events and its counters."""

from __future__ import annotations

import dataclasses
import json
import logging
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vecenv.records import Event

EVENTS_FORMAT = 1
logger = logging.getLogger("vecenv")


class Journal:
    def __init__(self, log_dir: str | None) -> None:
        self.events: deque[Event] = deque(maxlen=1000)
        self.steps = self.episodes = self.restarts = self.recycles = 0
        self.step_times: deque[float] = deque(maxlen=2000)
        self.began: float | None = None
        self.ended: float | None = None
        self._recent: deque[tuple[float, int]] = deque(maxlen=100)
        self._file = None if log_dir is None else Path(log_dir, "events.jsonl")

    def add_event(self, event: Event) -> None:
        self.events.append(event)
        logger.log(logging.INFO if event.kind == "recycle" else logging.WARNING, "%s", event.message)
        if self._file is not None:
            try:
                with self._file.open("a", encoding="utf-8") as file:
                    file.write(json.dumps({"format": EVENTS_FORMAT, **dataclasses.asdict(event)}) + "\n")
            except OSError as error:  # a full disk must not end the run
                logger.warning("Could not write to %s: %s", self._file, error)

    def add_episodes(self, episodes: Sequence[tuple[float, int]]) -> None:
        self.episodes += len(episodes)
        self._recent.extend(episodes)

    def stats(self) -> dict[str, Any]:
        seconds = 0.0 if self.began is None else (self.ended or time.monotonic()) - self.began
        returns, lengths = [total for total, _ in self._recent], [length for _, length in self._recent]
        times = np.percentile(self.step_times, (50, 90, 99)).tolist() if self.step_times else [None] * 3
        return {
            "steps": self.steps,
            "seconds": seconds,
            "steps_per_second": self.steps / seconds if seconds else 0.0,
            "episodes": self.episodes,
            "recent_returns": returns,
            "recent_lengths": lengths,
            "restarts": self.restarts,
            "recycles": self.recycles,
            "step_time": dict(zip(("p50", "p90", "p99"), times)),
        }
