"""What each env says about itself, and the merging of that across a pool."""

from __future__ import annotations

import contextlib
import pickle
import re
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import cloudpickle
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from vecenv.data.buffers import Columns
from vecenv.data.padding import widest
from vecenv.data.plain_spaces import is_plain, plain_space
from vecenv.data.spaces import Tree
from vecenv.errors import SpecMismatchError, StartupError, blamed

_BETWEEN_LEAVES = re.compile(", (?=obs|action)")  # in shapes, whose leaves may come in any order


@dataclass
class Behavior:
    """One env's view of a behavior."""

    observation_space: spaces.Space
    action_space: spaces.Space
    slots: int = 0
    roster: list[Hashable] | None = None  # the agent in each slot, if slots are never reused
    named: bool = False  # an open roster whose agents have names, not numbers
    groups: bool = False


class Fingerprint(NamedTuple):
    """Stands for a batched env's source of chance. Two envs with the same one play the same episodes."""

    digest: bytes
    reset_seed: int | None  # of its first reset


@dataclass
class Description:
    """Everything that the trainer knows about one env."""

    columns: Columns = field(default_factory=dict)
    behaviors: dict[str, Behavior] = field(default_factory=dict)
    state_space: spaces.Space | None = None
    team_reward: bool = False
    episode_limit: int | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    render_mode: str | None = None
    roster_key: int = 0  # with several agents: stands in each row for the rosters that it was written under
    pads: bool = False  # its spaces may be smaller than the pool's
    takes_seed: bool = True
    endless: bool = False  # its agents have episodes, but it has none
    mode: AutoresetMode | None = None  # of a batched env, which resets itself
    fingerprint: Fingerprint | None = None  # of a batched env, once it has shown chance
    keeps_options: bool = False  # reset options stay in force until they are changed
    counts_games: bool = False  # it has a `Monitor` or `RecordEpisodeStatistics`
    name: str = ""  # its id, or else its class
    final_info: dict[str, Any] = field(default_factory=dict)  # a sample of what its wrappers put in every one
    replayable: bool = True  # nothing says that the same actions would give other results
    steps_past_end: bool = False  # once it has ended, a step is a step like any other
    # By "observation" or "action": what all envs must agree on, where that is less than the whole space.
    compared: dict[str, Any] = field(default_factory=dict)


def pack(description: Description) -> bytes:
    """A pickle that loads even where the env's own classes do not, as when it has made them at run time."""
    behaviors = {
        name: replace(
            behavior,
            observation_space=_or_plain(behavior.observation_space),
            action_space=_or_plain(behavior.action_space),
        )
        for name, behavior in description.behaviors.items()
    }
    parts: dict[str, Any] = {
        "behaviors": behaviors,
        "state_space": _or_plain(description.state_space),
        "metadata": _Entries(description.metadata),
        "render_mode": _Either(description.render_mode, None),
    }
    return cloudpickle.dumps(replace(description, **parts))


def unpack(data: bytes) -> Description:
    return pickle.loads(data)


def shapes_of(description: Description) -> dict[str, str]:
    """Of each behavior's observations and actions."""
    shapes = {}
    for name, behavior in description.behaviors.items():
        trees = Tree(behavior.observation_space, "obs"), Tree(behavior.action_space, "action")
        shapes[name] = ", ".join(f"{leaf.label} {leaf.shape}" for tree in trees for leaf in tree.leaves)
    return shapes


def mismatch(name: str, shapes: dict[str, str], description: Description, whose: str) -> str | None:
    """How the env that a file names differs from this one, which is `whose`."""
    if name != description.name:
        return f"its env is {name}, but {whose} is {description.name}"
    for behavior, ours in shapes_of(description).items():
        theirs = shapes.get(behavior, ours)
        if set(_BETWEEN_LEAVES.split(theirs)) != set(_BETWEEN_LEAVES.split(ours)):
            return f"its {name} has the shapes {theirs}, but {whose} has {ours}"
    return None


def _or_plain(space: spaces.Space | None) -> Any:
    if space is None or is_plain(space):
        return space
    return _Either(space, plain_space(space))


