"""Finding out where a vector env's chance comes from, so that the pool can tell when two have the same.

Equal first observations prove nothing: many envs rightly start alike. So an env gets a fingerprint only once it
has shown chance. It is only looked at, since one more reset would change its episodes.
"""

from __future__ import annotations

import gc
import hashlib
import pickle
import random
import sys
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from vecenv.data.descriptions import Fingerprint

_MOST_OBJECTS = 20_000
_SHARED = type, types.ModuleType, types.FunctionType  # what they refer to is not the env's own
_FEWEST_VALUES = 8  # that rarely all agree by accident


def fingerprint_of_envpool(config: Mapping[str, Any]) -> Fingerprint:
    seeds = config.get("env_seed") or [config["seed"]]
    return Fingerprint(_digest(seeds[0]), None)


class ChanceWatch:
    """Follows an env from its build to the start of its second episode."""

    def __init__(self, env: Any) -> None:
        self.is_over = False
        self._env = env
        self._as_built = [(generator, _state_of(generator)) for generator in _generators_in(env)]
        self._seed: int | None = None
        self._first: list[np.ndarray] = []  # each leaf of the first observations
        self._has_stepped = False

    def after_reset(self, seed: int | None, leaves: list[np.ndarray]) -> Fingerprint | None:
        if self._first:
            return self._after_new_start(leaves, 0)
        self._seed = seed
        self._first = [leaf.copy() for leaf in leaves]
        return self._of_generators()

    def after_step(self, leaves: list[np.ndarray], starts: np.ndarray) -> Fingerprint | None:
        """`starts` are the envs whose observations begin an episode."""
        if len(starts):
            return self._after_new_start(leaves, starts[0])
        if self._has_stepped:
            return None
        self._has_stepped = True
        return self._of_generators()

    def _after_new_start(self, leaves: list[np.ndarray], position: int) -> Fingerprint | None:
        self.is_over = True
        same = all(np.array_equal(now[position], then[position]) for now, then in zip(leaves, self._first))
        return self._of_generators() or (None if same else self._of_observations())

    def _of_generators(self) -> Fingerprint | None:
        """If it has drawn from a generator that it was built with."""
        used = [(state, _stream_of(one)) for one, state in self._as_built if _state_of(one) != state]
        if not used:
            return None
        self.is_over = True
        # A seed may have gone into a new generator, or into one that cannot be seen.
        old = {id(generator) for generator, _ in self._as_built}
        new = [_stream_of(one) for one in _generators_in(self._env) if id(one) not in old]
        first_row = [leaf[0].tobytes() for leaf in self._first]
        return Fingerprint(_digest((sorted(set(used)), sorted(set(new)), first_row)), self._seed)

    def _of_observations(self) -> Fingerprint | None:
        """For a generator out of sight, as in C++. It takes the fewest rows, since workers' shares differ."""
        floats = [leaf.reshape(len(leaf), -1) for leaf in self._first if leaf.dtype.kind == "f"]
        if not floats:
            return None
        table = np.concatenate(floats, axis=1)
        for count in range(2, min(len(table), _FEWEST_VALUES) + 1):
            rows = table[:count]
            varied = rows[:, (rows != rows[0]).any(axis=0)]
            if len(np.unique(varied[varied != np.round(varied)])) >= _FEWEST_VALUES:
                return Fingerprint(_digest(rows.tobytes()), self._seed)
        return None


def _digest(value: Any) -> bytes:
    return hashlib.sha256(repr(value).encode()).digest()


def _generators_in(env: Any) -> list[Any]:
    """Nearest first. The collector finds them without reading a `__dict__`, which would slow the env."""
    kinds: tuple[type, ...] = np.random.Generator, np.random.RandomState, random.Random
    if "torch" in sys.modules:
        kinds += (sys.modules["torch"].Generator,)
    found = []
    queue = [env]
    seen = {id(env)}
    for value in queue:
        kind = type(value)
        if issubclass(kind, kinds) and not issubclass(kind, random.SystemRandom):
            found.append(value)
        elif not issubclass(kind, _SHARED):
            for part in gc.get_referents(value)[: _MOST_OBJECTS - len(queue)]:
                if id(part) not in seen:
                    seen.add(id(part))
                    queue.append(part)
    return found


def _state_of(generator: Any) -> bytes:
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    if isinstance(generator, random.Random):
        return pickle.dumps(generator.getstate())
    return generator.get_state().numpy().tobytes()


def _stream_of(generator: Any) -> bytes:
    """The part of its state that a seed changes and a few draws do not, so that unequal shares compare."""
    if isinstance(generator, random.Random):
        return pickle.dumps(generator.getstate()[1][:-1])
    if isinstance(generator, np.random.Generator):
        state = generator.bit_generator.state["state"]
    elif isinstance(generator, np.random.RandomState):
        state = generator.get_state(legacy=False)["state"]
    else:
        return pickle.dumps(generator.initial_seed())
    return pickle.dumps(state.get("inc", state.get("key", state)))
