"""The table that holds every env's row, laid out from named columns."""

from __future__ import annotations

import math
import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vecenv.errors import BadData

# Roles of a column. An autoreset replaces the view and keeps the outcome.
VIEW, OUTCOME, ACTION = 1, 2, 4
ROW = VIEW | OUTCOME

# Banks 0 and 1 take turns, so that a worker never writes over the last good row.
# The final bank keeps an episode's last view through its autoreset.
FINAL, ACTIONS = 2, 3
_ROLES_IN_BANK = (ROW, ROW, VIEW, ACTION)
_CACHE_LINE = 64
_MAIL = 2048  # bytes for each row, and as many for the bell


@dataclass(frozen=True)
class Column:
    """One field of a row. Zero always means "nothing here"; an object column holds pickles."""

    role: int
    dtype: str
    shape: tuple[int, ...] = ()
    # What a crash row, or the row of a skipped env, holds: a constant, a copy of
    # another column, or (None) the last good value.
    on_crash: int | str | None = None
    on_skip: int | None = None

    @property
    def size(self) -> int:
        return 0 if self.dtype == "object" else np.dtype(self.dtype).itemsize * math.prod(self.shape)

    def holds(self, other: Column) -> bool:
        same = self.dtype == other.dtype and len(self.shape) == len(other.shape)
        return same and self.shape[1:] == other.shape[1:] and self.shape >= other.shape


Columns = dict[str, Column]
Bank = dict[str, np.ndarray]
Index = slice | list[int]
# Which columns to move: pairs of a bank and either roles or names.
Parts = tuple[tuple[int, int | tuple[str, ...]], ...]


def quick_index(rows: list[int]) -> Index:
    """A slice where one will do, as for one worker's envs: a list is several times slower."""
    first, count = rows[0], len(rows)
    in_a_run = count == 1 or rows == list(range(first, first + count))
    return slice(first, first + count) if in_a_run else rows


def covers(columns: Columns, needs: Columns) -> bool:
    return all(name in columns and columns[name].holds(need) for name, need in needs.items())


def union(columns: Columns, more: Columns) -> Columns:
    """Columns that hold both. Only a column's first axis, which counts agent slots, may differ."""
    result = dict(columns)
    for name, column in more.items():
        known = result.setdefault(name, column)
        if column.holds(known):
            result[name] = replace(known, shape=column.shape)
        elif not known.holds(column):
            raise BadData(f"{name} is {column.dtype}{column.shape} here, but {known.dtype}{known.shape} too")
    return result


