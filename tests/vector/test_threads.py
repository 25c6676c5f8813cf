"""A pool serves one thread at a time, and lets go of its memory when it is closed."""

import gc
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import vecenv
from tests.support import zeros
from vecenv.compat.gymnasium import AsyncVectorEnv
from vecenv.testing import FaultyEnv


class SlowActions:
    """They hold the thread that steps inside the pool."""

    def __init__(self, shape):
        self.shape, self.reached, self.go_on = shape, threading.Event(), threading.Event()

    def __array__(self, dtype=None, copy=None):
        self.reached.set()
        self.go_on.wait()
        return np.ones(self.shape, np.int64)

    def __iter__(self):
        return iter(self.__array__())


@pytest.mark.parametrize("kind", ["single", "several", "drop-in"])
def test_a_second_thread_is_refused_and_harms_nothing(make, make_multi, kind):
    envs = {
        "single": lambda: make(FaultyEnv, 2),
        "several": lambda: make_multi(FaultyEnv, 2),
        "drop-in": lambda: AsyncVectorEnv([FaultyEnv] * 2),
    }[kind]()
    slow = SlowActions((2, 1) if kind == "several" else (2,))
    with envs, ThreadPoolExecutor(1) as thread:
        envs.reset()
        other = envs.sample_actions()
        first = thread.submit(envs.step, {"agent": slow} if kind == "several" else slow)
        slow.reached.wait()
        uses = [lambda: envs.step(other), lambda: envs.events, lambda: envs.call("render"), envs.reset]
        try:
            for use in [*uses, envs.recv, envs.stats, envs.state_dict, envs.close]:
                with pytest.raises(RuntimeError, match="another thread"):
                    use()
        finally:
            slow.go_on.set()
        first.result()
        envs.step(other)
        assert envs.get_attr("_steps") == (2, 2)
        assert thread.submit(envs.get_attr, "resets").result() == (1, 1)


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("maker", [vecenv.make, vecenv.make_multi_agent])
def test_a_closed_pool_that_is_dropped_frees_its_memory_without_the_cycle_collector(maker, num_workers):
    gc.collect()
    gc.disable()
    tracemalloc.start()
    try:
        with maker(FaultyEnv, env_kwargs={"padding": 10**6}, device=None, num_workers=num_workers) as envs:
            envs.reset()
            envs.step({"agent": [[0]]} if maker is vecenv.make_multi_agent else zeros(1))
        del envs
        assert tracemalloc.get_traced_memory()[0] < 4e6
    finally:
        tracemalloc.stop()
        gc.enable()
