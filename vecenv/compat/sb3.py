"""Stable-Baselines3's `SubprocVecEnv`, with restarts."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vecenv.compat._options import pool_arguments, through_a_pipe
from vecenv.compat._pool import DropInPool

try:
    from stable_baselines3.common.vec_env import VecEnv
except ImportError as error:
    raise ImportError(
        "vecenv.compat.sb3 needs Stable-Baselines3: run `pip install stable-baselines3`, or install vecenv's extra `sb3`"
    ) from error

__all__ = ["SubprocVecEnv"]


class SubprocVecEnv(VecEnv):
    """Stable-Baselines3's class of this name, with restarts. Its methods are the original's.

    An episode that cannot be replayed after a failure ends as if by a time limit, with `info["crashed"]` set.

    Args:
        env_fns: A function for each env, which builds it.
        start_method: This changes nothing.
        **options: Those of `vecenv.make`, such as `restart` and `timeouts`.

    Attributes:
        pool: The `vecenv.VectorEnv` beneath, for its `events`, `workers`, `stats()` and checkpoints.

    Raises:
        TypeError: An option cannot apply to a drop-in.
        VecEnvError: As in `vecenv.make`.
    """

    def __init__(
        self, env_fns: Sequence[Callable[[], Any]], start_method: str | None = None, **options: Any
    ) -> None:
        fixed: dict[str, Any] = {"autoreset_mode": "same_step", "copy": True}
        self.pool = DropInPool(*pool_arguments("SubprocVecEnv", list(env_fns), options, **fixed))
        self.waiting = self.closed = False
        super().__init__(
            self.pool.num_envs, self.pool.single_observation_space, self.pool.single_action_space
        )

    def reset(self) -> Any:
        self.waiting, options = False, [one or None for one in self._options]
        obs, self.reset_infos = through_a_pipe(self.pool.reset_each, self._seeds, options)
        self._reset_seeds()
        self._reset_options()
        return obs

    def step_async(self, actions: np.ndarray) -> None:
        self.pool.send_each(actions)
        self.waiting = True

    def step_wait(self) -> Any:
        self.waiting = False
        steps = through_a_pipe(self.pool.recv_each)
        for info, timed_out in zip(steps.infos, (steps.truncated & ~steps.terminated).tolist()):
            info["TimeLimit.truncated"] = timed_out
        for env, last in steps.final_obs.items():
            self.reset_infos[env], steps.infos[env]["terminal_observation"] = steps.reset_infos[env], last
            if steps.crashed[env]:
                steps.infos[env]["crashed"] = True
        return steps.obs, steps.reward, steps.terminated | steps.truncated, steps.infos

    def close(self) -> None:
        self.closed = True
        self.pool.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        if self.render_mode == "rgb_array":
            return list(self.pool.render())
        warnings.warn(f"images need render_mode='rgb_array', not {self.render_mode!r}", stacklevel=2)
        return [None] * self.num_envs

    def _ids(self, indices: Any) -> list[int]:
        return [range(self.num_envs)[index] for index in self._get_indices(indices)]

    def has_attr(self, attr_name: str) -> bool:
        return all(self.pool.ask("has_attr", attr_name, None, None))

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return self._ask("get_attr", attr_name, None, indices)

    def _ask(self, verb: str, name: str, argument: Any, indices: Any) -> list[Any]:
        return self.pool.ask(verb, name, argument, self._ids(indices))

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        ids = self._ids(indices)
        self.pool.set_attr(attr_name, [value] * len(ids), ids)

    def env_method(
        self, method_name: str, *method_args: Any, indices: Any = None, **method_kwargs: Any
    ) -> list[Any]:
        return self._ask("call", method_name, (method_args, method_kwargs), indices)

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        return self._ask(
            "is_wrapped", f"{wrapper_class.__module__}.{wrapper_class.__qualname__}", None, indices
        )
