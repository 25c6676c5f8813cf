"""Holding the workers of one machine to the memory policy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from vecenv.options import MemoryPolicy
from vecenv.sizes import format_size
from vecenv.supervisor.memory import Limits, pick_victim, soft_threshold
from vecenv.supervisor.watched import WatchedWorker
from vecenv.system.trees import system
from vecenv.transport.messages import OverSoftLimit, Shortage, Surveyed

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

    def measure(self, worker: WatchedWorker, now: float) -> int:
        self._alive()
        worker.walk()
        return worker.meter.measure(worker.pids, now)

    def settle(self, worker: WatchedWorker, now: float) -> None:
        worker.meter.baseline = size = self.measure(worker, now)
        soft = self.limits.soft
        if soft is not None and size >= soft and not self._warned_of_soft_limit:
            self._warned_of_soft_limit = True
            message = (
                f"A fresh worker takes {format_size(size)}, which is above soft_limit ({format_size(soft)}). "
                f"It will be recycled at {format_size(soft_threshold(soft, size))} instead."
            )
            self._tell(Shortage(message, None))

    def survey(self, asked: list[WatchedWorker], everyone: list[WatchedWorker], now: float) -> Surveyed:
        sizes = {worker.order.launch: self.measure(worker, now) for worker in asked}
        own = {worker.order.launch: worker.meter.own for worker in asked}
        left = None
        if self.limits.total is not None:
            others = sum(self.measure(worker, now) for worker in everyone if worker not in asked)
            left = self.limits.total - others - sum(sizes.values())
        return Surveyed(sizes, own, system.memory()[1], left)

    def check(self, workers: list[WatchedWorker], dying: bool, now: float) -> None:
        """`dying`: some memory is about to come back, so wait before taking another worker for it."""
        limits = self.limits
        if self.per_tree:
            total = sum(self._check_tree(worker, now) for worker in workers)
            dying = dying or not all(worker.watched for worker in workers)
            if limits.total is not None and total > limits.total and not dying and now >= self._next_total:
                self._check_total(workers, limits.total, now)
        if limits.keep_free and workers and not dying and now >= self._next_keep_free:
            self._check_free(workers, limits.keep_free, now)

    def _check_tree(self, worker: WatchedWorker, now: float) -> int:
        soft, hard, baseline = self.limits.soft, self.limits.hard, worker.meter.baseline
        soft = (
            None
            if soft is None or baseline is None or worker.over_soft_limit
            else soft_threshold(soft, baseline)
        )
        size = worker.meter.estimate(worker.pids, now)
        if any(limit is not None and size > limit for limit in (soft, hard)):
            size = self.measure(worker, now)
        if hard is not None and size > hard:
            worker.kill(
                "memory", f"its worker took {format_size(size)}, above hard_limit ({format_size(hard)})"
            )
        elif soft is not None and size > soft:
            worker.over_soft_limit = True
            self._tell(
                OverSoftLimit(worker.order.launch, f"it takes {format_size(size)}, above its soft limit")
            )
        return size

    def _check_total(self, workers: list[WatchedWorker], limit: int, now: float) -> None:
        total = sum(self.measure(worker, now) for worker in workers)
        problem = f"the workers take {format_size(total)}, above total_limit ({format_size(limit)})"
        if total > limit and not self._replace_one(workers, total - limit, problem):
            self._next_total = now + 1.0
            fits = int(sum(len(worker.order.env_ids) for worker in workers) * limit / total)
            advice = f"replacing one would free little. About {fits} envs fit: use fewer, or raise the limit."
            self._tell(Shortage(f"Out of memory: {problem}, and {advice}", fits))

    def _check_free(self, workers: list[WatchedWorker], floor: int, now: float) -> None:
        available = system.memory()[1]
        if available >= floor:
            return
        for worker in workers:
            worker.walk()
        sizes = {
            i: (worker.meter.estimate(worker.pids, now), worker.meter.baseline)
            for i, worker in enumerate(workers)
        }
        problem = (
            f"only {format_size(available)} of memory is available, below keep_free ({format_size(floor)})"
        )
        if pick_victim(sizes, floor - available) is not None:
            for worker in workers:
                self.measure(worker, now)
            if self._replace_one(workers, floor - available, problem):
                return
        self._next_keep_free = now + 0.3
        if now - self._warned_at >= _REPEAT_WARNING:
            self._warned_at = now
            self._tell(Shortage(f"Low on memory: {problem}, and replacing a worker would free little.", None))

    def _replace_one(self, workers: list[WatchedWorker], shortfall: int, problem: str) -> bool:
        victim = pick_victim({i: (w.meter.size, w.meter.baseline) for i, w in enumerate(workers)}, shortfall)
        if victim is not None:
            meter = workers[victim].meter
            growth = format_size(meter.size - (meter.baseline or 0))
            workers[victim].kill("memory", f"{problem}, and its worker has grown most, by {growth}")
        return victim is not None
