"""Letting workers take their memory only once it is known to be there."""

from __future__ import annotations

from collections.abc import Sequence

from vecenv.errors import InsufficientMemoryError
from vecenv.pool.members import Worker
from vecenv.pool.worker_group import WorkerGroup
from vecenv.sizes import format_size
from vecenv.transport.messages import Surveyed


def wave_size(needs: Sequence[float], room: int) -> int:
    """How many of these workers may go now; 0 if they do not all fit.

    A wave takes at most half of the room, since later workers may be larger than those measured.
    """
    if sum(needs) > room:
        return 0
    count, taken = 1, needs[0]
    while count < len(needs) and (taken := taken + needs[count]) <= room / 2:
        count += 1
    return count


def _room(survey: Surveyed) -> int:
    return survey.available if survey.under_limit is None else min(survey.available, survey.under_limit)


def _held(survey: Surveyed, worker: Worker) -> int | None:
    return None if worker.launch is None else survey.own.get(worker.launch.number)


def _refusal(each: float, wanted: int, running: int, survey: Surveyed, held: int) -> InsufficientMemoryError:
    room = _room(survey) + held
    fits = max(0, min(wanted - 1, running + int(room // each)))
    source = "under total_limit" if _room(survey) < survey.available else "on the machine"
    return InsufficientMemoryError(
        f"{wanted} envs do not fit in memory: one takes {format_size(each)}, and "
        f"{format_size(max(0.0, room + running * each))} is available for them {source}, so {fits} fit. "
        f"Use num_envs={fits} or fewer, or give them more memory.",
        fits,
    )


class Gate:
    """One stage that takes memory (building, or the first reset) for the workers of one machine."""

    def __init__(self, group: WorkerGroup, workers: list[Worker], stated: bool) -> None:
        """With `stated`, the memory policy says what an env takes."""
        self._stated = stated
        self.waiting = dict.fromkeys(workers)
        self.each = 0.0  # bytes for one env, once measured
        self._group = group
        self._wanted = sum(len(worker.env_ids) for worker in workers)
        self._wave: set[Worker] = set()
        self._through: list[Worker] = []

    def admits(self, worker: Worker) -> bool:
        """Raises `InsufficientMemoryError` if those who wait will never fit."""
        if worker in self.waiting and not self._wave:
            self._wave = set(self._next_wave(worker))
            for admitted in self._wave:
                del self.waiting[admitted]
        return worker not in self.waiting

    def leave(self, worker: Worker, through: bool) -> bool:
        """Returns whether others may now go."""
        if worker not in self._wave:
            return False
        self._wave.remove(worker)
        if through:
            self._through.append(worker)
        return bool(self.waiting) and not self._wave

    def _next_wave(self, asking: Worker) -> list[Worker]:
        if self._stated:
            return self._all_that_wait(asking)
        survey = self._group.survey(w for w in self._through if w.node is asking.node).get(asking.node)  # type: ignore[arg-type]
        measured = [worker for worker in self._through if survey and _held(survey, worker) is not None]
        if survey is None or not measured:
            return [asking]
        self.each = sum(survey.own.values()) / sum(len(worker.env_ids) for worker in measured)
        waiting = list(self.waiting)
        count = wave_size([self.each * len(worker.env_ids) for worker in waiting], _room(survey))
        if not count:
            # Only now is it worth measuring what those who wait hold already.
            survey = self._group.survey(waiting).get(asking.node, survey)  # type: ignore[arg-type]
            held = [_held(survey, worker) or 0 for worker in waiting]
            needs = [max(0.0, self.each * len(w.env_ids) - has) for w, has in zip(waiting, held)]
            if not (count := wave_size(needs, _room(survey))):
                running = self._wanted - sum(len(worker.env_ids) for worker in waiting)
                raise _refusal(self.each, self._wanted, running, survey, sum(held))
        return waiting[:count]

    def _all_that_wait(self, asking: Worker) -> list[Worker]:
        survey = self._group.survey(self.waiting).get(asking.node)  # type: ignore[arg-type]
        if survey is not None and survey.per_env is not None:
            self.each, held = survey.per_env, sum(survey.own.values())
            if self.each * self._wanted > _room(survey) + held:
                raise _refusal(self.each, self._wanted, 0, survey, held)
        return list(self.waiting)


class Admission:
    """Two gates for each machine."""

    def __init__(self, group: WorkerGroup, stated: bool) -> None:
        self._group = group
        self._homes = {worker: worker.node for worker in group.workers}
        groups = {node: [w for w in group.workers if w.node is node] for node in set(self._homes.values())}
        self._gates = {
            node: (Gate(group, those, stated), Gate(group, those, stated)) for node, those in groups.items()
        }
        self._hosts = {worker: getattr(worker.node, "host", None) for worker in group.workers}

    def gate(self, worker: Worker, resetting: bool) -> Gate:
        return self._gates[self._homes[worker]][resetting]

    def check_move(self, worker: Worker) -> None:
        """A worker that comes from a lost machine must fit on its new one, with the others who came along."""
        node = worker.node
        if node is None or node.host == self._hosts[worker]:
            return
        each = max(gate.each for gates in self._gates.values() for gate in gates)
        if each and (survey := self._group.survey([worker]).get(node)):
            here = [other for other in self._group.workers if other.node is node and other.launch]
            running = sum(len(other.env_ids) for other in here if other.launch and other.launch.settled)
            wanted = sum(len(other.env_ids) for other in here)
            if each * (wanted - running) > _room(survey):
                raise _refusal(each, wanted, running, survey, 0)
        self._hosts[worker] = node.host
