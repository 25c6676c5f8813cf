"""A masked actor-critic on the SMAC-like test env: python scripts/train_battle.py --kill-every 20"""

import argparse
import random

import psutil
import torch
from torch import nn
from torch.distributions import Categorical

import vecenv
from vecenv.testing import BattleEnv

ENVS, HORIZON, GAMMA = 16, 8, 0.95


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, outputs))


def mean_return(envs):
    returns = envs.stats()["recent_returns"]
    return sum(returns) / max(len(returns), 1)


def random_play(seed=0):
    with vecenv.make_multi_agent(BattleEnv, ENVS, seed=seed, device=None) as envs:
        envs.reset()
        while envs.stats()["episodes"] < 100:
            envs.step(envs.sample_actions())
        return mean_return(envs)


def train(kill_every=0, seed=0, device="cpu", updates=300):
    """Yields the steps taken, the mean return of the last 100 episodes, and the restarts."""
    torch.manual_seed(seed)
    random.seed(seed)
    restart = vecenv.RestartPolicy(max_restarts=updates)
    with vecenv.make_multi_agent(
        BattleEnv, ENVS, num_workers=4, device=device, seed=seed, restart=restart
    ) as envs:
        # All agents share one actor. The critic sees the global state.
        spec = envs.behavior_specs["agent"]
        actor = mlp(spec.observation_space.shape[0], spec.action_space.n).to(device)
        critic = mlp(envs.state_space.shape[0], 1).to(device)
        optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=1e-2)
        step = envs.reset()
        for update in range(1, updates + 1):
            if kill_every and update % kill_every == 0:
                psutil.Process(random.choice(envs.workers).pid).kill()
            losses = []
            for _ in range(HORIZON):
                agents, value = step.behaviors["agent"], critic(step.state)[:, 0]
                policy = Categorical(logits=actor(agents.obs).masked_fill(~agents.action_mask, -1e9))
                actions = policy.sample()
                step = envs.step({"agent": actions})
                next_value = critic((step.final or step).state)[:, 0].detach()
                error = 0.1 * step.team_reward + GAMMA * next_value * ~step.terminated - value
                gain = policy.log_prob(actions) * error.detach()[:, None] + 0.002 * policy.entropy()
                loss = error.square() - (gain * agents.active).sum(dim=1)
                losses.append(loss[~step.crashed])  # a crash row is no real transition
            optimizer.zero_grad()
            torch.cat(losses).mean().backward()
            optimizer.step()
            yield envs.stats()["steps"], mean_return(envs), envs.stats()["restarts"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kill-every", type=int, default=20, help="updates between kills; 0 for none")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    torch.set_num_threads(1)
    print(f"Random play: mean return {random_play():.1f}")
    for update, (steps, mean, restarts) in enumerate(train(**vars(parser.parse_args())), 1):
        if update % 20 == 0:
            print(f"{steps} steps, {restarts} restarts, mean return {mean:.1f}")
