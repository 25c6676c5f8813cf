"""A pool's state as plain data, and back. `docs/restarts.md` gives the format."""

from __future__ import annotations

import base64
import pickle
import re
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, BeforeValidator, NonNegativeInt, ValidationError

from vecenv.data import safe_pickles
from vecenv.data.descriptions import Description
from vecenv.data.pickling import Pickled, fails
from vecenv.data.snapshots import Kept, Snapshot
from vecenv.data.spaces import Tree
from vecenv.data.text import LINE_LIMIT, plain_text
from vecenv.pool.dispatcher import Dispatcher
from vecenv.pool.members import derived_seed
from vecenv.pool.states import Instance
from vecenv.pool.stats import Counters

FORMAT = 1
Pickle = Annotated[bytes, BeforeValidator(lambda text: base64.b64decode(str(text), validate=True))]


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


_BETWEEN_LEAVES = re.compile(", (?=obs|action)")  # in shapes, whose leaves may come in any order


class _Attribute(BaseModel):
    name: str
    value: Pickle
    newer: bool


class _Env(BaseModel):
    index: int
    name: str
    shapes: dict[str, str]
    snapshot: dict[str, Pickle]
    attributes: list[_Attribute]
    options: Pickle | None
    restarts: NonNegativeInt
    latest_seed: NonNegativeInt
    next_seed: NonNegativeInt | None


class _Stats(BaseModel):
    steps: NonNegativeInt
    seconds: float
    episodes: NonNegativeInt
    recent_returns: list[float]
    recent_lengths: list[int]
    restarts: NonNegativeInt
    recycles: NonNegativeInt


class Checkpoint(BaseModel):
    """One that has been read and checked."""

    num_envs: int
    envs: list[_Env]
    worker_restarts: list[NonNegativeInt]
    stats: _Stats
    samplers: Pickle | None = None


def _shapes(description: Description) -> dict[str, str]:
    """Of each behavior's observations and actions."""
    shapes = {}
    for name, behavior in description.behaviors.items():
        trees = Tree(behavior.observation_space, "obs"), Tree(behavior.action_space, "action")
        shapes[name] = ", ".join(f"{leaf.label} {leaf.shape}" for tree in trees for leaf in tree.leaves)
    return shapes


def save(
    dispatcher: Dispatcher,
    counters: Counters,
    answers: Mapping[int, tuple[Snapshot, int | None]],
    samplers: list[dict[str, Any]],
) -> dict[str, Any]:
    """`answers` has the generators of each env that could be asked, and the seed that it has yet to use.

    `samplers` are the states of the generators behind `sample_actions`.
    """
    envs = []
    for index in dispatcher.units.leaders_of(range(len(dispatcher.envs))):
        env, description = dispatcher.envs[index], dispatcher.descriptions.of_env[index]
        generators, next_seed = answers.get(index, ({}, env.first_seed))
        if index not in answers and dispatcher.states.instance(index) is Instance.LIVE:  # it has used that
            next_seed = derived_seed(env.latest_seed, index, env.restarts, counters.steps + 1)
        attributes = [
            {"name": name, "value": _text(value.data), "newer": name in env.kept.newer}
            for name, value in env.kept.attributes.items()
        ]
        envs.append(
            {
                "index": index,
                "name": description.name,
                "shapes": _shapes(description),
                "snapshot": {key: _text(part) for key, part in {**env.kept.snapshot, **generators}.items()},
                "attributes": attributes,
                "options": None if env.options is None else _text(env.options.data),
                "restarts": env.restarts,
                "latest_seed": env.latest_seed,
                "next_seed": next_seed,
            }
        )
    return {
        "format": FORMAT,
        "num_envs": len(dispatcher.envs),
        "envs": envs,
        "worker_restarts": [worker.restarts for worker in dispatcher.workers],
        "stats": counters.stats(),
        "samplers": _text(pickle.dumps(samplers)),
    }


def read(given: Any, dispatcher: Dispatcher, trust: bool) -> tuple[Checkpoint, dict[int, list[bytes]]]:
    """A `ValueError` unless it is whole, fits this pool, and runs no code or is trusted to.

    Also returns, by env, the pickles that may run code, and so have not been opened.
    """
    if not isinstance(given, Mapping) or type(given.get("format")) is not int or given["format"] < 1:
        raise ValueError('this is no checkpoint of a pool, which is a dict from state_dict() with a "format"')
    if given["format"] > FORMAT:
        raise ValueError(
            f"the checkpoint has format {given['format']}, but this vecenv reads only format {FORMAT}: upgrade it"
        )
    try:
        saved = Checkpoint.model_validate(given)
    except ValidationError as error:
        found = error.errors()[0]
        raise _damaged(".".join(map(str, found["loc"])), found["msg"]) from None
    if problem := _misfit(saved, dispatcher):
        raise ValueError(plain_text(f"the checkpoint {problem}", LINE_LIMIT))
    unopened = {}
    for place, env in enumerate(saved.envs):
        if trusted := _check_pickles(env, f"envs.{place}", trust):
            unopened[env.index] = trusted
    if saved.samplers is not None:
        saved.samplers = _checked(saved.samplers, "samplers", None)
    return saved, unopened


