"""The one place that compares what is with what should be, and acts.

    workers, supervisors ──> handlers ──┐
                                        ├──> facts ──> reconcile ──> launches, builds, replays, resets, crash rows
    the caller's resets and options ────┘

Each rule looks only at the facts, and not at how they came about. So `reconcile` never calls itself, and
running it twice is harmless.
"""

from __future__ import annotations

import operator
import time
from collections.abc import Callable
from typing import Any, TypeVar

from vecenv.errors import InsufficientMemoryError, VecEnvError, blamed
from vecenv.pool.control.commands import Commands
from vecenv.pool.control.handlers import Handlers
from vecenv.pool.control.processes import PING_EVERY, TICK, Processes
from vecenv.pool.control.tapes import take_last_tapes
from vecenv.pool.facts import Facts, Sharing
from vecenv.pool.members import (
    NEVER,
    EnvRecord,
    ReplayStage,
    ResetRequest,
    Stage,
    WorkerProcess,
    WorkerRecord,
)
from vecenv.pool.recovery.admission import Admission
from vecenv.pool.recovery.moves import Moves
from vecenv.pool.recovery.regrouping import regroup
from vecenv.pool.recovery.restarts import Restarts
from vecenv.pool.recovery.spares import Spares
from vecenv.pool.states import Instance, State
from vecenv.pool.telemetry.run_record import RunRecord
from vecenv.transport import messages as m

Result = TypeVar("Result")


