"""What follows from an env's fault, a worker's death or a recycling: a restart or an error, and an event."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace

from vecenv.data.snapshots import ATTRIBUTE, STATE, WRAPPER
from vecenv.data.text import LINE_LIMIT, plain_text
from vecenv.errors import InsufficientMemoryError, VecEnvError
from vecenv.pool.dispatcher import Dispatcher
from vecenv.pool.event_log import EventLog
from vecenv.pool.failures import Failure, fatal_error
from vecenv.pool.members import Env, Launch, Worker
from vecenv.pool.sources import InstalledFiles
from vecenv.pool.spares import Spares
from vecenv.pool.states import Instance, State
from vecenv.pool.stats import Counters
from vecenv.records import Event
from vecenv.transport import messages as m

_ONCE_IN_A_PROCESS = "If the env can be built only once in a process, pass num_workers=num_envs."
HOW_TO_KEEP = (
    ". To keep them, give the env state_dict() and load_state_dict(), or use RestartPolicy.keep_attrs."
)


def lacks_effects(calls: Iterable[str]) -> str:
    names = plain_text(", ".join(map(repr, sorted(calls))), LINE_LIMIT)
    return f"lacks the effects of the call of {names}, which changed more than plain attributes"


class Restarts:
    def __init__(
        self,
        dispatcher: Dispatcher,
        event_log: EventLog,
        counters: Counters,
        spares: Spares,
        sources: InstalledFiles,
    ) -> None:
        self._dispatcher, self._event_log, self._counters = dispatcher, event_log, counters
        self._states, self._group, self._envs = dispatcher.states, dispatcher.group, dispatcher.envs
        self._units, self._spares, self._sources = dispatcher.units, spares, sources

    def faulted(self, worker: Worker, faults: Sequence[m.Fault]) -> None:
        """Envs have raised, and their worker is alive."""
        assert worker.launch is not None
        found = None
        for fault in faults:
            env, hopeless = self._envs[fault.env], fault.kind in ("fatal", "data", "unusable")
            peers = self._units.peers(env.index)
            if fault.kind == "rebuild":
                self._take_down(peers)
                self._redo_work(peers)
                continue
            if found is None:
                found = (
                    self._group.ask(worker.node, m.Inspect(worker.launch.number, hopeless)) or m.Inspected()
                )
            failure = Failure.of_fault(fault, worker.index, tuple(peers), found)
            if (
                fault.phase == m.Phase.BUILD
                and env.index != worker.env_ids[0]
                and not (env.ran or fault.kind == "unusable")
            ):
                failure = replace(failure, advice=_ONCE_IN_A_PROCESS)
            # What looks like a bug may be the work of a simulator that has just died, or of a snapshot.
            excused = found.dead_child or (env.on_trial and env.kept.has(ATTRIBUTE, STATE))
            if hopeless and not (excused and fault.kind != "unusable"):
                if fault.phase in (m.Phase.BUILD, m.Phase.RESTORE):
                    self._take_down(peers)
                self.record(failure.event(), env.index, failure.progress)
                self._dispatcher.fail([env.index], fatal_error(failure, fault.kind))
            elif fault.kind == "relaunched":
                self._states.move_instance(env.index, Instance.FRESH)
                if self._charge(env, failure, env.ran) is not None:
                    self._redo_work(peers)
            else:
                self._replace_env(env, failure)

    def _replace_env(self, env: Env, failure: Failure) -> None:
        """In its own worker, unless a spare is ready, or that was tried and the process may be at fault."""
        worker, peers = env.worker, failure.env_ids
        new_worker = env.budget.is_retrying and not self._dispatcher.settings.inline
        self._doubt_snapshot(env, failure)
        self._take_down(peers)
        delay = self._charge(env, failure, env.ran, worker.env_ids if new_worker else peers)
        if delay is None:
            return
        self._redo_work(peers)
        if self._spares.take_over(worker):
            return
        if new_worker:
            self._group.dismiss(worker, delay)
            return
        for peer in peers:
            self._envs[peer].build_at = time.perf_counter() + delay

    def _doubt_snapshot(self, env: Env, failure: Failure) -> None:
        """Drop one that two instances in a row have failed on. The wrappers' statistics seldom are the cause."""
        untouched = failure.phase in (m.Phase.IDLE, m.Phase.BUILD, m.Phase.CLOSE) or failure.kind == "lost"
        if not env.on_trial or untouched:
            return
        env.failed_trials += 1
        if env.failed_trials < 2:
            return
        if env.kept.has(ATTRIBUTE, STATE):
            env.kept = env.kept.without(ATTRIBUTE, STATE)
            what = "its own kept state is"
        else:
            env.kept = env.kept.without(WRAPPER)
            what = "the statistics of its wrappers are"
        self._event_log.warn(
            f"Env {env.index} has failed twice before its first step after it was restored, so {what} dropped."
        )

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
            others = [env for env in worker.env_ids if self._states.instance(env) < Instance.DOWN]
            self._take_down(others)
            self._redo_work(others)
            self._relaunch(worker, launch.backoff)
            return
        if (culprit := self._culprit(failure)) is not None:
            self._doubt_snapshot(self._envs[culprit], failure)
        self._take_down(worker.env_ids)
        ran = any(self._envs[env].ran for env in (worker.env_ids if culprit is None else [culprit]))
        delay = self._charge(worker, failure, ran)
        if delay is not None:
            self._redo_work(worker.env_ids)
            self._relaunch(worker, delay)

    def _relaunch(self, worker: Worker, delay: float) -> None:
        if not self._spares.take_over(worker):
            self._group.schedule(worker, delay)

    def recycle(self, worker: Worker, reason: str, progress: m.Progress) -> None:
        """A worker with one env has stopped between two episodes."""
        env = self._envs[worker.env_ids[0]]
        message = f"Env {env.index} (worker {worker.index}) is being recycled: {reason}"
        self.record(Event(time.time(), "recycle", worker.index, (env.index,), message), env.index, progress)
        self._dispatcher.downtime.begin("recycle", [env.index], 0.0)
        self._counters.recycles += 1
        self._group.dismiss(worker, 0.0)
        self._take_down([env.index])
        self._redo_work([env.index])
        self._spares.take_over(worker)

    def _take_down(self, env_ids: Sequence[int]) -> None:
        for env in env_ids:
            self._dispatcher.rows.fetch_left_behind(env)
            if self._states.instance(env) is not Instance.ABANDONED:
                self._states.move_instance(env, Instance.DOWN)
        for env in self._units.leaders_of(env_ids):
            self._envs[env].count_restart()
            for name in self._envs[env].unkept_calls:
                self._event_log.warn_once(f"A rebuilt env {lacks_effects([name])}{HOW_TO_KEEP}")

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
                states.commit(peers, time.perf_counter())

    def _culprit(self, failure: Failure) -> int | None:
        return failure.env_ids[0] if len(self._units.leaders_of(failure.env_ids)) == 1 else failure.culprit

    def _charge(
        self, member: Env | Worker, failure: Failure, ran: bool, replaced: Sequence[int] = ()
    ) -> float | None:
        """Seconds until the restart, or `None` if there will be none. It may replace more envs than failed."""
        outcome, event = member.budget.charge(failure, time.perf_counter(), ran), failure.event()
        if len(replaced) > len(failure.env_ids) and not isinstance(outcome, VecEnvError):
            message = f"{event.message}. That was a retry, so its whole worker is replaced"
            event = replace(event, env_ids=tuple(replaced), message=message)
        self.record(event, self._culprit(failure), failure.progress)
        for env in filter(failure.blames, failure.env_ids):
            self._envs[env].failures += 1
        self._dispatcher.downtime.begin(event.kind, event.env_ids, failure.stalled)
        if isinstance(outcome, VecEnvError):
            self._dispatcher.fail(failure.env_ids, outcome)
            return None
        self._counters.restarts += 1
        self._dispatcher.workers[failure.worker].restarts += 1
        return outcome

    def record_error(self, error: VecEnvError, progress: m.Progress | None = None) -> None:
        """One that ends the run, although no env has raised or died."""
        kind = "memory" if isinstance(error, InsufficientMemoryError) else "exception"
        culprit = error.env_ids[0] if len(self._units.leaders_of(error.env_ids)) == 1 else None
        worker = self._envs[error.env_ids[-1]].worker.index if error.env_ids else 0
        message = plain_text(str(error), LINE_LIMIT)
        self.record(Event(time.time(), kind, worker, error.env_ids, message), culprit, progress)

    def record(self, event: Event, culprit: int | None, progress: m.Progress | None) -> None:
        step, episode = progress or (None, None)
        seed = None if culprit is None else self._envs[culprit].given_seed
        message = event.message + self._sources.changes()
        unkept = {name for env in event.env_ids for name in self._envs[env].unkept_calls}
        if unkept:
            message += f". Its next instance {lacks_effects(unkept)}"
        event = replace(
            event, message=message, run=self._event_log.run, seed=seed, episode=episode, step=step
        )
        self._event_log.add(event)
        summary = {
            "time": event.time,
            "kind": event.kind,
            "worker": event.worker,
            "message": event.message[:500],
        }
        self._group.broadcast(m.Publish(summary))
