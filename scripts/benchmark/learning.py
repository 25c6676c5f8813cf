"""The time to a fixed return on HalfCheetah: `scripts/train_ppo.py`, beside its learner on `AsyncVectorEnv`."""

import contextlib
import functools
import statistics
import time
from collections import deque
from types import SimpleNamespace

import gymnasium
import torch

from scripts import train_ppo
from scripts.benchmark.measuring import CHEETAH, report

GOAL, SEEDS, MOST_UPDATES = 300, 2, 400


def _build():
    wrappers = [gymnasium.wrappers.RecordEpisodeStatistics, *train_ppo.TASKS[CHEETAH][2]]
    return functools.reduce(lambda env, wrapper: wrapper(env), wrappers, gymnasium.make(CHEETAH))


@torch.no_grad()
def _fill(envs, actor, obs, first, returns):
    """One batch from a loop of steps, as CleanRL's scripts have it."""
    rows = []
    for _ in range(train_ppo.HORIZON):
        output = actor.act(obs)
        after, reward, terminated, truncated, info = envs.step(output.actions.numpy())
        ended = terminated | truncated
        successors = after.copy()
        for env in ended.nonzero()[0]:
            successors[env] = info["final_obs"][env]
            returns.append(info["final_info"]["episode"]["r"][env])
        outcomes = torch.tensor(reward).float(), torch.tensor(terminated), torch.tensor(successors).float()
        rows.append((obs, first, output.actions, output.extras["log_prob"], *outcomes))
        obs = torch.tensor(after).float()
        first = torch.tensor(ended)
    names = "obs", "first", "actions", "log_prob", "reward", "terminated", "next_obs"
    batch = SimpleNamespace(**dict(zip(names, map(torch.stack, zip(*rows)))))
    batch.extras = {"log_prob": batch.log_prob}
    batch.valid = torch.ones_like(batch.first)
    return batch, obs, first


def _on_async_vector_env(seed):
    torch.manual_seed(seed)
    returns = deque(maxlen=100)
    envs = gymnasium.vector.AsyncVectorEnv(
        [_build] * train_ppo.ENVS, context="fork", autoreset_mode="SameStep"
    )
    with contextlib.closing(envs):
        actor, critic, optimizer = train_ppo.learner_for(envs, "cpu")
        obs = torch.tensor(envs.reset(seed=seed)[0]).float()
        first = torch.ones(len(obs), dtype=torch.bool)
        for update in range(1, MOST_UPDATES + 1):
            batch, obs, first = _fill(envs, actor, obs, first, returns)
            train_ppo.improve(train_ppo.with_advantages(batch, critic, 1.0), actor, critic, optimizer)
            if returns:
                yield update * batch.valid.numel(), statistics.mean(returns)


def learning():
    torch.set_num_threads(1)
    ours = functools.partial(train_ppo.train, 0, task=CHEETAH, updates=MOST_UPDATES)
    field = {
        "AsyncVectorEnv": _on_async_vector_env,
        "rollout": ours,
        "collect": functools.partial(ours, overlap=True),
    }
    for seed in range(SEEDS):
        for name, train in field.items():
            began = time.perf_counter()
            with contextlib.closing(train(seed)) as progress:
                steps = next((steps for steps, mean, *_ in progress if mean >= GOAL), None)
            seconds = time.perf_counter() - began
            outcome = f"not in {seconds:.0f} s" if steps is None else f"{seconds:.0f} s, {steps:,} steps"
            report(f"{CHEETAH} to a return of {GOAL}, seed {seed}, with {name}", outcome)
