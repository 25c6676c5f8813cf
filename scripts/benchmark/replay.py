"""What replay costs when nothing fails, how long it takes when something does, and the memory of a long episode."""

import statistics
import time

import gymnasium
import psutil

import vecenv
from scripts.benchmark.measuring import MB, WORKLOADS, compare, ours, report

POOLS = 7  # one pair of pools differs from the next by some 2%


def replay():
    for env, count in WORKLOADS[1:]:
        ratios = []
        for turn in range(POOLS):
            policies = {on: vecenv.RestartPolicy(replay=on) for on in sorted([True, False], reverse=turn % 2)}
            field = {on: ours(env, count, num_workers=2, restart=policy) for on, policy in policies.items()}
            ratios.append(compare(field, rounds=40, seconds=0.05)(True, False))
        spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
        report(
            f"{env} x{count}, step over replay=False ({spread})", f"{statistics.median(ratios):.3f}", "0.97"
        )
        report(f"{env} x{count}, from a kill to the next step, s", f"{recovery(env, count):.2f}")


def recovery(env, count):
    seconds = []
    with vecenv.make(env, count, num_workers=2, seed=0) as envs:
        envs.reset()
        for _ in range(5):
            for _ in range(770):
                envs.step(envs.sample_actions())
            psutil.Process(envs.workers[0].pid).kill()
            began = time.perf_counter()
            assert not envs.step(envs.sample_actions())[4]["crashed"].any()
            seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


class Endless(gymnasium.Env):
    observation_space = gymnasium.spaces.Discrete(2)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return action, 0.0, False, False, {}


def long_episode():
    with vecenv.make(Endless, device=None) as envs:
        envs.reset()
        actions = envs.sample_actions()
        for million in range(1, 11):
            for _ in range(1_000_000):
                envs.step(actions)
            if million in (1, 10):
                size = psutil.Process().memory_info().rss + envs.workers[0].memory
                report(
                    f"Trainer and worker after {million} million steps of one episode, MB", f"{size / MB:.1f}"
                )
