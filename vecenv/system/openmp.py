"""Letting torch's idle threads sleep while the trainer waits for its workers.

After each operation, OpenMP's threads spin for milliseconds, on cores that the workers need. So the
trainer waits inside a parallel region in which they block on a lock. No setting of theirs changes.
"""

from __future__ import annotations

import ctypes
import operator
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import psutil

from vecenv.system.trees import system

Result = TypeVar("Result")
_NEEDED = "GOMP_parallel_start", "GOMP_parallel_end", "omp_get_max_threads", "omp_pause_resource_all"
_SOFT_PAUSE = 1
_LOCK_SIZE = 64
_call = operator.methodcaller("__call__")


def _torch_runtime() -> Any:
    """The libgomp that torch uses, with libc behind it, if there is one and it is safe to call."""
    path = getattr(sys.modules.get("torch._C"), "__file__", None)
    # In a fork, libgomp waits for ever for its parent's threads.
    if path is None or system.may_be_a_fork():
        return None
    try:
        library = ctypes.CDLL(path)
    except OSError:
        return None
    imitation = hasattr(library, "kmp_get_blocktime")  # Intel's and LLVM's runtimes have these names too
    return library if not imitation and all(hasattr(library, name) for name in _NEEDED) else None


class Team:
    """The OpenMP threads of the thread that steps the pool."""

    def __init__(self) -> None:
        self.parked = False
        self._runtime: Any = None
        self._leader: int | None = None
        self._others = time.process_time() - time.thread_time()

    def others_ran(self) -> float:
        """Seconds that the process's other threads have run for since the last call."""
        before, self._others = self._others, time.process_time() - time.thread_time()
        return self._others - before

    def can_park(self) -> bool:
        """Whether this thread has a team."""
        self._runtime = self._runtime or _torch_runtime()
        if self.parked or self._runtime is None or self._runtime.omp_get_max_threads() < 2:
            return False
        process, self._leader = psutil.Process(), threading.get_ident()
        before = process.num_threads()
        if self.park_during(process.num_threads) > before:
            # Asking has made one, which would hang any fork of the caller that uses OpenMP.
            self._runtime.omp_pause_resource_all(_SOFT_PAUSE)
            self._leader = None
        return self._leader is not None

    def park_during(self, wait: Callable[..., Result], *arguments: Any) -> Result:
        runtime, lock = self._runtime, ctypes.create_string_buffer(_LOCK_SIZE)  # zeros are an open lock
        calls = (
            partial(runtime.pthread_rwlock_wrlock, lock),
            partial(runtime.GOMP_parallel_start, runtime.pthread_rwlock_rdlock, lock, 0),
            partial(runtime.pthread_rwlock_unlock, lock),
            runtime.GOMP_parallel_end,
        )
        # Each half runs in C without a break, so that no interrupt can leave the region open.
        script = map(_call, calls if threading.get_ident() == self._leader else ())
        try:
            self.parked = True
            deque(islice(script, 2), 0)
            return wait(*arguments)
        finally:
            self.parked = False
            deque(script, 0)
