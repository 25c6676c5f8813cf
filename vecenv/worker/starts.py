"""Saving an env just before a reset, so that another instance can play the same episode."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from time import perf_counter

from vecenv.data.snapshots import ATTRIBUTE, STATE, Snapshot
from vecenv.worker.kept_state import KeptState

_SHARE = 0.004  # of the time that an env's steps take, at most
_CREDIT = 0.02  # seconds that a worker may spend beyond that, once
_DELIVERY = 20e-6  # seconds that a start costs after it is saved
_FORCED = -math.inf


class StartBudget:
    """What a worker's envs share. A start that costs too much is left out, and the recording goes on from an earlier one."""

    def __init__(self) -> None:
        self.step_seconds = math.inf  # for each env, in the latest step
        self.is_replaying = False
        self._credit = _CREDIT

    def steps_that_pay_for(self, seconds: float) -> float:
        return seconds / (_SHARE * self.step_seconds)

    def is_on_credit(self, seconds: float) -> bool:
        self._credit -= seconds
        return self._credit > 0


class StartKeeper:
    """For one instance of an env. It does nothing until it is switched on."""

    def __init__(self, state: KeptState, budget: StartBudget) -> None:
        self.due_at = math.inf  # the env's count of steps, from which on its next reset gets a start
        # Since the last call of the env: the parts that it has changed, or `None` if it has done more than that.
        self.call_effects: Snapshot | None = {}
        self._state = state
        self._budget = budget
        self._count = 0
        self._cost = math.inf
        self._search_at = 0.0  # like `due_at`, for a search for its generators

    @property
    def is_on(self) -> bool:
        return self.due_at != math.inf

    def switch_on(self) -> None:
        self._state.note_as_built()
        self.due_at = _FORCED

    def switch_off(self) -> None:
        self.due_at = math.inf

    def force(self) -> None:
        """The recording so far cannot lead to the next episode."""
        if self.is_on:
            self.due_at = _FORCED

    def wants_one(self, steps: int) -> bool:
        """Once it is due."""
        if self._budget.is_replaying:
            return False
        return self.due_at == _FORCED or not self._state.outlives_reset(steps)

    def save(self, steps: int, is_seeded: bool, built_with: Snapshot | None) -> Snapshot | None:
        """`None` if a part cannot be saved. Before its first reset, those that it was `built_with` will do."""
        state = self._state
        self._count += 1
        is_power_of_two = not self._count & (self._count - 1)
        began = perf_counter()
        if is_power_of_two or steps >= self._search_at:
            state.find_generators(is_seeded)
            self._search_at = steps + self._budget.steps_that_pay_for(4 * (perf_counter() - began))
            began = perf_counter()
        parts = state.save_exactly(built_with)
        saved = perf_counter()
        state.before_reset()
        began -= perf_counter() - saved  # the attributes are read again after the reset
        # The first takes longer than the others, and so does one in which the machine stalls.
        self._cost = min(perf_counter() - began + _DELIVERY, 2 * self._cost)
        is_free = self._count == 1 or self._budget.is_on_credit(self._cost)
        self.due_at = (
            steps if is_free else _round_count_after(steps, self._budget.steps_that_pay_for(self._cost))
        )
        return parts

    def after_replay(self) -> None:
        if self.is_on:
            self.due_at = 0

    def lose_track(self) -> None:
        self.call_effects = None
        self.force()

    @contextlib.contextmanager
    def watching_call(self, name: str) -> Iterator[None]:
        """A call is never run again, so a replay gets what it has changed."""
        state = self._state
        if not self.is_on:
            with state.watching_call(name):
                yield
            return
        own_state = None
        if state.looks_deep(name):
            state.find_generators(is_seeded=True)
            own_state = state.save(STATE)
        before = state.save(ATTRIBUTE) | state.save_generators()
        try:
            with state.watching_call(name):
                yield
        finally:
            after = state.save(ATTRIBUTE) | state.save_generators()
            effects = {key: part for key, part in after.items() if before.get(key) != part}
            is_explained = own_state is None or any(key.startswith(ATTRIBUTE) for key in effects)
            if state.call_was_plain and (is_explained or own_state == state.save(STATE)):
                self.call_effects = effects
            else:
                self.lose_track()


def _round_count_after(steps: int, more: float) -> int:
    """Envs that step together then save their starts together, and so hold up fewer steps."""
    unit = 1 << int(more).bit_length()
    return (steps + unit + unit // 2) // unit * unit if more >= 1 else steps
