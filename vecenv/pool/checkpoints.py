"""A pool's state as plain data, and back. `docs/restarts.md` gives the format."""

from __future__ import annotations

import base64
import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, NonNegativeInt, ValidationError

from vecenv.data.descriptions import Description
from vecenv.data.pickling import Pickled
from vecenv.data.snapshots import Kept, Snapshot
from vecenv.data.spaces import Tree
from vecenv.data.text import LINE_LIMIT, plain_text
from vecenv.pool.dispatcher import Dispatcher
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
    num_envs: int
    envs: list[_Env]
    worker_restarts: list[NonNegativeInt]
    stats: _Stats


def _shapes(description: Description) -> dict[str, str]:
    """Of each behavior's observations and actions."""
    shapes = {}
    for name, behavior in description.behaviors.items():
        trees = Tree(behavior.observation_space, "obs"), Tree(behavior.action_space, "action")
        shapes[name] = ", ".join(f"{leaf.label} {leaf.shape}" for tree in trees for leaf in tree.leaves)
    return shapes


def save(
    dispatcher: Dispatcher, counters: Counters, answers: Mapping[int, tuple[Snapshot, int | None]]
) -> dict[str, Any]:
    """`answers` has each built env's generators, and the seed that it has yet to use."""
    envs = []
    for index in dispatcher.units.leaders_of(range(len(dispatcher.envs))):
        env, description = dispatcher.envs[index], dispatcher.descriptions.of_env[index]
        generators, next_seed = answers.get(index, ({}, env.first_seed))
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
    }


def read(given: Any, dispatcher: Dispatcher) -> Checkpoint:
    """A `ValueError` unless it is whole, and fits this pool."""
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
        where = plain_text(".".join(map(str, found["loc"])), LINE_LIMIT)
        raise ValueError(f"the checkpoint is damaged at {where}: {found['msg']}") from None
    if problem := _misfit(saved, dispatcher):
        raise ValueError(plain_text(f"the checkpoint {problem}", LINE_LIMIT))
    return saved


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


def load(saved: Checkpoint, dispatcher: Dispatcher, counters: Counters) -> None:
    """Into the trainer's records, from which the envs then get it. No env is running."""
    options = {}
    for entry in saved.envs:
        env = dispatcher.envs[entry.index]
        loaded = {one.name: Pickled.from_data(one.value) for one in entry.attributes}
        others = {name: value for name, value in env.kept.attributes.items() if name not in loaded}
        newer = frozenset(one.name for one in entry.attributes if one.newer)
        env.kept, env.on_trial = Kept({**others, **loaded}, entry.snapshot, newer), False
        env.restarts, env.latest_seed, env.first_seed = entry.restarts, entry.latest_seed, entry.next_seed
        for peer in dispatcher.units.peers(entry.index):
            options[peer] = None if entry.options is None else Pickled.from_data(entry.options)
    dispatcher.set_options(options)
    if len(saved.worker_restarts) == len(dispatcher.workers):
        for worker, restarts in zip(dispatcher.workers, saved.worker_restarts):
            worker.restarts = restarts
    counters.resume(saved.stats.model_dump())
    dispatcher.errors.clear()
    dispatcher.states.withdraw_all()
