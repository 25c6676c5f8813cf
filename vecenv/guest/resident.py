"""The work on an env that has to be done in the env's own Python. All that it takes and gives is plain data."""

from __future__ import annotations

import contextlib
import functools
import random
import types
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from vecenv.guest.call_changes import CallWatch
from vecenv.guest.context import NotesReads, fields_read
from vecenv.guest.generators import GlobalGenerators, Streams
from vecenv.guest.layers import copy_generator, fields_of, peek
from vecenv.guest.monitor_files import MutedMonitor, file_size, recover_rows
from vecenv.guest.sources import FrozenSources

RESIDENT = "vecenv_resident"  # under this name, each stand-in for a layer in another Python has the one there
_GENERATORS = np.random.Generator, np.random.RandomState, random.Random
_EMULATOR = "ALEInterface"  # its generator is a part of its state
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
        self._generator_names: list[tuple[int, str]] = []
        self._muted: list[MutedMonitor] = []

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

    def monitor_file_size(self, place: int) -> int:
        return file_size(self.layers[place])

    def mute_monitor(self, place: int, size_at_start: int) -> None:
        self._muted.append(MutedMonitor(self.layers[place], size_at_start))

    def unmute_monitors(self) -> None:
        while self._muted:
            self._muted.pop().unmute()

    # Generators

    def save_globals(self) -> dict[str, Any]:
        return self._generators.save(self.streams)

    def load_globals(self, saved: dict[str, Any]) -> None:
        self.streams = Streams(saved["seed"], saved["states"])
        self._generators.enter_with_all(self.streams)

    def find_generators(self, is_seeded: bool) -> None:
        """Unless a seed is about to make it, Gymnasium's is made now. Else the env would do so out of sight."""
        innermost = self.layers[-1] if self.layers else None
        if not is_seeded and peek(innermost, "_np_random", False) is None:
            getattr(innermost, "np_random", None)
        seen = set(map(id, self.all_layers))
        self._generator_names = [
            (place, name)
            for place, layer in enumerate(self.layers)
            for name in _names_in(layer, seen, _DEEPEST)
        ]

    def own_generators(self) -> list[tuple[int, str, Any]]:
        """Those that were found, each with its layer's place, and the dotted name under which that holds it."""
        found = []
        for place, name in self._generator_names:
            try:
                value = functools.reduce(object.__getattribute__, name.split("."), self.layers[place])
            except AttributeError:
                continue
            if type(value).__name__ == _EMULATOR:
                value = value.cloneState(include_rng=True).serialize()
            elif isinstance(value, np.random.Generator) and type(value) is not np.random.Generator:
                value = np.random.Generator(value.bit_generator)  # without the class that old Gym gave it
            found.append((place, name, value))
        return found

    def load_generator(self, place: int, dotted_name: str, value: Any) -> None:
        holder = self.layers[place]
        *way, name = dotted_name.split(".")
        with contextlib.suppress(LookupError):  # the env makes that object later
            for step in way:
                holder = fields_of(holder)[step]
            if name == "_np_random":
                getattr(holder, "np_random", None)  # which makes one of the class that it expects
            own = peek(holder, name)
            if type(own).__name__ == _EMULATOR:
                own.restoreState(type(own.cloneState())(value))
            elif not copy_generator(value, own):
                object.__setattr__(holder, name, value)

    # Calls

    def begin_call(self, deep: bool) -> None:
        self._watch = CallWatch(self.layers, self.all_layers, deep)

    def end_call(self, kept_anyway: Collection[str]) -> tuple[list[tuple[int, str]], bool, bool]:
        watch = self._watch
        self._watch = None
        assert watch is not None
        return watch.changes(kept_anyway)


def _names_in(holder: Any, seen: set[int], depth: int) -> Iterator[str]:
    """The dotted names of its generators."""
    for name, value in list(fields_of(holder).items()):
        kind = type(value)
        is_generator = kind in _GENERATORS or issubclass(kind, np.random.Generator)
        if is_generator or kind.__name__ == _EMULATOR or (name == "_np_random_seed" and kind is int):
            yield name
        elif depth > 1 and id(value) not in seen and not issubclass(kind, _UNSEARCHED):
            seen.add(id(value))
            for rest in _names_in(value, seen, depth - 1):
                yield f"{name}.{rest}"
