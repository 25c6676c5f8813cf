"""A worker's view of the table: where its envs find their actions and put their rows."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable, Iterable
from typing import Any

import cloudpickle
import numpy as np

from vecenv.specs import Description
from vecenv.transport import table as tables
from vecenv.transport.messages import Described, Layout, Step
from vecenv.transport.table import ACTIONS, FINAL, OUTCOME, Bank, Columns, Index, Parts, Table


class Sheet:
    """Writes in the trainer's table where it can.

    Over ZeroMQ, or when an env outgrows that table in the middle of a step, it writes in a private
    one and the rows go along with the reply.
    """

    def __init__(self, send: Callable[[Any], None], num_envs: int, env_ids: range) -> None:
        self.bank: Bank = {}
        self.cells: dict[str, Any] = {}  # the bank's one-number columns, quicker to write this way
        self.self_contained = False  # the trainer can read all of a row from the table
        self.action_columns: tuple[str, ...] = ()
        self.episodes: list[tuple[float, int]] = []
        self.everyone = slice(env_ids.start, env_ids.stop)
        self._send = send
        self._needs: Columns = {}
        self._attached = self._table = Table({}, num_envs)
        self._shared = self._shipping = False
        self._bank_number = 0
        self._outcomes: list[list[np.ndarray]] = []
        self._blanks: list[list[tuple[memoryview, bytes]]] = []
        self._cells: list[dict[str, Any]] = []
        self._action_views: list[np.ndarray] = []

    @property
    def columns(self) -> Columns:
        return self._table.columns

    def attach(self, table: Table, shared: bool) -> None:
        self._attached, self._shared, self.action_columns = table, shared, ()
        self._action_views = []
        self._choose_table()

    def declare(self, env: int, description: Description) -> None:
        """Tell the trainer what an env is, or has become, and make room for it."""
        self._send(Described(env, cloudpickle.dumps(description)))
        self._needs = tables.union(self._needs, description.columns)
        if self._table.columns and not tables.covers(self._table.columns, self._needs):
            outgrown = self._table
            self._choose_table()
            self._table.copy_from(outgrown, tables.EVERYTHING, self.everyone)

    def _choose_table(self) -> None:
        table = self._attached
        if not tables.covers(table.columns, self._needs):
            table = Table(tables.union(table.columns, self._needs), table.rows)
        self._table = table
        self._shipping = not self._shared or table is not self._attached
        if self._shipping:
            self._send(Layout(table.columns))
        self.self_contained = not self._shipping and not table.has_objects
        self._outcomes = [[array for _, _, array in table.select(((bank, OUTCOME),))] for bank in (0, 1)]
        ours = [
            [array[self.everyone].reshape(-1).view("B").data for array in bank] for bank in self._outcomes
        ]
        self._blanks = [[(view, bytes(len(view))) for view in bank] for bank in ours]
        self._cells = [
            {name: array.data for name, array in bank.items() if array.ndim == 1 and array.dtype != object}
            for bank in table.banks[:2]
        ]
        self.turn_to(self._bank_number, None)

    def turn_to(self, bank: int, clear: Index | None) -> None:
        """Outcomes start as zero, so that adapters write only what happened."""
        self._bank_number, self.bank, self.cells = bank, self._table.banks[bank], self._cells[bank]
        if clear is self.everyone:
            for view, zeros in self._blanks[bank]:
                view[:] = zeros
        elif clear is not None:
            for array in self._outcomes[bank]:
                array[clear] = 0

    def actions(self, command: Step, index: Index, count: int) -> Iterable[tuple[Any, ...]]:
        """For each env, its value in each action column. They are copies, which an env may keep."""
        table, bank = self._attached, self._attached.banks[ACTIONS]
        if command.columns != self.action_columns:
            self.action_columns = command.columns
            self._action_views = [bank[name][self.everyone] for name in command.columns]
        if command.rows is not None:
            table.load(((ACTIONS, command.columns),), index, count, table.columns, command.rows)
        if command.objects:
            return zip(*[
                map(pickle.loads, command.objects[ACTIONS, name])
                if (ACTIONS, name) in command.objects
                else bank[name][index].copy()
                for name in command.columns
            ])  # fmt: skip
        if not command.columns:
            return itertools.repeat(())
        if index is self.everyone:
            return zip(*map(np.ndarray.copy, self._action_views))
        return zip(*[bank[name][index] for name in command.columns])

    def keep_final(self, env: int) -> None:
        for name, array in self._table.banks[FINAL].items():
            array[env] = self.bank[name][env]

    def seal(self, env: int, episode: tuple[float, int]) -> None:
        self._table.returns[env], self._table.lengths[env] = episode

    def export(self, parts: Parts, index: Index) -> tuple[Any, bytes | None]:
        """What the trainer cannot read for itself: objects, and rows."""
        table = self._table
        return (
            table.export_objects(parts, index) if table.has_objects else None,
            table.export(parts, index) if self._shipping else None,
        )
