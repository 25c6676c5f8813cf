"""Draws docs/learning.png, which shows learning through crash rows: python -m scripts.learning_curves"""

import functools
import logging

import torch

from scripts import train_battle, train_ppo
from vecenv.cli.plots import panels

if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.getLogger("vecenv").setLevel(logging.ERROR)
    figure, (left, middle, right) = panels(3, 14, 3.6)
    runs = [
        (left, "PPO on CartPole", functools.partial(train_ppo.train, replay=False), 5),
        (
            middle,
            "PPO on Acrobot, normalised in each env",
            functools.partial(train_ppo.train, task="Acrobot-v1", replay=False),
            5,
        ),
        (right, "Actor-critic on BattleEnv", train_battle.train, 20),
    ]
    for panel, title, train, kill_every in runs:
        for label, kills, color in (("no crashes", 0, "#8a939b"), ("workers killed", kill_every, "#1f6fb2")):
            for seed in range(3):
                steps, means, restarts, *_ = zip(*train(kills, seed))
                panel.plot(steps, means, color=color, linewidth=1.2, label=None if seed else label)
                print(f"{title}, seed {seed}: {means[-1]:.1f} at {steps[-1]} steps, {restarts[-1]} kills")
        panel.set(xlabel="env steps", ylabel="mean return of the last 100 episodes", title=title)
    for panel, (goal, *_) in zip((left, middle), train_ppo.TASKS.values()):
        panel.axhline(goal, color="black", linestyle=":", label="solved")
    right.axhline(baseline := train_battle.random_play(), color="black", linestyle=":", label="random play")
    print(f"Random play: {baseline:.1f}")
    for panel in (left, middle, right):
        panel.locator_params(axis="x", nbins=5)
        panel.legend(frameon=False, loc="lower right")
    figure.savefig("docs/learning.png")
