"""What all envs with several agents share: giving agents slots, and writing their rows."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from vecenv.adapters import base
from vecenv.adapters.agent_groups import Agent, AgentGroup
from vecenv.data import pickling
from vecenv.data.buffers import OUTCOME, VIEW, Column
from vecenv.data.spaces import Tree, as_array
from vecenv.errors import BadData
from vecenv.specs import Behavior

if TYPE_CHECKING:
    from vecenv.adapters.row_writer import RowWriter

# Views that say who is in a row. A row that leaves them at zero has nobody.
_ATTENDANCE = ("/present", "/active", "/live", "/forbidden")


class AgentsAdapter(base.Adapter):
    """Subclasses drive their env and `report` on its agents; this class keeps the slots and the row."""

    def __init__(
        self,
        env: Any,
        index: int,
        writer: RowWriter,
        behavior_of: Any,
        max_agents: int | Mapping[str, int] | None,
    ) -> None:
        super().__init__(env, index, writer)
        self.groups: dict[str, AgentGroup] = {}
        self.agents: list[Agent] = []
        # What a subclass sets in a step, for the env as a whole.
        self.state: Any = None
        self.team_reward: float | None = None
        self.terminated = self.truncated = False
        self.changed = True  # the description must be sent again
        self._behavior_of: Callable[[Any], str | None] | None = getattr(behavior_of, "get", behavior_of)
        self._max_agents = max_agents
        self._homes: dict[Hashable, tuple[AgentGroup, int]] = {}
        self._state: Tree | None = None
        self._return, self._length = 0.0, 0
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
        group = self.groups[name] = AgentGroup(name, behavior)
        behavior.slots = self._limit(name) or 0
        self.changed = True
        return group

    def enrol(self, roster: Iterable[tuple[Hashable, spaces.Space, spaces.Space]]) -> None:
        """Give each agent of a fixed roster its slot for good."""
        roster = list(roster)
        kinds: dict[str, list[tuple[spaces.Space, spaces.Space]]] = {}
        for name, *both in roster:
            kinds.setdefault(family(name), []).append((both[0], both[1]))
        for name, observation_space, action_space in roster:
            alike = all(pair == kinds[family(name)][0] for pair in kinds[family(name)])
            group = self.group_of(name, Behavior(observation_space, action_space, roster=[]), alike)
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
            slot = next(slot for slot in itertools.count() if slot not in group.taken)
            self._make_room(group, slot + 1)
        group.taken.add(slot)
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
        columns = {**base.ENV_FLAGS, "first": Column(VIEW, "bool", on_crash=0, on_skip=0)}
        if described.state_space is not None:
            self._state = Tree(described.state_space, "state")
            columns.update(state_columns := base.view_columns("state", self._state))
            self._state_names = list(state_columns)
        if described.team_reward:
            columns["team_reward"] = Column(OUTCOME, "float64", on_crash=0, on_skip=0)
        for group in self.groups.values():
            columns.update(group.columns())
        described.columns = columns
        self.writer.declare(self.index, described)
        self.changed = False

    def reset(self, seed: int | None, options: Mapping[str, Any] | None) -> None:
        self.agents.clear()
        for group in self.groups.values():
            group.taken.clear()
        self.terminated = self.truncated = False
        self._return, self._length = 0.0, 0
        self._info = self.begin(seed, options)

    def write_start(self) -> Any:
        # After a same-step autoreset the outcomes belong to the episode that just ended.
        self._write_view(first=True)
        return self._info

    def step(self, action: tuple[Any, ...]) -> Any:
        actions, staying, columns = [], [], self.writer.action_columns
        for agent in self.agents:
            group = agent.group
            if agent.done:
                group.taken.discard(agent.slot)
                continue
            staying.append(agent)
            if agent.present:
                tree, places = group.actions, group.action_places(columns)
                value = (
                    action[places[0]][agent.slot]
                    if tree.flat
                    else tree.join([action[i][agent.slot] for i in places])
                )
                actions.append((agent, value))
                agent.decisions += 1
                agent.present = False
        self.agents = staying
        self.team_reward = None
        info = self.advance(actions)
        self._write_step()
        return info

    def wind_up(self) -> None:
        if self.description.endless:
            for agent in self.agents:
                if not agent.present:
                    agent.report(agent.obs)
                agent.truncated = agent.truncated or not agent.terminated
            self.truncated = True
            self._write_view(first=False)
            self._write_outcome()

    def _write_step(self) -> None:
        self._write_view(first=False)
        rewards = self._write_outcome()
        if self.description.endless:
            self.writer.episodes += [(agent.total, agent.decisions) for agent in self.agents if agent.done]
            return
        self._return += rewards if self.team_reward is None else self.team_reward
        self._length += 1
        if self.ended:
            self.writer.episodes.append((self._return, self._length))

    def _write_view(self, first: bool) -> None:
        if self.changed:
            self._declare()
        writer, env = self.writer, self.index
        writer.clear(env, _ATTENDANCE)
        writer.cells["first"][env] = first
        if self._state is not None:
            self._write_tree(self._state, self._state_names, env, self._state.split(self.state))
        for agent in self.agents:
            try:
                self._write_agent(agent)
            except BadData as error:
                raise BadData(f"agent {agent.name!r}: {error}") from None

    def _write_tree(self, tree: Tree, names: list[str], at: Any, values: list[Any]) -> None:
        for name, leaf, value in zip(names, tree.leaves, values):
            self.writer.bank[name][at] = base.encode(value, leaf)

    def _write_agent(self, agent: Agent) -> None:
        bank, cells, group, at = self.writer.bank, self.writer.cells, agent.group, (self.index, agent.slot)
        obs, column, behavior = agent.obs, group.column, group.behavior
        if obs is None:
            for name in group.obs_names:
                bank[name][at] = 0
        elif group.obs.flat:
            bank[group.obs_names[0]][at] = base.encode(obs, group.obs.leaves[0])
        else:
            self._write_tree(group.obs, group.obs_names, at, group.obs.split(obs, extra_keys=True))
        cells[column["live"]][at] = not agent.done
        if agent.present:
            cells[column["present"]][at], cells[column["active"]][at] = True, not agent.done
            if agent.mask is not None and group.mask_width:
                bank[column["forbidden"]][at] = _flat_mask(agent.mask, group.mask_width) == 0
        if behavior.named:
            bank[column["name"]][at] = pickling.dumps(agent.name)
        elif behavior.roster is None:
            bank[column["id"]][at] = agent.name
        if behavior.groups:
            bank[column["group"]][at] = agent.group_id

    def _write_outcome(self) -> float:
        """Returns the sum of the agents' rewards."""
        cells, env, total = self.writer.cells, self.index, 0.0
        for agent in self.agents:
            if agent.present:
                column, at = agent.group.column, (env, agent.slot)
                cells[column["reward"]][at] = agent.reward
                total += agent.reward
                if agent.done:
                    cells[column["terminated"]][at] = agent.terminated
                    cells[column["truncated"]][at] = agent.truncated
                if agent.group.behavior.groups:
                    cells[column["group_reward"]][at] = agent.group_reward
        if self.team_reward is not None:
            cells["team_reward"][env] = self.team_reward
        self.ended = self.terminated or self.truncated
        cells["terminated"][env], cells["truncated"][env] = self.terminated, self.truncated
        return total

    def report_team(self, obs: Any, reward: Any, masks: Any) -> None:
        """Report a fixed team that starts and ends as one. `reward` is shared, one each, or `None`."""
        count = len(self.agents)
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
        for i, agent in enumerate(self.agents):
            agent.report(
                obs[i], rewards[i], self.terminated, self.truncated, None if masks is None else masks[i]
            )


def family(agent: Hashable) -> str:
    """An agent's name, less its trailing number."""
    if not isinstance(agent, str):
        return "agent"
    stem, _, number = agent.rpartition("_")
    return stem if stem and number.isdigit() else agent


def _flat_mask(mask: Any, width: int) -> np.ndarray:
    if isinstance(mask, list | tuple) and len(mask) and np.ndim(mask[0]):
        mask = np.concatenate([np.ravel(branch) for branch in mask])
    flat = as_array(mask, "the action mask").ravel()
    if flat.size != width:
        raise BadData(f"the action mask has {flat.size} entries, but the action space has {width} choices")
    return flat


def find_mask(*places: Any) -> Any:
    """The first `action_mask` in an observation or an info."""
    for place in places:
        if isinstance(place, dict) and "action_mask" in place:
            return place["action_mask"]
    return None


def all_of(flags: Any) -> bool:
    """One flag for a team, from one flag or from one for each agent."""
    return bool(np.all(flags))


def unbounded(shape: Any) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, tuple(np.atleast_1d(shape).tolist()), np.float32)
