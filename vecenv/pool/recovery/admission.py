"""Letting workers take their memory only once it is known to be there."""

from __future__ import annotations

from collections.abc import Sequence

from vecenv.errors import InsufficientMemoryError, blamed
from vecenv.pool.control.processes import Processes
from vecenv.pool.facts import Facts
from vecenv.pool.members import Stage, WorkerRecord
from vecenv.pool.states import Instance, State
from vecenv.sizes import format_size
from vecenv.transport.messages import Surveyed


def wave_size(needs: Sequence[float], room: int) -> int:
    """How many of these workers may go now; 0 if they do not all fit.

    A wave takes at most half of the room, since later workers may be larger than those measured.
    """
    if sum(needs) > room:
        return 0
    count = 1
    taken = needs[0]
    while count < len(needs) and (taken := taken + needs[count]) <= room / 2:
        count += 1
    return count


def room_in(survey: Surveyed) -> int:
    return survey.available if survey.under_limit is None else min(survey.available, survey.under_limit)


def _held(survey: Surveyed, worker: WorkerRecord) -> int | None:
    return None if worker.process is None else survey.own.get(worker.process.number)


def _refusal(each: float, wanted: int, running: int, survey: Surveyed, held: int) -> InsufficientMemoryError:
    room = room_in(survey) + held
    fits = max(0, min(wanted - 1, running + int(room // each)))
    source = "under total_limit" if room_in(survey) < survey.available else "on the machine"
    return InsufficientMemoryError(
        f"{wanted} envs do not fit in memory: one takes {format_size(each)}, and "
        f"{format_size(max(0.0, room + running * each))} is available for them {source}, so {fits} fit. "
        f"Use num_envs={fits} or fewer, or give them more memory.",
        fits,
    )


class Gate:
    """One stage that takes memory (building, or the first reset) for the workers of one machine."""

    def __init__(self, processes: Processes, workers: list[WorkerRecord], stated: bool) -> None:
        """With `stated`, the memory policy says what an env takes."""
        self._stated = stated
        self.waiting = dict.fromkeys(workers)
        self.each = 0.0  # bytes for one env, once measured
        self._processes = processes
        self._wanted = sum(len(worker.env_ids) for worker in workers)
        self._wave: set[WorkerRecord] = set()
        self._through: list[WorkerRecord] = []

    def admits(self, worker: WorkerRecord) -> bool:
        """Raises `InsufficientMemoryError` if those who wait will never fit."""
        if worker in self.waiting and not self._wave:
            self._wave = set(self._next_wave(worker))
            for admitted in self._wave:
                del self.waiting[admitted]
        return worker not in self.waiting

    def skip(self, worker: WorkerRecord) -> None:
        """For one that was through before there was this gate."""
        del self.waiting[worker]
        self._through.append(worker)

    def leave(self, worker: WorkerRecord, through: bool) -> bool:
        """Returns whether others may now go."""
        if worker not in self._wave:
            return False
        self._wave.remove(worker)
        if through:
            self._through.append(worker)
        return bool(self.waiting) and not self._wave

    def _next_wave(self, asking: WorkerRecord) -> list[WorkerRecord]:
        if self._stated:
            return self._all_that_wait(asking)
        survey = self._processes.survey(w for w in self._through if w.node is asking.node).get(asking.node)  # type: ignore[arg-type]
        measured = [worker for worker in self._through if survey and _held(survey, worker) is not None]
        if survey is None or not measured:
            return [asking]
        self.each = sum(survey.own.values()) / sum(len(worker.env_ids) for worker in measured)
        waiting = list(self.waiting)
        count = wave_size([self.each * len(worker.env_ids) for worker in waiting], room_in(survey))
        if not count:
            # Only now is it worth measuring what those who wait hold already.
            survey = self._processes.survey(waiting).get(asking.node, survey)  # type: ignore[arg-type]
            held = [_held(survey, worker) or 0 for worker in waiting]
            needs = [max(0.0, self.each * len(w.env_ids) - has) for w, has in zip(waiting, held)]
            if not (count := wave_size(needs, room_in(survey))):
                running = self._wanted - sum(len(worker.env_ids) for worker in waiting)
                raise _refusal(self.each, self._wanted, running, survey, sum(held))
        return waiting[:count]

    def _all_that_wait(self, asking: WorkerRecord) -> list[WorkerRecord]:
        survey = self._processes.survey(self.waiting).get(asking.node)  # type: ignore[arg-type]
        if survey is not None and survey.per_env is not None:
            self.each, held = survey.per_env, sum(survey.own.values())
            if self.each * self._wanted > room_in(survey) + held:
                raise _refusal(self.each, self._wanted, 0, survey, held)
        return list(self.waiting)


class Admission:
    """Two gates for each machine: one before a worker's builds, and one before its first reset."""

    def __init__(self, facts: Facts, processes: Processes) -> None:
        self._facts = facts
        self._processes = processes
        self._hosts = {worker: worker.node.host for worker in facts.workers if worker.node}
        self._gates: dict[WorkerRecord, tuple[Gate, Gate]] = {}
        stated = facts.settings.memory.per_env is not None
        for node in {worker.node for worker in facts.workers}:
            neighbours = [worker for worker in facts.workers if worker.node is node]
            gates = Gate(processes, neighbours, stated), Gate(processes, neighbours, stated)
            self._gates.update(dict.fromkeys(neighbours, gates))
        # After a regrouping, the first worker has been measured alone.
        for worker, (building, resetting) in self._gates.items():
            if self._is_built(worker):
                building.skip(worker)
            if all(env.ran for env in worker.envs):
                resetting.skip(worker)

    def _is_built(self, worker: WorkerRecord) -> bool:
        return all(self._facts.states.instances[env.index] <= Instance.REPLAYING for env in worker.envs)

    def admits(self, worker: WorkerRecord, resetting: bool) -> bool:
        """Raises `InsufficientMemoryError`, which names the envs that are refused."""
        gate = self._gates[worker][resetting]
        refused = [worker]
        try:
            self._check_move(worker)
            refused = list(gate.waiting)
            return gate.admits(worker)
        except InsufficientMemoryError as error:
            blamed(error, [env for one in refused for env in one.env_ids], "reset" if resetting else "build")
            raise

    def update(self, worker: WorkerRecord) -> None:
        """Let others follow a worker that is through a gate, or has failed in it."""
        building, resetting = self._gates[worker]
        if self._is_built(worker) and building.leave(worker, through=True):
            self._facts.unsettled.update(building.waiting)
        through = worker.process is not None and worker.process.stage is Stage.RUNNING
        failed = any(self._facts.states.of_env[env.index] == State.UNRESET for env in worker.envs)
        if (through or failed) and resetting.leave(worker, through):
            self._facts.unsettled.update(resetting.waiting)
        if through:
            worker.admitted_on = self._hosts[worker]

    def _check_move(self, worker: WorkerRecord) -> None:
        """A worker that comes from a lost machine must fit on its new one, with the others who came along."""
        node = worker.node
        if node is None or node.host == self._hosts[worker]:
            return
        each = max(gate.each for gates in self._gates.values() for gate in gates)
        survey = self._processes.survey([worker]).get(node) if each else None
        if survey is not None:
            here = [(one, one.process) for one in self._facts.workers if one.node is node and one.process]
            running = sum(len(one.env_ids) for one, process in here if process.stage is Stage.RUNNING)
            wanted = sum(len(one.env_ids) for one, _ in here)
            if each * (wanted - running) > room_in(survey):
                raise _refusal(each, wanted, running, survey, 0)
        self._hosts[worker] = node.host
        worker.admitted_on = None
