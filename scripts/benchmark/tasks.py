"""`play`, and envs that wait."""

import asyncio
import contextlib
import statistics
import time

import gymnasium
import numpy as np
import psutil

import vecenv
from scripts.benchmark.measuring import MB, report

ROUNDS = 3


def _waiting_env(wait, is_async=False):
    """A class that workers get by value. A seed `s` plays `s % 1000` steps, and `info` has the time in them."""

    class Waiting(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(-1, 1, (8,))
        action_space = gymnasium.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            self.left = (seed or 0) % 1000 or 10**9
            self.spans = []
            return np.zeros(8, np.float32), {}

        def finish_step(self):
            self.left -= 1
            info = {} if self.left else {"busy": sum(self.spans)}
            return np.zeros(8, np.float32), 1.0, not self.left, False, info

        def step(self, action):
            if wait:
                began = time.perf_counter()
                time.sleep(wait)
                self.spans.append(time.perf_counter() - began)
            return self.finish_step()

    class Awaiting(Waiting):
        async def reset(self, **options):
            return Waiting.reset(self, **options)

        async def step(self, action):
            await asyncio.sleep(wait)
            return self.finish_step()

    return Awaiting if is_async else Waiting


def _idle(obs):
    return np.zeros(len(obs), np.int64)


def _busy_share(envs, seeds):
    """Until the list has run out. Steps are counted at the policy, and each takes the mean time of one."""
    steps = [0]
    marks = []

    def policy(obs):
        steps[0] += len(obs)
        return _idle(obs)

    def tasks():
        marks.append((time.perf_counter(), 0))
        yield from seeds
        marks.append((time.perf_counter(), steps[0] - envs.num_envs))

    played = list(envs.play(policy, tasks(), progress=False))
    each = sum(episode.info["busy"] for episode in played) / sum(episode.length for episode in played)
    return marks[1][1] * each / (envs.num_envs * (marks[1][0] - marks[0][0]))


def _in_waves(envs, seeds):
    """A wave lasts as long as its longest episode. Returns the share of the time that went into its episodes."""
    busy = 0.0
    began = time.perf_counter()
    for first in range(0, len(seeds), envs.num_envs):
        obs, _ = envs.reset(seed=seeds[first : first + envs.num_envs])
        is_over = np.zeros(envs.num_envs, bool)
        while not is_over.all():
            obs, _, terminated, _, info = envs.step(_idle(obs))
            busy += info["busy"][terminated & ~is_over].sum() if "busy" in info else 0
            is_over |= terminated
    return busy / (envs.num_envs * (time.perf_counter() - began))


def uneven_episodes():
    seeds = np.geomspace(3, 300, 160).round().astype(int)
    seeds = np.random.default_rng(0).permutation(seeds).tolist()
    env = _waiting_env(0.005)
    theirs = gymnasium.vector.AsyncVectorEnv([env] * 16, context="fork")
    with vecenv.make(env, 16, device=None) as envs, contextlib.closing(theirs):
        shares = {"first": [], "play": [], "waves": []}
        for turn in range(ROUNDS + 1):
            shares["play" if turn else "first"].append(_busy_share(envs, seeds))
            if turn:
                shares["waves"].append(_in_waves(theirs, seeds[:64]))
        name = "16 envs that wait 5 ms, episodes of 3 to 300 steps: busy in"
        report(f"{name} a new pool's play", f"{shares['first'][0]:.2f}", "0.9")
        report(f"{name} play", f"{statistics.median(shares['play']):.2f}", "0.9")
        report(f"{name} waves", f"{statistics.median(shares['waves']):.2f}")


def _play_for(envs, steps):
    seeds = [steps] * envs.num_envs
    assert len(list(envs.play(_idle, seeds, progress=False))) == len(seeds)
    envs.reset(seed=[0] * envs.num_envs)


def waiting_envs():
    steps = 40
    for kind in ("async", "blocking"):
        with vecenv.make(_waiting_env(0.05, kind == "async"), 256, device=None) as envs:
            envs.reset(seed=[0] * 256)
            began = time.perf_counter()
            envs.step(_idle(range(256)))
            report(f"256 {kind} envs that wait 50 ms: the first step", f"{time.perf_counter() - began:.1f} s")
            ways = {
                "step": lambda: [envs.step(_idle(range(256))) for _ in range(steps)],
                "rollout": lambda: envs.rollout(_idle, steps),
                "play": lambda: _play_for(envs, steps),
            }
            seconds = {name: [] for name in ways}
            for _ in range(ROUNDS):
                for name, run in ways.items():
                    began = time.perf_counter()
                    run()
                    seconds[name].append(time.perf_counter() - began)
            for name, own in seconds.items():
                report(
                    f"  {name}, as a share of the ideal",
                    f"{0.05 * steps / statistics.median(own):.2f}",
                    "0.8",
                )
            size = f"{_memory() / MB:.0f} MB"
            report(f"  all processes, with {len(envs.workers)} workers", size, "500 MB" * (kind == "async"))


def _memory():
    trainer = psutil.Process()
    return sum(process.memory_full_info().pss for process in [trainer, *trainer.children(recursive=True)])


def many_tasks():
    began = time.perf_counter()
    tasks = (vecenv.Task(1000 * number + 1, {"number": number}) for number in range(1_000_000))
    with vecenv.make(_waiting_env(0), 64, device=None) as envs:
        for count, _ in enumerate(envs.play(_idle, tasks, progress=False), 1):
            if count in (100_000, 300_000, 1_000_000):
                rate = count / (time.perf_counter() - began)
                report(f"After {count:,} tasks of one step", f"{_memory() / MB:.0f} MB, {rate:,.0f}/s")
