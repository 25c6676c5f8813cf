"""What the way to another Python adds to a step."""

import contextlib
import statistics
from pathlib import Path

import vecenv
from scripts.benchmark.measuring import ROUNDS, SECONDS, report
from tests.external.far_envs import Camera
from vecenv.adapters.old_gym import OldGym
from vecenv.cli import bench, contenders

ROOT = Path(__file__).parents[2]


def external():
    python, variables = ROOT / ".venv/apart/gym-0.21/bin/python", {"PYTHONPATH": ROOT / "tests/external"}
    factories = {
        "there": vecenv.external_env("far_envs:Camera", python, variables),
        "here": lambda side: OldGym(Camera(side)),
    }
    for name, side, target in (("64 bytes", 8, "150 µs"), ("1 MB", 1000, "1000 µs")):
        with contextlib.ExitStack() as stack:
            pools = {
                where: stack.enter_context(vecenv.make(factory, env_kwargs={"side": side}))
                for where, factory in factories.items()
            }
            meters = {where: contenders.stepping(envs) for where, envs in pools.items()}
            rates, _ = bench.interleave(meters, ROUNDS, SECONDS)
        extra = [1e6 / there - 1e6 / here for there, here in zip(rates["there"], rates["here"])]
        report(
            f"Another Python's cost for a step, {name}, median and worst",
            f"{statistics.median(extra):.0f}, {max(extra):.0f} µs",
            target,
        )
