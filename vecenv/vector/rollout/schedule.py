"""Which envs a rollout's policy gets next."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from vecenv.data.buffers import Index, index_of
from vecenv.pool.pool import Pool
from vecenv.pool.states import MOST_PARTS, Selection
from vecenv.vector.rollout.batch_sizes import BatchSizer, halvings

# Some envs; where their latest rows belong in a table of `[steps + 1, envs]` that is laid flat; and whether
# they are pending, as they are in all but the first step.
Turn = tuple[Selection, Index, bool]


class Schedule:
    """Yields turns until every env has had `steps` steps. The caller sends each its step, in `parts`.

    Sizes count units, which are envs unless the pool is batched.
    """

    def __init__(
        self, pool: Pool, steps: int, sizer: BatchSizer, batch_size: int | None, reproducible: bool
    ) -> None:
        self._pool = pool
        self._states = pool.states
        self._steps = steps
        self._units = units = pool.units
        self._count = units.count
        self._num_envs = pool.settings.num_envs
        self._reproducible = reproducible
        if batch_size is not None:
            batch_size = -(-batch_size * units.count // self._num_envs)
        elif reproducible:
            batch_size = -(-units.count // 2)
        self.sizer = sizer if batch_size is None else None
        self.last_places = slice(steps * self._num_envs, (steps + 1) * self._num_envs)
        # How far along its worker's envs each one is, from 0 to 1.
        depths = [np.arange(len(share)) / len(share) for share in pool.shares]
        self._depth = np.concatenate(depths)[units.leaders]
        self._resize(batch_size or sizer.size)

    def _resize(self, size: int) -> None:
        self._size, self._sizes = size, halvings(size)  # a compiled policy should meet few shapes
        # While the policy has one part of a worker's envs, the worker steps another.
        parts = min(round(self._count / size), MOST_PARTS)
        splits = parts > 1 and self._depth.any() and not self._reproducible
        self.parts = (self._depth * parts).astype(np.int64) if splits else None

    def _fit(self, count: int) -> int:
        return self._size if count >= self._size else next((size for size in self._sizes if size <= count), 1)

    def __iter__(self) -> Iterator[Turn]:
        """Groups take turns for as long as that is wanted, or there is only one, and no env is late."""
        sizer = self.sizer
        wait = self._pool.wait
        count = self._count
        groups = [(group, self._states.have_finished(group)) for group in self._groups()]
        for step in range(self._steps):
            if step and not self._reproducible and (len(groups) > 1 or (sizer and sizer.size < count)):
                return (yield from self._as_ready(step))
            start = step * self._num_envs
            for group, done in groups:
                if step and not wait(done, sizer.patience if sizer else None):
                    return (yield from self._as_ready(step))
                index = group.index
                places = (
                    slice(start + index.start, start + index.stop) if type(index) is slice else start + index
                )
                yield group, places, step > 0

    def _groups(self) -> Iterator[Selection]:
        """Each takes some envs of every worker, so that all workers have work while the policy runs."""
        left = self._depth.argsort(kind="stable")
        while len(left):
            size = self._size if self._reproducible else self._fit(len(left))
            yield self._states.select(self._units.env_ids(np.sort(left[:size])))
            left = left[size:]

    def _as_ready(self, step: int) -> Iterator[Turn]:
        pool = self._pool
        sizer = self.sizer
        states = self._states
        count = self._count
        units = self._units
        sent = np.full(count, step)
        late: np.ndarray | None = None  # envs that are not waited for, since they have taken too long

        def finished() -> np.ndarray:
            return states.finished()[units.leaders]

        def ready() -> np.ndarray:
            return finished() & unfinished

        def enough() -> bool:
            return ready().tobytes().count(1) >= needed

        while left := (unfinished := sent < self._steps).tobytes().count(1):
            if late is not None:
                late &= ~finished()
                left = left - late.tobytes().count(1)
                late = late if late.any() else None
            if sizer is not None and sizer.size != self._size:
                self._resize(sizer.size)
            # The last envs would otherwise be left to wait for each other.
            needed = self._fit(left if sizer is None else left * self._size // count)
            if not pool.wait(enough, None if sizer is None or needed == 1 else sizer.patience):
                late = unfinished & ~finished()
                continue
            chosen = ready().nonzero()[0]
            if len(chosen) > (size := self._fit(len(chosen))):
                # The rollout ends with its last env, so those that are behind go first.
                chosen = np.sort(chosen[sent[chosen].argsort(kind="stable")[:size]])
            selection = states.select(units.env_ids(chosen))
            own = sent[chosen]
            places = units.for_each_env(own, chosen) * self._num_envs + selection.array
            yield selection, index_of(places), True
            sent[chosen] = own + 1
