"""Judging an env's fault, a worker's death or a recycling: which instances are gone, and whether they come back."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace

from vecenv.data.snapshots import ATTRIBUTE, STATE, WRAPPER
from vecenv.data.text import LINE_LIMIT, plain_text
from vecenv.errors import InsufficientMemoryError, VecEnvError
from vecenv.pool.control.processes import Processes
from vecenv.pool.facts import Facts
from vecenv.pool.members import EnvRecord, Stage, WorkerProcess, WorkerRecord
from vecenv.pool.recovery.failures import Failure, RestartBudget, fatal_error
from vecenv.pool.recovery.spares import Spares
from vecenv.pool.states import Instance
from vecenv.pool.telemetry.downtime import Downtime
from vecenv.pool.telemetry.event_log import EventLog
from vecenv.pool.telemetry.installed_files import InstalledFiles
from vecenv.pool.telemetry.stats import Counters
from vecenv.records import Event
from vecenv.transport import messages as m

_ONCE_IN_A_PROCESS = "If the env can be built only once in a process, pass num_workers=num_envs."
_HOPELESS = ("fatal", "data", "unusable")
_OWN_STATE = frozenset([ATTRIBUTE, STATE])
HOW_TO_KEEP = (
    ". To keep them, give the env state_dict() and load_state_dict(), or use RestartPolicy.keep_attrs."
)


def lacks_effects(calls: Iterable[str]) -> str:
    names = plain_text(", ".join(map(repr, sorted(calls))), LINE_LIMIT)
    return f"lacks the effects of the call of {names}, which changed more than plain attributes"


class Restarts:
    """It takes instances down, charges budgets and records events. `reconcile` then brings back what is down."""

    def __init__(
        self,
        facts: Facts,
        processes: Processes,
        spares: Spares,
        event_log: EventLog,
        counters: Counters,
        files: InstalledFiles,
        downtime: Downtime | None,
    ) -> None:
        self._facts = facts
        self._states = facts.states
        self._processes = processes
        self._spares = spares
        self._event_log = event_log
        self._counters = counters
        self._files = files
        self._downtime = downtime

    def judge(self, worker: WorkerRecord) -> None:
        """Go through what a worker's process has reported, oldest first, and then its exit."""
        process = worker.process
        if process is None:
            return
        while process.reports:
            match report := process.reports.popleft():
                case m.Built() if worker.node is not None:
                    worker.node.connection.send(m.Rebuilt(process.number))
                case m.OverSoftLimit():
                    self._processes.post(worker, m.Retire(report.reason))
                case m.Retiring():
                    self._recycle(worker, report)
                case list():
                    self._judge_faults(worker, process, report)
        if process.exit is not None:
            self._processes.disconnect(worker)
            self._judge_exit(worker, process, process.exit)

    def _judge_faults(self, worker: WorkerRecord, process: WorkerProcess, faults: Sequence[m.Fault]) -> None:
        """Envs have raised, and their process has lived to tell."""
        found = None
        for fault in faults:
            env = self._facts.envs[fault.env]
            if fault.kind == "rebuild":
                self._take_down([env])
                continue
            if found is None:
                question = m.Inspect(process.number, wait=fault.kind in _HOPELESS)
                found = self._processes.ask(worker.node, question) or m.Inspected()
            failure = Failure.of_fault(fault, worker.index, tuple(env.env_ids), found)
            never_built = fault.phase == m.Phase.BUILD and not env.ran and fault.kind != "unusable"
            if never_built and env is not worker.envs[0]:
                failure = replace(failure, advice=_ONCE_IN_A_PROCESS)
            if _is_hopeless(env, fault, found):
                if fault.phase in (m.Phase.BUILD, m.Phase.RESTORE):
                    self._take_down([env])
                self._record(failure.event(), env, failure.progress, is_raised=True)
                self._facts.fail(env.env_ids, fatal_error(failure, fault.kind))
            elif fault.kind == "relaunched":
                self._states.move_instance(env.env_ids, Instance.FRESH)
                self._charge(env.budget, failure, env, env.ran)
            else:
                self._replace_env(worker, env, failure)

    def _replace_env(self, worker: WorkerRecord, env: EnvRecord, failure: Failure) -> None:
        """In the same process, unless a spare is ready, or that was tried and the process may be at fault."""
        is_retry = env.budget.is_retrying and not self._facts.settings.inline
        if env.on_trial:
            self._doubt_snapshot(env, failure)
        self._take_down([env])
        delay = self._charge(env.budget, failure, env, env.ran, worker.env_ids if is_retry else ())
        if delay is None:
            return
        if is_retry or self._spares.at_stage(Stage.READY):
            self._processes.dismiss(worker, delay)
        else:
            env.build_at = time.perf_counter() + delay

    def _doubt_snapshot(self, env: EnvRecord, failure: Failure) -> None:
        """Drop one that two instances in a row have failed on. The wrappers' statistics seldom are the cause."""
        if failure.phase in (m.Phase.IDLE, m.Phase.BUILD, m.Phase.CLOSE) or failure.kind == "lost":
            return
        env.failed_trials += 1
        if env.failed_trials < 2:
            return
        if env.kept.kinds & _OWN_STATE:
            env.kept = env.kept.without(*_OWN_STATE)
            what = "its own kept state is"
        else:
            env.kept = env.kept.without(WRAPPER)
            what = "the statistics of its wrappers are"
        self._event_log.warn(
            f"Env {env.index} has failed twice before its first step after it was restored, so {what} dropped."
        )

    def _judge_exit(self, worker: WorkerRecord, process: WorkerProcess, end: m.Exited) -> None:
        was_asked_to = process.stage is Stage.LEAVING
        if len(worker.envs) < len(worker.env_ids):  # no one row of a batched env is at fault
            end = end._replace(env=None)
        failure = Failure.of_exit(end, worker.index, tuple(worker.env_ids))
        for call, env_ids in process.calls:
            if end.phase == m.Phase.CALL and call is process.calls[0][0] and not was_asked_to:
                call.results.update(dict.fromkeys(env_ids, failure))
            else:
                call.unasked.update(env_ids)
        if was_asked_to:
            self._take_down([env for env in worker.envs if self._states.instances[env.index] < Instance.DOWN])
            worker.launch_at = time.perf_counter() + process.backoff
            return
        suspects = worker.envs if failure.culprit is None else [self._facts.envs[failure.culprit]]
        culprit = suspects[0] if len(suspects) == 1 else None
        if culprit is not None and culprit.on_trial:
            self._doubt_snapshot(culprit, failure)
        self._take_down(worker.envs)
        delay = self._charge(worker.budget, failure, culprit, any(env.ran for env in suspects))
        worker.launch_at = time.perf_counter() + (delay or 0.0)

    def _recycle(self, worker: WorkerRecord, retiring: m.Retiring) -> None:
        """A worker with one env has stopped between two episodes."""
        (env,) = worker.envs
        message = f"Env {env.index} (worker {worker.index}) is being recycled: {retiring.reason}"
        self._record(
            Event(time.time(), "recycle", worker.index, (env.index,), message), env, retiring.progress
        )
        if self._downtime is not None:
            self._downtime.begin("recycle", [env.index], 0.0)
        self._counters.recycles += 1
        self._processes.dismiss(worker, 0.0)
        self._take_down([env])

    def _take_down(self, envs: Iterable[EnvRecord]) -> None:
        for env in envs:
            if self._states.instances[env.index] != Instance.ABANDONED:
                self._states.move_instance(env.env_ids, Instance.DOWN)
            env.count_restart()
            for name in env.unkept_calls:
                self._event_log.warn_once(f"A rebuilt env {lacks_effects([name])}{HOW_TO_KEEP}")

    def _charge(
        self,
        budget: RestartBudget,
        failure: Failure,
        culprit: EnvRecord | None,
        ran: bool,
        replaced: Sequence[int] = (),
    ) -> float | None:
        """Returns the seconds until the restart, or `None` if there is none. It may replace more envs than failed."""
        outcome = budget.charge(failure, time.perf_counter(), ran)
        event = failure.event()
        if len(replaced) > len(failure.env_ids) and not isinstance(outcome, VecEnvError):
            message = f"{event.message}. That was a retry, so its whole worker is replaced"
            event = replace(event, env_ids=tuple(replaced), message=message)
        self._record(event, culprit, failure.progress)
        worker = self._facts.workers[failure.worker]
        for env in worker.envs if culprit is None else [culprit]:
            env.failures += 1
        if self._downtime is not None:
            self._downtime.begin(event.kind, event.env_ids, failure.stalled)
        if isinstance(outcome, VecEnvError):
            self._facts.fail(failure.env_ids, outcome)
            return None
        self._counters.restarts += 1
        worker.restarts += 1
        return outcome

    def record_error(self, error: VecEnvError, progress: m.Progress | None = None) -> None:
        """One that ends the run, although no env has raised or died."""
        kind = "memory" if isinstance(error, InsufficientMemoryError) else "exception"
        envs = self._facts.objects_of(error.env_ids)
        culprit = envs[0] if len(envs) == 1 else None
        worker = envs[-1].worker if envs else 0
        message = plain_text(str(error), LINE_LIMIT)
        self._record(
            Event(time.time(), kind, worker, error.env_ids, message), culprit, progress, is_raised=True
        )

    def _record(
        self, event: Event, culprit: EnvRecord | None, progress: m.Progress | None, is_raised: bool = False
    ) -> None:
        step, episode = progress or (None, None)
        seed = None if culprit is None else culprit.given_seed
        message = event.message + self._files.changes()
        unkept = {name for env in event.env_ids for name in self._facts.envs[env].unkept_calls}
        if unkept:
            message += f". Its next instance {lacks_effects(unkept)}"
        run = self._event_log.run
        event = replace(event, message=message, run=run, seed=seed, episode=episode, step=step)
        self._event_log.add(event, is_raised)
        summary = {"time": event.time, "kind": event.kind, "worker": event.worker, "message": message[:500]}
        self._processes.broadcast(m.Publish(summary))


def _is_hopeless(env: EnvRecord, fault: m.Fault, found: m.Inspected) -> bool:
    """What looks like a bug may be the work of a simulator that has just died, or of a snapshot."""
    excused = found.dead_child or (env.on_trial and env.kept.kinds & _OWN_STATE)
    return fault.kind == "unusable" or (fault.kind in _HOPELESS and not excused)
