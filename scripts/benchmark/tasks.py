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
            self.began = time.perf_counter()
            return np.zeros(8, np.float32), {}

        def finish_step(self):
            self.left -= 1
            info = (
                {}
                if self.left
                else {"busy": sum(self.spans), "began": self.began, "ended": time.perf_counter()}
            )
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


def _busy_share(envs, seeds, where="trainer"):
    """Until the list has run out. An episode that is then under way counts by its share of time."""
    marks = []

    def tasks():
        marks.append(time.perf_counter())
        yield from seeds
        marks.append(time.perf_counter())

    played = list(envs.play(lambda obs: np.zeros(len(obs), int), tasks(), where=where, progress=False))
    busy, began, ended = (np.array([one.info[key] for one in played]) for key in ("busy", "began", "ended"))
    shares = ((marks[1] - began) / (ended - began)).clip(0, 1)
    return (busy * shares).sum() / (envs.num_envs * (marks[1] - marks[0]))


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
        name = "16 envs that wait 5 ms: busy in"
        report(f"{name} a new pool's first play", f"{_busy_share(envs, seeds):.2f}", "0.9")
        ways = {
            "play": lambda: _busy_share(envs, seeds),
            "play, in the workers": lambda: _busy_share(envs, seeds, "workers"),
            "waves of AsyncVectorEnv": lambda: _in_waves(theirs, seeds[:64]),
        }
        for way, shares in zip(ways, zip(*[[run() for run in ways.values()] for _ in range(ROUNDS)])):
            report(f"{name} {way}", f"{statistics.median(shares):.2f}", "0.9" * ("play" in way))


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
                "play": lambda: list(envs.play(_idle, [steps] * 256, progress=False)),
            }
            seconds = {name: [] for name in ways}
            for _ in range(ROUNDS):
                for name, run in ways.items():
                    envs.reset(seed=[0] * 256)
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
