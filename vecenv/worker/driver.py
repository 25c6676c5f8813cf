"""Resetting and stepping a worker's envs. Commands and replays both come through here."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any

from vecenv.adapters.base import EPISODES
from vecenv.adapters.row_writer import RowWriter
from vecenv.data.buffers import LONGEST_STEP_TIME, STEP_TIME_UNIT
from vecenv.data.pickling import Pickled
from vecenv.errors import MustRebuild
from vecenv.transport.messages import Phase
from vecenv.worker.host import Host
from vecenv.worker.plans import Member
from vecenv.worker.reporter import Reporter
from vecenv.worker.runner import EnvRunner

# As plain numbers, which are quicker to store.
_STEP, _RESET, _FIRST_RESET = int(Phase.STEP), int(Phase.RESET), int(Phase.FIRST_RESET)


class EnvDriver:
    """It has the envs write their rows, and notes their faults. It commits nothing."""

    writer: RowWriter

    def __init__(self, host: Host, reporter: Reporter) -> None:
        self.evaluating = False
        self.autoresets = False  # in the step that ends an episode
        self.around_step: Callable[[Callable[[], bool]], bool] | None = None  # for one that is timed
        self._host = host
        self._runners = host.runners
        self._generators = host.generators
        self._budget = host.start_budget
        self._reporter = reporter
        self._heartbeat = reporter.heartbeat

    def end_episode(self, runner: EnvRunner) -> None:
        """Before a reset that the caller has ordered."""
        if runner.playing and not runner.adapter.ended:
            runner.progress[EPISODES] += 1

    def begin_episode(
        self, env: int, row: int, seed: int | None = None, options: Pickled | None = None
    ) -> None:
        host = self._host
        runner = self._runners[env]
        self._reporter.enter(_RESET if runner.was_reset else _FIRST_RESET, env)
        try:
            if not runner.was_reset and env != self.writer.env_ids[0]:
                host.check_own_simulation()
            runner.adapter.evaluating = self.evaluating and not self._budget.is_replaying
            if runner.adapter.evaluating:
                runner.begin_evaluated_episode(row, seed, options, host.options.get(env))
            else:
                runner.begin_episode(row, seed, options, host.options.get(env))
            if self._budget.is_replaying:  # the episode may be a life in an evaluated game
                runner.adapter.games.note_reset(None)
            if runner.start is not None:
                self.writer.add_payload(
                    row, "start", runner.take_start(host.earlier_episodes, self.autoresets)
                )
            if runner.state.has_own_parts and not self._budget.is_replaying:
                host.snapshots.after_reset(runner)
        except Exception as error:
            if isinstance(error, MustRebuild):
                host.snapshots.take_last(runner)
            self._reporter.note_fault(runner, error)

    def begin_episodes(self, members: list[Member]) -> None:
        if self._host.awaiter is not None and len(members) > 1:
            self._host.each(lambda member: self.begin_episodes([member]), members)
            return
        for _, env, row, _, _ in members:
            self.begin_episode(env, row)

    def step(self, members: list[Member], actions: Iterable[Any], no_step: list[int]) -> list[Member]:
        """Returns the envs whose episodes have ended. `no_step` gets those that failed, or were reset instead."""
        if self._host.awaiter is not None and len(members) > 1:
            return self._step_together(members, actions, no_step)
        heartbeat = self._heartbeat
        generators = self._generators
        is_timed = self._budget.step_seconds > STEP_TIME_UNIT
        ended: list[Member] = []
        for member, action in zip(members, actions):
            adapter, env, row, phase, resident = member
            if adapter.ended and not adapter.description.steps_past_end:
                no_step.append(env)
                self.begin_episode(env, row)
                self._reporter.enter(_STEP)
                continue
            heartbeat[phase] = _STEP
            generators.owner = resident.streams
            if generators.lent:
                generators.switch()
            try:
                if self._timed_step(member, action) if is_timed else adapter.step(action, row):
                    ended.append(member)
            except Exception as error:
                no_step.append(env)
                self._reporter.note_fault(self._runners[env], error)
            heartbeat[phase] = 0
        return ended

    def _step_together(
        self, members: list[Member], actions: Iterable[Any], no_step: list[int]
    ) -> list[Member]:
        ended: list[Member] = []
        self._host.each(
            lambda one: ended.extend(self.step([one[0]], [one[1]], no_step)), zip(members, actions)
        )
        return sorted(ended, key=lambda member: member[1])

    def _timed_step(self, member: Member, action: Any) -> bool:
        """The trainer begins no replay that would take too long."""
        adapter, _, row, _, _ = member
        began = perf_counter()
        if self.around_step is None:
            has_ended = adapter.step(action, row)
        else:
            has_ended = self.around_step(functools.partial(adapter.step, action, row))
        units = int((perf_counter() - began) / STEP_TIME_UNIT)
        if units:
            self.writer.cells["step_time"][row] = min(units, LONGEST_STEP_TIME)
        return has_ended
