"""Putting an info that is a small, flat dict of numbers in its env's row."""

from __future__ import annotations

from typing import Any

from vecenv.adapters.row_writer import RowWriter
from vecenv.data.buffers import HAS_RECORD, VIEW, Column, Columns
from vecenv.data.infos import INFO_DATA, INFO_KIND, INFO_SLOTS, pack, record_for

COLUMNS: Columns = {INFO_KIND: Column(VIEW, "int64"), INFO_DATA: Column(VIEW, "int64", (INFO_SLOTS,))}
# An env may invent keys without end.
_MOST_KINDS = 64


class InfoRow:
    """Writes one env's infos."""

    def __init__(self, writer: RowWriter) -> None:
        self._writer = writer
        # Each env announces for itself: another's message may reach the trainer after this one's commit.
        self._announced: set[int] = set()
        # The kind of the latest info: its number, and each key with its type and code.
        self._number = 0
        self._fields: list[tuple[str, type, str]] = []

    def write(self, info: Any, row: int) -> None:
        """`info` is not empty. One that does not fit the row becomes its payload."""
        if type(info) is dict:
            cells, place = self._writer.cells, row * INFO_SLOTS
            # Right after an env's own code, this loop is quicker than `struct`, which would run cold.
            try:
                for key, kind, code in self._fields:
                    value = info.get(key)
                    if type(value) is not kind:
                        break
                    cells[code][place] = value
                    place += 1
                else:
                    if len(info) == len(self._fields):
                        cells[INFO_KIND][row] = self._number
                        cells["flags"][row] |= HAS_RECORD
                        return
            except ValueError:  # an int beyond 64 bits
                pass
            if self._learn(info):
                self.write(info, row)
                return
        self._writer.add_payload(row, "info", pack(info))

    def _learn(self, info: dict[Any, Any]) -> bool:
        """Whether `info` is of another kind that fits."""
        record = record_for(info)
        if record is None or record.number == self._number or len(record.keys) > INFO_SLOTS:
            return False
        if record.number not in self._announced:
            if len(self._announced) >= _MOST_KINDS:
                return False
            self._announced.add(record.number)
            self._writer.announce(record)
        self._number, self._fields = record.number, list(zip(record.keys, record.types, record.codes))
        return True
