"""Gymnasium envs for `make_multi_agent`: one agent for each Tuple entry, or else just one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from vecenv.adapters import base
from vecenv.adapters.agent_groups import Agent
from vecenv.adapters.agents import AgentsAdapter, all_of, find_mask, unbounded
from vecenv.adapters.single import is_gymnasium


def is_team(obs: spaces.Space, action: spaces.Space) -> bool:
    return isinstance(obs, spaces.Tuple) and isinstance(action, spaces.Tuple) and len(obs) == len(action)


class GymAgents(AgentsAdapter):
    """A Gymnasium env, as a team."""

    KIND = "a Gymnasium env"
    METHODS = ("reset", "step", "observation_space", "action_space")

    @classmethod
    def fits(cls, env: Any) -> bool:
        return is_gymnasium(env)

    def describe(self) -> None:
        obs, action = self.env.observation_space, self.env.action_space
        self._keywords = base.reset_keywords(self.env)
        self.description.takes_seed = "seed" in self._keywords
        self._team = is_team(obs, action)
        pairs = list(zip(obs, action)) if self._team else [(obs, action)]
        self._names = [f"agent_{i}" for i in range(len(pairs))]
        self.enrol((name, *pair) for name, pair in zip(self._names, pairs))
        self._get_state = self._offered("get_state") if self._team and self.wants_state else None
        self._get_masks = self._offered("get_avail_actions") if self._team else None
        # Such envs are modelled on SMAC. Any other shows at its first step whether the reward is shared.
        self.description.team_reward = self._get_masks is not None
        if self._get_state is not None:
            space, size = self._offered("state_space"), self._offered("state_size")
            if isinstance(space, spaces.Space):
                self.description.state_space = space
            elif size is not None:
                self.description.state_space = unbounded(size)
        limit = self._offered("episode_limit") or self._offered("_max_episode_steps")
        self.description.episode_limit = None if limit is None else int(limit)

    def _offered(self, name: str) -> Any:
        return getattr(self._holder(name), name, None)

    def begin(self, seed: int | None, options: Mapping[str, Any] | None) -> Any:
        result = base.gymnasium_reset(self.env, self._keywords, seed, options)
        obs, info = base.unpack_result(result, "reset", base.RESET_FIELDS)
        for name in self._names:
            self.join(name)
        self._observe(obs, None, info)
        return info

    def advance(self, actions: list[tuple[Agent, Any]]) -> Any:
        # SMAClite refuses NumPy's integers.
        plain = tuple(int(action) if isinstance(action, np.integer) else action for _, action in actions)
        result = self.env.step(plain if self._team else plain[0])
        obs, reward, terminated, truncated, info = base.unpack_result(result, "step", base.STEP_FIELDS)
        self.terminated, self.truncated = all_of(terminated), all_of(truncated)
        self._observe(obs, reward if self._team else [reward], info)
        return info

    def _observe(self, obs: Any, reward: Any, info: Any) -> None:
        if self._get_state is not None:
            self.state = self._get_state()
            if self.description.state_space is None:
                self.description.state_space, self.changed = unbounded(np.shape(self.state)), True
        if not self._team:
            self.report_team([obs], reward, [find_mask(obs, info)])
            return
        masks = self._get_masks() if self._get_masks else find_mask(info)
        if masks is None and isinstance(obs, tuple | list):
            masks = [find_mask(one) for one in obs]
        self.report_team(obs, reward, masks)
