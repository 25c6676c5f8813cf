"""A recurrent policy's state: a nest of tensors or arrays, each with a row for each env."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from vecenv.data.buffers import Index
from vecenv.data.host_arrays import from_host, to_host
from vecenv.data.trajectory import put_rows
from vecenv.errors import BadData
from vecenv.nests import Path, leaves_of, map_leaves, with_leaves
from vecenv.vector.tensors import Output

HIDDEN = ""  # among a call's extras: the leaves of the state that it has returned


def _copy(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf.clone()


def _cleared(leaf: Any, first: Any) -> Any:
    leaf[first] = 0
    return leaf


class HiddenState:
    """It follows the policy from call to call. The caller's own is never changed."""

    def __init__(self, given: Any, output: Output, count: int) -> None:
        self._output = output
        self.nesting = map_leaves(lambda *_: ..., given)
        self._initial = self._adopt(given, count, "hidden")
        self._leaves = list(map(_copy, self._initial))
        self._initial = list(map(_copy, self._initial))

    def _adopt(self, nest: Any, count: int, label: str) -> list[Any]:
        def adopt_leaf(path: Path, given: Any) -> Any:
            name = label + "".join(f"[{key!r}]" for key in path)
            try:
                leaf = self._output.adopt(given, name)
            except BadData as error:
                raise ValueError(str(error)) from None
            if leaf.shape[:1] != (count,):
                raise ValueError(
                    f"{name} has shape {tuple(leaf.shape)}, but needs a row for each of the {count} envs"
                )
            return leaf

        return leaves_of(self.nesting, map_leaves(adopt_leaf, nest))

    def rows(self, index: Index, first: Any) -> Any:
        """What those envs' call gets."""
        return with_leaves(self.nesting, [_cleared(_copy(leaf[index]), first) for leaf in self._leaves])

    def keep(self, returned: Any, index: Index, count: int) -> tuple[Any, ...]:
        """Returns its leaves."""
        if returned is None or map_leaves(lambda *_: ..., returned) != self.nesting:
            raise ValueError(
                "with hidden=, the policy must return PolicyOutput(actions, hidden=...), nested as it was given"
            )
        leaves = self._adopt(returned, count, "the policy's hidden")
        for own, leaf in zip(self._leaves, leaves):
            if leaf.shape[1:] != own.shape[1:] or leaf.dtype != own.dtype:
                raise ValueError(
                    f"the policy's hidden has rows of {leaf.dtype} and shape {tuple(leaf.shape[1:])}, but it was "
                    f"given {own.dtype} and {tuple(own.shape[1:])}"
                )
            put_rows(own, index, leaf)
        return tuple(leaves)

    def initial_on_host(self, env_ids: range) -> list[tuple[np.ndarray, str]]:
        return [to_host(leaf[env_ids.start : env_ids.stop]) for leaf in self._initial]

    def result(self, returned: tuple[Any, ...], first: Any, last_first: Any) -> tuple[Any, Any]:
        """From what each step returned: what each saw, and what the next will."""
        seen = []
        for initial, leaf in zip(self._initial, returned):
            join = np.concatenate if isinstance(leaf, np.ndarray) else sys.modules["torch"].cat
            seen.append(_cleared(join([initial[None], leaf[:-1]]), first))
        last = [_cleared(_copy(leaf[-1]), last_first) for leaf in returned]
        return with_leaves(self.nesting, seen), with_leaves(self.nesting, last)


def hidden_from_host(nesting: Any, leaves: list[tuple[np.ndarray, str]]) -> Any:
    return with_leaves(nesting, [from_host(*leaf) for leaf in leaves])
