"""Gymnasium's `AsyncVectorEnv`, with restarts."""

from __future__ import annotations

import functools
import multiprocessing
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space, error
from gymnasium.vector import AutoresetMode
from gymnasium.vector.async_vector_env import AsyncState
from gymnasium.vector.utils import batch_differing_spaces, clear_mpi_env_vars

from vecenv.compat._adapters import Casting
from vecenv.compat._concurrency import take_turns
from vecenv.compat._options import pool_arguments
from vecenv.compat._pool import DropInPool, Timed
from vecenv.errors import SpecMismatchError, VecEnvError, also_of_class, class_of
from vecenv.steps import Nested
from vecenv.vector.arguments import Seed
from vecenv.vector.threads import one_thread_at_a_time

__all__ = ["AsyncVectorEnv"]


def _like_the_original(function: Callable[..., Any], *arguments: Any) -> Any:
    """The original raises what the env raised, so our errors take that class too."""
    try:
        return function(*arguments)
    except VecEnvError as ours:
        theirs = RuntimeError if isinstance(ours, SpecMismatchError) else class_of(ours)
        raise also_of_class(ours, theirs) from ours.__cause__


# skrl knows a Gymnasium env by its direct bases.
class AsyncVectorEnv(DropInPool, gymnasium.vector.VectorEnv):
    """Gymnasium's class of this name, with restarts. Its methods are the original's.

    Args:
        env_fns: A function for each env, which builds it.
        shared_memory, context, daemon: These change nothing: any space works, and envs may have children.
        copy: With `False`, observations may be views that last until the next step or reset.
        worker: Refused, since vecenv runs its own worker loop.
        observation_mode: "same", "different", or the batched space and the single one.
        autoreset_mode: As in the original, next-step by default.
        max_concurrency: The most envs that may step or reset at once. Their deadlines count the wait.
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
        max_concurrency: int | None = None,
        **options: Any,
    ) -> None:
        if worker is not None:
            raise TypeError("worker= cannot apply: vecenv runs its own worker loop. Use wrappers= instead")
        if observation_mode not in ("same", "different") and not isinstance(observation_mode, tuple):
            raise ValueError(
                f"observation_mode must be 'same', 'different' or two spaces, not {observation_mode!r}"
            )
        if isinstance(observation_mode, tuple) and not all(
            isinstance(one, Space) for one in observation_mode
        ):
            raise TypeError(f"observation_mode must hold two spaces, not {observation_mode!r}")
        self.env_fns = env_fns
        self.shared_memory = shared_memory
        self.copy = copy
        self.worker = worker
        self.context = context
        self.daemon = daemon
        self.observation_mode = observation_mode
        self.max_concurrency = max_concurrency
        self._state = AsyncState.DEFAULT
        if max_concurrency is not None:
            if not isinstance(max_concurrency, int | np.integer) or max_concurrency < 1:
                raise ValueError(
                    f"max_concurrency must be a positive integer or None, not {max_concurrency!r}"
                )
            folder = tempfile.mkdtemp(prefix="vecenv-turns-")
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
            limit = functools.partial(take_turns, folder, int(max_concurrency))
            options["wrappers"] = [*(options.get("wrappers") or ()), limit]
        loose = () if observation_mode == "same" else ("observation",)
        arguments = pool_arguments(
            "AsyncVectorEnv", list(env_fns), options, Casting, loose, copy=copy, autoreset_mode=autoreset_mode
        )
        with clear_mpi_env_vars():
            _like_the_original(super().__init__, *arguments)
        if isinstance(observation_mode, tuple):
            self.observation_space, self.single_observation_space = observation_mode
        elif observation_mode == "different":
            self.observation_space = batch_differing_spaces(self.spaces_of_each())

    def _check_state(self, method: str, awaited: str | None = None) -> None:
        if self.closed:
            raise error.ClosedEnvironmentError(f"{method}() was called after close()")
        waiting = self._state.value
        if awaited is None and self._state is not AsyncState.DEFAULT:
            raise error.AlreadyPendingCallError(f"{method}() was called before {waiting}_wait()", waiting)
        if awaited is not None and waiting != awaited:
            raise error.NoAsyncCallError(
                f"{method}() was called with no {awaited}_async() before it", awaited
            )

    def _await(self, state: AsyncState, result: Timed) -> None:
        self._state, self._result = state, result

    @one_thread_at_a_time
    def _wait(self, state: AsyncState, timeout: float | None) -> Any:
        """After a timeout the call stays pending, so its results can still be had."""
        self._check_state(f"{state.value}_wait", state.value)
        self._state = AsyncState.DEFAULT
        try:
            return _like_the_original(self._result, timeout)
        except TimeoutError as late:
            if type(late) is not TimeoutError:  # an env's own
                raise
            self._state = state
            raise multiprocessing.TimeoutError(f"{state.value}_wait(): {late}") from None

    @one_thread_at_a_time
    def reset_async(self, seed: Seed = None, options: Mapping[str, Any] | None = None) -> None:
        self._check_state("reset_async")
        self._await(AsyncState.WAITING_RESET, self.begin_reset(seed, options))

    def reset_wait(self, timeout: float | None = None) -> tuple[Nested[np.ndarray], dict[str, Any]]:
        return self._wait(AsyncState.WAITING_RESET, timeout)

    @one_thread_at_a_time
    def reset(self, *, seed: Seed = None, options: Any = None) -> tuple[Nested[np.ndarray], dict[str, Any]]:
        self._check_state("reset")
        return _like_the_original(self.begin_reset(seed, options), None)

    @one_thread_at_a_time
    def step_async(self, actions: Any) -> None:
        self._check_state("step_async")
        _like_the_original(self.send_batch, actions)
        self._await(AsyncState.WAITING_STEP, self.begin_recv())

    def step_wait(
        self, timeout: float | None = None
    ) -> tuple[Nested[np.ndarray], np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        return self._wait(AsyncState.WAITING_STEP, timeout)

    @one_thread_at_a_time
    def step(
        self, actions: Any
    ) -> tuple[Nested[np.ndarray], np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        self._check_state("step")
        _like_the_original(self.send_batch, actions)
        return _like_the_original(self.begin_recv(), None)

    @one_thread_at_a_time
    def call_async(self, name: str | None = None, /, *args: Any, **kwargs: Any) -> None:
        """After a method's name, `name=` is that method's own keyword. With none before it, it is the name."""
        self._check_state("call_async")
        name = kwargs.pop("name") if name is None else name
        self._await(AsyncState.WAITING_CALL, self.begin_call(name, args, kwargs))

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        return self._wait(AsyncState.WAITING_CALL, timeout)

    def call(self, name: str, /, *args: Any, env_ids: Any = None, **kwargs: Any) -> tuple[Any, ...]:
        self._check_state("call")
        return super().call(name, *args, env_ids=env_ids, **kwargs)

    def set_attr(self, name: str, values: Any, env_ids: Any = None) -> None:
        self._check_state("set_attr")
        super().set_attr(name, values, env_ids)
