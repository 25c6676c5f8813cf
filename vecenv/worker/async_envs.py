"""Giving an env with `async def` methods plain ones, so that wrappers and adapters need not know."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Coroutine
from typing import Any

from vecenv.guest.layers import layers, peek

_METHODS = "reset", "step", "render", "close"

Wait = Callable[[Coroutine[Any, Any, Any]], Any]


def _async_methods(layer: Any) -> dict[str, Any]:
    methods = {name: peek(layer, name) for name in _METHODS}
    return {name: method for name, method in methods.items() if inspect.iscoroutinefunction(method)}


def is_async(env: Any) -> bool:
    return any(map(_async_methods, layers(env)))


def _waiting(method: Any, wait: Wait) -> Any:
    @functools.wraps(method)
    def plain(*arguments: Any, **keywords: Any) -> Any:
        return wait(method(*arguments, **keywords))

    return plain


def make_plain(env: Any, wait: Wait) -> None:
    """In place, since the factory may already have put wrappers around it."""
    for layer in layers(env):
        kind = type(layer)
        members: dict[str, Any] = {}
        for name, method in _async_methods(layer).items():
            if method is getattr(kind, name, None):
                members[name] = _waiting(method, wait)
            else:
                setattr(layer, name, _waiting(method, wait))
        if members:  # in a class, so that a copy of the env steps itself and not the original
            members.update(__slots__=(), __module__=kind.__module__, __qualname__=kind.__qualname__)
            layer.__class__ = type(kind.__name__, (kind,), members)
