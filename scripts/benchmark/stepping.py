"""How fast a pool steps: alone, with a policy, beside others, and as it grows."""

import contextlib
import functools
import itertools
import selectors
import statistics
import subprocess
import sys
from collections import Counter
from pathlib import Path

import gymnasium
import torch
from torch import nn

import vecenv
from scripts.benchmark.measuring import (
    CARTPOLE,
    CHEETAH,
    MB,
    PONG,
    ROUNDS,
    SECONDS,
    WORKLOADS,
    compare,
    ours,
    report,
)
from vecenv.cli import bench, contenders, plots
from vecenv.cli.target import load_target
from vecenv.pool.waiting.strategies import PARK, POLL, SLEEP
from vecenv.testing import FaultyEnv


def speed():
    reports = []
    for env, count in WORKLOADS:
        reports.append(
            bench.bench(load_target(env, num_envs=count, num_workers="2"), ROUNDS, SECONDS, "all", False)
        )
        results = {result["name"]: result for result in [*reports[-1]["results"], reports[-1]["rollout"]]}
        for name, result in results.items():
            share = f"{result['steps_per_second']:,.0f}/s {result['share']:.2f}"
            report(f"{env} x{count}, {name}", share)
        for name, reason in reports[-1]["skipped"].items():
            report(f"{env} x{count}, {name}", f"skipped: {reason}")
        for peer in ("Gymnasium AsyncVectorEnv", "Gymnasium SyncVectorEnv"):
            ratio = statistics.median(
                a / b for a, b in zip(results["vecenv"]["rates"], results[peer]["rates"])
            )
            report(f"{env} x{count}, vecenv over {peer}", f"{ratio:.2f}")
    plots.bench(reports, Path("docs/performance.png"))


def agents():
    target = load_target("mpe2.simple_spread_v4:parallel_env", num_envs=16, num_workers="2")
    share = bench.bench(target, ROUNDS, SECONDS, "none", False)["results"][1]["share"]
    report("simple_spread x16, share of the limit", f"{share:.2f}", "0.66")


@contextlib.contextmanager
def _with_policy(make, policy, count):
    with contextlib.closing(make()) as envs, torch.no_grad():
        obs, _ = envs.reset(seed=0)

        def step(_):
            nonlocal obs
            actions = policy(torch.as_tensor(obs))
            obs = envs.step(actions if isinstance(envs, vecenv.VectorEnv) else actions.numpy())[0]

        yield contenders.timed(step, [None], count)


