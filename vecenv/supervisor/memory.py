"""The memory of each worker's tree, and what to do when there is too little."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from vecenv.options import MemoryPolicy
from vecenv.sizes import parse_size
from vecenv.system.trees import system

# Copy-on-write growth does not show in the resident size, so a full measurement goes stale.
_STALE = 10.0
_LITTLE = 8 << 20


@dataclass(frozen=True)
class Limits:
    """A memory policy, in bytes on this machine."""

    soft: int | None
    hard: int | None
    total: int | None
    keep_free: int | None
    per_env: int | None

    @classmethod
    def of(cls, policy: MemoryPolicy, machine: int) -> Limits:
        sizes = policy.soft_limit, policy.hard_limit, policy.total_limit, policy.keep_free, policy.per_env
        return cls(*(None if size is None else parse_size(size, machine) for size in sizes))


class Meter:
    """One tree's proportional size. Reading that is slow, so in between it follows the resident size."""

    def __init__(self) -> None:
        self.size = self.own = 0
        self.baseline: int | None = None
        self.needed: int | None = None  # what it has proved to take again, soon after being replaced
        self._resident = 0
        self._measured_at = -_STALE

    def measure(self, pids: list[int], now: float) -> int:
        sizes = [system.proportional(pid) for pid in pids]
        self.size, self.own = sum(size for size, _ in sizes), sum(own for _, own in sizes)
        self._resident, self._measured_at = sum(map(system.resident, pids)), now
        return self.size

    def estimate(self, pids: list[int], now: float) -> int:
        if now - self._measured_at >= _STALE:
            return self.measure(pids, now)
        return self.size + sum(map(system.resident, pids)) - self._resident


def soft_threshold(soft: int, baseline: int) -> int:
    """Recycling cannot bring a worker under a limit that it starts above, so that one must grow first."""
    return soft if baseline < soft else baseline + baseline // 2


def pick_victim(sizes: Mapping[int, tuple[int, int | None]], shortfall: int) -> int | None:
    """Of launches with a size and a baseline, the one that has grown most; `None` if that frees little."""
    grown = {launch: size - baseline for launch, (size, baseline) in sizes.items() if baseline is not None}
    victim = max(grown, key=grown.__getitem__, default=None)
    if victim is None:
        return None
    return victim if grown[victim] >= max(_LITTLE, sizes[victim][0] // 20, shortfall // 10) else None
