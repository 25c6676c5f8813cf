"""Giving each env a worker of its own, once the first env has shown that it runs a separate simulator."""

from __future__ import annotations

from vecenv.pool.control.processes import Processes
from vecenv.pool.facts import Facts, Sharing
from vecenv.pool.states import Instance


def regroup(facts: Facts, processes: Processes) -> bool:
    """Env 0 stays as it is. The others are built again, unless they would lose by that. Returns whether they are."""
    facts.sharing = Sharing.DECIDED
    if not _is_undisturbed(facts):
        return False
    facts.assign([env.env_ids for env in facts.objects])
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
