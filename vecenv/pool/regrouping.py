"""Giving each env a worker of its own, once the first env has shown that it runs a separate simulator."""

from __future__ import annotations

import numpy as np

from vecenv.pool.admission import Admission
from vecenv.pool.dispatcher import Dispatcher
from vecenv.pool.failures import Budget
from vecenv.pool.members import Worker
from vecenv.pool.states import Instance


def regroup(dispatcher: Dispatcher) -> None:
    """Env 0 stays as it is. The others have not been reset, so they lose nothing by being built again."""
    states, workers, group = dispatcher.states, dispatcher.workers, dispatcher.group
    undisturbed = all(worker.launch is not None and not worker.launch.calls for worker in workers)
    for env in dispatcher.envs[1:]:
        idle = states.instance(env.index) in (Instance.DOWN, Instance.FRESH) and not env.ran
        undisturbed = undisturbed and idle and not states.is_with_worker(env.index)
    wanted, dispatcher.probing = dispatcher.probing, False
    if not (wanted and undisturbed):
        return
    dispatcher.admission = None
    for env in dispatcher.envs:
        if env.index == len(workers):
            workers.append(Worker(env.index, range(0), Budget(dispatcher.settings.restart), env.index))
        env.worker = workers[env.index]
        env.worker.env_ids = range(env.index, env.index + 1)
        if env.index:
            states.move_instance(env.index, Instance.DOWN)
    dispatcher.first_envs = np.arange(len(workers))
    for worker in workers:
        if worker.launch is None:
            group.schedule(worker, 0.0)
        else:
            group.tell_assignment(worker)
            dispatcher.assign(worker)
    dispatcher.admission = Admission(group, stated=False)
    # The first worker is the one that was measured alone.
    for resetting in (False, True) if dispatcher.envs[0].ran else (False,):
        gate = dispatcher.admission.gate(workers[0], resetting)
        gate.admits(workers[0])
        gate.leave(workers[0], through=True)
    for worker in workers:
        dispatcher.advance(worker)
