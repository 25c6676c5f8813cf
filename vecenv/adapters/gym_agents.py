"""Gymnasium envs for `make_multi_agent`: one agent for each Tuple entry, or else just one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from vecenv.adapters import base
from vecenv.adapters.agent_groups import Agent
from vecenv.adapters.agents import AgentsAdapter, unbounded
from vecenv.adapters.masks import find_mask
from vecenv.adapters.single import is_gymnasium
from vecenv.data.spaces import length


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
        self._spaces: dict[str, Any] = {name: pair[1] for name, pair in zip(self._names, pairs)}
        self._latest_actions: dict[Any, Any] = {}
        self._masks_of_ended: dict[str, Any] = {}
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
        # An agent that has ended still has its place in the tuple.
        self._latest_actions.update((agent.name, action) for agent, action in actions)
        # SMAClite refuses NumPy's integers.
        plain = tuple(
            int(one) if isinstance(one, np.integer) else one for one in map(self._action_of, self._names)
        )
        result = self.env.step(plain if self._team else plain[0])
        obs, reward, terminated, truncated, info = base.unpack_result(result, "step", base.STEP_FIELDS)
        endings = list(zip(self._for_each(terminated, "terminated"), self._for_each(truncated, "truncated")))
        is_over = all(map(any, endings))
        self.terminated = all(own for own, _ in endings)
        self.truncated = is_over and any(own for _, own in endings)
        self._observe(obs, reward if self._team else [reward], info, endings)
        return info

    def _action_of(self, name: str) -> Any:
        """One that has ended repeats its last, or takes the first that its mask allows."""
        action = self._latest_actions[name]
        mask = self._masks_of_ended.get(name)
        return action if mask is None else self._spaces[name].start + np.argmax(mask)

    def _for_each(self, flags: Any, what: str) -> list[bool]:
        count = len(self._names)
        if count > 1 and length(flags) == count:
            return [base.as_flag(flag, what) for flag in flags]
        return [base.as_flag(flags, what, f", or one for each of the {count} agents")] * count

    def _observe(self, obs: Any, reward: Any, info: Any, endings: Any = None) -> None:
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
        self.report_team(obs, reward, masks, endings)
        self._masks_of_ended = {
            name: mask
            for name, flags, mask in zip(self._names, endings or (), () if masks is None else masks)
            if any(flags) and isinstance(self._spaces[name], spaces.Discrete)
        }
