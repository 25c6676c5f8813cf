"""What a restart costs with a slow simulator, and what snapshots cost without one."""

import os
import signal
import statistics
import time

from gymnasium import wrappers

import vecenv
from scripts.benchmark.measuring import CARTPOLE, CHEETAH, report
from vecenv.testing import FaultyEnv

START, RESET = 5.0, 0.05


def slow_env():
    """A class that workers get by value, so that they need not import this module."""

    class Slow(FaultyEnv):
        def __init__(self):
            super().__init__(episode_length=3)
            time.sleep(START)

        def reset(self, **options):
            time.sleep(RESET)
            return super().reset(**options)

    return Slow


def _timed(function, *arguments):
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def _idle(envs, seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        envs.stats()
        time.sleep(0.1)


def _stalls(spares, rounds):
    """The seconds of the steps that follow a kill, and of those that end in a recycling."""
    kills, recyclings, sized = [], [], vecenv.MemoryPolicy(per_env="50MB")
    with vecenv.make(slow_env(), 4, memory=sized, restart=vecenv.RestartPolicy(spares=spares)) as envs:
        for _ in range(rounds):
            envs.reset()
            _idle(envs, spares * (START + 1))
            os.kill(envs.workers[0].pid, signal.SIGKILL)
            kills.append(_timed(envs.step, [0] * 4))
            envs.step([0] * 4)
    policy = vecenv.RestartPolicy(spares=spares, recycle_episodes=1)
    with vecenv.make(slow_env(), 4, memory=sized, restart=policy) as envs:
        envs.reset()
        for _ in range(rounds):
            envs.set_attr("episode_length", [1, 99, 99, 99])
            _idle(envs, spares * (START + 1))
            recyclings.append(_timed(envs.step, [0] * 4))
    return kills, recyclings


def _snapshot_share(env, count, seconds=10.0):
    """Timed where it is spent: two rates side by side differ by more than this."""

    def timed(function, *arguments):
        began = time.perf_counter()
        function(*arguments)
        return time.perf_counter() - began

    def timing(wrapped):
        from vecenv.worker.snapshots import SnapshotSchedule as Schedule

        if not hasattr(Schedule, "spent"):
            after_step, Schedule.spent = Schedule.after_step, []
            Schedule.after_step = lambda *given: Schedule.spent.append(timed(after_step, *given))
        wrapped.spent = Schedule.spent
        return wrapped

    layers = [
        wrappers.RecordEpisodeStatistics,
        wrappers.NormalizeObservation,
        wrappers.NormalizeReward,
        timing,
    ]
    with vecenv.make(env, count, num_workers=2, wrappers=layers) as envs:
        envs.reset()
        actions, began = envs.sample_actions(), time.perf_counter()
        while time.perf_counter() < began + seconds:
            envs.step(actions)
        return max(map(sum, envs.get_attr("spent", [0, count - 1]))) / seconds


def restarts():
    for spares, rounds in ((1, 5), (0, 1)):
        for name, times in zip(("a kill", "a recycling"), _stalls(spares, rounds)):
            report(
                f"The step after {name}, spares={spares}, median and worst of {rounds}",
                f"{1e3 * statistics.median(times):.0f}, {1e3 * max(times):.0f} ms",
                f"{100 + 1e3 * RESET:.0f} ms" * spares,
            )
    for per_env in ("50MB", None):
        began = time.perf_counter()
        with vecenv.make(slow_env(), 4, memory=vecenv.MemoryPolicy(per_env=per_env)) as envs:
            envs.reset()
            ratio = (time.perf_counter() - began) / (START + RESET)
        report(
            f"The start of 4 envs over that of one, per_env={per_env}", f"{ratio:.2f}", "1.2" * bool(per_env)
        )
    for env, count in ((CARTPOLE, 64), (CHEETAH, 16)):
        report(
            f"{env} x{count}, snapshots' share of a worker's time",
            f"{_snapshot_share(env, count, 30):.2%}",
            "1%",
        )
