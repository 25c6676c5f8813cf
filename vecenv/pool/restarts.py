"""What follows from an env's fault, a worker's death or a recycling: a restart or an error, and an event."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace

from vecenv.errors import VecEnvError
from vecenv.pool.dispatcher import Dispatcher
from vecenv.pool.event_log import EventLog
from vecenv.pool.failures import Failure, fatal_error
from vecenv.pool.members import Env, Launch, Worker
from vecenv.pool.states import Instance, State
from vecenv.pool.stats import Counters
from vecenv.records import Event
from vecenv.transport import messages as m


class Restarts:
    def __init__(self, dispatcher: Dispatcher, event_log: EventLog, counters: Counters) -> None:
        self._dispatcher, self._event_log, self._counters = dispatcher, event_log, counters
        self._states, self._group, self._envs = dispatcher.states, dispatcher.group, dispatcher.envs
        self._units = dispatcher.units

    def faulted(self, worker: Worker, faults: Sequence[m.Fault]) -> None:
        """Envs have raised. Their worker lives on."""
        assert worker.launch is not None
        found = None
        for fault in faults:
            env, hopeless = self._envs[fault.env], fault.kind in ("fatal", "data", "unusable")
            if found is None:
                found = (
                    self._group.ask(worker.node, m.Inspect(worker.launch.number, hopeless)) or m.Inspected()
                )
            peers = self._units.peers(env.index)
            failure = Failure.of_fault(fault, worker.index, tuple(peers), found)
            # What looks like a bug may be the work of a simulator that has just died.
            if hopeless and not (found.dead_child and fault.kind != "unusable"):
                if fault.phase == m.Phase.BUILD:
                    self._take_down(peers)
                self._dispatcher.fail([env.index], fatal_error(failure, fault.kind))
                continue
            if fault.kind == "relaunched":
                self._states.move_instance(env.index, Instance.FRESH)
            else:
                self._take_down(peers)
            delay = self._charge(env, failure, env.ran)
            if delay is not None:
                build_at = time.monotonic() + delay
                for peer in peers:
                    self._envs[peer].build_at = build_at
                self._redo_work(peers)

    def died(self, worker: Worker, launch: Launch, end: m.Exited) -> None:
        if self._units.size > 1:  # no one of its envs is at fault
            end = end._replace(env=None)
        failure = Failure.of_exit(end, worker.index, tuple(worker.env_ids))
        for call, env_ids in launch.calls:
            if end.phase == m.Phase.CALL and call is launch.calls[0][0] and not launch.leaving:
                call.results.update(dict.fromkeys(env_ids, failure))
            else:
                call.unasked.update(env_ids)
        if launch.leaving:
            self._group.schedule(worker, 0.0)
            return
        envs = [self._envs[env] for env in worker.env_ids]
        self._take_down(worker.env_ids)
        ran = any(env.ran for env in envs) if failure.culprit is None else self._envs[failure.culprit].ran
        delay = self._charge(worker, failure, ran)
        if delay is not None:
            self._redo_work(worker.env_ids)
            self._group.schedule(worker, delay)

    def recycle(self, worker: Worker, reason: str, progress: m.Progress) -> None:
        """A worker with one env has stopped between two episodes."""
        assert worker.launch is not None
        env = self._envs[worker.env_ids[0]]
        message = f"Env {env.index} (worker {worker.index}) is being recycled: {reason}"
        self._record(Event(time.time(), "recycle", worker.index, (env.index,), message), env.index, progress)
        self._counters.recycles += 1
        worker.launch.leaving = True
        self._group.post(worker, m.Close())
        self._take_down([env.index])
        self._redo_work([env.index])

    def _take_down(self, env_ids: Sequence[int]) -> None:
        for env in env_ids:
            self._dispatcher.rows.fetch_left_behind(env)
            if self._states.instance(env) is not Instance.ABANDONED:
                self._states.move_instance(env, Instance.DOWN)
        for env in self._units.leaders_of(env_ids):
            self._envs[env].count_restart()

    def _redo_work(self, env_ids: Iterable[int]) -> None:
        """For envs whose instances are gone. A step that was committed stands."""
        states = self._states
        for leader in self._units.leaders_of(env_ids):
            state, peers = states.state(leader), self._units.peers(leader)
            if state is State.RESETTING:
                for env in peers:
                    states.move(env, State.QUEUED)
            elif state is State.STEPPING and all(running := list(map(states.is_running, peers))):
                self._dispatcher.answer_step(leader)
            elif state is State.STEPPING and any(running):  # it died in the middle of its commit
                states.commit(peers, time.monotonic())

    def _charge(self, member: Env | Worker, failure: Failure, ran: bool) -> float | None:
        """Seconds until the restart, or `None` if there will be none."""
        culprit = failure.env_ids[0] if len(self._units.leaders_of(failure.env_ids)) == 1 else failure.culprit
        self._record(failure.event(), culprit, failure.progress)
        outcome = member.budget.charge(failure, time.monotonic(), ran)
        if isinstance(outcome, VecEnvError):
            self._dispatcher.fail(failure.env_ids, outcome)
            return None
        self._counters.restarts += 1
        self._dispatcher.workers[failure.worker].restarts += 1
        return outcome

    def _record(self, event: Event, culprit: int | None, progress: m.Progress | None) -> None:
        step, episode = progress or (None, None)
        seed = None if culprit is None else self._envs[culprit].given_seed
        event = replace(event, run=self._event_log.run, seed=seed, episode=episode, step=step)
        self._event_log.add(event)
        summary = {
            "time": event.time,
            "kind": event.kind,
            "worker": event.worker,
            "message": event.message[:500],
        }
        self._group.broadcast(m.Publish(summary))
