"""Filling a `[steps, envs, ...]` batch: `rollout` beside a `step` loop, and batched envs beside EnvPool."""

import contextlib
import functools
import time

import gymnasium
import numpy as np
import torch
from torch import nn

import vecenv
from scripts.benchmark.measuring import CARTPOLE, CHEETAH, WORKLOADS, compare, ours, report
from vecenv.cli import contenders

STEPS = 128


def simulator():
    """A class that workers get by value, so that they need not import this module, and torch."""

    class Simulator(gymnasium.Env):
        """It waits, as for a game: about 5 ms for a step, and 100 ms for a reset after one step in 100."""

        observation_space = gymnasium.spaces.Box(-1, 1, (32,))
        action_space = gymnasium.spaces.Discrete(4)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            time.sleep(0.1)
            return np.zeros(32, np.float32), {}

        def step(self, action):
            luck = self.np_random
            time.sleep(luck.lognormal(np.log(0.005), 0.5))
            return np.zeros(32, np.float32), 0.0, luck.random() < 0.01, False, {}

    return Simulator


def network(envs):
    """A small MLP, or for images a small CNN, that samples its actions."""
    shape, space = envs.single_observation_space.shape, envs.single_action_space
    outputs = int(space.n) if not space.shape else space.shape[0]
    if len(shape) == 1:
        layers = nn.Linear(shape[0], 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()
    else:
        layers = nn.Conv2d(3, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.Flatten()
    net = nn.Sequential(*layers, nn.LazyLinear(outputs))

    def policy(obs):
        scores = net(obs if len(shape) == 1 else obs[:, ::2, ::2].permute(0, 3, 1, 2) / 255)
        scores = scores + torch.randn_like(scores)
        return scores.tanh() if space.shape else scores.argmax(1)

    return policy


def waiting(envs):
    """It leaves the processor for 1 ms at each call, as a network on a GPU does."""
    actions = envs.sample_actions()
    return lambda obs: time.sleep(0.001) or actions[: len(obs)]


@contextlib.contextmanager
def step_loop(env, count, make_policy, **options):
    with vecenv.make(env, count, **options) as envs:
        policy, (obs, _) = make_policy(envs), envs.reset(seed=0)

        @torch.no_grad()
        def fill(_):
            nonlocal obs
            rows = []
            for _ in range(STEPS):
                seen, actions = obs, policy(obs)
                obs, reward, terminated, truncated, info = envs.step(actions)
                rows.append((seen, actions, reward, terminated, truncated, info["crashed"]))
            return [torch.stack(field) for field in zip(*rows)]

        yield _timed(fill, count)


@contextlib.contextmanager
def rollout_loop(env, count, make_policy, batch_size=None, **options):
    with vecenv.make(env, count, **options) as envs:
        policy = make_policy(envs)
        envs.reset(seed=0)
        yield _timed(lambda _: envs.rollout(policy, STEPS, batch_size=batch_size), count)


def _timed(fill, count):
    return contenders.timed(fill, [None], count * STEPS, warm_up=False)


def rollouts():
    def measure(name, target, rounds, *arguments, **options):
        field = {"step": step_loop(*arguments, **options), "rollout": rollout_loop(*arguments, **options)}
        ratio = compare(field, rounds)("rollout", "step")
        report(f"{name}, rollout over the step loop", f"{ratio:.2f}", target)

    measure("Simulator x32, a network", "3.3", 5, simulator(), 32, network, num_workers=32)
    loops = {"step": step_loop, "rollout": rollout_loop}
    field = {name: loop(CHEETAH, 32, waiting, num_workers=1) for name, loop in loops.items()}
    ratio, name = (
        compare({**field, "no policy": ours(CHEETAH, 32, num_workers=1)}),
        f"{CHEETAH} x32 in one worker",
    )
    report(f"{name}, a waiting policy, rollout over the step loop", f"{ratio('rollout', 'step'):.2f}", "1.45")
    report(f"{name}, that rollout over steps with no policy", f"{ratio('rollout', 'no policy'):.2f}")
    for env, count in WORKLOADS:
        measure(f"{env} x{count}, a network", "1", 25, env, count, network, num_workers=2)


@contextlib.contextmanager
def _alone(make):
    with contextlib.closing(make()) as envs:
        envs.reset()
        space = gymnasium.vector.utils.batch_space(envs.single_action_space, envs.num_envs)
        yield contenders.timed(envs.step, [space.sample() for _ in range(61)], envs.num_envs)


def batched():
    import envpool

    def pong(num_envs, ctx):
        import envpool

        return envpool.make_gymnasium("Pong-v5", num_envs=num_envs, seed=ctx.seed)

    cases = [
        ("EnvPool's Pong x8", pong, "Pong-v5", 8, "auto", "0.85"),
        ("EnvPool's Pong x8 in one worker", pong, "Pong-v5", 8, 1, "0.85"),
        ("NumPy CartPole x16384", CARTPOLE, CARTPOLE, 16384, "auto", "3"),
    ]
    for name, env, theirs, count, workers, target in cases:
        field = {
            "ours": _alone(functools.partial(vecenv.make, env, count, batched=True, num_workers=workers)),
            "theirs": _alone(functools.partial(envpool.make_gymnasium, theirs, num_envs=count)),
        }
        report(f"{name}, batched over EnvPool", f"{compare(field)('ours', 'theirs'):.2f}", target)
