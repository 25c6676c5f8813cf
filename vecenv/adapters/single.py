"""Gymnasium envs with one agent, for `make`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gymnasium import spaces

# By name: Python cannot cache lookups in a module that has __getattr__.
from numpy import asarray, copyto, float64, ndarray, zeros

from vecenv.adapters import base, info_row
from vecenv.adapters.base import STEPS
from vecenv.adapters.row_writer import RowWriter
from vecenv.data import pickling
from vecenv.data.buffers import ACTION, COMMON_COLUMNS, OUTCOME, Column
from vecenv.data.descriptions import Behavior
from vecenv.data.spaces import OBJECT, Leaf, Tree, as_array, is_tensor
from vecenv.errors import BadData

_SEVERAL = "; for an env with several agents, use vecenv.make_multi_agent"
_VECTOR = f"{_SEVERAL}. Only the drop-ins in vecenv.compat take a vector of rewards"
# Columns that only the drop-ins have. A reward's type is NumPy's letter for it, or zero for a float.
WHOLE_ACTION, REWARD_TYPE = "action#whole", "reward#type"
_LENIENT_COLUMNS = {WHOLE_ACTION: Column(ACTION, "object"), REWARD_TYPE: Column(OUTCOME, "uint8")}


def is_gymnasium(env: Any) -> bool:
    found = [getattr(env, name, None) for name in ("observation_space", "action_space")]
    return all(isinstance(space, spaces.Space) for space in found) and hasattr(env, "step")


def _is_exact(value: Any, leaf: Leaf) -> bool:
    if leaf.dtype is OBJECT or is_tensor(value):
        return True
    array = asarray(value)
    return array.dtype == leaf.dtype and array.shape == leaf.shape


class SingleAgent(base.Adapter):
    def __init__(self, env: Any, index: int, writer: RowWriter, progress: memoryview) -> None:
        super().__init__(env, index, writer, progress)
        self._obs = Tree(env.observation_space, "obs")
        self._actions = Tree(env.action_space, "action")
        obs_columns = base.view_columns("obs", self._obs)
        self._obs_names = list(obs_columns)
        self._flat_actions = self._actions.flat
        self._dtype = self._obs.leaves[0].dtype if self._obs.flat and self._obs.leaves[0].shape else None
        self._is_vector = self._obs.flat and len(self._obs.leaves[0].shape) == 1
        self._latest: Any = None
        self._info_row = info_row.InfoRow(writer)
        self._keywords = base.reset_keywords(env)
        self.description.takes_seed = "seed" in self._keywords
        self.description.behaviors = {
            "agent": Behavior(env.observation_space, env.action_space, 1, ["agent"])
        }
        self.description.columns = {
            **obs_columns,
            "reward": Column(OUTCOME, "float64", on_crash=0),
            **info_row.COLUMNS,
            **COMMON_COLUMNS,
            **base.action_columns("action", self._actions),
            **({} if writer.misfits == "refuse" else _LENIENT_COLUMNS),
        }
        writer.declare(index, self.description)

    @classmethod
    def fits(cls, env: Any) -> bool:
        return is_gymnasium(env)

    def reset(self, seed: int | None, options: Mapping[str, Any] | None) -> None:
        # As in Gymnasium, an autoreset passes no arguments.
        result = (
            self.env.reset()
            if seed is None and options is None
            else base.gymnasium_reset(self.env, self._keywords, seed, options)
        )
        if type(result) is not tuple or len(result) != 2:
            base.unpack_result(result, "reset", base.RESET_FIELDS)
        self._latest, self._info = result
        self._return, self._length = 0.0, 0

    def skip_reset(self, *_: Any) -> None:
        """For a drop-in that is stepped before any reset. Only a crash row can show this observation."""
        leaves = [
            None if leaf.dtype is OBJECT else zeros(leaf.shape, leaf.dtype) for leaf in self._obs.leaves
        ]
        self._latest, self._info = self._obs.join(leaves), {}

    def write_start(self, row: int) -> None:
        self._write_obs(self._latest, row)
        if self._info:
            self._info_row.write(self._info, row)

    def step(self, action: Any, row: int) -> bool:
        if not self._flat_actions and WHOLE_ACTION not in self.writer.action_columns:
            action = self._actions.join([action] if len(self._actions.leaves) == 1 else action)
        result = self.env.step(action)
        if type(result) is not tuple or len(result) != 5:
            base.unpack_result(result, "step", base.STEP_FIELDS)
        obs, reward, terminated, truncated, info = result
        if type(reward) is not float:
            reward = float(reward) if type(reward) is float64 else self._as_reward(reward, row)
        cells = self.writer.cells
        cells["reward"][row] = reward
        cells["episode_return"][row] = self._return = self._return + reward
        cells["episode_length"][row] = self._length = self._length + 1
        try:
            self._write_obs(obs, row)
        except BadData:
            # A drop-in's original never stacks an observation that a reset follows. `raw_final` carries it.
            if self.writer.misfits == "refuse" or not (self.writer.same_step and (terminated or truncated)):
                raise
        if info:
            self._info_row.write(info, row)
        self.progress[STEPS] += 1
        if terminated is False and truncated is False:
            return False
        if type(terminated) is not bool:
            terminated = base.as_flag(terminated, "terminated", _SEVERAL)
        if type(truncated) is not bool:
            truncated = base.as_flag(truncated, "truncated", _SEVERAL)
        if terminated or truncated:
            self._latest = obs
            self._end_episode(row, terminated, truncated, info)
        return self.ended

    def _as_reward(self, reward: Any, row: int) -> float:
        if self.writer.misfits == "refuse":
            return base.as_reward(reward, _VECTOR)
        array = as_array(reward, "the reward")
        self.writer.cells[REWARD_TYPE][row] = ord(array.dtype.char)
        if array.ndim:
            self.writer.add_payload(row, "reward", pickling.dumps(array))
        return float(array.sum())

    def _write_obs(self, obs: Any, row: int) -> None:
        writer = self.writer
        if row in writer.vectors:
            try:
                # A memoryview takes only its own type and shape, and checks both quicker than we could.
                writer.vectors[row][:] = obs
                return
            except (TypeError, ValueError, NotImplementedError):
                pass
        elif self._is_vector:
            writer.vectors[row] = writer.arrays["obs0"][row].data
        if self._obs.flat and writer.misfits == "refuse":
            writer.arrays["obs0"][row] = base.encode(obs, self._obs.leaves[0])
            return
        values = self._obs.split(obs, extra_keys=True)
        encode = base.encode if writer.misfits == "refuse" else self._encode_anyhow
        for name, leaf, value in zip(self._obs_names, self._obs.leaves, values):
            writer.arrays[name][row] = encode(value, leaf)
        if writer.misfits == "pass" and not all(map(_is_exact, values, self._obs.leaves)):
            self._latest = obs
            if (raw := self.raw_final()) is not None:
                writer.add_payload(row, "obs", raw)

    def _encode_anyhow(self, value: Any, leaf: Leaf) -> Any:
        try:
            return base.encode(value, leaf)
        except BadData:
            if leaf.dtype is OBJECT:
                raise
            array, row = as_array(value, leaf.label), zeros(leaf.shape, leaf.dtype)
            if array.size in (1, row.size):
                copyto(row.reshape(-1), array.reshape(-1), casting="unsafe")
            elif self.writer.misfits == "cast":
                raise
            return row

    def raw_final(self) -> bytes | None:
        obs = self._latest
        if type(obs) is ndarray and obs.dtype is self._dtype and obs.shape == self._obs.leaves[0].shape:
            return None
        try:
            leaves = self._obs.split(obs, extra_keys=True)
        except BadData:  # a drop-in's last observation may be anything
            leaves = []
        # The trainer may lack a tensor's device.
        if any(is_tensor(leaf) and leaf.device.type != "cpu" for leaf in leaves):
            return None
        try:
            return pickling.dumps(obs)
        except Exception:  # an extra key that cannot travel; the row has all that the space names
            return None
