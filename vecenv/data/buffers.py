"""The buffers that hold every env's rows, laid out from named columns.

An env has a row in each slot: row `slot * num_envs + env`. Slots 0 and 1 take turns, so a worker never
writes over an env's last good row. The final slot keeps an episode's last step through its autoreset.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vecenv.errors import BadData
from vecenv.system.memory import Block, Layout, size_of

# Roles of a column. An autoreset replaces the view and keeps the outcome.
VIEW, OUTCOME, ACTION = 1, 2, 4
FINAL, SLOTS = 2, 3

# Bits of a row's flags.
ENDED = 1
HAS_RECORD = 2  # its info is in the info columns
HAS_PAYLOAD = 4  # there is more, in its payload area
PAYLOAD_SENT = 8  # or in a message instead

STEP_TIME_UNIT = 250e-6  # seconds
LONGEST_STEP_TIME = 0xFFFF  # units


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
    label: str = ""  # what users call it; a replay is checked by the columns that have one
    shown_by: tuple[str, ...] = ()  # an agent's slot counts only where one of these columns is true

    def holds(self, other: Column) -> bool:
        same = self.dtype == other.dtype and len(self.shape) == len(other.shape)
        return same and self.shape[1:] == other.shape[1:] and self.shape >= other.shape


Columns = dict[str, Column]
Index = slice | np.ndarray

COMMON_COLUMNS: Columns = {
    "flags": Column(OUTCOME, "uint8", on_crash=ENDED, on_skip=ENDED),
    "terminated": Column(OUTCOME, "bool", on_crash=0, label="terminated"),
    "truncated": Column(OUTCOME, "bool", on_crash=1, label="truncated"),
    "crashed": Column(OUTCOME, "bool", on_crash=1, on_skip=0),
    "episode_over": Column(OUTCOME, "bool", on_crash=1, on_skip=0),
    "step_time": Column(OUTCOME, "uint16"),  # of the env's own step; zero for a quick one
    # So far, so that a crash row can tell what was lost.
    "episode_return": Column(OUTCOME, "float64"),
    "episode_length": Column(OUTCOME, "int64", label="the episode's length"),
}


def index_of(rows: Sequence[int] | np.ndarray) -> Index:
    """A slice where one will do, as for one worker's envs: it is quicker, and gives views."""
    array = np.asarray(rows, np.int64)
    if count := len(array):
        first = array.item(0)
        if array.item(-1) == first + count - 1 and (
            count <= 2 or array.tobytes() == np.arange(first, first + count, dtype=np.int64).tobytes()
        ):
            return slice(first, first + count)
    return array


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


def _layout(columns: Columns, num_envs: int) -> dict[str, tuple[Any, tuple[int, ...]]]:
    # A row's outcomes lie together, so that one write clears them and workers share few cache lines.
    fields = [(name, c.dtype, c.shape) for name, c in columns.items() if c.role == OUTCOME]
    layout: dict[str, tuple[Any, tuple[int, ...]]] = {"": (np.dtype(fields, align=True), (SLOTS * num_envs,))}
    for name, column in columns.items():
        if column.role != OUTCOME and column.dtype != "object":
            rows = num_envs if column.role == ACTION else SLOTS * num_envs
            layout[name] = np.dtype(column.dtype), (rows, *column.shape)
    return layout


def buffers_size(columns: Columns, num_envs: int) -> int:
    return size_of(list(_layout(columns, num_envs).values()))


