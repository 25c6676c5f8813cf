"""Whether the trainer and its workers poll before they sleep, decided by trying both.

Polling is up to twice as fast for cheap envs. But it can take cores from a policy's threads, and
next to a busy process each yield gives away a whole time slice. No rule foresees that; a trial does.
"""

from __future__ import annotations

SPIN = 0.001
_WINDOW, _LEAST_ROUNDS = 0.015, 8
_SHORTEST_WAIT, _LONGEST_WAIT = 0.1, 6.4
# A longer round is a pause for learning, or an env so slow that polling cannot matter.
_LONGEST_ROUND = 0.02
# Between quick rounds a tie is noise, and polling wins it. Between slow ones polling must earn its keep.
_QUICK_ROUND, _QUICK_HANDICAP, _SLOW_HANDICAP = 0.005, 0.85, 1.02


class Pace:
    def __init__(self) -> None:
        self.spin = SPIN
        self._last = self._trial_at = 0.0
        self._wait = _SHORTEST_WAIT
        self._spent = self._worst = 0.0
        self._rounds = self._steps = 0
        self._usual = float("inf")  # seconds for a step, in the last window before a trial
        self._on_trial = False

    def observe(self, steps: int, now: float) -> None:
        """Call once for each batch received."""
        took, self._last = min(now - self._last, _LONGEST_ROUND), now
        self._spent += took
        self._rounds += 1
        self._steps += steps
        if took > self._worst:
            self._worst = took
        if self._spent >= _WINDOW and self._rounds >= _LEAST_ROUNDS:
            self._judge((self._spent - self._worst) / self._steps * self._rounds / (self._rounds - 1), now)
            self._spent = self._worst = 0.0
            self._rounds = self._steps = 0

    def _judge(self, cost: float, now: float) -> None:
        if self.spin:
            cost *= _QUICK_HANDICAP if self._spent < _QUICK_ROUND * self._rounds else _SLOW_HANDICAP
        if self._on_trial:
            won = cost < self._usual
            self._wait = _SHORTEST_WAIT if won else min(4 * self._wait, _LONGEST_WAIT)
            self._on_trial, self._trial_at = False, now + self._wait
            self._usual = min(cost, self._usual)
            if not won:
                self.spin = SPIN - self.spin
            return
        self._on_trial, self._usual = now >= self._trial_at or cost > 2 * self._usual, cost
        if self._on_trial:
            self.spin = SPIN - self.spin
