"""`VectorEnv`: a pool of single-agent envs."""

from __future__ import annotations

import copy
import pickle
import warnings
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector.utils import batch_space

from vecenv.data import infos
from vecenv.data.buffers import ACTIONS, Bank, quick_index
from vecenv.data.infos import INFO_KIND
from vecenv.data.spaces import OBJECT, Tree
from vecenv.pool.rows import Batch
from vecenv.specs import BehaviorSpec
from vecenv.vector.actions import SingleAgentActions
from vecenv.vector.base import BaseVectorEnv, Seed
from vecenv.vector.tensors import Field

_BOOL, _FLOAT32 = np.dtype(bool), np.dtype(np.float32)


class VectorEnv(BaseVectorEnv, gymnasium.vector.VectorEnv):
    """Made by `vecenv.make`."""

    _reserves_crashed = True

    def _adopt_specs(self) -> None:
        behavior = self._pool.specs.of_env[0].behaviors["agent"]
        self.single_observation_space = behavior.observation_space
        self.single_action_space = behavior.action_space
        self.observation_space = batch_space(behavior.observation_space, self.num_envs)
        self.action_space = batch_space(behavior.action_space, self.num_envs)
        if self._pool.settings.seed is not None:
            self.action_space.seed(self._pool.settings.seed)
        self._obs = Tree(behavior.observation_space, "obs")
        self._row_infos = self._pool.rows.row_infos
        self._action_tree = Tree(behavior.action_space, "actions")
        self._actions = SingleAgentActions(self._action_tree)
        self._numeric = [
            (f"obs{i}", self._output.obs_dtype(leaf.dtype))
            for i, leaf in enumerate(self._obs.leaves)
            if leaf.dtype is not OBJECT
        ]
        self._outcomes = [("reward", self._output.reward_dtype), ("terminated", _BOOL), ("truncated", _BOOL)]
        self._columns = self._numeric + self._outcomes + [("crashed", _BOOL)] * (self.device is not None)
        self._names, self._dtypes = zip(*self._columns)
        self._plain = (
            self._obs.flat and bool(self._numeric) and not getattr(self._output, "casts_late", False)
        )
        self._same_step = self.autoreset_mode == gymnasium.vector.AutoresetMode.SAME_STEP
        usual = self._plain and self._same_step and self._output.copy and self._output.on_cpu
        self._wrap: Any = self._output.wrap if usual else None

    @property
    def behavior_specs(self) -> dict[str, BehaviorSpec]:
        return {"agent": BehaviorSpec(self.single_observation_space, self.single_action_space, 1)}

    @property  # type: ignore[misc]
    def np_random(self) -> Any:
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> Any:
        return self.get_attr("np_random_seed")

    def reset(
        self, *, seed: Seed = None, options: Mapping[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset all envs, or those in `options["reset_mask"]`, and return every env's observation."""
        return self._reset_results(self._end_reset(self._begin_reset(seed, options)))

    def _reset_results(self, batch: Batch) -> tuple[Any, dict[str, Any]]:
        return self._whole_obs(batch), self._infos(batch)

    def _whole_obs(self, batch: Batch) -> Any:
        leaves = self._output.deliver([(batch.bank[name], dtype) for name, dtype in self._numeric])
        return self._join_obs(leaves, batch, {})

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Step every env: `(obs, reward, terminated, truncated, info)`."""
        pool = self._pool
        pool.check_sendable(None)
        columns = self._actions.write(actions, pool.rows.table.banks[ACTIONS], None, self.num_envs)
        batch = pool.step(columns)
        return self._usual_results(batch) if self._wrap else self._results(batch)

    def send(self, actions: Any, env_ids: Any = None) -> None:
        """Start stepping all envs, or those named, and return at once."""
        pool = self._pool
        ids = None if env_ids is None else self._ids(env_ids)
        pool.check_sendable(ids)
        if ids != []:
            count = self.num_envs if ids is None else len(ids)
            pool.send(ids, self._actions.write(actions, pool.rows.table.banks[ACTIONS], ids, count))

    def recv(
        self, batch_size: int | None = None, timeout: float | None = None
    ) -> tuple[Any, Any, Any, Any, dict[str, Any], np.ndarray]:
        """The results of the first `batch_size` envs to finish, or of all running ones, and their ids."""
        batch, env_ids = self._receive(batch_size, timeout)
        return (*self._results(batch), env_ids)

    def sample_actions(self) -> Any:
        """A random batch of actions, on the pool's device."""
        sample = self.action_space.sample()
        if self.device is None:
            return sample
        tree, values = self._action_tree, self._action_tree.split(sample)
        fields = [
            (value, value.dtype) for leaf, value in zip(tree.leaves, values) if leaf.dtype is not OBJECT
        ]
        tensors = iter(self._output.deliver(fields))
        return tree.join(
            [v if leaf.dtype is OBJECT else next(tensors) for leaf, v in zip(tree.leaves, values)]
        )

    def _usual_results(self, batch: Batch) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """`_results` for the default options, every env and one observation array, with no detours."""
        _, bank, _, finals, final_bank, _ = batch
        wrap, dtype = self._wrap, self._dtypes[0]
        array = bank["obs0"].astype(dtype)
        obs = last = wrap(array)
        reward = wrap(bank["reward"].astype(_FLOAT32))
        terminated, truncated = wrap(bank["terminated"].copy()), wrap(bank["truncated"].copy())
        crashed = wrap(bank["crashed"].copy())
        info = self._infos(batch)
        if finals:
            array, ended, bare = array.copy(), np.zeros(len(array), _BOOL), True
            rows, kinds = final_bank["obs0"], final_bank[INFO_KIND]
            for env, (packed, _) in finals.items():
                array[env], ended[env] = rows[env], True
                bare = bare and not (packed or kinds.item(env))
            last = wrap(array)
            info["final_info"] = {} if bare else self._final_infos(batch, _final_rows(batch), len(array))
            info["_final_info"] = ended
        info["crashed"], info["final_obs"] = crashed, last
        return obs, reward, terminated, truncated, info

    def _results(self, batch: Batch) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        bank, ids, count = batch.bank, batch.env_ids, len(self._numeric)
        if ids is None:
            fields = list(zip(map(bank.__getitem__, self._names), self._dtypes))
        else:
            index = quick_index(ids)
            views = type(index) is slice
            fields = [(bank[name][index].astype(dtype, copy=views), dtype) for name, dtype in self._columns]
        on_device = self.device is not None
        rows = _final_rows(batch) if batch.finals else {}
        if rows and on_device:
            fields += [
                _with_finals(field, batch.final_bank[name], rows)
                for field, (name, _) in zip(fields, self._numeric)
            ]
        values = self._output.deliver(fields)
        obs = values[0] if self._plain else self._join_obs(values, batch, {})
        info = self._infos(batch)
        if rows:
            self._add_finals(info, batch, rows)
        if on_device:
            info["crashed"] = values[count + 3]
            if self._same_step:
                finals = values[count + 4 :]
                info["final_obs"] = (
                    obs if not rows else finals[0] if self._plain else self._join_obs(finals, batch, rows)
                )
        elif batch.any_crashed:
            crashed = bank["crashed"].copy() if ids is None else bank["crashed"][ids]
            info["crashed"] = crashed | info["crashed"].astype(bool) if "crashed" in info else crashed
            info["_crashed"] = crashed | info.get("_crashed", False)
        return obs, values[count], values[count + 1], values[count + 2], info

    def _join_obs(self, numeric: list[Any], batch: Batch, finals: Mapping[int, int]) -> Any:
        """The observation whose numeric leaves are given. For envs in `finals`, the final one."""
        given, leaves = iter(numeric), []
        for i, leaf in enumerate(self._obs.leaves):
            if leaf.dtype is OBJECT:
                ids = range(self.num_envs) if batch.env_ids is None else batch.env_ids
                banks = [(batch.final_bank if env in finals else batch.bank, env) for env in ids]
                leaves.append(tuple(pickle.loads(bank[f"obs{i}"][env]) for bank, env in banks))
            else:
                leaves.append(self._output.finish_obs(next(given)))
        return self._obs.join(leaves)

    def _infos(self, batch: Batch) -> dict[str, Any]:
        info = self._row_infos.batch(batch.bank, batch.env_ids, batch.infos)
        return self._free_crashed(info) if "crashed" in info else info

    def _free_crashed(self, info: dict[str, Any]) -> dict[str, Any]:
        """An env's own `crashed`, such as a driving simulator's, must not pass for a crash row."""
        if self._reserves_crashed:
            warnings.warn(
                'info["crashed"] marks crash rows, so the env\'s own key is now "env_crashed"', stacklevel=5
            )
            info["env_crashed"], info["_env_crashed"] = info.pop("crashed"), info.pop("_crashed")
        return info

    def _add_finals(self, info: dict[str, Any], batch: Batch, rows: Mapping[int, int]) -> None:
        count = self.num_envs if batch.env_ids is None else len(batch.env_ids)
        mask = infos.mask(rows.values(), count)
        info["final_info"], info["_final_info"] = self._final_infos(batch, rows, count), mask
        if self.device is None:
            finals = {
                row: self._final_obs(batch.final_bank, env, batch.finals[env][1]) for env, row in rows.items()
            }
            info["final_obs"], info["_final_obs"] = infos.objects(finals, count), mask.copy()

    def _final_infos(self, batch: Batch, rows: Mapping[int, int], count: int) -> dict[str, Any]:
        packed: list[infos.Packed | None] = [None] * count
        for env, row in rows.items():
            packed[row] = self._pool.rows.final_info_of(batch, env)
        return infos.batch(packed) if any(packed) else {}

    def _final_obs(self, bank: Bank, env: int, raw: bytes | None) -> Any:
        if raw is not None:
            return pickle.loads(raw)
        values = [bank[f"obs{i}"][env] for i in range(len(self._obs.leaves))]
        return self._obs.join([pickle.loads(v) if isinstance(v, bytes) else copy.copy(v) for v in values])


def _final_rows(batch: Batch) -> dict[int, int]:
    """For each env that was reset in this step, its row in the batch."""
    if batch.env_ids is None:
        return {env: env for env in batch.finals}
    return {env: row for row, env in enumerate(batch.env_ids) if env in batch.finals}


def _with_finals(field: Field, finals: np.ndarray, rows: Mapping[int, int]) -> Field:
    array = field[0].copy()
    for env, row in rows.items():
        array[row] = finals[env]
    return array, field[1]
