"""What `vecenv bench` measures: the limit, vecenv, and the peers in `scripts/`."""

from __future__ import annotations

import contextlib
import functools
import itertools
import runpy
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from vecenv.cli.plain_loops import plain_rate
from vecenv.cli.target import Target, reset_finished, rows_of
from vecenv.data.spaces import Tree
from vecenv.options import Timeouts
from vecenv.system.trees import system
from vecenv.vector.agents.pool import MultiAgentVectorEnv

Meter = Callable[[float], float]  # runs for some seconds, and returns env steps a second
Contender = Callable[[], contextlib.AbstractContextManager[Meter]]
BATCHES, _ROLLOUT_STEPS = 61, 128
# Where a wheel has the peers' script, and where a checkout has.
_PEERS = Path(__file__).with_name("peers.script"), Path(__file__).parents[2] / "scripts/benchmark/peers.py"


def afresh(contender: Contender) -> Meter:
    def meter(seconds: float) -> float:
        with contender() as inner:
            return inner(seconds)

    return meter


def timed(step: Callable[[Any], Any], batches: list[Any], count: int, warm_up: bool = True) -> Meter:
    """A meter for a function that takes `count` env steps, with actions that were drawn beforehand."""
    supply = itertools.cycle(batches)

    def run(seconds: float) -> float:
        rounds, began = 0, time.perf_counter()
        while True:
            step(next(supply))
            rounds += 1
            if (elapsed := time.perf_counter() - began) >= seconds:
                return rounds * count / elapsed

    return (lambda seconds: run(seconds / 10) and run(seconds)) if warm_up else run


@contextlib.contextmanager
def limit(target: Target, count: int) -> Iterator[Meter]:
    timeouts = replace(target.arguments.get("timeouts") or Timeouts(), step=None)
    loops = min(system.usable_cores(), count)
    size = target.sized(count if target.batched else loops)
    with target.make(**size, num_workers=loops, device=None, timeouts=timeouts, cluster=None) as envs:
        envs.reset()
        yield lambda seconds: sum(
            envs._ask("run", "a plain loop", functools.partial(plain_rate, seconds), None)
        )


@contextlib.contextmanager
def ours(target: Target, count: int, batch_size: int | None = None, **options: Any) -> Iterator[Meter]:
    if batch_size == count:
        batch_size = None
    if batch_size and not target.batched:
        options["autoreset_mode"] = "same_step"
    with target.make(**target.sized(count), **options) as envs:
        yield stepping(envs, batch_size)


def stepping(envs: Any, batch_size: int | None = None) -> Meter:
    envs.reset()
    if isinstance(envs, MultiAgentVectorEnv):
        return _with_masks(envs, batch_size)
    if batch_size:
        envs.send(envs.sample_actions())
        batches = [rows_of(envs, envs.sample_actions(), np.arange(batch_size)) for _ in range(BATCHES)]
        return timed(lambda actions: envs.send(actions, envs.recv(batch_size)[5]), batches, batch_size)
    manual = envs.autoreset_mode == gymnasium.vector.AutoresetMode.DISABLED
    step = (lambda actions: reset_finished(envs, envs.step(actions))) if manual else envs.step
    return timed(step, [envs.sample_actions() for _ in range(BATCHES)], envs.num_envs)


@contextlib.contextmanager
def rollouts(envs: Any) -> Iterator[Meter]:
    """Of a pool that was reset. Legal actions for several agents are drawn in the policy, and so are timed."""
    if isinstance(envs, MultiAgentVectorEnv):

        def policy(seen: Any) -> Any:
            return rows_of(envs, envs.sample_actions(), seen.env_ids)
    else:
        tree = Tree(envs.single_observation_space, "obs")
        supply = itertools.cycle([envs.sample_actions() for _ in range(BATCHES)])

        def policy(seen: Any) -> Any:
            return rows_of(envs, next(supply), slice(len(tree.split(seen)[0])))

    steps = 1

    def meter(seconds: float) -> float:
        nonlocal steps
        rate = timed(lambda _: envs.rollout(policy, steps), [None], steps * envs.num_envs, False)(seconds)
        # A slow env's rollouts are shorter, so that one fits in a round.
        steps = max(1, min(_ROLLOUT_STEPS, int(rate * seconds / envs.num_envs)))
        return rate

    yield meter


def _with_masks(envs: Any, batch_size: int | None) -> Meter:
    """Legal actions cannot be drawn beforehand. Where no env runs meanwhile, drawing is not timed."""
    if batch_size:
        envs.send(envs.sample_actions())

    def meter(seconds: float) -> float:
        steps, spent = 0, 0.0
        while spent < seconds:
            actions = None if batch_size else envs.sample_actions()
            began = time.perf_counter()
            if batch_size:
                env_ids = envs.recv(batch_size).env_ids
                envs.send(rows_of(envs, envs.sample_actions(), env_ids), env_ids)
            else:
                reset_finished(envs, envs.step(actions))
            spent += time.perf_counter() - began
            steps += batch_size or envs.num_envs
        return steps / spent

    return meter


def peers(target: Target, count: int, wanted: str) -> dict[str, Contender]:
    """Those among `wanted` that are installed."""
    script = next(filter(Path.exists, _PEERS))
    return runpy.run_path(str(script))["peers"](target, count, wanted)
