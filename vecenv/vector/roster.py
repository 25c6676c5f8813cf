"""One behavior across all envs: its slots, its agents' ids, and how each env's slots line up."""

from __future__ import annotations

import pickle
from collections.abc import Hashable, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from vecenv.data.spaces import Tree, branches
from vecenv.specs import Behavior, BehaviorSpec


class Roster:
    def __init__(self, name: str, behavior: Behavior) -> None:
        self.name = name
        self.obs = Tree(behavior.observation_space, "obs")
        self.actions = Tree(behavior.action_space, "the action")
        self.choices = [branches(leaf) for leaf in self.actions.leaves]
        self.masked = any(found is not None for found in self.choices)
        self.fixed = behavior.roster is not None
        self.named = behavior.named
        self.groups = False
        self.slots = 0
        self.earlier_slots: set[int] = set()
        self._ids: dict[Hashable, int] = {}
        self._names: dict[int, Hashable] = {}
        # For an env whose roster is not the start of the merged one: the merged slot of each of its own.
        self._places: dict[int, list[int]] = {}

    def include(self, env: int, behavior: Behavior) -> None:
        places = [self._id_of(name) for name in behavior.roster or ()]
        if places == list(range(len(places))):
            self._places.pop(env, None)
        else:
            self._places[env] = places
        self.groups = self.groups or behavior.groups
        self.slots = max(self.slots, behavior.slots, len(self._ids) if self.fixed else 0)

    def _id_of(self, name: Hashable) -> int:
        number = self._ids.setdefault(name, len(self._ids))
        self._names[number] = name
        return number

    @property
    def spec(self) -> BehaviorSpec:
        names = dict(self._names) if self.fixed else MappingProxyType(self._names) if self.named else None
        return BehaviorSpec(self.obs.space, self.actions.space, self.slots, names)

    def merged(self, rows: np.ndarray, env_ids: Sequence[int]) -> np.ndarray:
        """A copy of `rows` with the merged slots in place of each env's own."""
        if not self._places and rows.shape[1] >= self.slots:
            return rows[:, : self.slots].copy()
        result = np.zeros((len(rows), self.slots, *rows.shape[2:]), rows.dtype)
        for row, env in enumerate(env_ids):
            places = self._places.get(env) or list(range(min(self.slots, rows.shape[1])))
            result[row, places] = rows[row, : len(places)]
        return result

    def own_slots(self, env: int) -> list[int] | None:
        """The merged slots that the env's own stand for, if they differ."""
        return self._places.get(env)

    @property
    def uniform(self) -> bool:
        return not self._places

    def agent_ids(self, column: Any, present: np.ndarray) -> np.ndarray:
        """`column` gives a field's merged rows by name."""
        if self.fixed:
            return np.where(present, np.arange(self.slots), -1)
        if not self.named:
            return np.where(present, column("id"), -1)
        ids, names = np.full(present.shape, -1, np.int64), column("name")
        ids[present] = [self._id_of(pickle.loads(name)) for name in names[present]]
        return ids

    def describe(self, slot: int, number: int) -> str:
        return f"agent {self._names.get(number, number)!r} (slot {slot})"
