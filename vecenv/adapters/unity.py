"""Unity ML-Agents: any `BaseEnv`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from vecenv.adapters.agent_groups import Agent, AgentGroup
from vecenv.adapters.agents import AgentsAdapter, unbounded
from vecenv.data.descriptions import Behavior
from vecenv.guest import unity
from vecenv.guest.layers import owns


class Unity(AgentsAdapter):
    """An ML-Agents env, whose agents come and go."""

    KIND = "an ML-Agents BaseEnv"
    METHODS = unity.METHODS
    REPLAYABLE = False

    def describe(self) -> None:
        self.description.takes_seed = False
        self.description.endless = self.description.keeps_options = True
        is_remote = owns(self.env, unity.PLAIN)
        self._unity: unity.PlainUnity = (
            getattr(self.env, unity.PLAIN) if is_remote else unity.PlainUnity(self.env)
        )
        self._deciding: dict[str, list[Agent]] = {}
        self._learn_behaviors()

    def _learn_behaviors(self) -> None:
        for name, spec in self._unity.behaviors().items():
            if name not in self.groups:
                obs = spaces.Tuple(map(unbounded, spec.shapes))
                self.add_group(name, Behavior(obs, _action_space(spec), groups=True))

    def begin(self, seed: int | None, options: Mapping[str, Any] | None) -> Any:
        # Whoever ends here belongs to an episode that the reset has discarded.
        return self._observe(self._unity.begin(options or {}), with_endings=False)

    def advance(self, actions: list[tuple[Agent, Any]]) -> Any:
        chosen = {id(agent): action for agent, action in actions}
        rows = {
            name: [chosen[id(agent)] for agent in agents] for name, agents in self._deciding.items() if agents
        }
        return self._observe(self._unity.advance(rows), with_endings=True)

    def _observe(self, seen: Any, with_endings: bool) -> dict[str, Any]:
        if seen.steps.keys() - self.groups.keys():
            self._learn_behaviors()
        live = {(agent.group.name, agent.name): agent for agent in self.agents}
        for name, group in self.groups.items():
            deciding, ending = seen.steps[name]
            # Endings first: the same id may begin its next episode in this very step.
            for row, number in enumerate(ending.agent_id if with_endings else ()):
                agent = live.pop((name, int(number)), None) or self.join(int(number), group)
                _report(agent, ending, row, not ending.interrupted[row], ending.interrupted[row], None)
            self._deciding[name] = self._decide(group, deciding, live)
        return {"stats": seen.stats} if seen.stats else {}

    def _decide(self, group: AgentGroup, steps: Any, live: dict[tuple[str, Any], Agent]) -> list[Agent]:
        # Unity marks what is forbidden.
        allowed = None if not steps.action_mask else ~np.concatenate(steps.action_mask, axis=1).astype(bool)
        agents = []
        for row, number in enumerate(steps.agent_id):
            agents.append(live.get((group.name, int(number))) or self.join(int(number), group))
            _report(agents[-1], steps, row, False, False, None if allowed is None else allowed[row])
        return agents


def _report(agent: Agent, steps: Any, row: int, terminated: Any, truncated: Any, mask: Any) -> None:
    agent.report(tuple(sensor[row] for sensor in steps.obs), steps.reward[row], terminated, truncated, mask)
    agent.group_id, agent.group_reward = int(steps.group_id[row]), float(steps.group_reward[row])


def _action_space(spec: Any) -> spaces.Space:
    continuous = spaces.Box(-1.0, 1.0, (spec.continuous,), np.float32)
    if not spec.branches:
        return continuous
    discrete = spaces.MultiDiscrete(spec.branches)
    return spaces.Dict(continuous=continuous, discrete=discrete) if spec.continuous else discrete
