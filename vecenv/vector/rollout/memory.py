"""The memory for a rollout's trajectory."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from vecenv.data.trajectory import host_view
from vecenv.errors import InsufficientMemoryError
from vecenv.sizes import format_size
from vecenv.system.memory import limits_in_force
from vecenv.system.trees import system

_LARGE = 1 << 20  # bytes
_ALWAYS_FITS = 1 << 24  # bytes: asking would cost a small rollout more than filling them does
_TORCH_REFUSAL = re.compile("DefaultCPUAllocator|out of memory")  # only CUDA's has a class of its own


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


class RolloutBudget:
    """The memory that one rollout takes. Pages count only once written, so the system would not refuse it."""

    def __init__(self, steps: int, num_envs: int, used: UsedTables) -> None:
        self.steps = steps
        self.num_envs = num_envs
        self._used = used
        self._numbers = itertools.count()
        self._taken = self._available = 0

    def allocate(self, like: Any, shape: tuple[int, ...], zeroed: bool) -> Any:
        host = host_view(like)
        size = math.prod(shape) * (like.element_size() if host is None else host.itemsize)
        with self.refusing(f"{format_size(size)} for one field"):
            if host is not None:
                array = self._array(size, shape, host.dtype, zeroed)
                return array if host is like else sys.modules["torch"].from_numpy(array)
            if like.device.type == "cpu":
                self.reserve(size)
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
            self.reserve(size)
            return np.zeros(shape, dtype)
        number = next(self._numbers)
        if (block := self._used.take(number, size)) is None:
            self.reserve(size)
            block = np.empty(size, np.uint8)
        return self._used.lend(number, block).view(dtype).reshape(shape)

    def reserve(self, size: int) -> None:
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
