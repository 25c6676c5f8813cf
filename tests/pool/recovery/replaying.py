"""Envs and loops for the tests of replays. Workers import this, so it imports little."""

import contextlib
import os
import random
import signal
import time

import gymnasium
import numpy as np
from gymnasium import spaces

import vecenv

PATIENT = vecenv.RestartPolicy(10**6, max_in_a_row=100, backoff=0)
KILL = getattr(signal, "SIGKILL", signal.SIGTERM)


class Wander(gymnasium.Env):
    """It draws from its own generator and the global ones, and shows its settings.

    `noise` names where it is not deterministic, and `source` says why.
    """

    action_space = spaces.Discrete(3)
    speed = 1.0

    def __init__(self, noise=None, source="urandom", padding=1, length=12):
        self.observation_space = spaces.Dict(
            place=spaces.Box(-np.inf, np.inf, (3,), np.float64),
            picture=spaces.Box(0, 255, (padding,), np.uint8),
        )
        self.noise, self.source, self.length = noise, source, length
        self.picture = np.zeros(padding, np.uint8)
        self.resets = 0

    def _noise(self, where):
        if self.noise != where or self.steps < 2:
            return 0
        return {
            "urandom": int.from_bytes(os.urandom(4), "little"),
            "clock": time.time_ns(),
            "resets": self.resets,
        }[self.source]

    def _observe(self):
        self.picture[-1 if len(self.picture) == 1 else 9 : 13] = list(
            self._noise("picture").to_bytes(8, "little")
        )[: min(4, len(self.picture))]
        place = np.array([self.place, self.steps, self._noise("place")], np.float64)
        return {"place": place, "picture": self.picture.copy()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.resets += 1
        self.steps = 0
        self.place = self.np_random.random() + random.random() + (options or {}).get("start", 0)
        return self._observe(), {"began": "here"}

    def step(self, action):
        self.steps += 1
        self.place += self.speed * (int(action) + self.np_random.random() + np.random.random())
        info = {"steps": self.steps + self._noise("info")}
        if self.noise == "text":
            info["text"] = str(self._noise("text"))
        return self._observe(), self.place + self._noise("reward"), self.steps >= self.length, False, info

    def set_speed(self, speed):
        self.speed = speed

    def draw(self):
        return self.np_random.random() + random.random()

    def attach(self):
        self.tool = object()


class Masked:
    """A parallel env with one agent, in which nothing but the mask is left to chance."""

    possible_agents = ("a",)

    def observation_space(self, agent):
        return spaces.Dict(action_mask=spaces.MultiBinary(40), steps=spaces.Discrete(99))

    def action_space(self, agent):
        return spaces.Discrete(40)

    def reset(self, seed=None, options=None):
        self.agents = ["a"]
        return {"a": {"action_mask": np.ones(40, np.int8), "steps": 0}}, {}

    def step(self, actions):
        mask = np.frombuffer(b"\1" + os.urandom(39), np.int8) & 1
        return {"a": {"action_mask": mask, "steps": 1}}, {"a": 0}, {"a": False}, {"a": False}, {}


class Struck(gymnasium.Wrapper):
    """Fails once for each file in `folder` that is named `<how>-<phase>-<calls of this instance>-...`."""

    def __init__(self, env, folder):
        super().__init__(env)
        self._folder = folder
        self._calls = {"step": 0, "reset": 0}

    def _enter(self, phase):
        self._calls[phase] += 1
        for path in sorted(self._folder.glob(f"*-{phase}-{self._calls[phase]}-*")):
            path.unlink()
            if path.name.startswith("raise"):
                raise RuntimeError("a planted failure")
            if path.name.startswith("hang"):
                time.sleep(600)
            os.kill(os.getpid(), KILL)

    def reset(self, **arguments):
        self._enter("reset")
        return super().reset(**arguments)

    def step(self, action):
        self._enter("step")
        return super().step(action)


def plant(folder, *names):
    for number, name in enumerate(names):
        (folder / f"{name}-{number}").touch()


def strike(envs, rng):
    """Kill a worker within the next few hundred microseconds."""
    pids = [
        worker.process.pid for worker in envs._pool.facts.workers if worker.process and worker.process.pid
    ]
    until = time.perf_counter() + rng.random() ** 3 * 1e-3
    while time.perf_counter() < until:
        pass
    with contextlib.suppress(IndexError, OSError):  # an earlier kill may have been there first
        os.kill(rng.choice(pids), KILL)


def without_times(value):
    """Episode recorders put the time in an info."""
    if isinstance(value, dict):
        return {key: without_times(part) for key, part in value.items() if key != "t"}
    return type(value)(map(without_times, value)) if type(value) in (tuple, list) else value


def play(envs, steps, kills=0, between=None):
    """The results of random steps. So many of them have a worker killed while they run, or just after."""
    rng = random.Random(0)
    struck = set(rng.sample(range(steps - 2), kills))
    results = []
    for step in range(steps):
        if between is not None:
            between(envs, step)
        envs.send(envs.sample_actions())
        if step in struck:
            strike(envs, rng)
        result = envs.recv()
        results.append(result)
        ended = result[2] | result[3] if isinstance(result, tuple) else result.terminated | result.truncated
        if (
            envs.autoreset_mode.name == "DISABLED"
            and ended.any()
            and (isinstance(result, tuple) or step % 3 == 0)
        ):
            results.append(envs.reset(options={"reset_mask": ended}))
    return without_times(results)