def _padded(size: int) -> int:
    return -(-size // _CACHE_LINE) * _CACHE_LINE


def _offsets(columns: Columns, rows: int) -> tuple[list[tuple[int, str, int]], int]:
    places, size = [], _padded(rows * 16) + (rows + 1) * _MAIL  # the seals and the mail come first
    for bank, roles in enumerate(_ROLES_IN_BANK):
        for name, column in columns.items():
            if column.role & roles:
                places.append((bank, name, size))
                size += _padded(column.size * rows)
    return places, size


def table_size(columns: Columns, rows: int) -> int:
    return _offsets(columns, rows)[1]


class Table:
    """`rows` rows in four banks. Pages take memory only once they are written."""

    def __init__(self, columns: Columns, rows: int, fd: int | None = None) -> None:
        """With `fd`, which it then owns, the table lives in that file; else in private memory."""
        self.fd = fd
        self.columns, self.rows = columns, rows
        places, size = _offsets(columns, rows)
        memory = mmap.mmap(-1 if fd is None else fd, size)
        self.banks: list[Bank] = [{} for _ in _ROLES_IN_BANK]
        for bank, name, offset in places:
            shape, dtype = (rows, *columns[name].shape), columns[name].dtype
            shared = dtype != "object"
            self.banks[bank][name] = (
                np.ndarray(shape, dtype, memory, offset) if shared else np.zeros(shape, object)
            )
        # An env's seal is its episode's return and length, set once its last step is whole in the table
        # and cleared when the trainer knows. It is what survives a crash in the autoreset.
        self.returns = memoryview(memory)[: 8 * rows].cast("d")
        self.lengths = memoryview(memory)[8 * rows : 16 * rows].cast("q")
        self._mail = memoryview(memory)[_padded(rows * 16) :]
        self.has_objects = any(column.dtype == "object" for column in columns.values())
        self._selected: dict[Parts, list[tuple[int, str, np.ndarray]]] = {}

    @classmethod
    def in_new_file(cls, columns: Columns, rows: int, fd: int) -> Table:
        os.ftruncate(fd, table_size(columns, rows))
        return cls(columns, rows, fd)

    def release(self) -> None:
        if self.fd is not None:
            fd, self.fd = self.fd, None
            os.close(fd)

    __del__ = release

    def mail(self, rows: range) -> memoryview:
        """Room for `mailbox`. Row -1 has some too."""
        return self._mail[(rows.start + 1) * _MAIL : (rows.stop + 1) * _MAIL]

    def select(self, parts: Parts) -> list[tuple[int, str, np.ndarray]]:
        if parts not in self._selected:
            self._selected[parts] = [
                (bank, name, self.banks[bank][name]) for bank, name in _names(self.columns, parts)
            ]
        return self._selected[parts]

    def export(self, parts: Parts, index: Index) -> bytes:
        """The numbers in some rows, as one buffer."""
        arrays = [array[index] for _, _, array in self.select(parts) if array.dtype != object]
        return b"".join([array.data for array in arrays if array.size])

    def export_objects(self, parts: Parts, index: Index) -> dict[tuple[int, str], Any]:
        """The rest of those rows, which shared memory cannot hold."""
        return {(bank, name): a[index] for bank, name, a in self.select(parts) if a.dtype == object}

    def load(self, parts: Parts, index: Index, count: int, columns: Columns, data: Any) -> None:
        """Take in what `export` gave for a table of `columns`."""
        source, offset = {}, 0
        for bank, name in _names(columns, parts):
            column = columns[name]
            if column.dtype != "object":
                source[bank, name] = np.ndarray((count, *column.shape), column.dtype, data, offset)
                offset += count * column.size
        self._fill(parts, index, source)

    def load_objects(self, parts: Parts, index: Index, source: dict[tuple[int, str], Any]) -> None:
        self._fill(parts, index, source, objects=True)

    def copy_from(self, other: Table, parts: Parts, index: Index) -> None:
        source = {(bank, name): array[index] for bank, name, array in other.select(parts)}
        self._fill(parts, index, source)
        self._fill(parts, index, source, objects=True)

    def _fill(
        self, parts: Parts, index: Index, source: dict[tuple[int, str], Any], objects: bool = False
    ) -> None:
        """A source with fewer columns or slots leaves the others empty."""
        for bank, name, array in self.select(parts):
            if (array.dtype == object) != objects:
                continue
            rows = source.get((bank, name))
            if rows is not None and rows.shape[1:] == array.shape[1:]:
                array[index] = rows
            else:
                array[index] = 0
                if rows is not None:
                    array[index, : rows.shape[1]] = rows


def _names(columns: Columns, parts: Parts) -> Iterator[tuple[int, str]]:
    for bank, which in parts:
        if isinstance(which, tuple):
            yield from ((bank, name) for name in which)
        else:
            yield from ((bank, name) for name, column in columns.items() if column.role & which)


EVERYTHING: Parts = tuple(enumerate(_ROLES_IN_BANK))


def written_by_step(bank: int) -> Parts:
    return ((bank, ROW),)


def written_by_ending(bank: int) -> Parts:
    return ((bank, OUTCOME), (FINAL, VIEW))


def written_by_reset(bank: int, resume: bool) -> Parts:
    return ((bank, VIEW if resume else ROW),)
