"""MAPPO's and HARL's `ShareSubprocVecEnv`, and MAPPO's `SubprocVecEnv`, with restarts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from vecenv.compat._options import pool_arguments, through_a_pipe
from vecenv.compat._pool import DropInPool, EnvSteps
from vecenv.compat._share import Share, ShareEnv, dicts_in

__all__ = ["ShareSubprocVecEnv", "SubprocVecEnv"]

_LAST_KEYS = "original_obs", "original_state", "original_avail_actions"  # HARL reads them
_COUNTERS = "battles_won", "battles_game", "battles_draw"  # runners log the differences
_CRASH_MARKS = {"bad_transition": True, "crashed": True, "won": False, "battle_won": False}


class _TeamVecEnv:
    """What the two classes share."""

    _shares: bool

    def __init__(self, env_fns: Sequence[Callable[[], Any]], spaces: Any = None, **options: Any) -> None:
        factories = [functools.partial(ShareEnv, function, self._shares) for function in env_fns]
        fixed: dict[str, Any] = {
            "autoreset_mode": "same_step",
            "copy": True,
            "wrappers": None,
            "env_kwargs": None,
        }
        self.pool = DropInPool(*pool_arguments(type(self).__name__, factories, options, Share, **fixed))
        self.num_envs = self.pool.num_envs
        self.waiting = False
        self.closed = False
        (team,) = self.pool.call("describe_team", env_ids=[0])
        self.observation_space, self.share_observation_space, self.action_space, self.n_agents = team
        # A crash row is shaped like the latest real step, and has its own env's latest infos.
        self._like: tuple[Any, Any] = np.zeros((self.n_agents, 1)), np.zeros(self.n_agents, bool)
        self._infos: list[Any] = [None] * self.num_envs
        # By env and counter: its instance's latest count, and the sum of the earlier instances'.
        self._counts: dict[tuple[int, str], tuple[Any, Any]] = {}

    @property
    def unwrapped(self) -> _TeamVecEnv:
        return self

    def _reset(self) -> tuple[np.ndarray, ...]:
        self.waiting, nothing = False, [None] * self.num_envs
        return tuple(map(np.stack, zip(*through_a_pipe(self.pool.reset_each, nothing, nothing)[0])))

    def step_async(self, actions: Any) -> None:
        self.pool.send_each(actions)
        self.waiting = True

    def _receive(self) -> tuple[EnvSteps, np.ndarray, np.ndarray, tuple[Any, ...]]:
        """With the rewards, the dones and the infos."""
        self.waiting = False
        steps = through_a_pipe(self.pool.recv_each)
        for env, info in enumerate(steps.infos):
            if "team" in info:
                self._like, self._infos[env] = info["team"][:2], info["team"][2]
                self._count_on(env, dicts_in(self._infos[env]))
        teams = [info.get("team") or self._crash_row(env) for env, info in enumerate(steps.infos)]
        rewards, dones, infos = zip(*teams)
        return steps, np.stack(rewards), np.stack(dones), infos

    def _count_on(self, env: int, infos: list[Any]) -> None:
        """A count that falls is that of a new instance."""
        for key in infos[0].keys() & _COUNTERS:
            count = infos[0][key]
            latest, earlier = self._counts.get((env, key), (0, 0))
            earlier += latest if count < latest else 0
            self._counts[env, key] = count, earlier
            for info in infos if earlier else ():
                info[key] = earlier + count

    def _crash_row(self, env: int) -> tuple[Any, Any, Any]:
        """Logging code reads the usual keys of the infos, so they stay, but for a win."""
        known = [infos for infos in (self._infos[env], *self._infos) if infos is not None]
        is_one = bool(known) and isinstance(known[0], Mapping)
        latest = [{}] * self.n_agents if self._infos[env] is None else dicts_in(self._infos[env])
        infos = [{**info, **_CRASH_MARKS} for info in latest]
        rewards, dones = self._like
        return np.zeros_like(rewards), np.ones_like(dones), infos[0] if is_one else infos

    def step_wait(self) -> tuple[Any, ...]:
        raise NotImplementedError

    def step(self, actions: Any) -> tuple[Any, ...]:
        self.step_async(actions)
        return self.step_wait()

    def reset_task(self) -> np.ndarray:
        return np.stack(self.pool.call("reset_task"))

    def close(self) -> None:
        self.closed = True
        self.pool.close()


class ShareSubprocVecEnv(_TeamVecEnv):
    """The class of this name in MAPPO and HARL, with restarts. Its methods are the originals'.

    An episode that cannot be replayed after a failure ends with every agent done, no reward, and `bad_transition` and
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

    _shares = True

    def reset(self) -> tuple[np.ndarray, ...]:
        return self._reset()

    def step_wait(self) -> tuple[Any, ...]:
        steps, rewards, dones, infos = self._receive()
        for env, last in steps.final_obs.items():
            dicts_in(infos[env])[0].update(zip(_LAST_KEYS, last))
        obs, share_obs, available = map(np.stack, zip(*steps.obs))
        return obs, share_obs, rewards, dones, infos, available


class SubprocVecEnv(_TeamVecEnv):
    """The class of this name in MAPPO, for envs that give no shared observation. See `ShareSubprocVecEnv`."""

    _shares = False

    def reset(self) -> np.ndarray:
        return self._reset()[0]

    def step_wait(self) -> tuple[Any, ...]:
        steps, rewards, dones, infos = self._receive()
        return np.stack([obs for (obs,) in steps.obs]), rewards, dones, infos

    def render(self, mode: str = "rgb_array") -> np.ndarray | None:
        frames = self.pool.call("draw", mode)
        return np.stack(frames) if mode == "rgb_array" else None