def policies():
    mlp = nn.Sequential(
        nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 6), nn.Tanh()
    )
    cnn = nn.Sequential(
        nn.Conv2d(3, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.Flatten(), nn.LazyLinear(6)
    )
    loops = [
        (CHEETAH, 16, lambda obs: mlp(obs.float())),
        (PONG, 8, lambda obs: cnn(obs[:, ::2, ::2].permute(0, 3, 1, 2) / 255).argmax(1)),
    ]
    usual = torch.get_num_threads()
    for threads, (env, count, policy) in itertools.product((1, usual), loops):
        torch.set_num_threads(threads)
        factories = [functools.partial(gymnasium.make, env)] * count
        makers = {
            "SyncVectorEnv": functools.partial(gymnasium.vector.SyncVectorEnv, factories),
            "AsyncVectorEnv": functools.partial(gymnasium.vector.AsyncVectorEnv, factories),
            "vecenv": functools.partial(vecenv.make, env, count, num_workers=2),
        }
        ratio = compare({name: _with_policy(make, policy, count) for name, make in makers.items()})
        for peer in list(makers)[:2]:
            report(
                f"{env} x{count} with a policy on {threads} threads, over {peer}",
                f"{ratio('vecenv', peer):.2f}",
                "above 1",
            )


@contextlib.contextmanager
def _beside_a_busy_process(contender):
    with contender as meter:

        def crowded(seconds):
            with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as hog:
                try:
                    return meter(seconds)
                finally:
                    hog.kill()

        yield crowded


def waits():
    """What each way of waiting is worth: the rate with only some of them on trial, over that with all."""
    mlp = nn.Sequential(nn.Linear(17, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 6))
    pushes = torch.zeros(8, dtype=torch.long)

    def limited(env, count, policy, strategies):
        def make():
            envs = vecenv.make(env, count, num_workers=2)
            envs._pool._trials.limit_to(strategies)
            return envs

        return _with_policy(make, policy, count)

    cases = [
        ("an MLP on all torch threads, never parking", (CHEETAH, 16, mlp), [POLL, SLEEP], False),
        ("no policy, always sleeping", (CARTPOLE, 8, lambda _: pushes), [SLEEP], False),
        ("beside a busy process, always polling", (CARTPOLE, 8, lambda _: pushes), [POLL], True),
    ]
    for name, loop, some, busy in cases:
        field = {"some": limited(*loop, some), "all": limited(*loop, [PARK, POLL, SLEEP])}
        ratio = compare({k: _beside_a_busy_process(v) if busy else v for k, v in field.items()}, 9, 0.5)
        report(f"{loop[0]} x{loop[1]}, {name}", f"{ratio('some', 'all'):.2f}")


def neighbours():
    for env, count in WORKLOADS[1:]:
        settings = {workers: ours(env, count, num_workers=workers) for workers in ("auto", 1, 2, 4, 8)}
        ratio = compare({**settings, "busy": _beside_a_busy_process(ours(env, count, num_workers=2))}, 9, 0.5)
        report(
            f"{env} x{count}, default num_workers over the best",
            f"{min(ratio('auto', n) for n in settings):.2f}",
            "0.8",
        )
        report(f"{env} x{count}, beside a busy process over alone", f"{ratio('busy', 2):.2f}")


DELAYS = [0.01] * 7 + [0.2]


@contextlib.contextmanager
def _first_ready_pool(served):
    with vecenv.make(FaultyEnv, env_kwargs=[{"step_time": delay} for delay in DELAYS]) as envs:
        envs.async_reset()

        def step(actions):
            env_ids = envs.recv(batch_size=1)[5]
            served[env_ids[0]] += 1
            envs.send(actions, env_ids)

        yield contenders.timed(step, [[0]], 1)


@contextlib.contextmanager
def _first_ready_pipes():
    """What the machine allows: processes that only sleep and answer."""
    echo = "import os, sys, time\nwhile os.write(1, b'.') and os.read(0, 1): time.sleep(float(sys.argv[1]))"
    with contextlib.ExitStack() as stack, selectors.DefaultSelector() as selector:
        for delay in DELAYS:
            child = subprocess.Popen([sys.executable, "-c", echo, str(delay)], 0, stdin=-1, stdout=-1)
            stack.enter_context(child)
            stack.callback(child.kill)
            selector.register(child.stdout, selectors.EVENT_READ, child.stdin)

        def step(_):
            key = selector.select()[0][0]
            key.data.write(key.fileobj.read(1))

        yield contenders.timed(step, [None], 1)


def first_ready():
    served, ideal = Counter(), sum(1 / delay for delay in DELAYS)
    field = {"vecenv": _first_ready_pool(served), "bare pipes": _first_ready_pipes()}
    ratio = compare({**field, "ideal": contextlib.nullcontext(lambda _: ideal)}, 9, 2.0)
    for name in field:
        report(f"First-ready, {name}, share of the ideal rate", f"{ratio(name, 'ideal'):.2f}", "0.9")
    shares = [served[env] * delay for env, delay in enumerate(DELAYS)]
    report("First-ready, the worst-served env over the mean", f"{min(shares) / statistics.mean(shares):.2f}")


def growth():
    sizes = [(64, 8), (640, 8), (640, 80)]
    with contextlib.ExitStack() as stack:
        pools = {
            size: stack.enter_context(vecenv.make(CARTPOLE, size[0], num_workers=size[1])) for size in sizes
        }
        whole, inside = {}, {}
        for size, envs in pools.items():
            envs.reset()
            whole[size] = contenders.timed(envs.step, [envs.sample_actions() for _ in range(61)], size[0])

            def in_workers(seconds, envs=envs, meter=whole[size]):
                meter(seconds)
                return 1 / envs.stats()["step_time"]["p50"]

            inside[size] = in_workers
        costs = [
            compare({size: contextlib.nullcontext(one[size]) for size in sizes}) for one in (whole, inside)
        ]
        for (count, workers), envs in pools.items():
            times = ", ".join(f"{cost(sizes[0], (count, workers)):.2f}" for cost in costs)
            each = sum(worker.memory for worker in envs.workers) / count
            name = f"CartPole x{count} in {workers}: relative time, that in workers, MB an env"
            report(name, f"{times}, {each / MB:.2f}")
