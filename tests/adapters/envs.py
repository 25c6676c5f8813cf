"""Small multi-agent envs for the tests."""

import numpy as np
from gymnasium import spaces


class Village:
    """A parallel env. `lives` gives each agent's first and last step; all end at step 6."""

    def __init__(self, lives, fixed=True, size=2):
        self.lives, self.size, self.heard = lives, size, []
        if fixed:
            self.possible_agents = list(lives)

    def observation_space(self, agent):
        return spaces.Box(0, 99, (self.size,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.t = 0
        obs, *_, infos = self._results({})
        return obs, infos

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self.heard.append({agent: int(action) for agent, action in actions.items()})
        self.t += 1
        return self._results(actions)

    def _results(self, actions):
        seen = [agent for agent, (first, last) in self.lives.items() if first <= self.t <= last]
        died = {agent: self.lives[agent][1] == self.t for agent in seen}
        cut = {agent: self.t == 6 and not died[agent] for agent in seen}
        self.agents = [agent for agent in seen if not (died[agent] or cut[agent])]
        obs = {agent: np.full(self.size, self.t + 1, np.float32) for agent in seen}
        rewards = {agent: self.t + actions[agent] / 4 for agent in actions}
        infos = {agent: {"action_mask": np.array([1, 1, self.t % 2], np.int8)} for agent in seen}
        return {**obs, "common": None}, rewards, died, cut, infos


class Workshop(Village):
    """Nested spaces, with a leaf of no fixed shape on both sides."""

    def observation_space(self, agent):
        return spaces.Dict(note=spaces.Text(9), at=spaces.Discrete(99))

    def action_space(self, agent):
        tools = spaces.MultiDiscrete([2, 3], start=[0, 5])
        return spaces.Dict(say=spaces.Text(3), push=spaces.Box(0, 1, (2,)), tools=tools)

    def step(self, actions):
        self.got = actions
        return super().step(dict.fromkeys(actions, 0))

    def _results(self, actions):
        obs, *rest, _ = super()._results(actions)
        obs = {agent: {"note": f"t{self.t}", "at": self.t} for agent in obs}
        return obs, *rest, {agent: {"action_mask": ([1, 1], [0, 1, 0])} for agent in obs}


def names(envs, step, behavior, env, field="present"):
    batch, spec = step.behaviors[behavior], envs.behavior_specs[behavior]
    return [spec.agent_names[number] for number in batch.agent_id[env][getattr(batch, field)[env]]]


def tictactoe():
    import pettingzoo

    return pettingzoo.make("aec", "classic/tictactoe-v3")


def spread():
    from mpe2 import simple_spread_v4

    return simple_spread_v4.parallel_env(max_cycles=10)
