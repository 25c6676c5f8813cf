"""Infos: packed by workers, and batched in Gymnasium's format by the trainer."""

from __future__ import annotations

import functools
import hashlib
import pickle
import struct
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from vecenv.data import pickling
from vecenv.data.spaces import to_numpy
from vecenv.errors import BadData

# A signature that names keys and types, with the values as a struct; or None, with pickles.
Packed = tuple[bytes | None, Any]
# For a batch of like infos: its keys, each followed by its mask's, and for each an array and its dtype.
Columns = tuple[list[str], list[np.ndarray], list[np.dtype]]
# Of an episode: the pickled `summary` of its last info, its game's score or else NaN, whether that game is over, and
# each agent's return, pickled.
Ending = tuple[bytes, float, bool, bytes | None]

# A small record can travel in its env's row instead: one column has its number, and one its bytes.
INFO_KIND, INFO_DATA, INFO_SLOTS = "info#kind", "info#data", 16

# Every number takes eight bytes, and is narrowed again to its own type.
_FLOATS = float, np.float64, np.float32, np.float16
_INTS = int, bool, np.int64, np.int32, np.int16, np.int8, np.uint64, np.uint32, np.uint16, np.uint8
_CODES: dict[type, str] = {**dict.fromkeys(_FLOATS, "d"), **dict.fromkeys(_INTS, "q")}
_NUMBERS = (int, float, np.number, np.bool_)
_DEEPEST = 8  # an info may contain itself
_MOST_KEYS = 1024
_LARGEST_ARRAY = 256  # entries, in a summary
_COUNT_BITS = 5
_astype = np.ndarray.astype


class Record:
    """How a flat dict of numbers, with these keys and types, is laid out as bytes."""

    def __init__(self, keys: tuple[str, ...], types: tuple[type, ...]) -> None:
        self.keys = keys
        self.types = types
        self.signature = pickle.dumps((keys, types))
        # Every worker arrives at the same one, and it is never zero. Its lowest bits count the keys.
        digest = int.from_bytes(hashlib.sha256(repr((keys, types)).encode()).digest()[:7], "little")
        self.number = (digest + 1 << _COUNT_BITS) + min(len(keys), INFO_SLOTS)
        self.codes = "".join(_CODES[kind] for kind in types)
        self.struct = struct.Struct("<" + self.codes)
        self._names = [name for key in keys for name in (key, f"_{key}")]
        self._dtypes = [np.dtype(one) for kind in types for one in (kind, bool)]

    def columns(self, rows: np.ndarray) -> Columns:
        """Views of the values in `rows`, and masks that are true for all."""
        arrays = []
        everyone = np.ones(len(rows), bool)
        for place, code in enumerate(self.codes):
            arrays += [rows[:, place].view(code), everyone]
        return self._names, arrays, self._dtypes


def count_of_keys(numbers: Any) -> Any:
    """Of the records with these numbers."""
    return numbers & (1 << _COUNT_BITS) - 1


@functools.lru_cache(maxsize=256)
def _record_for(keys: tuple[Any, ...], types: tuple[type, ...]) -> Record | None:
    plain = all(type(key) is str and key != "final_obs" for key in keys)
    return Record(keys, types) if plain and all(kind in _CODES for kind in types) else None


@functools.lru_cache(maxsize=256)
def record_of(signature: bytes) -> Record:
    return Record(*pickle.loads(signature))


def record_for(info: dict[Any, Any]) -> Record | None:
    return _record_for(tuple(info), tuple(map(type, info.values())))


def pack(info: Any) -> Packed:
    """A snapshot of `info`, which the env is free to change afterwards."""
    if type(info) is dict:
        if (record := record_for(info)) is not None:
            try:
                return record.signature, record.struct.pack(*info.values())
            except struct.error:  # an int beyond 64 bits
                pass
    elif not isinstance(info, Mapping):
        raise BadData(f"info must be a dict, not a {type(info).__name__}")
    try:
        if type(info) is dict and all(type(key) in (str, int) for key in info):
            # One by one, so that a value which the trainer cannot read can be named.
            return None, {key: _pickle_entry(value) for key, value in info.items()}
        return None, pickling.dumps(info)
    except Exception as error:
        raise BadData(f"{pickling.culprit(info, 'info')} cannot be pickled: {error}") from None


def _pickle_entry(value: Any) -> bytes:
    """PettingZoo's infos hold an empty dict for each agent, which needs no pickle."""
    return b"" if type(value) is dict and not value else pickling.dumps(value)


def unpack(packed: Packed | None) -> dict[Any, Any]:
    if packed is None:
        return {}
    signature, data = packed
    if type(data) is dict:
        return {key: pickling.loads(value, f"info[{key!r}]") if value else {} for key, value in data.items()}
    if signature is None:
        return pickling.loads(data, "info")
    record = record_of(signature)
    return {key: kind(x) for key, kind, x in zip(record.keys, record.types, record.struct.unpack(data))}


