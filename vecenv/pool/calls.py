"""Calling methods on envs, across restarts."""

from __future__ import annotations

import contextlib
import math
import time
from typing import Any

from vecenv.data.pickling import Pickled
from vecenv.errors import EnvError
from vecenv.pool.engine import Engine
from vecenv.pool.failures import Failure, name_envs
from vecenv.pool.members import State, Worker
from vecenv.transport import messages as m

_SPIN = 0.0002


class PendingCall:
    """One call on some envs. An env that fails for some other reason meanwhile is asked again."""

    def __init__(self, engine: Engine, verb: str, name: str, arguments: dict[int, Pickled]) -> None:
        self._engine, self._verb, self._name, self._arguments = engine, verb, name, arguments
        # An interrupted call may still be answered.
        while any(job.kind is m.Call for worker in engine.workers for job in worker.jobs):
            self._pump()
        engine.returned = self._returned = dict[int, Pickled | m.Fault | Failure]()
        self._post()

    def _post(self) -> bool:
        """Ask whoever can be asked now. Returns whether any answer is missing."""
        engine = self._engine
        unanswered = [engine.envs[index] for index in self._arguments if index not in self._returned]
        if lost := [
            env.index for env in unanswered if env.index in engine.given_up and env.state is State.DOWN
        ]:
            raise ValueError(f"{name_envs(lost)} failed for good: call reset() first")
        running = engine.ledger.unfinished()
        groups: dict[Worker, list[int]] = {}
        for env in unanswered:
            groups.setdefault(env.worker, []).append(env.index)
        for worker, env_ids in groups.items():
            envs = [engine.envs[index] for index in env_ids]
            if worker.jobs or any(env.state is not State.UP or env.index in running for env in envs):
                continue
            # A rebuilt env that was never reset would give answers that fit no episode.
            prime = {env.index: env.next_seed for env in envs if env.ran and env.next_seed is not None}
            arguments = {index: self._arguments[index] for index in env_ids}
            engine.crew.torn = True
            engine.post(worker, m.Call(self._verb, self._name, arguments, prime), env_ids)
            engine.crew.torn = False
        return bool(unanswered)

    def _pump(self) -> None:
        ledger = self._engine.ledger
        if not ledger.errors:
            self._engine.crew.pump(spin=_SPIN)
        if ledger.errors:
            ledger.raise_error()

    def wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while self._post():
            self._pump()
            if time.monotonic() > deadline and len(self._returned) < len(self._arguments):
                raise TimeoutError(f"{self._name} had not returned in every env after {timeout:g} s")
        self._engine.returned = {}
        for index, result in self._returned.items():
            if self._verb == "set_attr" and isinstance(result, Pickled):
                attributes = self._engine.envs[index].attributes
                attributes.pop(self._name, None)  # replayed in the order of setting
                attributes[self._name] = self._arguments[index]
        return tuple(_open(self._returned[index], self._name) for index in self._arguments)


def _open(result: Pickled | m.Fault | Failure, name: str) -> Any:
    if isinstance(result, Pickled):
        return result.open()
    if isinstance(result, Failure):
        raise EnvError(
            f"{result.details}\n\nThe call of {name!r} has failed, and the worker is being replaced."
        )
    text = f"Env {result.env} failed in a call of {name!r}: {result.summary}\n\n{result.traceback}"
    raise _error_like(result.error, text.rstrip())


def _error_like(original: Pickled | None, text: str) -> Exception:
    """An `EnvError` that is also of the class that the env raised, as code written for Gymnasium expects."""
    with contextlib.suppress(Exception):
        assert original is not None
        plain = {"__init__": Exception.__init__, "__str__": Exception.__str__, "__module__": "vecenv"}
        reduced = {"__reduce__": lambda error: (EnvError, error.args)}
        return type("EnvError", (EnvError, original.open()), {**plain, **reduced})(text)
    return EnvError(text)
