"""The arrays that a rollout fills, a few rows at a time. Each is a tensor or not, as its values are."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from vecenv.data.buffers import Index
from vecenv.errors import InsufficientMemoryError
from vecenv.sizes import format_size
from vecenv.system.trees import system
from vecenv.vector.tensors import host_view, put_rows

Path = tuple[Any, ...]
_ALWAYS_FITS = 1 << 24  # bytes: asking would cost a small rollout more than filling them does


def map_leaves(function: Callable[[Path, Any], Any], value: Any, path: Path = ()) -> Any:
    """Dicts and tuples keep their nesting, and `None` stays."""
    if isinstance(value, Mapping):
        return {key: map_leaves(function, part, (*path, key)) for key, part in value.items()}
    if isinstance(value, tuple):
        parts = [map_leaves(function, part, (*path, i)) for i, part in enumerate(value)]
        return getattr(type(value), "_make", tuple)(parts)
    return None if value is None else function(path, value)


class Room:
    """The memory that one rollout takes. Pages count only once written, so the system would not refuse it."""

    def __init__(self, steps: int, num_envs: int) -> None:
        self.steps, self.num_envs = steps, num_envs
        self._taken = self._available = 0

    def zeros(self, like: Any, shape: tuple[int, ...]) -> Any:
        host = host_view(like)
        size = math.prod(shape) * (like.element_size() if host is None else host.itemsize)
        if host is not None or like.device.type == "cpu":
            self._take(size)
        if isinstance(like, np.ndarray):
            return np.zeros(shape, like.dtype)
        import torch

        if host is not None:  # torch would write the zeros
            return torch.from_numpy(np.zeros(shape, host.dtype))
        try:
            return like.new_zeros(shape)
        except torch.cuda.OutOfMemoryError:
            raise self._refusal(f"{format_size(size)} for one field, which {like.device} lacks", 0) from None

    def _take(self, size: int) -> None:
        self._taken += size
        if self._taken > _ALWAYS_FITS:
            available = self._available = self._available or system.memory()[1]
            if self._taken > available:
                need = f"at least {format_size(self._taken)}, but only {format_size(available)} is available"
                raise self._refusal(need, self.num_envs * available // self._taken)

    def _refusal(self, need: str, fits: int) -> InsufficientMemoryError:
        text = (
            f"A rollout of {self.steps} steps in {self.num_envs} envs takes {need}. Use fewer steps or envs."
        )
        return InsufficientMemoryError(text, fits)


class Table:
    """`[steps + 1, envs, ...]`, laid flat. Its first axis after those may grow, as agent slots do."""

    def __init__(self, room: Room, like: Any, padding: int = 0) -> None:
        self._room, self._padding = room, padding
        self._allocate(like, tuple(like.shape[1:]))

    def _allocate(self, like: Any, shape: tuple[int, ...]) -> None:
        self.shape = shape  # of a row
        self.flat = self._room.zeros(like, ((self._room.steps + 1) * self._room.num_envs, *shape))
        if self._padding:
            self.flat[...] = self._padding
        self._host = host_view(self.flat)  # NumPy indexes a few rows several times faster

    def widen(self, width: int) -> None:
        if width > self.shape[0]:
            old = self.flat
            self._allocate(old, (width, *self.shape[1:]))
            self.flat[:, : old.shape[1]] = old

    def put(self, places: Index, values: Any) -> None:
        if self._host is None:
            put_rows(self.flat, places, values)
        else:
            self._host[places] = values if type(values) is np.ndarray else values.numpy()

    def by_step(self) -> Any:
        return self.flat.reshape(self._room.steps + 1, self._room.num_envs, *self.shape)


class Tables(dict[Any, Table]):
    """Each is made when its first values come."""

    def __init__(self, room: Room) -> None:
        self._room = room

    def put(self, key: Any, places: Index, values: Any, padding: int = 0) -> None:
        if key not in self:
            self[key] = Table(self._room, values, padding)
        table = self[key]
        if values.ndim > 1 and values.shape[1] != table.shape[0]:  # slots are added, and never taken away
            table.widen(values.shape[1])
            put_rows(table.flat[:, : values.shape[1]], places, values)
        else:
            table.put(places, values)
