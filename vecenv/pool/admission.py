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

    def __init__(self, crew: WorkerGroup, workers: list[Worker]) -> None:
        self.waiting = dict.fromkeys(workers)
        self.each = 0.0  # bytes for one env, once measured
        self._crew = crew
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
        self._through += [worker] * through
        return bool(self.waiting) and not self._wave

    def _next_wave(self, asking: Worker) -> list[Worker]:
        survey = self._crew.survey(w for w in self._through if w.node is asking.node).get(asking.node)  # type: ignore[arg-type]
        measured = [worker for worker in self._through if survey and worker.launch in survey.own]
        if survey is None or not measured:
            return [asking]
        self.each = sum(survey.own.values()) / sum(len(worker.env_ids) for worker in measured)
        waiting = list(self.waiting)
        count = wave_size([self.each * len(worker.env_ids) for worker in waiting], _room(survey))
        if not count:
            # Only now is it worth measuring what those who wait hold already.
            survey = self._crew.survey(waiting).get(asking.node, survey)  # type: ignore[arg-type]
            held = [survey.own.get(worker.launch, 0) for worker in waiting]
            needs = [max(0.0, self.each * len(w.env_ids) - has) for w, has in zip(waiting, held)]
            if not (count := wave_size(needs, _room(survey))):
                running = self._wanted - sum(len(worker.env_ids) for worker in waiting)
                raise _refusal(self.each, self._wanted, running, survey, sum(held))
        return waiting[:count]


class Admission:
    """Two gates for each machine."""

    def __init__(self, crew: WorkerGroup) -> None:
        self._crew = crew
        self._homes = {worker: worker.node for worker in crew.workers}
        groups = {node: [w for w in crew.workers if w.node is node] for node in set(self._homes.values())}
        self._gates = {node: (Gate(crew, group), Gate(crew, group)) for node, group in groups.items()}
        self._hosts = {worker: getattr(worker.node, "host", None) for worker in crew.workers}

    def gate(self, worker: Worker, resetting: bool) -> Gate:
        return self._gates[self._homes[worker]][resetting]

    def check_move(self, worker: Worker) -> None:
        """A worker that comes from a lost machine must fit on its new one, with the others who came along."""
        node = worker.node
        if node is None or node.host == self._hosts[worker]:
            return
        each = max(gate.each for gates in self._gates.values() for gate in gates)
        if each and (survey := self._crew.survey([worker]).get(node)):
            here = [
                other for other in self._crew.workers if other.node is node and other.connection is not None
            ]
            running = sum(len(other.env_ids) for other in here if other.settled)
            wanted = sum(len(other.env_ids) for other in here)
            if each * (wanted - running) > _room(survey):
                raise _refusal(each, wanted, running, survey, 0)
        self._hosts[worker] = node.host
