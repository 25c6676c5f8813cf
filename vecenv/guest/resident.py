"""The work on an env that has to be done in the env's own Python. All that it takes and gives is plain data."""

from __future__ import annotations

import contextlib
import random
import types
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from vecenv.guest.call_changes import CallWatch
from vecenv.guest.context import NotesReads, fields_read
from vecenv.guest.generators import GlobalGenerators, Streams
from vecenv.guest.layers import copy_generator, fields_of, peek
from vecenv.guest.monitor_files import recover_rows
from vecenv.guest.sources import FrozenSources

RESIDENT = "vecenv_resident"  # under this name, each stand-in for a layer in another Python has the one there
_GENERATORS = np.random.Generator, np.random.RandomState, random.Random
_DEEPEST = 3  # objects, from a layer to a generator
_UNSEARCHED = type, types.ModuleType, types.FunctionType, NotesReads


class Resident:
    """Beside one env. A place numbers one of the layers that are in this Python, from the outside in."""

    def __init__(self, generators: GlobalGenerators, sources: FrozenSources, seed: int, ctx: Any) -> None:
        self.streams = Streams(seed)
        self.layers: Sequence[Any] = ()
        self.all_layers: Sequence[Any] = ()  # with those in other Pythons
        self._generators = generators
        self._sources = sources
        self._ctx = ctx
        self._watch: CallWatch | None = None

    # Its context and its code

    def context_fields_read(self) -> set[str]:
        return set() if self._ctx is None else fields_read(self._ctx)

    def update_context(self, fields: dict[str, Any]) -> None:
        for name, value in fields.items() if self._ctx is not None else ():
            object.__setattr__(self._ctx, name, value)

    def take_sources(self) -> dict[str, tuple[str, bytes]]:
        return self._sources.take_unreported()

    def recover_monitor_rows(self, place: int) -> None:
        recover_rows(self.layers[place])

    # Generators

    def save_globals(self) -> dict[str, Any]:
        return self._generators.save(self.streams)

    def load_globals(self, saved: dict[str, Any]) -> None:
        self.streams = Streams(saved["seed"], saved["states"])
        self._generators.enter_with_all(self.streams)

    def own_generators(self) -> list[tuple[int, str, Any]]:
        """Each with its layer's place, and the dotted name under which that holds it."""
        seen = set(map(id, self.all_layers))
        found = []
        for place, layer in enumerate(self.layers):
            found += [(place, name, value) for name, value in _generators_in(layer, seen, _DEEPEST)]
        return found

    def load_generator(self, place: int, dotted_name: str, value: Any) -> None:
        holder = self.layers[place]
        *way, name = dotted_name.split(".")
        with contextlib.suppress(LookupError):  # the env makes that object later
            for step in way:
                holder = fields_of(holder)[step]
            if not copy_generator(value, peek(holder, name)):
                object.__setattr__(holder, name, value)

    # Calls

    def begin_call(self, deep: bool) -> None:
        self._watch = CallWatch(self.layers, self.all_layers, deep)

    def end_call(self, kept_anyway: Collection[str]) -> tuple[list[tuple[int, str]], bool]:
        watch = self._watch
        self._watch = None
        assert watch is not None
        return watch.changes(kept_anyway)


def _generators_in(holder: Any, seen: set[int], depth: int) -> Iterator[tuple[str, Any]]:
    for name, value in list(fields_of(holder).items()):
        kind = type(value)
        if kind in _GENERATORS or (name == "_np_random_seed" and kind is int):
            yield name, value
        elif depth > 1 and id(value) not in seen and not issubclass(kind, _UNSEARCHED):
            seen.add(id(value))
            for rest, generator in _generators_in(value, seen, depth - 1):
                yield f"{name}.{rest}", generator