def summary(info: Any, depth: int = _DEEPEST) -> dict[Any, Any]:
    """The numbers, strings and small arrays in an info, nested ones too. No class of the env's is among them."""
    found = {}
    for key, value in info.items() if depth and isinstance(info, Mapping) else ():
        kept = (summary(value, depth - 1) or None) if isinstance(value, Mapping) else _small(to_numpy(value))
        if kept is not None:
            found[int(key) if isinstance(key, int | np.integer) else str(key)] = kept
    return found


def _small(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.ndim:
        is_small = value.dtype.kind in "biufU" and value.size <= _LARGEST_ARRAY
        return np.array(value) if is_small else None
    if isinstance(value, list | tuple) and len(value) <= _LARGEST_ARRAY:
        entries = [_scalar(entry) for entry in value]
        return None if None in entries else entries
    return _scalar(value)


def _scalar(value: Any) -> Any:
    """As one of Python's own types."""
    if isinstance(value, np.generic | np.ndarray) and not value.ndim and value.dtype.kind in "biuf":
        return float(value) if value.dtype.kind == "f" else value.item()
    if isinstance(value, str):
        return "".join(value)
    return next((kind(value) for kind in (bool, int, float) if isinstance(value, kind)), None)


def batch(rows: list[Packed | None]) -> dict[Any, Any]:
    """One array and one `_key` mask for each key, at each level of nesting."""
    if None not in rows:
        signatures, data = zip(*rows)
        if signatures[0] is not None and signatures.count(signatures[0]) == len(rows):
            table = np.frombuffer(b"".join(data), np.int64).reshape(len(rows), -1)
            return from_columns(record_of(signatures[0]).columns(table))
    return _merge({row: unpack(packed) for row, packed in enumerate(rows) if packed}, len(rows))


def from_columns(columns: Columns) -> dict[Any, Any]:
    """The batch of infos that all have the same keys and types."""
    names, arrays, dtypes = columns
    return dict(zip(names, map(_astype, arrays, dtypes)))


def _merge(infos: dict[int, Any], count: int) -> dict[Any, Any]:
    columns: dict[Any, dict[int, Any]] = {}
    for row, info in infos.items():
        for key, value in info.items():
            columns.setdefault(key, {})[row] = value
    result: dict[Any, Any] = {}
    for key, values in columns.items():
        if key == "final_obs":
            result[key] = objects(values, count)
        elif all(isinstance(value, dict) for value in values.values()):
            result[key] = _merge(values, count)
        else:
            result[key] = _column(values, count)
        result[f"_{key}"] = mask(values, count)
    return result


def learn_keys(known: dict[Any, Any], batched: dict[Any, Any]) -> None:
    """Add to `known` an empty column for each of the batch's. An env may invent keys without end."""
    for key, value in batched.items():
        if key not in known and len(known) < _MOST_KEYS:
            known[key] = {} if isinstance(value, dict) else value[:0].copy()
        if isinstance(value, dict) and isinstance(known.get(key), dict):
            learn_keys(known[key], value)


def add_masked(batched: dict[Any, Any], known: dict[Any, Any], count: int) -> None:
    """Give a batch those of the known keys that it lacks. Masks are among them, and so come out false."""
    for key, like in known.items():
        if isinstance(like, dict):
            if isinstance(part := batched.setdefault(key, {}), dict):
                add_masked(part, like, count)
        elif key not in batched:
            batched[key] = np.full((count, *like.shape[1:]), None if like.dtype == object else 0, like.dtype)


def mask(rows: Iterable[int], count: int) -> np.ndarray:
    array = np.zeros(count, bool)
    for row in rows:
        array[row] = True
    return array


def objects(values: Mapping[int, Any], count: int) -> np.ndarray:
    array = np.empty(count, object)
    for row, value in values.items():
        array[row] = value
    return array


def _column(values: dict[int, Any], count: int) -> np.ndarray:
    """Typed by the first value, as Gymnasium does, but widened where that would change a later one."""
    first = next(iter(values.values()))
    if not (type(first) in (int, float, bool) or isinstance(first, np.number | np.ndarray)):
        return objects(values, count)
    if not all(isinstance(value, (*_NUMBERS, np.ndarray)) for value in values.values()):
        return objects(values, count)
    arrays = [np.asarray(value) for value in values.values()]
    huge = isinstance(first, int) and arrays[0].dtype == object
    if huge or any(array.shape != arrays[0].shape for array in arrays):
        return objects(values, count)
    dtypes = {array.dtype for array in arrays}
    dtype = arrays[0].dtype
    if len(dtypes) > 1:
        if any(other.kind not in "biuf" for other in dtypes):
            return objects(values, count)
        for dtype in (arrays[0].dtype, np.result_type(*dtypes)):
            if all(_survives(array, dtype) for array in arrays):
                break
        else:
            return objects(values, count)
    column = np.zeros((count, *arrays[0].shape), dtype)
    column[list(values)] = arrays
    return column


def _survives(array: np.ndarray, dtype: np.dtype) -> bool:
    with np.errstate(all="ignore"):
        there = array.astype(dtype)
        back = there.astype(array.dtype)
    return bool((((back == array) & (there == array)) | ((there != there) & (array != array))).all())


def agent_returns_in(ending: Ending) -> dict[Any, float]:
    return {} if ending[3] is None else pickle.loads(ending[3])
