"""Nested spaces as flat lists of leaves, and the rule for casting a value to one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from vecenv.errors import BadData

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
OBJECT = np.dtype(object)
_OF_TENSORS = "requires_grad"  # by which one is known without importing torch


@dataclass(frozen=True)
class Leaf:
    """A space that is neither a Dict nor a Tuple. Its dtype is `OBJECT` if it has no fixed shape."""

    label: str
    space: spaces.Space
    dtype: np.dtype
    shape: tuple[int, ...]
    dtype_name: str = field(init=False)  # NumPy works it out in Python each time

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype_name", self.dtype.name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An unpickled dtype is a copy, and would miss the `is` checks."""
        vars(self).update(state, dtype=np.dtype(state["dtype_name"]))


class Tree:
    """Takes values of one space apart into leaves, and puts them together again.

    A Dict's leaves are in the order of its sorted keys, so equal spaces have the same leaves in any env.
    """

    def __init__(self, space: spaces.Space, label: str) -> None:
        self.space = space
        self.label = label
        self.flat = not isinstance(space, spaces.Dict | spaces.Tuple)
        self._layout = _layout_of(space)
        self.leaves = list(_leaves(self._layout, label))

    def split(self, value: Any, *, extra_keys: bool = False) -> list[Any]:
        if self.flat:
            return [value]
        return list(_split(self._layout, value, self.label, extra_keys))

    def join(self, values: Sequence[Any]) -> Any:
        return values[0] if self.flat else _join(self._layout, iter(values))


@dataclass(frozen=True)
class _Layout:
    """A space, with the key or index and the layout of each of its parts, in the order of the leaves."""

    space: spaces.Space
    parts: list[tuple[Any, _Layout]]


def _layout_of(space: spaces.Space) -> _Layout:
    if isinstance(space, spaces.Tuple):
        return _Layout(space, list(enumerate(map(_layout_of, space.spaces))))
    if not isinstance(space, spaces.Dict):
        return _Layout(space, [])
    try:
        keys = sorted(space.spaces)
    except TypeError:  # of several types
        keys = sorted(space.spaces, key=repr)
    return _Layout(space, [(key, _layout_of(space.spaces[key])) for key in keys])


def _leaves(layout: _Layout, label: str) -> Iterator[Leaf]:
    space = layout.space
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in layout.parts:
            yield from _leaves(part, f"{label}[{key!r}]")
    elif isinstance(space, _ARRAY_SPACES):
        # By its code, since an unpickled dtype is a copy and would miss the fast `is` checks.
        yield Leaf(label, space, np.dtype(np.dtype(space.dtype).name), tuple(space.shape or ()))
    else:
        yield Leaf(label, space, OBJECT, ())


def _split(layout: _Layout, value: Any, label: str, extra_keys: bool) -> Iterator[Any]:
    space = layout.space
    if isinstance(space, spaces.Dict):
        if not isinstance(value, Mapping):
            raise BadData(f"{label} must be a dict with keys {list(space.spaces)}, not {_brief(value)}")
        if not extra_keys and (unknown := [key for key in value if key not in space.spaces]):
            raise BadData(f"{label} has the unknown key {unknown[0]!r}; its keys are {list(space.spaces)}")
        for key, part in layout.parts:
            if key not in value:
                raise BadData(f"{label} lacks the key {key!r}")
            yield from _split(part, value[key], f"{label}[{key!r}]", extra_keys)
    elif isinstance(space, spaces.Tuple):
        if length(value) != len(space.spaces):
            raise BadData(f"{label} must be a tuple of {len(space.spaces)} entries, not {_brief(value)}")
        for i, part in layout.parts:
            yield from _split(part, value[i], f"{label}[{i}]", extra_keys)
    else:
        yield value


def _join(layout: _Layout, values: Iterator[Any]) -> Any:
    space = layout.space
    if isinstance(space, spaces.Dict):
        joined = dict.fromkeys(space.spaces)  # in the space's own order
        for key, part in layout.parts:
            joined[key] = _join(part, values)
        return joined
    if isinstance(space, spaces.Tuple):
        return tuple([_join(part, values) for _, part in layout.parts])
    return next(values)


def length(value: Any) -> int | None:
    """The number of entries in a tuple, list or array; `None` for anything else."""
    if isinstance(value, tuple | list) or getattr(value, "ndim", 0) > 0:
        return len(value)
    return None


def _brief(value: Any) -> str:
    count = length(value)
    return f"a {type(value).__name__}" + ("" if count is None else f" of {count}")


def is_tensor(value: Any) -> bool:
    return hasattr(type(value), _OF_TENSORS)


def to_numpy(value: Any) -> Any:
    """A tensor as an array; anything else as it is."""
    if not hasattr(type(value), _OF_TENSORS):
        return value
    try:
        return value.numpy()
    except (RuntimeError, TypeError):  # it has a gradient, or is elsewhere
        pass
    try:
        return value.numpy(force=True)
    except TypeError:  # bfloat16, which NumPy lacks
        return value.float().numpy(force=True)


def as_array(value: Any, label: str) -> np.ndarray:
    try:
        array = np.asarray(to_numpy(value))
    except (ValueError, TypeError, RuntimeError) as error:
        raise BadData(f"{label} is not an array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise BadData(f"{label} must hold real numbers, not {value!r:.80}")
    return array


def cast(value: Any, dtype: np.dtype, shape: tuple[int, ...], label: str) -> np.ndarray:
    """`value` as an array of `dtype`, if that loses nothing but float precision."""
    if type(value) is np.ndarray and value.dtype is dtype and value.shape == shape:
        return value
    array = as_array(value, label)
    if array.shape != shape:
        raise BadData(f"{label} has shape {array.shape}, but its space needs {shape}")
    if array.dtype == dtype:
        return array
    if np.can_cast(array.dtype, dtype):
        return array.astype(dtype)
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
    lost = np.isinf(result) if dtype.kind == "f" else result != array
    if lost.any():
        wrong = array[lost & (result != array)]
        if wrong.size:
            raise BadData(f"{label} holds {wrong.flat[0]}, which its space's {dtype} cannot hold")
    return result


def branches(leaf: Leaf) -> tuple[np.ndarray, np.ndarray] | None:
    """The size and first value of each choice in a discrete leaf; `None` for any other."""
    space = leaf.space
    if isinstance(space, spaces.Discrete):
        return np.array([space.n], np.int64), np.array([space.start], np.int64)
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.astype(np.int64).ravel(), space.start.astype(np.int64).ravel()
    if isinstance(space, spaces.MultiBinary):
        bits = int(np.prod(leaf.shape))
        return np.full(bits, 2, np.int64), np.zeros(bits, np.int64)
    return None


def mask_width(actions: Tree) -> int:
    return sum(int(found[0].sum()) for found in map(branches, actions.leaves) if found is not None)


def mask_order(actions: Tree) -> np.ndarray | None:
    """For each entry of a mask in the space's own order, its place in the order of the leaves.

    `None` if the two orders agree.
    """
    places = []
    width = 0
    for found in map(branches, actions.leaves):
        size = 0 if found is None else int(found[0].sum())
        places.append(range(width, width + size))
        width += size
    order = list(_flattened(actions.join(places)))
    return None if order == sorted(order) else np.array(order)


def _flattened(nest: Any) -> Iterator[int]:
    if isinstance(nest, range):
        yield from nest
        return
    for part in nest.values() if isinstance(nest, dict) else nest:
        yield from _flattened(part)
