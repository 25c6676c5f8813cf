"""What the worker's loop asks of every kind of env."""

from __future__ import annotations

import abc
import difflib
import inspect
import math
import pickle
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import gymnasium
import numpy as np

from vecenv.adapters import known_wrappers
from vecenv.adapters.games import Games
from vecenv.adapters.row_writer import RowWriter
from vecenv.data import infos, pickling
from vecenv.data.buffers import ACTION, ENDED, VIEW, Column, Columns
from vecenv.data.descriptions import Description
from vecenv.data.spaces import OBJECT, Leaf, Tree, cast, to_numpy
from vecenv.errors import BadData
from vecenv.guest.layers import field, layers, owner_of, owns, peek

STEPS, EPISODES = range(2)  # the words of an env's progress
_NUMBERS = (float, int, np.floating, np.integer)
_BOOLS = (bool, np.bool_)


class Adapter(abc.ABC):
    """Declares an env's columns, and fills its row."""

    KIND: ClassVar[str]
    METHODS: ClassVar[tuple[str, ...]]
    READ_ONLY: ClassVar[tuple[str, ...]] = ("render",)  # methods that are known to change nothing
    REPLAYABLE: ClassVar[bool] = True
    starts_as_built = False  # it has a first observation that no reset gave
    keeps_spares_episode = False  # a reset is too slow for a takeover

    def __init__(self, env: Any, index: int, writer: RowWriter, progress: memoryview) -> None:
        self.env, self.index, self.writer, self.progress = env, index, writer, progress
        self.ended = False
        self.retiring = False  # its worker is about to be replaced
        self.evaluating = False
        self.altered = False  # a method has been called, or an attribute set, since this was last cleared
        self._return, self._length = 0.0, 0  # of the episode
        self._agent_returns: dict[Any, float] = {}  # likewise, with several agents
        self.games = Games(env)
        metadata = getattr(env, "metadata", None)
        self.description = Description(
            metadata=_picklable(metadata) if isinstance(metadata, Mapping) else {},
            render_mode=getattr(env, "render_mode", None),
            counts_games=self.games.are_counted,
            name=_name_of(env),
            replayable=self.REPLAYABLE and all(map(_is_replayable, layers(env))),
            final_info=known_wrappers.expected_final_info(layers(env)),
        )

    @classmethod
    def fits(cls, env: Any) -> bool:
        return all(_has(env, name) for name in cls.METHODS)

    @property
    def must_finish_episode(self) -> bool:
        """Whether a reset before the end of its first episode would damage it."""
        return False

    @abc.abstractmethod
    def reset(self, seed: int | None, options: Mapping[str, Any] | None) -> None:
        """Reset the env, and keep what it gave for `write_start`."""

    @abc.abstractmethod
    def write_start(self, row: int) -> None:
        """Write the view that begins the episode, and its info."""

    @abc.abstractmethod
    def step(self, action: Any, row: int) -> bool:
        """Step, write the row, and return whether the episode ended.

        `action` is the env's value in the one action column, or else a tuple with one for each.
        """

    def _end_episode(self, row: int, terminated: bool, truncated: bool, info: Any) -> None:
        cells = self.writer.cells
        cells["terminated"][row], cells["truncated"][row] = terminated, truncated
        cells["flags"][row] |= ENDED
        had_ended, self.ended = self.ended, True
        if not (self.description.endless or had_ended):
            cells["episode_over"][row] = True
            self.progress[EPISODES] += 1
            if info or self.games.are_counted or self._agent_returns:
                self.writer.add_payload(row, "endings", {self.index: self._ending(info, truncated)})

    def _ending(self, info: Any, truncated: bool) -> infos.Ending:
        summary = infos.summary(info)
        returns = pickling.dumps(self._agent_returns) if self._agent_returns else None
        if not self.games.are_counted:
            return pickle.dumps(summary), math.nan, True, returns
        return pickle.dumps(summary), self.games.score(summary), truncated or self.games.is_over(), returns

    def raw_final(self) -> bytes | None:
        """The last observation, pickled, if its row does not show it just as the env gave it."""
        return None

    def get_attr(self, name: str, _: None = None) -> Any:
        value = getattr(self._holder(name), name)
        return value.refuse() if isinstance(value, pickling.Unavailable) else value

    def call(self, name: str, arguments: tuple[tuple[Any, ...], dict[str, Any]]) -> Any:
        value = self.get_attr(name)
        if not callable(value):
            return value
        self.altered = self.altered or name not in self.READ_ONLY
        return value(*arguments[0], **arguments[1])

    def has_attr(self, name: str, _: None = None) -> bool:
        return any(hasattr(layer, name) for layer in layers(self.env))

    def is_wrapped(self, name: str, _: None = None) -> bool:
        """By a class's full name: the class itself could make the worker import torch."""
        kinds = (kind for layer in layers(self.env) for kind in type(layer).__mro__)
        return any(f"{kind.__module__}.{kind.__qualname__}" == name for kind in kinds)

    def has_method(self, name: str) -> bool:
        return any(inspect.isroutine(peek(layer, name)) for layer in layers(self.env))

    def may_change_env(self, name: str) -> bool:
        """Whether a call of this name may, apart from its episode."""
        if name in (*self.READ_ONLY, "reset", "step", "close"):
            return False
        owner = owner_of(self.env, name)
        return callable(peek(owner, name)) or not owns(owner, name)

    def nearest_name(self, name: str) -> str | None:
        """For a name that no layer has, the most similar one, or else ""."""
        if any(owns(layer, name) for layer in layers(self.env)) or self.has_attr(name):
            return None
        names = {known for layer in layers(self.env) for known in dir(layer)}
        return "".join(difflib.get_close_matches(name, sorted(names), 1))

    def set_attr(self, name: str, value: Any) -> None:
        self.altered = True
        if hasattr(type(self.env), "set_wrapper_attr"):
            self.env.set_wrapper_attr(name, value)
            return
        setattr(owner_of(self.env, name), name, value)

    def score(self, *_: Any) -> tuple[float, dict[Any, float]]:
        """Of the game under way, and each agent's return."""
        return self.games.score({}), self._agent_returns

    def run(self, _: str, function: Callable[[Adapter], Any]) -> Any:
        """For vecenv's own tools, which need code of theirs to run beside an env."""
        return function(self)

    def _holder(self, name: str) -> Any:
        return next((layer for layer in layers(self.env) if hasattr(layer, name)), self.env)


