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


class Tree:
    """Takes values of one space apart into leaves, and puts them together again."""

    def __init__(self, space: spaces.Space, label: str) -> None:
        self.space = space
        self.label = label
        self.flat = not isinstance(space, spaces.Dict | spaces.Tuple)
        self.leaves = list(_leaves(space, label))

    def split(self, value: Any, *, extra_keys: bool = False) -> list[Any]:
        if self.flat:
            return [value]
        return list(_split(self.space, value, self.label, extra_keys))

    def join(self, values: Sequence[Any]) -> Any:
        return values[0] if self.flat else _join(self.space, iter(values))


def _leaves(space: spaces.Space, label: str) -> Iterator[Leaf]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, part in parts:
            yield from _leaves(part, f"{label}[{key!r}]")
    elif isinstance(space, _ARRAY_SPACES):
        # By its code, since an unpickled dtype is a copy and would miss the fast `is` checks.
        yield Leaf(label, space, np.dtype(np.dtype(space.dtype).name), tuple(space.shape or ()))
    else:
        yield Leaf(label, space, OBJECT, ())


def _split(space: spaces.Space, value: Any, label: str, extra_keys: bool) -> Iterator[Any]:
    if isinstance(space, spaces.Dict):
        if not isinstance(value, Mapping):
            raise BadData(f"{label} must be a dict with keys {list(space.spaces)}, not {_brief(value)}")
        if not extra_keys and (unknown := [key for key in value if key not in space.spaces]):
            raise BadData(f"{label} has the unknown key {unknown[0]!r}; its keys are {list(space.spaces)}")
        for key, part in space.spaces.items():
            if key not in value:
                raise BadData(f"{label} lacks the key {key!r}")
            yield from _split(part, value[key], f"{label}[{key!r}]", extra_keys)
    elif isinstance(space, spaces.Tuple):
        if length(value) != len(space.spaces):
            raise BadData(f"{label} must be a tuple of {len(space.spaces)} entries, not {_brief(value)}")
        for i, part in enumerate(space.spaces):
            yield from _split(part, value[i], f"{label}[{i}]", extra_keys)
    else:
        yield value


def _join(space: spaces.Space, values: Iterator[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _join(part, values) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple([_join(part, values) for part in space.spaces])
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
