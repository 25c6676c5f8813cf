"""Whether the trainer and its workers poll before they sleep, decided by trying both.

Polling is up to twice as fast for cheap envs. But it can take cores from a policy's threads, and
next to a busy process each yield gives away a whole time slice. No rule foresees that; a trial does.
"""

from __future__ import annotations

import math

import numpy as np

SPIN = 0.001
_WINDOW, _LEAST_ROUNDS = 0.015, 8
_SHORTEST_WAIT, _LONGEST_WAIT = 0.05, 12.8
# A longer round is a pause for learning, or an env so slow that polling cannot matter.
_LONGEST_ROUND = 0.02
# Between quick rounds a tie is noise, and polling wins it. Between slow ones polling must earn its keep.
_QUICK_ROUND, _QUICK_HANDICAP, _SLOW_HANDICAP = 0.005, 0.85, 1.02


class Pace:
    def __init__(self, count: int) -> None:
        self.spin = SPIN
        self.marks: list[float] = []  # when whole steps ended, for a caller with no time to `observe` each
        self._count = count
        self._last = 0.0
        self._wait = self._until_trial = _SHORTEST_WAIT  # in seconds of stepping
        self._spent = self._worst = 0.0
        self._rounds = self._steps = 0
        self._usual = math.inf  # seconds for a step, in the last window before a trial
        self._on_trial = False

    @property
    def due(self) -> float:
        """When `observe` should be called at the latest."""
        return self._last + _WINDOW - self._spent if self._on_trial else math.inf

    def observe(self, steps: int, now: float) -> None:
        """Call once for each batch received, unless it is in `marks`."""
        if marks := self.marks:
            times = np.minimum(np.diff([self._last, *marks]), _LONGEST_ROUND)
            self._add(len(marks), len(marks) * self._count, float(times.sum()), float(times.max()))
            self._last = marks[-1]
            marks.clear()
        took, self._last = min(now - self._last, _LONGEST_ROUND), now
        self._add(1, steps, took, took)
        if self._spent >= _WINDOW and self._rounds >= _LEAST_ROUNDS:
            self._judge((self._spent - self._worst) / self._steps * self._rounds / (self._rounds - 1))
            self._spent = self._worst = 0.0
            self._rounds = self._steps = 0

    def _add(self, rounds: int, steps: int, spent: float, worst: float) -> None:
        self._rounds += rounds
        self._steps += steps
        self._spent += spent
        if worst > self._worst:
            self._worst = worst

    def _judge(self, cost: float) -> None:
        if self.spin:
            cost *= _QUICK_HANDICAP if self._spent < _QUICK_ROUND * self._rounds else _SLOW_HANDICAP
        if self._on_trial:
            won = cost < self._usual
            self._wait = self._until_trial = _SHORTEST_WAIT if won else min(4 * self._wait, _LONGEST_WAIT)
            self._on_trial, self._usual = False, min(cost, self._usual)
            if not won:
                self.spin = SPIN - self.spin
            return
        self._until_trial -= self._spent
        self._on_trial, self._usual = self._until_trial <= 0 or cost > 2 * self._usual, cost
        if self._on_trial:
            self.spin = SPIN - self.spin
