"""What `vecenv bench` measures: the limit, vecenv, and the peers."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import itertools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np

from vecenv import adapters
from vecenv.cli.plain_loops import plain_rate
from vecenv.cli.target import Target, reset_finished, rows_of
from vecenv.data.factories import make_factories
from vecenv.data.spaces import Tree
from vecenv.options import Timeouts
from vecenv.records import EnvContext
from vecenv.system.ports import claim_port
from vecenv.system.trees import system
from vecenv.vector.agents.pool import MultiAgentVectorEnv

Meter = Callable[[float], float]  # runs for some seconds, and returns env steps a second
Contender = Callable[[], contextlib.AbstractContextManager[Meter]]
_BATCHES, _ROLLOUT_STEPS = 61, 128
# Fresh interpreters, each with torch loaded, would cost some peers minutes and gigabytes.
_START = "fork" if "fork" in multiprocessing.get_all_start_methods() else "spawn"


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
        batches = [rows_of(envs, envs.sample_actions(), np.arange(batch_size)) for _ in range(_BATCHES)]
        return timed(lambda actions: envs.send(actions, envs.recv(batch_size)[5]), batches, batch_size)
    manual = envs.autoreset_mode == gymnasium.vector.AutoresetMode.DISABLED
    step = (lambda actions: reset_finished(envs, envs.step(actions))) if manual else envs.step
    return timed(step, [envs.sample_actions() for _ in range(_BATCHES)], envs.num_envs)


@contextlib.contextmanager
def rollouts(envs: Any) -> Iterator[Meter]:
    """Of a pool that was reset. Legal actions for several agents are drawn in the policy, and so are timed."""
    if isinstance(envs, MultiAgentVectorEnv):

        def policy(seen: Any) -> Any:
            return rows_of(envs, envs.sample_actions(), seen.env_ids)
    else:
        tree = Tree(envs.single_observation_space, "obs")
        supply = itertools.cycle([envs.sample_actions() for _ in range(_BATCHES)])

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


def _factories(target: Target, count: int) -> list[Callable[[], Any]]:
    given = {**target.arguments, **target.sized(count)}
    factories = make_factories(given["env"], count, given.get("env_kwargs"), given.get("wrappers"), live=True)

    def build(index: int) -> Any:
        env = factories[index].build(EnvContext(index, index, claim_port()[0], 0, None))
        return adapters.old_gym.modernize(
            functools.reduce(adapters.wrap, factories[index].wrappers.open(), env)
        )

    return [functools.partial(build, index) for index in range(count)]


def _batches(space: Any, count: int) -> list[Any]:
    batched = gymnasium.vector.utils.batch_space(space, count)
    return [batched.sample() for _ in range(_BATCHES)]


@contextlib.contextmanager
def _gymnasium(kind: str, target: Target, count: int) -> Iterator[Meter]:
    options = {"context": _START} if kind == "AsyncVectorEnv" else {}
    # In its default mode a reset takes the place of a step, and would be counted as one.
    mode = gymnasium.vector.AutoresetMode.SAME_STEP
    envs = getattr(gymnasium.vector, kind)(_factories(target, count), autoreset_mode=mode, **options)
    with contextlib.closing(envs):
        envs.reset(seed=0)
        yield timed(envs.step, _batches(envs.single_action_space, count), count)


@contextlib.contextmanager
def _sb3(target: Target, count: int) -> Iterator[Meter]:
    from stable_baselines3.common.vec_env import SubprocVecEnv

    with contextlib.closing(SubprocVecEnv(_factories(target, count), _START)) as envs:
        envs.reset()
        yield timed(envs.step, _batches(envs.action_space, count), count)


@contextlib.contextmanager
def _torchrl(target: Target, count: int) -> Iterator[Meter]:
    import torch
    from torchrl.envs import GymWrapper, ParallelEnv

    factory, threads = _factories(target, count)[0], torch.get_num_threads()
    envs = ParallelEnv(count, lambda: GymWrapper(factory()), mp_start_method=_START)
    with contextlib.closing(envs):
        state = envs.reset()
        torch.set_num_threads(threads)  # which it has changed, for everyone

        def step(actions: Any) -> None:
            nonlocal state
            state = envs.step_and_maybe_reset(state.update(actions))[1]

        yield timed(step, [envs.full_action_spec.rand() for _ in range(_BATCHES)], count)


@contextlib.contextmanager
def _envpool(halves: bool, target: Target, count: int) -> Iterator[Meter]:
    import envpool

    name = target.arguments["env"]
    if not isinstance(name, str) or target.arguments.get("wrappers") or target.arguments.get("env_kwargs"):
        raise ValueError("it has envs of its own, so it needs a plain id")
    options = {}
    if "ALE/" in name:  # the frames that Gymnasium's env gives, not the usual preprocessing
        options = {"stack_num": 1, "gray_scale": False, "img_height": 210, "img_width": 160}
    name, size = name.rpartition(":")[2].removeprefix("ALE/"), -(-count // 2) if halves else count
    envs = envpool.make(name, env_type="gymnasium", num_envs=count, batch_size=size, **options)
    with contextlib.closing(envs):
        batches = _batches(getattr(envs, "single_action_space", envs.action_space), size)
        envs.async_reset()
        yield timed(lambda actions: envs.send(actions, envs.recv()[-1]["env_id"]), batches, size)


@contextlib.contextmanager
def _pufferlib(workers: int, target: Target, count: int) -> Iterator[Meter]:
    # Importing it leaves a link in the working directory.
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        os.chdir(scratch)
        import pufferlib.emulation
        import pufferlib.vector

    factory = _factories(target, count)[0]

    def build(seed: int = 0, **shared: Any) -> Any:
        return pufferlib.emulation.GymnasiumPufferEnv(env_creator=factory, **shared)

    # It takes the default, which importing TorchRL changes.
    multiprocessing.set_start_method(_START, force=True)
    backend = pufferlib.vector.Multiprocessing
    envs = pufferlib.vector.make(
        build, backend=backend, num_envs=count, num_workers=workers, batch_size=count
    )
    with contextlib.closing(envs):
        envs.reset()
        yield timed(envs.step, _batches(envs.single_action_space, count), count)


def peers(target: Target, count: int, wanted: str) -> dict[str, Contender]:
    """The peers among `wanted` that are installed. None of them steps several agents, or hosts a batched env."""
    known: dict[str, tuple[str, dict[str, Any]]] = {
        "gymnasium": (
            "gymnasium",
            {f"Gymnasium {k}": functools.partial(_gymnasium, k) for k in ("SyncVectorEnv", "AsyncVectorEnv")},
        ),
        "sb3": ("stable_baselines3", {"SB3 SubprocVecEnv": _sb3}),
        "torchrl": ("torchrl", {"TorchRL ParallelEnv": _torchrl}),
        "envpool": (
            "envpool",
            {
                "EnvPool": functools.partial(_envpool, False),
                "EnvPool, half batches": functools.partial(_envpool, True),
            },
        ),
        "pufferlib": (
            "pufferlib",
            {
                f"PufferLib, num_workers={n}": _restarted(functools.partial(_pufferlib, n))
                for n in sorted({1, system.usable_cores()})
            },
        ),
    }
    names = {"all": list(known), "none": []}.get(wanted, [name.strip() for name in wanted.lower().split(",")])
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"--peers takes all, none, or some of {','.join(known)}; not {unknown[0]!r}")
    return {
        label: functools.partial(contender, target, count)
        for module, entries in (known[name] for name in names)
        if importlib.util.find_spec(module) and (module == "envpool" or not target.batched)
        for label, contender in entries.items()
    }


def _restarted(contender: Any) -> Any:
    """For a peer whose idle workers spin, and so would slow everyone else."""
    return lambda *arguments: contextlib.nullcontext(afresh(functools.partial(contender, *arguments)))
