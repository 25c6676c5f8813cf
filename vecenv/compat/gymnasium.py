"""Gymnasium's `AsyncVectorEnv`, with restarts."""

from __future__ import annotations

import functools
import multiprocessing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import Space, error
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_differing_spaces

from vecenv.compat._options import make_arguments
from vecenv.errors import SpecMismatchError, VecEnvError
from vecenv.factory import prepare
from vecenv.pool.failures import also_of_class, class_of
from vecenv.steps import Nested
from vecenv.vector.base import Seed
from vecenv.vector.single_agent import VectorEnv

__all__ = ["AsyncVectorEnv"]


def _like_the_original(function: Callable[..., Any], *arguments: Any) -> Any:
    """The original raises what the env raised, so our errors take that class too."""
    try:
        return function(*arguments)
    except VecEnvError as ours:
        theirs = RuntimeError if isinstance(ours, SpecMismatchError) else class_of(ours)
        raise also_of_class(ours, theirs) from ours.__cause__


class AsyncVectorEnv(VectorEnv[np.ndarray]):
    """Gymnasium's class of this name, with restarts. Its methods are the original's.

    Args:
        env_fns: A function for each env, which builds it.
        shared_memory, context, daemon: These change nothing: any space works, and envs may have children.
        copy: With `False`, observations may be views that last until the next step or reset.
        worker: Refused, since vecenv runs its own worker loop.
        observation_mode: "same", "different", or the batched space and the single one.
        autoreset_mode: As in the original, next-step by default.
        **options: Those of `vecenv.make`, such as `restart` and `timeouts`.

    Raises:
        TypeError: An option cannot apply to a drop-in.
        VecEnvError: As in `vecenv.make`. It is also of the class that the original would raise.

    Example:
        >>> import gymnasium
        >>> from vecenv.compat.gymnasium import AsyncVectorEnv
        >>> with AsyncVectorEnv([lambda: gymnasium.make("CartPole-v1")] * 2) as envs:
        ...     envs.reset(seed=0)[0].shape
        (2, 4)
    """

    # Code that was written for the original may read an env's own info["crashed"].
    _reserves_crashed = False

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Any]],
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: Any = None,
        observation_mode: str | tuple[Space, Space] = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        **options: Any,
    ) -> None:
        if worker is not None:
            raise TypeError("worker= cannot apply: vecenv runs its own worker loop. Use wrappers= instead")
        if observation_mode not in ("same", "different") and not isinstance(observation_mode, tuple):
            raise ValueError(
                f"observation_mode must be 'same', 'different' or two spaces, not {observation_mode!r}"
            )
        self.env_fns, self.shared_memory, self.copy = env_fns, shared_memory, copy
        self.context, self.daemon, self.observation_mode = context, daemon, observation_mode
        self._waiting: str | None = None
        self._call: Any = None
        fixed = {"copy": copy, "autoreset_mode": autoreset_mode}
        settings, output = prepare(**make_arguments("AsyncVectorEnv", list(env_fns), options, **fixed))
        settings = replace(settings, same_bounds=observation_mode == "same", vector_rewards=True)
        _like_the_original(super().__init__, settings, output)
        if isinstance(observation_mode, tuple):
            self.observation_space, self.single_observation_space = observation_mode
        elif observation_mode == "different":
            described = [self._described[env] for env in range(self.num_envs)]
            spaces = [one.behaviors["agent"].observation_space for one in described]
            self.observation_space = batch_differing_spaces(spaces)

    def _check_state(self, method: str, awaited: str | None = None) -> None:
        if self.closed:
            raise error.ClosedEnvironmentError(f"{method}() was called after close()")
        if awaited is None and self._waiting is not None:
            raise error.AlreadyPendingCallError(
                f"{method}() was called before {self._waiting}_wait()", self._waiting
            )
        if awaited is not None and self._waiting != awaited:
            raise error.NoAsyncCallError(
                f"{method}() was called with no {awaited}_async() before it", awaited
            )

    def _wait(self, name: str, collect: Callable[[], Any]) -> Any:
        """After a timeout the call stays pending, so its results can still be had."""
        self._check_state(f"{name}_wait", name)
        self._waiting = None
        try:
            return _like_the_original(collect)
        except TimeoutError as late:
            if type(late) is not TimeoutError:  # an env's own
                raise
            self._waiting = name
            raise multiprocessing.TimeoutError(f"{name}_wait(): {late}") from None

    def reset_async(self, seed: Seed = None, options: Mapping[str, Any] | None = None) -> None:
        self._check_state("reset_async")
        self._resetting = self._begin_reset(seed, options)
        self._waiting = "reset"

    def reset_wait(self, timeout: float | None = None) -> tuple[Nested[np.ndarray], dict[str, Any]]:
        return self._wait(
            "reset", lambda: self._pool.end_reset(self._results.of_reset, self._resetting, timeout)
        )

    def reset(
        self, *, seed: Seed = None, options: Mapping[str, Any] | None = None
    ) -> tuple[Nested[np.ndarray], dict[str, Any]]:
        self._check_state("reset")
        return _like_the_original(functools.partial(super().reset, seed=seed, options=options))

    def step_async(self, actions: Any) -> None:
        self._check_state("step_async")
        self.send(actions)
        self._waiting = "step"

    def step_wait(
        self, timeout: float | None = None
    ) -> tuple[Nested[np.ndarray], np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        return self._wait("step", lambda: self._pool.receive(self._results.of_step, None, timeout))

    def step(
        self, actions: Any
    ) -> tuple[Nested[np.ndarray], np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        self._check_state("step")
        return _like_the_original(super().step, actions)

    def call_async(self, name: str, *args: Any, **kwargs: Any) -> None:
        self._check_state("call_async")
        self._call = self._method_call(name, args, kwargs, None)
        self._pool.begin_call(self._call)
        self._waiting = "call"

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        return self._wait("call", lambda: self._pool.finish_call(self._call, timeout))

    def call(self, name: str, /, *args: Any, env_ids: Any = None, **kwargs: Any) -> tuple[Any, ...]:
        self._check_state("call")
        return super().call(name, *args, env_ids=env_ids, **kwargs)

    def set_attr(self, name: str, values: Any, env_ids: Any = None) -> None:
        self._check_state("set_attr")
        super().set_attr(name, values, env_ids)
