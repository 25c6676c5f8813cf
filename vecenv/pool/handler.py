"""The one handler for all that workers and supervisors report by message."""

from __future__ import annotations

import pickle
import time
from typing import Any

from vecenv.data.descriptions import Description
from vecenv.data.snapshots import GENERATOR, GLOBAL
from vecenv.errors import InsufficientMemoryError, SpecMismatchError, StartupError, VecEnvError, blamed
from vecenv.pool.dispatcher import Dispatcher
from vecenv.pool.event_log import EventLog
from vecenv.pool.members import Launch, Worker
from vecenv.pool.regrouping import regroup
from vecenv.pool.restarts import Restarts
from vecenv.pool.run_record import RunRecord
from vecenv.pool.sources import InstalledFiles
from vecenv.pool.spares import Spares
from vecenv.pool.states import Instance, State
from vecenv.pool.stats import Counters
from vecenv.transport import messages as m


class Handler:
    """The worker group's listener."""

    def __init__(
        self, dispatcher: Dispatcher, event_log: EventLog, counters: Counters, record: RunRecord
    ) -> None:
        self._dispatcher, self._event_log, self._counters = dispatcher, event_log, counters
        self._states, self._rows, self._envs = dispatcher.states, dispatcher.rows, dispatcher.envs
        self._units, self._record = dispatcher.units, record
        self._spares, self._sources = Spares(dispatcher, event_log), InstalledFiles(event_log.warn_once)
        self.restarts = Restarts(dispatcher, event_log, counters, self._spares, self._sources)
        dispatcher.refused = self.restarts.record_error
        self._latest: tuple[bytes, Description] | None = None

    def launched(self, worker: Worker) -> None:
        self._dispatcher.set_up(worker)
        if worker.env_ids:
            self._dispatcher.host(worker)
        else:
            self._spares.advance()

    def died(self, worker: Worker, launch: Launch, end: m.Exited) -> None:
        if not self._dispatcher.broken:
            (self.restarts if worker.env_ids else self._spares).died(worker, launch, end)

    def stranded(self, worker: Worker, error: VecEnvError) -> None:
        if worker.env_ids:
            self._dispatcher.fail(worker.env_ids, blamed(error, worker.env_ids, "build"))
            self.restarts.record_error(error)
        else:
            self._spares.give_up(str(error))

    def short_of_memory(self, shortage: m.Shortage) -> None:
        if None not in self._dispatcher.errors:
            error = self._dispatcher.errors[None] = InsufficientMemoryError(shortage.message, shortage.fits)
            self.restarts.record_error(error)

    def warned(self, message: str) -> None:
        self._event_log.warn(message)

    def measured(self, worker: Worker, size: int, baseline: int | None) -> None:
        self._record.measured(worker.index, size, baseline)

    def is_awaited(self, worker: Worker) -> bool:
        assert worker.launch is not None
        if worker.launch.calls or worker.launch.leaving:
            return True
        states = self._states
        return any(
            states.is_with_worker(e) or states.instance(e) is Instance.BUILDING for e in worker.env_ids
        )

    def ticked(self) -> None:
        for worker in list(self._dispatcher.deferred):
            self._dispatcher.advance(worker)
        self._spares.advance()
        self._dispatcher.publish_again()
        self._dispatcher.downtime.update()
        self._record.tick()

    def replied(self, worker: Worker, reply: Any) -> None:
        if self._dispatcher.broken:
            return
        match reply:
            case _ if not worker.env_ids:
                self._spares.replied(worker, reply)
            case m.Completion():
                self._completed(worker, reply)
            case m.Built():
                self._built(worker, reply)
            case m.Returned():
                self._returned(worker, reply)
            case m.Snapshots():
                self._keep(reply)
            case m.Sources():
                self._sources.add(reply.installed)
                self._dispatcher.share_sources(reply.frozen)
            case m.Warned():
                self._event_log.warn_once(reply.message, reply.subject)
            case m.Described() if reply.env in worker.env_ids:  # and not a spare's, before it took over
                self._described(reply)
            case m.InfoKind():
                self._rows.signatures[reply.number] = reply.signature
            case m.Attached():
                for env in worker.env_ids:
                    self._rows.fetch_left_behind(env, reply.generation)

    def _completed(self, worker: Worker, completion: m.Completion) -> None:
        dispatcher, states, launch = self._dispatcher, self._states, worker.launch
        self._rows.take_in(completion)
        if completion.seconds:
            self._counters.add_step_time(worker.place, completion.seconds)
        for env in completion.proven:
            self._envs[env].on_trial = False
            self._envs[env].failed_trials = 0
            self._envs[env].budget.succeeded()
            worker.budget.succeeded()
        unfinished = {*self._units.with_peers(fault.env for fault in completion.faults), *completion.paused}
        finished = (
            [env for env in completion.env_ids if env not in unfinished] if unfinished else completion.env_ids
        )
        if completion.is_reset:
            for env in self._units.with_peers(finished):
                if states.state(env) is State.RESETTING:
                    self._was_reset(env)
        else:
            states.commit(finished, completion.finished)
        for env in completion.paused:
            states.commit_last_step(env)
            dispatcher.answer_step(env)
        self.restarts.faulted(worker, completion.faults)
        if completion.retiring is not None and worker.launch is launch:  # else a spare has its row
            self.restarts.recycle(worker, *completion.retiring)
        if completion.needs_own_worker:
            for env in worker.env_ids:  # it stopped short of these
                if states.state(env) is State.RESETTING:
                    states.move(env, State.QUEUED)
            regroup(dispatcher)
        if completion.is_reset and finished:
            dispatcher.probing = False
            dispatcher.downtime.update()
            self._settle(worker)
        if unfinished or completion.needs_own_worker:
            dispatcher.advance(worker)

    def _was_reset(self, env: int) -> None:
        if self._envs[env].request.resumes:
            self._rows.restore_outcome(env)
        self._envs[env].ran = True
        if self._envs[env].kept.snapshot:  # a later instance must not repeat this one's draws
            self._envs[env].kept = self._envs[env].kept.without(GENERATOR, GLOBAL)
        self._states.move_instance(env, Instance.LIVE)
        self._states.finish(env, time.perf_counter())

    def _settle(self, worker: Worker) -> None:
        """Once all of a launch's envs have been reset, its memory's growth counts from there."""
        launch = worker.launch
        assert launch is not None
        if not launch.settled and all(self._states.instance(env) is Instance.LIVE for env in worker.env_ids):
            launch.settled = True
            # Waiting for the answer keeps a leak out of the baseline.
            self._dispatcher.group.ask(worker.node, m.Settle(launch.number))
            self._dispatcher.leave_gate(worker, resetting=True, through=True)
            self._spares.advance()

    def _built(self, worker: Worker, built: m.Built) -> None:
        dispatcher, states = self._dispatcher, self._states
        for env in self._units.with_peers(built.env_ids):
            states.move_instance(env, Instance.FRESH)
        if worker.node and worker.launch and worker.launch.settled:
            worker.node.connection.send(m.Rebuilt(worker.launch.number))
        self.restarts.faulted(worker, built.faults)
        if built.needs_own_worker:
            for env in worker.env_ids:  # it stopped short of these
                if states.instance(env) is Instance.BUILDING:
                    states.move_instance(env, Instance.DOWN)
            regroup(dispatcher)
        if all(map(dispatcher.is_built, worker.env_ids)):
            dispatcher.leave_gate(worker, resetting=False, through=True)
        dispatcher.advance(worker)

    def _described(self, reply: m.Described) -> None:
        # Most envs of a pool say the same, and comparing spaces is slow.
        if self._latest is None or self._latest[0] != reply.description:
            self._latest = reply.description, pickle.loads(reply.description)
        description = self._latest[1]
        try:
            peers = self._units.peers(reply.env)
            self._dispatcher.descriptions.add(peers, description, self._envs[reply.env].ctx_seed)
            if self._rows.grow(description.columns, in_use=self._counters.began is not None):
                for worker in self._dispatcher.workers:
                    self._dispatcher.attach(worker)
        except (SpecMismatchError, StartupError, InsufficientMemoryError) as error:
            self._dispatcher.break_down(error)
            self.restarts.record_error(error)

    def _keep(self, reply: m.Snapshots) -> None:
        for env, parts in reply.parts.items():
            self._envs[env].kept = self._envs[env].kept.with_snapshot(parts)
        for action, error in reply.problems.items():
            self._event_log.warn_once(f"Could not {action} ({error}). The run goes on without that.", action)

    def _returned(self, worker: Worker, reply: m.Returned) -> None:
        assert worker.launch is not None
        call, _ = worker.launch.calls.popleft()
        call.results.update(reply.results)
        if call.verb == "set_attr":
            for env in reply.results:
                self._envs[env].kept = self._envs[env].kept.with_attribute(call.name, call.arguments[env])
        for env in reply.unkept:
            self._envs[env].unkept_calls.add(call.name)
        if reply.changed:
            self._dispatcher.probing = False
        for fault in reply.faults:
            if fault.phase == m.Phase.CALL:
                call.results[fault.env] = fault
            else:  # before the call, as in the reset that prepares a rebuilt env for it
                call.unasked.add(fault.env)
        lost = [fault for fault in reply.faults if fault.phase != m.Phase.CALL or fault.kind == "exited"]
        self.restarts.faulted(worker, lost)
        self._dispatcher.advance(worker)
