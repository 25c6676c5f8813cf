"""The rows of a rollout that the workers play: buffers with a row for each step and env.

A row's place is `step * num_envs + env`, as in a `Trajectory`, with envs counted from its first.
Step 0 has the rows that the rollout began from.
"""

from __future__ import annotations

import marshal
import os
import weakref
from typing import Any, NamedTuple

import numpy as np

from vecenv.data import tapes
from vecenv.data.buffers import FINAL, HAS_PAYLOAD, PAYLOAD_SENT, Buffers, Columns, buffers_size
from vecenv.pool.batch import Batch
from vecenv.pool.rows import Rows
from vecenv.system.trees import system

_LARGE = 1024  # bytes in a row
_MOST_USES = 32  # each leaves some more pages of final rows behind
_tables: weakref.WeakSet[RowTable] = weakref.WeakSet()


def _retire_tables() -> None:
    """A fork may go on reading what this process has let go of."""
    for table in list(_tables):
        table.uses = _MOST_USES


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_retire_tables)


def large_columns(buffers: Buffers) -> dict[str, int]:
    """Each one's place among the parts of a row."""
    return {
        name: place
        for place, name in enumerate(buffers.part_names)
        if name and buffers.parts[place].shape[1] > _LARGE
    }


class SavedRow(NamedTuple):
    """A copy of one row."""

    columns: Columns
    data: bytes
    objects: dict[str, Any]

    @classmethod
    def of(cls, buffers: Buffers, row: int) -> SavedRow:
        return cls(buffers.columns, buffers.export(slice(row, row + 1)), buffers.objects_in(row))


