"""Checking a batch of actions, and putting it in the buffers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from numpy import ndarray

from vecenv.data import pickling
from vecenv.data.spaces import OBJECT, Leaf, Tree, as_array, cast, length, to_numpy
from vecenv.errors import BadData
from vecenv.pool.states import Selection
from vecenv.steps import Tensor

Actions: TypeAlias = Tensor | np.ndarray | Sequence[Any] | Mapping[str, Any]
_AS_GIVEN: dict[np.dtype, str] = {np.dtype(np.float32): "float32", np.dtype(np.float64): "float64"}


def plain(value: Any) -> Any:
    """`value` with its tensors as arrays, in lists too."""
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int | float | np.ndarray):
        return [plain(entry) for entry in value]
    return to_numpy(value)


def split_batch(tree: Tree, actions: Any, count: int) -> list[Any]:
    """One batch for each leaf. A list of dicts, one for each env, will do for a Dict space too."""
    if tree.flat:
        return [actions]
    if isinstance(tree.space, spaces.Dict) and length(actions) == count:
        return [list(values) for values in zip(*map(tree.split, actions))]
    return tree.split(actions)


def numeric(value: Any, leaf: Leaf, shape: tuple[int, ...]) -> tuple[str, np.ndarray]:
    """The name of the dtype that the env will get, and the values in it."""
    array = value if type(value) is np.ndarray else as_array(plain(value), leaf.label)
    if leaf.dtype.kind == "f" and array.dtype in _AS_GIVEN:
        return _AS_GIVEN[array.dtype], cast(array, array.dtype, shape, leaf.label)
    return leaf.dtype_name, cast(array, leaf.dtype, shape, leaf.label)


def pickled(values: Any, leaf: Leaf, count: int) -> np.ndarray:
    if length(values) != count:
        raise BadData(f"{leaf.label} must be a tuple with one value for each of the {count} envs")
    try:
        return np.array([pickling.dumps(value) for value in values], object)
    except Exception as error:
        if not pickling.fails(pickling.dumps, list(values)):
            raise
        raise BadData(f"{pickling.culprit(values, leaf.label)} cannot be pickled: {error}") from None


class SingleAgentActions:
    """Writes a single-agent pool's actions."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self._shape = tree.leaves[0].shape if tree.flat else ()
        # For the usual batch, which needs no cast: its column, by dtype.
        self._direct: dict[np.dtype, tuple[str]] = {}
        if tree.flat and (dtype := tree.leaves[0].dtype) is not OBJECT:
            dtypes = [dtype, *_AS_GIVEN] if dtype.kind == "f" else [dtype]
            self._direct = {one: (f"action0#{one.name}",) for one in dtypes}

    def write(self, actions: Any, targets: dict[str, np.ndarray], selection: Selection) -> tuple[str, ...]:
        """Returns the columns written. A bad batch is a `ValueError`, and changes nothing."""
        index = selection.index
        count = selection.count
        if type(actions) is not ndarray:
            actions = to_numpy(actions)
        if type(actions) is ndarray and actions.shape == (count,) + self._shape:  # noqa: RUF005
            names = self._direct.get(actions.dtype)
            if names is not None:
                targets[names[0]][index] = actions
                return names
        columns = {}
        try:
            for i, (leaf, value) in enumerate(zip(self.tree.leaves, split_batch(self.tree, actions, count))):
                if leaf.dtype is OBJECT:
                    columns[f"action{i}#object"] = pickled(value, leaf, count)
                else:
                    dtype_name, array = numeric(value, leaf, (count, *leaf.shape))
                    columns[f"action{i}#{dtype_name}"] = array
        except BadData as error:
            raise ValueError(f"bad actions for {count} envs: {error}") from None
        for name, array in columns.items():
            targets[name][index] = array
        return tuple(columns)