class _Either:
    """Unpickles as a value, or as its substitute where the value cannot travel."""

    def __init__(self, value: Any, substitute: Any) -> None:
        self._substitute = substitute
        self._data = b""
        with contextlib.suppress(Exception):
            self._data = cloudpickle.dumps(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_or, (self._data, self._substitute)


def _load_or(data: bytes, substitute: Any) -> Any:
    try:
        return pickle.loads(data)
    except Exception:
        return substitute


class _Entries:
    """Unpickles as a dict, less the entries that cannot travel."""

    def __init__(self, entries: dict[str, Any]) -> None:
        self._entries = [_Either(entry, None) for entry in entries.items()]

    def __reduce__(self) -> tuple[Any, ...]:
        return _dict_of, (self._entries,)


def _dict_of(entries: list[tuple[str, Any] | None]) -> dict[str, Any]:
    return dict(filter(None, entries))


class Descriptions:
    """The union of all envs' descriptions, for the whole run."""

    def __init__(self) -> None:
        self.of_env: dict[int, Description] = {}
        self.changes: list[tuple[int, Description]] = []  # oldest first, for a reader to take
        self._first: dict[str, tuple[int, Any]] = {}
        self._padded: set[tuple[int, str]] = set()  # the envs that have had their say in a padded space
        self._fingerprints: dict[
            bytes, tuple[int, int, int | None]
        ] = {}  # who had each first, with its seeds

    def add(self, peers: range, description: Description, ctx_seed: int) -> None:
        env = peers.start
        if description.fingerprint is not None:
            self._refuse_repeat(peers, description.fingerprint, ctx_seed)
        for name, behavior in description.behaviors.items():
            for kind in ("observation", "action"):
                space = description.compared.get(kind, getattr(behavior, f"{kind}_space"))
                self._fit(env, f"the {kind} space of behavior {name!r}", space, description, kind == "action")
            roster = "open" if behavior.roster is None else "fixed"
            self._agree(env, f"the roster of behavior {name!r}", roster)
        self._agree(env, "the autoreset mode", description.mode)
        if description.state_space is not None:
            advice = " state=False leaves the state out."
            self._fit(env, "the state space", description.state_space, description, False, advice)
        self.of_env.update(dict.fromkeys(peers, description))
        if description.roster_key:
            self.changes.append((env, description))

    def _refuse_repeat(self, peers: range, fingerprint: Fingerprint, ctx_seed: int) -> None:
        """Envs that were given different seeds must not draw the same numbers."""
        digest, reset_seed = fingerprint
        other, other_ctx_seed, other_reset_seed = self._fingerprints.setdefault(
            digest, (peers.start, ctx_seed, reset_seed)
        )
        if ctx_seed == other_ctx_seed or (reset_seed is not None and reset_seed == other_reset_seed):
            return
        if other == peers.start:
            problem = f"The worker of env {other} was rebuilt, and would play its first episodes again"
        else:
            first, second = sorted([other, peers.start])
            problem = f"The workers of env {first} and env {second} would play the same episodes"
        error = StartupError(
            f"{problem}: each vector env was built with the same seed. Give the factory a parameter named "
            "ctx, and hand ctx.seed to the env's constructor. If its reset takes a seed, seed= in make will do."
        )
        raise blamed(error, peers, None)

    def _fit(
        self, env: int, what: str, space: Any, description: Description, are_actions: bool, advice: str = ""
    ) -> None:
        """A padded space grows only for an env's first one: by its next, a network has been built for it."""
        other, known = self._first.setdefault(what, (env, space))
        has_agents = bool(description.roster_key)
        merged = widest(known, space, are_actions) if has_agents else None
        if merged is not None and description.pads and (merged == known or (env, what) not in self._padded):
            self._first[what] = other if merged == known else env, merged
            self._padded.add((env, what))
            return
        if merged is not None and description.pads:
            advice = f" pad=True cannot widen it any more: begin with the largest env in the pool.{advice}"
        elif merged is not None:
            advice = f" pad=True pads them to the largest.{advice}"
        elif description.pads:
            advice = (
                f" pad=True needs equal kinds, dtypes and numbers of axes, and actions of one shape.{advice}"
            )
        self._agree(env, what, space, advice)

    def _agree(self, env: int, what: str, value: Any, advice: str = "") -> None:
        other, known = self._first.setdefault(what, (env, value))
        if value is not known and not _same(value, known):
            error = SpecMismatchError(
                f"Env {other} and env {env} disagree about {what}: env {other} has {known}, and env {env} "
                f"has {value}. Give them equal spaces (a wrapper can pad them), or a pool each.{advice}"
            )
            raise blamed(error, sorted({other, env}), None)


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, spaces.Dict) and isinstance(other, spaces.Dict):
        return set(one) == set(other) and all(_same(one[key], other[key]) for key in one)
    if isinstance(one, spaces.Tuple) and isinstance(other, spaces.Tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    if not any(
        "__eq__" in vars(kind) for kind in type(one).__mro__[:-1]
    ):  # a custom space with no notion of equality
        return type(one).__qualname__ == type(other).__qualname__
    return bool(one == other) and getattr(one, "dtype", None) == getattr(other, "dtype", None)
