"""The generators that an env holds itself: finding, saving and loading them."""

from __future__ import annotations

import functools
import gc
import importlib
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
_UNSEARCHED = type, types.ModuleType, types.FunctionType, NotesReads, set, np.ndarray
_CONTAINERS = list, tuple, dict
_MOST_ENTRIES = 64  # a longer container holds data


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
    return issubclass(kind, np.random.Generator) or _is_torchs(value)


def _is_torchs(value: Any) -> bool:
    return type(value).__name__ == "Generator" and type(value).__module__.startswith("torch")


def _is_searched(value: Any) -> bool:
    if type(value) in _CONTAINERS:
        return len(value) <= _MOST_ENTRIES
    return gc.is_tracked(value) and not issubclass(type(value), (*_UNSEARCHED, *_CONTAINERS))


def _parts_of(holder: Any) -> dict[str, Any]:
    """By the names that they have in a dotted name."""
    if type(holder) is dict:
        return {
            str(key): part for key, part in holder.items() if type(key) in (str, int) and "." not in str(key)
        }
    if type(holder) in _CONTAINERS:
        return {str(place): part for place, part in enumerate(holder)}
    return fields_of(holder)


def _part(holder: Any, name: str) -> Any:
    """Raises an `AttributeError` if it has none."""
    if type(holder) not in _CONTAINERS:
        return object.__getattribute__(holder, name)
    try:
        return _parts_of(holder)[name]
    except KeyError:
        raise AttributeError(name) from None


def _names_in(holder: Any, seen: set[int], depth: int) -> Iterator[str]:
    usual = {name: field(holder, name) for name in _GYMNASIUMS}
    has_others = _leads_to_one(holder, seen | {id(usual["_np_random"])}, depth)
    for name, value in list((_parts_of(holder) if has_others else usual).items()):
        if _is_generator(value) or (name == "_np_random_seed" and type(value) is int):
            yield name
        elif has_others and depth > 1 and id(value) not in seen and _is_searched(value):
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
            if depth > 1 and _is_searched(value) and _leads_to_one(value, seen, depth - 1):
                return True
    return False


def save_generator(layer: Any, dotted_name: str) -> Any:
    """As a plain value. A NumPy `Generator` gives its state, which is ten times as quick to pickle."""
    value = functools.reduce(_part, dotted_name.split("."), layer)
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if _is_torchs(value):
        return value.get_state().numpy()
    return value.cloneState(include_rng=True).serialize() if type(value).__name__ == _EMULATOR else value


def load_generator(layer: Any, dotted_name: str, value: Any) -> None:
    *way, name = dotted_name.split(".")
    try:
        holder = functools.reduce(_part, way, layer)
    except AttributeError:  # the env makes that object later
        return
    if name == "_np_random":
        getattr(holder, "np_random", None)  # which makes one of the class that it expects
    is_entry = type(holder) in _CONTAINERS
    own: Any = _parts_of(holder).get(name) if is_entry else peek(holder, name)
    if type(own).__name__ == _EMULATOR:
        own.restoreState(type(own.cloneState())(value))
        return
    if isinstance(value, np.ndarray):
        torch = importlib.import_module("torch")
        value = (own if _is_torchs(own) else torch.Generator()).set_state(torch.from_numpy(value.copy()))
    elif isinstance(value, dict):
        value = _generator_in(value)
    if not copy_generator(value, own) and not is_entry:
        object.__setattr__(holder, name, value)


def _generator_in(state: dict[str, Any]) -> np.random.Generator:
    kinds = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
    bits = kinds[state["bit_generator"]](0)
    bits.state = state
    return np.random.Generator(bits)