class RowTable:
    """A `Batch` reads it as it does the pool's `Rows`."""

    def __init__(self, rows: Rows, steps: int, env_ids: range, may_share: bool = False) -> None:
        """If it `may_share`, its columns never grow, and workers write the large ones straight into its file."""
        self.signatures = rows.signatures
        self.same_step = rows.same_step
        self.steps = steps
        self.num_envs = len(env_ids)
        self.first_env = env_ids.start
        self.payloads: dict[int, dict[str, Any]] = {}  # by place
        self._rows = rows
        self._size = (steps + 1) * self.num_envs
        self._large = large_columns(rows.buffers) if may_share else {}
        self.buffers = Buffers(rows.buffers.columns, self._size, shared=bool(self._large))
        self.direct = {place: self.buffers.offset_of(place) for place in self._large.values()}
        self.uses = 0
        self._lent: list[weakref.ref[np.ndarray]] = []
        _tables.add(self)

    def can_serve_again(self, steps: int) -> bool:
        """Fresh pages take longer to fault in than to fill."""
        is_alike = steps == self.steps and self.buffers.columns is self._rows.buffers.columns
        return is_alike and self.uses < _MOST_USES and all(lent() is None for lent in self._lent)

    def begin(self, first_rows: Batch) -> None:
        self.uses += 1
        self._lent.clear()
        self.put_batch(0, first_rows)

    def _lend(self, memory: memoryview, like: np.ndarray, offset: int) -> np.ndarray:
        base = np.frombuffer(memory, np.uint8)  # NumPy makes this one the base of all further views
        self._lent.append(weakref.ref(base))
        return base[offset : offset + like.nbytes].view(like.dtype).reshape(like.shape)

    def payload(self, row: int, flags: int) -> dict[str, Any]:
        return self.payloads[row]

    def batch(self, first_step: int, end_step: int) -> Batch:
        places = np.arange(first_step * self.num_envs, end_step * self.num_envs, dtype=np.int64)
        batch = Batch.of_slot(self, places, 0)
        batch.env_ids = self.envs_at(places)
        batch.read()
        return batch

    def envs_at(self, places: Any) -> Any:
        return places % self.num_envs + self.first_env

    def places(self, first_step: int, steps: int, env_ids: range) -> np.ndarray:
        starts = np.arange(first_step, first_step + steps) * self.num_envs - self.first_env
        return (starts[:, None] + np.arange(env_ids.start, env_ids.stop)).ravel()

    def column_twice(self, name: str, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
        """Two arrays of all its rows, each the caller's own. Nothing may be written in the table afterwards."""
        column = self.buffers.arrays[name][: self._size]
        if column.dtype != dtype or column[:1].nbytes <= _LARGE:
            first = column.astype(dtype)
            return first, first.copy()
        if name not in self._large:
            return self._lend(column.data.cast("B"), column, 0), column.copy()
        # Each maps the file copy-on-write, so nothing is copied unless the caller writes there.
        path = f"/proc/{os.getpid()}/fd/{self.buffers.descriptors[0]}"
        offset = self.direct[self._large[name]]
        mappings = [system.map_privately(path, 0, offset + column.nbytes) for _ in range(2)]
        return self._lend(mappings[0], column, offset), self._lend(mappings[1], column, offset)

    # Filling it

    def _follow_growth(self) -> None:
        columns = self._rows.buffers.columns
        if columns is not self.buffers.columns:
            old = self.buffers
            self.buffers = Buffers(columns, self._size)
            self.buffers.copy_from(old, slice(None))

    def put_batch(self, step: int, batch: Batch) -> None:
        """Rows that have come through the pool's buffers."""
        self._follow_growth()
        source = self._rows.buffers
        start = step * self.num_envs - self.first_env
        self.buffers.copy_rows(batch.selection.array + start, source, batch.rows)
        if batch.has_finals:
            places = batch.selection.array[batch.finals] + start + FINAL * self._size
            self.buffers.copy_rows(places, source, batch.final_rows)
        for row, payload in batch.payloads.items():
            self.payloads[self._place_of(row, step)] = dict(payload)

    def _place_of(self, row: int, step: int) -> int:
        slot, env = divmod(row, self._rows.buffers.num_envs)
        return step * self.num_envs + env - self.first_env + (slot == FINAL) * FINAL * self._size

    def put_tape(
        self, tape: tapes.Tape, step: int, env_ids: range, columns: Columns
    ) -> dict[int, dict[str, Any]]:
        """The finished steps of one that began from this step, under these columns. Returns their payloads."""
        self._follow_growth()
        is_current = columns is self.buffers.columns
        target = self.buffers if is_current else Buffers(columns, self._size)
        count = len(tape.rows)
        taped = [part for place, part in enumerate(target.parts) if place not in self.direct]
        pieces = tapes.side_by_side(tape.rows, [part.shape[1] * len(env_ids) for part in taped])
        for part, piece in zip(taped, pieces):
            by_step = part[: self._size].reshape(self.steps + 1, -1)
            width = part.shape[1]
            start = (env_ids.start - self.first_env) * width
            by_step[step + 1 : step + 1 + count, start : start + len(env_ids) * width] = piece
        finals = {step + 1 + i: one for i, one in tape.finals.items() if i < count}
        ended = [one * self.num_envs + env for one, own in finals.items() for env in own.env_ids]
        final_places = np.array(ended, np.int64) - self.first_env + FINAL * self._size
        target.load_rows(final_places, b"".join(one.rows for one in finals.values()))
        if not is_current:
            self.buffers.copy_from(
                target, np.concatenate([self.places(step + 1, count, env_ids), final_places])
            )
        by_step_and_row = [(step + 1 + i, own) for i, own in tape.payloads.items()]
        by_step_and_row += [(one, own.payloads) for one, own in finals.items() if own.payloads]
        payloads = {
            self._place_of(row, one): marshal.loads(data)
            for one, own in by_step_and_row
            for row, data in own.items()
        }
        for place, payload in payloads.items() if self.buffers.objects else ():
            self.buffers.load_objects(place, payload.get("objects", {}))
        self.payloads.update(payloads)
        return payloads

    def put_row(self, step: int, row: SavedRow) -> None:
        """In a table of one env, without its info."""
        is_current = row.columns is self.buffers.columns
        target = self.buffers if is_current else Buffers(row.columns, self._size)
        target.load(slice(step, step + 1), 1, row.data)
        target.load_objects(step, row.objects)
        target.flags[step] = 0
        if not is_current:
            self.buffers.copy_from(target, slice(step, step + 1))

    def copy_to_pool(self, step: int, env_ids: range, rows: slice) -> None:
        """As those envs' last good rows, whose payloads nobody reads again."""
        start = step * self.num_envs - self.first_env
        buffers = self._rows.buffers
        buffers.copy_rows(rows, self.buffers, slice(start + env_ids.start, start + env_ids.stop))
        buffers.arrays["flags"][rows] &= 0xFF ^ (HAS_PAYLOAD | PAYLOAD_SENT)


def table_size(columns: Columns, steps: int, num_envs: int) -> int:
    """The bytes that are written in a table, besides those of final rows."""
    return buffers_size(columns, (steps + 1) * num_envs) // 3
