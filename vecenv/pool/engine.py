"""Turns what workers and supervisors report into results, restarts or errors."""

from __future__ import annotations

import pickle
import secrets
import time
from collections.abc import Iterable
from typing import Any

from gymnasium.vector import AutoresetMode

from vecenv.data import buffers as tables
from vecenv.data.pickling import Pickled
from vecenv.errors import InsufficientMemoryError, SpecMismatchError, VecEnvError
from vecenv.launch.local import Launcher
from vecenv.pool import recycling
from vecenv.pool.admission import Admission
from vecenv.pool.event_log import Journal
from vecenv.pool.failures import Budget, Failure, fatal_error
from vecenv.pool.members import Env, Job, Request, State, Worker
from vecenv.pool.rows import Rows
from vecenv.pool.states import Ledger
from vecenv.pool.worker_group import WorkerGroup
from vecenv.records import Event
from vecenv.settings import Settings
from vecenv.specs import Description, Specs
from vecenv.system.trees import system
from vecenv.transport import messages as m


class Engine:
    """The crew's listener. `advance` gives a worker whatever commands its envs' states call for."""

    def __init__(self, settings: Settings, launcher: Launcher) -> None:
        self.settings = settings
        self.same_step = settings.mode == AutoresetMode.SAME_STEP
        self.workers = [Worker(i, share, Budget(settings.restart)) for i, share in enumerate(settings.shares)]
        first = secrets.randbelow(1 << 30) if settings.seed is None else settings.seed
        self.envs = [
            Env(i, worker, settings.factories[i], Budget(settings.restart), first + i, first + i, None)
            for worker in self.workers
            for i in worker.env_ids
        ]
        for env in self.envs if settings.seed is not None else ():
            env.next_seed = env.ctx_seed
        self.rows = Rows(settings.num_envs, shareable=not settings.zeromq and not settings.inline)
        self.ledger = Ledger(settings.num_envs)
        self.journal = Journal(settings.log_dir)
        self.specs = Specs(settings.same_bounds)
        self.crew = WorkerGroup(settings, launcher, self.workers, self)
        self.admission: Admission | None = None  # set once every worker has a machine
        self.broken: VecEnvError | None = None  # an error that no reset mends
        self.given_up: set[int] = set()  # envs that are not rebuilt until the caller resets them
        self.returned: dict[int, Pickled | m.Fault | Failure] = {}  # results of the current call
        self._fatal = Pickled(settings.restart.fatal, "restart.fatal", live=settings.inline)
        self._crowded = not settings.zeromq and len(self.workers) >= system.usable_cores()
        self._descriptions: dict[bytes, Description] = {}
        self._deferred: set[Worker] = set()
        self._on_probation: set[Env | Worker] = set()

    @property
    def watchful(self) -> bool:
        """Whether even an uneventful reply has consequences."""
        return (
            bool(self._on_probation or self.crew.poller.inbox)
            or self.settings.restart.recycle_episodes is not None
        )

    # Commands

    def post(self, worker: Worker, command: Any, env_ids: list[int], resume: bool = False) -> None:
        assert worker.connection is not None
        worker.jobs.append(Job(type(command), env_ids, env_ids, self.rows.table, resume))
        worker.connection.send(command)

    def launched(self, worker: Worker) -> None:
        assert worker.connection is not None
        settings = self.settings
        worker.connection.send(
            m.Setup(
                settings.num_envs, worker.env_ids, self.same_step, settings.agents, self._fatal,
                settings.raw_finals, settings.log_dir, settings.timeouts.start, worker.index if self._crowded else None,
            )
        )  # fmt: skip
        if self.rows.table.columns:
            worker.connection.send(m.Attach(self.rows.table.columns, self.rows.table))
        worker.connection.send(m.SetOptions({i: self.envs[i].options for i in worker.env_ids}))
        self.advance(worker)

    def advance(self, worker: Worker) -> None:
        self._deferred.discard(worker)
        if worker.connection is None or worker.leaving or self.admission is None or self.broken:
            return
        envs = [self.envs[i] for i in worker.env_ids if i not in self.given_up]
        down = [env for env in envs if env.state is State.DOWN]
        due = [env for env in down if env.build_at <= time.monotonic()]
        if len(due) < len(down):
            self._deferred.add(worker)
        if due and self._admit(worker, resetting=False):
            for env in due:
                env.state = State.BUILDING
            orders = {e.index: m.Order(e.factory, e.ctx_seed, e.restarts, dict(e.attributes)) for e in due}
            self.post(worker, m.Build(orders), list(orders))
        owing = [(env, env.owed) for env in envs if env.owed and env.state is State.UP and not env.resetting]
        if owing and self._admit(worker, resetting=True):
            for resume in (False, True):
                requests = {}
                for env, owed in owing:
                    if owed.resume == resume:
                        env.resetting = True
                        requests[env.index] = env.next_seed if owed.seed is None else owed.seed, owed.options
                if requests:
                    self.post(worker, m.Reset(requests, self.rows.back, resume), list(requests), resume)

    def _admit(self, worker: Worker, resetting: bool) -> bool:
        assert self.admission is not None
        gate, refused = self.admission.gate(worker, resetting), [worker]
        try:
            self.admission.check_move(worker)
            refused = list(gate.waiting)
            return gate.admits(worker)
        except InsufficientMemoryError as error:
            self.fail([i for other in refused for i in other.env_ids], error)
            return False

    def _leave_gate(self, worker: Worker, resetting: bool, through: bool) -> None:
        if self.admission is not None and (gate := self.admission.gate(worker, resetting)).leave(
            worker, through
        ):
            for other in list(gate.waiting):
                self.advance(other)

    def ticked(self) -> None:
        for worker in list(self._deferred):
            self.advance(worker)

    def answer_step(self, env: Env) -> None:
        """Find a result for a step that the env's current instance cannot take."""
        index, ledger = env.index, self.ledger
        if index in self.rows.finals:  # its last step was real, and only the autoreset is missing
            env.owed = Request(resume=True)
        elif index in ledger.ended:
            env.owed = Request()
        elif self.same_step:
            self.rows.crash(index, keep_final=True)
            env.owed = Request(resume=True)
        else:
            self.rows.crash(index, keep_final=False)
            ledger.ended.add(index)
            ledger.finish([index])

    # Replies

    def replied(self, worker: Worker, reply: Any) -> None:
        kind = type(reply)
        if self.broken:
            return
        if kind is m.Done:
            job = worker.jobs.popleft()
            if job.kind is m.Step:
                self._stepped(worker, job, reply)
            else:
                self._was_reset(worker, job, reply)
        elif kind is m.Ended:
            self.rows.absorb_endings(worker, worker.jobs[0], reply)
            self._count_episodes(worker, reply.episodes)
        elif kind is m.Described:
            self._described(reply)
        elif kind is m.InfoKind:
            self.rows.row_infos.signatures[reply.number] = reply.signature
        elif kind is m.Layout:
            worker.layout = reply.columns
        elif kind is m.Built:
            self._built(worker, worker.jobs.popleft(), reply)
        elif kind is m.Returned:
            self._returned(worker, worker.jobs.popleft(), reply)

    def _stepped(self, worker: Worker, job: Job, done: m.Done) -> None:
        rows, ledger, good = self.rows, self.ledger, job.env_ids
        if done.sealed:
            self._count_episodes(worker, rows.unseal(job))
        if done.rows is not None or job.table is not rows.table or rows.table.has_objects:
            rows.absorb(worker, job, tables.written_by_step(rows.back), job.where, len(good), done)
        if done.infos:
            rows.infos.update(done.infos)
        if done.episodes:
            self._count_episodes(worker, done.episodes)
        if done.seconds:
            self.journal.step_times.append(done.seconds)
        if done.faults or self._on_probation or (done.ended and self.same_step):
            good = self._sort_out(worker, job, done)
        if ledger.ended:
            ledger.ended.difference_update(good)
        if done.ended and not self.same_step:
            ledger.ended.update(done.ended)
        ledger.finish(good, done.finished)
        if worker.warned and done.ended:
            recycling.recycle_if_due(self, worker)

    def _sort_out(self, worker: Worker, job: Job, done: m.Done) -> list[int]:
        """The envs of a step whose rows stand as they are."""
        failed = {fault.env for fault in done.faults}
        for index in job.env_ids if done.seconds else ():
            if index not in self.ledger.ended and (index not in failed or index in self.rows.finals):
                for member in (self.envs[index], worker):
                    member.budget.succeeded()
                    self._on_probation.discard(member)
        self._faults(worker, done.faults, stepping=True)
        return [i for i in job.env_ids if i not in failed and not (self.same_step and i in done.ended)]

    def _was_reset(self, worker: Worker, job: Job, done: m.Done) -> None:
        parts = tables.written_by_reset(self.rows.back, job.resume)
        self.rows.absorb(worker, job, parts, job.where, len(job.env_ids), done)
        self.rows.infos.update(done.infos)
        failed = {fault.env for fault in done.faults}
        good = [index for index in job.env_ids if index not in failed]
        for index in good:
            env = self.envs[index]
            env.owed, env.next_seed, env.resetting, env.ran = None, None, False, True
        self.ledger.stale.difference_update(good)
        self.ledger.ended.difference_update(good)
        self.ledger.finish(good, done.finished)
        self._faults(worker, done.faults)
        if not worker.settled and self.ledger.stale.isdisjoint(worker.env_ids):
            worker.settled = True
            # Waiting for the answer keeps a leak out of the baseline.
            self.crew.ask(worker.node, m.Settle(worker.launch))
            recycling.warn_if_due(self, worker)
            self._leave_gate(worker, resetting=True, through=True)

    def _built(self, worker: Worker, job: Job, built: m.Built) -> None:
        for index in job.env_ids:
            self.envs[index].state = State.UP
        self._faults(worker, built.faults)
        if all(self.envs[index].state is State.UP for index in worker.env_ids):
            self._leave_gate(worker, resetting=False, through=True)
        self.advance(worker)

    def _described(self, reply: m.Described) -> None:
        # Most envs of a pool say the same, and comparing spaces is slow.
        description = self._descriptions.get(reply.description) or pickle.loads(reply.description)
        self._descriptions = {reply.description: description}
        try:
            self.specs.add(reply.env, description)
            if self.rows.grow(description.columns, in_use=self.journal.began is not None):
                for worker in self.workers:
                    if worker.connection is not None:
                        worker.connection.send(m.Attach(self.rows.table.columns, self.rows.table))
        except (SpecMismatchError, InsufficientMemoryError) as error:
            self.broken = self.ledger.errors[None] = error

    def _returned(self, worker: Worker, job: Job, reply: m.Returned) -> None:
        # A fault outside the call itself was in the reset that prepares a rebuilt env for it.
        early = [fault for fault in reply.faults if fault.phase != m.Phase.CALL]
        self.returned.update(reply.results)
        self.returned.update((fault.env, fault) for fault in reply.faults if fault not in early)
        for index in job.env_ids:
            if self.envs[index].ran and index in self.returned:
                self.envs[index].next_seed = None
        self._faults(worker, early)

    # Failures

    def _faults(self, worker: Worker, faults: Iterable[m.Fault], stepping: bool = False) -> None:
        found = None
        for fault in faults:
            env, hopeless = self.envs[fault.env], fault.kind in ("fatal", "data", "unusable")
            found = found or self.crew.ask(worker.node, m.Inspect(worker.launch, hopeless)) or m.Inspected()
            kind = "simulator_exit" if fault.kind == "relaunched" else "exception"
            reason = fault.summary + (f" (after {found.dead_child})" if found.dead_child else "")
            where = worker.index, (env.index,), env.index, m.Phase(fault.phase)
            failure = Failure(kind, *where, reason, None, fault.traceback, found.log_tail)
            env.resetting = False
            if hopeless and not (found.dead_child and fault.kind != "unusable"):
                if fault.phase == m.Phase.BUILD:
                    env.go_down()
                self.fail([env.index], fatal_error(failure, fault.kind))
                continue
            if fault.kind != "relaunched":
                env.go_down()
            self.ledger.stale.add(env.index)
            if (delay := self._charge(env, failure, env.ran)) is not None:
                env.build_at = time.monotonic() + delay
                if stepping:
                    self.answer_step(env)
        if found is not None:
            self.advance(worker)

    def died(self, worker: Worker, end: m.Exited) -> None:
        jobs, expected = worker.jobs, worker.leaving
        worker.forget_launch()
        if expected:
            self.crew.schedule(worker, 0.0)
            return
        envs, phase = [self.envs[index] for index in worker.env_ids], m.Phase(end.phase)
        details = end.reason, end.exit_code, end.stack, end.log_tail
        failure = Failure(end.kind, worker.index, tuple(worker.env_ids), end.env, phase, *details)
        for env in envs:
            env.go_down()
        self.ledger.stale.update(worker.env_ids)
        self.journal.add_episodes(self.rows.salvage(worker, jobs, end.will))
        if phase == m.Phase.CALL:  # any other call is simply made again
            self.returned.update((i, failure) for job in jobs if job.kind is m.Call for i in job.env_ids)
        ran = any(env.ran for env in envs) if end.env is None else self.envs[end.env].ran
        if (delay := self._charge(worker, failure, ran)) is not None:
            for index in (i for job in jobs if job.kind is m.Step for i in job.env_ids):
                self.answer_step(self.envs[index])
            self.crew.schedule(worker, delay)

    def _charge(self, member: Env | Worker, failure: Failure, ran: bool) -> float | None:
        """Seconds until the restart, or `None` if there will be none."""
        self.record(failure.event())
        self._on_probation.add(member)
        verdict = member.budget.charge(failure, time.monotonic(), ran)
        if isinstance(verdict, VecEnvError):
            self.fail(failure.env_ids, verdict)
            return None
        self.journal.restarts += 1
        self.workers[failure.worker].restarts += 1
        return verdict

    def fail(self, env_ids: Iterable[int], error: VecEnvError) -> None:
        """Take envs out of use until the caller, who gets `error`, resets them."""
        env_ids, ledger = list(env_ids), self.ledger
        ledger.withdraw(env_ids)
        for index in env_ids:
            self.envs[index].owed = None
            self.rows.discard(index)
            ledger.errors.setdefault(index, error)
        for group in (ledger.stale, ledger.unusable, self.given_up):
            group.update(env_ids)
        for worker in {self.envs[index].worker for index in env_ids}:
            self._leave_gate(worker, resetting=True, through=False)

    def stranded(self, worker: Worker | None, error: VecEnvError) -> None:
        if worker is None:
            self.ledger.errors.setdefault(None, error)
        else:
            self.fail(worker.env_ids, error)

    def record(self, event: Event) -> None:
        self.journal.add_event(event)
        brief = {
            "time": event.time,
            "kind": event.kind,
            "worker": event.worker,
            "message": event.message[:500],
        }
        self.crew.broadcast(m.Publish(brief))

    def _count_episodes(self, worker: Worker, episodes: Any) -> None:
        self.journal.add_episodes(episodes)
        worker.episodes += len(episodes)
        if self.settings.restart.recycle_episodes is not None:
            recycling.warn_if_due(self, worker)

    def over_soft_limit(self, worker: Worker) -> None:
        recycling.warn_if_due(self, worker)
        if worker.env_ids[0] in self.ledger.ended and not worker.jobs:
            recycling.recycle_if_due(self, worker)
