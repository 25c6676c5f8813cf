"""The finished rows of some envs, from which the public classes build their results."""

from __future__ import annotations

from collections.abc import Container
from typing import Any, Protocol

import numpy as np

from vecenv.data import batched_infos, infos, pickling
from vecenv.data.buffers import ENDED, FINAL, HAS_PAYLOAD, HAS_RECORD, Buffers
from vecenv.data.infos import INFO_DATA, INFO_KIND, Packed
from vecenv.errors import Unreadable
from vecenv.pool.states import Selection, StateChange

_MOST_CACHED = 64
_BATCHED = {"infos", "final_infos"}  # in a payload
_INFOS = {"info", *_BATCHED}
_NO_INFO = bytes([0, ENDED])
_UNKNOWN = b""  # flags, until all that follows from them is in place
# For `bytes.translate`: from a row's flags to whether it has that one.
_ENDED, _HAS_RECORD, _HAS_PAYLOAD = (
    bytes(bool(flags & bit) for flags in range(256)) for bit in (ENDED, HAS_RECORD, HAS_PAYLOAD)
)


def marked(marks: bytes) -> list[int]:
    """The positions that hold a one. Right after a wait, NumPy's search runs cold."""
    positions = []
    position = -1
    while (position := marks.find(1, position + 1)) >= 0:
        positions.append(position)
    return positions


class RowSource(Protocol):
    """Buffers, and what is needed to read them."""

    buffers: Buffers
    signatures: dict[int, bytes]
    same_step: bool

    def payload(self, row: int, flags: int) -> dict[str, Any]: ...


