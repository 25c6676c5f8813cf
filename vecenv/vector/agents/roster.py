"""One behavior across all envs: its slots, its agents' ids, and how each env's slots line up."""

from __future__ import annotations

import pickle
from collections.abc import Hashable, Mapping
from types import MappingProxyType

import numpy as np
from gymnasium import Space

from vecenv.data.buffers import Index
from vecenv.data.descriptions import Behavior
from vecenv.data.padding import PaddedField, PaddedTree, mask_column, sizes_of, widest_of
from vecenv.data.spaces import Tree, branches, mask_order
from vecenv.specs import BehaviorSpec


class Roster:
    """The slots and agents of one behavior."""

    def __init__(self, name: str, behavior: Behavior, pads: bool) -> None:
        self.name = name
        self.obs = Tree(behavior.observation_space, "obs")
        self._take_actions(behavior.action_space)
        self.padded_obs = PaddedTree(self.obs) if pads else None
        self.padded_masks = PaddedField()
        self.fixed = behavior.roster is not None
        self.named = behavior.named
        self.groups = False
        self.slots = 0
        self.earlier_slots: set[int] = set()
        # For a roster that is not the start of the merged one: the merged slot of each of its own.
        # They go by the key in a row, since a rebuilt env may have other agents than its last step had.
        self.places: dict[int, list[int]] = {}
        self._ids: dict[Hashable, int] = {}
        self._names: dict[int, Hashable] = {}

    def _take_actions(self, space: Space) -> None:
        self.actions = Tree(space, "the action")
        self.choices = [branches(leaf) for leaf in self.actions.leaves]
        self.masked = any(found is not None for found in self.choices)
        self.mask_order = mask_order(self.actions)
        self.mask_sizes = sizes_of(self.actions)

    def include(self, roster_key: int, behavior: Behavior) -> None:
        """This may be repeated, as after an interrupt."""
        if self.padded_obs is not None:
            self.obs = self.padded_obs.include(behavior.observation_space, f"{self.name}/", roster_key)
            own = Tree(behavior.action_space, "the action")
            self.padded_masks.include(mask_column(self.name, own), roster_key, sizes_of(own))
            self._take_actions(widest_of(self.actions.space, own.space))
        places = [self.id_of(name) for name in behavior.roster or ()]
        if places != list(range(len(places))):
            self.places[roster_key] = places
        self.groups = self.groups or behavior.groups
        self.slots = max(self.slots, behavior.slots, len(self._ids) if self.fixed else 0)

    def id_of(self, name: Hashable) -> int:
        number = self._ids.setdefault(name, len(self._ids))
        self._names[number] = name
        return number

    def count_names(self) -> int:
        return len(self._ids)

    @property
    def spec(self) -> BehaviorSpec:
        names: Mapping[int, Hashable] | None = None
        if self.fixed or self.named:
            names = dict(self._names) if self.fixed else MappingProxyType(self._names)
        return BehaviorSpec(self.obs.space, self.actions.space, self.slots, names)

    def describe(self, slot: int, number: int) -> str:
        return f"agent {self._names.get(number, number)!r} (slot {slot})"


class AgentRows:
    """One behavior's part of some rows, with the merged slots in place of each env's own."""

    def __init__(self, roster: Roster, arrays: Mapping[str, np.ndarray], rows: Index) -> None:
        self._roster = roster
        self._arrays = arrays
        self._rows = rows
        # For each row, its places if it has any; or nothing, if no row can have.
        self.places = (
            [roster.places.get(key) for key in arrays["roster_key"][rows].tolist()] if roster.places else []
        )

    def read(self, field: str, dtype: np.dtype | None = None) -> np.ndarray:
        """A copy."""
        slots = self._roster.slots
        own = self._in_own_slots(field)
        if not self.places and own.shape[1] == slots:
            return own.astype(dtype or own.dtype, "C")
        result = np.zeros((len(own), slots, *own.shape[2:]), dtype or own.dtype)
        result[:, : own.shape[1]] = own
        for position, places in enumerate(self.places):
            if places is not None:
                result[position] = 0
                result[position, places] = own[position, : len(places)]
        return result

    def _in_own_slots(self, field: str) -> np.ndarray:
        roster = self._roster
        if roster.padded_obs is not None and field == "forbidden":
            return roster.padded_masks.read_forbidden(
                self._arrays, self._rows, roster.slots, roster.mask_sizes
            )
        if roster.padded_obs is not None and field.startswith("obs"):
            return roster.padded_obs.read(int(field[3:]), self._arrays, self._rows, (roster.slots,))
        return self._arrays[f"{roster.name}/{field}"][self._rows, : roster.slots]

    def agent_ids(self, present: np.ndarray) -> np.ndarray:
        roster = self._roster
        if roster.fixed:
            return np.where(present, np.arange(roster.slots, dtype=np.int64), -1)
        if not roster.named:
            return np.where(present, self.read("id"), -1)
        ids = np.full(present.shape, -1, np.int64)
        ids[present] = [roster.id_of(pickle.loads(name)) for name in self.read("name")[present]]
        return ids
