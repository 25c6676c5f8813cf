"""Gymnasium envs with one agent, for `make`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gymnasium import spaces

# By name: Python cannot cache lookups in a module that has __getattr__.
from numpy import float64, ndarray

from vecenv.adapters import base, info_row
from vecenv.adapters.base import STEPS
from vecenv.adapters.row_writer import RowWriter
from vecenv.data import pickling
from vecenv.data.buffers import COMMON_COLUMNS, OUTCOME, Column
from vecenv.data.descriptions import Behavior
from vecenv.data.spaces import Tree, is_tensor
from vecenv.errors import BadData

_SEVERAL = "; for an env with several agents, use vecenv.make_multi_agent"
_VECTOR = f"{_SEVERAL}. Only the drop-ins in vecenv.compat take a vector of rewards"


def is_gymnasium(env: Any) -> bool:
    found = [getattr(env, name, None) for name in ("observation_space", "action_space")]
    return all(isinstance(space, spaces.Space) for space in found) and hasattr(env, "step")


class SingleAgent(base.Adapter):
    """It refuses values that do not fit their spaces.

    A subclass may do otherwise in `_describe`, `_join_action`, `_as_reward`, `_encode_obs` and `_refuse_obs`.
    """

    def __init__(self, env: Any, index: int, writer: RowWriter, progress: memoryview) -> None:
        super().__init__(env, index, writer, progress)
        self._obs = Tree(env.observation_space, "obs")
        self._actions = Tree(env.action_space, "action")
        self._obs_names = list(base.view_columns("obs", self._obs))
        self._flat_actions = self._actions.flat
        self._dtype = self._obs.leaves[0].dtype if self._obs.flat and self._obs.leaves[0].shape else None
        self._is_vector = self._obs.flat and len(self._obs.leaves[0].shape) == 1
        self._latest: Any = None
        self._info_row = info_row.InfoRow(writer)
        self._keywords = base.reset_keywords(env)
        self._describe()
        writer.declare(index, self.description)

    def _describe(self) -> None:
        env = self.env
        self.description.takes_seed = "seed" in self._keywords
        self.description.behaviors = {
            "agent": Behavior(env.observation_space, env.action_space, 1, ["agent"])
        }
        self.description.columns = {
            **base.view_columns("obs", self._obs),
            "reward": Column(OUTCOME, "float64", on_crash=0, label="reward"),
            **info_row.COLUMNS,
            **COMMON_COLUMNS,
            **base.action_columns("action", self._actions),
        }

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

    def write_start(self, row: int) -> None:
        self._write_obs(self._latest, row)
        if self._info:
            self._info_row.write(self._info, row)

    def step(self, action: Any, row: int) -> bool:
        if not self._flat_actions:
            action = self._join_action(action)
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
        except BadData as error:
            self._refuse_obs(error, terminated, truncated)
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

    def _join_action(self, values: Any) -> Any:
        return self._actions.join([values] if len(self._actions.leaves) == 1 else values)

    def _as_reward(self, reward: Any, row: int) -> float:
        return base.as_reward(reward, _VECTOR)

    def _refuse_obs(self, error: BadData, terminated: Any, truncated: Any) -> None:
        raise error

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
        self._encode_obs(obs, row)

    def _encode_obs(self, obs: Any, row: int) -> None:
        arrays = self.writer.arrays
        if self._obs.flat:
            arrays["obs0"][row] = base.encode(obs, self._obs.leaves[0])
            return
        values = self._obs.split(obs, extra_keys=True)
        for name, leaf, value in zip(self._obs_names, self._obs.leaves, values):
            arrays[name][row] = base.encode(value, leaf)

    def raw_final(self) -> bytes | None:
        obs = self._latest
        if type(obs) is ndarray and obs.dtype is self._dtype and obs.shape == self._obs.leaves[0].shape:
            return None
        try:
            leaves = self._obs.split(obs, extra_keys=True)
        except BadData:  # one that `_refuse_obs` has let pass
            leaves = []
        # The trainer may lack a tensor's device.
        if any(is_tensor(leaf) and leaf.device.type != "cpu" for leaf in leaves):
            return None
        try:
            return pickling.dumps(obs)
        except Exception:  # an extra key that cannot travel; the row has all that the space names
            return None