class Batch:
    """A position counts along `selection`, and a row is in the buffers.

    A batch serves again at each `read`, so readers may keep in `cache` their views of the buffers and of
    `outcome_bytes`. That is itself a view where `rows` is a slice, and else a copy that `read` renews.
    """

    def __init__(self, source: RowSource, change: StateChange) -> None:
        buffers = source.buffers
        selection = change.selection
        rows = change.rows
        self.selection = selection
        self.env_ids = selection.array
        self.rows = rows
        self.arrays = buffers.arrays
        self.cache: dict[Any, Any] = {}
        self._columns: dict[bytes, infos.Columns] = {}  # apart from `cache`, since this one is emptied
        self.outcome_type = buffers.outcome_type
        self.outcomes = b""  # every row's, as records of that type
        self.flags = bytes(selection.count)  # a byte for each position
        self.ended = b""  # likewise, unless no row ends an episode
        self.has_infos = False
        self.has_finals = False  # some envs were reset in this step
        self.has_final_infos = False
        self.payloads: dict[int, dict[str, Any]] = {}  # by row, final ones too
        self._batches: list[tuple[int, dict[str, Any]]] = []  # those with a batched env's infos, by position
        self.outcome_bytes = buffers.outcomes[rows]
        self._scattered = None if isinstance(rows, slice) else buffers.outcomes
        self._source = source
        self._all_flags = self.arrays["flags"]
        self._flag_bytes = buffers.flag_bytes
        self._first_final = FINAL * buffers.num_envs
        self._final_flags = buffers.flags[self._first_final :]
        self._near_final_flags = self._final_flags[
            selection.index if isinstance(selection.index, slice) else slice(None)
        ]
        change.batch = self

    @classmethod
    def of_slot(cls, source: RowSource, env_ids: np.ndarray, slot: int) -> Batch:
        """For buffers whose envs have no states."""
        slots = np.full(len(env_ids), slot, np.uint8)
        return cls(source, StateChange(Selection(env_ids), slots, source.buffers.num_envs))

    def read(self, only: Container[int] | None = None) -> None:
        """Look at the rows as they are now. Envs that are not in `only` show their observations alone."""
        outcomes = self.outcome_bytes
        if self._scattered is not None:
            self._scattered.take(self.rows, 0, outcomes, "clip")  # type: ignore[call-overload]
        if only is not None:
            outcomes = outcomes * np.array([[env in only] for env in self.selection.env_ids])
        self.outcomes = outcomes.tobytes()
        flags = self.outcomes[self._flag_bytes]
        # Most often the flags say just what they did the last time: nothing, or that each row has an info.
        if flags != self.flags or self.ended or self.payloads:
            self._follow(flags)

    def _follow(self, flags: bytes) -> None:
        ended = flags.translate(_ENDED)
        self.flags, self.has_infos, self.ended = _UNKNOWN, ended != flags, ended if 1 in ended else b""
        self.has_final_infos, self.payloads, self._batches = False, {}, []
        self.has_finals = resets = bool(self.ended) and self._source.same_step
        # Most envs never leave an info in a final row, which one look at all of them shows.
        if resets and self._near_final_flags.tobytes().translate(None, _NO_INFO):
            final_flags = self._all_flags[self.final_rows].tobytes()
            self.has_final_infos = bool(final_flags.translate(None, _NO_INFO))
        if self.has_infos or self.has_final_infos:
            for position in marked(flags.translate(_HAS_PAYLOAD)):
                self._load_payload(position, self._row_at(position), flags[position])
            for position, row, own in self.last_steps() if self.has_final_infos else ():
                if own & HAS_PAYLOAD:
                    self._load_payload(position, row, own)
            self.has_final_infos = resets if self._batches else self.has_final_infos
            if self.payloads and 1 not in flags.translate(_HAS_RECORD):
                self.has_infos = any(not _INFOS.isdisjoint(payload) for payload in self.payloads.values())
        self.flags = flags

    def _row_at(self, position: int) -> int:
        return self.rows.start + position if isinstance(self.rows, slice) else self.rows.item(position)

    def _load_payload(self, position: int, row: int, flags: int) -> None:
        payload = self.payloads[row] = self._source.payload(row, flags)
        if not _BATCHED.isdisjoint(payload):
            self._batches.append((position, payload))

    @property
    def finals(self) -> np.ndarray:
        """The positions of envs that were reset in this step."""
        return np.frombuffer(self.ended if self.has_finals else b"", bool).nonzero()[0]

    @property
    def final_rows(self) -> np.ndarray:
        return self.selection.array[self.finals] + self._first_final

    def final_rows_by_position(self) -> dict[int, int]:
        """For work that is done env by env anyway."""
        positions = marked(self.ended) if self.has_finals else ()
        env_ids = self.selection.env_ids
        return {position: self._first_final + env_ids[position] for position in positions}

    def records(self) -> np.ndarray:
        """The outcomes, with a field for each column."""
        return np.frombuffer(self.outcomes, self.outcome_type)

    def row_array(self) -> np.ndarray:
        return (
            np.arange(self.rows.start, self.rows.stop) if isinstance(self.rows, slice) else self.rows.copy()
        )

    def rows_before_resets(self) -> np.ndarray:
        rows = self.row_array()
        rows[self.finals] = self.final_rows
        return rows

    def _own_rows(self) -> list[tuple[int, int, int]]:
        """The position, row and flags of each env."""
        return list(zip(range(self.selection.count), self.row_array().tolist(), self.flags))

    def last_steps(self) -> list[tuple[int, int, int]]:
        """The position, final row and its flags, of each env that was reset in this step."""
        rows = self.final_rows_by_position().items()
        return [(position, row, self._final_flags[row - self._first_final]) for position, row in rows]

    def _packed_info(self, row: int, flags: int) -> Packed | None:
        if flags & HAS_RECORD:
            signature = self._source.signatures[self.arrays[INFO_KIND].item(row)]
            return signature, self.arrays[INFO_DATA][row, : len(infos.record_of(signature).keys)].tobytes()
        return self.payloads[row].get("info") if flags & HAS_PAYLOAD else None

    def info_dicts(self, before_resets: bool = False) -> list[dict[Any, Any]]:
        entries = self._own_rows()
        for entry in self.last_steps() if before_resets else ():
            entries[entry[0]] = entry
        return [infos.unpack(self._packed_info(row, flags)) for _, row, flags in entries]

    def merged_infos(self) -> dict[Any, Any]:
        """In Gymnasium's format."""
        if self._batches:
            return self._joined("infos")
        if 0 not in self.flags.translate(_HAS_RECORD):
            kinds = self.arrays[INFO_KIND][self.rows].tobytes()
            if kinds == kinds[:8] * self.selection.count:
                return infos.from_columns(self._columns.get(kinds) or self._info_columns(kinds))
        return infos.batch([self._packed_info(row, flags) for _, row, flags in self._own_rows()])

    def _info_columns(self, kinds: bytes) -> infos.Columns:
        if len(self._columns) >= _MOST_CACHED:
            self._columns.clear()
        record = infos.record_of(self._source.signatures[np.frombuffer(kinds, np.int64).item(0)])
        columns = record.columns(self.arrays[INFO_DATA][self.rows])
        if self._scattered is None:  # so they are views
            self._columns[kinds] = columns
        return columns

    def _joined(self, key: str) -> dict[Any, Any]:
        parts = [(position, payload[key]) for position, payload in self._batches if key in payload]
        return batched_infos.merge(parts, self.selection.count)

    def merged_final_infos(self) -> dict[Any, Any]:
        if self._batches:
            return self._joined("final_infos")
        packed: list[Packed | None] = [None] * self.selection.count
        for position, row, flags in self.last_steps():
            packed[position] = self._packed_info(row, flags)
        return infos.batch(packed)

    def find_unreadable(self) -> dict[int, Unreadable]:
        """For each env that has one, the first value that cannot be unpickled here."""
        found: dict[int, Unreadable] = {}
        for position, row, flags in self._own_rows() + self.last_steps():
            payload = self.payloads.get(row, {})
            try:
                infos.unpack(self._packed_info(row, flags))
                for key in _BATCHED.intersection(payload):
                    batched_infos.unpack(payload[key])
                for entry in [payload.get("obs"), *payload.get("objects", {}).values()]:
                    for data in filter(None, entry if isinstance(entry, list) else [entry]):
                        pickling.loads(data, "an observation")
            except Unreadable as error:
                found.setdefault(self.selection.env_ids[position], error)
        return found
