"""The engine beside its references: the release, a bare loop, and its own other ways of stepping."""

import contextlib
import functools
import os
import random

import gymnasium
import numpy as np

import vecenv
from scripts.benchmark.bare import bare_loop
from scripts.benchmark.measuring import CARTPOLE, CHEETAH, PONG, WORKLOADS, compare, ours, report
from scripts.benchmark.releases import RELEASE, ROOT, checkout, pool_from
from vecenv.cli import contenders

CORES = len(os.sched_getaffinity(0))


def release():
    with checkout() as released:
        for env, count in WORKLOADS:
            folders = {"now": ROOT, "then": released}
            ratio = compare({name: pool_from(f, env, count, num_workers=2) for name, f in folders.items()})
            report(f"{env} x{count}, step over {RELEASE}", f"{ratio('now', 'then'):.2f}", "0.97")


class Noisy(gymnasium.Wrapper):
    """Draws one number in each step."""

    def __init__(self, env, source):
        super().__init__(env)
        self.draw = {"own": np.random.default_rng(0), "random": random, "numpy": np.random}[source].random

    def step(self, action):
        self.draw()
        return self.env.step(action)


def generators():
    """What an env pays for its own states of the global generators."""
    for env, count in [(CARTPOLE, 64), (CHEETAH, 16)]:
        field = {}
        for source in ("own", "random", "numpy"):
            wrapper = functools.partial(Noisy, source=source)
            field[source] = ours(env, count, num_workers=2, wrappers=[wrapper])
        ratio = compare(field)
        for source in ("random", "numpy"):
            report(f"{env} x{count}, drawing from {source} over its own", f"{ratio(source, 'own'):.2f}")


@contextlib.contextmanager
def _send_and_recv(env, count, **options):
    with vecenv.make(env, count, **options) as envs:
        envs.reset()
        batches = [envs.sample_actions() for _ in range(61)]
        yield contenders.timed(lambda actions: (envs.send(actions), envs.recv()), batches, count)


def protocol():
    ratio = compare({"bare": bare_loop(CARTPOLE, 64, 2), "step": ours(CARTPOLE, 64, num_workers=2)})
    report(f"{CARTPOLE} x64, over the bare loop", f"{ratio('step', 'bare'):.2f}", "0.90")
    ratio = compare({size: ours(CARTPOLE, 64, batch_size=size, num_workers=4) for size in (32, 64)})
    report(f"{CARTPOLE} x64 in 4 workers, first-ready halves over step", f"{ratio(32, 64):.2f}", "0.85")
    for env, count in WORKLOADS:
        ratio = compare(
            {"step": ours(env, count, num_workers=2), "apart": _send_and_recv(env, count, num_workers=2)}
        )
        report(f"{env} x{count}, send and recv over step", f"{ratio('apart', 'step'):.2f}", "0.95")


def many_cores():
    """For a machine with 8 cores or more."""
    if CORES < 8:
        report("Many cores", f"skipped: there are {CORES}")
        return
    count = 8 * (CORES - 1)
    field = {
        "bare": bare_loop(CARTPOLE, count, CORES - 1),
        "step": ours(CARTPOLE, count, num_workers=CORES - 1),
    }
    ratio = compare({**field, "default": ours(CARTPOLE, count)})
    for name in ("step", "default"):
        report(f"{CARTPOLE} x{count}, {name} over the bare loop", f"{ratio(name, 'bare'):.2f}", "0.85")
    for env, count in [(CARTPOLE, 64), (CARTPOLE, 1024), (CHEETAH, 64), (PONG, 64)]:
        counts = ["auto", CORES // 2, CORES - 3, CORES - 1, CORES, 2 * CORES]
        ratio = compare({workers: ours(env, count, num_workers=workers) for workers in counts}, rounds=9)
        each = ", ".join(f"{workers}: {ratio(workers, 'auto'):.2f}" for workers in counts[1:])
        worst = min(ratio("auto", workers) for workers in counts)
        report(f"{env} x{count}, the default over the best ({each})", f"{worst:.2f}", "0.85")
