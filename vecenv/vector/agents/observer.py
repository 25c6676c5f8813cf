"""From a multi-agent pool's rows to its steps, and from actions by behavior to its buffers."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from vecenv.data.padding import PaddedTree
from vecenv.data.spaces import Tree, as_array
from vecenv.errors import BadData
from vecenv.pool.batch import Batch
from vecenv.pool.states import Selection
from vecenv.steps import MultiAgentStep
from vecenv.vector.actions import plain
from vecenv.vector.agents.actions import ActingAgents
from vecenv.vector.agents.assembly import Assembly
from vecenv.vector.agents.roster import AgentRows, Roster
from vecenv.vector.rollout.objects import pickled_slots
from vecenv.vector.rollout.observers import LatestRows, Observer
from vecenv.vector.tensors import Output


class MultiAgentObserver(Observer):
    """A policy sees a `MultiAgentStep`."""

    has_agents = True

    def __init__(self, assembly: Assembly, merge: Callable[[], None], latest_rows: LatestRows) -> None:
        """`merge` brings the assembly's rosters up to date."""
        self.output = assembly.output
        self.assembly = assembly
        self.announced = 0  # of the behaviors, in their order
        self._rosters = assembly.rosters
        self._merge = merge
        self._latest_rows = latest_rows
        self._known_names = self._count_names()

    def observe(self, batch: Batch, untouched: Sequence[int] = ()) -> MultiAgentStep[Any]:
        self._merge()
        step = self.assembly.step(batch, tuple(self._rosters)[self.announced :], untouched)
        for roster in self._rosters.values():
            roster.earlier_slots.add(roster.slots)
        self.announced = len(self._rosters)
        return step

    def first(self, batch: Batch, seen: Any) -> Any:
        return seen.first

    def info(self, batch: Batch, seen: Any) -> Any:
        return seen.infos

    def turns(self, selection: Selection) -> dict[str, ActingAgents]:
        self._merge()
        arrays, rows = self._latest_rows(selection)
        return {
            name: ActingAgents(roster, selection.env_ids, AgentRows(roster, arrays, rows))
            for name, roster in self._rosters.items()
        }

    def write(self, actions: Any, targets: dict[str, np.ndarray], selection: Selection) -> tuple[str, ...]:
        if not isinstance(actions, Mapping):
            raise ValueError(
                f"actions must be a dict from behavior name to batch, not a {type(actions).__name__}"
            )
        turns = self.turns(selection)
        columns = {}
        for name in actions:
            if name not in turns:
                close = difflib.get_close_matches(str(name), list(turns), 1)
                hint = f" Did you mean {close[0]!r}?" if close else ""
                raise ValueError(f"there is no behavior {name!r}; there are {list(turns)}.{hint}")
        for name, turn in turns.items():
            if name in actions:
                columns.update(turn.encode(actions[name]))
            elif turn.active.any():
                raise ValueError(f"{turn.first_active()} must act, but there are no actions for {name!r}")
        for name, array in columns.items():
            if array.dtype == object:
                targets[name][selection.index] = array
            else:
                width = min(array.shape[1], targets[name].shape[1])
                targets[name][selection.index, :width] = array[:, :width]
        return tuple(columns)

    def map_actions(self, function: Callable[[Any], Any], actions: Any) -> Any:
        if not isinstance(actions, Mapping) or not actions.keys() <= self._rosters.keys():
            raise BadData(f"it must be a dict by behavior, with keys among {list(self._rosters)}")
        trees = {name: self._rosters[name].actions for name in actions}
        return {
            name: tree.join(list(map(function, tree.split(actions[name])))) for name, tree in trees.items()
        }

    def as_given(
        self, actions: Any, targets: dict[str, np.ndarray], columns: tuple[str, ...]
    ) -> list[np.ndarray]:
        """The buffers have each env's own slots, and these have the merged ones."""
        values = [
            value
            for name, roster in self._rosters.items()
            if name in actions
            for value in roster.actions.split(actions[name])
        ]
        with np.errstate(invalid="ignore"):  # an inactive slot may hold anything
            return [
                pickled_slots(value)
                if targets[column].dtype == object
                else as_array(plain(value), column).astype(targets[column].dtype)
                for column, value in zip(columns, values)
            ]

    def slots(self) -> dict[str, int]:
        return {name: roster.slots for name, roster in self._rosters.items()}

    def _count_names(self) -> int:
        return sum(roster.count_names() for roster in self._rosters.values())

    def has_met_strangers(self) -> bool:
        return self._count_names() != self._known_names

    def for_worker(self, batch: Batch) -> Callable[[Output, LatestRows], Observer]:
        self._merge()
        for roster in self._rosters.values():
            for rows in (batch.rows, batch.rows_before_resets()) if roster.named else ():
                agents = AgentRows(roster, batch.arrays, rows)
                agents.agent_ids(agents.read("present"))  # which gives new names their ids
        assembly = self.assembly
        parts = self._rosters, assembly.state, assembly.padded_state, assembly.team_reward, assembly.same_step
        return functools.partial(_in_worker, *parts, self.announced)


def _in_worker(
    rosters: dict[str, Roster],
    state: Tree | None,
    padded_state: PaddedTree | None,
    team_reward: bool,
    same_step: bool,
    announced: int,
    output: Output,
    latest_rows: LatestRows,
) -> Observer:
    assembly = Assembly(output, same_step)
    assembly.rosters.update(rosters)
    assembly.state = state
    assembly.padded_state = padded_state
    assembly.team_reward = team_reward
    observer = MultiAgentObserver(assembly, lambda: None, latest_rows)
    observer.announced = announced
    return observer
