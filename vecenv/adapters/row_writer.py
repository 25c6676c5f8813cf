"""A worker's view of the table: where its envs find their actions and put their rows."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable, Iterable
from typing import Any

import cloudpickle
import numpy as np

from vecenv.data import buffers as tables
from vecenv.data.buffers import ACTIONS, FINAL, OUTCOME, Bank, Columns, Index, Parts, Table
from vecenv.data.infos import INFO_DATA, INFO_SLOTS, Record
from vecenv.specs import Description
from vecenv.transport.messages import Described, InfoKind, Layout, Step

# An env may invent keys without end.
_MOST_KINDS = 256
_copy = np.ndarray.copy
_Blanks = list[tuple[memoryview, bytes]]  # stretches of the table, each with zeros of its size
_Side = tuple[int, Bank, dict[str, Any], _Blanks]  # a bank's number, arrays, cells, and our envs' outcomes


class RowWriter:
    """Writes in the trainer's table where it can.

    Over ZeroMQ, or when an env outgrows that table in the middle of a step, it writes in a private
    one and the rows go along with the reply.
    """

    def __init__(self, send: Callable[[Any], None], num_envs: int, env_ids: range) -> None:
        self.bank: Bank = {}
        self.cells: dict[str, Any] = {}  # the bank as memoryviews, quicker for writing one number
        self.self_contained = False  # the trainer can read all of a row from the table
        self.action_columns: tuple[str, ...] = ()
        self.episodes: list[tuple[float, int]] = []
        self.signatures: dict[int, bytes] = {}  # of the infos that may travel in rows
        self.everyone = slice(env_ids.start, env_ids.stop)
        self._send, self._count = send, len(env_ids)
        self._needs: Columns = {}
        self._attached = self._table = Table({}, num_envs)
        self._shared = self._shipping = False
        self._bank_number = 0
        self._outcomes: list[list[np.ndarray]] = []
        self._sides: list[_Side] = []
        self._keeping: dict[tuple[int, int], list[tuple[memoryview, memoryview]]] = {}
        self._cleared: dict[tuple[int, int, tuple[str, ...]], _Blanks] = {}
        # For each bank, the last whole step whose actions were all in the table.
        self._usual: list[Step | None] = [None, None]
        self._action_views: list[np.ndarray] = []

    @property
    def columns(self) -> Columns:
        return self._table.columns

    def attach(self, table: Table, shared: bool) -> None:
        self._attached, self._shared, self.action_columns = table, shared, ()
        self._action_views, self._usual = [], [None, None]
        self._choose_table()

    def declare(self, env: int, description: Description) -> None:
        """Tell the trainer what an env is, or has become, and make room for it."""
        self._send(Described(env, cloudpickle.dumps(description)))
        self._needs = tables.union(self._needs, description.columns)
        if self._table.columns and not tables.covers(self._table.columns, self._needs):
            outgrown = self._table
            self._choose_table()
            self._table.copy_from(outgrown, tables.EVERYTHING, self.everyone)

    def admits(self, record: Record) -> bool:
        """Whether infos of this kind may travel in rows. The trainer is told of a new kind."""
        if record.number not in self.signatures:
            if len(record.keys) > INFO_SLOTS or len(self.signatures) >= _MOST_KINDS:
                return False
            self.signatures[record.number] = record.signature
            self._send(InfoKind(record.number, record.signature))
        return True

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
        self._sides = [
            (number, bank, _cells_of(bank), _blanks(array[self.everyone] for array in outcomes))
            for number, (bank, outcomes) in enumerate(zip(table.banks, self._outcomes))
        ]
        self._cleared, self._keeping = {}, {}
        self.turn_to(self._bank_number, None)

    def turn_to(self, bank: int, clear: Index | None) -> None:
        """Outcomes start as zero, so that adapters write only what happened."""
        self._bank_number, self.bank, self.cells, _ = self._sides[bank]
        if clear is not None:
            for array in self._outcomes[bank]:
                array[clear] = 0

    def begin_step(self, command: Step) -> Iterable[tuple[Any, ...]]:
        """For each env, its value in each action column. They are copies, which an env may keep."""
        if command is self._usual[command.bank]:
            self._bank_number, self.bank, self.cells, blanks = self._sides[command.bank]
            for view, zeros in blanks:
                view[:] = zeros
            return zip(*map(_copy, self._action_views))
        index, count = command.env_ids or self.everyone, len(command.env_ids or ()) or self._count
        self.turn_to(command.bank, tables.quick_index(index) if type(index) is list else index)
        table, bank = self._attached, self._attached.banks[ACTIONS]
        if command.columns != self.action_columns:
            self.action_columns, self._usual = command.columns, [None, None]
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
            self._usual[command.bank] = command if command.rows is None else None
            return zip(*map(_copy, self._action_views))
        return zip(*[bank[name][index] for name in command.columns])

    def clear(self, env: int, endings: tuple[str, ...]) -> None:
        """Zero an env's row in each column whose name ends in one of these ways."""
        key = self._bank_number, env, endings
        if key not in self._cleared:
            rows = [array[env : env + 1] for name, array in self.bank.items() if name.endswith(endings)]
            self._cleared[key] = _blanks(rows)
        for view, zeros in self._cleared[key]:
            view[:] = zeros

    def keep_final(self, env: int) -> None:
        finals = self._table.banks[FINAL]
        if self._table.has_objects:
            for name, array in finals.items():
                array[env] = self.bank[name][env]
            return
        key = self._bank_number, env
        if key not in self._keeping:
            rows = slice(env, env + 1)
            self._keeping[key] = [
                (_bytes_of(finals[name][rows]), _bytes_of(self.bank[name][rows])) for name in finals
            ]
        for final, latest in self._keeping[key]:
            final[:] = latest

    def seal(self, ended: list[int]) -> None:
        """Put these envs' episodes in the table."""
        returns, lengths = self._table.returns, self._table.lengths
        for env, episode in zip(ended, self.episodes):
            returns[env], lengths[env] = episode
        self.episodes.clear()

    def export(self, parts: Parts, index: Index) -> tuple[Any, bytes | None]:
        """What the trainer cannot read for itself: objects, and rows."""
        table = self._table
        return (
            table.export_objects(parts, index) if table.has_objects else None,
            table.export(parts, index) if self._shipping else None,
        )


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view("B").data


def _blanks(arrays: Iterable[np.ndarray]) -> _Blanks:
    return [(_bytes_of(array), bytes(array.nbytes)) for array in arrays]


def _cells_of(bank: Bank) -> dict[str, Any]:
    cells: dict[str, Any] = {name: array.data for name, array in bank.items() if array.dtype != object}
    if INFO_DATA in cells:  # all of its slots in a line, under the code of each type that they can hold
        slots = cells[INFO_DATA].cast("B")
        cells.update(d=slots.cast("d"), q=slots.cast("q"))
    return cells
