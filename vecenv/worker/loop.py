"""The worker's commands, one method each, and autoreset."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from vecenv.adapters.base import EPISODES
from vecenv.adapters.row_writer import RowWriter
from vecenv.data.buffers import ENDED, FINAL, index_of
from vecenv.data.pickling import Pickled
from vecenv.errors import MustRebuild
from vecenv.transport import messages as m
from vecenv.transport.heartbeat import CALL, COMMANDS, KILLED, NO_ENV, PHASE_UNIT, progress_of
from vecenv.transport.messages import Phase
from vecenv.transport.queues import (
    CODE_MASK,
    SEQUENCE_SHIFT,
    SLOT_MASK,
    STEP_TIMES,
    Queues,
)
from vecenv.worker.faults import describe_fault
from vecenv.worker.plans import Codes, Member, StepPlan
from vecenv.worker.runner import EnvRunner, seed_globals, seed_torch
from vecenv.worker.snapshots import SnapshotSchedule
from vecenv.worker.sources import source_files

_RESETTING, _STARTING = Phase.RESET * PHASE_UNIT, Phase.FIRST_RESET * PHASE_UNIT
_MOST_PLANS = 256


class Worker:
    """Hosts some envs. `own_process` is false for `num_workers=0`."""

    _setup: m.Setup
    _writer: RowWriter
    _queues: Queues | None  # None over ZeroMQ

    def __init__(self, send: Callable[[Any], None], heartbeat: memoryview, own_process: bool) -> None:
        self.closed = False
        self.spin = 0.0  # over ZeroMQ: seconds to poll for the next command
        self.idle_since = self.busy_for = 0.0
        self._send, self._heartbeat, self._own_process = send, heartbeat, own_process
        heartbeat[CALL] = 0
        self._runners: dict[int, EnvRunner] = {}
        self._spare: EnvRunner | None = None  # until it is given a row
        self._snapshots = SnapshotSchedule(self._enter_env, self._send_aside)
        self._modules = set(sys.modules)  # those that no env has loaded
        self._options: dict[int, Pickled | None] = {}
        self._formats: list[tuple[str, ...]] = []
        self._plans: dict[object, StepPlan] = {}
        self._finished = 0.0  # when the latest step did, on the trainer's clock
        self._turns = itertools.cycle(range(STEP_TIMES))
        # Reasons to complete a step by message.
        self._faults: list[m.Fault] = []
        self._announced = False  # a message has gone ahead, and must be heard first
        self._unproven: set[int] = set()  # failed or rebuilt envs, whose next good step the budget waits for
        # Recycling.
        self._retire_reason: str | None = None
        self._earlier_episodes = 0  # of envs that were rebuilt in this process
        self._retired = False
        self._handlers: dict[type, Callable[[Any], None]] = {
            m.Setup: self._set_up,
            m.Assign: self._assign,
            m.Attach: self._attach,
            m.Formats: self._set_formats,
            m.SetOptions: self._set_options,
            m.Prepare: self._prepare,
            m.Build: self._build,
            m.Reset: self._reset,
            m.Step: self._step_by_message,
            m.Call: self._call,
            m.Retire: self._retire,
            m.Close: self._close,
        }
        if own_process and hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._disarm)

    def _disarm(self) -> None:
        """In an env's fork: should it come back to our code, its first write fails and ends it."""
        self._heartbeat.release()
        if hasattr(self, "_writer"):
            vars(self._writer).clear()

    def handle(self, message: Any) -> None:
        if self._retired and not isinstance(message, m.Close):
            return
        # The supervisor takes a whole command as proof that the envs work. A step counts itself.
        if isinstance(message, m.Prepare | m.Build | m.Reset | m.Call):
            self._heartbeat[COMMANDS] += 1
        self._handlers[type(message)](message)
        self._heartbeat[CALL] = 0
        self.idle_since = perf_counter()

    def _enter(self, phase: Phase, env: int = NO_ENV) -> None:
        self._heartbeat[CALL] = phase * PHASE_UNIT + env

    def _enter_env(self, env: int) -> None:
        """In the phase that the worker is in."""
        self._enter(Phase(self._heartbeat[CALL] // PHASE_UNIT), env)

    def _reply(self, message: Any) -> None:
        if self._heartbeat[KILLED]:
            os._exit(1)
        # Sending blocks while the trainer is busy elsewhere, and that is no hang.
        self._heartbeat[CALL] = 0
        self._send(message)
        self._announced = False

    def _send_aside(self, message: Any) -> None:
        """In the middle of a command."""
        call, announced = self._heartbeat[CALL], self._announced
        self._reply(message)
        self._heartbeat[CALL], self._announced = call, announced

    def _announce(self, message: Any) -> None:
        self._send_aside(message)
        self._announced = True

    def _note_fault(self, runner: EnvRunner, error: Exception) -> None:
        phase = Phase(self._heartbeat[CALL] // PHASE_UNIT)
        env, progress = runner.index, m.Progress(*runner.progress)
        if isinstance(error, MustRebuild):
            self._snapshots.take([runner])
        self._faults.append(describe_fault(env, phase, progress, error, self._fatal, not self._own_process))
        self._unproven.add(env)

    def _take_faults(self) -> list[m.Fault]:
        faults, self._faults = self._faults, []
        return faults

    # Settings

    def _set_up(self, setup: m.Setup) -> None:
        self._enter(Phase.BUILD)
        self._setup, self._queues = setup, setup.shared
        self._fatal = setup.fatal.open()
        self._writer = RowWriter(self._announce, setup)
        self._recycles = setup.recycle_episodes is not None
        if self._queues is not None:
            self._step_times = self._queues.step_times[setup.worker].data

    def _assign(self, message: m.Assign) -> None:
        self._writer.env_ids, self._options = message.env_ids, message.options
        for env in [env for env in self._runners if env not in message.env_ids]:
            self._remove(env)

    def _attach(self, message: m.Attach) -> None:
        self._writer.attach(message)
        self._plans.clear()
        self._reply(m.Attached(message.generation))

    def _set_formats(self, message: m.Formats) -> None:
        self._formats = list(message.columns)
        self._plans.clear()

    def _set_options(self, message: m.SetOptions) -> None:
        self._options.update(message.options)
        for env in message.options.keys() & self._runners.keys():
            self._runners[env].unchanged = False

    # Building and closing

    def _prepare(self, message: m.Prepare) -> None:
        self._enter(Phase.BUILD)
        progress = progress_of(self._heartbeat, 0)
        runner = self._spare = EnvRunner(message.env, message.order, progress, self._own_process)
        try:
            self._construct(runner, message.order.ctx_seed, first=True)
            self._enter(Phase.FIRST_RESET)
            runner.reset(None, None, None)
        except Exception as error:
            self._note_fault(runner, error)
        self._reply(m.Prepared(self._take_faults()))

    def _construct(self, runner: EnvRunner, seed: int, first: bool) -> None:
        had_torch = "torch" in sys.modules
        if self._own_process and first:
            seed_globals(seed)
        try:
            runner.build(self._setup, self._writer)
        finally:
            if self._own_process and not had_torch:
                seed_torch(seed)

    def _build(self, message: m.Build) -> None:
        tried, has_simulator = [], False
        for env, order in message.orders.items():
            tried.append(runner := self._build_one(env, order))
            if order.restarts or order.kept.snapshot:
                self._unproven.add(env)
            if has_simulator := message.probe and runner.has_simulator:
                break
        if self._own_process:
            envs = [runner.adapter.env for runner in tried if hasattr(runner, "adapter")]
            self._reply(m.Sources(source_files(sys.modules.keys() - self._modules, envs)))
        self._reply(m.Built([runner.index for runner in tried], self._take_faults(), has_simulator))

    def _build_one(self, env: int, order: m.Order) -> EnvRunner:
        first, spare, self._spare = not self._runners, self._spare, None
        if env in self._runners:
            self._remove(env)
        self._enter(Phase.BUILD, env)
        progress = progress_of(self._heartbeat, self._writer.env_ids.index(env))
        runner = self._runners[env] = spare or EnvRunner(env, order, progress, self._own_process)
        try:
            if spare is None:
                self._construct(runner, order.ctx_seed, first)
            else:
                seed_globals(order.ctx_seed)
                spare.take_over(env, order)
            self._enter(Phase.RESTORE, env)
            runner.restore(order.kept)
            self._snapshots.add(runner)
        except Exception as error:
            self._note_fault(runner, error)
        if problems := runner.take_problems():
            self._send_aside(m.Snapshots({}, problems))
        return runner

    def _remove(self, env: int) -> None:
        self._enter(Phase.CLOSE, env)
        runner = self._runners.pop(env)
        self._snapshots.remove(env)
        self._earlier_episodes += runner.progress[EPISODES]
        runner.close()
        runner.end_processes(alone=not self._runners)
        self._unproven.discard(env)
        self._plans.clear()

    def _close(self, message: m.Close) -> None:
        for env, runner in self._runners.items():
            self._enter(Phase.CLOSE, env)
            runner.close()
        if self._spare is not None:
            self._enter(Phase.CLOSE)
            self._spare.close()
        self._runners, self._spare = {}, None
        self._plans.clear()
        self.closed = self._retired = True

    # Resets and steps

    def _reset(self, message: m.Reset) -> None:
        runners = [self._runners[env] for env in message.env_ids]
        for runner in runners:
            adapter = runner.adapter
            if runner.playing and not adapter.ended:  # the caller ends this episode
                runner.progress[EPISODES] += 1
        if runners[0].playing and self._due_for_recycling():
            self._complete([], between_episodes=True)
            return
        num_envs = self._setup.num_envs
        rows = [
            (command & SLOT_MASK) * num_envs + env for env, command in zip(message.env_ids, message.commands)
        ]
        each = self._writer.rows_each
        self._writer.buffers.outcomes[index_of([row + i for row in rows for i in range(each)])] = 0
        tried, has_simulator = [], False
        for runner, row, (seed, options) in zip(runners, rows, message.requests):
            self._begin_episode(runner.index, row, seed, options)
            tried.append(runner.index)
            if has_simulator := message.probe and runner.has_simulator:
                break
        rows = [row + i for row in rows[: len(tried)] for i in range(each)]
        self._writer.store_payloads(rows)
        self._complete(
            rows, between_episodes=False, env_ids=tried, is_reset=True, has_simulator=has_simulator
        )

    def _begin_episode(
        self, env: int, row: int, seed: int | None = None, options: Pickled | None = None
    ) -> None:
        runner = self._runners[env]
        self._heartbeat[CALL] = (_RESETTING if runner.was_reset else _STARTING) + env
        try:
            runner.begin_episode(row, seed, options, self._options.get(env))
        except Exception as error:
            self._note_fault(runner, error)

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
        writer, heartbeat = self._writer, self._heartbeat
        heartbeat[COMMANDS] += 1
        ended: list[Member] = []
        no_step: list[int] = []
        for member, action in zip(plan.members, plan.begin(writer, sent)):
            adapter, env, row, call = member
            if adapter.ended:
                no_step.append(env)
                self._begin_episode(env, row)
                continue
            heartbeat[CALL] = call
            try:
                if adapter.step(action, row):
                    ended.append(member)
            except Exception as error:
                no_step.append(env)
                self._note_fault(self._runners[env], error)
        retiring = self._recycles and self._due_for_recycling() is not None and bool(ended)
        paused = (
            self._autoreset(plan, sequence, ended, retiring) if ended and self._setup.same_step else False
        )
        if writer.payloads or writer.buffers.objects:
            writer.store_payloads(plan.rows)

        self.idle_since = now = perf_counter()
        self.busy_for = took = now - began
        if now >= self._snapshots.due_at:
            self._snapshots.after_step(set(env_ids).difference(fault.env for fault in self._faults))
        # Only lengths of time are ours, so no two clocks are ever compared.
        self._finished = (sent_at if sent_at > self._finished else self._finished) + took
        seconds = took / plan.count if len(no_step) < len(plan.members) else 0.0
        unusual = self._announced or retiring or writer.unsent or not writer.in_place
        # An env that has just failed is unproven too.
        if unusual or (self._unproven and not self._unproven.isdisjoint(env_ids)):
            self._complete_step(plan, ended, no_step, paused, retiring, seconds)
            return
        if heartbeat[KILLED]:
            os._exit(1)
        heartbeat[CALL] = 0
        plan.commit(sequence, self._finished)
        if seconds:
            self._step_times[next(self._turns)] = seconds

    def _autoreset(self, plan: StepPlan, sequence: int, ended: list[Member], retiring: bool) -> bool:
        """Reset envs whose last steps are safe with the trainer. Returns true if it must order that itself."""
        writer = self._writer
        for adapter, _, row, _ in ended:
            if self._setup.raw_finals and (raw := adapter.raw_final()) is not None:
                writer.add_payload(row, "obs", raw)
            writer.keep_final(row)
        if retiring or writer.unsent or not writer.in_place:
            return True
        if self._heartbeat[KILLED]:
            os._exit(1)
        plan.commit_last_steps(sequence, ended)
        for _, env, row, _ in ended:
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
        proven = sorted(self._unproven.intersection(plan.env_ids).difference(no_step))
        self._unproven -= set(proven).difference(fault.env for fault in self._faults)
        flags, first_final = self._writer.buffers.flags, FINAL * self._setup.num_envs
        finals = [first_final + env for env, row in zip(plan.env_ids, plan.rows) if flags[row] & ENDED]
        self._complete(
            plan.rows + finals * self._setup.same_step,
            between_episodes=retiring,
            env_ids=tuple(plan.env_ids),
            proven=proven,
            paused=[env for _, env, _, _ in ended] if paused else (),
            finished=self._finished,
            seconds=seconds,
        )

    def _complete(self, rows: list[int], between_episodes: bool, **fields: Any) -> None:
        reason = self._due_for_recycling()
        retiring = None
        if reason and between_episodes:
            (runner,) = self._runners.values()
            if not self._faults:
                self._enter(Phase.RESET)
                self._snapshots.take([runner])
            retiring, self._retired = (reason, m.Progress(*runner.progress)), True
        self._reply(
            m.Completion(faults=self._take_faults(), retiring=retiring, **fields, **self._writer.export(rows))
        )

    # Recycling, which is for workers with one env

    def _due_for_recycling(self) -> str | None:
        """Why this worker should be replaced, if it should. An env with no end is told to make one."""
        if not self._recycles or not self._runners:
            return None
        (runner,) = self._runners.values()
        reason, limit = self._retire_reason, self._setup.recycle_episodes
        episodes = self._earlier_episodes + runner.progress[EPISODES]
        if reason is None and limit is not None and episodes >= limit:
            reason = f"it has run {episodes} episodes"
        if reason is not None and runner.playing:
            runner.adapter.retiring = True
        return reason

    def _retire(self, message: m.Retire) -> None:
        self._recycles, self._retire_reason = True, message.reason
        if self._due_for_recycling() and all(r.playing and r.adapter.ended for r in self._runners.values()):
            self._complete([], between_episodes=True)

    # Calls

    def _call(self, message: m.Call) -> None:
        verb, name, results, changed = message.verb, message.name, {}, False
        for env, arguments in message.arguments.items():
            runner = self._runners[env]
            try:
                if runner.needs_a_reset_for(verb, name):
                    self._enter(Phase.FIRST_RESET, env)
                    runner.reset(None, None, self._options.get(env))
                self._enter(Phase.CALL, env)
                with self._snapshots.around_call(runner, always=verb in ("checkpoint", "resume")):
                    result = runner.answer(verb, name, arguments.open())
                results[env] = Pickled(result, f"the value of {name}", live=not self._own_process)
            except Exception as error:
                self._note_fault(runner, error)
            changed = changed or (runner.adapter.altered and verb in ("call", "run"))
        self._reply(m.Returned(results, self._take_faults(), changed))
