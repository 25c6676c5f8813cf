"""The plain attributes that an env may carry from one episode into the next, such as a count of episodes."""

from __future__ import annotations

import contextlib
import functools
import gc
import pickle
import sys
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from vecenv.guest.call_changes import is_plain, watched_fields
from vecenv.guest.sources import is_users

# Their envs and wrappers carry nothing that a start lacks.
_KNOWN_PACKAGES = "gymnasium", "gym", "ale_py", "stable_baselines3", "vecenv"
_DEEPEST = 3  # objects, from a layer to an attribute
_LARGEST = 1 << 20  # bytes

Name = tuple  # of a layer's place, and a dotted name


class CarriedAttributes:
    """Compares an env's attributes around a reset with those that it was built with."""

    def __init__(self, layers: Sequence[Any], all_layers: Sequence[Any]) -> None:
        self._layers = layers
        self._all_layers = all_layers
        self._before: dict[Name, bytes] = {}
        self._built: dict[Name, int | None] = {}
        self._restored: dict[Name, int | None] = {}  # as those were built

    def note_as_built(self) -> None:
        self._built = {**_checksums(self._read()), **self._restored}

    def before_reset(self) -> None:
        self._before = self._read()

    def after_reset(self) -> list[tuple[Any, ...]]:
        """Those that have changed since the build.

        Each has its place and name, its checksum as built, a list with any value before the reset, and its checksum now.
        """
        now = _checksums(self._read())
        changed = []
        for name in {**self._before, **now}:
            built = self._built.get(name)
            data = self._before.get(name)
            if now.get(name) != built or (data is not None and zlib.crc32(data) != built):
                changed.append((*name, built, [] if data is None else [pickle.loads(data)], now.get(name)))
        self._before = {}
        return changed

    def checksums(self) -> list[tuple[Any, ...]]:
        """Each attribute's place and name, its checksum as built, and its checksum now."""
        now = _checksums(self._read())
        return [(*name, self._built.get(name), now.get(name)) for name in {**self._built, **now}]

    def restore(self, place: int, dotted_name: str, built: int | None, before: list[Any]) -> None:
        self._restored[place, dotted_name] = built
        *way, name = dotted_name.split(".")
        with contextlib.suppress(AttributeError):  # the env makes that object, or that attribute, later
            holder = functools.reduce(object.__getattribute__, way, self._layers[place])
            if before:
                object.__setattr__(holder, name, before[0])
            else:
                object.__delattr__(holder, name)

    def _read(self) -> dict[Name, bytes]:
        seen = set(map(id, self._all_layers))
        found: dict[Name, bytes] = {}
        for place, layer in enumerate(self._layers):
            package = _package_of(layer)
            if package not in _KNOWN_PACKAGES:
                for name, value in _attributes_of(layer, package, seen, _DEEPEST):
                    found[place, name] = pickle.dumps(value, 4)
        return found


def _checksums(pickles: dict[Name, bytes]) -> dict[Name, int]:
    return {name: zlib.crc32(data) for name, data in pickles.items()}


def _package_of(value: Any) -> str:
    return str(type(value).__module__).partition(".")[0]


def _is_part_of_env(value: Any, package: str) -> bool:
    """An object of another library, such as a process or a window, is not the env's to restore."""
    path = getattr(sys.modules.get(type(value).__module__), "__file__", None)
    return _package_of(value) == package or (isinstance(path, str) and is_users(path))


def _attributes_of(holder: Any, package: str, seen: set[int], depth: int) -> Iterator[tuple[str, Any]]:
    for name, value in watched_fields(holder).items():
        if not isinstance(name, str) or "." in name:
            continue
        if is_plain(value, _LARGEST):
            yield name, value
        elif depth > 1 and id(value) not in seen and gc.is_tracked(value) and _is_part_of_env(value, package):
            seen.add(id(value))
            for rest, part in _attributes_of(value, package, seen, depth - 1):
                yield f"{name}.{rest}", part
