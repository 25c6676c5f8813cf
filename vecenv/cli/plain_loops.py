"""Stepping one env with nothing around it: the limit that a vector env can approach."""

from __future__ import annotations

import itertools
import random
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector.utils import batch_space

from vecenv.adapters import Adapter, Batched, Parallel, Smac, TurnBased, Unity
from vecenv.adapters.masks import find_mask
from vecenv.guest.layers import layers

# Takes one step, resets if that ended the episode, and returns the seconds that choosing actions took.
Step = Callable[[], float]


def plain_rate(seconds: float, adapter: Adapter) -> float:
    """Runs in a worker, for the sake of its process; the adapter only tells the kind of env."""
    loops: dict[type, Callable[[Any], Step]] = {
        Parallel: _parallel,
        TurnBased: _turn_based,
        Smac: _smac,
        Unity: _unity,
    }
    env = adapter.env
    env.reset()
    if isinstance(adapter, Batched):
        return _batched_rate(env, seconds)
    masks = next(
        (layer.get_avail_actions for layer in layers(env) if hasattr(layer, "get_avail_actions")), None
    )
    if type(adapter) not in loops and masks is None:
        return _gymnasium_rate(env, seconds)
    step = loops[type(adapter)](env) if type(adapter) in loops else _masked_gymnasium(env, masks)
    steps, choosing, began = 0, 0.0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds or not steps:
        choosing += step()
        steps += 1
    return steps / (elapsed - choosing)


def _gymnasium_rate(env: Any, seconds: float) -> float:
    actions = [env.action_space.sample() for _ in range(997)]
    batch, steps, began = 1, 0, time.perf_counter()
    supply = itertools.cycle(actions)
    while True:
        for action in itertools.islice(supply, batch):
            result = env.step(action)
            if result[2] or result[3]:
                env.reset()
        steps += batch
        if (elapsed := time.perf_counter() - began) >= seconds:
            return steps / elapsed
        batch = 1 + int(steps / elapsed * seconds / 100)


def _batched_rate(env: Any, seconds: float) -> float:
    """For one of its envs, since a call's result is repeated for each."""
    space = batch_space(env.single_action_space, env.num_envs)
    supply, steps, began = itertools.cycle([space.sample() for _ in range(7)]), 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds or not steps:
        env.step(next(supply))
        steps += 1
    return steps / elapsed


def _legal(masks: Any) -> list[int]:
    return [int(random.choice(np.flatnonzero(mask).tolist())) for mask in masks]


def _timed(choose: Callable[[], Any]) -> tuple[Any, float]:
    began = time.perf_counter()
    return choose(), time.perf_counter() - began


def _sample(space: Any, mask: Any) -> Any:
    return (
        space.sample() if mask is None else space.sample(mask if isinstance(mask, tuple) else np.int8(mask))
    )


def _masked_gymnasium(env: Any, get_masks: Any) -> Step:
    def step() -> float:
        masks = get_masks()
        actions, choosing = _timed(lambda: _legal(masks))
        if np.any(env.step(actions)[2:4]):
            env.reset()
        return choosing

    return step


def _smac(env: Any) -> Step:
    def step() -> float:
        _, _, masks = env.get_obs(), env.get_state(), env.get_avail_actions()
        actions, choosing = _timed(lambda: _legal(masks))
        result = env.step(actions)
        if np.any(result[2:4] if len(result) == 5 else result[1]):
            env.reset()
        return choosing

    return step


def _parallel(env: Any) -> Step:
    seen = env.reset()

    def step() -> float:
        nonlocal seen
        masks = {agent: find_mask(seen[0][agent], seen[-1].get(agent)) for agent in env.agents}
        actions, choosing = _timed(
            lambda: {a: _sample(env.action_space(a), mask) for a, mask in masks.items()}
        )
        seen = env.step(actions)
        if not env.agents:
            seen = env.reset()
        return choosing

    return step


def _turn_based(env: Any) -> Step:
    def step() -> float:
        obs, _, terminated, truncated, info = env.last()
        while terminated or truncated:
            env.step(None)
            if not env.agents:
                env.reset()
            obs, _, terminated, truncated, info = env.last()
        action, choosing = _timed(
            lambda: _sample(env.action_space(env.agent_selection), find_mask(obs, info))
        )
        env.step(action)
        return choosing

    return step


def _unity(env: Any) -> Step:
    def step() -> float:
        env.step()  # ML-Agents sends zeros for agents that were given no action
        return 0.0

    return step
