"""A Unity player for ML-Agents' own trainer. Its steps travel as they are, so that nothing is converted.

Workers import this, so it imports nothing of the trainer's.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from mlagents_envs.environment import UnityEnvironment
from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel
from mlagents_envs.side_channel.stats_side_channel import StatsSideChannel

from vecenv.guest.unity_player import connect
from vecenv.records import EnvContext

LAUNCH_SHIFT = 32  # above these bits, an agent's id counts the launches before its own


class View(NamedTuple):
    """What a player gives in one reset or step."""

    steps: dict[str, Any]  # by behavior: its deciding and its ending agents
    specs: dict[str, Any]  # of the behaviors that the trainer may not know yet
    stats: dict[str, Any]
    launches: int  # before this player's own


class UnityPlayer(gymnasium.Env):
    """It observes a `View`, and takes an `ActionTuple` for each behavior. It never ends."""

    spec = EnvSpec("UnityPlayer", nondeterministic=True)

    def __init__(self, factory: Callable[..., Any], engine: Any, wait: float, ctx: EnvContext) -> None:
        self.observation_space = gymnasium.Space()
        self.action_space = gymnasium.Space()
        self.parameters: list[bytes] = []  # messages of their channel, which a relaunched player gets too
        self._sent = self.parameters
        self._told: set[str] = set()
        self._launches = ctx.restarts
        self._parameter_channel = EnvironmentParametersChannel()
        self._stats = StatsSideChannel()
        settings = EngineConfigurationChannel()
        settings.set_configuration(engine)
        with mock.patch.object(UnityEnvironment, "__init__", _constructor(wait, ctx)):
            self._unity = factory(ctx.index, [self._parameter_channel, settings, self._stats])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[View, dict[str, Any]]:
        self._send_parameters()
        self._unity.reset()
        self._told.clear()
        return self._view({}), {}

    def step(self, action: Any) -> tuple[View, float, bool, bool, dict[str, Any]]:
        self._send_parameters()
        for behavior, actions in action.items():
            self._unity.set_actions(behavior, actions)
        self._unity.step()
        return self._view(self._stats.get_and_reset_stats()), 0.0, False, False, {}

    def _send_parameters(self) -> None:
        if self.parameters is not self._sent:
            self._parameter_channel.message_queue.extend(self.parameters)
            self._sent = self.parameters

    def _view(self, stats: dict[str, Any]) -> View:
        specs = self._unity.behavior_specs
        steps = {name: tuple(map(self._renumbered, self._unity.get_steps(name))) for name in specs}
        new = {name: specs[name] for name in specs if name not in self._told}
        self._told.update(new)
        return View(steps, new, stats, self._launches)

    def _renumbered(self, agents: Any) -> Any:
        """The trainer keeps returns and memories by id, which no agent may inherit from a dead player's."""
        if self._launches:
            agents = copy.copy(agents)
            agents.agent_id = np.asarray(agents.agent_id, np.int64) + (self._launches << LAUNCH_SHIFT)
        return agents

    def close(self) -> None:
        self._unity.close()


def _constructor(wait: float, ctx: EnvContext) -> Callable[..., None]:
    """The trainer's factory has these arguments in its closure, where nothing else can reach them."""
    original = UnityEnvironment.__init__

    def construct(env: Any, file_name: str | None = None, **options: Any) -> None:
        if ctx.restarts:
            options["seed"] = ctx.seed % 2**31  # with its first, it would play the same episodes again
        if ctx.restarts and options.get("log_folder"):
            log = Path(options["log_folder"], f"Player-{ctx.index}.log")
            with contextlib.suppress(FileNotFoundError):
                log.replace(log.with_name(f"Player-{ctx.index}-before-{ctx.restarts}.log"))
        connect(env, original, file_name, wait, **options)

    return construct
