"""A masked actor-critic on the SMAC-like test env: python scripts/train_battle.py --kill-every 20"""

import argparse
import random
from statistics import fmean

import psutil
import torch
from torch import nn
from torch.distributions import Categorical

import vecenv
from vecenv.testing import BattleEnv

ENVS, HORIZON, GAMMA = 16, 8, 0.95


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, outputs))


def odds(actor, step):
    agents = step.behaviors["agent"]
    return Categorical(logits=actor(agents.obs).masked_fill(~agents.action_mask, -1e9))


def random_play(seed=0):
    with vecenv.make_multi_agent(BattleEnv, ENVS, seed=seed) as envs:
        played = envs.evaluate(lambda step: {"agent": envs.sample_actions()["agent"][step.env_ids]}, 100)
    return fmean(episode.total_reward for episode in played)


def train(kill_every=0, seed=0, device="cpu", updates=300):
    """Yields the steps taken, the mean return of the last 100 episodes, and the restarts."""
    torch.manual_seed(seed)
    random.seed(seed)
    options = {"device": device, "seed": seed, "restart": vecenv.RestartPolicy(max_restarts=updates)}
    with vecenv.make_multi_agent(BattleEnv, ENVS, num_workers=4, **options) as envs:
        # All agents share one actor. The critic sees the global state.
        spec = envs.behavior_specs["agent"]
        actor = mlp(spec.observation_space.shape[0], spec.action_space.n).to(device)
        critic = mlp(envs.state_space.shape[0], 1).to(device)
        optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=1e-2)
        envs.reset()
        for update in range(1, updates + 1):
            if kill_every and update % kill_every == 0:
                psutil.Process(random.choice(envs.workers).pid).kill()
            batch = envs.rollout(lambda step: {"agent": odds(actor, step).sample()}, HORIZON, batch_size=ENVS)
            seen, result, policy = batch.seen, batch.result, odds(actor, batch.seen)
            target = 0.1 * result.team_reward + GAMMA * critic(result.state)[..., 0] * ~result.terminated
            error = target.detach() - critic(seen.state)[..., 0]
            gain = policy.log_prob(batch.actions["agent"]) * error.detach()[..., None]
            gain += 0.002 * policy.entropy()
            loss = error.square() - (gain * seen.behaviors["agent"].active).sum(dim=2)
            optimizer.zero_grad()
            loss[batch.valid].mean().backward()
            optimizer.step()
            stats = envs.stats()
            yield stats["steps"], fmean(stats["recent_returns"] or [0]), stats["restarts"]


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
