"""PPO, with a worker killed now and then: python scripts/train_ppo.py --kill-every 5"""

import argparse
import random
from collections import deque

import psutil
import torch
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, RecordEpisodeStatistics
from torch import nn
from torch.distributions import Categorical

import vecenv

ENVS, HORIZON, EPOCHS, MINIBATCHES = 16, 64, 6, 4
GAMMA, LAMBDA, CLIP = 0.99, 0.95, 0.2
# For each task: the mean return that solves it, a scale for its rewards, and wrappers for each env.
TASKS = {"CartPole-v1": (475, 0.1, []), "Acrobot-v1": (-100, 1.0, [NormalizeObservation, NormalizeReward])}


def mlp(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


@torch.no_grad()
def collect(envs, actor, critic, reward_scale):
    def policy(obs):
        odds = Categorical(logits=actor(obs))
        action = odds.sample()
        return vecenv.PolicyOutput(action, log_prob=odds.log_prob(action))

    batch = envs.rollout(policy, HORIZON, batch_size=ENVS)  # one batch, so that a seeded run repeats
    values, next_values = critic(batch.obs)[..., 0], critic(batch.next_obs)[..., 0]
    # A crash row is no real transition. With no error of its own, it only ends the trace.
    advantages = (
        reward_scale * batch.reward + GAMMA * next_values * ~batch.terminated - values
    ) * batch.valid
    for step in reversed(range(HORIZON - 1)):
        advantages[step] += GAMMA * LAMBDA * ~batch.first[step + 1] * advantages[step + 1]
    fields = batch.obs, batch.actions, batch.extras["log_prob"], advantages, advantages + values
    return [field[batch.valid] for field in fields]


def improve(batch, actor, critic, optimizer):
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(batch[0])).chunk(MINIBATCHES):
            obs, actions, log_probs, advantages, returns = (field[rows] for field in batch)
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
            ratio = (Categorical(logits=actor(obs)).log_prob(actions) - log_probs).exp()
            gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
            optimizer.zero_grad()
            (0.5 * (critic(obs)[:, 0] - returns).square().mean() - gain.mean()).backward()
            optimizer.step()


def train(kill_every=0, seed=0, device="cpu", updates=400, task="CartPole-v1"):
    """Yields the steps taken, the mean return of the last 100 episodes, and the restarts."""
    torch.manual_seed(seed)
    random.seed(seed)
    (goal, reward_scale, wrappers), returns = TASKS[task], deque(maxlen=100)
    options = {"wrappers": [RecordEpisodeStatistics, *wrappers], "restart": vecenv.RestartPolicy(updates)}
    with vecenv.make(task, ENVS, num_workers=4, device=device, seed=seed, **options) as envs:
        inputs, choices = envs.single_observation_space.shape[0], int(envs.single_action_space.n)
        actor, critic = mlp(inputs, choices).to(device), mlp(inputs, 1).to(device)
        optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=1e-3)
        envs.reset()
        for update in range(1, updates + 1):
            if kill_every and update % kill_every == 0:
                psutil.Process(random.choice(envs.workers).pid).kill()
            improve(collect(envs, actor, critic, reward_scale), actor, critic, optimizer)
            returns.extend(
                episode.info["episode"]["r"] for episode in envs.pop_episodes() if not episode.crashed
            )
            if returns:
                stats, mean = envs.stats(), sum(returns) / len(returns)
                yield stats["steps"], mean, stats["restarts"]
                if mean >= goal:
                    return


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kill-every", type=int, default=5, help="updates between kills; 0 for none")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--task", choices=TASKS, default="CartPole-v1")
    torch.set_num_threads(1)
    for steps, mean, restarts in train(**vars(parser.parse_args())):
        print(f"{steps} steps, {restarts} restarts, mean return {mean:.1f}")
