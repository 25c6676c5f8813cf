"""PPO on Connect Four, by self-play: python scripts/train_selfplay.py

Both players share one network. `transitions` gives each player's own moves, so the learner is that of `train_ppo.py`.
"""

import argparse
import time
import types

import pettingzoo
import torch
from torch import nn
from torch.distributions import Categorical
from train_ppo import improve, with_advantages

import vecenv

ENVS, HORIZON, GAMES = 32, 64, 400
ENTROPY_BONUS = 0.05  # without one, both players settle on a few games and forget all others


def connect_four():
    return pettingzoo.make("aec", "classic/connect_four-v3")


def flat(obs):
    """The board as the player sees it, and then the columns that are not full."""
    return torch.cat([obs["observation"].flatten(-3), obs["action_mask"]], -1).float()


class Network(nn.Module):
    """It looks at each square of four by four cells, in which any line must lie."""

    def __init__(self, outputs):
        super().__init__()
        self.lines = nn.Linear(4 * 4 * 2, 64)
        self.head = nn.Sequential(nn.Linear(3 * 4 * 64, 64), nn.ReLU(), nn.Linear(64, outputs))

    def forward(self, obs):
        squares = obs[..., :-7].unflatten(-1, (6, 7, 2)).unfold(-3, 4, 1).unfold(-3, 4, 1).flatten(-3)
        return self.head(self.lines(squares).relu().flatten(-3))


class Actor(nn.Module):
    """Gives a distribution over the allowed moves."""

    def __init__(self):
        super().__init__()
        self.network = Network(7)

    def forward(self, obs):
        return Categorical(
            logits=self.network(obs).masked_fill(obs[..., -7:] == 0, -1e9), validate_args=False
        )

    def act(self, step):
        odds = self(flat(step.behaviors["player"].obs))
        action = odds.sample()
        return vecenv.PolicyOutput({"player": action}, log_prob={"player": odds.log_prob(action)})


def win_rate(envs, actor, seed):
    """Against a random player. The network begins the games with an even seed."""

    def policy(step, task):
        players = step.behaviors["player"]
        chosen = actor(flat(players.obs)).mode
        drawn = (torch.rand(players.action_mask.shape) + players.action_mask).argmax(-1)
        is_ours = torch.arange(2) == torch.tensor([own.seed % 2 for own in task])[:, None]
        return {"player": chosen.where(is_ours, drawn)}

    games = envs.play(policy, range(seed, seed + GAMES), inputs=["task"], progress=False)
    return sum(game.agent_rewards.get(f"player_{game.task.seed % 2}") == 1 for game in games) / GAMES


def train(seed=0, updates=300, goal=0.95):
    """Yields the moves played and the share of games won, after every tenth update."""
    torch.manual_seed(seed)
    actor = Actor()
    critic = Network(1)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=1e-3)
    with vecenv.make_multi_agent(connect_four, ENVS, seed=seed) as envs:
        for update in range(10, updates + 1, 10):
            envs.reset()
            for _ in range(10):
                batch = envs.rollout(actor.act, HORIZON, reproducible=True).transitions("player")
                fields = {**vars(batch), "obs": flat(batch.obs), "next_obs": flat(batch.next_obs)}
                rows = with_advantages(types.SimpleNamespace(**fields), critic, 1.0)
                improve(rows, actor, critic, optimizer, ENTROPY_BONUS)
            won = win_rate(envs, actor, seed=update * GAMES)
            yield update * ENVS * HORIZON, won
            if won >= goal:
                return


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--updates", type=int, default=300, help="at most")
    parser.add_argument(
        "--goal", type=float, default=0.95, help="the share of games to win against a random player"
    )
    torch.set_num_threads(1)
    began = time.perf_counter()
    for moves, won in train(**vars(parser.parse_args())):
        print(
            f"{moves} moves, {time.perf_counter() - began:.0f} s, share won against a random player {won:.3f}"
        )
