"""More workers, once the first env's build or first reset has shown that it runs a simulator, or that it waits."""

from __future__ import annotations

from vecenv.pool.control.processes import Processes
from vecenv.pool.facts import Facts, Sharing
from vecenv.pool.members import WorkerRecord
from vecenv.pool.recovery.admission import room_in
from vecenv.pool.states import Instance
from vecenv.settings import split


def affordable_workers(processes: Processes, worker: WorkerRecord, size: int) -> int:
    """How many more of this size fit. They take at most half of the room, since the trainer has yet to grow."""
    survey = processes.survey([worker]).get(worker.node)  # type: ignore[arg-type]
    if survey is None:
        return 0
    return max(0, min(room_in(survey), survey.available - survey.keep_free)) // 2 // size


def regroup(facts: Facts, processes: Processes) -> bool:
    """Env 0 stays as it is. The others are built again, unless they would lose by that. Returns whether they are."""
    facts.sharing = Sharing.DECIDED
    count = facts.settings.most_workers
    if facts.idle_size is not None:
        count = min(
            count, len(facts.workers) + affordable_workers(processes, facts.workers[0], facts.idle_size)
        )
    if count == len(facts.workers) or not _is_undisturbed(facts):
        return False
    facts.stop_timing(facts.workers)
    facts.assign(split(len(facts.envs), count))
    for env in facts.objects[1:]:
        facts.states.move_instance(env.env_ids, Instance.DOWN)
    for worker in facts.workers:
        worker.admitted_on = None
        if worker.process is not None:
            processes.tell_assignment(worker)
    return True


def _is_undisturbed(facts: Facts) -> bool:
    for worker in facts.workers:
        process = worker.process
        if process is None or process.calls or process.reports or process.exit:
            return False
    for env in facts.objects[1:]:
        unused = facts.states.instances[env.index] in (Instance.DOWN, Instance.FRESH, Instance.REPLAYING)
        if not unused or env.ran or facts.states.is_with_worker(env.index):
            return False
    return True
