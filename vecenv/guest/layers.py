"""An env as a stack of wrappers, whichever library they are from.

Only `fields_of` reads an ordinary object's `__dict__`, as `vars` and `inspect.getattr_static` do. On Python 3.11
that slows every later use of its attributes, and CartPole's step by an eighth.
"""

from __future__ import annotations

import _thread
import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

INNER = "env", "_env", "aec_env"  # the names under which a wrapper holds its env
_ABSENT = object()


def layers(env: Any) -> Iterator[Any]:
    """`env`, and each env that it wraps, from the outside in."""
    seen = set()
    while env is not None and id(env) not in seen:
        seen.add(id(env))
        yield env
        env = _inner_of(env)


def all_layers(env: Any) -> list[Any]:
    """Its `layers`, and then those of each env inside it, if it is a vector of envs such as `SyncVectorEnv`."""
    found = list(layers(env))
    members = field(found[-1], "envs") if found else None
    if type(members) is list and all(hasattr(member, "reset") for member in members):
        for member in members:
            found += layers(member)
    return found


def _inner_of(layer: Any) -> Any:
    for name in INNER:
        inner = field(layer, name)
        if hasattr(inner, "reset"):
            return inner
    return None


def _of_class(layer: Any, name: str) -> Any:
    for kind in type(layer).__mro__:
        if name in kind.__dict__:
            return kind.__dict__[name]
    return _ABSENT


def peek(layer: Any, name: str, default: Any = None) -> Any:
    """Its own attribute or its class's. No property runs, and no wrapped env is asked."""
    shared = _of_class(layer, name)
    if hasattr(type(shared), "__get__"):
        return shared
    try:
        return object.__getattribute__(layer, name)
    except AttributeError:
        return default


def field(layer: Any, name: str, default: Any = None) -> Any:
    """A value that the object itself holds."""
    shared = _of_class(layer, name)
    stands_in = isinstance(_of_class(layer, "__dict__"), property)
    stands_in = stands_in or _of_class(layer, "__getattribute__") is not object.__getattribute__
    # A `cached_property` keeps its value in the dict.
    if stands_in or (hasattr(type(shared), "__get__") and not isinstance(shared, property)):
        return getattr(layer, "__dict__", {}).get(name, default)
    value = peek(layer, name, shared)
    return default if value is shared else value


def fields_of(holder: Any) -> dict[str, Any]:
    """Its own attributes, if it has a dict of them."""
    if isinstance(_of_class(holder, "__dict__"), property):
        return {}
    try:
        fields = object.__getattribute__(holder, "__dict__")
    except AttributeError:
        return {}
    if type(fields) is not dict:
        return {}
    # Attributes are quick again in a dict that shares no keys with other objects'.
    # Not `threading.active_count`, whose lock an interrupt could leave held.
    ours_alone = sys.getrefcount(fields) == 3 and not _thread._count()
    if ours_alone and sys.version_info[:2] in ((3, 11), (3, 12)):
        fields = dict(fields.items())
        with contextlib.suppress(AttributeError, TypeError):
            object.__setattr__(holder, "__dict__", fields)
    return fields


def has_state_dict(layer: Any) -> bool:
    return owns(layer, "state_dict") and owns(layer, "load_state_dict")


def owns(layer: Any, name: str) -> bool:
    """Whether it has the attribute itself, and not by asking the env that it wraps."""
    return peek(layer, name, _ABSENT) is not _ABSENT


def owner_of(env: Any, name: str) -> Any:
    """Where to set an attribute. A wrapper that forwards reads would get one that its env never sees."""
    return next((layer for layer in layers(env) if owns(layer, name)), env)


def copy_generator(source: Any, target: Any) -> bool:
    """In place, since an env may have handed its generator on. Returns whether both are such, of one kind."""
    if all(isinstance(one, np.random.Generator) for one in (source, target)):
        target.bit_generator.state = source.bit_generator.state
    elif all(isinstance(one, np.random.RandomState) for one in (source, target)):
        target.set_state(source.get_state(legacy=False))
    elif all(isinstance(one, random.Random) for one in (source, target)):
        target.setstate(source.getstate())
    else:
        return False
    return True
