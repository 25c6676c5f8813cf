"""Envs that draw from every kind of generator, and a plain loop to compare them with."""

import random
import sys
from random import random as imported_by_name

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers
from numpy.random import rand as numpys_by_name

DRAWS = {
    "nothing": lambda env: 0.0,
    "np_random": lambda env: env.np_random.random(),
    "random": lambda env: random.random(),
    "randint": lambda env: random.randint(0, 10**9),
    "gauss": lambda env: random.gauss(0, 1),
    "by name": lambda env: imported_by_name() + numpys_by_name(),
    "numpy": lambda env: np.random.random(),
    "normal": lambda env: np.random.normal(),
    "shuffle": lambda env: np.random.permutation(1000)[0],
    "reseed": lambda env: random.seed(env.steps) or np.random.seed(env.steps) or 0.0,
    "rewind": lambda env: (
        np.random.set_state(np.random.get_state()) or random.setstate(random.getstate()) or 0.0
    ),
    "torch": lambda env: __import__("torch").rand(1).item(),
}


class Dice(gymnasium.Env):
    """It makes the draws that it is given for each place. Its steps take theirs in turn, so some come late."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(self, build="nothing", reset="nothing", steps=("nothing",), length=4):
        self.in_reset, self.in_steps, self.length = reset, steps, length
        self.level = self.steps = 0
        self.built = DRAWS[build](self)

    def promote(self, draw):
        self.level += 1 + DRAWS[draw](self)
        return self.level

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.array([self.built, self.level, DRAWS[self.in_reset](self)], float), {}

    def step(self, action):
        draw = DRAWS[self.in_steps[self.steps % len(self.in_steps)]](self)
        self.steps += 1
        return (
            np.array([action, self.level, draw], float),
            float(draw),
            self.steps % self.length == 0,
            False,
            {},
        )


class Noisy(gymnasium.ObservationWrapper):
    def observation(self, obs):
        return obs + np.random.normal()


WRAPPERS = {"noise": Noisy, "normalise": wrappers.NormalizeReward, "record": wrappers.RecordEpisodeStatistics}


def plain_loop(seed, kwargs, wrapper_names, script):
    """An entry of the script is an action, or the draw for a call. Run this in a process of its own."""
    random.seed(seed)
    np.random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)
    env = Dice(**kwargs)
    for name in wrapper_names:
        env = WRAPPERS[name](env)
    rows = [env.reset(seed=seed)[0].tolist()]
    for entry in script:
        if isinstance(entry, str):
            rows.append(env.get_wrapper_attr("promote")(entry))
            continue
        obs, reward, terminated, _, _ = env.step(entry)
        rows.append(((env.reset()[0] if terminated else obs).tolist(), reward, terminated))
    return rows
