"""The state of one env that outlives it, in parts that are saved and loaded apart from each other.

A part's key is `kind:layer` or `kind:layer:attribute`. Checkpoints hold these keys and pickles, so neither
may change, nor name anything of vecenv's.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import pickle
from collections.abc import Callable, Container, Iterable, Iterator
from time import perf_counter
from typing import Any

from vecenv.adapters import known_wrappers
from vecenv.data import pickling
from vecenv.data.snapshots import ATTRIBUTE, CARRIED, GENERATOR, GLOBAL, STATE, WRAPPER, Snapshot
from vecenv.data.text import LINE_LIMIT, plain_text
from vecenv.errors import BadEnv, SimulatorExited
from vecenv.guest.call_changes import is_plain
from vecenv.guest.layers import all_layers, has_state_dict, owns
from vecenv.guest.resident import RESIDENT, Resident

_WORKER = "worker"  # in place of a layer, for the global generators of the worker's own Python
_NOTHING = object()  # from a reader, to leave the earlier value as it is
# A trainer may call a method at every step. One that keeps changing nothing gets this share of the time for a
# deep look, after so many calls.
_DEEP_SHARE = 0.01
_DEEP_CALLS = 100


class KeptState:
    """Reads and restores the parts. There are none before `attach`."""

    def __init__(self, resident: Resident, attributes: Iterable[str], keeps_state: bool) -> None:
        self.problems: dict[str, str] = {}  # by what could not be done, until they are reported
        self.unkept_calls: list[str] = []  # likewise
        self.residents = {_WORKER: resident}  # the others go by their first layer
        self.has_own_parts = False  # other than the wrappers' statistics
        self.call_was_plain = False  # the latest changed plain attributes at most
        self._names = tuple(attributes)
        self._spanning: list[Any] = []  # the layers that may be in the middle of something at a reset
        self._monitors: list[str] = []  # by label
        self._keeps_state = keeps_state
        self._layers: dict[str, Any] = {}
        self._steps_of_history = 0  # for which a replay has to begin with the env's first episode
        self._labels: dict[str, list[str]] = {_WORKER: []}  # of each resident's layers
        self._readers: dict[str, Callable[[], Any]] = {}
        self._idle_calls: collections.Counter[str] = collections.Counter()
        self._next_deep_look: dict[str, float] = {}

    def attach(self, env: Any) -> None:
        seen: collections.Counter[str] = collections.Counter()
        for layer in all_layers(env):
            name = type(layer).__name__
            self._add_layer(f"{name}#{seen[name]}", layer)
            seen[name] += 1
        own = self.residents[_WORKER]
        own.layers = [self._layers[label] for label in self._labels[_WORKER]]
        own.all_layers = list(self._layers.values())

    def _add_layer(self, label: str, layer: Any) -> None:
        self._layers[label] = layer
        resident = getattr(layer, RESIDENT) if owns(layer, RESIDENT) else self.residents[_WORKER]
        home = next((home for home, known in self.residents.items() if known is resident), label)
        self.residents[home] = resident
        self._labels.setdefault(home, []).append(label)
        if known_wrappers.kind_of(layer):
            self._readers[f"{WRAPPER}:{label}"] = functools.partial(_statistics_of, layer)
        if known_wrappers.kind_of(layer) == "Monitor":
            self._monitors.append(label)
        if known_wrappers.spans_resets(layer):
            self._spanning.append(layer)
        self._steps_of_history = max(self._steps_of_history, known_wrappers.steps_of_history(layer))
        if self._keeps_state and has_state_dict(layer):
            self._readers[f"{STATE}:{label}"] = layer.state_dict
            self.has_own_parts = True

    def __bool__(self) -> bool:
        return bool(self._readers or self._names)

    def find_attributes(self, required: bool) -> None:
        """An env may make one as late as in its first reset."""
        for name in self._names:
            holders = [label for label, layer in self._layers.items() if owns(layer, name)]
            holders = holders or [label for label, layer in self._layers.items() if hasattr(layer, name)]
            if not holders and required:
                raise BadEnv(f"keep_attrs names {name!r}, but neither the env nor its wrappers have that")
            if holders:
                self._follow(holders[0], name)

    def _follow(self, label: str, name: str) -> None:
        self.has_own_parts = True
        read = getattr if name in self._names else _plain_attribute
        self._readers[f"{ATTRIBUTE}:{label}:{name}"] = functools.partial(read, self._layers[label], name)

    # Calls

    def looks_deep(self, name: str) -> bool:
        return self._idle_calls[name] < _DEEP_CALLS or perf_counter() >= self._next_deep_look[name]

    @contextlib.contextmanager
    def watching_call(self, name: str) -> Iterator[None]:
        """From now on, keep the plain attributes that this block changes, unless it changes something else too."""
        if not self._keeps_state:
            yield
            return
        began = perf_counter()
        deep = self.looks_deep(name)
        for resident in self.residents.values():
            resident.begin_call(deep)
        looked_for = 2 * (perf_counter() - began)
        try:
            yield
        finally:
            changed = self._end_call(name)
            self._idle_calls[name] = 0 if changed and deep else self._idle_calls[name] + 1
            if deep:
                self._next_deep_look[name] = began + looked_for / _DEEP_SHARE

    def _end_call(self, name: str) -> bool:
        """Returns whether it has shown something new."""
        attributes = []
        can_be_kept = True
        self.call_was_plain = True
        for home, resident in self.residents.items():
            plain, is_all, is_covered = resident.end_call(self._names)
            attributes += [(self._labels[home][place], attribute) for place, attribute in plain]
            can_be_kept = can_be_kept and is_covered
            self.call_was_plain = self.call_was_plain and is_all
        followed = len(self._readers)
        for label, attribute in attributes:
            if can_be_kept:
                self._follow(label, attribute)
            else:
                self._readers.pop(f"{ATTRIBUTE}:{label}:{attribute}", None)
        if not can_be_kept:
            self.unkept_calls.append(name)
        return len(self._readers) != followed

    # Saving

    def save(self, kind: str = "") -> Snapshot:
        """A part that is left out keeps its earlier value with the trainer."""
        parts = {}
        for key, read in self._readers.items():
            if key.startswith(kind):
                with self._noting("save", key):
                    value = read()
                    if value is not _NOTHING:
                        parts[key] = pickling.dumps(value)
        return parts

    def save_exactly(self, built_with: Snapshot | None) -> Snapshot | None:
        """With the generators. A part that cannot be saved is as it was `built_with`, or else there is nothing."""
        parts = {}
        if self._readers:
            reported = self.problems
            self.problems = {}
            parts = self.save()
            has_failed = bool(self.problems)
            self.problems = reported
            if has_failed and built_with is None:
                return None
            for key in self._readers.keys() & (built_with or {}).keys() - parts.keys():
                parts[key] = (built_with or {})[key]
        return parts | self.save_generators()

    def save_globals(self) -> Snapshot:
        parts = {}
        for home, resident in self.residents.items():
            parts[f"{GLOBAL}:{home}"] = pickling.dumps(resident.save_globals())
        return parts

    def find_generators(self, is_seeded: bool) -> None:
        for resident in self.residents.values():
            resident.find_generators(is_seeded)

    def save_generators(self) -> Snapshot:
        """The global ones, and those of its own that were found."""
        parts = self.save_globals()
        for home, resident in self.residents.items():
            for place, name, generator in resident.own_generators():
                parts[f"{GENERATOR}:{self._labels[home][place]}:{name}"] = pickling.dumps(generator)
        return parts

    # Loading

    def load(self, parts: Snapshot, for_replay: bool = False) -> None:
        # The global generators come last, since an env may draw from them as it loads its state.
        for key in sorted(parts, key=lambda key: key.startswith(GLOBAL)):
            with self._noting("load", key):
                self._load_part(*_split(key), pickle.loads(parts[key]), for_replay)

    def _load_part(self, kind: str, label: str, name: str, value: Any, for_replay: bool) -> None:
        if kind == GLOBAL:
            self.residents[label].load_globals(value)
            return
        if label not in self._layers:
            raise LookupError("this env has no such layer")
        layer = self._layers[label]
        resident, place = self._home_of(label)
        if kind == WRAPPER:
            known_wrappers.restore_statistics(layer, value, for_replay)
            resident.recover_monitor_rows(place)
        elif kind == STATE:
            layer.load_state_dict(value)
        elif kind == CARRIED:
            resident.restore_attribute(place, name, *value[:2])
        elif kind == GENERATOR:
            resident.load_generator(place, name, value)
        else:
            setattr(layer, name, value)
            self._follow(label, name)

    def _home_of(self, label: str) -> tuple[Resident, int]:
        home = next(home for home, labels in self._labels.items() if label in labels)
        return self.residents[home], self._labels[home].index(label)

    # Replays

    def outlives_reset(self, steps: int) -> bool:
        """Whether a layer would carry more across a reset now than its saved parts."""
        return steps < self._steps_of_history or any(map(known_wrappers.is_in_the_middle, self._spanning))

    def note_as_built(self) -> None:
        for resident in self.residents.values():
            resident.note_as_built()

    def before_reset(self) -> None:
        for resident in self.residents.values():
            resident.before_reset()

    def save_carried(self, pids: Container[int]) -> Snapshot:
        """After that reset. No other instance must take one of these `pids` for its own process."""
        parts = {}
        for home, resident in self.residents.items():
            for place, name, built, before, after in resident.after_reset():
                if not any(type(value) is int and value in pids for value in before):
                    parts[f"{CARRIED}:{self._labels[home][place]}:{name}"] = pickling.dumps(
                        (built, before, after)
                    )
        return parts

    def compare_carried(self, parts: Snapshot) -> dict[str, bool]:
        """For each of a start's attributes that was built alike here: whether it is now as after that reset."""
        theirs = {key: pickle.loads(part) for key, part in parts.items() if key.startswith(CARRIED)}
        ours = {}
        for home, resident in self.residents.items() if theirs else ():
            for place, name, built, now in resident.attribute_checksums():
                ours[f"{CARRIED}:{self._labels[home][place]}:{name}"] = built, now
        is_alike = {}
        for key, (their_built, _, their_after) in theirs.items():
            built, now = ours.get(key, (None, None))
            if built == their_built:
                is_alike[key] = now == their_after
        return is_alike

    def file_sizes(self) -> dict[str, int]:
        sizes = {}
        for label in self._monitors:
            resident, place = self._home_of(label)
            sizes[label] = resident.monitor_file_size(place)
        return sizes

    def mute_files(self, sizes_at_start: dict[str, int]) -> None:
        for label in self._monitors:
            resident, place = self._home_of(label)
            resident.mute_monitor(place, sizes_at_start.get(label, 0))

    def unmute_files(self) -> None:
        for resident in self.residents.values():
            resident.unmute_monitors()

    def drop_videos(self) -> None:
        for layer in self._spanning:
            known_wrappers.drop_video(layer)

    @contextlib.contextmanager
    def _noting(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except SimulatorExited:
            raise
        except Exception as error:
            kind, label, name = _split(key)
            what = name or {WRAPPER: "statistics", GLOBAL: "global generators"}.get(kind, "state")
            self.problems[f"{verb} the {what} of {label.partition('#')[0]}"] = plain_text(
                repr(error), LINE_LIMIT
            )


def _split(key: str) -> tuple[str, str, str]:
    kind, label, name = [*key.split(":", 2), "", ""][:3]
    return kind, label, name


def _statistics_of(layer: Any) -> Any:
    statistics = known_wrappers.statistics_of(layer)
    return _NOTHING if statistics is None else statistics


def _plain_attribute(layer: Any, name: str) -> Any:
    value = getattr(layer, name, _NOTHING)
    return value if is_plain(value) else _NOTHING
