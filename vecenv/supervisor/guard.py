"""Holding the workers of one machine to the memory policy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from vecenv.options import MemoryPolicy
from vecenv.sizes import format_size
from vecenv.supervisor.memory import Limits, pick_victim, soft_threshold
from vecenv.supervisor.watched import WatchedWorker
from vecenv.system.trees import system
from vecenv.transport.messages import OverSoftLimit, Phase, Shortage, Surveyed, Warned

_REPEAT_WARNING = 600.0
# Seconds: a worker that is to go again this soon may need that memory, so it gets a moment to stop growing.
_SOON, _MOMENT = 60.0, 1.0


class MemoryGuard:
    """Measures workers, and ends or recycles those that take too much."""

    def __init__(self, policy: MemoryPolicy, tell: Callable[[Any], None], alive: Callable[[], None]) -> None:
        """`alive` is called between slow measurements, so that the trainer does not give us up."""
        self.limits = limits = Limits.of(policy, system.memory()[0])
        self.per_tree = limits.soft is not None or limits.hard is not None or limits.total is not None
        self._tell, self._alive = tell, alive
        self._warned_at = -_REPEAT_WARNING
        self._warned_of_soft_limit = False
        self._next_total = self._next_keep_free = 0.0
        self._replaced_at: dict[int, float] = {}  # for keep_free, by worker
        self._on_trial: WatchedWorker | None = None

    def measure(self, worker: WatchedWorker, now: float) -> int:
        self._alive()
        worker.walk()
        return worker.meter.measure(worker.pids, now)

    def estimate(self, worker: WatchedWorker, now: float) -> int:
        self._alive()
        return worker.meter.estimate(worker.pids, now)

    def settle(self, worker: WatchedWorker, now: float) -> None:
        worker.meter.baseline = size = self.measure(worker, now)
        soft = self.limits.soft
        if soft is not None and size >= soft and not self._warned_of_soft_limit:
            self._warned_of_soft_limit = True
            message = (
                f"A fresh worker takes {format_size(size)}, which is above soft_limit ({format_size(soft)}). "
                f"It will be recycled at {format_size(soft_threshold(soft, size))} instead."
            )
            self._tell(Warned(message))

    def follow_policy(self, worker: WatchedWorker, now: float) -> None:
        """What a worker takes for its first policy is no growth: its successor would take as much."""
        is_loading = worker.reading.phase == Phase.LOAD_POLICY
        if is_loading:
            worker.meter.baseline = None
        elif worker.was_loading_policy:
            self.settle(worker, now)
        worker.was_loading_policy = is_loading

    def survey(self, asked: list[WatchedWorker], everyone: list[WatchedWorker], now: float) -> Surveyed:
        sizes = {worker.order.launch: self.measure(worker, now) for worker in asked}
        own = {worker.order.launch: worker.meter.own for worker in asked}
        left = None
        if self.limits.total is not None:
            others = sum(self.measure(worker, now) for worker in everyone if worker not in asked)
            left = self.limits.total - others - sum(sizes.values())
        return Surveyed(sizes, own, system.memory()[1], left, self.limits.keep_free or 0, self.limits.per_env)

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
        size = self.estimate(worker, now)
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
        if total <= limit or _end_a_spare(workers, problem):
            return
        if (
            victim := _victim([(worker, worker.meter.size) for worker in workers], total - limit)
        ) is not None:
            _replace(victim, problem)
        else:
            self._next_total = now + 1.0
            fits = int(sum(len(worker.order.env_ids) for worker in workers) * limit / total)
            advice = f"replacing one would free little. About {fits} envs fit: use fewer, or raise the limit."
            self._tell(Shortage(f"Out of memory: {problem}, and {advice}", fits))

    def _check_free(self, workers: list[WatchedWorker], floor: int, now: float) -> None:
        available, trial, self._on_trial = system.memory()[1], self._on_trial, None
        if available >= floor:
            return
        problem = (
            f"only {format_size(available)} of memory is available, below keep_free ({format_size(floor)})"
        )
        if _end_a_spare(workers, problem):
            return
        for worker in workers:
            worker.walk()
        if trial is not None and trial in workers:
            self._accept_growth(trial, workers, now)
        victim = _victim([(w, self.estimate(w, now)) for w in workers], floor - available)
        victim = victim and _victim([(w, self.measure(w, now)) for w in workers], floor - available)
        if victim is None:
            self._next_keep_free = now + 0.3
            if now - self._warned_at >= _REPEAT_WARNING:
                self._warned_at = now
                self._tell(Warned(f"Low on memory: {problem}, and replacing a worker would free little."))
        elif victim.meter.needed is None and now < self._replaced_at.get(victim.order.worker, -_SOON) + _SOON:
            self._on_trial, self._next_keep_free = victim, now + _MOMENT
        else:
            self._replaced_at[victim.order.worker] = now
            _replace(victim, problem)

    def _accept_growth(self, example: WatchedWorker, workers: list[WatchedWorker], now: float) -> None:
        """Replacing it was of no use, nor would it be for those like it. Only further growth counts."""
        growth = self.measure(example, now) - (example.meter.baseline or 0)
        for worker in workers:
            baseline = worker.meter.baseline
            if baseline is not None and (size := self.measure(worker, now)) - baseline <= 1.1 * growth:
                worker.meter.needed = size


def _end_a_spare(workers: list[WatchedWorker], problem: str) -> bool:
    """One that has begun to build its env: a bare process takes next to nothing."""
    spare = next((worker for worker in workers if worker.is_spare and worker.reading.command), None)
    if spare is not None:
        spare.kill("memory", problem)
    return spare is not None


def _victim(sizes: list[tuple[WatchedWorker, int]], shortfall: int) -> WatchedWorker | None:
    grown = {
        i: (size, worker.meter.needed or worker.meter.baseline) for i, (worker, size) in enumerate(sizes)
    }
    victim = pick_victim(grown, shortfall)
    return None if victim is None else sizes[victim][0]


def _replace(worker: WatchedWorker, problem: str) -> None:
    growth = format_size(worker.meter.size - (worker.meter.baseline or 0))
    worker.kill("memory", f"{problem}, and its worker has grown most, by {growth}")
