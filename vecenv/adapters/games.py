"""Whole games, as an env's innermost `Monitor` or `RecordEpisodeStatistics` counts them.

Wrappers outside it may end an episode at each lost life, and clip the rewards.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from vecenv.adapters.known_wrappers import kind_of
from vecenv.guest.layers import field, layers


class Games:
    """An env's games. They are not counted if it has no such wrapper."""

    def __init__(self, env: Any) -> None:
        self._recorder: Any = None
        for layer in layers(env):
            if kind_of(layer) in ("Monitor", "RecordEpisodeStatistics"):
                self._recorder = layer
        self.are_counted = self._recorder is not None
        self._is_monitor = kind_of(self._recorder) == "Monitor"
        self._counted = 0  # by the recorder, when this game began

    def score(self, info: dict[Any, Any]) -> float:
        """The return of the game so far, or NaN if that is unknown. `info` is the latest."""
        if self._recorder is None:
            return math.nan
        if self._is_monitor:
            return float(sum(self._recorder.rewards))
        returns = self._recorder.episode_returns
        if not isinstance(returns, np.ndarray):
            return float(returns)
        # Old Gym's and the vector wrapper clear theirs as an episode ends.
        recorded = info.get(field(self._recorder, "_stats_key", "episode"), {})
        return float(np.sum(recorded["r"])) if "r" in recorded else math.nan

    def is_over(self) -> bool:
        """At the end of an episode, after `note_reset`."""
        if self._is_monitor:
            return bool(self._recorder.needs_reset)
        return self.mark() is None or self._recorder.episode_count != self._counted

    def mark(self) -> Any:
        """A value that changes when a reset reaches the recorder, or `None` if there is no telling."""
        if not self._is_monitor:
            return field(self._recorder, "episode_start_time")
        played = len(self._recorder.rewards)
        return self._recorder.total_steps - played if played else None

    def note_reset(self, mark: Any) -> bool:
        """Whether the reset since that `mark` has begun a new game."""
        self._counted = field(self._recorder, "episode_count", 0)
        return mark is None or self.mark() != mark
