"""The state of one env that outlives it, in parts that are saved and loaded apart from each other.

A part's key is `kind:layer` or `kind:layer:attribute`. Checkpoints hold these keys and pickles, so neither
may change, nor name anything of vecenv's.
"""

from __future__ import annotations

import collections
import functools
import pickle
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from vecenv.adapters import known_wrappers
from vecenv.data import pickling
from vecenv.data.snapshots import ATTRIBUTE, GENERATOR, STATE, WRAPPER, Snapshot
from vecenv.data.text import LINE_LIMIT, plain_text
from vecenv.errors import BadEnv
from vecenv.guest.layers import copy_generator, field, layers, owns, peek

_GENERATORS = "_np_random", "np_random", "_np_random_seed"


class KeptState:
    def __init__(self, env: Any, attributes: Iterable[str], keeps_state: bool) -> None:
        self.problems: dict[str, str] = {}  # by what could not be done, until they are reported
        self._names, self._layers = tuple(attributes), {}
        seen: collections.Counter[str] = collections.Counter()
        for layer in layers(env):
            name = type(layer).__name__
            self._layers[f"{name}#{seen[name]}"] = layer
            seen[name] += 1
        self._readers: dict[str, Callable[[], Any]] = {}
        self._attribute_keys: list[str] = []
        for label, layer in self._layers.items():
            if known_wrappers.kind_of(layer):
                self._readers[f"{WRAPPER}:{label}"] = functools.partial(known_wrappers.statistics_of, layer)
            if keeps_state and owns(layer, "state_dict") and owns(layer, "load_state_dict"):
                self._readers[f"{STATE}:{label}"] = layer.state_dict

    def __bool__(self) -> bool:
        return bool(self._readers or self._names)

    def find_attributes(self, required: bool) -> None:
        """An env may make one as late as in its first reset."""
        for name in self._names:
            holders = [label for label, layer in self._layers.items() if owns(layer, name)]
            holders = holders or [label for label, layer in self._layers.items() if hasattr(layer, name)]
            if not holders and required:
                raise BadEnv(f"keep_attrs names {name!r}, but neither the env nor its wrappers have that")
            if holders and (key := f"{ATTRIBUTE}:{holders[0]}:{name}") not in self._readers:
                self._readers[key] = functools.partial(getattr, self._layers[holders[0]], name)
                self._attribute_keys.append(key)

    def save(self, keys: Iterable[str] | None = None) -> Snapshot:
        """A part that is left out keeps its earlier value with the trainer."""
        parts = {}
        for key in self._readers if keys is None else keys:
            try:
                value = self._readers[key]()
                if value is not None or not key.startswith(WRAPPER):
                    parts[key] = pickling.dumps(value)
            except Exception as error:
                self._note("save", key, error)
        return parts

    def save_attributes(self) -> Snapshot:
        return self.save(self._attribute_keys)

    def save_generators(self) -> Snapshot:
        parts = {}
        for label, layer in self._layers.items():
            for name in _GENERATORS:
                value = field(layer, name)
                if isinstance(value, np.random.Generator | np.random.RandomState | int):
                    parts[f"{GENERATOR}:{label}:{name}"] = pickling.dumps(value)
        return parts

    def load(self, parts: Snapshot) -> None:
        for key, data in parts.items():
            try:
                kind, label, name = [*key.split(":", 2), ""][:3]
                if label not in self._layers:
                    raise LookupError("this env has no such layer")
                _load(kind, self._layers[label], name, pickle.loads(data))
            except Exception as error:
                self._note("load", key, error)

    def _note(self, verb: str, key: str, error: Exception) -> None:
        kind, label, name = [*key.split(":", 2), ""][:3]
        what = f"{name or {WRAPPER: 'statistics'}.get(kind, 'state')} of {label.partition('#')[0]}"
        self.problems[f"{verb} the {what}"] = plain_text(repr(error), LINE_LIMIT)


def _load(kind: str, layer: Any, name: str, value: Any) -> None:
    known = peek(layer, name)
    if kind == WRAPPER:
        known_wrappers.restore_statistics(layer, value)
    elif kind == STATE:
        layer.load_state_dict(value)
    elif not (kind == GENERATOR and copy_generator(value, known)):
        setattr(layer, name, value)
