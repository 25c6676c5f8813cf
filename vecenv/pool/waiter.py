"""Waiting for workers: poll briefly, then sleep, and meanwhile let the handler hear what arrives."""

from __future__ import annotations

import math
from collections.abc import Callable
from time import monotonic

from vecenv.pool.dispatcher import Dispatcher
from vecenv.pool.shield import Shield
from vecenv.pool.wait_strategy import WaitTrials
from vecenv.pool.worker_group import TICK
from vecenv.transport.queues import fence, give_way

Condition = Callable[[], object]


class Waiter:
    """Each wait returns true once `done` holds, and false at the deadline or when there is an error to raise."""

    def __init__(self, dispatcher: Dispatcher, shield: Shield, trials: WaitTrials) -> None:
        self._queues, self._group, self._errors = dispatcher.queues, dispatcher.group, dispatcher.errors
        self._poller = dispatcher.group.poller
        self._shield, self._trials = shield, trials

    def pump(self) -> None:
        self._shield.run(self._group.pump)

    def for_commits(self, done: Condition, deadline: float) -> bool:
        """In the caller's thread, for what mostly comes through memory. `done` must change nothing."""
        return self._wait(done, deadline, self.pump, self._errors)

    def for_messages(self, done: Condition, deadline: float = math.inf, despite_errors: bool = False) -> bool:
        """Behind the shield, a tick at a time. `done` runs there too, so it may do any work."""
        errors = {} if despite_errors else self._errors
        while not self._shield.run(
            self._wait, done, min(deadline, monotonic() + TICK), self._group.pump, errors
        ):
            if errors or self._errors.get(None) or monotonic() >= deadline:
                return False
        return True

    def _wait(self, done: Condition, deadline: float, pump: Callable[[], None], errors: object) -> bool:
        poller, group, spin = self._poller, self._group, self._trials.spin
        now = monotonic()
        spin_until = now + spin
        while not done():
            if errors:
                return False
            if poller.inbox:
                news = True
            elif now < spin_until:
                give_way()
                if done():
                    break
                news = bool(poller.wait(0))
            else:
                news = self._sleep(done, max(0.0, min(deadline, group.tick_at) - now))
            now = monotonic()
            if news or now >= group.tick_at:
                pump()
                if news:
                    spin_until = now + spin
            if now >= deadline:
                return bool(done())
        return True

    def _sleep(self, done: Condition, seconds: float) -> bool:
        """Returns whether a connection has news."""
        asleep = self._queues.trainer_asleep
        asleep[0] = True
        fence()
        news = not done() and bool(self._poller.wait(seconds))
        asleep[0] = False
        return news
