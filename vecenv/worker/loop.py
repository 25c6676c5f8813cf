"""The worker's commands, and of those the ones that play episodes: resets, steps and autoresets."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from time import perf_counter
from typing import Any

from vecenv.adapters.row_writer import RowWriter
from vecenv.data.buffers import ENDED, FINAL, index_of
from vecenv.transport import messages as m
from vecenv.transport.heartbeat import COMMANDS, KILLED, PHASE
from vecenv.transport.messages import Phase
from vecenv.transport.queues import (
    CODE_MASK,
    SEQUENCE_SHIFT,
    SLOT_MASK,
    STEP_TIMES,
    Queues,
)
from vecenv.worker import dispatch, surroundings
from vecenv.worker.driver import EnvDriver
from vecenv.worker.host import Host
from vecenv.worker.idleness import IdleProbe, IdleWatch
from vecenv.worker.nans import find_nan
from vecenv.worker.plans import Codes, Member, StepPlan
from vecenv.worker.policies import PolicyHost
from vecenv.worker.policy_runs import PolicyRun
from vecenv.worker.recycling import Recycling
from vecenv.worker.replayer import Replayer
from vecenv.worker.reporter import Reporter

_STEP = int(Phase.STEP)  # a plain number is quicker to store
_MOST_PLANS = 256
_TASK_SECONDS = 1.0  # for which a worker's commands for tasks may keep any other message waiting
_LOOK_EVERY = 61  # steps; a prime, so that it keeps time with no episode


def _is_past(deadline: float) -> bool:
    return perf_counter() > deadline


class WorkerLoop:
    """Carries out the trainer's commands on some envs. `own_process` is false for `num_workers=0`."""

    _setup: m.Setup
    _writer: RowWriter
    _recycling: Recycling
    _queues: Queues | None  # None over ZeroMQ

    def __init__(self, send: Callable[[Any], None], heartbeat: memoryview, own_process: bool) -> None:
        self.has_mail: Callable[[], bool] = bool  # whether a message waits for the end of this one
        self.closed = False
        self.spin = 0.0  # over ZeroMQ: seconds to poll for the next command
        self.idle_since = self.busy_for = 0.0
        self._heartbeat = heartbeat
        self._reporter = Reporter(send, heartbeat, own_process)
        self._reporter.enter(Phase.IDLE)
        self.host = host = Host(self._reporter)
        self._runners = host.runners
        self._snapshots = host.snapshots
        self._generators = host.generators
        self._driver = EnvDriver(host, self._reporter)
        self._start_budget = host.start_budget
        self._policy = PolicyHost(self._reporter, host.generators)
        self._retired = False
        self._warned_of_nan = False
        self._probe = IdleProbe(host, self._driver, self._reporter)
        self._steps = 0
        self._look_at = 1  # the step after which rows and sources are next looked at
        self._formats: Sequence[tuple[str, ...]] = ()
        self._plans: dict[object, StepPlan] = {}
        self._finished = 0.0  # when the latest step did, on the trainer's clock
        self._turns = itertools.cycle(range(STEP_TIMES))
        self._handlers: dict[type, Callable[[Any], None]] = {
            m.Setup: self._set_up,
            m.Configure: self._configure,
            m.Prepare: host.prepare,
            m.Build: host.build,
            m.Reset: self._reset,
            m.Step: self._step_by_message,
            m.Act: self._play_policy,
            m.Halt: lambda _: None,
            m.Replay: self._replay,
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
        if isinstance(message, m.Prepare | m.Build | m.Reset | m.Act | m.Replay | m.Call):
            self._heartbeat[COMMANDS] += 1
        if isinstance(message, m.Configure | m.Build | m.Close):
            self._plans.clear()  # they hold the envs' adapters, and views of the buffers
        with contextlib.nullcontext() if self._reporter.own_process else self._generators.borrowed():
            if self.host.awaiter is None:
                self._handlers[type(message)](message)
            else:
                dispatch.begin(self.host, self._handlers[type(message)], message)
        self._reporter.enter(Phase.IDLE)
        self.idle_since = perf_counter()

    # Settings

    def _set_up(self, setup: m.Setup) -> None:
        self._reporter.enter(Phase.BUILD)
        self._setup = setup
        self._queues = setup.shared
        if setup.inherited is not None:
            setup.inherited.adopt(setup.worker)
        self._writer = RowWriter(self._reporter.announce, setup)
        self._driver.writer = self._writer
        self.host.set_up(setup, self._writer)
        self._reporter.raises = setup.raises
        self._reporter.fatal = setup.fatal.open()
        self._recycling = Recycling(self.host, setup.recycle_episodes)
        if self._queues is not None:
            self._step_times = self._queues.step_times[setup.worker].data

    def _configure(self, message: m.Configure) -> None:
        self.host.configure(message)
        if message.generation != self._writer.generation:
            self._writer.attach(message)
        self._formats = message.formats
        driver = self._driver
        if message.evaluating != driver.evaluating:
            for runner in self._runners.values():
                runner.starts.force()
            self.host.end_tasks()
        driver.evaluating = message.evaluating
        driver.autoresets = self._setup.same_step and not message.evaluating

    def _close(self, message: m.Close) -> None:
        self.host.close()
        self._drop_buffers()  # in the caller's process, they would wait for the cycle collector
        self.closed = self._retired = True

    # Resets

    def _reset(self, message: m.Reset) -> None:
        runners = [self._runners[env] for env in message.env_ids]
        for runner in runners:
            self._driver.end_episode(runner)
        goes_on = self._driver.evaluating and message.requests[0][0] is None  # with its game's next life
        if runners[0].playing and not goes_on and self._recycling.reason():
            self._complete([], between_episodes=True)
            return
        num_envs = self._setup.num_envs
        rows = [
            (command & SLOT_MASK) * num_envs + env for env, command in zip(message.env_ids, message.commands)
        ]
        each = self._writer.rows_each
        self._writer.buffers.outcomes[index_of([row + i for row in rows for i in range(each)])] = 0
        tried: list[int] = []
        needs_own_worker = False
        idle_size = None
        for runner, row, (seed, options) in zip(runners, rows, message.requests):
            watch = IdleWatch() if message.probe and not tried else None
            self._driver.begin_episode(runner.index, row, seed, options)
            tried.append(runner.index)
            idle_size = None if watch is None else self._probe.size_if_idle(watch.verdict())
            needs_own_worker = message.probe and runner.needs_own_worker
            idle_size = None if needs_own_worker else idle_size
            needs_own_worker = needs_own_worker or idle_size is not None
            if needs_own_worker:
                break
        if any(not runner.steps for runner in runners):
            self.host.report_sources()
        rows = [row + i for row in rows[: len(tried)] for i in range(each)]
        self._writer.store_payloads(rows)
        probed = {"needs_own_worker": needs_own_worker, "idle_size": idle_size}
        self._complete(rows, between_episodes=False, env_ids=tried, is_reset=True, **probed)

    # Replays

    def _replay(self, message: m.Replay) -> None:
        self._reporter.reply(Replayer(message, self.host, self._driver, self._reporter).run())

    # Steps

    def _step_by_message(self, message: m.Step) -> None:
        self.spin = message.spin
        if message.probe:
            self._probe.step(message, self._step_as_sent)
        else:
            self._step_as_sent(message)

    def _step_as_sent(self, message: m.Step) -> None:
        codes = tuple([command & CODE_MASK for command in message.commands])
        sequence = message.commands[0] >> SEQUENCE_SHIFT
        self.step(tuple(message.env_ids), codes, sequence, message.sent_at, message.actions)

    def _play_policy(self, order: m.Act) -> None:
        """Take steps for as long as none needs the trainer."""
        writer = self._writer
        self.spin = 0.0
        must_end = self.has_mail
        if order.is_for_task:
            deadline = perf_counter() + _TASK_SECONDS / (1 if self.host.awaiter else len(self._runners))
            must_end = functools.partial(_is_past, deadline)
        with writer.in_private() if writer.is_shared else contextlib.nullcontext():
            run = PolicyRun(order, self._policy, self._runners, writer, self._reporter, must_end)
            goes_on = run.begin()
            while goes_on:
                goes_on = self.step(order.env_ids, order.slot, 0, order.sent_at, run=run)

    def _plan(self, key: object, env_ids: Sequence[int], codes: Codes) -> StepPlan:
        if len(self._plans) >= _MOST_PLANS + 4 * len(self._runners):
            self._plans.clear()
        plan = StepPlan(env_ids, codes, self._runners, self._formats, self._writer, self._queues)
        self._plans[key] = plan
        return plan

    def step(
        self,
        env_ids: Sequence[int],
        codes: Codes,
        sequence: int,
        sent_at: float,
        sent: list[Any] | None = None,
        run: PolicyRun | None = None,
    ) -> bool:
        """Take one step of a command, and commit it. Returns whether the command goes on.

        The actions are in the action buffer, unless they were `sent` in a message. A policy's `run` has put them there.
        """
        if self._retired:
            return False
        began = perf_counter()
        key = codes if type(env_ids) is range else (env_ids, codes)
        plan = run.plan if run else self._plans.get(key) or self._plan(key, env_ids, codes)
        writer = self._writer
        heartbeat = self._heartbeat
        reporter = self._reporter
        heartbeat[COMMANDS] += 1
        heartbeat[PHASE] = _STEP
        by_message = reporter.announced  # a message has gone ahead, which no commit may overtake
        members = plan.members
        actions = plan.begin(writer, sent)
        no_step: list[int] = []
        if plan.refusals:
            no_step += plan.refusals
            members, actions = self._refuse_actions(plan, actions)
        ended = self._driver.step(members, actions, no_step)
        self._steps += 1
        if self._steps >= self._look_at or surroundings.sources.unreported:
            self._look_over(plan)
        retiring = self._recycling.possible and self._is_retiring(ended)
        must_reset = ended and self._driver.autoresets
        paused = must_reset and self._autoreset(plan, sequence, ended, retiring or by_message, run)
        if writer.payloads or writer.buffers.objects:
            writer.store_payloads(plan.rows)

        self.idle_since = now = perf_counter()
        self.busy_for = took = now - began
        if now >= self._snapshots.due_at:
            self._snapshots.after_step(set(env_ids).difference(fault.env for fault in reporter.faults))
            reporter.enter(_STEP)
        # Only lengths of time are ours, so no two clocks are ever compared.
        self._finished = (sent_at if sent_at > self._finished or self.host.awaiter else self._finished) + took
        seconds = 0.0 if no_step and len(no_step) == len(plan.members) else took / plan.count
        if seconds:
            self._start_budget.step_seconds = seconds
        # An env that has just failed is unproven too.
        unproven = reporter.unproven and not reporter.unproven.isdisjoint(env_ids)
        if run:
            if not (retiring or paused or unproven) and run.go_on(ended):
                return True
            run.end()
        if reporter.announced or retiring or paused or unproven or not writer.can_commit():
            self._complete_step(plan, ended if paused else [], no_step, retiring, seconds)
            return False
        if heartbeat[KILLED]:
            os._exit(1)
        heartbeat[PHASE] = 0
        plan.commit(sequence, self._finished, wakes=self.host.awaiter is None)
        if seconds:
            self._step_times[next(self._turns)] = seconds
        return False

    def _is_retiring(self, ended: list[Member]) -> bool:
        is_due = self._recycling.reason() is not None
        # In an evaluation, the next reset says whether the game is over.
        return is_due and bool(ended) and not self._driver.evaluating

    def _refuse_actions(self, plan: StepPlan, actions: Iterable[Any]) -> tuple[list[Member], list[Any]]:
        """Note a fault for each env whose action could not be read. Returns the others, and their actions."""
        members = []
        good = []
        for member, action in zip(plan.members, actions):
            env = member[1]
            if env in plan.refusals:
                self._reporter.note_fault(self._runners[env], plan.refusals.pop(env))
            else:
                members.append(member)
                good.append(action)
        return members, good

    def _look_over(self, plan: StepPlan) -> None:
        """What would cost too much at every step."""
        self._look_at = self._steps + (1 if self._steps < _LOOK_EVERY else _LOOK_EVERY)
        self.host.report_sources()
        self._reporter.enter(_STEP)
        found = None if self._warned_of_nan else find_nan(self._writer.buffers, plan.rows)
        if found is not None:
            env, where = found
            runner = self._runners[self._writer.env_ids[0] if self._setup.batched else env]
            step = runner.steps // self._writer.rows_each
            text = f"Env {env} has given NaN in {where}, by its step {step}. `vecenv doctor` can look for the source."
            self._reporter.announce(m.Warned(text, "NaN"))
            self._warned_of_nan = True

    def _autoreset(
        self, plan: StepPlan, sequence: int, ended: list[Member], must_pause: bool, run: PolicyRun | None
    ) -> bool:
        """Reset envs whose last steps are safe with the trainer. Returns true if it must order that itself."""
        writer = self._writer
        for adapter, _, row, _, _ in ended:
            if self._setup.raw_finals and (raw := adapter.raw_final()) is not None:
                writer.add_payload(row, "obs", raw)
            writer.keep_final(row)
        if must_pause or not (run or writer).can_commit():
            return True
        if self._heartbeat[KILLED]:
            os._exit(1)
        (run or plan).commit_last_steps(sequence, ended)
        self._driver.begin_episodes(ended)
        self._reporter.enter(_STEP)
        return False

    # Completions by message

    def _complete_step(
        self, plan: StepPlan, paused: list[Member], no_step: list[int], retiring: bool, seconds: float
    ) -> None:
        proven = sorted(self._reporter.unproven.intersection(plan.env_ids).difference(no_step))
        self._reporter.unproven -= set(proven).difference(fault.env for fault in self._reporter.faults)
        flags = self._writer.buffers.flags
        first_final = FINAL * self._setup.num_envs
        finals = [first_final + env for env, row in zip(plan.env_ids, plan.rows) if flags[row] & ENDED]
        self._complete(
            plan.rows + finals * self._setup.same_step,
            between_episodes=retiring,
            env_ids=tuple(plan.env_ids),
            proven=proven,
            paused=[member[1] for member in paused],
            finished=self._finished,
            seconds=seconds,
        )

    def _complete(self, rows: list[int], between_episodes: bool, **fields: Any) -> None:
        reason = self._recycling.reason()
        retiring = None
        if reason and between_episodes:
            (runner,) = self._runners.values()
            if not self._reporter.faults:
                self._reporter.enter(Phase.RESET)
                self._snapshots.take_last(runner)
            retiring = m.Retiring(reason, m.Progress(*runner.progress))
            self._retired = True
        faults = self._reporter.take_faults()
        self._reporter.reply(
            m.Completion(faults=faults, retiring=retiring, **fields, **self._writer.export(rows))
        )

    def _retire(self, message: m.Retire) -> None:
        self._recycling.request(message.reason)
        between_episodes = all(runner.playing and runner.adapter.ended for runner in self._runners.values())
        if self._recycling.reason() and between_episodes and not self._driver.evaluating:
            self._complete([], between_episodes=True)
