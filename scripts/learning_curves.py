"""Draws docs/learning.png: python -m scripts.learning_curves"""

import logging

import torch

from scripts import train_battle, train_ppo
from vecenv.cli.plots import panels

if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.getLogger("vecenv").setLevel(logging.ERROR)
    figure, (left, right) = panels(2, 10, 3.6)
    for panel, trainer, kill_every in ((left, train_ppo, 5), (right, train_battle, 20)):
        for label, kills, color in (("no crashes", 0, "#8a939b"), ("workers killed", kill_every, "#1f6fb2")):
            for seed in range(3):
                steps, means, restarts = zip(*trainer.train(kills, seed))
                panel.plot(steps, means, color=color, linewidth=1.2, label=None if seed else label)
                print(
                    f"{trainer.__name__}, seed {seed}: {means[-1]:.1f} at {steps[-1]} steps, {restarts[-1]} kills"
                )
        panel.set(xlabel="env steps", ylabel="mean return of the last 100 episodes")
    left.axhline(train_ppo.GOAL, color="black", linestyle=":", label="solved")
    right.axhline(baseline := train_battle.random_play(), color="black", linestyle=":", label="random play")
    print(f"Random play: {baseline:.1f}")
    for panel, title in ((left, "PPO on CartPole"), (right, "Actor-critic on BattleEnv")):
        panel.set_title(title)
        panel.legend(frameon=False, loc="lower right")
    figure.savefig("docs/learning.png")
