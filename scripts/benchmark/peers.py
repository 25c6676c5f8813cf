"""Other libraries' vector envs, as contenders for `vecenv bench`. A wheel carries a copy of this file."""

import contextlib
import functools
import importlib.util
import multiprocessing
import os
import tempfile

import gymnasium

from vecenv import adapters
from vecenv.cli.contenders import BATCHES, afresh, timed
from vecenv.data.factories import make_factories
from vecenv.records import EnvContext
from vecenv.system.ports import claim_port
from vecenv.system.trees import system

# Fresh interpreters, each with torch loaded, would cost some peers minutes and gigabytes.
_START = "fork" if "fork" in multiprocessing.get_all_start_methods() else "spawn"


def _factories(target, count):
    given = {**target.arguments, **target.sized(count)}
    factories = make_factories(given["env"], count, given.get("env_kwargs"), given.get("wrappers"), live=True)

    def build(index):
        env = factories[index].build(EnvContext(index, index, claim_port()[0], 0, None))
        return adapters.old_gym.modernize(
            functools.reduce(adapters.wrap, factories[index].wrappers.open(), env)
        )

    return [functools.partial(build, index) for index in range(count)]


def _batches(space, count):
    batched = gymnasium.vector.utils.batch_space(space, count)
    return [batched.sample() for _ in range(BATCHES)]


@contextlib.contextmanager
def _gymnasium(kind, target, count):
    options = {"context": _START} if kind == "AsyncVectorEnv" else {}
    # In its default mode a reset takes the place of a step, and would be counted as one.
    mode = gymnasium.vector.AutoresetMode.SAME_STEP
    envs = getattr(gymnasium.vector, kind)(_factories(target, count), autoreset_mode=mode, **options)
    with contextlib.closing(envs):
        envs.reset(seed=0)
        yield timed(envs.step, _batches(envs.single_action_space, count), count)


@contextlib.contextmanager
def _sb3(target, count):
    from stable_baselines3.common.vec_env import SubprocVecEnv

    with contextlib.closing(SubprocVecEnv(_factories(target, count), _START)) as envs:
        envs.reset()
        yield timed(envs.step, _batches(envs.action_space, count), count)


@contextlib.contextmanager
def _torchrl(target, count):
    import torch
    from torchrl.envs import GymWrapper, ParallelEnv

    factory, threads = _factories(target, count)[0], torch.get_num_threads()
    envs = ParallelEnv(count, lambda: GymWrapper(factory()), mp_start_method=_START)
    with contextlib.closing(envs):
        state = envs.reset()
        torch.set_num_threads(threads)  # which it has changed, for everyone

        def step(actions):
            nonlocal state
            state = envs.step_and_maybe_reset(state.update(actions))[1]

        yield timed(step, [envs.full_action_spec.rand() for _ in range(BATCHES)], count)


@contextlib.contextmanager
def _envpool(halves, target, count):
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
def _pufferlib(workers, target, count):
    # Importing it leaves a link in the working directory.
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        os.chdir(scratch)
        import pufferlib.emulation
        import pufferlib.vector

    factory = _factories(target, count)[0]

    def build(seed=0, **shared):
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


def peers(target, count, wanted):
    """The peers among `wanted` that are installed. None of them steps several agents, or hosts a batched env."""
    known = {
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


def _restarted(contender):
    """For a peer whose idle workers spin, and so would slow everyone else."""
    return lambda *arguments: contextlib.nullcontext(afresh(functools.partial(contender, *arguments)))
