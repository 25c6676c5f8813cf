"""MAPPO's and HARL's `ShareSubprocVecEnv`, with restarts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vecenv.compat._options import pool_arguments, through_a_pipe
from vecenv.compat._pool import DropInPool
from vecenv.compat._share import Share, ShareEnv

__all__ = ["ShareSubprocVecEnv"]

_LAST_KEYS = "original_obs", "original_state", "original_avail_actions"  # HARL reads them


class ShareSubprocVecEnv:
    """The class of this name in MAPPO and HARL, with restarts. Its methods are the originals'.

    An episode that a failure truncates ends with every agent done, no reward, and `bad_transition` and
    `crashed` in each agent's info.

    Args:
        env_fns: A function for each env, which builds it.
        spaces: Ignored, as in the originals.
        **options: Those of `vecenv.make`, such as `restart` and `timeouts`.

    Attributes:
        pool: The `vecenv.VectorEnv` beneath, for its `events`, `workers`, `stats()` and checkpoints.

    Raises:
        TypeError: An option cannot apply to a drop-in.
        VecEnvError: As in `vecenv.make`.
    """

    def __init__(self, env_fns: Sequence[Callable[[], Any]], spaces: Any = None, **options: Any) -> None:
        factories = [functools.partial(ShareEnv, function) for function in env_fns]
        fixed: dict[str, Any] = {
            "autoreset_mode": "same_step",
            "copy": True,
            "wrappers": None,
            "env_kwargs": None,
        }
        self.pool = DropInPool(*pool_arguments("ShareSubprocVecEnv", factories, options, Share, **fixed))
        self.num_envs = self.pool.num_envs
        self.waiting = False
        self.closed = False
        (team,) = self.pool.call("describe_team", env_ids=[0])
        self.observation_space, self.share_observation_space, self.action_space, self.n_agents = team
        # A crash row is shaped like the latest real step, and has its own env's latest infos.
        self._like: tuple[Any, Any] = np.zeros((self.n_agents, 1)), np.zeros(self.n_agents, bool)
        self._infos: list[Any] = [[{}] * self.n_agents] * self.num_envs

    @property
    def unwrapped(self) -> ShareSubprocVecEnv:
        return self

    def reset(self) -> tuple[np.ndarray, ...]:
        self.waiting, nothing = False, [None] * self.num_envs
        return tuple(map(np.stack, zip(*through_a_pipe(self.pool.reset_each, nothing, nothing)[0])))

    def step_async(self, actions: Any) -> None:
        self.pool.send_each(actions)
        self.waiting = True

    def step_wait(self) -> tuple[Any, ...]:
        self.waiting = False
        steps = through_a_pipe(self.pool.recv_each)
        for env, info in enumerate(steps.infos):
            if "team" in info:
                self._like, self._infos[env] = info["team"][:2], info["team"][2]
        teams = [info.get("team") or self._crash_row(env) for env, info in enumerate(steps.infos)]
        for env, last in steps.final_obs.items():
            teams[env][2][0].update(zip(_LAST_KEYS, last))
        (obs, share_obs, available), (rewards, dones, infos) = map(np.stack, zip(*steps.obs)), zip(*teams)
        return obs, share_obs, np.stack(rewards), np.stack(dones), infos, available

    def _crash_row(self, env: int) -> tuple[Any, Any, Any]:
        """Logging code reads the usual keys of the infos, so they stay, but for a win."""
        marks = {"bad_transition": True, "crashed": True, "won": False, "battle_won": False}
        rewards, dones = self._like
        return np.zeros_like(rewards), np.ones_like(dones), [{**info, **marks} for info in self._infos[env]]

    def step(self, actions: Any) -> tuple[Any, ...]:
        self.step_async(actions)
        return self.step_wait()

    def reset_task(self) -> np.ndarray:
        return np.stack(self.pool.call("reset_task"))

    def close(self) -> None:
        self.closed = True
        self.pool.close()
