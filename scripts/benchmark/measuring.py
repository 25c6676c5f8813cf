"""The workloads, and comparing contenders on them."""

import contextlib
import statistics
import time

from vecenv.cli import bench, contenders
from vecenv.cli.target import load_target

CARTPOLE, CHEETAH, PONG = "CartPole-v1", "HalfCheetah-v5", "ale_py:ALE/Pong-v5"
WORKLOADS = [(CARTPOLE, 8), (CARTPOLE, 64), (CHEETAH, 16), (PONG, 8)]
# Short rounds, since the machine's speed drifts within seconds.
ROUNDS, SECONDS = 25, 0.15
MB = 1e6


def report(name, value, target=""):
    print(f"{name:68} {value:>12} {target and f'  (target: {target})'}", flush=True)


def compare(field, rounds=ROUNDS, seconds=SECONDS):
    """A function that gives the median, over interleaved rounds, of one contender's rate over another's."""
    with contextlib.ExitStack() as stack:
        rates, _ = bench.interleave(
            {name: stack.enter_context(one) for name, one in field.items()}, rounds, seconds
        )
    return lambda one, other: statistics.median(a / b for a, b in zip(rates[one], rates[other]))


def ours(env, count, **options):
    return contenders.ours(load_target(env), count, **options)


def until(condition):
    began = time.perf_counter()
    while not condition():
        time.sleep(0.0005)
    return time.perf_counter() - began
