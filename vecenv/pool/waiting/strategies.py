"""How the trainer and its workers wait for each other, decided by trying each strategy in turn.

Polling is up to twice as fast as sleeping for cheap envs. But next to a busy thread each yield gives
away a whole time slice, unless that thread is torch's and can be parked. No rule foresees which strategy
wins; a trial does.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from vecenv.system.openmp import Team
from vecenv.transport.queues import SPIN, Queues


class Strategy(NamedTuple):
    """One way to wait."""

    spin: float  # seconds to poll before sleeping
    parks: bool
    # Factors on its cost, between quick rounds and slow ones. In the first a tie is noise, and polling
    # wins it; in the second polling must earn its keep. Parking always must.
    handicaps: tuple[float, float]


POLL, SLEEP = Strategy(0.001, False, (0.85, 1.02)), Strategy(0.0, False, (1.0, 1.0))
PARK = Strategy(0.001, True, (0.9, 1.05))
_WINDOW, _LEAST_ROUNDS = 0.015, 8
_SHORTEST_WAIT, _LONGEST_WAIT = 0.05, 12.8
# A longer round is a pause for learning, or an env so slow that polling cannot matter.
_LONGEST_ROUND = 0.02
_QUICK_ROUND = 0.005
_BUSY = 0.3  # cores


class WaitTrials:
    """Times the steps under each strategy, and keeps the quickest."""

    def __init__(self, queues: Queues, shares_cores: bool) -> None:
        self._queues = queues
        self.team = Team()
        self.limit_to([PARK] * shares_cores + [POLL, SLEEP])
        self.sent_at: list[float] = []  # the pool adds the time of each send
        self._clock = 0.0
        self._spent = self._worst = 0.0
        self._rounds = self._steps = 0
        self._usual = math.inf  # seconds for a step, in the last window before a trial

    def limit_to(self, strategies: list[Strategy]) -> None:
        # For each strategy: when its next trial is due, and the wait before that, in seconds of stepping.
        self._trials = dict.fromkeys(strategies, (0.0, _SHORTEST_WAIT))
        self._incumbent: Strategy | None = None  # during a trial, the strategy that is challenged
        self._adopt(next(strategy for strategy in strategies if not strategy.parks))

    def observe(self, steps: int) -> float:
        """Take in the sends since the last call, given all steps so far. Returns the seconds until the next."""
        times = self.sent_at[:]
        del self.sent_at[: len(times) - 1]
        rounds = np.minimum(np.diff(times), _LONGEST_ROUND).tolist()
        self._rounds += len(rounds)
        self._spent += sum(rounds)
        self._worst = max([self._worst, *rounds])
        if self._spent >= _WINDOW and self._rounds >= _LEAST_ROUNDS and steps > self._steps:
            each = (self._spent - self._worst) / (steps - self._steps)
            self._judge(each * self._rounds / (self._rounds - 1))
            self._spent, self._worst, self._rounds, self._steps = 0.0, 0.0, 0, steps
        return _WINDOW if self._incumbent else _SHORTEST_WAIT

    def _judge(self, cost: float) -> None:
        cost *= self._strategy.handicaps[self._spent > _QUICK_ROUND * self._rounds]
        self._clock += self._spent
        crowded = self.team.others_ran() > _BUSY * self._spent
        if self._incumbent is None:
            if cost > 2 * self._usual:  # something has changed, so what lost before may win now
                self._trials = dict.fromkeys(self._trials, (0.0, _SHORTEST_WAIT))
            self._usual = cost
            self._begin_a_trial(crowded)
            return
        if cost < self._usual:
            self._usual = cost
            self._trials = dict.fromkeys(self._trials, (self._clock + _SHORTEST_WAIT, _SHORTEST_WAIT))
        else:
            self._put_off(self._strategy)
            self._adopt(self._incumbent)
        self._incumbent = None

    def _begin_a_trial(self, crowded: bool) -> None:
        for strategy, (due, _) in self._trials.items():
            if strategy is self._strategy or due > self._clock or (strategy.parks and not crowded):
                continue
            if strategy.parks and not self.team.can_park():
                self._put_off(strategy)
                continue
            self._incumbent = self._strategy
            self._adopt(strategy)
            return

    def _put_off(self, strategy: Strategy) -> None:
        wait = min(4 * self._trials[strategy][1], _LONGEST_WAIT)
        self._trials[strategy] = self._clock + wait, wait

    def _adopt(self, strategy: Strategy) -> None:
        self.spin, self.parks, _ = self._strategy = strategy
        self._queues.times[SPIN] = self.spin
