"""`pad=True`: the spaces that hold several envs' spaces, and reading rows as if they had those.

Each shape has columns of its own. So a worker knows nothing of the others' shapes, and neither do its digests.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from vecenv.data.buffers import Index
from vecenv.data.spaces import Tree, branches

MARK = "@"


def widest(one: Any, other: Any, are_actions: bool = False) -> spaces.Space | None:
    """The smallest space that holds both, if padding can make one. Actions keep their shapes."""
    if one == other:
        return one
    if type(one) is not type(other) or one.dtype != other.dtype:
        return None
    if isinstance(one, spaces.Dict) and set(one) == set(other):
        named: list[Any] = [(key, widest(one[key], other[key], are_actions)) for key in one]
        return None if any(part is None for _, part in named) else spaces.Dict(named)
    if isinstance(one, spaces.Tuple) and len(one) == len(other):
        parts: list[Any] = [widest(*pair, are_actions) for pair in zip(one, other)]
        return None if any(part is None for part in parts) else spaces.Tuple(parts)
    if isinstance(one, spaces.Discrete) and one.start == other.start:
        return one if one.n > other.n else other
    if isinstance(one, spaces.MultiDiscrete) and np.array_equal(one.start, other.start):
        return spaces.MultiDiscrete(np.maximum(one.nvec, other.nvec), one.dtype, start=one.start)
    if (
        are_actions
        or not isinstance(one, spaces.Box | spaces.MultiBinary)
        or len(one.shape) != len(other.shape)
    ):
        return None
    shape = tuple(map(max, one.shape, other.shape))
    if isinstance(one, spaces.MultiBinary):
        return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
    low = np.minimum(_padded(one.low, shape), _padded(other.low, shape))
    high = np.maximum(_padded(one.high, shape), _padded(other.high, shape))
    return spaces.Box(low, high, dtype=one.dtype)


def widest_of(known: spaces.Space, space: spaces.Space) -> spaces.Space:
    """Of two that `Descriptions` has let pass. Custom spaces may have no notion of equality."""
    merged = widest(known, space)
    return known if merged is None else merged


def _padded(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    result = np.zeros(shape, values.dtype)
    result[tuple(map(slice, values.shape))] = values
    return result


def _corner(rows: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """A view of at most this shape of each row."""
    return rows[tuple(map(slice, [None, *shape]))]


def sizes_of(actions: Tree) -> list[int]:
    """Of the branches in a mask."""
    return [
        size for found in map(branches, actions.leaves) if found is not None for size in found[0].tolist()
    ]


def folder_of(tree: Tree) -> str:
    """The part of its columns' names that sets them apart from those of other shapes."""
    return f"{MARK}{[leaf.shape for leaf in tree.leaves]}/"


def mask_column(behavior: str, actions: Tree) -> str:
    return f"{behavior}/{MARK}{sizes_of(actions)}/forbidden"


class PaddedField:
    """One leaf, or one behavior's masks, in the columns that the envs have for it."""

    def __init__(self) -> None:
        self._keys: dict[str, set[int]] = {}  # by column: the roster keys of the rows that use it
        self._sizes: dict[str, list[int]] = {}  # by column of masks

    def include(self, column: str, roster_key: int, sizes: list[int] | None = None) -> None:
        if sizes is not None:
            self._sizes[column] = sizes
        self._keys.setdefault(column, set()).add(roster_key)

    def read(
        self, arrays: Mapping[str, np.ndarray], rows: Index, shape: Sequence[int], dtype: Any
    ) -> np.ndarray:
        """With zeros after each env's own values. `shape` is that of a row."""
        result = np.zeros((len(arrays["roster_key"][rows]), *shape), dtype)
        for _, positions, values in self._parts(arrays, rows, shape):
            _corner(result, values.shape[1:])[positions] = values
        return result

    def read_forbidden(
        self, arrays: Mapping[str, np.ndarray], rows: Index, slots: int, sizes: list[int]
    ) -> np.ndarray:
        """The choices after an env's own, in each branch, are forbidden."""
        result = np.ones((len(arrays["roster_key"][rows]), slots, sum(sizes)), bool)
        firsts = np.cumsum(sizes) - sizes
        for column, positions, values in self._parts(arrays, rows, [slots]):
            choices = np.concatenate(
                [first + np.arange(own) for first, own in zip(firsts, self._sizes[column])]
            )
            result[np.ix_(positions, np.arange(values.shape[1]), choices)] = values
        return result

    def _parts(
        self, arrays: Mapping[str, np.ndarray], rows: Index, shape: Sequence[int]
    ) -> list[tuple[str, np.ndarray, np.ndarray]]:
        keys = arrays["roster_key"][rows]
        parts = []
        for column, own_keys in self._keys.items():
            positions = np.isin(keys, list(own_keys)).nonzero()[0]
            if len(positions):
                # The buffers may have more agent slots than are in use.
                parts.append((column, positions, _corner(arrays[column][rows], shape)[positions]))
        return parts


class PaddedTree:
    """The widest of some spaces so far, and a field for each of its leaves."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._fields = [PaddedField() for _ in tree.leaves]

    def include(self, space: spaces.Space, prefix: str, roster_key: int) -> Tree:
        """Returns the widest."""
        label = self._tree.label
        self._tree = Tree(widest_of(self._tree.space, space), label)
        folder = folder_of(Tree(space, label))
        for i, field in enumerate(self._fields):
            field.include(f"{prefix}{folder}{label}{i}", roster_key)
        return self._tree

    def read(
        self, leaf: int, arrays: Mapping[str, np.ndarray], rows: Index, slots: tuple[int, ...] = ()
    ) -> np.ndarray:
        widest_leaf = self._tree.leaves[leaf]
        return self._fields[leaf].read(arrays, rows, slots + widest_leaf.shape, widest_leaf.dtype)
