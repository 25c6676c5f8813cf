"""Envs and policies for `play`, and the plain loop that it must equal. Workers import this, so it has no torch."""

import asyncio
import os
import random
import time

import gymnasium
import numpy as np
from gymnasium import spaces

from vecenv import Task
from vecenv.testing import FaultyEnv


def strike(fault, once=None):
    """With `once`, a path, only the first time."""
    if once is not None:
        try:
            os.close(os.open(once, os.O_CREAT | os.O_EXCL))
        except FileExistsError:
            return
    FaultyEnv(fault, "init")


class Quest(gymnasium.Env):
    """Every part of a task shows in its rows: `[chance, steps, sum of actions, bonus, scale]`.

    The options may give `length`, `wait`, and a `fault` that strikes `at` a step, or at 0 in the reset.
    """

    observation_space = spaces.Box(-1e6, 1e6, (5,), np.float32)
    action_space = spaces.Discrete(5)

    def __init__(self, scale=1, wait=0.0, replayable=True, fault=None, width=5):
        if fault:
            strike(fault)
        if width != 5:
            self.observation_space = spaces.Box(-1e6, 1e6, (width,), np.float32)
        self._vecenv_replayable = replayable
        self.scale = scale
        self.wait = wait
        self.bonus = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.options = options or {}
        unknown = self.options.keys() - {"length", "wait", "fault", "at", "once"}
        if unknown:
            raise ValueError(f"no such option: {unknown}")
        self.length = self.options.get("length") or int(self.np_random.integers(1, 12))
        self.steps = self.total = 0
        return self._observe(), {}

    def _observe(self):
        if self.options.get("at") == self.steps:
            strike(self.options["fault"], self.options.get("once"))
        chance = self.np_random.integers(100) + random.randrange(100)
        return np.array([chance, self.steps, self.total, self.bonus, self.scale], np.float32)

    def advance(self, action):
        self.steps += 1
        self.total += int(action)
        obs = self._observe()
        reward = float(self.scale * (obs[0] + action) + self.bonus)
        return obs, reward, self.steps == self.length, False, {"total": self.total}

    def step(self, action):
        if seconds := self.options.get("wait", self.wait):
            time.sleep(seconds)
        return self.advance(action)


class AsyncQuest(Quest):
    """The same results. It draws again after an await, and in a task of its own. The fault "stall" awaits for ever."""

    async def reset(self, *, seed=None, options=None):
        await asyncio.sleep(0)
        return super().reset(seed=seed, options=options)

    async def step(self, action):
        await asyncio.sleep(self.options.get("wait", self.wait))
        if self.options.get("fault") == "stall" and self.options["at"] == self.steps + 1:
            await asyncio.Event().wait()
        return await asyncio.ensure_future(self._advance(action))

    async def _advance(self, action):
        return self.advance(action)

    async def double(self, number):
        await asyncio.sleep(0)
        return 2 * number


class Riddle(gymnasium.Env):
    """It shows text and a number, and takes text."""

    observation_space = spaces.Dict(text=spaces.Text(10_000), turn=spaces.Discrete(99))
    action_space = spaces.Text(100)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.said = ["é" * int(self.np_random.choice([1, 5000]))]
        return self._observe(), {}

    def _observe(self):
        return {"text": " ".join(self.said), "turn": len(self.said) - 1}

    def step(self, action):
        self.said.append(action)
        return self._observe(), float(len(action)), len(self.said) == 4, False, {}


def answer(obs):
    return [f"{len(text)}!" for text in obs["text"]]


def choose(obs):
    return np.asarray(obs)[:, 0].astype(np.int64) % 5


def choose_three(obs):
    return (choose(obs)[:, None] + np.arange(3)) % 5


def plain_steps(task, policy=choose, max_steps=None):
    """Its observations, with the last, its actions and its rewards."""
    task = task if isinstance(task, Task) else Task(task)
    env = Quest(**(task.env_kwargs or {}))
    vars(env).update(task.attrs or {})
    random.seed(task.seed)
    options = {key: value for key, value in (task.options or {}).items() if key == "length"}
    seen, actions, rewards = [env.reset(seed=task.seed, options=options)[0]], [], []
    queue = []
    is_over = False
    while not is_over and len(actions) != max_steps:
        queue = queue or np.ravel(policy(seen[-1][None])).tolist()
        actions.append(queue.pop(0))
        obs, reward, is_over, _, _ = env.advance(actions[-1])
        seen.append(obs)
        rewards.append(reward)
    return np.array(seen), np.array(actions), np.array(rewards)


def assert_plain(episodes, tasks, policy=choose, max_steps=None, crashed=()):
    """Each task once, and each as in a plain loop."""
    episodes = sorted(episodes, key=lambda episode: episode.index)
    assert [episode.index for episode in episodes] == list(range(len(tasks)))
    assert [episode.index for episode in episodes if episode.crashed] == list(crashed)
    for episode, task in zip(episodes, tasks):
        assert episode.task == (task if isinstance(task, Task) else Task(task))
        if episode.crashed:
            continue
        seen, actions, rewards = plain_steps(task, policy, max_steps)
        outcome = episode.length, episode.total_reward, episode.info
        assert outcome == (len(actions), rewards.sum(), {"total": actions.sum()}), task
        if episode.steps is not None:
            steps = episode.steps
            assert steps.obs.tolist() == seen[:-1].tolist()
            assert steps.last_obs.tolist() == seen[-1].tolist()
            assert steps.actions.tolist() == actions.tolist()
            assert steps.reward.tolist() == rewards.tolist()


WAYS = {
    "trainer": (choose, {}),
    "workers": (choose, {"where": "workers"}),
    "chunks": (choose_three, {"chunk": True}),
    "chunks in the workers": (choose_three, {"chunk": True, "where": "workers"}),
}


def mixed_tasks(count):
    rng = random.Random(0)
    return [
        Task(
            seed,
            options=rng.choice([None, {"length": 1}, {"length": 300 if seed < 9 else 2}]),
            attrs=rng.choice([None, {"bonus": seed}]),
            env_kwargs=rng.choice([None, None, {"scale": 2}, {"scale": 3}]),
        )
        for seed in range(count)
    ]
