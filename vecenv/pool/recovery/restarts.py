"""Judging an env's fault, a worker's death or a recycling: which instances are gone, and whether they come back."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace

from vecenv.data.snapshots import ATTRIBUTE, STATE, WRAPPER
from vecenv.data.text import LINE_LIMIT, plain_text
from vecenv.errors import InsufficientMemoryError, VecEnvError
from vecenv.pool.control.processes import Processes
from vecenv.pool.facts import Facts
from vecenv.pool.members import EnvRecord, ReplayStage, Resumption, Stage, WorkerProcess, WorkerRecord
from vecenv.pool.recovery.failures import Failure, RestartBudget, fatal_error
from vecenv.pool.recovery.incidents import Incidents
from vecenv.pool.recovery.journal import NO_EPISODE
from vecenv.pool.recovery.replays import IN_AN_EPISODE, OUTGREW, Replays
from vecenv.pool.recovery.spares import Spares
from vecenv.pool.states import Instance, State
from vecenv.pool.telemetry.downtime import Downtime
from vecenv.pool.telemetry.event_log import EventLog, OpenEvent
from vecenv.pool.telemetry.stats import Counters
from vecenv.records import Event
from vecenv.transport import messages as m

_ONCE_IN_A_PROCESS = "If the env can be built only once in a process, pass num_workers=num_envs."
_IS_RAISED = "the error was raised"
_HOPELESS = ("fatal", "data", "unusable")
_BUILDS = m.Phase.BUILD, m.Phase.RESTORE
_OWN_STATE = frozenset([ATTRIBUTE, STATE])


class Restarts:
    """It takes instances down, charges budgets and records events. `reconcile` then brings back what is down."""

    def __init__(
        self,
        facts: Facts,
        processes: Processes,
        spares: Spares,
        event_log: EventLog,
        counters: Counters,
        incidents: Incidents,
        downtime: Downtime | None,
    ) -> None:
        self._facts = facts
        self._states = facts.states
        self._processes = processes
        self._spares = spares
        self._event_log = event_log
        self._counters = counters
        self.incidents = incidents
        self.replays = Replays(facts, event_log)
        self._downtime = downtime

    def judge(self, worker: WorkerRecord) -> None:
        """Go through what a worker's process has reported, oldest first, and then its exit."""
        self.replays.review(worker.envs)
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
                case m.Replayed():
                    self._judge_replay(worker, report)
                case list():
                    self._judge_faults(worker, process, report)
        if process.exit is not None:
            self._processes.disconnect(worker)
            self._judge_exit(worker, process, process.exit)
        self.replays.review(worker.envs)

    def _judge_faults(self, worker: WorkerRecord, process: WorkerProcess, faults: Sequence[m.Fault]) -> None:
        """Envs have raised, and their process has lived to tell."""
        found = None
        for fault in faults:
            env = self._facts.envs[fault.env]
            if fault.kind == "rebuild":
                self._retire(env)
                continue
            if found is None:
                question = m.Inspect(process.number, wait=fault.kind in _HOPELESS)
                found = self._processes.ask(worker.node, question) or m.Inspected()
            failure = Failure.of_fault(fault, worker.index, tuple(env.env_ids), found)
            never_built = fault.phase == m.Phase.BUILD and not env.ran and fault.kind != "unusable"
            if never_built and env is not worker.envs[0] and env.built_with is None:
                failure = replace(failure, advice=_ONCE_IN_A_PROCESS)
            if _is_hopeless(env, fault, found):
                opened = self.incidents.open(failure.event(), env, failure.progress, is_raised=True)
                opened.conclude(env.index, _IS_RAISED)
                env.end_resumption(_IS_RAISED)
                if fault.phase in _BUILDS:
                    self._retire(env)
                self._facts.fail(env.env_ids, fatal_error(failure, fault.kind))
            elif fault.kind == "relaunched":
                opened = self.incidents.open(failure.event(), env, failure.progress, failure.stalled)
                opened.conclude(env.index, "this kind of env is not replayed")
                self._states.move_instance(env.env_ids, Instance.FRESH)
                self._charge(env.budget, failure, env, env.ran)
            elif self.replays.has_recurred(env, failure):
                self._judge_recurrence(worker, [env], env, failure)
            else:
                self._replace_env(worker, env, failure)

    def _replace_env(self, worker: WorkerRecord, env: EnvRecord, failure: Failure) -> None:
        """In the same process, unless a spare is ready, or that was tried and the process may be at fault."""
        # An async env's deadline is no fault of its process.
        is_retry = env.budget.is_retrying and not self._facts.settings.inline and failure.kind != "timeout"
        if env.on_trial:
            self._doubt_snapshot(env, failure)
        opened = self.incidents.open(failure.event(), env, failure.progress, failure.stalled)
        self.replays.take_down([env], failure, [opened])
        delay = self._charge(env.budget, failure, env, env.ran)
        if delay is None:
            return
        if is_retry and len(worker.envs) > 1:
            message = f"{opened.event.message}. That was a retry, so its whole worker is replaced"
            opened.event = replace(opened.event, env_ids=tuple(worker.env_ids), message=message)
            if self._downtime is not None:
                self._downtime.begin(failure.kind, worker.env_ids, 0.0)
        if is_retry or self._spares.at_stage(Stage.READY):
            self._dismiss(worker, delay, opened)
            if env.resumption is not None:
                env.resumption.has_new_process = True
        else:
            env.build_at = time.perf_counter() + delay

    def _dismiss(self, worker: WorkerRecord, delay: float, opened: OpenEvent | None) -> None:
        """The event waits for the worker's other envs too."""
        process = worker.process
        if process is None:
            return
        if opened is not None and len(worker.envs) > 1 and process.event is None:
            process.event = opened
            opened.awaited.add(process)
        self._processes.dismiss(worker, delay)

    def _judge_replay(self, worker: WorkerRecord, replayed: m.Replayed) -> None:
        """An instance that has played other rows than the run's is of no use, even for a new episode."""
        env = self._facts.envs[replayed.env]
        resumption = env.resumption
        if resumption is None or not env.is_replaying:  # a checkpoint has been loaded meanwhile
            if self._states.instances[env.index] == Instance.REPLAYING:
                self._states.move_instance(env.env_ids, Instance.DOWN)
            return
        is_alike = replayed.problem is None and not replayed.has_grown
        if is_alike and not replayed.lacks:
            resumption.has_caught_up = True
            resumption.is_of_checkpoint = False  # the caller has its row, whatever happens next
            env.differences = 0
            env.first_difference = ""
            env.ctx_seed = resumption.recording.start.ctx_seed
            env.first_seed = None
            self._states.move_instance(env.env_ids, Instance.LIVE)
            return
        problem = plain_text(replayed.problem or "", LINE_LIMIT)
        if replayed.is_unlike:
            self.replays.note_difference(env, problem)
        if replayed.has_grown or _wants_new_process(worker, resumption):
            self._dismiss(worker, 0.0, next(iter(resumption.events), None))
        self._states.move_instance(env.env_ids, Instance.DOWN)
        if is_alike:  # so far, but a later result may show what it lacks
            env.carried |= replayed.lacks
            resumption.stage = ReplayStage.UNBUILT
        else:
            self.replays.give_up(env, OUTGREW if replayed.has_grown else f"its replay {problem}")

    def _judge_recurrence(
        self, worker: WorkerRecord, envs: list[EnvRecord], culprit: EnvRecord, failure: Failure
    ) -> None:
        """It has been charged already, and `envs` go down with it."""
        assert culprit.resumption is not None
        events = list(culprit.resumption.events)
        others = [env for env in envs if env is not culprit]
        if self.replays.gets_another_try(culprit, failure):
            doubted = self.incidents.open(failure.event(), culprit, failure.progress, is_doubted=True)
            self.replays.take_down(envs, None, [*events, doubted])
            culprit.restarts -= 1
        else:
            if _wants_new_process(worker, culprit.resumption):
                self._dismiss(worker, 0.0, None)
            self.replays.take_down(others, None, events)
            recurred = f"the failure recurred in its replay ({failure.reason})"
            self.replays.give_up(culprit, OUTGREW if failure.is_of_memory else recurred)
            self.replays.mark_down(culprit)
        if self._downtime is not None:
            self._downtime.begin(failure.kind, [env.index for env in envs], failure.stalled)

    def _doubt_snapshot(self, env: EnvRecord, failure: Failure) -> None:
        """Drop one that two instances in a row have failed on. The wrappers' statistics seldom are the cause."""
        if (
            failure.phase in (m.Phase.IDLE, m.Phase.BUILD, m.Phase.CLOSE, *m.POLICY_PHASES)
            or failure.kind == "lost"
        ):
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
            standing = [env for env in worker.envs if self._states.instances[env.index] < Instance.DOWN]
            self.replays.take_down(standing, None, [process.event] if process.event else [])
            if process.event is not None:
                process.event.awaited.discard(process)
            worker.launch_at = time.perf_counter() + process.backoff
            return
        suspects = worker.envs if failure.culprit is None else [self._facts.envs[failure.culprit]]
        culprit = suspects[0] if len(suspects) == 1 else None
        if culprit is not None and self.replays.has_recurred(culprit, failure):
            self._judge_recurrence(worker, worker.envs, culprit, failure)
            return
        if culprit is not None and culprit.on_trial:
            self._doubt_snapshot(culprit, failure)
        opened = self.incidents.open(failure.event(), culprit, failure.progress, failure.stalled)
        self.replays.take_down(worker.envs, failure, [opened])
        delay = self._charge(worker.budget, failure, culprit, any(env.ran for env in suspects))
        worker.launch_at = time.perf_counter() + (delay or 0.0)

    def _recycle(self, worker: WorkerRecord, retiring: m.Retiring) -> None:
        """A worker with one env has stopped between two episodes."""
        (env,) = worker.envs
        message = f"Env {env.index} (worker {worker.index}) is being recycled: {retiring.reason}"
        event = Event(time.time(), "recycle", worker.index, (env.index,), message)
        self.incidents.open(event, env, retiring.progress)
        if self._downtime is not None:
            self._downtime.begin("recycle", [env.index], 0.0)
        self._counters.recycles += 1
        self._processes.dismiss(worker, 0.0)
        self._retire(env)

    def _retire(self, env: EnvRecord) -> None:
        """Between two episodes, or for good."""
        env.end_resumption(None)
        env.restarts += 1
        env.reseed()
        self._facts.journal.lose(env.index, NO_EPISODE)
        self.replays.mark_down(env)

    def _charge(
        self, budget: RestartBudget, failure: Failure, culprit: EnvRecord | None, ran: bool
    ) -> float | None:
        """Returns the seconds until the restart, or `None` if there is none."""
        outcome = budget.charge(failure, time.perf_counter(), ran)
        worker = self._facts.workers[failure.worker]
        for env in worker.envs if culprit is None else [culprit]:
            env.failures += 1
        if self._downtime is not None:
            self._downtime.begin(failure.kind, failure.env_ids, failure.stalled)
        if isinstance(outcome, VecEnvError):
            self._facts.fail(failure.env_ids, outcome)
            return None
        self._counters.restarts += 1
        worker.restarts += 1
        if culprit is not None and culprit.request.is_one_try:
            self._charge_to_task(culprit, failure)
        return outcome

    def _charge_to_task(self, env: EnvRecord, failure: Failure) -> None:
        """Its tries bound such failures. Those of a worker's other envs must not add up with them."""
        phases = IN_AN_EPISODE if env.built_with is None else IN_AN_EPISODE + _BUILDS
        if failure.phase not in phases:
            return
        if failure.fault is None:
            self._facts.workers[env.worker].budget.forgive(env.index, 1)
        if self._states.of_env[env.index] in (State.QUEUED, State.RESETTING) and env.resumption is None:
            self._states.withdraw(env.env_ids)
            self._facts.set_task_kwargs(env, None)
            self._states.move_instance(env.env_ids, Instance.DOWN)

    def record_error(self, error: VecEnvError, progress: m.Progress | None = None) -> None:
        """One that ends the run, although no env has raised or died."""
        kind = "memory" if isinstance(error, InsufficientMemoryError) else "exception"
        envs = self._facts.objects_of(error.env_ids)
        culprit = envs[0] if len(envs) == 1 else None
        worker = envs[-1].worker if envs else 0
        message = plain_text(str(error), LINE_LIMIT)
        event = Event(time.time(), kind, worker, error.env_ids, message)
        opened = self.incidents.open(event, culprit, progress, is_raised=True)
        for env in envs:
            opened.conclude(env.index, _IS_RAISED)


def _wants_new_process(worker: WorkerRecord, resumption: Resumption) -> bool:
    """For the instance after a replay that has failed. Some envs can be built only once in a process."""
    return resumption.has_new_process and len(worker.envs) == 1


def _is_hopeless(env: EnvRecord, fault: m.Fault, found: m.Inspected) -> bool:
    """What looks like a bug may be the work of a simulator that has just died, or of a snapshot."""
    excused = found.dead_child or (env.on_trial and env.kept.kinds & _OWN_STATE)
    return fault.kind == "unusable" or (fault.kind in _HOPELESS and not excused)
