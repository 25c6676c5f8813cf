"""One behavior's actions: checked against its masks, sampled, and put in the buffers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from vecenv.data.spaces import OBJECT, Leaf, as_array, length
from vecenv.errors import BadData
from vecenv.pool.recovery.failures import name_envs
from vecenv.vector.actions import numeric, pickled, plain
from vecenv.vector.agents.roster import AgentRows, Roster


class ActingAgents:
    """Who must act in some envs, and what they may do, according to their last delivered rows."""

    def __init__(self, roster: Roster, env_ids: Sequence[int], rows: AgentRows) -> None:
        self.roster = roster
        self.env_ids = env_ids
        self._rows = rows
        self.active = rows.read("active")

    def who(self, row: int, slot: int) -> str:
        number = int(self._rows.agent_ids(self.active)[row, slot])
        return f"env {self.env_ids[row]}, behavior {self.roster.name!r}, {self.roster.describe(slot, number)}"

    def first_active(self) -> str:
        if not self.active.any():
            return f"{name_envs(self.env_ids)}, behavior {self.roster.name!r}"
        return self.who(*np.argwhere(self.active)[0].tolist())

    def encode(self, actions: Any) -> dict[str, np.ndarray]:
        """The values for each action column. Raises `ValueError` for a batch that must not be sent."""
        roster = self.roster
        columns = {}
        offset = 0
        try:
            values = roster.actions.split(actions)
            for i, (leaf, value, choices) in enumerate(zip(roster.actions.leaves, values, roster.choices)):
                if leaf.dtype is OBJECT:
                    columns[f"{roster.name}/action{i}#object"] = self._encode_objects(value, leaf)
                    continue
                array = self._only_active(as_array(plain(value), leaf.label), leaf)
                if choices is not None:
                    offset = self._check_choices(array, choices, offset)
                dtype_name, array = numeric(array, leaf, array.shape)
                columns[f"{roster.name}/action{i}#{dtype_name}"] = self._in_own_slots(array)
        except BadData as error:
            raise ValueError(f"bad actions for {self.first_active()}: {error}") from None
        return columns

    def _only_active(self, array: np.ndarray, leaf: Leaf) -> np.ndarray:
        count, slots = self.active.shape
        width = array.shape[1] if array.ndim > 1 else -1
        # Another env may have added slots since these rows were received.
        if width in self.roster.earlier_slots and width < slots and not self.active[:, width:].any():
            array = np.pad(array, [(0, 0), (0, slots - width)] + [(0, 0)] * (array.ndim - 2))
        if array.shape != (count, slots, *leaf.shape):
            needed = (count, slots, *leaf.shape)
            raise BadData(
                f"{leaf.label} has shape {array.shape}, but needs {needed}: envs, slots, then the space's"
            )
        if 0 not in self.active.tobytes():
            return array
        return np.where(self.active.reshape(count, slots, *[1] * len(leaf.shape)), array, array.dtype.type(0))

    def _check_choices(self, array: np.ndarray, choices: tuple[np.ndarray, np.ndarray], offset: int) -> int:
        """Returns where the next leaf's part of the mask begins."""
        sizes, firsts = choices
        given = array.reshape(*self.active.shape, len(sizes))
        picks = given - firsts
        bad = (picks < 0) | (picks >= sizes)
        if picks.dtype.kind == "f":
            bad |= picks != np.floor(picks)
        self._refuse(bad, given, "is not in the action space")
        forbidden = self._rows.read("forbidden")
        if 1 in forbidden.tobytes():
            places = np.where(bad, 0, picks).astype(np.int64) + (offset + np.cumsum(sizes) - sizes)
            self._refuse(
                np.take_along_axis(forbidden, places, axis=2), given, "is forbidden by its action_mask"
            )
        return offset + int(sizes.sum())

    def _refuse(self, bad: np.ndarray, given: np.ndarray, problem: str) -> None:
        if 1 in bad.tobytes() and len(found := np.argwhere(bad & self.active[..., None])):
            row, slot, branch = found[0].tolist()
            where = f" in branch {branch}" if given.shape[2] > 1 else ""
            raise ValueError(f"{self.who(row, slot)}: action {given[row, slot, branch]}{where} {problem}")

    def _in_own_slots(self, array: np.ndarray) -> np.ndarray:
        if not self._rows.places:
            return array
        result = array.copy()
        for row, slots in enumerate(self._rows.places):
            if slots is not None:
                result[row, : len(slots)] = array[row, slots]
        return result

    def _encode_objects(self, values: Any, leaf: Leaf) -> np.ndarray:
        count, slots = self.active.shape
        if length(values) != count or any(length(row) != slots for row in values):
            raise BadData(
                f"{leaf.label} must hold {count} tuples, each with a value for each of {slots} slots"
            )
        places = self._rows.places or [None] * count
        rows = [[row[i] for i in own or range(slots)] for own, row in zip(places, values)]
        return pickled(rows, leaf, count)

    def sample(self, rng: np.random.Generator) -> list[Any]:
        """Random legal values for each leaf."""
        count, slots = self.active.shape
        values: list[Any] = []
        offset = 0
        forbidden = self._rows.read("forbidden") if self.roster.masked else None
        for leaf, choices in zip(self.roster.actions.leaves, self.roster.choices):
            if choices is not None and forbidden is not None:
                picks = []
                for size, first in zip(*choices):
                    scores = rng.random((count, slots, size)) - forbidden[..., offset : offset + size]
                    picks.append(scores.argmax(axis=2) + first)
                    offset += size
                values.append(np.stack(picks, axis=2).reshape(count, slots, *leaf.shape).astype(leaf.dtype))
                continue
            leaf.space.seed(int(rng.integers(1 << 31)))
            drawn = tuple(tuple(leaf.space.sample() for _ in range(slots)) for _ in range(count))
            is_array = leaf.dtype is not OBJECT
            values.append(
                np.array(drawn, leaf.dtype).reshape(count, slots, *leaf.shape) if is_array else drawn
            )
        return values
