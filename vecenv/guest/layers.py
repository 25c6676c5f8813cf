"""An env as a stack of wrappers, whichever library they are from."""

from __future__ import annotations

import inspect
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
        own = getattr(env, "__dict__", {})
        env = next((own[name] for name in INNER if hasattr(own.get(name), "reset")), None)


def owns(layer: Any, name: str) -> bool:
    """Whether it has the attribute itself, and not by asking the env that it wraps."""
    return inspect.getattr_static(layer, name, _ABSENT) is not _ABSENT


def owner_of(env: Any, name: str) -> Any:
    """Where to set an attribute. A wrapper that forwards reads would get one that its env never sees."""
    return next((layer for layer in layers(env) if owns(layer, name)), env)


def copy_generator(source: Any, target: Any) -> bool:
    """In place, since an env may have handed its generator on. Returns whether both are such, of one kind."""
    if all(isinstance(one, np.random.Generator) for one in (source, target)):
        target.bit_generator.state = source.bit_generator.state
    elif all(isinstance(one, np.random.RandomState) for one in (source, target)):
        target.set_state(source.get_state(legacy=False))
    else:
        return False
    return True
