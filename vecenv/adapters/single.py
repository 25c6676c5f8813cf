"""Gymnasium envs with one agent, for `make`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from gymnasium import spaces
from numpy import float64, ndarray  # by name: Python cannot cache lookups in a module that has __getattr__

from vecenv.adapters import base, info_row
from vecenv.data import pickling
from vecenv.data.buffers import OUTCOME, Column
from vecenv.data.infos import INFO_KIND
from vecenv.data.spaces import OBJECT, Tree
from vecenv.specs import Behavior

if TYPE_CHECKING:
    from vecenv.adapters.row_writer import RowWriter

_SEVERAL = "; for an env with several agents, use vecenv.make_multi_agent"


def is_gymnasium(env: Any) -> bool:
    found = [getattr(env, name, None) for name in ("observation_space", "action_space")]
    return all(isinstance(space, spaces.Space) for space in found) and hasattr(env, "step")


class SingleAgent(base.Adapter):
    def __init__(self, env: Any, index: int, writer: RowWriter) -> None:
        super().__init__(env, index, writer)
        self._obs = Tree(env.observation_space, "obs")
        self._actions = Tree(env.action_space, "action")
        obs_columns = base.view_columns("obs", self._obs)
        self._obs_names = list(obs_columns)
        # An array of just this dtype and shape needs no closer look.
        plain = self._obs.flat and self._obs.leaves[0].dtype is not OBJECT and self._obs.leaves[0].shape
        self._dtype = self._obs.leaves[0].dtype if plain else None
        self._shape = self._obs.leaves[0].shape if plain else None
        self._latest: Any = None
        self._info_row = info_row.InfoRow(writer, index)
        self._return, self._length = 0.0, 0
        self.description.behaviors = {
            "agent": Behavior(env.observation_space, env.action_space, 1, ["agent"])
        }
        self.description.columns = {
            **obs_columns,
            "reward": Column(OUTCOME, "float64", on_crash=0),
            **info_row.COLUMNS,
            **base.ENV_FLAGS,
            **base.action_columns("action", self._actions),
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
            else self.env.reset(seed=seed, options=options)
        )
        self._latest, self._info = base.unpack_result(result, "reset", base.RESET_FIELDS)
        self._return, self._length = 0.0, 0

    def write_start(self) -> Any:
        obs = self._latest
        if type(obs) is ndarray and obs.dtype is self._dtype and obs.shape == self._shape:
            self.writer.bank["obs0"][self.index] = obs
        else:
            self._write_obs(obs)
        return self._info_row.write(self._info)

    def step(self, action: tuple[Any, ...]) -> Any:
        result = self.env.step(action[0] if self._actions.flat else self._actions.join(action))
        if type(result) is not tuple or len(result) != 5:
            base.unpack_result(result, "step", base.STEP_FIELDS)
        obs, reward, terminated, truncated, info = result
        writer, index = self.writer, self.index
        if type(reward) is not float:
            reward = float(reward) if type(reward) is float64 else base.as_reward(reward, _SEVERAL)
        if type(obs) is ndarray and obs.dtype is self._dtype and obs.shape == self._shape:
            writer.bank["obs0"][index] = obs
        else:
            self._write_obs(obs)
        writer.cells["reward"][index] = reward
        self._return += reward
        self._length += 1
        if terminated is not False or truncated is not False:
            self._write_end(obs, terminated, truncated)
        if info:
            return self._info_row.write(info)
        writer.cells[INFO_KIND][index] = 0
        return None

    def _write_obs(self, obs: Any) -> None:
        values = self._obs.split(obs, extra_keys=True)
        for name, leaf, value in zip(self._obs_names, self._obs.leaves, values):
            self.writer.bank[name][self.index] = base.encode(value, leaf)

    def _write_end(self, obs: Any, terminated: Any, truncated: Any) -> None:
        if type(terminated) is not bool:
            terminated = base.as_flag(terminated, "terminated", _SEVERAL)
        if type(truncated) is not bool:
            truncated = base.as_flag(truncated, "truncated", _SEVERAL)
        if terminated or truncated:
            self.writer.cells["terminated"][self.index] = terminated
            self.writer.cells["truncated"][self.index] = truncated
            self.writer.episodes.append((self._return, self._length))
            self._latest, self.ended = obs, True

    def raw_final(self) -> bytes | None:
        obs = self._latest
        if type(obs) is ndarray and obs.dtype is self._dtype:
            return None
        try:
            return pickling.dumps(obs)
        except Exception:  # an extra key that cannot travel; the row has all that the space names
            return None
