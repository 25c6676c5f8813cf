"""The envs that can only be built, stepped and lost together: each env alone, or a batched worker's."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import numpy as np

from vecenv.data.buffers import Index
from vecenv.settings import Settings


class Units:
    """A unit's first env is its leader, and stands for all of them in messages."""

    def __init__(self, settings: Settings) -> None:
        self._shares = shares = settings.shares if settings.batched else []
        self.count = len(shares) or settings.num_envs
        self.size = len(shares[0]) if shares else 1  # of the largest
        self.leaders: Index = np.array([share.start for share in shares]) if shares else slice(None)
        self._sizes = np.array(list(map(len, shares)), np.int64)
        self._peers = [share for share in shares for _ in share]
        self._arrays = [np.arange(share.start, share.stop) for share in shares]

    def peers(self, env: int) -> range:
        return self._peers[env] if self._shares else range(env, env + 1)

    def with_peers(self, env_ids: Iterable[int]) -> list[int]:
        return [env for peers in dict.fromkeys(map(self.peers, env_ids)) for env in peers]

    def env_ids(self, units: np.ndarray) -> np.ndarray:
        return np.concatenate([self._arrays[unit] for unit in units.tolist()]) if self._shares else units

    def for_each_env(self, values: np.ndarray, units: np.ndarray) -> np.ndarray:
        """From a value for each of these units."""
        return values.repeat(self._sizes[units]) if self._shares else values

    def check_whole(self, env_ids: Collection[int], what: str) -> None:
        if self._shares and len(whole := self.with_peers(env_ids)) != len(env_ids):
            peers = self._peers[min(set(whole).difference(env_ids))]
            raise ValueError(
                f"with batched=True, envs {peers.start} to {peers.stop - 1} share a worker, so {what} must "
                "take all of them or none"
            )

    def in_a_batch_of(self, batch_size: int) -> int:
        if batch_size == len(self._peers):
            return self.count
        if self._shares and (batch_size % self.size or len(self._shares[-1]) != self.size):
            raise ValueError(
                f"with batched=True a batch is made of whole workers, so they need equal shares, and batch_size "
                f"must be a multiple of those. It is {batch_size}, and they have {self._sizes.tolist()} envs."
            )
        return batch_size // self.size
