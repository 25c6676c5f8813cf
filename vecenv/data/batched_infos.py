"""The infos of vector envs, which are batches already: packed by each worker, and joined by the trainer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from vecenv.data import infos, pickling
from vecenv.data.spaces import to_numpy
from vecenv.errors import BadData

# For each key: its name, and a dtype with a shape, or `None` with a layout.
Layout = tuple[tuple[str, Any, Any], ...]
# The number of envs; and a layout with the bytes of each of its arrays, or `None` with a pickle. Right after
# a simulator's own code, pickling a few arrays takes as long as all the rest of a step's handling.
Packed = tuple[int, Layout | None, Any]
# Where an info has an episode's last observation: in Gymnasium, in ManiSkill, and in Stable-Baselines3.
FINAL_OBS_KEYS = "final_obs", "final_observation", "terminal_observation"
_NUMBERS = int, float, np.number, np.bool_
_CODES = {np.dtype(code): np.dtype(code).str for code in "?bhilqBHILQefd"}


def as_dict(info: Any, count: int) -> Mapping[Any, Any]:
    """A vector env's info in Gymnasium's format. Some give a list of dicts instead."""
    if type(info) is dict or isinstance(info, Mapping):
        return info
    if info is None:
        return {}
    listed = isinstance(info, list | tuple) or (isinstance(info, np.ndarray) and info.ndim == 1)
    if not (listed and all(entry is None or isinstance(entry, Mapping) for entry in info)):
        raise BadData(f"a vector env's info must be a dict or a list of dicts, not {info!r:.80}")
    entries = [_on_the_host(entry or {}) for entry in info]
    if len(entries) == count:
        return infos.batch([infos.pack(_with_final_obs(entry)) for entry in entries])
    # PufferLib's logs do not say which env they are of, so each value holds for all.
    logs: dict[Any, list[Any]] = {}
    for entry in entries:
        for key, value in entry.items():
            logs.setdefault(key, []).append(value)
    return {key: _for_all(values, count) for key, values in logs.items()}


def _with_final_obs(info: dict[Any, Any]) -> dict[Any, Any]:
    """Only under that name is a last observation kept whole in a batch."""
    return {"final_obs" if key in FINAL_OBS_KEYS else key: value for key, value in info.items()}


def _for_all(values: list[Any], count: int) -> np.ndarray:
    """One value as it is, and several as a list."""
    if len(values) == 1 and isinstance(values[0], _NUMBERS):
        return np.full(count, values[0])
    value = values[0] if len(values) == 1 else values
    return infos.objects(dict.fromkeys(range(count), value), count)


def pack(count: int, info: Mapping[Any, Any]) -> Packed:
    columns: list[bytes] = []
    if layout := _layout_of(info, count, columns):
        return count, layout, columns
    try:
        return count, None, pickling.dumps(_on_the_host(info))
    except Exception as error:
        raise BadData(f"{pickling.culprit(info, 'info')} cannot be pickled: {error}") from None


def _layout_of(info: Mapping[Any, Any], count: int, columns: list[bytes]) -> Layout | None:
    """`None` unless all values are numbers for each env. Those are added to `columns`."""
    layout: list[tuple[str, Any, Any]] = []
    for key, value in info.items():
        if type(key) is not str:
            return None
        if type(value) is np.ndarray and value.dtype in _CODES and value.shape[:1] == (count,):
            layout.append((key, _CODES[value.dtype], value.shape[1:]))
            columns.append(value.tobytes())
        elif type(value) is dict and (inner := _layout_of(value, count, columns)):
            layout.append((key, None, inner))
        else:
            return None
    return tuple(layout)


@functools.lru_cache(maxsize=64)
def _reader(layout: Layout, count: int) -> Callable[[Iterator[bytearray]], dict[Any, Any]]:
    """A function from the layout's columns to its info, in which every key has a mask."""
    given = {key: None for key, _, _ in layout}
    masks = [f"_{key}" for key, _, has in _entries(given) if has is True]
    everyone = np.ones(count, bool)
    fields: list[tuple[str, Any, Any]] = [
        (key, (count, *rest), np.dtype(dtype)) if dtype else (key, None, _reader(rest, count))
        for key, dtype, rest in layout
    ]

    def read(columns: Iterator[bytearray]) -> dict[Any, Any]:
        info: dict[Any, Any] = {mask: everyone.copy() for mask in masks}
        for key, shape, kind in fields:
            info[key] = np.ndarray(shape, kind, next(columns)) if shape else kind(columns)
        return info

    return read


