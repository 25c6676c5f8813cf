"""Unity ML-Agents: any `BaseEnv`."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from vecenv.adapters.agent_groups import Agent, AgentGroup
from vecenv.adapters.agents import AgentsAdapter, unbounded
from vecenv.adapters.base import layers
from vecenv.data.descriptions import Behavior
from vecenv.errors import BadData


class Unity(AgentsAdapter):
    KIND = "an ML-Agents BaseEnv"
    METHODS = ("reset", "step", "behavior_specs", "get_steps", "set_actions")

    def describe(self) -> None:
        self.description.takes_seed = False
        self.description.endless = self.description.keeps_options = True
        # ML-Agents offers no public way to ask an env for its side channels.
        managers = [getattr(layer, "_side_channel_manager", None) for layer in layers(self.env)]
        channels = [c for one in managers for c in getattr(one, "_side_channels_dict", {}).values()]
        self._parameters = next((c for c in channels if hasattr(c, "set_float_parameter")), None)
        self._stats = next((c for c in channels if hasattr(c, "get_and_reset_stats")), None)
        self._deciding: dict[str, list[Agent]] = {}
        self._learn_behaviors()

    def _learn_behaviors(self) -> None:
        for name, spec in self.env.behavior_specs.items():
            if name not in self.groups:
                obs = spaces.Tuple(unbounded(sensor.shape) for sensor in spec.observation_specs)
                self.add_group(name, Behavior(obs, _action_space(spec.action_spec), groups=True))

    def begin(self, seed: int | None, options: Mapping[str, Any] | None) -> Any:
        for key, value in (options or {}).items():
            if self._parameters is None:
                raise BadData(
                    "reset options need an EnvironmentParametersChannel among the env's side channels"
                )
            if not isinstance(value, numbers.Real):
                raise BadData(f"the environment parameter {key!r} must be a number, not {value!r}")
            self._parameters.set_float_parameter(key, float(value))
        self.env.reset()
        # Whoever ends here belongs to an episode that the reset has discarded.
        return self._observe(with_endings=False)

    def advance(self, actions: list[tuple[Agent, Any]]) -> Any:
        chosen = {id(agent): action for agent, action in actions}
        for name, agents in self._deciding.items():
            if not agents:
                continue
            batch = self.env.behavior_specs[name].action_spec.empty_action(len(agents))
            for row, agent in enumerate(agents):
                action = chosen[id(agent)]
                if not isinstance(action, dict):
                    action = {"continuous" if batch.continuous.shape[1] else "discrete": action}
                for part, value in action.items():
                    getattr(batch, part)[row] = value
            self.env.set_actions(name, batch)
        self.env.step()
        return self._observe(with_endings=True)

    def _observe(self, with_endings: bool) -> dict[str, Any]:
        self._learn_behaviors()
        live = {(agent.group.name, agent.name): agent for agent in self.agents}
        for name, group in self.groups.items():
            deciding, ending = self.env.get_steps(name)
            # Endings first: the same id may begin its next episode in this very step.
            for row, number in enumerate(ending.agent_id if with_endings else ()):
                agent = live.pop((name, int(number)), None) or self.join(int(number), group)
                _report(agent, ending, row, not ending.interrupted[row], ending.interrupted[row], None)
            self._deciding[name] = self._decide(group, deciding, live)
        stats = self._stats.get_and_reset_stats() if self._stats else None
        # Plain floats, so that the trainer need not import ML-Agents.
        return {"stats": {key: [value for value, _ in stats[key]] for key in stats}} if stats else {}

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
    continuous = spaces.Box(-1.0, 1.0, (spec.continuous_size,), np.float32)
    if not spec.discrete_branches:
        return continuous
    discrete = spaces.MultiDiscrete(list(spec.discrete_branches))
    return spaces.Dict(continuous=continuous, discrete=discrete) if spec.continuous_size else discrete
