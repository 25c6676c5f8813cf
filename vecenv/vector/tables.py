"""The arrays that a rollout fills, a few rows at a time. Each is a tensor or not, as its values are."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from vecenv.data.buffers import Index
from vecenv.errors import InsufficientMemoryError
from vecenv.sizes import format_size
from vecenv.system.memory import limits_in_force
from vecenv.system.trees import system
from vecenv.vector.tensors import host_view, put_rows

Path = tuple[Any, ...]
_LARGE = 1 << 20  # bytes
_ALWAYS_FITS = 1 << 24  # bytes: asking would cost a small rollout more than filling them does
_TORCH_REFUSAL = re.compile("DefaultCPUAllocator|out of memory")  # only CUDA's has a class of its own


def map_leaves(function: Callable[[Path, Any], Any], value: Any, path: Path = ()) -> Any:
    """Dicts and tuples keep their nesting, and `None` stays."""
    if isinstance(value, Mapping):
        return {key: map_leaves(function, part, (*path, key)) for key, part in value.items()}
    if isinstance(value, tuple):
        parts = [map_leaves(function, part, (*path, i)) for i, part in enumerate(value)]
        return getattr(type(value), "_make", tuple)(parts)
    return None if value is None else function(path, value)


class UsedTables:
    """Large tables that their rollouts have let go of. Fresh pages take longer to fault in than to fill."""

    def __init__(self) -> None:
        self._free: dict[int, np.ndarray] = {}  # by their number in a rollout, so one rollout's worth at most

    def take(self, number: int, size: int) -> np.ndarray | None:
        block = self._free.pop(number, None)
        return block if block is not None and len(block) == size else None

    def lend(self, number: int, block: np.ndarray) -> np.ndarray:
        """It comes back once no array or tensor shows any of it."""
        lent = np.frombuffer(block.data, np.uint8)  # NumPy makes this one the base of all further views
        weakref.finalize(lent, self._free.__setitem__, number, block).atexit = False
        return lent


class Room:
    """The memory that one rollout takes. Pages count only once written, so the system would not refuse it."""

    def __init__(self, steps: int, num_envs: int, used: UsedTables) -> None:
        self.steps, self.num_envs = steps, num_envs
        self._used, self._numbers = used, itertools.count()
        self._taken = self._available = 0

    def allocate(self, like: Any, shape: tuple[int, ...], zeroed: bool) -> Any:
        host = host_view(like)
        size = math.prod(shape) * (like.element_size() if host is None else host.itemsize)
        with self.refusing(f"{format_size(size)} for one field"):
            if host is not None:
                array = self._array(size, shape, host.dtype, zeroed)
                return array if host is like else sys.modules["torch"].from_numpy(array)
            if like.device.type == "cpu":
                self._take(size)
            return like.new_zeros(shape)

    @contextlib.contextmanager
    def refusing(self, need: str) -> Iterator[None]:
        """An allocation that fails in here, under a limit or on a full device, is the rollout's refusal."""
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and not _TORCH_REFUSAL.search(str(error)):
                raise
            limits = "".join(f"; {limit}" for limit in limits_in_force())
            raise self._refusal(f"{need}, which could not be allocated{limits}", 0) from error

    def _array(self, size: int, shape: tuple[int, ...], dtype: np.dtype, zeroed: bool) -> np.ndarray:
        if zeroed or size < _LARGE:
            self._take(size)
            return np.zeros(shape, dtype)
        number = next(self._numbers)
        if (block := self._used.take(number, size)) is None:
            self._take(size)
            block = np.empty(size, np.uint8)
        return self._used.lend(number, block).view(dtype).reshape(shape)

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

    def __init__(self, room: Room, like: Any, padding: int | None = 0) -> None:
        """With no `padding`, every row must come to be written."""
        self._room, self._padding = room, padding
        self._allocate(like, tuple(like.shape[1:]))

    def _allocate(self, like: Any, shape: tuple[int, ...]) -> None:
        self.shape = shape  # of a row
        rows = (self._room.steps + 1) * self._room.num_envs
        self.flat = self._room.allocate(like, (rows, *shape), zeroed=self._padding is not None)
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
