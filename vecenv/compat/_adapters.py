"""The drop-ins' side of a worker. Their originals check nothing, and hand each value on as it is.

Workers import this, so it imports little.
"""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv.adapters import base
from vecenv.adapters.single import SingleAgent
from vecenv.data import pickling
from vecenv.data.buffers import ACTION, OUTCOME, VIEW, Column
from vecenv.data.spaces import OBJECT, Leaf, Tree, as_array, is_tensor
from vecenv.errors import BadData

# Columns that only the drop-ins have. A reward's type is NumPy's letter for it, or zero for a float.
WHOLE_ACTION, REWARD_TYPE = "action#whole", "reward#type"
OBS_CHECKSUM = "obs#checksum"  # of one that is only in its payload, so that a replay is checked by it too


class Casting(SingleAgent):
    """As in Gymnasium, an observation that is out of its space is cast, at any loss.

    Actions and rewards may be anything. The spaces that are `loose` need only agree in shape and dtype.
    """

    def __init__(self, *arguments: Any, mode: AutoresetMode | None, loose: tuple[str, ...]) -> None:
        self._mode = mode
        self._loose = loose
        super().__init__(*arguments)

    def _describe(self) -> None:
        super()._describe()
        description = self.description
        description.columns[WHOLE_ACTION] = Column(ACTION, "object")
        description.columns[REWARD_TYPE] = Column(OUTCOME, "uint8")
        description.steps_past_end = self._mode == AutoresetMode.DISABLED
        for kind in self._loose:
            leaves = Tree(getattr(self.env, f"{kind}_space"), kind).leaves
            description.compared[kind] = [f"{leaf.label}: {leaf.dtype}{leaf.shape}" for leaf in leaves]

    def skip_reset(self, *_: Any) -> None:
        """For a pool that is stepped before any reset. Only a crash row can show this observation."""
        leaves = [
            None if leaf.dtype is OBJECT else np.zeros(leaf.shape, leaf.dtype) for leaf in self._obs.leaves
        ]
        self._latest = self._obs.join(leaves)
        self._info = {}
        self.starts_as_built = True

    def write_start(self, row: int) -> None:
        self.starts_as_built = False
        super().write_start(row)

    def _join_action(self, values: Any) -> Any:
        return values if WHOLE_ACTION in self.writer.action_columns else super()._join_action(values)

    def _as_reward(self, reward: Any, row: int) -> float:
        array = as_array(reward, "the reward")
        self.writer.cells[REWARD_TYPE][row] = ord(array.dtype.char)
        if array.ndim:
            self.writer.add_payload(row, "reward", pickling.dumps(array))
        return float(array.sum())

    def _refuse_obs(self, error: BadData, terminated: Any, truncated: Any) -> None:
        """An original never stacks an observation that a reset follows. `raw_final` carries it."""
        if not (self._mode == AutoresetMode.SAME_STEP and (terminated or truncated)):
            raise error

    def _encode_obs(self, obs: Any, row: int) -> None:
        values = self._obs.split(obs, extra_keys=True)
        for name, leaf, value in zip(self._obs_names, self._obs.leaves, values):
            self.writer.arrays[name][row] = self._cast(value, leaf)

    def _cast(self, value: Any, leaf: Leaf) -> Any:
        try:
            return base.encode(value, leaf)
        except BadData as error:
            if leaf.dtype is OBJECT:
                raise
            array = as_array(value, leaf.label)
            cast = np.zeros(leaf.shape, leaf.dtype)
            if array.size in (1, cast.size):
                np.copyto(cast.reshape(-1), array.reshape(-1), casting="unsafe")
            else:
                self._refuse_size(error)
            return cast

    def _refuse_size(self, error: BadData) -> None:
        raise error


class Passing(Casting):
    """As in SB3 and MAPPO, an observation that is out of its space reaches the trainer as it is."""

    _is_blank = False  # the row being written lacks some of its observation

    def _describe(self) -> None:
        super()._describe()
        self.description.columns[OBS_CHECKSUM] = Column(VIEW, "uint32", label="obs")

    def _encode_obs(self, obs: Any, row: int) -> None:
        self._is_blank = False
        raw = None
        if not self._fill_row(obs, row):
            self._latest = obs
            raw = self.raw_final()
        if raw is not None:
            self.writer.add_payload(row, "obs", raw)
        self.writer.cells[OBS_CHECKSUM][row] = zlib.crc32(raw) if raw and self._is_blank else 0

    def _fill_row(self, obs: Any, row: int) -> bool:
        """Returns whether it shows the observation exactly."""
        super()._encode_obs(obs, row)
        return all(map(_is_exact, self._obs.split(obs, extra_keys=True), self._obs.leaves))

    def _refuse_size(self, error: BadData) -> None:
        self._is_blank = True


class Unchecked(Passing):
    """As in Tianshou, an observation need not even be nested as its space is."""

    def _fill_row(self, obs: Any, row: int) -> bool:
        try:
            return super()._fill_row(obs, row)
        except BadData:
            base.encode(obs, Leaf("obs", self._obs.space, OBJECT, ()))  # which raises if it cannot travel
            self._is_blank = True
            return False

    def get_or_none(self, name: str, _: None = None) -> Any:
        return self.get_attr(name) if self.has_attr(name) else None

    def seed_actions(self, _: str, seed: int | None) -> None:
        self.env.action_space.seed(seed)


def _is_exact(value: Any, leaf: Leaf) -> bool:
    if leaf.dtype is OBJECT or is_tensor(value):
        return True
    array = np.asarray(value)
    return array.dtype == leaf.dtype and array.shape == leaf.shape
