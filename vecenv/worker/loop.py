"""The worker's commands, and of those the ones that play episodes: resets, steps and autoresets."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from time import perf_counter
from typing import Any

from vecenv.adapters.base import EPISODES
from vecenv.adapters.row_writer import RowWriter
from vecenv.data.buffers import ENDED, FINAL, index_of
from vecenv.data.pickling import Pickled
from vecenv.errors import MustRebuild
from vecenv.transport import messages as m
from vecenv.transport.heartbeat import CALL, COMMANDS, KILLED, PHASE_UNIT
from vecenv.transport.messages import Phase
from vecenv.transport.queues import (
    CODE_MASK,
    SEQUENCE_SHIFT,
    SLOT_MASK,
    STEP_TIMES,
    Queues,
)
from vecenv.worker import surroundings
from vecenv.worker.host import Host
from vecenv.worker.nans import find_nan
from vecenv.worker.plans import Codes, Member, StepPlan
from vecenv.worker.reporter import Reporter

_RESETTING, _STARTING = Phase.RESET * PHASE_UNIT, Phase.FIRST_RESET * PHASE_UNIT
_MOST_PLANS = 256
_LOOK_EVERY = 61  # steps; a prime, so that it keeps time with no episode


class Worker:
    """Hosts some envs. `own_process` is false for `num_workers=0`."""

    _setup: m.Setup
    _writer: RowWriter
    _queues: Queues | None  # None over ZeroMQ

    def __init__(self, send: Callable[[Any], None], heartbeat: memoryview, own_process: bool) -> None:
        self.closed = False
        self.spin = 0.0  # over ZeroMQ: seconds to poll for the next command
        self.idle_since = self.busy_for = 0.0
        self._heartbeat, self._reporter = heartbeat, Reporter(send, heartbeat, own_process)
        heartbeat[CALL] = 0
        self._host = host = Host(self._reporter)
        self._runners, self._snapshots = host.runners, host.snapshots
        self._generators = host.generators
        self._evaluating = False
        self._warned_of_nan = False
        self._steps = 0
        self._look_at = 1  # the step after which rows and sources are next looked at
        self._formats: list[tuple[str, ...]] = []
        self._plans: dict[object, StepPlan] = {}
        self._finished = 0.0  # when the latest step did, on the trainer's clock
        self._turns = itertools.cycle(range(STEP_TIMES))
        # Recycling.
        self._retire_reason: str | None = None
        self._retired = False
        self._handlers: dict[type, Callable[[Any], None]] = {
            m.Setup: self._set_up,
            m.Assign: host.assign,
            m.Attach: self._attach,
            m.Formats: self._set_formats,
            m.SetOptions: host.set_options,
            m.Sources: host.learn_sources,
            m.Evaluating: self._set_evaluating,
            m.Prepare: host.prepare,
            m.Build: host.build,
            m.Reset: self._reset,
            m.Step: self._step_by_message,
            m.Call: host.call,
            m.Retire: self._retire,
            m.Close: self._close,
        }
        if own_process and hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._disarm)

    def _disarm(self) -> None:
        """In an env's fork: should it come back to our code, its first write fails and ends it."""
        self._heartbeat.release()
        self._drop_buffers()

    def _drop_buffers(self) -> None:
        if hasattr(self, "_writer"):
            vars(self._writer).clear()

    def handle(self, message: Any) -> None:
        if self._retired and not isinstance(message, m.Close):
            return
        # The supervisor takes a whole command as proof that the envs work. A step counts itself.
        if isinstance(message, m.Prepare | m.Build | m.Reset | m.Call):
            self._heartbeat[COMMANDS] += 1
        if isinstance(message, m.Assign | m.Attach | m.Formats | m.Build | m.Close):
            self._plans.clear()  # they hold the envs' adapters, and views of the buffers
        with contextlib.nullcontext() if self._reporter.own_process else self._generators.borrowed():
            self._handlers[type(message)](message)
        self._heartbeat[CALL] = 0
        self.idle_since = perf_counter()

    # Settings

    def _set_up(self, setup: m.Setup) -> None:
        self._reporter.enter(Phase.BUILD)
        self._setup, self._queues = setup, setup.shared
        if setup.heritage is not None:
            setup.heritage.adopt(setup.worker)
        self._reporter.fatal = setup.fatal.open()
        self._writer = RowWriter(self._reporter.announce, setup)
        self._host.set_up(setup, self._writer)
        self._autoresets = setup.same_step
        self._recycles = setup.recycle_episodes is not None
        if self._queues is not None:
            self._step_times = self._queues.step_times[setup.worker].data

    def _attach(self, message: m.Attach) -> None:
        self._writer.attach(message)
        self._reporter.reply(m.Attached(message.generation))

    def _set_formats(self, message: m.Formats) -> None:
        self._formats = list(message.columns)

    def _set_evaluating(self, message: m.Evaluating) -> None:
        self._evaluating = message.under_way
        self._autoresets = self._setup.same_step and not message.under_way

    def _close(self, message: m.Close) -> None:
        self._host.close()
        self._drop_buffers()  # in the caller's process, they would wait for the cycle collector
        self.closed = self._retired = True

    # Resets and steps

    def _reset(self, message: m.Reset) -> None:
        runners = [self._runners[env] for env in message.env_ids]
        for runner in runners:
            adapter = runner.adapter
            if runner.playing and not adapter.ended:  # the caller ends this episode
                runner.progress[EPISODES] += 1
        goes_on = self._evaluating and message.requests[0][0] is None  # with its game's next life
        if runners[0].playing and not goes_on and self._due_for_recycling():
            self._complete([], between_episodes=True)
            return
        num_envs = self._setup.num_envs
        rows = [
            (command & SLOT_MASK) * num_envs + env for env, command in zip(message.env_ids, message.commands)
        ]
        each = self._writer.rows_each
        self._writer.buffers.outcomes[index_of([row + i for row in rows for i in range(each)])] = 0
        tried = []
        needs_own_worker = False
        for runner, row, (seed, options) in zip(runners, rows, message.requests):
            self._begin_episode(runner.index, row, seed, options)
            tried.append(runner.index)
            needs_own_worker = message.probe and runner.needs_own_worker
            if needs_own_worker:
                break
        if any(not runner.steps for runner in runners):
            self._host.report_sources()
        rows = [row + i for row in rows[: len(tried)] for i in range(each)]
        self._writer.store_payloads(rows)
        self._complete(
            rows, between_episodes=False, env_ids=tried, is_reset=True, needs_own_worker=needs_own_worker
        )

    def _begin_episode(
        self, env: int, row: int, seed: int | None = None, options: Pickled | None = None
    ) -> None:
        runner = self._runners[env]
        self._heartbeat[CALL] = (_RESETTING if runner.was_reset else _STARTING) + env
        try:
            if not runner.was_reset and env != self._writer.env_ids[0]:
                self._host.check_own_simulation()
            runner.adapter.evaluating = self._evaluating
            if self._evaluating:
                runner.begin_evaluated_episode(row, seed, self._host.options.get(env))
            else:
                runner.begin_episode(row, seed, options, self._host.options.get(env))
            self._snapshots.after_reset(runner)
        except Exception as error:
            if isinstance(error, MustRebuild):
                self._snapshots.take_last(runner)
            self._reporter.note_fault(runner, error)

    def _step_by_message(self, message: m.Step) -> None:
        self.spin = message.spin
        codes = tuple([command & CODE_MASK for command in message.commands])
        sequence = message.commands[0] >> SEQUENCE_SHIFT
        self.step(tuple(message.env_ids), codes, sequence, message.sent_at, message.actions)

    def _plan(self, env_ids: Sequence[int], codes: Codes) -> StepPlan:
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
        plan = StepPlan(env_ids, codes, self._runners, self._formats, self._writer, self._queues)
        self._plans[codes if type(codes) is int else (env_ids, codes)] = plan
        return plan

    def step(
        self,
        env_ids: Sequence[int],
        codes: Codes,
        sequence: int,
        sent_at: float,
        sent: list[Any] | None = None,
    ) -> None:
        """Step the envs of one send. Their actions are in the buffers, unless they were `sent`."""
        if self._retired:
            return
        began = perf_counter()
        plan = self._plans.get(codes if type(codes) is int else (env_ids, codes)) or self._plan(
            env_ids, codes
        )
        writer, heartbeat, reporter = self._writer, self._heartbeat, self._reporter
        heartbeat[COMMANDS] += 1
        ended: list[Member] = []
        no_step: list[int] = []
        generators = self._generators
        actions = plan.begin(writer, sent)
        members = plan.members
        if plan.refusals:
            no_step += plan.refusals
            members, actions = self._refuse_actions(plan, actions)
        for member, action in zip(members, actions):
            adapter, env, row, call, resident = member
            if adapter.ended and not self._setup.steps_past_end:
                no_step.append(env)
                self._begin_episode(env, row)
                continue
            heartbeat[CALL] = call
            generators.owner = resident.streams
            if generators.lent:
                generators.switch()
            try:
                if adapter.step(action, row):
                    ended.append(member)
            except Exception as error:
                no_step.append(env)
                self._reporter.note_fault(self._runners[env], error)
        self._steps += 1
        if self._steps >= self._look_at or surroundings.sources.unreported:
            self._look_over(plan)
        retiring = self._recycles and self._due_for_recycling() is not None and bool(ended)
        retiring = retiring and not self._evaluating  # the next reset says whether the game is over
        paused = self._autoreset(plan, sequence, ended, retiring) if ended and self._autoresets else False
        if writer.payloads or writer.buffers.objects:
            writer.store_payloads(plan.rows)

        self.idle_since = now = perf_counter()
        self.busy_for = took = now - began
        if now >= self._snapshots.due_at:
            self._snapshots.after_step(set(env_ids).difference(fault.env for fault in self._reporter.faults))
        # Only lengths of time are ours, so no two clocks are ever compared.
        self._finished = (sent_at if sent_at > self._finished else self._finished) + took
        seconds = took / plan.count if len(no_step) < len(plan.members) else 0.0
        unusual = reporter.announced or retiring or writer.unsent or not writer.in_place
        # An env that has just failed is unproven too.
        if unusual or (reporter.unproven and not reporter.unproven.isdisjoint(env_ids)):
            self._complete_step(plan, ended, no_step, paused, retiring, seconds)
            return
        if heartbeat[KILLED]:
            os._exit(1)
        heartbeat[CALL] = 0
        plan.commit(sequence, self._finished)
        if seconds:
            self._step_times[next(self._turns)] = seconds

    def _refuse_actions(self, plan: StepPlan, actions: Iterable[Any]) -> tuple[list[Member], list[Any]]:
        """Note a fault for each env whose action could not be read. Returns the others, and their actions."""
        members, good = [], []
        for member, action in zip(plan.members, actions):
            env = member[1]
            if env in plan.refusals:
                self._reporter.enter(Phase.STEP, env)
                self._reporter.note_fault(self._runners[env], plan.refusals.pop(env))
            else:
                members.append(member)
                good.append(action)
        return members, good

    def _look_over(self, plan: StepPlan) -> None:
        """What would cost too much at every step."""
        self._look_at = self._steps + (1 if self._steps < _LOOK_EVERY else _LOOK_EVERY)
        self._host.report_sources()
        found = None if self._warned_of_nan else find_nan(self._writer.buffers, plan.rows)
        if found is not None:
            env, where = found
            runner = self._runners[self._writer.env_ids[0] if self._setup.batched else env]
            step = runner.steps // self._writer.rows_each
            text = f"Env {env} has given NaN in {where}, by its step {step}. `vecenv doctor` can look for the source."
            self._reporter.announce(m.Warned(text, "NaN"))
            self._warned_of_nan = True

    def _autoreset(self, plan: StepPlan, sequence: int, ended: list[Member], retiring: bool) -> bool:
        """Reset envs whose last steps are safe with the trainer. Returns true if it must order that itself."""
        writer = self._writer
        for adapter, _, row, _, _ in ended:
            if self._setup.raw_finals and (raw := adapter.raw_final()) is not None:
                writer.add_payload(row, "obs", raw)
            writer.keep_final(row)
        if retiring or writer.unsent or not writer.in_place:
            return True
        if self._heartbeat[KILLED]:
            os._exit(1)
        plan.commit_last_steps(sequence, ended)
        for _, env, row, _, _ in ended:
            self._begin_episode(env, row)
        return False

    def _complete_step(
        self,
        plan: StepPlan,
        ended: list[Member],
        no_step: list[int],
        paused: bool,
        retiring: bool,
        seconds: float,
    ) -> None:
        proven = sorted(self._reporter.unproven.intersection(plan.env_ids).difference(no_step))
        self._reporter.unproven -= set(proven).difference(fault.env for fault in self._reporter.faults)
        flags, first_final = self._writer.buffers.flags, FINAL * self._setup.num_envs
        finals = [first_final + env for env, row in zip(plan.env_ids, plan.rows) if flags[row] & ENDED]
        self._complete(
            plan.rows + finals * self._setup.same_step,
            between_episodes=retiring,
            env_ids=tuple(plan.env_ids),
            proven=proven,
            paused=[member[1] for member in ended] if paused else (),
            finished=self._finished,
            seconds=seconds,
        )

    def _complete(self, rows: list[int], between_episodes: bool, **fields: Any) -> None:
        reason = self._due_for_recycling()
        retiring = None
        if reason and between_episodes:
            (runner,) = self._runners.values()
            if not self._reporter.faults:
                self._reporter.enter(Phase.RESET)
                self._snapshots.take_last(runner)
            retiring, self._retired = (reason, m.Progress(*runner.progress)), True
        self._reporter.reply(
            m.Completion(
                faults=self._reporter.take_faults(), retiring=retiring, **fields, **self._writer.export(rows)
            )
        )

    # Recycling, which is for workers with one env

    def _due_for_recycling(self) -> str | None:
        """Why this worker should be replaced, if it should. An env with no end is told to make one."""
        if not self._recycles or not self._runners:
            return None
        (runner,) = self._runners.values()
        reason, limit = self._retire_reason, self._setup.recycle_episodes
        episodes = self._host.earlier_episodes + runner.progress[EPISODES]
        if reason is None and limit is not None and episodes >= limit:
            reason = f"it has run {episodes} episodes"
        if reason is not None and runner.playing:
            runner.adapter.retiring = True
        return reason

    def _retire(self, message: m.Retire) -> None:
        self._recycles, self._retire_reason = True, message.reason
        between_episodes = all(runner.playing and runner.adapter.ended for runner in self._runners.values())
        if self._due_for_recycling() and between_episodes and not self._evaluating:
            self._complete([], between_episodes=True)
