"""Small single-agent envs for the tests."""

import copy
import os
import time

import gymnasium
import numpy as np
from gymnasium import spaces

from vecenv.testing import FaultyEnv


class Echo(gymnasium.Env):
    """Observes random values of any space, and reports the action that it got."""

    def __init__(self, observation_space=None, action_space=None):
        default = spaces.Box(-1, 1, (3,))
        self.observation_space = copy.deepcopy(default if observation_space is None else observation_space)
        self.action_space = spaces.Discrete(3) if action_space is None else action_space
        self.options = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.options.append(options)
        return self.observation_space.sample(), {"fresh": True}

    def step(self, action):
        self.action = action
        luck = self.np_random.random(4)
        info = {"luck": float(luck[0])}
        if luck[3] < 0.5:
            info["more"] = {"array": luck[:2], "text": "hi", "count": np.int32(7), "flag": np.bool_(True)}
        return self.observation_space.sample(), luck[0], bool(luck[1] < 0.2), bool(luck[2] < 0.1), info


class Scripted(gymnasium.Env):
    """Returns from each step whatever `result` is set to."""

    def __init__(self, observation_space=None):
        self.observation_space = (
            spaces.Box(0, 255, (3,), np.uint8) if observation_space is None else observation_space
        )
        self.action_space = spaces.Discrete(3)
        self.result = {}

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        usual = {
            "obs": self.observation_space.sample(),
            "reward": 0.0,
            "over": False,
            "cut": False,
            "info": {},
        }
        return tuple({**usual, **(self.result() if callable(self.result) else self.result)}.values())


class Gated(gymnasium.Wrapper):
    """Each step waits while the file `gate` exists."""

    def __init__(self, env):
        super().__init__(env)
        self.gate = None

    def step(self, action):
        while self.gate and os.path.exists(self.gate):
            time.sleep(0.005)
        return self.env.step(action)


class Runner(gymnasium.Wrapper):
    """Runs a function of the env in its worker, now or in its next step."""

    def __init__(self, env):
        super().__init__(env)
        self.before_step = None

    def run(self, function):
        return function(self.unwrapped)

    def step(self, action):
        function, self.before_step = self.before_step, None
        if function:
            function(self.unwrapped)
        return self.env.step(action)

    def in_next_step(self, function):
        self.before_step = function


class Levels(FaultyEnv):
    """Its curriculum moves on with each step."""

    level, level_at_first_reset = 0, None

    def reset(self, **options):
        if self.level_at_first_reset is None:
            self.level_at_first_reset = self.level
        return super().reset(**options)

    def step(self, action):
        result = super().step(action)
        self.level += 1
        return result


class Mirror(gymnasium.Env):
    """Returns the values that it is built with, and says just what action it got. Episodes have two steps."""

    def __init__(self, obs=None, reward=1.0, observation_space=None, action_space=None):
        self.observation_space = spaces.Box(-9, 9, (2,)) if observation_space is None else observation_space
        self.action_space = spaces.Discrete(3) if action_space is None else action_space
        self.obs, self.reward = np.ones(2, np.float32) if obs is None else obs, reward

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.obs, {}

    def step(self, action):
        self.steps += 1
        return self.obs, self.reward, self.steps == 2, False, {"action": f"{type(action)} {action!r}"}


class LastWords(FaultyEnv):
    def step(self, action):
        print("café 日本")
        os._exit(3)
