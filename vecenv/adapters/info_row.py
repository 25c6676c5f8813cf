"""Putting an info that is a small, flat dict of numbers in its env's row."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from vecenv.data.buffers import VIEW, Column, Columns
from vecenv.data.infos import INFO_DATA, INFO_KIND, INFO_SLOTS, record_for

if TYPE_CHECKING:
    from vecenv.adapters.row_writer import RowWriter

COLUMNS: Columns = {
    INFO_KIND: Column(VIEW, "int64", on_crash=0),
    INFO_DATA: Column(VIEW, "int64", (INFO_SLOTS,)),
}


class InfoRow:
    def __init__(self, writer: RowWriter, index: int) -> None:
        self._writer, self._index = writer, index
        # The kind of the latest info: its number, and each key with its type, code and place.
        self._number = 0
        self._slots: list[tuple[str, type, str, int]] = []

    def write(self, info: Any) -> Any:
        """Returns any info that has to travel in the reply instead."""
        cells = self._writer.cells
        if type(info) is dict:
            # Right after an env's own code, this loop is quicker than `struct`, which would run cold.
            try:
                for key, kind, code, place in self._slots:
                    value = info.get(key)
                    if type(value) is not kind:
                        break
                    cells[code][place] = value
                else:
                    if len(info) == len(self._slots):
                        cells[INFO_KIND][self._index] = self._number
                        return None
            except ValueError:  # an int beyond 64 bits
                pass
            if info and self._learn(info):
                return self.write(info)
        cells[INFO_KIND][self._index] = 0
        return info

    def _learn(self, info: dict[Any, Any]) -> bool:
        """Whether `info` is of another kind that fits."""
        record = record_for(info)
        if record is None or record.number == self._number or not self._writer.admits(record):
            return False
        places = range(self._index * INFO_SLOTS, (self._index + 1) * INFO_SLOTS)
        self._number, self._slots = record.number, list(zip(record.keys, record.types, record.codes, places))
        return True
