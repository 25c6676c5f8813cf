"""Digests of rows, by which a replay is checked: 32 bits for each row in each column that has a label.

A step pays only for copies of some bytes. Their digests are worked out later, for many rows at once.
Checkpoints and crash files hold digests, so the arithmetic must not change.
"""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vecenv.data.buffers import HAS_PAYLOAD, HAS_RECORD, OUTCOME, VIEW, Buffers, Index
from vecenv.data.infos import INFO_DATA, INFO_KIND, INFO_SLOTS, Packed, count_of_keys

INFO = "info"  # stands among the columns for the info, however it has travelled
_LARGEST_WHOLE = 1024  # bytes
_SAMPLES = 128  # of eight bytes each, from a larger value

Tap = Callable[[], Any]  # gives the bytes that some rows of a column have now


def tap(array: np.ndarray, rows: Index) -> Tap:
    if array.dtype == object:
        return lambda: _checksums(array[rows]).tobytes()
    if not isinstance(rows, slice):
        return lambda: array[rows].tobytes()
    view = array[rows]
    return view.data.tobytes if view.flags.c_contiguous and view.size else view.tobytes


def _checksums(pickles: np.ndarray) -> np.ndarray:
    return np.array([zlib.crc32(data) if data else 0 for data in pickles.flat], np.uint32)


def rows_in(data: bytes, like: np.ndarray, count: int = -1) -> np.ndarray:
    """What taps on that array gave, as rows again."""
    dtype = np.uint32 if like.dtype == object else like.dtype
    return np.frombuffer(data, dtype).reshape(count, *like.shape[1:])


@functools.lru_cache(maxsize=64)
def _weights(count: int) -> np.ndarray:
    """SplitMix64's first numbers, made odd."""
    mixed = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return (mixed ^ (mixed >> np.uint64(31))) | np.uint64(1)


def _digest(values: np.ndarray, shown: np.ndarray | None = None) -> np.ndarray:
    """A multilinear hash of each row. Zeros add nothing to it, so more agent slots leave it as it is."""
    words = np.ascontiguousarray(values).view(f"u{min(values.itemsize, 4)}")
    if shown is not None:
        shown = shown[:, : values.shape[1]]  # a padded env's column has only its own slots
        words = words.reshape(*shown.shape, -1) * shown[..., None]
    words = words.reshape(len(values), -1)
    sums = np.einsum("ij,j->i", words, _weights(words.shape[1]))
    return (sums >> np.uint64(32)).astype(np.uint32)


def _sample(array: np.ndarray, leading: int) -> np.ndarray:
    """A view with evenly spaced pieces of each large value. `leading` counts the axes before the value's own."""
    size = math.prod(array.shape[leading:]) * array.itemsize
    if size <= _LARGEST_WHOLE or array.dtype == object:
        return array
    stride = (size - 8) // (_SAMPLES - 1)
    shape = (*array.shape[:leading], _SAMPLES)
    return np.ndarray(shape, np.uint64, array, 0, (*array.strides[:leading], stride))


class RowDigests:
    """For the rows of one set of buffers."""

    def __init__(self, buffers: Buffers, info_slots: int = INFO_SLOTS) -> None:
        """No info that travels in a row has more than `info_slots` keys."""
        self.buffers = buffers
        arrays = buffers.arrays
        self._columns = {
            name: one for name, one in buffers.columns.items() if one.label and arrays[name].size
        }
        self._info_checksums = np.zeros(len(buffers.outcomes), np.uint32)
        self._sources: dict[str, np.ndarray] = {"": buffers.outcomes, INFO: self._info_checksums}
        for name, column in self._columns.items():
            if column.role == VIEW:
                self._sources[name] = _sample(arrays[name], 2 if column.shown_by else 1)
        if info_slots and INFO_KIND in arrays:
            self._sources[INFO_KIND] = arrays[INFO_KIND]
            self._sources[INFO_DATA] = arrays[INFO_DATA][:, :info_slots]

    @property
    def outcome_names(self) -> list[str]:
        return [name for name, column in self._columns.items() if column.role == OUTCOME]

    def label_of(self, name: str) -> str:
        return self._columns[name].label if name in self._columns else name

    def note_payload(self, row: int, payload: dict[str, Any]) -> None:
        """Before the taps on a row that has one are read."""
        self._info_checksums[row] = _checksum(payload["info"]) if "info" in payload else 0

    def taps(self, rows: Index) -> list[Tap]:
        return [tap(source, rows) for source in self._sources.values()]

    def outcomes_in(self, tapped: Sequence[bytes]) -> np.ndarray:
        return np.frombuffer(tapped[0], self.buffers.outcome_type)

    def of(self, tapped: Sequence[bytes]) -> dict[str, np.ndarray]:
        """`tapped` has, for each tap, what it gave for any number of rows."""
        values = {name: rows_in(data, like) for (name, like), data in zip(self._sources.items(), tapped)}
        outcomes = self.outcomes_in(tapped)
        digests = {}
        for name, column in self._columns.items():
            shown = (
                np.logical_or.reduce([values[one] for one in column.shown_by]) if column.shown_by else None
            )
            digests[name] = _digest(outcomes[name] if column.role == OUTCOME else values[name], shown)
        flags = outcomes["flags"]
        digests[INFO] = values[INFO] * (flags & HAS_PAYLOAD != 0)
        if INFO_KIND in values:
            kinds = values[INFO_KIND] * (flags & HAS_RECORD != 0)
            is_filled = np.arange(values[INFO_DATA].shape[1]) < count_of_keys(kinds)[:, None]
            digests[INFO] ^= _digest(np.column_stack([kinds, values[INFO_DATA] * is_filled]))
        return digests

    def whole(self, row: int) -> dict[str, int]:
        """Checksums of all that one row shows, with no sampling."""
        arrays = self.buffers.arrays
        checksums = {}
        for name, column in self._columns.items():
            if column.role == VIEW:
                value = arrays[name][row : row + 1]
                if column.shown_by:
                    shown = np.logical_or.reduce([arrays[one][row] for one in column.shown_by])
                    value = value[0][shown[: value.shape[1]]]
                data = (_checksums(value) if value.dtype == object else value).tobytes()
                checksums[name] = zlib.crc32(data.rstrip(b"\0"))  # without the slots that are not in use
        return checksums


def _checksum(info: Packed) -> int:
    signature, data = info
    if type(data) is dict:
        return zlib.crc32(b"".join(data.values()), zlib.crc32(ascii(list(data)).encode()))
    return zlib.crc32(data, zlib.crc32(signature or b""))