class Reconciler:
    """The pool's control loop. All of it runs behind the shield."""

    def __init__(
        self,
        facts: Facts,
        processes: Processes,
        commands: Commands,
        handlers: Handlers,
        restarts: Restarts,
        spares: Spares,
        moves: Moves,
        record: RunRecord,
    ) -> None:
        self.tick_at = time.perf_counter()
        self._facts = facts
        self._states = facts.states
        self._processes = processes
        self._commands = commands
        self._handlers = handlers
        self._restarts = restarts
        self._spares = spares
        self._moves = moves
        self._record = record
        self._admission: Admission | None = None  # until every worker has a machine
        self._deferred: set[WorkerRecord] = set()  # they wait for a backoff to pass, or for a machine

    def pump(self) -> None:
        """Hear all that has arrived, and act on it."""
        deadline = time.perf_counter() + TICK
        while True:
            if time.perf_counter() >= self.tick_at:
                self._tick()
            self._handlers.hear()
            self.reconcile()
            if not self._processes.poller.inbox or time.perf_counter() > deadline:
                return

    def apply(self, change: Callable[..., Result], *arguments: Any) -> Result:
        """Make a change of the caller's, and act on it."""
        result = change(*arguments)
        self.reconcile()
        return result

    def _tick(self) -> None:
        now = time.perf_counter()
        self.tick_at = now + PING_EVERY
        self._facts.unsettled |= self._deferred
        self._deferred.clear()
        self._processes.ping(now)
        self._commands.publish_again()
        self._record.tick()

    def reconcile(self) -> None:
        facts = self._facts
        while facts.unsettled and not facts.broken:
            workers = sorted(facts.unsettled, key=operator.attrgetter("index"))
            facts.unsettled.clear()
            for worker in workers:
                self._reconcile_worker(worker)
            if facts.sharing is Sharing.MUST_SEPARATE and Instance.BUILDING not in self._states.instances:
                self._admission = None if regroup(facts, self._processes) else self._admission
                facts.unsettle_all()
            if self._admission is None and all(worker.node for worker in facts.workers):
                self._open_admission()
        while facts.unlogged_errors:
            self._restarts.record_error(facts.unlogged_errors.pop(0))
        if self._restarts.incidents.open_events:
            self._restarts.incidents.settle()
        if facts.spares and not facts.broken:
            self._spares.prepare()
        if self._deferred:
            self.tick_at = min(self.tick_at, time.perf_counter() + TICK)
        if self._record.downtime is not None:
            self._record.downtime.update()

    def _open_admission(self) -> None:
        self._admission = Admission(self._facts, self._processes)
        for spare in self._facts.spares:  # only now, so that on a cluster it takes no env's room
            spare.launch_at = 0.0
        self._facts.unsettle_all()

    def _reconcile_worker(self, worker: WorkerRecord) -> None:
        facts = self._facts
        process = worker.process
        if worker.env_ids and not worker.envs:
            self._moves.advance(worker)
            return
        if worker in facts.untimed or (process is not None and process.probed):
            self._moves.review(worker)
        if process is not None and process.commands and process.exit is not None:
            take_last_tapes(facts, worker, process, process.exit)
        if worker.envs:
            self._restarts.judge(worker)
        else:
            self._spares.judge(worker)
        for env in worker.envs:
            if env.built_with is not env.task_kwargs and self._states.instances[env.index] <= Instance.FRESH:
                self._restarts.replays.mark_down(env)
            if self._states.instances[env.index] != Instance.LIVE:
                self._answer_lost_work(env)
            elif env.is_replaying:
                self._retake(env)
        if worker.process is None or worker.process.stage is Stage.LEAVING:
            self._replace_process(worker)
        process = worker.process
        if process is not None and process.stage is not Stage.LEAVING:
            self._commands.configure(worker)
            if self._admission is not None and facts.sharing is not Sharing.MUST_SEPARATE:
                self._build(worker)
                self._replay(worker)
                self._reset(worker, process)
                self._settle(worker, process)
        if self._admission is not None and worker.envs and worker.admitted_on is None:
            self._admission.update(worker)

    # Envs with no live instance

    def _answer_lost_work(self, env: EnvRecord) -> None:
        """A reset is owed again, and a step gets a crash row. A step that was committed stands.

        An env that is to be replayed keeps its step for later.
        """
        states = self._states
        rows = self._facts.rows
        state = states.of_env[env.index]
        is_with_worker = states.instances[env.index] == Instance.FRESH or env.is_replaying
        if state == State.RESETTING and not is_with_worker:
            states.move(env.env_ids, State.QUEUED)
        if state != State.STEPPING or env.resumption is not None:
            return
        running = [states.is_running(index) for index in env.env_ids]
        if not all(running):
            if any(running):  # a batched env has died in the middle of its commit
                states.commit(env.env_ids, time.perf_counter())
            return
        description = self._facts.descriptions.of_env[env.index]
        if states.is_in_autoreset(env.index):
            env.request = ResetRequest(resumes=True)
        elif not rows.same_step and rows.had_ended(env.env_ids) and not description.steps_past_end:
            env.request = ResetRequest()  # which is all that the step would have done
        else:
            rows.write_crash_rows(env.env_ids, description.endless)
            if not rows.same_step:
                states.finish(env.env_ids, time.perf_counter())
                return
            env.request = ResetRequest(resumes=True)
        states.queue_reset(env.env_ids)

    def _retake(self, env: EnvRecord) -> None:
        """It has caught up with its episode."""
        assert env.resumption is not None
        states = self._states
        env.resumption.stage = ReplayStage.RETAKING
        if not states.is_running(env.index):
            env.end_resumption(None)
        elif states.of_env[env.index] == State.STEPPING or env.request.resumes:
            self._commands.send_again(env)

    # Workers with no process, or one that is leaving

    def _replace_process(self, worker: WorkerRecord) -> None:
        facts = self._facts
        if worker.envs:
            if all(self._states.instances[env.index] != Instance.DOWN for env in worker.envs):
                return
            if facts.spares and self._spares.take_over(worker):
                return
        if worker.process is not None or worker.launch_at == NEVER:
            return
        try:
            if worker.launch_at <= time.perf_counter():
                self._processes.launch(worker)
        except VecEnvError as error:
            self._give_up(worker, error)
            return
        if worker.process is None:
            self._deferred.add(worker)

    def _give_up(self, worker: WorkerRecord, error: VecEnvError) -> None:
        """A worker has found no machine."""
        if worker.envs:
            self._facts.fail(worker.env_ids, blamed(error, worker.env_ids, "build"))
            self._facts.unlogged_errors.append(error)
        else:
            self._spares.give_up(worker, str(error))

    # Workers with a process

    def _build(self, worker: WorkerRecord) -> None:
        down = [env for env in worker.envs if self._states.instances[env.index] == Instance.DOWN]
        due = [env for env in down if env.build_at <= time.perf_counter()]
        if len(due) < len(down):
            self._deferred.add(worker)
        if not due or not self._admits(worker, resetting=False):
            return
        requests = {}
        for env in due:
            self._states.move_instance(env.env_ids, Instance.BUILDING)
            requests[env.index] = env.begin_instance(appends=env.index in self._facts.descriptions.of_env)
        probe = self._facts.sharing is Sharing.PROBING and worker.index == 0
        self._processes.post(worker, m.Build(requests, probe))

    def _replay(self, worker: WorkerRecord) -> None:
        facts = self._facts
        states = self._states
        for env in worker.envs:
            resumption = env.resumption
            if resumption is None or states.instances[env.index] != Instance.REPLAYING:
                continue
            probe = facts.sharing is Sharing.PROBING and worker.index == 0
            if resumption.stage is ReplayStage.DUE and self._admits(worker, resetting=True):
                resumption.stage = ReplayStage.PLAYING
                row = None
                if resumption.is_of_checkpoint:
                    states.move(env.env_ids, State.RESETTING)
                    row = states.rows_of(env.env_ids)[0].start
                timeout = facts.settings.timeouts.replay
                order = m.Replay(
                    env.index, resumption.recording, timeout, row, resumption.weighs, probe, env.carried
                )
                self._processes.post(worker, order)
            if probe:  # the others may have to move to workers of their own
                return

    def _reset(self, worker: WorkerRecord, process: WorkerProcess) -> None:
        facts = self._facts
        states = self._states
        queued = [env for env in worker.envs if states.of_env[env.index] == State.QUEUED]
        due = [env for env in queued if states.instances[env.index] <= Instance.FRESH]
        # A call may yet find fault with an env, in the reset that prepares it.
        if not due or process.calls or not self._admits(worker, resetting=True):
            return
        if worker.index != 0:
            facts.sharing = Sharing.DECIDED
        for env in due:
            states.begin_reset(env.env_ids)
            if env.request.seed is not None:
                env.given_seed = env.request.seed
        env_ids = [env.index for env in due]
        commands = facts.queues.commands[env_ids].tolist()
        requests = [(env.request.seed, env.request.options) for env in due]
        self._processes.post(worker, m.Reset(env_ids, commands, requests, facts.sharing is Sharing.PROBING))

    def _admits(self, worker: WorkerRecord, resetting: bool) -> bool:
        assert self._admission is not None
        assert worker.node is not None
        is_probe_due = self._facts.sharing is Sharing.PROBING and self._states.is_running(0)
        if resetting and is_probe_due and worker.index != 0:  # its envs may have to move first
            self._deferred.add(worker)
            return False
        if worker.admitted_on == worker.node.host:
            return True
        try:
            return self._admission.admits(worker, resetting)
        except InsufficientMemoryError as error:
            if any(env not in self._facts.errors for env in error.env_ids):
                self._facts.unlogged_errors.append(error)
            self._facts.fail(error.env_ids, error)
            return False

    def _settle(self, worker: WorkerRecord, process: WorkerProcess) -> None:
        """Once all of a process's envs have been reset, its memory's growth counts from there."""
        all_live = all(self._states.instances[env.index] == Instance.LIVE for env in worker.envs)
        if process.stage is Stage.STARTING and all_live:
            process.stage = Stage.RUNNING
            # Waiting for the answer keeps a leak out of the baseline.
            self._processes.ask(worker.node, m.Settle(process.number))
