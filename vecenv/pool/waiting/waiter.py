"""Waiting for workers: poll briefly, then sleep, and meanwhile keep the control loop going."""

from __future__ import annotations

import math
from collections.abc import Callable
from time import perf_counter

from vecenv.pool.control.processes import TICK
from vecenv.pool.control.reconcile import Reconciler
from vecenv.pool.facts import Facts
from vecenv.pool.waiting.shield import Shield
from vecenv.pool.waiting.strategies import SLEEP, WaitTrials
from vecenv.transport.poller import Poller
from vecenv.transport.queues import FIRST_SLEEP, LONGEST_SPIN, UNTIL_ALL, UNTIL_ANY, fence, give_way

Condition = Callable[[], bool]


class Waiter:
    """Each wait returns true once `done` holds, and false at the deadline or when there is an error to raise."""

    def __init__(
        self, facts: Facts, reconciler: Reconciler, poller: Poller, shield: Shield, trials: WaitTrials
    ) -> None:
        self._facts = facts
        self._queues = facts.queues
        self._errors = facts.errors
        self._shared = facts.shared
        self._reconciler = reconciler
        self._poller = poller
        self._shield = shield
        self._trials = trials
        self.look_at = 0.0
        self.yields_first = False
        self._last_wait = 0.0  # for steps

    def pump(self) -> None:
        self._shield.run(self._reconciler.pump)

    def look(self, now: float, steps: int) -> None:
        """What is due now and then, even if no wait is ever long enough for it."""
        if self._facts.idle_size and self._trials.spin:  # polling would take the cores from envs that wake
            self._trials.limit_to([SLEEP])
        self.look_at = now + self._trials.observe(steps)
        # Workers have only just been given their work, so a first look would only keep one from its core.
        self.yields_first = self._shared and bool(self._trials.spin) and not self._trials.parks
        if now >= self._reconciler.tick_at or (self._shared and self._poller.wait(0)):
            self.pump()

    def for_steps(self, done: Condition, deadline: float) -> bool:
        """With shared memory it waits in the caller's thread, so `done` must change nothing."""
        if self._trials.parks and not self._trials.team.parked:
            return self._trials.team.park_during(self.for_steps, done, deadline)
        began = perf_counter()
        spin = self._trials.spin
        if spin and self._last_wait < LONGEST_SPIN:  # this wait may well be as long as the last
            spin = min(spin + 2 * self._last_wait, LONGEST_SPIN)
        if self._shared:
            finished = self._wait(done, deadline, spin, self.pump, self._errors)
        else:
            finished = self.for_messages(done, deadline, spin=spin)
        self._last_wait = perf_counter() - began
        return finished

    def for_messages(
        self, work: Condition, deadline: float = math.inf, despite_errors: bool = False, spin: float = 0.0
    ) -> bool:
        """Behind the shield, a tick at a time. `work` runs there too, and never again once it has returned true."""
        errors = {} if despite_errors else self._errors
        finished = False
        spin = spin or self._trials.spin

        def done() -> bool:
            nonlocal finished
            finished = finished or work()
            return finished

        while not self._shield.run(
            self._wait, done, min(deadline, perf_counter() + TICK), spin, self._reconciler.pump, errors
        ):
            if errors or self._errors.get(None) or perf_counter() >= deadline:
                return False
        return True

    def _wait(
        self, done: Condition, deadline: float, spin: float, pump: Callable[[], None], errors: object
    ) -> bool:
        poller = self._poller
        reconciler = self._reconciler
        now = perf_counter()
        spin_until = now + spin
        while not done():
            if errors:
                return False
            if poller.inbox:
                readable = True
            elif now < spin_until:
                give_way()
                if done():
                    break
                readable = bool(poller.wait(0))
            else:
                readable = self._sleep(done, max(0.0, min(deadline, reconciler.tick_at) - now))
            now = perf_counter()
            if readable or now >= reconciler.tick_at:
                pump()
                if readable:
                    spin_until = now + spin
            if now >= deadline:
                return done()
        return True

    def _sleep(self, done: Condition, seconds: float) -> bool:
        """Returns whether a connection is readable."""
        asleep = self._queues.trainer_asleep
        asleep[0] = UNTIL_ALL if done == self._facts.states.all_finished else UNTIL_ANY
        fence()
        readable = not done() and bool(self._poller.wait(min(seconds, FIRST_SLEEP)))
        if not readable and not done() and seconds > FIRST_SLEEP:
            readable = bool(self._poller.wait(seconds - FIRST_SLEEP))
        asleep[0] = False
        return readable
