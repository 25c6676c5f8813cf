"""How many envs a rollout's policy should get at once, from what its calls and the envs' steps take.

Smaller batches let inference overlap simulation, and spare envs the wait for each other. But they take
more calls, and where workers fill the cores each call's processor time is taken from them.
"""

from __future__ import annotations

import statistics
import time
from collections import defaultdict, deque

import numpy as np

from vecenv.pool.pool import Pool
from vecenv.system.trees import system

_SAMPLES = 5
_REVIEW_EVERY = 0.25  # seconds
_BOOKKEEPING = 80e-6  # seconds that a call costs the trainer and the workers, besides the policy
_WORTHWHILE = 0.9  # the estimates are rough, so smaller batches must promise this share of the time
_LEAST_PATIENCE, _PATIENT_FOR = 0.005, 4  # seconds, and usual rounds


def halvings(size: int) -> list[int]:
    return [size >> shift for shift in range(size.bit_length())]


class BatchSizer:
    """It keeps what it has learnt from one rollout to the next. Sizes count units."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._count = pool.units.count
        # With no workers there is nothing to overlap.
        self._sizes = [self._count] if pool.settings.inline else halvings(self._count)
        self.size = self._sizes[:2][-1]
        self.patience = 10 * _LEAST_PATIENCE  # seconds after which an env is no longer waited for
        self._cores = system.usable_cores()
        # By batch size, the latest calls' seconds on the clock and on the processor.
        self._calls: dict[int, deque[tuple[float, float]]] = defaultdict(lambda: deque(maxlen=_SAMPLES))
        self.review_at = 0.0  # calls are to be timed from then on
        self._timed = 0

    def add_call(self, began: tuple[float, float], num_envs: int) -> None:
        """`began` is from `perf_counter` and `thread_time`."""
        now = time.perf_counter()
        size = round(num_envs * self._count / self._pool.settings.num_envs)
        self._calls[size].append((now - began[0], time.thread_time() - began[1]))
        self._timed += 1
        if self._timed % _SAMPLES == 0 and (times := self._pool.step_times()).size:
            self._review(times, size)
            # The first calls are the least like the rest.
            self.review_at = now + _REVIEW_EVERY * (self._timed > 4 * _SAMPLES)

    def _review(self, step_times: np.ndarray, latest: int) -> None:
        shares = self._pool.shares
        workers = len(shares)
        share = len(shares[0])
        busy = np.sort(step_times) * share  # for a worker to step all of its envs
        usual = busy.mean()
        slowest = busy[-max(1, len(busy) // workers) :].mean()
        # With a worker to a core, the one beside the trainer bears all of its work. More can move, and share it.
        crowded = workers >= self._cores and self._pool.settings.cluster is None
        burden = max(self._cores / workers, 1 / self._cores) if crowded else 0.0

        def round_time(size: int) -> float:
            """Seconds in which every env takes one step."""
            calls, (seconds, processor) = self._count / size, self._call_cost(size, latest)
            if calls == 1:
                return slowest + seconds
            parts = min(calls, share // self._pool.units.size)
            # A worker that has no other part to step also waits for its batch to fill.
            one_env = (usual / parts + seconds) * (1 + (parts == 1) / (2 * calls - 1))
            return max(max(one_env, usual) + burden * calls * processor, calls * seconds)

        times = {size: round_time(size) for size in self._sizes}
        best = min(times.values())
        self.size = next(size for size in self._sizes if _WORTHWHILE * times[size] <= best)
        self.patience = max(_LEAST_PATIENCE, _PATIENT_FOR * float(busy[len(busy) // 2]))

    def _call_cost(self, size: int, latest: int) -> list[float]:
        """A call of another size takes between as long as the latest, and as long for each env."""
        costs = []
        for own, known in zip(zip(*self._calls[latest]), zip(*(self._calls[size] or self._calls[latest]))):
            anchor = statistics.median(own)
            least, most = sorted([anchor, anchor * size / latest])
            costs.append(min(max(statistics.median(known), least), most) + _BOOKKEEPING)
        return costs
