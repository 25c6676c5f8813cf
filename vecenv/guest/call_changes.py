"""What a call has changed in an env: plain attributes, which can be kept, or something that cannot."""

from __future__ import annotations

import collections
import contextlib
import logging
import math
import pathlib
import pickle
import random
import types
import zlib
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from vecenv.guest.context import NotesReads
from vecenv.guest.layers import fields_of, has_state_dict, peek

_SCALARS = {type(None), bool, int, float, complex, str, bytes, bytearray, range}
_SEQUENCES = {list, tuple, set, frozenset, collections.deque}
_MAPPINGS = {dict, collections.OrderedDict, collections.Counter, collections.defaultdict}
_DEEPEST = 32  # a container may hold itself
# Gymnasium fills these in on first use.
_CACHES = "_np_random", "_np_random_seed", "_cached_spec"
# A draw or a log line is no change to an env.
_IGNORED = np.random.Generator, np.random.RandomState, random.Random, logging.Logger, NotesReads
_CODE = type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.MethodType
_LARGEST = 1 << 24  # bytes; a larger value is not kept, and a larger array is only sampled
_ABSENT = object()


def is_plain(value: Any, largest: int = _LARGEST) -> bool:
    """Whether it is a number, string or array, or a container of those, and small enough for every snapshot."""
    return _size_if_plain(value, _DEEPEST, largest) <= largest


def _size_if_plain(value: Any, depth: int, largest: int) -> float:
    kind = type(value)
    if kind in (str, bytes, bytearray):
        return len(value)
    if kind in _SCALARS or isinstance(value, pathlib.PurePath):
        return 8
    if kind is np.ndarray or isinstance(value, np.generic):
        return math.inf if value.dtype.hasobject else value.nbytes
    if kind in _SEQUENCES:
        parts = value
    elif kind in _MAPPINGS and getattr(value, "default_factory", None) in (None, int, float, list, dict, set):
        parts = value.items()
    else:
        return math.inf
    size = 8.0 if depth else math.inf
    for part in parts:
        if size > largest:
            break
        size += _size_if_plain(part, depth - 1, largest)
    return size


class _Fingerprint(pickle.Pickler):
    """A checksum of all that can be reached from a value, whether or not that could be unpickled."""

    def __init__(self, layers: Sequence[Any]) -> None:
        super().__init__(self, pickle.HIGHEST_PROTOCOL)
        self._layers = set(map(id, layers))
        self._visited: dict[int, Any] = {}
        self._sum = 0

    def of(self, value: Any) -> int:
        self._sum = 0
        self._visited.clear()
        self.clear_memo()
        with contextlib.suppress(Exception):  # such as too deep a graph: the sum so far will do
            self.dump(value)
        return self._sum

    def write(self, data: Any) -> None:
        self._sum = zlib.crc32(data, self._sum)

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind in _SCALARS or kind in (list, tuple, dict, set, frozenset):
            return None
        if issubclass(kind, _IGNORED):
            return 0
        if issubclass(kind, _CODE) or id(value) in self._layers:
            return id(value)
        if id(value) in self._visited:
            return 1
        self._visited[id(value)] = value
        return id(kind), _content(value)


def _content(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        if value.dtype.hasobject:
            return value.tolist()
        stride = 1 + value.nbytes // _LARGEST
        return value.shape, zlib.crc32((value if stride == 1 else value.flat[::stride]).tobytes())
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, (list, tuple, set, collections.deque)):
        return list(value)
    if hasattr(type(value), "requires_grad"):  # a tensor, which counts its changes
        return id(value), getattr(value, "_version", 0)
    fields = watched_fields(value)
    if fields:
        return fields
    try:
        return value.__reduce_ex__(pickle.HIGHEST_PROTOCOL - 1)[1:3]
    except Exception:
        return id(value)


def watched_fields(value: Any) -> dict[str, Any]:
    fields = dict(fields_of(value))
    for name in (*_CACHES, *peek(value, "_vecenv_unkept", ())):
        fields.pop(name, None)
    return fields


class CallWatch:
    """Made before a call. Unless it is `deep`, it misses changes that are made inside an attribute's value."""

    def __init__(self, layers: Sequence[Any], opaque: Sequence[Any], deep: bool) -> None:
        """It does not look into the `opaque` objects, among which are the layers."""
        self._layers = layers
        self._fingerprint = _Fingerprint(opaque)
        self._before = [watched_fields(layer) for layer in layers]
        self._sums: dict[int, int] = {}
        for fields in self._before if deep else ():
            for value in fields.values():
                if type(value) not in (int, float, bool, str, type(None)):
                    self._sums[id(value)] = self._fingerprint.of(value)

    def changes(self, kept_anyway: Collection[str]) -> tuple[list[tuple[int, str]], bool, bool]:
        """The plain attributes that have changed, each with its layer's place, and whether that is all.

        The last value says whether any other changes are in layers that have a `state_dict`.
        """
        plain = []
        is_all = True
        is_covered = True
        for place, (layer, before) in enumerate(zip(self._layers, self._before)):
            after = watched_fields(layer)
            for name in {**before, **after}:
                value = after.get(name, _ABSENT)
                if name in kept_anyway or not self._differs(before.get(name, _ABSENT), value):
                    continue
                if is_plain(value):
                    plain.append((place, name))
                else:
                    is_all = False
                    is_covered = is_covered and has_state_dict(layer)
        return plain, is_all, is_covered

    def _differs(self, old: Any, new: Any) -> bool:
        if isinstance(new, _IGNORED):
            return False
        if id(old) in self._sums:
            return self._sums[id(old)] != self._fingerprint.of(new)
        return old is not new
