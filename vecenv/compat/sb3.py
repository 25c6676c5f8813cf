"""Stable-Baselines3's `SubprocVecEnv`, with restarts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from vecenv.adapters import Adapter
from vecenv.adapters.base import layers
from vecenv.compat._options import make_arguments
from vecenv.errors import VecEnvError
from vecenv.factory import prepare
from vecenv.pool.batch import Batch
from vecenv.pool.failures import also_of_class
from vecenv.vector.single_agent import VectorEnv

try:
    from stable_baselines3.common.vec_env import VecEnv
except ImportError as error:
    raise ImportError(
        "vecenv.compat.sb3 needs Stable-Baselines3: run `pip install stable-baselines3`, or install vecenv's extra `sb3`"
    ) from error

__all__ = ["SubprocVecEnv"]


def _get(name: str, adapter: Adapter) -> Any:
    return adapter.get_attr(name)


def _has(name: str, adapter: Adapter) -> bool:
    return any(hasattr(layer, name) for layer in layers(adapter.env))


def _is_wrapped(wrapper: type, adapter: Adapter) -> bool:
    return any(isinstance(layer, wrapper) for layer in layers(adapter.env))


class SubprocVecEnv(VecEnv):
    """Stable-Baselines3's class of this name, with restarts. Its methods are the original's.

    An episode that a failure truncates ends as if by a time limit, with `info["crashed"]` set.

    Args:
        env_fns: A function for each env, which builds it.
        start_method: This changes nothing.
        **options: Those of `vecenv.make`, such as `restart` and `timeouts`.

    Attributes:
        pool: The `vecenv.VectorEnv` beneath, for its `events`, `workers` and `stats()`.

    Raises:
        TypeError: An option cannot apply to a drop-in.
        VecEnvError: As in `vecenv.make`.
    """

    def __init__(
        self, env_fns: Sequence[Callable[[], Any]], start_method: str | None = None, **options: Any
    ) -> None:
        arguments = make_arguments(
            "SubprocVecEnv", list(env_fns), options, autoreset_mode="same_step", copy=True
        )
        settings, output = prepare(**arguments)
        self.pool: VectorEnv[np.ndarray] = VectorEnv(replace(settings, vector_rewards=True), output)
        self.waiting = self.closed = False
        super().__init__(
            self.pool.num_envs, self.pool.single_observation_space, self.pool.single_action_space
        )

    def reset(self) -> Any:
        requests = {}
        for env, (seed, options) in enumerate(zip(self._seeds, self._options)):
            requests[env] = self.pool._request(seed, options or None)
        self.pool._pool.begin_reset(requests)
        self.waiting = False
        obs, self.reset_infos = self._receive(self._reset_results)
        self._reset_seeds()
        self._reset_options()
        return obs

    def step_async(self, actions: np.ndarray) -> None:
        self.pool.send(actions)
        self.waiting = True

    def step_wait(self) -> Any:
        self.waiting = False
        return self._receive(self._step_results)

    def _receive(self, build: Callable[[Batch], Any]) -> Any:
        try:
            return self.pool._pool.receive(build)
        except VecEnvError as ours:
            # An env that fails ends the original's worker, and with it the pipe.
            raise also_of_class(ours, EOFError if ours.env_ids else None) from ours.__cause__

    def _reset_results(self, batch: Batch) -> Any:
        return self.pool._results.observations(batch), batch.info_dicts()

    def _step_results(self, batch: Batch) -> Any:
        results, infos = self.pool._results, batch.info_dicts(before_resets=True)
        reward, terminated, truncated, crashed = (
            batch.arrays[name][batch.rows] for name in ("reward", "terminated", "truncated", "crashed")
        )
        for info, timed_out in zip(infos, (truncated & ~terminated).tolist()):
            info["TimeLimit.truncated"] = timed_out
        reset_infos = batch.info_dicts() if batch.ended else []
        for env, row, _ in batch.last_steps():
            self.reset_infos[env] = reset_infos[env]
            infos[env]["terminal_observation"] = results.final_observation(batch, row)
            if crashed[env]:
                infos[env]["crashed"] = True
        return (
            results.observations(batch),
            results.rewards(reward.copy(), batch),
            terminated | truncated,
            infos,
        )

    def close(self) -> None:
        self.closed = True
        self.pool.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        return list(self.pool.render()) if self.render_mode == "rgb_array" else [None] * self.num_envs

    def _ids(self, indices: Any) -> list[int]:
        return [range(self.num_envs)[index] for index in self._get_indices(indices)]

    def _run(self, function: Callable[[Any, Adapter], Any], argument: Any, indices: Any) -> list[Any]:
        name = getattr(argument, "__name__", argument)
        return list(self.pool._ask("run", name, functools.partial(function, argument), self._ids(indices)))

    def has_attr(self, attr_name: str) -> bool:
        return all(self._run(_has, attr_name, None))

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return self._run(_get, attr_name, indices)

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        ids = self._ids(indices)
        self.pool.set_attr(attr_name, [value] * len(ids), ids)

    def env_method(
        self, method_name: str, *method_args: Any, indices: Any = None, **method_kwargs: Any
    ) -> list[Any]:
        return list(self.pool._ask("call", method_name, (method_args, method_kwargs), self._ids(indices)))

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        return self._run(_is_wrapped, wrapper_class, indices)
