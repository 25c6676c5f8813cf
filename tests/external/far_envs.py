"""Envs for other Pythons. They need only NumPy, and run on 3.7."""

import ctypes
import os
import subprocess
import sys
import threading
import time

import numpy as np


class Box:
    def __init__(self, shape, dtype="float32"):
        self.shape, self.dtype = shape, np.dtype(dtype)
        self.low, self.high = np.zeros(shape, dtype), np.full(shape, 200, dtype)


class Discrete:
    def __init__(self, n):
        self.n = n


class Trouble(OSError):
    pass


class Walker:
    """It has the old interface. An observation is [steps, seed, level]."""

    observation_space, action_space = Box((3,)), Discrete(4)

    def __init__(self, ctx=None, length=5, simulator=False, **extras):
        self.ctx, self.length, self.extras = ctx, length, extras
        self.level, self.last_seed, self.fault, self.lock = 0, 0, None, threading.Lock()
        self.np_random = np.random.RandomState(0)
        if simulator:
            self.simulator = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid

    def seed(self, seed):
        self.last_seed = seed
        self.np_random.seed(seed % 2**32)

    def reset(self):
        self.steps = 0
        return self._obs()

    def _obs(self):
        return np.float32([self.steps, self.last_seed % 200, self.level])

    def step(self, action):
        info = {"draw": self.np_random.rand(), "nested": {"action": action}}
        if self.fault:
            print("about to", self.fault)
            getattr(self, self.fault)(info)
        self.steps += 1
        self.level += 1
        return self._obs(), action / 4, self.steps == self.length, info

    def segfault(self, info):
        ctypes.string_at(0)

    def hang(self, info):
        time.sleep(600)

    def stumble(self, info):
        raise Trouble("the ground gave way")

    def bug(self, info):
        return info["absent"]

    def bloat(self, info):
        self.held = b"x" * (400 << 20)
        time.sleep(600)

    def hand_over_a_lock(self, info):
        info["nested"]["guard"] = self.lock

    def echo(self, *args, **kwargs):
        return args, kwargs

    def where(self):
        return os.getpid(), sys.version_info[:2], os.environ.get("FAR"), "gymnasium" in sys.modules

    def close(self):
        if "farewell" in self.extras:
            self.extras["farewell"].write_text("closed")


class Camera:
    def __init__(self, side=8):
        self.observation_space, self.action_space = Box((side, side), "uint8"), Discrete(2)
        self.picture = np.zeros((side, side), np.uint8)

    def reset(self):
        return self.picture

    def step(self, action):
        self.picture[:1, -1] += 1
        return self.picture, 1.0, False, {}

    def close(self):
        pass


class Skirmish:
    """SMAC's interface, with its habit of relaunching a dead game."""

    force_restarts, _episode_count, game_dies = 0, 1, False

    def get_env_info(self):
        return {"n_agents": 2, "obs_shape": 1, "state_shape": 2, "n_actions": 3, "episode_limit": 4}

    def reset(self):
        self.t = 0

    def step(self, actions):
        self.t += 1
        self.force_restarts, self.game_dies = self.force_restarts + self.game_dies, False
        return float(sum(actions)), self.t == 3, {"battle_won": self.t == 3}

    def get_obs(self):
        return [np.float32([self.t]), np.float32([-self.t])]

    def get_state(self):
        return np.float32([self.t, 7])

    def get_avail_actions(self):
        return [[1, 1, self.t % 2]] * 2


def normalized_cartpole():
    import gym

    return gym.wrappers.RecordEpisodeStatistics(gym.wrappers.NormalizeObservation(gym.make("CartPole-v1")))


def engine_channel():
    from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel

    engine = EngineConfigurationChannel()
    engine.set_configuration_parameters(time_scale=2)
    return [engine]
