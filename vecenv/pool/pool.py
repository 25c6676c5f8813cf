"""What the public classes ask of the engine: start, reset, send, receive, close."""

from __future__ import annotations

import math
import os
import sys
import time
from typing import Any

from gymnasium.vector import AutoresetMode

from vecenv.data.buffers import ACTIONS, Index, Table
from vecenv.data.pickling import Pickled
from vecenv.errors import VecEnvError
from vecenv.launch.local import open_launcher
from vecenv.pool import recycling
from vecenv.pool.admission import Admission
from vecenv.pool.calls import PendingCall
from vecenv.pool.engine import Engine
from vecenv.pool.failures import name_envs
from vecenv.pool.lockstep import Lockstep
from vecenv.pool.members import Job, Request, State, Worker
from vecenv.pool.rows import Batch
from vecenv.pool.wait_strategy import Pace
from vecenv.pool.worker_group import TICK
from vecenv.records import Event, WorkerStatus
from vecenv.settings import Settings
from vecenv.transport import messages as m

# On the way out after an interrupt, a step that is still running is not waited for.
_HURRIED_PATIENCE = 1.0


class Pool:
    """`env_ids` are checked lists, or `None` for all."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.closed = False
        self._owner = os.getpid()
        self._launcher = open_launcher(settings)
        self._engine = engine = Engine(settings, self._launcher)
        self.rows, self.ledger, self.specs, self.journal = (
            engine.rows,
            engine.ledger,
            engine.specs,
            engine.journal,
        )
        self._crew = engine.crew
        self._count = settings.num_envs
        self._everyone = frozenset(range(self._count))
        self._manual = settings.mode == AutoresetMode.DISABLED
        self._pace = Pace(self._count, shares_cores=not settings.inline and settings.cluster is None)
        self._lockstep = Lockstep(engine, self._pace)
        self._plan: tuple[Table, tuple[str, ...], float] | None = None
        self._bare = False
        self._commands: list[m.Step] = []
        self._whole_jobs: list[tuple[Worker, Job]] = []

    def start(self) -> None:
        engine = self._engine
        self._crew.launch_due()
        while any(worker.node is None for worker in engine.workers):
            self._pump()
        engine.admission = Admission(self._crew)
        for worker in engine.workers:
            engine.advance(worker)
        for env in engine.envs:
            while env.state is not State.UP:
                self._pump()
        if self.ledger.errors:
            self.ledger.raise_error()

    def _pump(self) -> None:
        if not self.ledger.errors:
            self._crew.pump()
        if self.ledger.errors:
            self.ledger.raise_error()

    def check_open(self) -> None:
        if self.closed:
            raise VecEnvError("this pool is closed")
        if self._engine.broken:
            raise self._engine.broken
        if self._crew.torn:
            raise VecEnvError("this pool was interrupted in the middle of its work: call reset() to go on")

    def check_sendable(self, env_ids: list[int] | None, skip_ended: bool = False) -> None:
        if self._crew.calm:
            return
        ledger = self.ledger
        if not (self.closed or self._crew.torn or self._engine.broken or ledger.errors or ledger.unusable):  # noqa: SIM102
            if not ledger.pending and not (self._manual and ledger.ended):
                return
        self.check_open()
        if ledger.errors:
            ledger.raise_error()
        asked = self._everyone if env_ids is None else env_ids
        problems = (
            (ledger.unusable, "cannot be stepped yet: call reset() first"),
            (ledger.pending, "cannot be sent more work before recv() has returned the last result"),
            (ledger.ended if self._manual and not skip_ended else set(), _FINISHED),
        )
        for group, problem in problems:
            if not group.isdisjoint(asked):
                raise ValueError(f"{name_envs(sorted(group.intersection(asked)))} {problem}")

    def step(self, columns: tuple[str, ...]) -> Batch:
        """`send` to all envs, and `receive` from all."""
        if self._pace.parks and not self._pace.team.parked:
            return self._pace.team.park_during(self.step, columns)
        if self._crew.calm and (batch := self._lockstep.step(columns)):
            return batch
        if self.ledger.pending:
            # The next step must follow any `Collect` through the socket, or it could be answered twice.
            return self.receive()
        whole = self.send(None, columns)
        batch = self.receive()
        if whole and self._plan == (self.rows.table, columns, self._pace.spin):
            self._lockstep.arm(columns, self._whole_jobs)
        return batch

    def send(self, env_ids: list[int] | None, columns: tuple[str, ...]) -> bool:
        """Step with the actions in these columns of the table. Returns whether all workers step all envs."""
        ledger, crew = self.ledger, self._crew
        crew.torn, crew.calm = True, False
        whole = env_ids is None and not ledger.stale and not (self._manual and ledger.ended)
        if not whole:
            self._send_some(list(range(self._count)) if env_ids is None else env_ids, columns)
        else:
            self._plan_whole_steps(columns)
            command, bare = self._commands[self.rows.back], self._bare
            for worker, job in self._whole_jobs:
                worker.jobs.append(job)
                worker.connection.send(command if bare else self._laden(command, job.where))  # type: ignore[union-attr]
            ledger.pending.update(self._everyone)
            self.journal.steps += self._count
        crew.torn = False
        return whole

    def _plan_whole_steps(self, columns: tuple[str, ...]) -> None:
        table, spin = self.rows.table, self._pace.spin
        if self._plan == (table, columns, spin):
            return
        same_table, self._plan = self._plan and self._plan[0] is table, (table, columns, spin)
        self._bare = not (self.settings.zeromq or table.has_objects)  # the table carries all of the actions
        self._commands = [m.Step(None, bank, columns, spin) for bank in (0, 1)]
        if same_table:
            return
        self._whole_jobs = [
            (
                worker,
                Job(m.Step, list(worker.env_ids), slice(worker.env_ids.start, worker.env_ids.stop), table),
            )
            for worker in self._engine.workers
        ]

    def _laden(self, command: m.Step, index: Index) -> m.Step:
        """The command, with the actions that its worker cannot read from the table."""
        table, parts = self.rows.table, ((ACTIONS, command.columns),)
        objects = table.export_objects(parts, index) if table.has_objects else None
        return m.Step(*command[:4], objects, table.export(parts, index) if self.settings.zeromq else None)

    def _send_some(self, env_ids: list[int], columns: tuple[str, ...]) -> None:
        engine, ledger = self._engine, self.ledger
        groups: dict[Worker, list[int]] = {}
        troubled = set()
        ledger.pending.update(env_ids)
        for index in env_ids:
            env = engine.envs[index]
            if self._manual and index in ledger.ended:
                self.rows.skip(index)
                ledger.finish([index])
                continue
            self.journal.steps += 1
            if index in ledger.stale:
                engine.answer_step(env)
                troubled.add(env.worker)
            else:
                groups.setdefault(env.worker, []).append(index)
        self._plan_whole_steps(columns)
        for worker, group in groups.items():
            if self._bare and group == self._whole_jobs[worker.index][1].env_ids:
                command = self._commands[self.rows.back]
            else:
                command = self._laden(m.Step(group, self.rows.back, columns, self._pace.spin), group)
            engine.post(worker, command, group)
        for worker in troubled:
            engine.advance(worker)

    def receive(self, batch_size: int | None = None, timeout: float | None = None) -> Batch:
        ledger, crew = self.ledger, self._crew
        wanted = len(ledger.pending) if batch_size is None else batch_size
        if not 0 < wanted <= len(ledger.pending) or self.closed or crew.torn or ledger.errors:
            self._refuse_to_receive(wanted)
        if self._pace.parks and not self._pace.team.parked and ledger.ready_count < wanted:
            return self._pace.team.park_during(self.receive, batch_size, timeout)
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        patience, spin = TICK, self._pace.spin
        while ledger.ready_count < wanted:
            if timeout is not None:
                patience = min(TICK, max(0.0, deadline - time.monotonic()))
            before = ledger.ready_count
            crew.pump(patience, spin if patience else 0.0)
            if ledger.errors:
                ledger.raise_error()
            if ledger.ready_count == before:
                spin = spin if self.rows.finals else 0.0
                if not patience:
                    raise TimeoutError(f"only {before} of {wanted} envs had finished after {timeout:g} s")
        crew.torn = True
        if batch_size is not None:
            env_ids = ledger.take_oldest(wanted)
            batch = self.rows.take_all(env_ids) if wanted == self._count else self.rows.take(env_ids)
        else:
            batch = (
                self.rows.take_all(None) if wanted == self._count else self.rows.take(sorted(ledger.pending))
            )
            ledger.clear()
        crew.torn = False
        self._pace.observe(wanted, time.monotonic())
        return batch

    def _refuse_to_receive(self, wanted: int) -> None:
        self.check_open()
        if self.ledger.errors:
            self.ledger.raise_error()
        if not self.ledger.pending:
            raise ValueError("no env is running: call send() or async_reset() before recv()")
        raise ValueError(f"batch_size is {wanted}, but only {len(self.ledger.pending)} envs are running")

    def reset(self, requests: dict[int, Request]) -> None:
        """Begin these resets, in place of whatever those envs were doing."""
        engine, ledger = self._engine, self.ledger
        if self._crew.torn and not self.closed:
            self._start_afresh()
        self.check_open()
        if unseen := [env.index for env in engine.envs if not env.ran and env.index not in requests]:
            raise ValueError(f"{name_envs(unseen)} must be in reset_mask: there is no earlier observation")
        self._crew.catch_up()
        workers = list(dict.fromkeys(engine.envs[index].worker for index in requests))
        while any(_occupies(job, requests) for worker in workers for job in worker.jobs):
            self._crew.pump()
            self.check_open()
        self._crew.torn = True
        self.journal.began = self.journal.began or time.monotonic()
        ledger.withdraw(requests)
        for index, request in requests.items():
            env = engine.envs[index]
            self.rows.discard(index)
            ledger.errors.pop(index, None)
            if env.worker.settled and index not in ledger.stale and len(env.worker.env_ids) == 1:
                env.worker.episodes += index not in ledger.ended  # the caller ends this episode
                recycling.recycle_if_due(engine, env.worker)
                recycling.warn_if_due(engine, env.worker)
            env.owed = request
            if request.seed is not None:
                env.latest_seed = request.seed
        ledger.unusable.difference_update(requests)
        engine.given_up.difference_update(requests)
        ledger.pending.update(requests)
        for worker in workers:
            if worker.connection is None and worker.launch_at is None:
                self._crew.schedule(worker, 0.0)
            engine.advance(worker)
        self._crew.torn = False

    def _start_afresh(self) -> None:
        """After an interrupt at a bad moment nothing that is in flight can be trusted."""
        engine = self._engine
        self._crew.dismiss(self.settings.timeouts.close, 0.0)
        self.ledger.clear()
        for env in engine.envs:
            env.go_down()
            env.owed = None
            self.rows.discard(env.index)
        self.ledger.stale.update(self._everyone)
        self.ledger.unusable.update(self._everyone)
        for worker in engine.workers:
            self._crew.schedule(worker, 0.0)
        self._crew.torn = False

    def call(self, verb: str, name: str, arguments: dict[int, Pickled]) -> PendingCall:
        self.check_open()
        self._crew.calm = False
        return PendingCall(self._engine, verb, name, arguments)

    def set_options(self, options: dict[int, Pickled | None]) -> None:
        self.check_open()
        self._crew.calm = False
        for index, pickled_value in options.items():
            env = self._engine.envs[index]
            env.options = pickled_value
            if env.worker.connection is not None:
                env.worker.connection.send(m.SetOptions({index: pickled_value}))

    def _catch_up(self) -> bool:
        usable = not self.closed and not self._crew.torn and os.getpid() == self._owner
        if usable:
            self._crew.catch_up()
        return usable

    def events(self) -> list[Event]:
        self._catch_up()
        return list(self.journal.events)

    def stats(self) -> dict[str, Any]:
        self._catch_up()
        return self.journal.stats()

    def workers(self) -> list[WorkerStatus]:
        workers, memory = self._engine.workers, {}
        if self._catch_up():
            for survey in self._crew.survey(workers).values():
                memory.update(survey.memory)
            self._crew.catch_up()
        return [
            WorkerStatus(
                w.index,
                w.pid,
                getattr(w.node, "host", ""),
                tuple(w.env_ids),
                memory.get(w.launch, 0),
                w.restarts,
            )
            for w in workers
        ]

    def close(self, hurry: bool = False) -> None:
        # A fork of the trainer, such as a DataLoader's, must leave the pool alone.
        if self.closed or os.getpid() != self._owner:
            return
        self.closed, self._crew.calm = True, False
        self.journal.ended = time.monotonic()
        interrupted = isinstance(sys.exc_info()[1], KeyboardInterrupt)
        grace = self.settings.timeouts.close
        try:
            self._crew.dismiss(grace, _HURRIED_PATIENCE if hurry or interrupted else grace)
        except KeyboardInterrupt:
            # The second Ctrl-C has done its work by cutting the wait short.
            if not (hurry or interrupted):
                raise
        finally:
            self._launcher.close()
            self._plan, self._whole_jobs, self._lockstep = None, [], Lockstep(self._engine, self._pace)
            self.rows.release()


_FINISHED = "finished, and autoreset is disabled: call reset(options={'reset_mask': mask}) first"


def _occupies(job: Job, requests: dict[int, Request]) -> bool:
    return job.kind in (m.Step, m.Reset) and not requests.keys().isdisjoint(job.env_ids)
