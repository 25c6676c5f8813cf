"""Holding the workers of one machine to the memory policy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from vecenv.options import MemoryPolicy
from vecenv.sizes import format_size
from vecenv.supervisor.memory import Limits, pick_victim, soft_threshold
from vecenv.supervisor.watched import Ward
from vecenv.system.trees import system
from vecenv.transport.messages import Bloated, Shortage, Surveyed

_REPEAT_WARNING = 600.0


class MemoryGuard:
    def __init__(self, policy: MemoryPolicy, tell: Callable[[Any], None], alive: Callable[[], None]) -> None:
        """`alive` is called between slow measurements, so that the trainer does not give us up."""
        self.limits = limits = Limits.of(policy, system.memory()[0])
        self.per_tree = limits.soft is not None or limits.hard is not None or limits.total is not None
        self._tell, self._alive = tell, alive
        self._warned_at = -_REPEAT_WARNING
        self._warned_of_soft_limit = False
        self._next_total = self._next_keep_free = 0.0

    def measure(self, ward: Ward, now: float) -> int:
        self._alive()
        ward.walk()
        return ward.meter.measure(ward.pids, now)

    def settle(self, ward: Ward, now: float) -> None:
        ward.meter.baseline = size = self.measure(ward, now)
        soft = self.limits.soft
        if soft is not None and size >= soft and not self._warned_of_soft_limit:
            self._warned_of_soft_limit = True
            message = (
                f"A fresh worker takes {format_size(size)}, which is above soft_limit ({format_size(soft)}). "
                f"It will be recycled at {format_size(soft_threshold(soft, size))} instead."
            )
            self._tell(Shortage(message, None))

    def survey(self, asked: list[Ward], everyone: list[Ward], now: float) -> Surveyed:
        sizes = {ward.order.launch: self.measure(ward, now) for ward in asked}
        own = {ward.order.launch: ward.meter.own for ward in asked}
        left = None
        if self.limits.total is not None:
            others = sum(self.measure(ward, now) for ward in everyone if ward not in asked)
            left = self.limits.total - others - sum(sizes.values())
        return Surveyed(sizes, own, system.memory()[1], left)

    def check(self, wards: list[Ward], dying: bool, now: float) -> None:
        """`dying`: some memory is about to come back, so wait before taking another worker for it."""
        limits = self.limits
        if self.per_tree:
            total = sum(self._check_tree(ward, now) for ward in wards)
            dying = dying or not all(ward.watched for ward in wards)
            if limits.total is not None and total > limits.total and not dying and now >= self._next_total:
                self._check_total(wards, limits.total, now)
        if limits.keep_free and wards and not dying and now >= self._next_keep_free:
            self._check_free(wards, limits.keep_free, now)

    def _check_tree(self, ward: Ward, now: float) -> int:
        soft, hard, baseline = self.limits.soft, self.limits.hard, ward.meter.baseline
        soft = None if soft is None or baseline is None or ward.bloated else soft_threshold(soft, baseline)
        size = ward.meter.estimate(ward.pids, now)
        if any(limit is not None and size > limit for limit in (soft, hard)):
            size = self.measure(ward, now)
        if hard is not None and size > hard:
            ward.condemn(
                "memory", f"its worker took {format_size(size)}, above hard_limit ({format_size(hard)})"
            )
        elif soft is not None and size > soft:
            ward.bloated = True
            self._tell(Bloated(ward.order.launch, f"it takes {format_size(size)}, above its soft limit"))
        return size

    def _check_total(self, wards: list[Ward], limit: int, now: float) -> None:
        total = sum(self.measure(ward, now) for ward in wards)
        problem = f"the workers take {format_size(total)}, above total_limit ({format_size(limit)})"
        if total > limit and not self._replace_one(wards, total - limit, problem):
            self._next_total = now + 1.0
            fits = int(sum(len(ward.order.env_ids) for ward in wards) * limit / total)
            advice = f"replacing one would free little. About {fits} envs fit: use fewer, or raise the limit."
            self._tell(Shortage(f"Out of memory: {problem}, and {advice}", fits))

    def _check_free(self, wards: list[Ward], floor: int, now: float) -> None:
        available = system.memory()[1]
        if available >= floor:
            return
        for ward in wards:
            ward.walk()
        sizes = {
            i: (ward.meter.estimate(ward.pids, now), ward.meter.baseline) for i, ward in enumerate(wards)
        }
        problem = (
            f"only {format_size(available)} of memory is available, below keep_free ({format_size(floor)})"
        )
        if pick_victim(sizes, floor - available) is not None:
            for ward in wards:
                self.measure(ward, now)
            if self._replace_one(wards, floor - available, problem):
                return
        self._next_keep_free = now + 0.3
        if now - self._warned_at >= _REPEAT_WARNING:
            self._warned_at = now
            self._tell(Shortage(f"Low on memory: {problem}, and replacing a worker would free little.", None))

    def _replace_one(self, wards: list[Ward], shortfall: int, problem: str) -> bool:
        victim = pick_victim({i: (w.meter.size, w.meter.baseline) for i, w in enumerate(wards)}, shortfall)
        if victim is not None:
            meter = wards[victim].meter
            growth = format_size(meter.size - (meter.baseline or 0))
            wards[victim].condemn("memory", f"{problem}, and its worker has grown most, by {growth}")
        return victim is not None