class Buffers:
    """`arrays` has a row for each slot and env, and `actions` one for each env."""

    def __init__(self, columns: Columns, num_envs: int, shared: bool = False, fd: int | None = None) -> None:
        self.columns = columns
        self.num_envs = num_envs
        layout = _layout(columns, num_envs)
        entries: Layout = list(layout.values())
        self._block = Block(entries, shared=shared, fd=fd)
        numeric = dict(zip(layout, self._block.arrays))
        records = numeric[""]
        self.outcomes = records.view(np.uint8).reshape(len(records), -1)
        self.outcome_type = records.dtype
        self.flags = records["flags"].data
        fields: Any = records.dtype.fields
        self.flag_bytes = slice(fields["flags"][1], None, records.itemsize)  # among those of some outcomes
        self.arrays: dict[str, np.ndarray] = {}
        self.actions: dict[str, np.ndarray] = {}
        self.objects: dict[str, np.ndarray] = {}  # the part of `arrays` that only this process sees
        self.parts = [self.outcomes]  # all the numbers of a row, as bytes
        self.part_names = [""]
        for name, column in columns.items():
            if column.role == OUTCOME:
                self.arrays[name] = records[name]
            elif column.role == ACTION:
                self.actions[name] = numeric[name] if name in numeric else np.zeros(num_envs, object)
            elif name in numeric:
                self.arrays[name] = array = numeric[name]
                if array.size:
                    self.parts.append(array.reshape(len(array), -1).view(np.uint8))
                    self.part_names.append(name)
            else:
                self.arrays[name] = self.objects[name] = np.zeros((len(records), *column.shape), object)
        self._row_views: dict[int, list[memoryview]] = {}
        self.descriptors = [] if self._block.fd is None else [self._block.fd]

    @property
    def shared_memory(self) -> np.ndarray | None:
        return None if self._block.fd is None else self._block.memory

    def copy_to_final(self, row: int) -> int:
        """Returns the final row."""
        final = FINAL * self.num_envs + row % self.num_envs
        for target, source in zip(self.bytes_of(final), self.bytes_of(row)):
            target[:] = source
        for array in self.objects.values():
            array[final] = array[row]
        return final

    def bytes_of(self, row: int) -> list[memoryview]:
        """A view of each of its parts."""
        if row not in self._row_views:
            self._row_views[row] = [part[row].data for part in self.parts]
        return self._row_views[row]

    def export(self, rows: Index) -> bytes:
        """The numbers in these rows."""
        return b"".join([part[rows].data for part in self.parts])

    def load(self, rows: Index, count: int, data: bytes) -> None:
        """Take in what `export` gave for buffers with the same columns."""
        offset = 0
        for part in self.parts:
            part[rows] = np.ndarray((count, part.shape[1]), np.uint8, data, offset)
            offset += count * part.shape[1]

    def load_rows(self, rows: np.ndarray, data: bytes) -> None:
        """Likewise, but each row's parts lie together."""
        whole = np.frombuffer(data, np.uint8).reshape(len(rows), sum(part.shape[1] for part in self.parts))
        offset = 0
        for part in self.parts:
            part[rows] = whole[:, offset : offset + part.shape[1]]
            offset += part.shape[1]

    def offset_of(self, part: int) -> int:
        """In the block's file."""
        return self.parts[part].ctypes.data - self._block.memory.ctypes.data

    def objects_in(self, row: int) -> dict[str, Any]:
        return {name: array[row : row + 1].tolist()[0] for name, array in self.objects.items()}

    def copy_rows(self, rows: Index, source: Buffers, source_rows: Index) -> None:
        """From buffers with the same columns."""
        for target, part in zip(
            [*self.parts, *self.objects.values()], [*source.parts, *source.objects.values()]
        ):
            target[rows] = part[source_rows]

    def load_objects(self, row: int, values: Mapping[str, Any]) -> None:
        for name, array in self.objects.items():
            array[row] = 0
            if array.ndim == 1:
                array[row] = values.get(name, 0)
            elif name in values:
                array[row, : len(values[name])] = np.array(values[name], object)

    def copy_from(self, other: Buffers, rows: Index) -> None:
        """Copy rows from buffers with fewer columns or agent slots. The rest of each row is left empty."""
        _copy_columns(other.arrays, self.arrays, rows)

    def copy_actions_from(self, other: Buffers) -> None:
        _copy_columns(other.actions, self.actions, slice(None))


def _copy_columns(sources: dict[str, np.ndarray], targets: dict[str, np.ndarray], rows: Index) -> None:
    for name, target in targets.items():
        source = sources.get(name)
        if source is not None and source.shape == target.shape:
            target[rows] = source[rows]
            continue
        target[rows] = 0
        if source is not None:
            target[rows, : source.shape[1]] = source[rows]
