"""`vecenv stress --chaos`: fault injection, in which the pool's own workers kill, freeze and overfill themselves."""

from __future__ import annotations

import functools
import os
import random
import threading
import time
from collections import Counter
from dataclasses import replace
from typing import Any

import psutil

from vecenv.cli import screen
from vecenv.cli.target import Target, random_step
from vecenv.errors import EnvError, VecEnvError
from vecenv.options import MemoryPolicy, RestartPolicy, Timeouts

_ballast: list[bytes] = []
_BLOAT = 64 << 20
_NOTICE_TIMEOUT = 60.0


def _strike(fault: str, size: int, delay: float, _: Any) -> None:
    """Runs in a worker, and takes effect a moment later: perhaps in the middle of a step."""
    me = psutil.Process(os.getpid())
    acts: dict[str, Any] = {
        "kill": me.kill,
        "freeze": me.suspend,
        "bloat": lambda: _ballast.append(b"\1" * size),
    }
    threading.Timer(delay, acts[fault]).start()


def inject_faults(target: Target, count: int, budget: int, seconds: float) -> screen.Report:
    screen.note(f"Injecting faults into {count} envs")
    options = {**target.sized(count), "num_workers": count, "device": None}
    with target.make(**options, memory=MemoryPolicy(total_limit=budget)) as envs:
        envs.reset()
        began = time.perf_counter()
        random_step(envs)
        step_time, sizes = time.perf_counter() - began, [worker.memory for worker in envs.workers]
    # The worker that takes the ballast must pass its limit, and the pool must still stay under the budget.
    bloat = min(max(_BLOAT, max(sizes) // 2), budget - sum(sizes))
    kinds = ["kill", "freeze", "bloat"][: 3 if bloat >= _BLOAT // 2 else 2]
    hard = max(sizes) + bloat // 2 if "bloat" in kinds else None
    deadline = max(1.0, 20 * step_time)
    options["memory"] = MemoryPolicy(hard_limit=hard, total_limit=None if hard else budget)
    options["timeouts"] = replace(target.arguments.get("timeouts") or Timeouts(), step=deadline)
    restart = target.arguments.get("restart") or RestartPolicy()
    options["restart"] = replace(restart, max_restarts=1_000_000, max_in_a_row=10, recycle_episodes=None)
    rng, faults, crash_rows = random.Random(target.arguments.get("seed")), Counter[str](), 0
    with target.make(**options) as envs:
        envs.reset()
        began = time.monotonic()
        while not faults or time.monotonic() < began + seconds:
            for fault in rng.sample(kinds, len(kinds)):
                faults[fault] += 1
                strike = functools.partial(_strike, fault, bloat, rng.uniform(0.01, 0.1))
                crash_rows += _survive(envs, rng.randrange(count), strike, deadline + _NOTICE_TIMEOUT)
        events = Counter(event.kind for event in envs.events)
        return {
            "num_envs": count,
            "faults": faults,
            "events": events,
            "crash_rows": crash_rows,
            "steps": envs.stats()["steps"],
        }


def _survive(envs: Any, victim: int, strike: Any, timeout: float) -> int:
    """Step until the victim has been replaced and has stepped again. Returns the crash rows seen."""

    def step() -> int:
        result = random_step(envs)
        return int(sum(result[4].get("crashed", ()) if isinstance(result, tuple) else result.crashed))

    since, crash_rows = time.time(), 0
    try:
        envs._ask("run", "a fault", strike, [victim])
    except EnvError:
        screen.note("The fault struck before its call returned.")
    while not any(event.time >= since and victim in event.env_ids for event in envs.events[-envs.num_envs :]):
        if time.time() > since + timeout:
            raise VecEnvError(f"the fault in env {victim} was not noticed within {timeout:.0f} s")
        crash_rows += step()
    return crash_rows + sum(step() for _ in range(3))
