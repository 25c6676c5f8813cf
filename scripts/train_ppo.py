"""PPO, with a worker killed now and then: python scripts/train_ppo.py --kill-every 20

The policy runs in the workers. It ends with the same weights whatever is killed, and when it is stopped and goes on
from --checkpoint. With --overlap the workers play the next batch during each update; a stop then loses that batch.
"""

import argparse
import contextlib
import hashlib
import itertools
import random
import threading
from collections import deque
from pathlib import Path

import psutil
import torch
from gymnasium.wrappers import ClipAction, NormalizeObservation, NormalizeReward, RecordEpisodeStatistics
from torch import nn
from torch.distributions import Categorical, Independent, Normal

import vecenv

ENVS, HORIZON, EPOCHS, MINIBATCHES = 16, 64, 6, 4
GAMMA, LAMBDA, CLIP = 0.99, 0.95, 0.2
# For each task: the mean return that solves it, a scale for its rewards, and wrappers for each env.
TASKS = {
    "CartPole-v1": (475, 0.1, []),
    "Acrobot-v1": (-100, 1.0, [NormalizeObservation, NormalizeReward]),
    "HalfCheetah-v5": (1000, 1.0, [ClipAction, NormalizeObservation, NormalizeReward]),
}


def mlp(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


class Actor(nn.Module):
    """Gives a distribution over the actions of a Discrete or a Box space."""

    def __init__(self, inputs, space):
        super().__init__()
        self.network = mlp(inputs, space.shape[0] if space.shape else int(space.n))
        self.log_std = nn.Parameter(torch.full(space.shape, -0.5)) if space.shape else None

    def forward(self, obs):
        if self.log_std is None:
            return Categorical(logits=self.network(obs), validate_args=False)
        return Independent(Normal(self.network(obs), self.log_std.exp(), validate_args=False), 1, False)

    def act(self, obs):
        odds = self(obs)
        action = odds.sample()
        return vecenv.PolicyOutput(action, log_prob=odds.log_prob(action))


def learner_for(envs, device):
    inputs = envs.single_observation_space.shape[0]
    actor = Actor(inputs, envs.single_action_space).to(device)
    critic = mlp(inputs, 1).to(device)
    return actor, critic, torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=1e-3)


@torch.no_grad()
def estimate(batch, critic, reward_scale=1.0):
    """GAE: the advantages and the returns. It serves the `transitions` of several agents too."""
    values, next_values = critic(batch.obs)[..., 0], critic(batch.next_obs)[..., 0]
    # A row that is not valid has no error of its own, and only ends the trace.
    advantages = (
        reward_scale * batch.reward + GAMMA * next_values * ~batch.terminated - values
    ) * batch.valid
    for step in reversed(range(len(advantages) - 1)):
        advantages[step] += GAMMA * LAMBDA * ~batch.first[step + 1] * advantages[step + 1]
    return advantages, advantages + values


def with_advantages(batch, critic, reward_scale):
    fields = batch.obs, batch.actions, batch.extras["log_prob"], *estimate(batch, critic, reward_scale)
    return [field[batch.valid] for field in fields]


def improve(batch, actor, critic, optimizer, entropy_bonus=0.0):
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(batch[0])).chunk(MINIBATCHES):
            obs, actions, log_probs, advantages, returns = (field[rows] for field in batch)
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
            odds = actor(obs)
            ratio = (odds.log_prob(actions) - log_probs).exp()
            gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
            if entropy_bonus:
                gain = gain + entropy_bonus * odds.entropy()
            optimizer.zero_grad()
            (0.5 * (critic(obs)[:, 0] - returns).square().mean() - gain.mean()).backward()
            optimizer.step()


def kill(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        psutil.Process(pid).kill()


def digest(*networks):
    weights = nn.utils.parameters_to_vector(nn.ModuleList(networks).parameters())
    return hashlib.sha256(weights.detach().cpu().numpy().tobytes()).hexdigest()[:12]


def train(
    kill_every=0,
    seed=0,
    device="cpu",
    updates=400,
    task="CartPole-v1",
    checkpoint=None,
    replay=True,
    overlap=False,
):
    """Yields the steps taken, the mean return of the last 100 episodes, the restarts, and a digest of the weights."""
    torch.manual_seed(seed)
    goal, reward_scale, wrappers = TASKS[task]
    returns = deque(maxlen=100)
    options = {
        "wrappers": [RecordEpisodeStatistics, *wrappers],
        "restart": vecenv.RestartPolicy(updates, replay=replay),
    }
    with vecenv.make(task, ENVS, num_workers=2, device=device, seed=seed, **options) as envs:
        actor, critic, optimizer = learner_for(envs, device)
        parts = {"actor": actor, "critic": critic, "optimizer": optimizer, "envs": envs}
        update = 0
        if checkpoint is not None and checkpoint.exists():
            update = load(checkpoint, parts, returns)
            envs.resume()
        else:
            envs.reset()
        one_by_one = (envs.rollout(actor.act, HORIZON, where="workers") for _ in itertools.count())
        batches = envs.collect(actor.act, HORIZON) if overlap else one_by_one
        while update < updates:
            update += 1
            killer = None
            if kill_every and update % kill_every == 0:
                killer = threading.Timer(random.uniform(0, 0.03), kill, [random.choice(envs.workers).pid])
                killer.start()
            improve(with_advantages(next(batches), critic, reward_scale), actor, critic, optimizer)
            if killer is not None:
                killer.join()
            returns.extend(
                episode.info["episode"]["r"] for episode in envs.pop_episodes() if not episode.crashed
            )
            if checkpoint is not None:
                save(checkpoint, parts, returns, update)
            if returns:
                stats, mean = envs.stats(), sum(returns) / len(returns)
                yield stats["steps"], mean, stats["restarts"], digest(actor, critic)
                if mean >= goal:
                    return


def save(path, parts, returns, update):
    """Write and then rename, so that a kill never leaves half a file."""
    state = {name: part.state_dict() for name, part in parts.items()}
    generators = {"cpu": torch.get_rng_state(), "cuda": torch.cuda.get_rng_state_all()}
    torch.save({**state, **generators, "returns": list(returns), "update": update}, path.with_suffix(".new"))
    path.with_suffix(".new").replace(path)


def load(path, parts, returns):
    """Returns the number of updates so far."""
    saved = torch.load(path, map_location="cpu")
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    torch.set_rng_state(saved["cpu"])
    torch.cuda.set_rng_state_all(saved["cuda"])
    returns.extend(saved["returns"])
    return saved["update"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kill-every", type=int, default=20, help="updates between kills; 0 for none")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--updates", type=int, default=400, help="in all; it stops once the task is solved")
    parser.add_argument("--task", choices=TASKS, default="CartPole-v1")
    parser.add_argument(
        "--checkpoint", type=Path, help="a file to save to after each update, and to go on from"
    )
    parser.add_argument("--overlap", action="store_true", help="simulate the next batch during each update")
    torch.set_num_threads(1)
    for steps, mean, restarts, weights in train(**vars(parser.parse_args())):
        print(f"{steps} steps, {restarts} restarts, weights {weights}, mean return {mean:.1f}")
