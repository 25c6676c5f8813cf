"""A small env with SMAC's interface, and with SMAC's habits."""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
from typing import Any

import numpy as np

from vecenv.records import EnvContext
from vecenv.testing import game


class BattleEnv:
    """`n_agents` allies against as many enemies. Action 0 is for the dead, 1 waits, 2 + j attacks enemy j.

    Half of the enemies are shielded at any time, so aiming matters. The team gets 1 for a hit and
    10 for a win. As in SMAC, the game starts in the first reset, its seed goes to the constructor,
    and a game that dies is relaunched, which shows only in `force_restarts`: a step then gives a false
    ending, and a reset the old units. Until an episode has ended, each reset launches another game and
    adds to `max_reward`, by which rewards are scaled.
    """

    def __init__(
        self,
        n_agents: int = 3,
        episode_limit: int = 20,
        seed: int | None = None,
        ctx: EnvContext | None = None,
    ) -> None:
        self.n_agents, self.episode_limit = n_agents, episode_limit
        self.force_restarts = self.resets = 0
        self.max_reward = self._episode_count = 0
        self.game_pid: int | None = None
        self._seed = seed if seed is not None else ctx.seed if ctx else 0
        self._most_reward = n_agents * game.HEALTH + 10
        self._games: list[subprocess.Popen[str]] = []  # it talks to the last, and closes only that

    def get_env_info(self) -> dict[str, int]:
        n = self.n_agents
        sizes = {"obs_shape": 1 + 3 * n, "state_shape": 3 * n, "n_actions": 2 + n}
        return {**sizes, "n_agents": n, "episode_limit": self.episode_limit}

    def _launch(self) -> None:
        seed = self._seed + 1_000_003 * self.force_restarts
        command = [sys.executable, "-I", "-S", game.__file__, str(self.n_agents), str(seed)]
        self._games.append(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
        self.game_pid = self._games[-1].pid

    def _exchange(self, targets: list[int] | None) -> bool:
        process = self._games[-1]
        assert process.stdin is not None and process.stdout is not None
        try:
            print(json.dumps(targets), file=process.stdin, flush=True)
            self._allies, self._enemies, self._shielded, self._in_range = json.loads(
                process.stdout.readline()
            )
        except (OSError, json.JSONDecodeError):
            self.force_restarts += 1
            self.close()
            self._launch()
            return False
        return True

    def reset(self) -> tuple[list[np.ndarray], np.ndarray]:
        if self._episode_count == 0:
            self._launch()
            self.max_reward += self._most_reward
        self._exchange(None)
        self.resets += 1
        self._steps = 0
        return self.get_obs(), self.get_state()

    def step(self, actions: Any) -> tuple[float, bool, dict[str, Any]]:
        for agent, (action, allowed) in enumerate(zip(actions, self.get_avail_actions(), strict=True)):
            if not allowed[action]:
                raise ValueError(f"agent {agent} cannot take action {action}")
        before = sum(self._enemies)
        if not self._exchange([int(action) - 2 for action in actions]):
            return 0, True, {}
        self._steps += 1
        won = not any(self._enemies)
        decided = won or not any(self._allies)
        info = {"battle_won": won, "dead_allies": self._allies.count(0)}
        if not decided and self._steps >= self.episode_limit:
            info["episode_limit"] = True
        over = decided or "episode_limit" in info
        self._episode_count += over
        return (before - sum(self._enemies) + 10 * won) * self._most_reward / self.max_reward, over, info

    def get_obs(self) -> list[np.ndarray]:
        enemies = [health / game.HEALTH for health in self._enemies] + self._shielded
        return [
            np.array([health / game.HEALTH, *enemies, *in_range], np.float32) * (health > 0)
            for health, in_range in zip(self._allies, self._in_range)
        ]

    def get_state(self) -> np.ndarray:
        return np.array(
            [health / game.HEALTH for health in self._allies + self._enemies] + self._shielded, np.float32
        )

    def get_avail_actions(self) -> list[list[int]]:
        return [
            [int(not health), int(health > 0)]
            + [int(health > 0 and near and left > 0) for near, left in zip(in_range, self._enemies)]
            for health, in_range in zip(self._allies, self._in_range)
        ]

    def close(self) -> None:
        if self._games:
            process = self._games.pop()
            process.kill()
            with contextlib.suppress(OSError):
                process.communicate()
