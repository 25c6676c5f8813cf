"""How the trainer and its workers wait for each other, decided by trying each way in turn.

Polling is up to twice as fast as sleeping for cheap envs. But next to a busy thread each yield gives
away a whole time slice, unless that thread is torch's and can be parked. No rule foresees which way
wins; a trial does.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from vecenv.system.openmp import Team


class Way(NamedTuple):
    spin: float  # seconds to poll before sleeping
    parks: bool
    # Factors on its cost, between quick rounds and slow ones. In the first a tie is noise, and polling
    # wins it; in the second polling must earn its keep. Parking always must.
    handicaps: tuple[float, float]


POLL, SLEEP = Way(0.001, False, (0.85, 1.02)), Way(0.0, False, (1.0, 1.0))
PARK = Way(0.001, True, (0.9, 1.05))
_WINDOW, _LEAST_ROUNDS = 0.015, 8
_SHORTEST_WAIT, _LONGEST_WAIT = 0.05, 12.8
# A longer round is a pause for learning, or an env so slow that polling cannot matter.
_LONGEST_ROUND = 0.02
_QUICK_ROUND = 0.005
_BUSY = 0.3  # cores


class Pace:
    def __init__(self, count: int, shares_cores: bool) -> None:
        self.spin, self.parks, _ = self._way = POLL
        self.team = Team()
        # For each way: when its next trial is due, and the wait before that, in seconds of stepping.
        self._trials = dict.fromkeys([PARK] * shares_cores + [POLL, SLEEP], (0.0, _SHORTEST_WAIT))
        self.marks: list[float] = []  # when whole steps ended, for a caller with no time to `observe` each
        self._count = count
        self._last = self._clock = 0.0
        self._spent = self._worst = 0.0
        self._rounds = self._steps = 0
        self._usual = math.inf  # seconds for a step, in the last window before a trial
        self._holder: Way | None = None  # during a trial, the way that is challenged

    @property
    def due(self) -> float:
        """When `observe` should be called at the latest."""
        return self._last + _WINDOW - self._spent if self._holder else math.inf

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
        cost *= self._way.handicaps[self._spent > _QUICK_ROUND * self._rounds]
        self._clock += self._spent
        crowded = self.team.others_ran() > _BUSY * self._spent
        if self._holder is None:
            if cost > 2 * self._usual:  # something has changed, so what lost before may win now
                self._trials = dict.fromkeys(self._trials, (0.0, _SHORTEST_WAIT))
            self._usual = cost
            self._begin_a_trial(crowded)
            return
        if cost < self._usual:
            self._usual = cost
            self._trials = dict.fromkeys(self._trials, (self._clock + _SHORTEST_WAIT, _SHORTEST_WAIT))
        else:
            self._put_off(self._way)
            self._adopt(self._holder)
        self._holder = None

    def _begin_a_trial(self, crowded: bool) -> None:
        for way, (due, _) in self._trials.items():
            if way is self._way or due > self._clock or (way.parks and not crowded):
                continue
            if way.parks and not self.team.can_park():
                self._put_off(way)
                continue
            self._holder = self._way
            self._adopt(way)
            return

    def _put_off(self, way: Way) -> None:
        wait = min(4 * self._trials[way][1], _LONGEST_WAIT)
        self._trials[way] = self._clock + wait, wait

    def _adopt(self, way: Way) -> None:
        self.spin, self.parks, _ = self._way = way
