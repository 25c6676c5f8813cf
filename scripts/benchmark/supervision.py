"""What supervision costs, and how soon it acts."""

import contextlib
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import vecenv
from scripts.benchmark.measuring import CARTPOLE, MB, report, until
from vecenv.cli import stress
from vecenv.cli.target import load_target
from vecenv.testing import SimulatorEnv


def everyone(envs):
    keeper = psutil.Process(envs.workers[0].pid).parent().parent()
    return [keeper, *keeper.children(recursive=True)]


def starting():
    times, sizes = [], []
    for _ in range(5):
        began = time.perf_counter()
        with vecenv.make(CARTPOLE, 32, num_workers=32) as envs:
            envs.reset()
            envs.step(envs.sample_actions())
            times.append(time.perf_counter() - began)
            sizes.append(sum(process.memory_full_info().pss for process in everyone(envs)))
    report("32 CartPole workers, first batch", f"{statistics.median(times):.2f} s", "1.5 s")
    report("32 CartPole workers and supervisor, PSS", f"{max(sizes) / MB:.0f} MB", "250 MB")
    for label, policy in (("no limits", None), ("soft and hard limits", vecenv.MemoryPolicy("1GB", "2GB"))):
        with vecenv.make(CARTPOLE, 32, num_workers=32, memory=policy) as envs:
            envs.reset()
            processes = everyone(envs)

            def busy(processes=processes):
                return (
                    sum(int(Path(f"/proc/{p.pid}/schedstat").read_text().split()[0]) for p in processes) / 1e9
                )

            before = busy()
            time.sleep(20)
            report(f"32 idle workers with {label}, share of a core", f"{(busy() - before) / 20:.2%}", "2%")


def failures():
    noticed, replaced = [], []
    with vecenv.make(CARTPOLE, 8, restart=vecenv.RestartPolicy(1000)) as envs:
        envs.reset()
        for count in range(30):
            pid, actions = envs.workers[count % 8].pid, envs.sample_actions()
            began = time.perf_counter()
            os.kill(pid, signal.SIGKILL)
            noticed.append(until(lambda count=count: envs.stats()["restarts"] > count))
            envs.step(actions)
            replaced.append(time.perf_counter() - began)
            envs.step(actions)
    for name, times in (
        ("A worker's death is noticed", noticed),
        ("A CartPole worker is replaced", replaced),
    ):
        report(
            f"{name}, median and worst of 30",
            f"{1e3 * statistics.median(times):.0f}, {1e3 * max(times):.0f} ms",
            "100 ms",
        )
    times = []
    with vecenv.make(SimulatorEnv) as envs:
        envs.reset()
        for _ in range(5):
            os.kill(envs.get_attr("simulator_pid")[0], signal.SIGKILL)
            began = time.time()
            envs.step([0])
            times.append(envs.events[-1].time - began)
            envs.step([0])
    report("A dead simulator is reported, worst of 5", f"{max(times):.1f} s", "3 s")
    report(
        "All is gone after the trainer's SIGKILL, worst of 5",
        f"{max(_orphan_time() for _ in range(5)):.2f} s",
        "2 s",
    )
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "leak.yaml")
        for leak in (10_000, 1_000_000):
            config.write_text(
                f"factory: vecenv.testing:SimulatorEnv\nnum_envs: 1\nenv_kwargs: {{leak: {leak}}}"
            )
            found = stress.stress(load_target(str(config)), "2GB", 3.0, False)["growth_per_step"]
            report(
                f"stress's error on a planted leak of {leak:,} bytes a step",
                f"{found / leak - 1:+.1%}",
                "10%",
            )


def _orphan_time():
    program = (
        "import vecenv, vecenv.testing as t\n"
        "envs = vecenv.make(t.SimulatorEnv, 4, env_kwargs=dict(fault='hang', launch='session'), device=None)\n"
        "envs.reset(); envs.send([0] * 4); print(flush=True); envs.recv()"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as trainer:
        trainer.stdout.readline()
        tree = psutil.Process(trainer.pid).children(recursive=True)
        trainer.kill()
        return until(lambda: not any(map(_lives, tree)))


def _lives(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
