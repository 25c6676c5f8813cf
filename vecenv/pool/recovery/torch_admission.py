"""Letting workers load torch for a policy only once the memory for that is known to be there."""

from __future__ import annotations

from vecenv.errors import InsufficientMemoryError
from vecenv.pool.control.processes import Processes
from vecenv.pool.facts import Facts
from vecenv.pool.members import WorkerProcess, WorkerRecord
from vecenv.pool.recovery.admission import room_in
from vecenv.sizes import format_size

_MOST_TAKEN = 1 << 30  # bytes, by any build of torch


class TorchAdmission:
    """Where memory may be short, one worker goes first and is measured."""

    def __init__(self, facts: Facts, processes: Processes) -> None:
        self._facts = facts
        self._processes = processes
        self._each: int | None = None  # bytes
        self._admitted: set[int] = set()  # by the process's number
        self._first: tuple[WorkerRecord, WorkerProcess, int] | None = None  # with its size before

    def is_on_trial(self, process: WorkerProcess) -> bool:
        """The others wait for it."""
        return self._first is not None and self._first[1] is process

    def admits(self, worker: WorkerRecord, process: WorkerProcess) -> bool:
        """Raises `InsufficientMemoryError` if those on its machine do not all fit."""
        if process.has_torch or process.number in self._admitted or self._facts.settings.inline:
            return True
        if self._first is not None and not self._measure(*self._first):
            return False
        survey = self._processes.survey([worker]).get(worker.node)  # type: ignore[arg-type]
        if survey is None or process.number not in survey.own:  # it is about to be reported as dead
            return False
        here = [one for one in self._facts.workers if one.node is worker.node and one.process]
        waiting = [one.process for one in here if one.process and not one.process.has_torch]
        room = room_in(survey)
        if len(waiting) * (_MOST_TAKEN if self._each is None else self._each) <= max(room, 0):
            self._admitted.update(one.number for one in waiting)
        elif self._each is None:
            self._first = worker, process, survey.own[process.number]
            self._admitted.add(process.number)
        else:
            fitting = len(here) - len(waiting) + max(room, 0) // self._each
            raise InsufficientMemoryError(
                f"The policy does not fit in {len(here)} workers: with torch it takes {format_size(self._each)} in "
                f'each, so {fitting} fit. Use fewer workers, a NumPy policy with device=None, or where="trainer".',
                sum(len(one.env_ids) for one in here[:fitting]),
            )
        return True

    def _measure(self, worker: WorkerRecord, process: WorkerProcess, before: int) -> bool:
        """Returns false while it is still loading."""
        is_alive = worker.process is process
        if is_alive and not process.has_torch:
            return False
        self._first = None
        survey = self._processes.survey([worker]).get(worker.node) if is_alive else None  # type: ignore[arg-type]
        if survey is not None and process.number in survey.own:
            self._each = max(0, survey.own[process.number] - before)
        return True
