"""A checkpoint's fields, and the checks that come before a load. `docs/restarts.md` gives the format."""

from __future__ import annotations

import base64
import pickle
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, BeforeValidator, NonNegativeInt, ValidationError

from vecenv.data import recording_files, safe_pickles
from vecenv.data.descriptions import mismatch
from vecenv.data.pickling import fails
from vecenv.data.recordings import Recording
from vecenv.data.text import LINE_LIMIT, plain_text
from vecenv.pool.facts import Facts

FORMAT = 2
NOT_SAVED = "the checkpoint does not have its episode"
Pickle = Annotated[bytes, BeforeValidator(lambda text: base64.b64decode(str(text), validate=True))]


class _Attribute(BaseModel):
    """A value from `set_attr`."""

    name: str
    value: Pickle
    newer: bool


class _Env(BaseModel):
    """One env object."""

    index: int
    name: str
    shapes: dict[str, str]
    snapshot: dict[str, Pickle]
    attributes: list[_Attribute]
    options: Pickle | None
    restarts: NonNegativeInt
    latest_seed: NonNegativeInt
    next_seed: NonNegativeInt | None
    # Format 1 has neither.
    reseeds: NonNegativeInt | None = None
    episode: Pickle | None = None


class _Stats(BaseModel):
    """The part of `stats()` that a resumed run goes on from."""

    steps: NonNegativeInt
    seconds: float
    episodes: NonNegativeInt
    recent_returns: list[float]
    recent_lengths: list[int]
    restarts: NonNegativeInt
    recycles: NonNegativeInt
    resumed: NonNegativeInt = 0


class Checkpoint(BaseModel):
    """One that has been read and checked."""

    num_envs: int
    envs: list[_Env]
    worker_restarts: list[NonNegativeInt]
    stats: _Stats
    samplers: Pickle | None = None


def read(given: Any, facts: Facts, trust: bool) -> tuple[Checkpoint, dict[int, list[bytes]]]:
    """A `ValueError` unless it is whole, fits this pool, and runs no code or is trusted to.

    Also returns, by env, the pickles that may run code, and so have not been opened.
    """
    if not isinstance(given, Mapping) or type(given.get("format")) is not int or given["format"] < 1:
        raise ValueError('this is no checkpoint of a pool, which is a dict from state_dict() with a "format"')
    if given["format"] > FORMAT:
        raise ValueError(
            f"the checkpoint has format {given['format']}, but this vecenv reads only formats up to {FORMAT}: upgrade it"
        )
    try:
        saved = Checkpoint.model_validate(given)
    except ValidationError as error:
        found = error.errors()[0]
        raise _damaged(".".join(map(str, found["loc"])), found["msg"]) from None
    problem = _mismatch(saved, facts)
    if problem:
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


def _mismatch(saved: Checkpoint, facts: Facts) -> str | None:
    count = len(facts.envs)
    if saved.num_envs != count:
        return (
            f"is for {saved.num_envs} envs, but this pool has {count}: make it with num_envs={saved.num_envs}"
        )
    leaders = [env.index for env in facts.objects]
    if [env.index for env in saved.envs] != leaders:
        return (
            f"has the state of {len(saved.envs)} env objects, but this pool has {len(leaders)}: batched, and "
            "with it num_workers, must be as they were"
        )
    for env in saved.envs:
        problem = mismatch(env.name, env.shapes, facts.descriptions.of_env[env.index], "this pool's")
        if problem is not None:
            return f"is for another env: at env {env.index}, {problem}"
    return None


def episodes_of(saved: Checkpoint, trust: bool) -> dict[int, Recording | str]:
    """By env, its episode under way or why there is none. Only `resume` needs one, so it alone needs `trust`."""
    episodes: dict[int, Recording | str] = {}
    for place, env in enumerate(saved.envs):
        try:
            if env.episode is None:
                episodes[env.index] = NOT_SAVED
            else:
                episodes[env.index], _ = recording_files.decode(env.episode, trust)
        except safe_pickles.Untrusted as name:
            text = f"its episode has a {name}, which needs load_state_dict(state, trust=True)"
            episodes[env.index] = plain_text(text, LINE_LIMIT)
        except (recording_files.Damaged, recording_files.Newer) as error:
            raise _damaged(f"envs.{place}.episode", str(error)) from None
    return episodes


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
