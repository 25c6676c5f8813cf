"""The agents of one env: the columns of each behavior, and each agent's current step."""

from __future__ import annotations

import heapq
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

from vecenv.adapters import base
from vecenv.data.buffers import ACTION, OUTCOME, VIEW, Column, Columns
from vecenv.data.descriptions import Behavior
from vecenv.data.padding import folder_of, mask_column
from vecenv.data.spaces import Tree, mask_width
from vecenv.errors import BadData

_FIELDS = (
    "live", "present", "active", "id", "name", "group", "forbidden",
    "reward", "terminated", "truncated", "group_reward",
)  # fmt: skip
_LABELS = {
    "live": "present",
    "id": "agent_id",
    "name": "agent_id",
    "group": "group_id",
    "forbidden": "action_mask",
}


class AgentGroup:
    """The agents of one behavior in one env."""

    def __init__(self, name: str, behavior: Behavior, pads: bool) -> None:
        self.name = name
        self.behavior = behavior
        self.obs = Tree(behavior.observation_space, "obs")
        self.actions = Tree(behavior.action_space, "action")
        self.mask_width = mask_width(self.actions)
        self._obs_prefix = f"{name}/{folder_of(self.obs) if pads else ''}obs"
        self.obs_names = list(base.view_columns(self._obs_prefix, self.obs))
        self.column = {field: f"{name}/{field}" for field in _FIELDS}
        if pads:
            self.column["forbidden"] = mask_column(name, self.actions)
        self._used = 0  # of an open roster's slots
        self._freed: list[int] = []
        self._action_columns: tuple[str, ...] = ()
        self._action_places: list[int] = []

    def take_slot(self) -> int:
        """The first free slot of an open roster."""
        if self._freed:
            return heapq.heappop(self._freed)
        self._used += 1
        return self._used - 1

    def free_slot(self, slot: int) -> None:
        if self.behavior.roster is None:
            heapq.heappush(self._freed, slot)

    def free_all_slots(self) -> None:
        self._used, self._freed = 0, []

    def action_places(self, columns: tuple[str, ...]) -> list[int]:
        """Where each leaf of its actions is among these columns."""
        if columns is not self._action_columns:
            stems = [column.rpartition("#")[0] for column in columns]
            leaves = range(len(self.actions.leaves))
            self._action_places = [stems.index(f"{self.name}/action{i}") for i in leaves]
            self._action_columns = columns
        return self._action_places

    def columns(self) -> Columns:
        name, slots = self.name, self.behavior.slots
        if self.behavior.roster is None:
            slots = 1 << max(slots - 1, 0).bit_length()  # so that the buffers seldom have to grow
        each = (slots,)
        # A live agent's latest observation stays in the row between its decisions, for the crash row.
        columns = {
            **base.view_columns(self._obs_prefix, self.obs, each),
            f"{name}/live": Column(VIEW, "bool", each, on_crash=0, on_skip=0),
            f"{name}/present": Column(VIEW, "bool", each, on_crash=f"{name}/live", on_skip=0),
            f"{name}/active": Column(VIEW, "bool", each, on_crash=0, on_skip=0),
            f"{name}/id": Column(VIEW, "int64", each),
            f"{name}/reward": Column(OUTCOME, "float64", each, on_crash=0, on_skip=0),
            f"{name}/terminated": Column(OUTCOME, "bool", each, on_crash=0, on_skip=0),
            f"{name}/truncated": Column(OUTCOME, "bool", each, on_crash=f"{name}/live", on_skip=0),
            **base.action_columns(f"{name}/action", self.actions, each),
        }
        if self.mask_width:
            columns[self.column["forbidden"]] = Column(VIEW, "bool", (slots, self.mask_width), on_skip=0)
        if self.behavior.named:
            columns[f"{name}/name"] = Column(VIEW, "object", each)
        if self.behavior.groups:
            columns[f"{name}/group"] = Column(VIEW, "int64", each)
            columns[f"{name}/group_reward"] = Column(OUTCOME, "float64", each, on_crash=0, on_skip=0)
        return {key: self._labelled(key, column) for key, column in columns.items()}

    def _labelled(self, key: str, column: Column) -> Column:
        if column.role == ACTION:
            return column
        field = key.rpartition("/")[2]
        label = f"{column.label or _LABELS.get(field, field)} of behavior {self.name!r}"
        # The slot of an agent that has left keeps what it showed last.
        is_left_over = column.role == VIEW and field not in ("live", "present", "active")
        shown_by = (self.column["live"], self.column["present"]) if is_left_over else ()
        return replace(column, label=label, shown_by=shown_by)


@dataclass(slots=True)
class Agent:
    """One agent's episode. The fields from `present` on describe the current step only."""

    name: Hashable
    group: AgentGroup
    slot: int
    obs: Any = None
    group_id: int = 0
    total: float = 0.0
    decisions: int = 0
    present: bool = False
    reward: float = 0.0
    group_reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    done: bool = False  # either of the two
    mask: Any = None

    def report(
        self, obs: Any, reward: Any = 0.0, terminated: Any = False, truncated: Any = False, mask: Any = None
    ) -> None:
        self.present, self.obs, self.mask = True, obs, mask
        try:
            self.reward = reward if type(reward) is float else base.as_reward(reward)
            self.terminated = terminated is not False and base.as_flag(terminated, "terminated")
            self.truncated = truncated is not False and base.as_flag(truncated, "truncated")
        except BadData as error:
            raise BadData(f"agent {self.name!r}: {error}") from None
        self.done = self.terminated or self.truncated
        self.total += self.reward
