"""The generators that an env holds itself: finding, saving and loading them."""

from __future__ import annotations

import contextlib
import functools
import gc
import random
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from vecenv.guest.context import NotesReads
from vecenv.guest.layers import copy_generator, field, fields_of, peek

_GYMNASIUMS = "_np_random", "_np_random_seed"
_EMULATOR = "ALEInterface"  # its generator is a part of its state
_DEEPEST = 3  # objects, from a layer to a generator
_UNSEARCHED = type, types.ModuleType, types.FunctionType, NotesReads, list, tuple, set, dict, np.ndarray


def find_generators(
    layers: Sequence[Any], all_layers: Sequence[Any], is_seeded: bool
) -> list[tuple[int, str]]:
    """Each one's layer, by its place, and the dotted name under which that holds it.

    Unless a seed is about to make it, Gymnasium's generator is made now. Else the env would do so out of sight.
    """
    if layers and not is_seeded and peek(layers[-1], "_np_random", False) is None:
        getattr(layers[-1], "np_random", None)
    seen = set(map(id, all_layers))
    return [(place, name) for place, layer in enumerate(layers) for name in _names_in(layer, seen, _DEEPEST)]


def _is_generator(value: Any) -> bool:
    kind = type(value)
    if kind in (np.random.RandomState, random.Random) or kind.__name__ == _EMULATOR:
        return True
    return issubclass(kind, np.random.Generator)


def _names_in(holder: Any, seen: set[int], depth: int) -> Iterator[str]:
    usual = {name: field(holder, name) for name in _GYMNASIUMS}
    has_others = _leads_to_one(holder, seen | {id(usual["_np_random"])}, depth)
    for name, value in list((fields_of(holder) if has_others else usual).items()):
        if _is_generator(value) or (name == "_np_random_seed" and type(value) is int):
            yield name
        elif has_others and depth > 1 and id(value) not in seen and not issubclass(type(value), _UNSEARCHED):
            seen.add(id(value))
            for rest in _names_in(value, seen, depth - 1):
                yield f"{name}.{rest}"


def _leads_to_one(holder: Any, seen: set[int], depth: int) -> bool:
    """The collector can tell without a look at a `__dict__`, which would slow the env."""
    for part in gc.get_referents(holder):
        for value in list(part.values()) if type(part) is dict else [part]:
            if id(value) in seen:
                continue
            if _is_generator(value):
                return True
            is_searched = depth > 1 and gc.is_tracked(value) and not issubclass(type(value), _UNSEARCHED)
            if is_searched and _leads_to_one(value, seen, depth - 1):
                return True
    return False


def save_generator(layer: Any, dotted_name: str) -> Any:
    """As a plain value. A NumPy `Generator` gives its state, which is ten times as quick to pickle."""
    value = functools.reduce(object.__getattribute__, dotted_name.split("."), layer)
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    return value.cloneState(include_rng=True).serialize() if type(value).__name__ == _EMULATOR else value


def load_generator(layer: Any, dotted_name: str, value: Any) -> None:
    *way, name = dotted_name.split(".")
    holder = layer
    with contextlib.suppress(LookupError):  # the env makes that object later
        for step in way:
            holder = fields_of(holder)[step]
        if name == "_np_random":
            getattr(holder, "np_random", None)  # which makes one of the class that it expects
        if isinstance(value, dict):
            value = _generator_in(value)
        own = peek(holder, name)
        if type(own).__name__ == _EMULATOR:
            own.restoreState(type(own.cloneState())(value))
        elif not copy_generator(value, own):
            object.__setattr__(holder, name, value)


def _generator_in(state: dict[str, Any]) -> np.random.Generator:
    kinds = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
    bits = kinds[state["bit_generator"]](0)
    bits.state = state
    return np.random.Generator(bits)
