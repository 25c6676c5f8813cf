"""What all envs with several agents share: giving agents slots, and writing their rows."""

from __future__ import annotations

import abc
import hashlib
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from vecenv.adapters import base
from vecenv.adapters.agent_groups import Agent, AgentGroup
from vecenv.adapters.masks import flat_mask
from vecenv.adapters.row_writer import RowWriter
from vecenv.data import infos, padding, pickling
from vecenv.data.buffers import COMMON_COLUMNS, OUTCOME, VIEW, Column
from vecenv.data.descriptions import Behavior
from vecenv.data.spaces import Tree, length, mask_order
from vecenv.errors import BadData

# Views that say who is in a row. A row that leaves them at zero has nobody.
_ATTENDANCE = ("/present", "/active", "/live", "/forbidden")


class AgentsAdapter(base.Adapter):
    """Subclasses drive their env and `report` on its agents; this class keeps the slots and the row."""

    def __init__(
        self,
        env: Any,
        index: int,
        writer: RowWriter,
        progress: memoryview,
        behavior_of: Any,
        max_agents: int | Mapping[str, int] | None,
        state: bool,
        pad: bool,
    ) -> None:
        super().__init__(env, index, writer, progress)
        self.description.pads = pad
        self.groups: dict[str, AgentGroup] = {}
        self.agents: list[Agent] = []
        # What a subclass sets in a step, for the env as a whole.
        self.state: Any = None
        self.wants_state = state
        self.team_reward: float | None = None
        self.terminated = self.truncated = False
        self.changed = True  # the description must be sent again
        self._behavior_of: Callable[[Any], str | None] | None = getattr(behavior_of, "get", behavior_of)
        self._max_agents = max_agents
        self._homes: dict[Hashable, tuple[AgentGroup, int]] = {}
        # For agents with a Dict or Tuple of actions: that space, and the order of its masks.
        self._mask_orders: dict[Hashable, tuple[spaces.Space, np.ndarray | None]] = {}
        self._state: Tree | None = None
        self.describe()
        self._declare()

    @abc.abstractmethod
    def describe(self) -> None:
        """Fill in what is known before the first reset."""

    @abc.abstractmethod
    def begin(self, seed: int | None, options: Mapping[str, Any] | None) -> Any:
        """Reset the env and report its agents. Returns the info."""

    @abc.abstractmethod
    def advance(self, actions: list[tuple[Agent, Any]]) -> Any:
        """Step the env and report its agents. Returns the info."""

    def add_group(self, name: str, behavior: Behavior) -> AgentGroup:
        self.description.behaviors[name] = behavior
        group = self.groups[name] = AgentGroup(name, behavior, self.description.pads)
        behavior.slots = self._limit(name) or 0
        self.changed = True
        return group

    def enrol(self, roster: Iterable[tuple[Hashable, spaces.Space, spaces.Space]]) -> None:
        """Give each agent of a fixed roster its slot for good."""
        roster = list(roster)
        kinds: dict[str, list[tuple[spaces.Space, spaces.Space]]] = {}
        for name, *both in roster:
            kinds.setdefault(family(name), []).append((both[0], both[1]))
        alike = {stem: all(pair == pairs[0] for pair in pairs) for stem, pairs in kinds.items()}
        for name, observation_space, action_space in roster:
            behavior = Behavior(observation_space, action_space, roster=[])
            group = self.group_of(name, behavior, alike[family(name)])
            assert group.behavior.roster is not None
            self._homes[name] = group, len(group.behavior.roster)
            group.behavior.roster.append(name)
            self._make_room(group, len(group.behavior.roster))
            self.changed = True

    def is_enrolled(self, name: Hashable) -> bool:
        return name in self._homes

    def group_of(self, agent: Hashable, behavior: Behavior, alike: bool = True) -> AgentGroup:
        """The group for a named agent with these spaces."""
        chosen = self._behavior_of(agent) if self._behavior_of else None
        if chosen is not None and not isinstance(chosen, str):
            raise BadData(f"behavior_of must give a str, but for agent {agent!r} it gave {chosen!r}")
        for name in [chosen] if chosen else [family(agent)] * alike + [str(agent)]:
            group = self.groups.get(name) or self.add_group(name, behavior)
            known = group.behavior
            if (known.observation_space, known.action_space) == (
                behavior.observation_space,
                behavior.action_space,
            ):
                if not group.actions.flat:
                    space = behavior.action_space
                    self._mask_orders[agent] = space, mask_order(Tree(space, "action"))
                return group
        raise BadData(
            f"agent {agent!r} cannot share behavior {name!r}: its spaces are "
            f"{behavior.observation_space} and {behavior.action_space}, but the others' are "
            f"{known.observation_space} and {known.action_space}"
        )

    def join(self, name: Hashable, group: AgentGroup | None = None) -> Agent:
        """Begin an agent's episode: in its own slot, or in the first free one of `group`."""
        if group is None:
            group, slot = self._homes[name]
        else:
            slot = group.take_slot()
            self._make_room(group, slot + 1)
        if not self.description.endless:
            self._agent_returns.setdefault(name, 0.0)
        self.agents.append(Agent(name, group, slot))
        return self.agents[-1]

    def _limit(self, behavior: str) -> int | None:
        return self._max_agents.get(behavior) if isinstance(self._max_agents, Mapping) else self._max_agents

    def _make_room(self, group: AgentGroup, slots: int) -> None:
        if slots > group.behavior.slots:
            if (limit := self._limit(group.name)) is not None:
                raise BadData(f"behavior {group.name!r} needs {slots} agent slots, but max_agents is {limit}")
            group.behavior.slots, self.changed = slots, True

    def _declare(self) -> None:
        described = self.description
        columns = {
            **COMMON_COLUMNS,
            "first": Column(VIEW, "bool", on_crash=0, on_skip=0),
            "roster_key": Column(VIEW, "int64"),
        }
        if not self.wants_state:
            described.state_space = None
        if described.state_space is not None:
            self._state = Tree(described.state_space, "state")
            folder = padding.folder_of(self._state) if described.pads else ""
            state_columns = base.view_columns(f"{folder}state", self._state)
            columns.update(state_columns)
            self._state_names = list(state_columns)
        if described.team_reward:
            columns["team_reward"] = Column(OUTCOME, "float64", on_crash=0, on_skip=0, label="team_reward")
        for group in self.groups.values():
            columns.update(group.columns())
        described.columns = columns
        rosters = repr([(name, behavior.roster) for name, behavior in described.behaviors.items()])
        rosters += "".join(name for name in columns if padding.MARK in name)
        described.roster_key = int.from_bytes(hashlib.sha256(rosters.encode()).digest()[:7], "little") + 1
        self.writer.declare(self.index, described)
        self.changed = False

    def reset(self, seed: int | None, options: Mapping[str, Any] | None) -> None:
        self.agents.clear()
        for group in self.groups.values():
            group.free_all_slots()
        self.terminated = self.truncated = False
        self._return, self._length = 0.0, 0
        self._agent_returns = {}
        self._info = self.begin(seed, options)

    def write_start(self, row: int) -> None:
        # After a same-step autoreset the outcomes belong to the episode that just ended.
        self._write_view(row, self._info, first=True)

    def step(self, action: Any, row: int) -> bool:
        info = self.advance(self._take_actions((action,) if len(self.writer.action_columns) == 1 else action))
        self.progress[base.STEPS] += 1
        episodes = self._end_agents_episodes() if self.description.endless else None
        self._write_view(row, info, first=False)
        rewards = self._write_outcome(row)
        if episodes:
            self.writer.add_payload(row, "episodes", episodes)
        self._return += rewards if self.team_reward is None else self.team_reward
        self._length += 1
        cells = self.writer.cells
        cells["episode_return"][row], cells["episode_length"][row] = self._return, self._length
        if self.terminated or self.truncated:
            self._end_episode(row, self.terminated, self.truncated, info)
        return self.ended

    def _take_actions(self, action: tuple[Any, ...]) -> list[tuple[Agent, Any]]:
        """Begin a step: those who have ended leave, and those who must act get their values."""
        actions, staying, columns = [], [], self.writer.action_columns
        for agent in self.agents:
            group = agent.group
            if agent.done:
                group.free_slot(agent.slot)
                continue
            staying.append(agent)
            if agent.present:
                tree, places = group.actions, group.action_places(columns)
                if tree.flat:
                    value = action[places[0]][agent.slot]
                else:
                    value = tree.join([action[place][agent.slot] for place in places])
                actions.append((agent, value))
                agent.decisions += 1
                agent.present = False
        self.agents = staying
        self.team_reward = None
        return actions

    def _end_agents_episodes(self) -> list[tuple[float, int]]:
        """For an env with no end of its own. Before it retires, it truncates everyone."""
        episodes = [(agent.total, agent.decisions) for agent in self.agents if agent.done]
        self.progress[base.EPISODES] += len(episodes)
        if self.retiring:
            for agent in self.agents:
                if not agent.present:
                    agent.report(agent.obs)
                agent.truncated = agent.truncated or not agent.terminated
                agent.done = True
            self.truncated = True
        return episodes

    def _write_view(self, row: int, info: Any, first: bool) -> None:
        if self.changed:
            self._declare()
        writer = self.writer
        writer.clear(row, _ATTENDANCE)
        writer.cells["first"][row] = first
        writer.cells["roster_key"][row] = self.description.roster_key
        if self._state is not None:
            self._write_tree(self._state, self._state_names, row, self._state.split(self.state))
        for agent in self.agents:
            try:
                self._write_agent(agent, (row, agent.slot))
            except BadData as error:
                raise BadData(f"agent {agent.name!r}: {error}") from None
        if info:
            writer.add_payload(row, "info", infos.pack(info))

    def _write_tree(self, tree: Tree, names: list[str], at: Any, values: list[Any]) -> None:
        for name, leaf, value in zip(names, tree.leaves, values):
            self.writer.arrays[name][at] = base.encode(value, leaf)

    def _write_agent(self, agent: Agent, at: tuple[int, int]) -> None:
        arrays, cells, group = self.writer.arrays, self.writer.cells, agent.group
        obs, column, behavior = agent.obs, group.column, group.behavior
        if obs is None:
            for name in group.obs_names:
                arrays[name][at] = 0
        elif group.obs.flat:
            arrays[group.obs_names[0]][at] = base.encode(obs, group.obs.leaves[0])
        else:
            self._write_tree(group.obs, group.obs_names, at, group.obs.split(obs, extra_keys=True))
        # A crash row shows those who are live, each with its latest observation and mask.
        cells[column["live"]][at] = not agent.done and obs is not None
        if agent.present:
            cells[column["present"]][at], cells[column["active"]][at] = True, not agent.done
        if agent.mask is not None and group.mask_width:
            space, order = self._mask_orders.get(agent.name) or (behavior.action_space, None)
            forbidden = flat_mask(agent.mask, space, group.mask_width) == 0
            if order is None:
                arrays[column["forbidden"]][at] = forbidden
            else:
                arrays[column["forbidden"]][at][order] = forbidden
        if behavior.named:
            arrays[column["name"]][at] = pickling.dumps(agent.name)
        elif behavior.roster is None:
            arrays[column["id"]][at] = agent.name
        if behavior.groups:
            arrays[column["group"]][at] = agent.group_id

    def _write_outcome(self, row: int) -> float:
        """Returns the sum of the agents' rewards."""
        cells, total = self.writer.cells, 0.0
        for agent in self.agents:
            if agent.present:
                column, at = agent.group.column, (row, agent.slot)
                cells[column["reward"]][at] = agent.reward
                total += agent.reward
                if self._agent_returns:
                    self._agent_returns[agent.name] += agent.reward
                if agent.done:
                    cells[column["terminated"]][at] = agent.terminated
                    cells[column["truncated"]][at] = agent.truncated
                if agent.group.behavior.groups:
                    cells[column["group_reward"]][at] = agent.group_reward
        if self.team_reward is not None:
            cells["team_reward"][row] = self.team_reward
        return total

    def report_team(self, obs: Any, reward: Any, masks: Any, endings: Any = None) -> None:
        """Report the whole roster. `reward` is shared, one each, or `None`.

        It starts and ends as one, unless `endings` has each agent's two flags.
        """
        count = len(self._homes)
        for what, values in (("observations", obs), ("action masks", masks)):
            if values is not None and (not hasattr(values, "__len__") or len(values) != count):
                raise BadData(f"there must be {count} {what}, one for each agent, not {values!r:.80}")
        if reward is None:
            rewards = [0.0] * count
        elif np.ndim(reward) and len(reward) == count:
            rewards = [base.as_reward(value) for value in reward]
            self.team_reward = sum(rewards) if self.description.team_reward else None
        else:
            self.team_reward = base.as_reward(reward, f", or one for each of the {count} agents")
            rewards = [self.team_reward] * count
            if not self.description.team_reward:
                self.description.team_reward = self.changed = True
        playing = {agent.name: agent for agent in self.agents}
        longest = max(group.mask_width for group in self.groups.values())
        for i, name in enumerate(self._homes):
            flags = (self.terminated, self.truncated) if endings is None else endings[i]
            if name not in playing and any(flags) and not rewards[i]:  # it has ended, and nothing is new
                continue
            agent = playing.get(name) or self.join(name)
            mask = None if masks is None else masks[i]
            if agent.group.mask_width < longest and length(mask) == longest:  # padded, as SMAClite's are
                mask = mask[: agent.group.mask_width]  # type: ignore[index]
            agent.report(obs[i], rewards[i], flags[0], flags[1], mask)


def family(agent: Hashable) -> str:
    """An agent's name, less its trailing number."""
    if not isinstance(agent, str):
        return "agent"
    stem, _, number = agent.rpartition("_")
    return stem if stem and number.isdigit() else agent


def all_of(flags: Any) -> bool:
    """One flag for a team, from one flag or from one for each agent."""
    return bool(np.all(flags))


def unbounded(shape: Any) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, tuple(np.atleast_1d(shape).tolist()), np.float32)
