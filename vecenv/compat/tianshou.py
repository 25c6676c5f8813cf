"""Tianshou's `SubprocVectorEnv`, with restarts."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vecenv.compat._adapters import Unchecked
from vecenv.compat._options import pool_arguments, through_a_pipe
from vecenv.compat._pool import DropInPool

try:
    from tianshou.env import BaseVectorEnv
except ImportError as error:
    raise ImportError(
        f"vecenv.compat.tianshou needs Tianshou ({error}): run `pip install tianshou`"
    ) from error

__all__ = ["SubprocVectorEnv"]


def _stacked(observations: Sequence[Any]) -> np.ndarray:
    try:
        return np.stack(observations)
    except ValueError:  # their shapes differ
        return np.fromiter(observations, object)


class SubprocVectorEnv(BaseVectorEnv):
    """Tianshou's class of this name, with restarts. Its methods are the original's.

    An episode that cannot be replayed after a failure is truncated, with `info["crashed"]` set.

    Args:
        env_fns: A function for each env, which builds it.
        wait_num: `step` returns once so many envs have finished.
        timeout: Or after so many seconds, if any has.
        share_memory: This changes nothing.
        context: This changes nothing.
        **options: Those of `vecenv.make`, such as `restart` and `timeouts`.

    Attributes:
        pool: The `vecenv.VectorEnv` beneath, for its `events`, `workers`, `stats()` and checkpoints.

    Raises:
        ValueError: `wait_num` is not among the numbers of envs, or `timeout` is not above zero.
        TypeError: An option cannot apply to a drop-in.
        VecEnvError: As in `vecenv.make`.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Any]],
        wait_num: int | None = None,
        timeout: float | None = None,
        share_memory: bool = False,
        context: str | None = None,
        **options: Any,
    ) -> None:
        self.env_num = len(env_fns)
        self.wait_num = wait_num or self.env_num
        self.timeout = timeout
        if not 1 <= self.wait_num <= self.env_num:
            raise ValueError(f"wait_num must be from 1 to {self.env_num}, not {wait_num}")
        if timeout is not None and timeout <= 0:
            raise ValueError(f"timeout must be above zero, not {timeout}")
        self.is_async = self.wait_num != self.env_num or timeout is not None
        self.waiting_id: list[int] = []
        self.ready_id = list(range(self.env_num))
        self.is_closed = False
        fixed: dict[str, Any] = {"autoreset_mode": "disabled", "copy": True}
        self.pool = DropInPool(
            *pool_arguments("SubprocVectorEnv", list(env_fns), options, Unchecked, **fixed)
        )

    def _ready(self, ids: Any) -> list[int]:
        self._assert_is_not_closed()
        envs = [range(self.env_num)[env] for env in self._wrap_id(ids)]
        self._assert_id(envs)
        return envs

    def get_env_attr(self, key: str, id: Any = None) -> list[Any]:
        return self.pool.ask("get_or_none", key, None, self._ready(id))

    def set_env_attr(self, key: str, value: Any, id: Any = None) -> None:
        envs = self._ready(id)
        self.pool.set_attr(key, [value] * len(envs), envs)

    def reset(self, env_id: Any = None, **kwargs: Any) -> tuple[np.ndarray, np.ndarray]:
        if unknown := kwargs.keys() - {"seed", "options"}:
            raise TypeError(f"reset takes seed and options, not {sorted(unknown)}")
        requests = dict.fromkeys(self._ready(env_id), (kwargs.get("seed"), kwargs.get("options")))
        observations, infos = through_a_pipe(self.pool.reset_some, requests)
        if isinstance(observations[0], tuple):
            raise TypeError("Tianshou takes no Tuple observations: make them an array or a dict")
        return _stacked(observations), np.array(infos)

    def step(self, action: Any, id: Any = None) -> tuple[np.ndarray, ...]:
        envs: list[int] = []
        if action is not None:
            envs = self._ready(id)
            self.pool.send_each(action, envs)
            self.waiting_id += envs
            self.ready_id = [env for env in self.ready_id if env not in envs]
        elif not self.is_async:
            raise ValueError("step needs actions, unless wait_num or timeout is given")
        results = through_a_pipe(self._receive)
        self.waiting_id = [env for env in self.waiting_id if env not in results]
        self.ready_id += results
        for env, result in results.items():
            result[-1]["env_id"] = env
        ordered = [results[env] for env in (results if self.is_async else envs)]
        observations, *outcomes = zip(*ordered)
        return _stacked(observations), *map(np.stack, outcomes)

    def _receive(self) -> dict[int, tuple[Any, ...]]:
        with contextlib.suppress(TimeoutError):
            return self.pool.recv_some(min(self.wait_num, len(self.waiting_id)), self.timeout)
        return self.pool.recv_some(1, None)

    def seed(self, seed: int | Sequence[int] | None = None) -> list[Any]:
        """As in the original, an env with no `seed` method is reset with its seed."""
        envs = self._ready(None)
        if seed is None:
            seeds = [None] * len(envs)
        else:
            seeds = (np.asarray(seed) + (0 if np.ndim(seed) else np.arange(len(envs)))).tolist()
        results: list[Any] = [None] * len(envs)
        requests = {}
        has_method = self.pool.ask("has_attr", "seed", None, envs)
        for env, own in zip(envs, seeds, strict=True):
            if has_method[env]:
                (results[env],) = self.pool.ask("call", "seed", ((own,), {}), [env])
            else:
                self.pool.ask("seed_actions", "seed", own, [env])
                requests[env] = own, None
        if requests:
            through_a_pipe(self.pool.reset_some, requests)
        return results

    def render(self, **kwargs: Any) -> list[Any]:
        return self.pool.ask("call", "render", ((), kwargs), self._ready(None))

    def close(self) -> None:
        self.is_closed = True
        self.pool.close()