def unpack(packed: Packed) -> dict[Any, Any]:
    count, layout, data = packed
    return pickling.loads(data, "info") if layout is None else _reader(layout, count)(map(bytearray, data))


def merge(parts: list[tuple[int, Packed]], count: int) -> dict[Any, Any]:
    """In Gymnasium's format, from the infos that begin at these positions."""
    counts, layouts, data = zip(*[packed for _, packed in parts]) if parts else ((), (None,), ())
    if layouts[0] is not None and layouts.count(layouts[0]) == len(parts) and sum(counts) == count:
        return _reader(layouts[0], count)(map(bytearray().join, zip(*data)))
    return _join([(slice(start, start + packed[0]), unpack(packed)) for start, packed in parts], count)


def _on_the_host(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _on_the_host(part) for key, part in value.items()}
    return to_numpy(value)


def _entries(info: Mapping[Any, Any]) -> Iterator[tuple[Any, Any, Any]]:
    """Each key, its values, and its mask. Without one, every env has the key."""
    for key, values in info.items():
        if not (isinstance(key, str) and key.startswith("_") and key[1:] in info):
            yield key, values, info.get(f"_{key}", True)


def _by_env(values: Any, count: int) -> np.ndarray:
    """What has no entry for each env holds for all of them."""
    if isinstance(values, np.ndarray) and values.shape[:1] == (count,):
        return values
    if isinstance(values, _NUMBERS) or (isinstance(values, np.ndarray) and not values.ndim):
        return np.full(count, values)
    each = values if isinstance(values, list | tuple) and len(values) == count else [values] * count
    return infos.objects(dict(enumerate(each)), count)


def summary_of(info: Mapping[Any, Any], position: int, count: int) -> dict[Any, Any]:
    """Of one env's part."""
    own = {}
    for key, values, has in _entries(info):
        if has is True or has[position]:
            nested = isinstance(values, Mapping)
            own[key] = (
                summary_of(values, position, count) if nested else _by_env(to_numpy(values), count)[position]
            )
    return infos.summary(own)


def _join(parts: list[tuple[slice, Any]], count: int) -> dict[Any, Any]:
    columns: dict[Any, list[tuple[slice, Any]]] = {}
    masks: dict[Any, np.ndarray] = {}
    for rows, info in parts:
        for key, values, has in _entries(info):
            if key not in columns:
                columns[key], masks[key] = [], np.zeros(count, bool)
            columns[key].append((rows, values))
            masks[key][rows] = has
    result: dict[Any, Any] = {}
    for key, column in columns.items():
        nested = all(isinstance(values, dict) for _, values in column)
        result[key], result[f"_{key}"] = (_join if nested else _join_arrays)(column, count), masks[key]
    return result


def _join_arrays(parts: list[tuple[slice, Any]], count: int) -> np.ndarray:
    arrays = [_by_env(values, rows.stop - rows.start) for rows, values in parts]
    shape = arrays[0].shape[1:]
    if not all(array.dtype.kind in "biuf" and array.shape[1:] == shape for array in arrays):
        each = {
            rows.start + i: value for (rows, _), array in zip(parts, arrays) for i, value in enumerate(array)
        }
        return infos.objects(each, count)
    joined = np.zeros((count, *shape), np.result_type(*arrays))
    for (rows, _), array in zip(parts, arrays):
        joined[rows] = array
    return joined
