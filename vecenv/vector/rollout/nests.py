"""Nests of dicts and tuples, as observations and a policy's extras are."""

from __future__ import annotations

from collections.abc import Callable, Mapping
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
