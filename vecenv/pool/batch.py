"""The finished rows of some envs, from which the public classes build their results."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import numpy as np

from vecenv.data import infos, pickling
from vecenv.data.buffers import ENDED, HAS_PAYLOAD, HAS_RECORD, Index
from vecenv.data.infos import INFO_DATA, INFO_KIND, Packed
from vecenv.errors import Unreadable
from vecenv.pool.rows import Rows
from vecenv.pool.states import Selection


def _table_of(bit: int) -> bytes:
    """For `bytes.translate`: from flags to a bool."""
    return bytes(bool(flags & bit) for flags in range(256))


_ENDED, _HAS_PAYLOAD, _HAS_RECORD = map(_table_of, (ENDED, HAS_PAYLOAD, HAS_RECORD))
_BOOL = np.dtype(bool)
_MOST_VIEWS = 64


class Batch:
    """Valid until the pool is next used. A position counts along `selection`; a row is in the buffers."""

    # What a batch has if none of its rows has a flag.
    has_infos = has_endings = False
    ended: np.ndarray  # a mask, if it has endings
    finals: np.ndarray | None = None  # the positions of envs that were reset in this step, if any
    final_rows: np.ndarray
    final_flags = b""
    payloads: dict[int, dict[str, Any]] = {}  # by row, final ones too
    episodes: list[tuple[float, int]] = []

    def __init__(self, source: Rows, selection: Selection, rows: Index, only: Container[int] | None = None):
        """Envs that are not in `only` show their latest observations, and nothing else."""
        self.selection, self.rows, self._source = selection, rows, source
        self.arrays = source.buffers.arrays
        self.flags = self.arrays["flags"][rows].tobytes()
        if only is not None:
            self.flags = bytes(
                flags if env in only else 0 for env, flags in zip(selection.env_ids, self.flags)
            )
        if self.flags != selection.zeros:
            self._follow_flags()

    def _follow_flags(self) -> None:
        arrays, ended = self.arrays, self.flags.translate(_ENDED)
        self.has_infos = ended != self.flags
        if 1 in ended:
            self.has_endings, self.ended = True, np.frombuffer(ended, _BOOL)
            positions = self.ended.nonzero()[0]
            if self._source.same_step:
                rows = self.final_rows = self.selection.final_rows[positions]
                self.finals, self.final_flags = positions, arrays["flags"][rows].tobytes()
            else:
                rows = self.row_array()[positions]
            episodes = zip(arrays["episode_return"][rows].tolist(), arrays["episode_length"][rows].tolist())
            self.episodes = [episode for episode in episodes if episode[1]]
        if 1 in (self.flags + self.final_flags).translate(_HAS_PAYLOAD):
            self.payloads = {
                row: self._source.payload(row, flags)
                for _, row, flags in self._all_rows()
                if flags & HAS_PAYLOAD
            }
            for payload in self.payloads.values():
                if "episodes" in payload:
                    self.episodes = self.episodes + payload["episodes"]

    def row_array(self) -> np.ndarray:
        return np.arange(self.rows.start, self.rows.stop) if isinstance(self.rows, slice) else self.rows

    def rows_before_resets(self) -> np.ndarray:
        rows = self.row_array().copy()
        if self.finals is not None:
            rows[self.finals] = self.final_rows
        return rows

    def _own_rows(self) -> list[tuple[int, int, int]]:
        """The position, row and flags of each env."""
        return list(zip(range(self.selection.count), self.row_array().tolist(), self.flags))

    def last_steps(self) -> list[tuple[int, int, int]]:
        """The position, final row and its flags, of each env that was reset in this step."""
        if self.finals is None:
            return []
        return list(zip(self.finals.tolist(), self.final_rows.tolist(), self.final_flags))

    def _all_rows(self) -> list[tuple[int, int, int]]:
        return self._own_rows() + self.last_steps()

    def _packed_info(self, row: int, flags: int) -> Packed | None:
        if flags & HAS_RECORD:
            signature = self._source.signatures[self.arrays[INFO_KIND].item(row)]
            return signature, self.arrays[INFO_DATA][row, : len(infos.record_of(signature).keys)].tobytes()
        return self.payloads[row].get("info") if flags & HAS_PAYLOAD else None

    def info_of(self, row: int, flags: int) -> dict[Any, Any]:
        return infos.unpack(self._packed_info(row, flags))

    def info_dicts(self, before_resets: bool = False) -> list[dict[Any, Any]]:
        entries = self._own_rows()
        for entry in self.last_steps() if before_resets else ():
            entries[entry[0]] = entry
        return [self.info_of(row, flags) for _, row, flags in entries]

    def merged_infos(self) -> dict[Any, Any]:
        """In Gymnasium's format."""
        records, count = self.flags.translate(_HAS_RECORD), self.selection.count
        if not self.has_infos:
            return {}
        if 0 not in records:
            kinds = self.arrays[INFO_KIND][self.rows].tobytes()
            if kinds == kinds[:8] * count:
                return infos.from_columns(self._info_columns(kinds[:8]), self.rows, count)
        return infos.batch([self._packed_info(row, flags) for _, row, flags in self._own_rows()])

    def _info_columns(self, kind: bytes) -> infos.Columns:
        views = self._source.buffers.views
        if kind not in views:
            if len(views) >= _MOST_VIEWS:
                views.clear()
            signature = self._source.signatures[np.frombuffer(kind, np.int64).item()]
            views[kind] = infos.record_of(signature).columns(self.arrays[INFO_DATA])
        return views[kind]

    def merged_final_infos(self) -> dict[Any, Any]:
        if not self.final_flags.strip(b"\1"):  # they have ended, and no more
            return {}
        packed: list[Packed | None] = [None] * self.selection.count
        for position, row, flags in self.last_steps():
            packed[position] = self._packed_info(row, flags)
        return infos.batch(packed) if any(packed) else {}

    def find_unreadable(self) -> dict[int, Unreadable]:
        """For each env that has one, the first value that cannot be unpickled here."""
        found: dict[int, Unreadable] = {}
        for position, row, flags in self._all_rows():
            payload = self.payloads.get(row, {})
            pickles = [payload.get("obs"), *payload.get("objects", {}).values()]
            try:
                self.info_of(row, flags)
                for entry in pickles:
                    for data in filter(None, entry if isinstance(entry, list) else [entry]):
                        pickling.loads(data, "an observation")
            except Unreadable as error:
                found.setdefault(self.selection.env_ids[position], error)
        return found
