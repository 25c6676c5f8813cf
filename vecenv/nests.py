"""Nests of dicts and tuples, as observations and a policy's extras are."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

Path = tuple[Any, ...]


def map_leaves(function: Callable[[Path, Any], Any], value: Any, path: Path = ()) -> Any:
    """Dicts and tuples keep their nesting, and `None` stays."""
    if isinstance(value, Mapping):
        return {key: map_leaves(function, part, (*path, key)) for key, part in value.items()}
    if isinstance(value, tuple):
        parts = [map_leaves(function, part, (*path, i)) for i, part in enumerate(value)]
        return getattr(type(value), "_make", tuple)(parts)
    return None if value is None else function(path, value)


def leaves_of(nesting: Any, value: Any) -> list[Any]:
    """In the order of `nesting`, which `value` shares but for the order of its keys."""
    leaves: list[Any] = []
    map_leaves(lambda path, _: leaves.append(functools.reduce(operator.getitem, path, value)), nesting)
    return leaves


def with_leaves(nesting: Any, leaves: Iterable[Any]) -> Any:
    given = iter(leaves)
    return map_leaves(lambda *_: next(given), nesting)
