"""Spares: workers with no rows, whose envs are built and reset ahead of need."""

from __future__ import annotations

import itertools
import math
import time

from vecenv.data.snapshots import SavedState
from vecenv.errors import VecEnvError
from vecenv.pool.control.processes import Processes
from vecenv.pool.facts import Facts
from vecenv.pool.members import NEVER, Stage, WorkerRecord, derived_seed
from vecenv.pool.recovery.failures import Failure
from vecenv.pool.telemetry.event_log import EventLog
from vecenv.sizes import format_size
from vecenv.transport import messages as m

_LOOK_FOR_ROOM_EVERY = 5.0  # seconds


class Spares:
    """A spare's process starts with the pool. Its env is built once all others are through their first reset."""

    def __init__(self, facts: Facts, processes: Processes, event_log: EventLog) -> None:
        self._facts = facts
        self._processes = processes
        self._event_log = event_log
        self._indices = itertools.count(len(facts.envs))  # never used twice: envs name files by theirs
        self._each = 0  # bytes that an env takes
        self._look_at = 0.0

    def at_stage(self, stage: Stage) -> list[WorkerRecord]:
        alive = [(spare, spare.process) for spare in self._facts.spares if spare.process is not None]
        return [spare for spare, process in alive if process.stage is stage and process.exit is None]

    def prepare(self) -> None:
        """Have those that are empty build their envs, if there is memory for that."""
        empty = self.at_stage(Stage.EMPTY)
        if not empty or time.perf_counter() < self._look_at:
            return
        if not all(env.ran for env in self._facts.objects):
            return
        first = self._facts.objects[0]
        for spare in empty:
            assert spare.process is not None
            if not self._has_room(spare):
                self._look_at = time.perf_counter() + _LOOK_FOR_ROOM_EVERY
                continue
            spare.process.stage = Stage.PREPARING
            index = next(self._indices)
            seed = derived_seed(first.latest_seed, index)
            request = m.BuildRequest(first.factory, seed, seed, 1, True, SavedState(), True)
            self._processes.post(spare, m.Prepare(index, request))

    def _has_room(self, spare: WorkerRecord) -> bool:
        assert spare.node is not None
        if not self._each:
            surveys = self._processes.survey(self._facts.workers).values()
            sizes = [survey.per_env or size for survey in surveys for size in survey.own.values()]
            self._each = sum(sizes) // max(1, len(sizes))
        survey = self._processes.survey([spare]).get(spare.node)
        if survey is None:
            return False
        coming = 1 + sum(other.node is spare.node for other in self.at_stage(Stage.PREPARING))
        under_limit = math.inf if survey.under_limit is None else survey.under_limit
        fits = coming * self._each <= min(survey.available - survey.keep_free, under_limit)
        if not fits:
            self._event_log.warn_once(
                f"There is no memory for a spare, which takes {format_size(self._each)}. It starts once there is."
            )
        return fits

    def judge(self, spare: WorkerRecord) -> None:
        """Decide what follows from its reports and its exit. No failure of a spare's is an event."""
        process = spare.process
        if process is None:
            return
        while process.reports:
            report = process.reports.popleft()
            if isinstance(report, m.Prepared):
                self._processes.dismiss(spare, self._delay_after(spare, report))
        if process.exit is not None:
            self._processes.disconnect(spare)
            delay = process.backoff
            if process.stage is not Stage.LEAVING:
                delay = self._charge(spare, Failure.of_exit(process.exit, spare.index, ()))
            spare.launch_at = time.perf_counter() + delay

    def _delay_after(self, spare: WorkerRecord, prepared: m.Prepared) -> float:
        if not prepared.read_index:
            return self._charge(spare, Failure.of_fault(prepared.faults[0], spare.index, (), m.Inspected()))
        self._event_log.warn_once(
            "The env reads ctx.index, so a spare might give a row another task. Spares are given up, and a "
            "failed env is rebuilt with its own index."
        )
        return NEVER

    def _charge(self, spare: WorkerRecord, failure: Failure) -> float:
        """Returns the seconds until the next try."""
        outcome = spare.budget.charge(failure, time.perf_counter(), ever_ran=True)
        if not isinstance(outcome, VecEnvError):
            return outcome
        self.give_up(spare, failure.details)
        return NEVER

    def give_up(self, spare: WorkerRecord, reason: str) -> None:
        spare.launch_at = NEVER
        self._event_log.warn(f"A spare keeps failing, and is given up. The run goes on without it. {reason}")

    def take_over(self, worker: WorkerRecord) -> bool:
        """Give a spare the row of a worker whose process is gone or leaving. Returns whether one was ready."""
        spare = next(iter(self.at_stage(Stage.READY)), None)
        if spare is None:
            return False
        assert spare.process is not None
        spare.process.stage = Stage.STARTING
        if worker.process is not None:
            for call, env_ids in worker.process.calls:
                call.unasked.update(env_ids)
            worker.process.calls.clear()
            worker.process.backoff = 0.0
        # The next spare starts once the old process is gone, and so finds its memory free.
        self._processes.swap(worker, spare)
        worker.envs[0].build_at = 0.0
        self._facts.unsettled.add(spare)
        return True
