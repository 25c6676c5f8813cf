"""A worker's view of the table: where its envs find their actions and put their rows."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable, Iterable
from typing import Any

import cloudpickle

from vecenv.specs import Description
from vecenv.transport import table as tables
from vecenv.transport.messages import Described, Layout, Step
from vecenv.transport.table import ACTIONS, FINAL, OUTCOME, VIEW, Bank, Columns, Index, Parts, Table


class Sheet:
    """Writes in the trainer's table where it can.

    Over ZeroMQ, or when an env outgrows that table in the middle of a step, it writes in a private
    one and the rows go along with the reply.
    """

    def __init__(self, send: Callable[[Any], None], num_envs: int, env_ids: range) -> None:
        self.bank: Bank = {}
        self.action_columns: tuple[str, ...] = ()
        self.episodes: list[tuple[float, int]] = []
        self.everyone = slice(env_ids.start, env_ids.stop)
        self._send = send
        self._needs: Columns = {}
        self._attached = self._table = Table({}, num_envs)
        self._shared = self._shipping = False
        self._bank_number = 0
        self._outcomes: list[list[Any]] = [[], []]

    def attach(self, table: Table, shared: bool) -> None:
        self._attached, self._shared = table, shared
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
        self._outcomes = [[array for _, _, array in table.select(((bank, OUTCOME),))] for bank in (0, 1)]
        self.bank = table.banks[self._bank_number]

    def turn_to(self, bank: int, clear: Index | None) -> None:
        """Outcomes start as zero, so that adapters write only what happened."""
        self._bank_number = bank
        self.bank = self._table.banks[bank]
        if clear is not None:
            for array in self._outcomes[bank]:
                array[clear] = 0

    def actions(self, command: Step, index: Index, count: int) -> Iterable[tuple[Any, ...]]:
        """For each env, its value in each action column. They are copies, which an env may keep."""
        table, self.action_columns = self._attached, command.columns
        if command.rows is not None:
            table.load(((ACTIONS, command.columns),), index, count, table.columns, command.rows)
        bank = table.banks[ACTIONS]
        if command.objects:
            return zip(*[
                map(pickle.loads, command.objects[ACTIONS, name])
                if (ACTIONS, name) in command.objects
                else bank[name][index].copy()
                for name in command.columns
            ])  # fmt: skip
        if not command.columns:
            return itertools.repeat(())
        return zip(*[bank[name][index].copy() for name in command.columns])

    def keep_final(self, env: int) -> None:
        for _, name, array in self._table.select(((FINAL, VIEW),)):
            array[env] = self.bank[name][env]

    def export(self, parts: Parts, index: Index) -> tuple[Any, bytes | None]:
        """What the trainer cannot read for itself: objects, and rows."""
        table = self._table
        return (
            table.export_objects(parts, index) if table.has_objects else None,
            table.export(parts, index) if self._shipping else None,
        )
