"""Gymnasium's `max_concurrency`. Workers import this, so it imports little."""

from __future__ import annotations

import functools
import itertools
import os
import time
from collections.abc import Callable
from typing import Any


def take_turns(folder: str, count: int, env: Any) -> Any:
    """Let only `count` envs step or reset at once. A killed worker gives back a file's lock, but no semaphore."""
    from filelock import FileLock, Timeout

    locks = [FileLock(os.path.join(folder, str(number))) for number in range(count)]

    def in_turn(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def run(*args: Any, **kwargs: Any) -> Any:
            for lock in itertools.cycle(locks):
                try:
                    held = lock.acquire(timeout=0)
                except Timeout:
                    time.sleep(0.001 / count)
                    continue
                with held:
                    return method(*args, **kwargs)

        return run

    # No wrapper, which would get the attributes that are set on the env.
    env.step, env.reset = in_turn(env.step), in_turn(env.reset)
    return env
