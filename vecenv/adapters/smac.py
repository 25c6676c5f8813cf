"""SMAC, SMACv2 and EPyMARL's wrappers."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from gymnasium import spaces

from vecenv.adapters.agent_groups import Agent
from vecenv.adapters.agents import AgentsAdapter, all_of, unbounded
from vecenv.adapters.smac_game import SmacGame
from vecenv.errors import BadData


class Smac(AgentsAdapter):
    """An env with SMAC's methods."""

    KIND = "a SMAC-like env"
    METHODS = ("reset", "step", "get_obs", "get_state", "get_avail_actions", "get_env_info")
    READ_ONLY = ("render", "save_replay", "get_stats", *METHODS[2:])
    REPLAYABLE = False
    keeps_spares_episode = True

    def describe(self) -> None:
        facts = self.env.get_env_info()
        self._names = [f"agent_{i}" for i in range(facts["n_agents"])]
        both = unbounded(facts["obs_shape"]), spaces.Discrete(int(facts["n_actions"]))
        self.enrol((name, *both) for name in self._names)
        self._game = SmacGame(self.env)
        self._keywords = inspect.signature(self.env.reset).parameters
        limit = facts.get("episode_limit")
        self.description.episode_limit = None if limit is None else int(limit)
        self.description.state_space = unbounded(facts["state_shape"])
        self.description.team_reward = bool(getattr(self.env, "common_reward", True))
        # EPyMARL's StarCraft wrappers accept a seed, and pass it to a getter that raises.
        self.description.takes_seed = "seed" in self._keywords and not self._game

    @property
    def must_finish_episode(self) -> bool:
        return self._game.must_finish_episode

    def begin(self, seed: int | None, options: Mapping[str, Any] | None) -> Any:
        keywords: dict[str, Any] = {}
        if seed is not None and self.description.takes_seed:
            keywords["seed"] = seed
        if options and "options" in self._keywords:
            keywords["options"] = options
        elif options:
            keywords.update(options)
        with self._game.watching():
            self.env.reset(**keywords)
        for name in self._names:
            self.join(name)
        self._observe(None)
        return {}

    def advance(self, actions: list[tuple[Agent, Any]]) -> Any:
        with self._game.watching():
            result = self.env.step([int(action) for _, action in actions])
        if not isinstance(result, tuple | list) or len(result) not in (3, 5):
            raise BadData("step() must return (reward, terminated, info), or Gymnasium's five values")
        reward, terminated, truncated, info = (
            result[1:] if len(result) == 5 else (*result[:2], False, result[2])
        )
        timed_out = all_of(terminated) and isinstance(info, dict) and bool(info.get("episode_limit"))
        self.terminated = all_of(terminated) and not timed_out
        self.truncated = all_of(truncated) or timed_out
        self._game.has_ended = self._game.has_ended or self.terminated or self.truncated
        self._observe(reward)
        return info

    def _observe(self, reward: Any) -> None:
        self.state = self.env.get_state() if self.wants_state else None
        self.report_team(self.env.get_obs(), reward, self.env.get_avail_actions())
