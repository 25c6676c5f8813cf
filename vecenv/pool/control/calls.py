"""Asking envs, as soon as each is able to answer."""

from __future__ import annotations

from vecenv.pool.control.pending_call import PendingCall
from vecenv.pool.control.processes import Processes
from vecenv.pool.facts import Facts
from vecenv.pool.states import Instance
from vecenv.transport import messages as m


class Calls:
    """Each method asks the envs that it can, and returns whether there is nothing more to wait for."""

    def __init__(self, facts: Facts, processes: Processes) -> None:
        self._facts = facts
        self._states = facts.states
        self._processes = processes

    def ask(self, call: PendingCall) -> bool:
        """An env is asked once it is built and not running."""
        instances = self._states.instances
        if self._facts.broken or any(instances[env] == Instance.ABANDONED for env in call.unasked):
            return True
        built = [env for env in call.unasked if instances[env] <= Instance.FRESH]
        idle = [env for env in built if not self._states.is_running(env)]
        askable = [env for env in idle if not self._facts.worker_of(env).is_commanded(env)]
        for worker, env_ids in self._facts.by_worker(askable).items():
            assert worker.process is not None
            call.unasked.difference_update(env_ids)
            worker.process.calls.append((call, env_ids))
            arguments = {env: call.arguments[env] for env in env_ids}
            self._processes.post(worker, m.Call(call.verb, call.name, arguments, self._facts.queues.sequence))
        return len(call.results) == len(call.arguments)

    def ask_without_waiting_for_restarts(self, call: PendingCall) -> bool:
        """For a checkpoint, where an env's snapshot will do."""
        for worker, env_ids in self._facts.by_worker(call.unasked).items():
            restarting = any(map(self._is_restarting, worker.env_ids))
            for env in env_ids:
                if restarting or self._states.instances[env] > Instance.FRESH:
                    call.pass_over(env)
        return self.ask(call)

    def _is_restarting(self, env: int) -> bool:
        instance = self._states.instances[env]
        if instance == Instance.FRESH:
            return self._facts.envs[env].ran and self._states.is_running(env)
        return instance in (Instance.REPLAYING, Instance.BUILDING)

    def ask_without_building(self, call: PendingCall) -> bool:
        """For the load of a checkpoint, which an env that is yet to be built gets then."""
        for env in list(call.unasked):
            if self._states.instances[env] >= Instance.DOWN:
                call.pass_over(env)
        return self.ask(call)
