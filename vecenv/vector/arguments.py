"""The seeds, options and env ids that a pool's methods take."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from vecenv.data.factories import is_list
from vecenv.data.pickling import Pickled
from vecenv.data.spaces import to_numpy
from vecenv.options import check_count
from vecenv.pool.pool import Pool
from vecenv.pool.states import Selection
from vecenv.steps import Tensor

Seed = int | Sequence[int | None] | None
Options = Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None
EnvIds: TypeAlias = int | Sequence[int] | np.ndarray | Tensor | None
_INT64 = np.dtype(np.int64)


class ArgumentChecks:
    """Each method returns its argument in the form that the engine takes, or refuses it."""

    num_envs: int
    _pool: Pool
    _everyone: Selection

    def _options_of_each(self, options: Any) -> list[Mapping[str, Any] | None]:
        if options is None or isinstance(options, Mapping):
            return [options] * self.num_envs
        if not is_list(options) or not all(one is None or isinstance(one, Mapping) for one in options):
            raise TypeError(f"options must be a dict, or a list with one for each env, not {options!r:.80}")
        if self._pool.settings.batched:
            raise ValueError(
                "with batched=True each worker's env takes one dict of options: give a dict, not a list"
            )
        if len(options) != self.num_envs:
            raise ValueError(f"there are {len(options)} options for {self.num_envs} envs")
        if any(one and "reset_mask" in one for one in options):
            raise ValueError("reset_mask is for the whole pool: give it in one dict, not in a list")
        return list(options)

    def _seeds(self, seed: Any) -> list[int | None]:
        seed = to_numpy(seed)
        if seed is None:
            return [None] * self.num_envs
        if isinstance(seed, np.ndarray):
            seed = seed.tolist()
        if not is_list(seed):
            first = check_count("seed", seed, 0)
            return list(range(first, first + self.num_envs))
        if self._pool.settings.batched:
            raise ValueError("with batched=True each worker's env takes one seed: give a number, not a list")
        if len(seed) != self.num_envs:
            raise ValueError(f"there are {len(seed)} seeds for {self.num_envs} envs")
        return [None if one is None else check_count("a seed", one, 0) for one in seed]

    def _masked(self, given: Any) -> list[int]:
        mask = np.asarray(to_numpy(given))
        if mask.shape != (self.num_envs,):
            raise ValueError(f"reset_mask must have shape ({self.num_envs},), not {mask.shape}")
        if mask.dtype != bool:
            raise TypeError(f"reset_mask must hold bools, not {mask.dtype}")
        return np.flatnonzero(mask).tolist()

    def _select(self, env_ids: EnvIds) -> Selection:
        if env_ids is None:
            return self._everyone
        if type(env_ids) is np.ndarray and env_ids.dtype is _INT64 and env_ids.ndim == 1:
            known = self._pool.states.known_selection(env_ids)  # as those from `recv` are
            if known is not None:
                return known
        return self._pool.states.select(self._ids(env_ids))

    def _ids(self, env_ids: EnvIds) -> list[int]:
        if env_ids is None:
            return list(range(self.num_envs))
        given = np.atleast_1d(to_numpy(env_ids))
        if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
            raise ValueError(f"env_ids must be a list of whole numbers, not {env_ids!r}")
        ids = given.tolist()
        if ids and not 0 <= min(ids) <= max(ids) < self.num_envs:
            raise ValueError(f"env_ids must lie between 0 and {self.num_envs - 1}, not {ids}")
        if len(set(ids)) != len(ids):
            raise ValueError(f"env_ids must not repeat: {ids}")
        self._pool.units.check_whole(ids, "env_ids")
        return ids

    def _pickled(self, value: Any, name: str) -> Pickled:
        return Pickled(value, name, live=self._pool.settings.inline)
