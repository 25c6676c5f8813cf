"""Knowing which fields of its `ctx` an env has read, and so depends on."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

_FIELDS = "index", "seed"


class NotesReads:
    """A base for contexts."""

    def __getattribute__(self, name: str) -> Any:
        if name in _FIELDS:
            fields_read(self).add(name)
        elif name == "__dict__":
            fields_read(self).update(_FIELDS)
        return object.__getattribute__(self, name)


class GuestContext(NotesReads, SimpleNamespace):
    """What an env in another Python gets as `ctx`."""

    __slots__ = ("_read",)


def fields_read(ctx: Any) -> set[str]:
    try:
        return object.__getattribute__(ctx, "_read")
    except AttributeError:
        object.__setattr__(ctx, "_read", set())
        return fields_read(ctx)


def quietly(ctx: Any, name: str) -> Any:
    """A field, for vecenv's own use: reading it this way ties the env to nothing."""
    return object.__getattribute__(ctx, name)
