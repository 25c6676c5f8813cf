"""Envs that are already vectorized, for `make(..., batched=True)`. One fills all of its worker's rows."""

from __future__ import annotations

import pickle
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv.adapters import base, batched_libraries, chance
from vecenv.adapters.batched_libraries import NAME_THE_MODE
from vecenv.adapters.row_writer import RowWriter
from vecenv.data import batched_infos, infos
from vecenv.data.batched_infos import FINAL_OBS_KEYS
from vecenv.data.buffers import COMMON_COLUMNS, ENDED, FINAL, OUTCOME, Column
from vecenv.data.descriptions import Behavior, Fingerprint
from vecenv.data.spaces import OBJECT, Tree, cast, is_tensor
from vecenv.errors import BadData, BadEnv

_BOOL, _FLOAT = np.dtype(bool), np.dtype(np.float64)
_FINAL_KEYS = {mask + key for key in (*FINAL_OBS_KEYS, "final_info") for mask in ("", "_")}


class Batched(base.Adapter):
    """The env resets its own rows, so to its worker a step never ends an episode."""

    KIND = "a vector env"
    METHODS = ("reset", "step", "num_envs", "single_observation_space", "single_action_space")
    REPLAYABLE = False

    def __init__(
        self, env: Any, index: int, writer: RowWriter, progress: memoryview, mode: AutoresetMode | None
    ) -> None:
        """`mode` is the one that was given to `make`."""
        super().__init__(env, index, writer, progress)
        self._count = len(writer.env_ids)
        if env.num_envs != self._count:
            raise BadEnv(f"the factory was given num_envs={self._count}, but its env has {env.num_envs}")
        envpool = batched_libraries.envpool_config(env)
        if envpool is not None:
            batched_libraries.check_envpool(envpool)
        self._obs = Tree(env.single_observation_space, "obs")
        self._actions = Tree(env.single_action_space, "action")
        for leaf in self._obs.leaves + self._actions.leaves:
            if leaf.dtype is OBJECT:
                raise BadEnv(f"batched=True needs spaces with fixed shapes, but {leaf.label} is {leaf.space}")
        described = self.description
        described.mode = batched_libraries.autoreset_mode(env, described.metadata, mode)
        self._mode_is_a_guess = mode is None and "autoreset_mode" not in described.metadata
        # EnvPool's reset has the parameter, and ignores it.
        described.takes_seed = envpool is None and base.reset_takes(env, "seed")
        described.behaviors = {"agent": Behavior(self._obs.space, self._actions.space, 1, ["agent"])}
        described.columns = {
            **base.view_columns("obs", self._obs),
            "reward": Column(OUTCOME, "float64", on_crash=0),
            **COMMON_COLUMNS,
            **base.action_columns("action", self._actions),
        }
        self._same_step = described.mode == AutoresetMode.SAME_STEP
        # An episode's length after the step that follows the end of the one before.
        self._first_length = int(described.mode != AutoresetMode.NEXT_STEP)
        self._watch: chance.ChanceWatch | None = None
        if envpool is None:
            self._watch = chance.ChanceWatch(env)
        else:
            described.fingerprint = chance.fingerprint_of_envpool(envpool)
        writer.declare(index, described)

    def reset(self, seed: int | None, options: Mapping[str, Any] | None) -> None:
        self._seed = seed if self.description.takes_seed else None
        given = {"seed": self._seed, "options": options}
        result = self.env.reset(**{name: value for name, value in given.items() if value is not None})
        self._start = base.unpack_result(result, "reset", base.RESET_FIELDS)
        # An env that gives tensors takes them too, on the same device.
        leaves = self._obs.split(self._start[0], extra_keys=True)
        self._device = next((leaf.device for leaf in leaves if is_tensor(leaf)), None)
        self._returns, self._lengths = np.zeros(self._count), np.zeros(self._count, np.int64)
        self._over = np.zeros(0, np.int64)  # the rows that ended in the last step

    def write_start(self, row: int) -> None:
        obs, info = self._start
        self._write_obs(obs, row)
        self._row = row  # where the latest observations are
        self._add_info(row, "infos", batched_infos.as_dict(info, self._count))
        if self._watch is not None:
            self._report(self._watch, self._watch.after_reset(self._seed, self._latest_leaves()))

    def _latest_leaves(self) -> list[np.ndarray]:
        rows = slice(self._row, self._row + self._count)
        return [self.writer.arrays[f"obs{i}"][rows] for i in range(len(self._obs.leaves))]

    def _report(self, watch: chance.ChanceWatch, fingerprint: Fingerprint | None) -> None:
        if watch.is_over:
            self._watch = None
        if fingerprint is not None:
            self.description.fingerprint = fingerprint
            self.writer.declare(self.index, self.description)

    def _add_info(self, row: int, key: str, info: Mapping[Any, Any]) -> None:
        if info:
            self.writer.add_payload(row, key, batched_infos.pack(self._count, info))

    def step(self, action: Any, row: int) -> bool:
        leaves = [action] if len(self._actions.leaves) == 1 else action
        if self._device is not None:
            leaves = self._as_tensors(leaves)
        if self.evaluating and len(self._over) and self.description.mode == AutoresetMode.DISABLED:
            self.env.reset(
                options={"reset_mask": infos.mask(self._over, self._count)}
            )  # so that the rest can go on
        result = self.env.step(self._actions.join(leaves))
        obs, reward, terminated, truncated, info = base.unpack_result(result, "step", base.STEP_FIELDS)
        arrays, rows, shape = self.writer.arrays, slice(row, row + self._count), (self._count,)
        info = batched_infos.as_dict(info, self._count)
        arrays["reward"][rows] = reward = cast(reward, _FLOAT, shape, "the reward")
        terminated, truncated = (
            cast(terminated, _BOOL, shape, "terminated"),
            cast(truncated, _BOOL, shape, "truncated"),
        )
        if len(self._over):
            self._returns[self._over], self._lengths[self._over] = 0, self._first_length - 1
        self._returns += reward
        self._lengths += 1
        arrays["episode_return"][rows], arrays["episode_length"][rows] = self._returns, self._lengths
        self._over = over = (terminated | truncated).nonzero()[0]
        if len(over):
            ended = over + row
            arrays["terminated"][ended], arrays["truncated"][ended] = terminated[over], truncated[over]
            arrays["flags"][ended], arrays["episode_over"][ended] = ENDED, True
            info = self._take_final_obs(info)
        self._write_obs(obs, row)
        self._row = row
        self._write_infos(info, row)
        if self._watch is not None:
            starts = over if self._same_step else np.flatnonzero(self._lengths == 0)
            self._report(self._watch, self._watch.after_step(self._latest_leaves(), starts))
        self.progress[base.STEPS] += self._count
        self.progress[base.EPISODES] += len(over)
        return False

    def _as_tensors(self, batches: Any) -> list[Any]:
        torch = sys.modules["torch"]
        return [
            torch.as_tensor(batch.astype(leaf.dtype, copy=False), device=self._device)
            for leaf, batch in zip(self._actions.leaves, batches)
        ]

    def _write_obs(self, obs: Any, row: int) -> None:
        for i, (leaf, value) in enumerate(zip(self._obs.leaves, self._obs.split(obs, extra_keys=True))):
            batch = cast(value, leaf.dtype, (self._count, *leaf.shape), leaf.label)
            self.writer.arrays[f"obs{i}"][row : row + self._count] = batch

    def _write_infos(self, info: Mapping[Any, Any], row: int) -> None:
        last = info
        if self._same_step:
            last = batched_infos.as_dict(info.get("final_info"), self._count)
            self._add_info(row, "final_infos", last)
            info = {key: value for key, value in info.items() if key not in _FINAL_KEYS}
        self._add_info(row, "infos", info)
        if last and len(self._over):
            endings = {}
            for position in self._over.tolist():
                summary = batched_infos.summary_of(last, position, self._count)
                endings[self.index + position] = pickle.dumps(summary), self.games.score(summary), True, None
            self.writer.add_payload(row, "endings", endings)

    def _take_final_obs(self, info: Mapping[Any, Any]) -> Mapping[Any, Any]:
        """In a step that ends episodes, before its observations are written. Returns the step's info."""
        key = next((key for key in FINAL_OBS_KEYS if info.get(key) is not None), None)
        if self._same_step and key is None:
            return self._repeat_last_obs(info)
        if self._same_step:
            self._write_final_obs(info[key])
        elif key is not None and self._mode_is_a_guess:
            raise BadData(f"its info has {key!r}, but it names no autoreset mode. {NAME_THE_MODE}")
        return info

    def _write_final_obs(self, finals: Any) -> None:
        """Gymnasium gives an object for each env, and ALE a whole batch."""
        first = self.writer.buffers.num_envs * FINAL + self.index
        if not (isinstance(finals, np.ndarray) and finals.dtype == OBJECT):
            self._write_obs(finals, first)
            return
        for position in self._over.tolist():
            values = self._obs.split(finals[position], extra_keys=True)
            for i, (leaf, value) in enumerate(zip(self._obs.leaves, values)):
                self.writer.arrays[f"obs{i}"][first + position] = base.encode(value, leaf)

    def _repeat_last_obs(self, info: Mapping[Any, Any]) -> Mapping[Any, Any]:
        """For an env that never shows an episode's last observation, as many of Isaac Lab's do not."""
        warnings.warn(
            "This env resets in the same step, but its info has no 'final_obs'. The observation before an "
            "episode's last step stands in for it, where info['final_obs_repeated'] is true.",
            stacklevel=1,
        )
        first = self.writer.buffers.num_envs * FINAL + self.index
        for i in range(len(self._obs.leaves)):
            column = self.writer.arrays[f"obs{i}"]
            column[first + self._over] = column[self._row + self._over]
        return {"final_info": info, **info, "final_obs_repeated": infos.mask(self._over, self._count)}
