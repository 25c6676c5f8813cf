"""`play(record=True)`: one env's rows and decisions, kept until its episode ends."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from vecenv.data.spaces import is_tensor
from vecenv.nests import map_leaves
from vecenv.pool.row_table import RowTable, SavedRow
from vecenv.pool.rows import Rows
from vecenv.tasks import EpisodeSteps
from vecenv.vector.rollout.memory import RolloutBudget, UsedTables
from vecenv.vector.rollout.observers import Observer
from vecenv.vector.rollout.recorder import Recorder


class _Choice(NamedTuple):
    """What the policy has given for one step. Each array has one row."""

    actions: dict[str, np.ndarray]  # by column
    extras: dict[str, Any]
    slots: Mapping[str, int]


def copy_of_row(nest: Any, position: int) -> Any:
    """Of each leaf of a batch, as a batch of one."""

    def own(_: Any, leaf: Any) -> Any:
        row = leaf[position : position + 1]
        return row.clone() if is_tensor(row) else np.array(row)

    return map_leaves(own, nest)


class EpisodeRecord:
    """An episode's length is not known beforehand. At its end it becomes a rollout of one env."""

    def __init__(self, env_ids: range) -> None:
        self.rows: list[SavedRow] = []
        self._env_ids = env_ids
        self._choices: list[_Choice] = []
        self._lives: dict[
            int, SavedRow
        ] = {}  # by step: the row of a reset within the game, which the policy saw

    def add_choice(
        self, actions: dict[str, np.ndarray], extras: dict[str, Any], slots: Mapping[str, int]
    ) -> None:
        self._choices.append(_Choice(actions, extras, slots))

    def add_life(self, row: SavedRow) -> None:
        self._lives[len(self.rows) - 1] = row

    def result(
        self, rows: Rows, observer: Observer, make_recorder: Callable[..., Recorder]
    ) -> EpisodeSteps | None:
        """`None` if a failure has left it no step."""
        steps = len(self.rows) - 1
        if steps < 1:
            return None
        table = RowTable(rows, steps, self._env_ids)
        for step, row in enumerate(self.rows):
            table.put_row(step, row)
        for step, row in self._lives.items():
            outcome = table.buffers.outcomes[step].copy()
            table.put_row(step, row)
            table.buffers.outcomes[step] = outcome
        recorder = make_recorder(observer, RolloutBudget(steps, 1, UsedTables()), False, [], None)
        last = recorder.record_table(table)
        for step, choice in enumerate(self._choices[:steps]):
            place = slice(step, step + 1)
            for column, values in choice.actions.items():
                recorder.keep_actions(column, place, values)
            recorder.extras.keep(choice.extras, place, 1, choice.slots)
        return recorder.as_episode(recorder.result(last, []))
