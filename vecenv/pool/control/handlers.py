"""What workers and supervisors report. A handler records it, and leaves all that follows to `reconcile`."""

from __future__ import annotations

import time
from typing import Any

from vecenv.data import descriptions
from vecenv.data.descriptions import Description
from vecenv.data.pickling import Pickled
from vecenv.data.recordings import CALL_EFFECT, SET_ATTR, Change
from vecenv.data.snapshots import GENERATOR, GLOBAL
from vecenv.errors import InsufficientMemoryError, SpecMismatchError, StartupError, blamed
from vecenv.launch.base import Node
from vecenv.pool.control.processes import TICK, Processes
from vecenv.pool.control.tapes import hear_of_tape
from vecenv.pool.facts import Facts, Sharing
from vecenv.pool.members import EnvRecord, ReplayStage, ResetRequest, Stage, WorkerProcess, WorkerRecord
from vecenv.pool.states import Instance, State
from vecenv.pool.telemetry.event_log import EventLog
from vecenv.pool.telemetry.installed_files import InstalledFiles
from vecenv.pool.telemetry.run_record import RunRecord
from vecenv.transport import messages as m
from vecenv.transport.queues import STEP_TIMES

_NEXT_PIECE = 0.01  # seconds to wait for the rest of a message


class Handlers:
    """No handler sends a message, starts a process or judges a failure."""

    def __init__(
        self,
        facts: Facts,
        processes: Processes,
        event_log: EventLog,
        files: InstalledFiles,
        record: RunRecord,
    ) -> None:
        self._facts = facts
        self._states = facts.states
        self._processes = processes
        self._event_log = event_log
        self._files = files
        self._record = record
        self._latest: tuple[bytes, Description] | None = None
        self._steps_timed = 0

    def hear(self) -> None:
        """Record all that has arrived. A message that has begun to arrive is read to its end."""
        poller = self._processes.poller
        wait = 0.0
        deadline = time.perf_counter() + TICK
        while True:
            ready = poller.wait(wait)
            wait = _NEXT_PIECE if poller.serve(ready) else 0.0
            while poller.inbox:
                connection, message = poller.inbox.popleft()
                owner = connection.owner
                if not isinstance(owner, WorkerRecord):
                    self._from_supervisor(owner, message)
                elif owner.process and owner.process.connection is connection and not self._facts.broken:
                    self._from_worker(owner, owner.process, message)
            if not ready or time.perf_counter() > deadline:
                return

    # From supervisors

    def _from_supervisor(self, node: Node, message: Any) -> None:
        if node.lost:
            return
        if message is None:
            for end in self._processes.lose(node):
                self._about_process(end)
            return
        node.booted = True
        node.pinged = False
        node.silence = 0.0
        if isinstance(message, m.Started | m.OverSoftLimit | m.Exited):
            self._about_process(message)
        elif isinstance(message, m.Shortage) and None not in self._facts.errors:
            error = InsufficientMemoryError(message.message, message.fits)
            self._facts.errors[None] = error
            self._facts.unlogged_errors.append(error)
        else:
            self.notice(message)

    def notice(self, message: Any) -> None:
        """What changes no state, and so is heard during a close too."""
        if isinstance(message, m.Warned):
            self._event_log.warn(message.message)
        elif isinstance(message, m.Usage):
            processes = self._processes.by_number
            for number in message.memory.keys() & processes.keys():
                self._record.measured(processes[number].connection.owner.index, *message.memory[number])

    def _about_process(self, message: m.Started | m.OverSoftLimit | m.Exited) -> None:
        process = self._processes.by_number.get(message.launch)
        if process is None or process.exit is not None:
            return
        if isinstance(message, m.Started):
            process.pid = message.pid
            return
        if isinstance(message, m.Exited):
            process.exit = message
            process.connection.drain()  # what it finished before it died is real
        else:
            process.reports.append(message)
        self._facts.unsettled.add(process.connection.owner)

    # From workers

    def _from_worker(self, worker: WorkerRecord, process: WorkerProcess, message: Any) -> None:
        match message:
            case m.InfoKind():
                self._facts.rows.signatures[message.number] = message.signature
            case m.Built() | m.Replayed() if worker in self._facts.newcomers:
                process.reports.append(message)
                self._facts.unsettled.add(worker)
            case _ if not worker.envs:
                self._from_spare(worker, process, message)
            case m.Completion():
                self._completed(worker, process, message)
            case m.Taped():
                hear_of_tape(self._facts, worker, process, message)
            case m.Built():
                self._built(worker, process, message)
            case m.Replayed():
                self._replayed(worker, process, message)
            case m.Returned():
                self._returned(worker, process, message)
            case m.Snapshots():
                self._keep(message)
            case m.Sources():
                self._learn_sources(message)
            case m.Warned():
                self._event_log.warn_once(message.message, message.subject)
            case m.Described() if message.env in worker.env_ids:  # and not a spare's, before it took over
                self._described(message)
            case m.Timed():
                process.timed = message
                self._facts.unsettled.add(worker)

    def _from_spare(self, spare: WorkerRecord, process: WorkerProcess, message: Any) -> None:
        if message is None and process.stage is Stage.READY:  # its exit is yet to be reported
            process.stage = Stage.PREPARING
        elif isinstance(message, m.Prepared) and (message.faults or message.read_index):
            process.reports.append(message)
            self._facts.unsettled.add(spare)
        elif isinstance(message, m.Prepared):
            process.stage = Stage.READY
            spare.budget.succeeded()

    def _completed(self, worker: WorkerRecord, process: WorkerProcess, completion: m.Completion) -> None:
        facts = self._facts
        facts.rows.take_in(completion)
        if completion.seconds:
            self._steps_timed += 1
            facts.queues.step_times[worker.place, self._steps_timed % STEP_TIMES] = completion.seconds
        for index in completion.proven:
            env = facts.envs[index]
            env.on_trial = False
            env.failed_trials = 0
            env.budget.succeeded()
            worker.budget.succeeded()
        if completion.is_reset:
            self._were_reset(worker, completion)
        else:
            self._were_stepped(completion)
        if completion.faults:
            process.reports.append(completion.faults)
        if completion.retiring is not None:
            process.reports.append(completion.retiring)
        if completion.is_reset or completion.paused or process.reports or facts.has_resumptions(worker):
            facts.unsettled.add(worker)

    def _were_stepped(self, completion: m.Completion) -> None:
        envs = self._facts.envs
        finished = completion.env_ids
        if completion.faults or completion.paused:
            unfinished = {*(fault.env for fault in completion.faults), *completion.paused}
            finished = [env for env in finished if envs[env].index not in unfinished]
        self._states.commit(finished, completion.finished)
        for env in completion.paused:
            envs[env].request = ResetRequest(resumes=True)
            self._states.queue_reset(envs[env].env_ids, None)

    def _were_reset(self, worker: WorkerRecord, completion: m.Completion) -> None:
        facts = self._facts
        failed = {fault.env for fault in completion.faults}
        for index in completion.env_ids:
            env = facts.envs[index]
            if self._states.of_env[index] != State.RESETTING:
                continue
            if index in failed:
                self._states.move(env.env_ids, State.QUEUED)
            else:
                self._begin_episode(env)
        if completion.needs_own_worker:
            facts.idle_size = completion.idle_size
            self._needs_own_worker()
            for env in worker.envs:  # it stopped short of these
                if self._states.of_env[env.index] == State.RESETTING:
                    self._states.move(env.env_ids, State.QUEUED)
        elif facts.sharing is Sharing.PROBING and len(failed) < len(completion.env_ids):
            facts.sharing = Sharing.DECIDED

    def _begin_episode(self, env: EnvRecord) -> None:
        if env.request.resumes:
            self._facts.rows.restore_outcomes(env.env_ids)
        env.ran = True
        env.was_killed_unused = False
        if env.kept.snapshot:  # a later instance must not repeat this one's draws
            env.kept = env.kept.without(GENERATOR, GLOBAL)
        self._states.move_instance(env.env_ids, Instance.LIVE)
        self._states.finish(env.env_ids, time.perf_counter())

    def _built(self, worker: WorkerRecord, process: WorkerProcess, built: m.Built) -> None:
        for index in built.env_ids:
            env = self._facts.envs[index]
            if env.resumption is None:
                self._states.move_instance(env.env_ids, Instance.FRESH)
            else:  # it may have been ordered before there was a recording for it
                is_for_replay = env.resumption.stage is ReplayStage.DUE
                self._states.move_instance(
                    env.env_ids, Instance.REPLAYING if is_for_replay else Instance.DOWN
                )
        if process.stage is Stage.RUNNING:
            process.reports.append(built)
        if built.faults:
            process.reports.append(built.faults)
        if built.needs_own_worker:
            self._needs_own_worker()
            for env in worker.envs:  # it stopped short of these
                if self._states.instances[env.index] == Instance.BUILDING:
                    self._states.move_instance(env.env_ids, Instance.DOWN)
        self._facts.unsettled.add(worker)

    def _replayed(self, worker: WorkerRecord, process: WorkerProcess, replayed: m.Replayed) -> None:
        facts = self._facts
        env = facts.envs[replayed.env]
        if replayed.needs_own_worker:
            self._needs_own_worker()
        if replayed.row is not None and env.is_replaying:
            facts.rows.take_in(replayed.row)
            self._begin_episode(env)
            if facts.sharing is Sharing.PROBING:
                facts.sharing = Sharing.DECIDED
        process.reports.append(replayed)
        facts.unsettled.add(worker)

    def _needs_own_worker(self) -> None:
        if self._facts.sharing is Sharing.PROBING:
            self._facts.sharing = Sharing.MUST_SEPARATE

    def _described(self, message: m.Described) -> None:
        facts = self._facts
        env = facts.envs[message.env]
        # Most envs of a pool say the same, and comparing spaces is slow.
        if self._latest is None or self._latest[0] != message.description:
            self._latest = message.description, descriptions.unpack(message.description)
        description = self._latest[1]
        # A new instance with the same fingerprint is itself news.
        if description is facts.descriptions.of_env.get(env.index) and description.fingerprint is None:
            return
        try:
            facts.descriptions.add(env.env_ids, description, env.ctx_seed)
            if facts.rows.grow(description.columns):
                facts.unsettle_all()
        except (SpecMismatchError, StartupError, InsufficientMemoryError) as error:
            if env.built_with is None:
                facts.break_down(error)
            else:  # the fault is its task's
                facts.fail(env.env_ids, blamed(error, env.env_ids, "build"))
            facts.unlogged_errors.append(error)

    def _learn_sources(self, message: m.Sources) -> None:
        """The first version of each module is the one that every worker gets."""
        self._files.add(message.installed)
        if not message.frozen.keys() <= self._facts.sources.keys():
            self._facts.sources = {**message.frozen, **self._facts.sources}
            self._facts.unsettle_all()

    def _keep(self, message: m.Snapshots) -> None:
        for index, parts in message.parts.items():
            env = self._facts.envs[index]
            env.kept = env.kept.with_snapshot(parts)
        for action, error in message.problems.items():
            self._event_log.warn_once(f"Could not {action} ({error}). The run goes on without that.", action)

    def _returned(self, worker: WorkerRecord, process: WorkerProcess, message: m.Returned) -> None:
        envs = self._facts.envs
        journal = self._facts.journal
        call, _ = process.calls.popleft()
        call.results.update(message.results)
        if call.verb == "set_attr":
            for env in message.results:
                envs[env].kept = envs[env].kept.with_attribute(call.name, call.arguments[env])
                journal.note_change(env, Change(message.after, SET_ATTR, call.name, call.arguments[env]))
        for env, parts in message.effects.items():
            if parts is None:
                journal.lose(
                    env, f"a replay would lack the effects of the call of {call.name!r}", message.after
                )
            for key, part in (parts or {}).items():
                journal.note_change(env, Change(message.after, CALL_EFFECT, key, Pickled.from_data(part)))
        for env in message.unkept:
            envs[env].unkept_calls.add(call.name)
        if message.changed:
            self._facts.sharing = Sharing.DECIDED
        for fault in message.faults:
            if fault.phase == m.Phase.CALL:
                call.results[fault.env] = fault
            else:  # before the call, as in the reset that prepares a rebuilt env for it
                call.unasked.add(fault.env)
        lost = [fault for fault in message.faults if fault.phase != m.Phase.CALL or fault.kind == "exited"]
        if lost:
            process.reports.append(lost)
        self._facts.unsettled.add(worker)