def _damaged(where: str, problem: str) -> ValueError:
    return ValueError(plain_text(f"the checkpoint is damaged at {where}: {problem}", LINE_LIMIT))


def _check_pickles(env: _Env, where: str, trust: bool) -> list[bytes]:
    """Returns those that are only trusted."""
    trusted: list[bytes] | None = [] if trust else None
    for key, part in env.snapshot.items():
        env.snapshot[key] = _checked(part, f"{where}.snapshot.{key}", trusted)
    for attribute in env.attributes:
        attribute.value = _checked(attribute.value, f"{where}.attributes.{attribute.name}", trusted)
    if env.options is not None:
        env.options = _checked(env.options, f"{where}.options", trusted)
        if env.options not in (trusted or ()) and not isinstance(pickle.loads(env.options), Mapping):
            raise _damaged(f"{where}.options", "they are no dict")
    return trusted or []


def _checked(data: bytes, where: str, trusted: list[bytes] | None) -> bytes:
    """A pickle that may run code is refused, unless there is a list of `trusted` ones to add it to."""
    try:
        safe_pickles.check_whole(data)
        return safe_pickles.sanitized(data)
    except safe_pickles.Untrusted as name:
        if trusted is None:
            text = (
                f"the checkpoint has a {name} at {where}, and loading that could run any code. If you trust "
                "the file, use load_state_dict(state, trust=True)."
            )
            raise ValueError(plain_text(text, LINE_LIMIT)) from None
        trusted.append(data)
        return data
    except Exception as error:
        if not (fails(safe_pickles.check_whole, data) or fails(safe_pickles.sanitized, data)):
            raise
        raise _damaged(where, f"its pickle cannot be read ({error!r})") from None


def _misfit(saved: Checkpoint, dispatcher: Dispatcher) -> str | None:
    count = len(dispatcher.envs)
    if saved.num_envs != count:
        return (
            f"is for {saved.num_envs} envs, but this pool has {count}: make it with num_envs={saved.num_envs}"
        )
    if [env.index for env in saved.envs] != (leaders := dispatcher.units.leaders_of(range(count))):
        return (
            f"has the state of {len(saved.envs)} env objects, but this pool has {len(leaders)}: batched, and "
            "with it num_workers, must be as they were"
        )
    for env in saved.envs:
        description = dispatcher.descriptions.of_env[env.index]
        if env.name != description.name:
            return f"is for another env: its env {env.index} is {env.name}, but this pool's is {description.name}"
        for name, ours in _shapes(description).items():
            theirs = env.shapes.get(name, ours)
            if set(_BETWEEN_LEAVES.split(theirs)) != set(_BETWEEN_LEAVES.split(ours)):
                return (
                    f"is for another env: its {env.name} has the shapes {theirs}, but this pool's has {ours}"
                )
    return None


def samplers_of(saved: Checkpoint, count: int) -> list[dict[str, Any]]:
    """States for so many generators. Where the checkpoint has none, they are new ones that it determines."""
    states = [] if saved.samplers is None else pickle.loads(saved.samplers)
    try:
        for state in states:
            np.random.PCG64(0).state = state
    except (TypeError, ValueError, LookupError, OverflowError) as error:
        raise _damaged("samplers", repr(error)) from None
    if len(states) == count:
        return list(states)
    seeds = np.random.SeedSequence([saved.envs[0].latest_seed, saved.stats.steps]).spawn(count)
    return [dict(np.random.PCG64(seed).state) for seed in seeds]


def load(saved: Checkpoint, dispatcher: Dispatcher, counters: Counters) -> None:
    """Into the trainer's records, from which the envs then get it. No env is running."""
    options = {}
    for entry in saved.envs:
        env = dispatcher.envs[entry.index]
        loaded = {one.name: Pickled.from_data(one.value) for one in entry.attributes}
        others = {name: value for name, value in env.kept.attributes.items() if name not in loaded}
        newer = frozenset(one.name for one in entry.attributes if one.newer)
        env.kept = Kept({**others, **loaded}, entry.snapshot, newer)
        env.on_trial = False
        env.restarts = entry.restarts
        env.latest_seed = entry.latest_seed
        env.first_seed = entry.next_seed
        # With the seed that the run began with, an env would play its first episodes again.
        unused = derived_seed(entry.latest_seed, entry.index, entry.restarts, saved.stats.steps + 1)
        env.ctx_seed = unused if entry.next_seed is None else entry.next_seed
        for peer in dispatcher.units.peers(entry.index):
            options[peer] = None if entry.options is None else Pickled.from_data(entry.options)
    dispatcher.set_options(options)
    if len(saved.worker_restarts) == len(dispatcher.workers):
        for worker, restarts in zip(dispatcher.workers, saved.worker_restarts):
            worker.restarts = restarts
    counters.resume(saved.stats.model_dump())
    dispatcher.errors.clear()
    dispatcher.states.withdraw_all()