def reset_takes(layer: Any, keyword: str) -> bool:
    try:
        parameters = inspect.signature(layer.reset).parameters.values()
    except (TypeError, ValueError):  # written in C
        return True
    return any(one.name == keyword or one.kind is one.VAR_KEYWORD for one in parameters)


def reset_keywords(env: Any) -> set[str]:
    """Those of Gymnasium's two that get through to the env. Its wrappers pass them on."""
    taken = {name for name in ("seed", "options") if reset_takes(env, name)}
    passes_on = isinstance(env, gymnasium.Wrapper) and isinstance(env.env, gymnasium.Env)
    return taken & reset_keywords(env.env) if passes_on else taken


def gymnasium_reset(env: Any, keywords: set[str], seed: int | None, options: Any) -> Any:
    """Options that the env cannot take are its own error. Of such a seed the pool has warned."""
    given: dict[str, Any] = {"seed": seed} if "seed" in keywords else {}
    if options is not None or "options" in keywords:
        given["options"] = options
    return env.reset(**given)


def _name_of(env: Any) -> str:
    *_, innermost = layers(env)
    name = getattr(field(innermost, "spec"), "id", None)
    return name if isinstance(name, str) else type(innermost).__name__


def _is_replayable(layer: Any) -> bool:
    """`_vecenv_replayable` is for the envs of `vecenv.testing`."""
    if getattr(field(layer, "spec"), "nondeterministic", False):
        return False
    return not owns(layer, "_vecenv_replayable") or bool(layer._vecenv_replayable)


def _has(env: Any, name: str) -> bool:
    # On the class first: a property may refuse to run before the first reset.
    return hasattr(type(env), name) or hasattr(env, name)


def _picklable(metadata: Mapping[str, Any]) -> dict[str, Any]:
    kept = {}
    for key, value in metadata.items():
        try:
            pickling.dumps(value)
        except Exception:
            continue
        kept[key] = value
    return kept


def view_columns(prefix: str, tree: Tree, slots: tuple[int, ...] = ()) -> Columns:
    return {
        f"{prefix}{i}": Column(VIEW, leaf.dtype.name, slots + leaf.shape, label=leaf.label)
        for i, leaf in enumerate(tree.leaves)
    }


def action_columns(prefix: str, tree: Tree, slots: tuple[int, ...] = ()) -> Columns:
    """A float leaf has a column for each precision, so that actions arrive as they were given."""
    return {
        f"{prefix}{i}#{dtype}": Column(ACTION, dtype, () if leaf.dtype is OBJECT else slots + leaf.shape)
        for i, leaf in enumerate(tree.leaves)
        for dtype in dict.fromkeys([leaf.dtype.name] + ["float32", "float64"] * (leaf.dtype.kind == "f"))
    }


def encode(value: Any, leaf: Leaf) -> Any:
    """What the leaf's column holds for `value`."""
    if leaf.dtype is not OBJECT:
        return cast(value, leaf.dtype, leaf.shape, leaf.label)
    try:
        return pickling.dumps(value)
    except Exception as error:
        raise BadData(f"{pickling.culprit(value, leaf.label)} cannot be pickled: {error}") from None


def as_reward(value: Any, advice: str = "") -> float:
    if isinstance(value, _NUMBERS):
        return float(value)
    try:
        array = np.asarray(to_numpy(value))
    except (ValueError, TypeError, RuntimeError):
        array = np.empty(0)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise BadData(f"the reward must be one number, not {value!r:.80}{advice}")
    return float(array.item())


def as_flag(value: Any, name: str, advice: str = "") -> bool:
    if isinstance(value, _BOOLS):
        return bool(value)
    value = to_numpy(value)
    # A list of flags would count as true, whatever is in it.
    if isinstance(value, Mapping) or np.size(value) != 1:
        raise BadData(f"{name} must be one bool, not {value!r:.80}{advice}")
    return bool(np.asarray(value).item())


def unpack_result(result: Any, method: str, fields: tuple[str, ...]) -> Any:
    if not isinstance(result, (tuple, list)) or len(result) != len(fields):
        found = f"{len(result)} values" if isinstance(result, tuple) else f"a {type(result).__name__}"
        raise BadData(f"{method}() must return ({', '.join(fields)}), but it returned {found}")
    return result


RESET_FIELDS = ("obs", "info")
STEP_FIELDS = ("obs", "reward", "terminated", "truncated", "info")
