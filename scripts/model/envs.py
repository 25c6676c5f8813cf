"""Envs whose every observation says where it came from, so that a serial copy can predict it."""

import contextlib
import os
import signal

import gymnasium
import numpy as np
from gymnasium import spaces

OBS = spaces.Box(0, 2**40, (7,), np.int64)
ACTIONS = spaces.Discrete(3)
INDEX, LINEAGE, KEY, STEPS, TOTAL, LEVEL, AGENT = range(7)


class Walk:
    """The rules. A lineage is the instances that have played on from one another, and it has their `ctx.seed`.

    With several agents, each lineage has its own roster, and a second behavior joins late.
    """

    def __init__(self, index, lineage, several):
        self.index, self.lineage, self.several = index, lineage, several
        self.roster = [f"p_{(lineage + i) % 3}" for i in (index, index + 1)] if several else ["agent"]
        self.key = self.steps = self.total = self.level = 0

    @property
    def agents(self):
        return self.roster + ["late_7"] * (self.several and self.steps >= 2 and self.key % 3 == 0)

    @property
    def over(self):
        return self.steps == 2 + (self.key + self.index) % 4

    def reset(self, seed, level):
        self.key = self.key + 1 if seed is None else seed
        self.steps, self.total, self.level = 0, 0, level

    def step(self, actions):
        """Returns each agent's reward."""
        self.steps += 1
        self.total = self.total * 3 + sum(actions[name] * (1 + number(name)) for name in actions)
        return {name: self.steps + actions.get(name, 0) / 4 + number(name) for name in self.agents}

    def view(self):
        facts = self.index, self.lineage, self.key, self.steps, self.total, self.level
        return {name: (*facts, number(name)) for name in self.agents}

    def info(self):
        """In turn: none, one for the row, one for the payload area, and one that needs a message."""
        kinds = [{}, {"steps": self.steps}, {"steps": self.steps, "text": "x"}]
        return [*kinds, {"steps": self.steps, "text": "x" * 5000}][(self.key + self.steps) % 4]


def number(name):
    return int(name.partition("_")[2] or 0)


class _Hosted:
    """A `fault` strikes one instance, and a `doom` all of a lineage. Each file in `traps` strikes some new instance."""

    level = 0
    index = 0
    doom = None
    _vecenv_unkept = ("fault",)

    def __init__(self, ctx, several, traps):
        self.walk = Walk(ctx.index if several else 0, ctx.seed, several)
        self.fault = None
        self._ctx, self._traps, self._calls = ctx, traps, 0

    def state_dict(self):
        return {"key": self.walk.key}

    def load_state_dict(self, state):
        self.walk.key = state["key"]

    def arm(self, fault):
        self.fault = fault

    def where(self):
        return self.walk.lineage, self.walk.key, self.walk.steps

    def _enter(self, phase):
        if phase == "reset":  # only now, since a spare is built for no row
            self.walk.index, self.walk.lineage = self.index, self._ctx.seed
        faults = [self.fault, self.doom[1] if self.doom and self.doom[0] == self.walk.lineage else None]
        self._calls += 1
        if self._traps is not None and self._calls <= 3:
            with contextlib.suppress(FileNotFoundError):
                os.remove(os.path.join(self._traps, str(self._calls)))
                faults.append(f"die in {phase}")
        if f"raise in {phase}" in faults:
            raise RuntimeError("a planted failure")
        if f"die in {phase}" in faults:
            os.kill(os.getpid(), signal.SIGKILL)

    def _observe(self):
        return {name: np.array(obs) for name, obs in self.walk.view().items()}


class OneAgent(_Hosted, gymnasium.Env):
    observation_space, action_space = OBS, ACTIONS

    def __init__(self, ctx, traps=None):
        super().__init__(ctx, False, traps)

    def reset(self, *, seed=None, options=None):
        self._enter("reset")
        self.walk.reset(seed, self.level)
        return self._observe()["agent"], self.walk.info()

    def step(self, action):
        self._enter("step")
        reward = self.walk.step({"agent": int(action)})["agent"]
        return self._observe()["agent"], reward, self.walk.over, False, self.walk.info()


class SeveralAgents(_Hosted):
    def __init__(self, ctx, traps=None):
        super().__init__(ctx, True, traps)
        self.possible_agents = self.walk.roster

    def observation_space(self, agent):
        return OBS

    def action_space(self, agent):
        return ACTIONS

    def reset(self, seed=None, options=None):
        self._enter("reset")
        self.walk.reset(seed, self.level)
        self.agents = self.walk.agents
        return self._observe(), self.walk.info()

    def step(self, actions):
        self._enter("step")
        rewards = self.walk.step({name: int(action) for name, action in actions.items()})
        self.agents = [] if self.walk.over else self.walk.agents
        over = dict.fromkeys(rewards, self.walk.over)
        return self._observe(), rewards, over, dict.fromkeys(rewards, False), self.walk.info()


def choose(choice, seen):
    """A policy whose actions follow from what it sees, with any leading axes."""
    if isinstance(seen, np.ndarray):
        return (seen.sum(-1) + choice) % 3
    return {name: choose(choice, agents.obs) for name, agents in seen.behaviors.items()}
