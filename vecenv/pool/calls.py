"""Calling methods on envs, across restarts."""

from __future__ import annotations

import contextlib
from typing import Any

from vecenv.errors import EnvError
from vecenv.parcel import Parcel
from vecenv.pool.engine import Engine
from vecenv.pool.failures import Failure, name_envs
from vecenv.pool.members import State, Worker
from vecenv.transport import messages as m


def call(engine: Engine, verb: str, name: str, arguments: dict[int, Parcel]) -> list[Any]:
    """Each env's result. An env that fails for some other reason meanwhile is asked again."""
    ledger = engine.ledger
    # An interrupted call may still be answered.
    while any(job.kind is m.Call for worker in engine.workers for job in worker.jobs):
        _pump(engine)
    returned = engine.returned
    returned.clear()
    while unanswered := [index for index in arguments if index not in returned]:
        if lost := [i for i in unanswered if i in engine.given_up and engine.envs[i].state is State.DOWN]:
            raise ValueError(f"{name_envs(lost)} failed for good: call reset() first")
        running = ledger.unfinished()
        groups: dict[Worker, list[int]] = {}
        for index in unanswered:
            groups.setdefault(engine.envs[index].worker, []).append(index)
        for worker, env_ids in groups.items():
            envs = [engine.envs[index] for index in env_ids]
            if worker.jobs or any(env.state is not State.UP or env.index in running for env in envs):
                continue
            # A rebuilt env that was never reset would give answers that fit no episode.
            prime = {env.index: env.next_seed for env in envs if env.ran and env.next_seed is not None}
            engine.post(worker, m.Call(verb, name, {i: arguments[i] for i in env_ids}, prime), env_ids)
        _pump(engine)
    for index, result in returned.items():
        if verb == "set_attr" and isinstance(result, Parcel):
            attributes = engine.envs[index].attributes
            attributes.pop(name, None)  # replayed in the order of setting
            attributes[name] = arguments[index]
    engine.returned = {}
    return [_open(returned[index], name) for index in arguments]


def _pump(engine: Engine) -> None:
    if not engine.ledger.errors:
        engine.crew.pump(spin=0.0002)
    if engine.ledger.errors:
        engine.ledger.raise_error()


def _open(result: Parcel | m.Fault | Failure, name: str) -> Any:
    if isinstance(result, Parcel):
        return result.open()
    if isinstance(result, Failure):
        raise EnvError(
            f"{result.details}\n\nThe call of {name!r} has failed, and the worker is being replaced."
        )
    text = f"Env {result.env} failed in a call of {name!r}: {result.summary}\n\n{result.traceback}"
    raise _error_like(result.error, text.rstrip())


def _error_like(original: Parcel | None, text: str) -> Exception:
    """An `EnvError` that is also of the class that the env raised, as code written for Gymnasium expects."""
    with contextlib.suppress(Exception):
        assert original is not None
        plain = {"__init__": Exception.__init__, "__str__": Exception.__str__, "__module__": "vecenv"}
        reduced = {"__reduce__": lambda error: (EnvError, error.args)}
        return type("EnvError", (EnvError, original.open()), {**plain, **reduced})(text)
    return EnvError(text)
