"""The work on an env that has to be done in the env's own Python. All that it takes and gives is plain data."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from vecenv.guest.call_changes import CallWatch
from vecenv.guest.carried import CarriedAttributes
from vecenv.guest.context import fields_read
from vecenv.guest.generators import GlobalGenerators, Streams
from vecenv.guest.monitor_files import MutedMonitor, file_size, recover_rows
from vecenv.guest.own_generators import find_generators, load_generator, save_generator
from vecenv.guest.sources import FrozenSources

RESIDENT = "vecenv_resident"  # under this name, each stand-in for a layer in another Python has the one there


class Resident:
    """Beside one env. A place numbers one of the layers that are in this Python, from the outside in."""

    _carried: CarriedAttributes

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

    def seed_globals(self, seed: int) -> None:
        self._generators.restart(self.streams, seed)

    def find_generators(self, is_seeded: bool) -> None:
        self._generator_names = find_generators(self.layers, self.all_layers, is_seeded)

    def own_generators(self) -> list[tuple[int, str, Any]]:
        """Those that were found, each with its layer's place, and the dotted name under which that holds it."""
        found = []
        for place, name in self._generator_names:
            try:
                found.append((place, name, save_generator(self.layers[place], name)))
            except AttributeError:  # the env has let go of it
                continue
        return found

    def load_generator(self, place: int, dotted_name: str, value: Any) -> None:
        load_generator(self.layers[place], dotted_name, value)

    # Attributes that may outlive a reset

    def note_as_built(self) -> None:
        if not hasattr(self, "_carried"):
            self._carried = CarriedAttributes(self.layers, self.all_layers)
        self._carried.note_as_built()

    def before_reset(self) -> None:
        self._carried.before_reset()

    def after_reset(self) -> list[tuple[Any, ...]]:
        return self._carried.after_reset()

    def attribute_checksums(self) -> list[tuple[Any, ...]]:
        return self._carried.checksums()

    def restore_attribute(self, place: int, dotted_name: str, built: int | None, before: list[Any]) -> None:
        self._carried.restore(place, dotted_name, built, before)

    # Calls

    def begin_call(self, deep: bool) -> None:
        self._watch = CallWatch(self.layers, self.all_layers, deep)

    def end_call(self, kept_anyway: Collection[str]) -> tuple[list[tuple[int, str]], bool, bool]:
        watch = self._watch
        self._watch = None
        assert watch is not None
        return watch.changes(kept_anyway)
