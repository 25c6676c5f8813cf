"""A table of steps: named fields of `[steps + 1, envs, ...]`, filled a few rows at a time.

An env's row at step `t` has what it delivered after `t` steps, and its next action. A row's place is
`t * num_envs + env`. Each field is a tensor or an array, as its values are.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from vecenv.data.buffers import Index

# Makes an array or tensor like the given one, in this shape, and zeroed or not.
Allocate = Callable[[Any, tuple[int, ...], bool], Any]


def host_view(value: Any) -> np.ndarray | None:
    """An array or tensor as an array on the same memory, if NumPy can see that."""
    if isinstance(value, np.ndarray):
        return value
    try:
        return value.numpy()
    except TypeError:  # another device, or a dtype that NumPy lacks
        return None


def put_rows(target: Any, places: Index, values: Any, rows: Index | None = None) -> None:
    """`target[places] = values[rows]`, for arrays and for tensors on any device."""
    if type(target) is np.ndarray:
        values = values if type(values) is np.ndarray else values.numpy()
    elif str(target.dtype).startswith("torch.uint"):  # torch cannot index most of those
        signed = getattr(sys.modules["torch"], str(target.dtype).removeprefix("torch.u"))
        target = target.view(signed)
        values = values.view(signed)
    target[places] = values if rows is None else values[rows]


class Field:
    """One field of a trajectory, laid flat. The first axis of a row may grow, as agent slots do."""

    def __init__(self, steps: int, num_envs: int, allocate: Allocate, like: Any, padding: int | None) -> None:
        self._leading = steps + 1, num_envs
        self._allocate = allocate
        self._padding = padding
        self._begin(like, tuple(like.shape[1:]))

    def _begin(self, like: Any, shape: tuple[int, ...]) -> None:
        self.shape = shape  # of a row
        rows = self._leading[0] * self._leading[1]
        self.flat = self._allocate(like, (rows, *shape), self._padding is not None)
        if self._padding:
            self.flat[...] = self._padding
        self._host = host_view(self.flat)  # NumPy indexes a few rows several times faster

    @classmethod
    def over(cls, steps: int, num_envs: int, flat: Any) -> Field:
        """One whose rows are all there."""
        return cls(steps, num_envs, lambda *_: flat, flat, None)

    def widen(self, width: int) -> None:
        if width > self.shape[0]:
            old = self.flat
            self._begin(old, (width, *self.shape[1:]))
            self.flat[:, : old.shape[1]] = old

    def put(self, places: Index, values: Any) -> None:
        if self._host is None:
            put_rows(self.flat, places, values)
        else:
            self._host[places] = values if type(values) is np.ndarray else values.numpy()

    def by_step(self) -> Any:
        return self.flat.reshape(*self._leading, *self.shape)


class Trajectory:
    """Fields by kind, such as "obs" or "action", and then by name. Each is made when its first values come."""

    def __init__(self, steps: int, num_envs: int, allocate: Allocate) -> None:
        self.steps = steps
        self.num_envs = num_envs
        self._allocate = allocate
        self._kinds: dict[str, dict[Any, Field]] = {}

    def fields(self, kind: str) -> dict[Any, Field]:
        """It also shows those that are added later."""
        return self._kinds.setdefault(kind, {})

    def add(self, kind: str, name: Hashable, like: Any, padding: int | None = 0) -> Field:
        """With no `padding`, every row must come to be written."""
        field = Field(self.steps, self.num_envs, self._allocate, like, padding)
        self.fields(kind)[name] = field
        return field

    def put(self, kind: str, name: Hashable, places: Index, values: Any, padding: int = 0) -> None:
        field = self.fields(kind).get(name) or self.add(kind, name, values, padding)
        if values.ndim > 1 and values.shape[1] != field.shape[0]:  # slots are added, and never taken away
            field.widen(values.shape[1])
            put_rows(field.flat[:, : values.shape[1]], places, values)
        else:
            field.put(places, values)
