"""The figures in the docs: python -m scripts.benchmark [SECTION ...]

It prints each figure beside its target, and draws docs/performance.png.
"""

import argparse
import contextlib
import functools
import itertools
import logging
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import torch
from torch import nn

import vecenv
from scripts import ray_sandbox
from vecenv.cli import bench, contenders, plots, stress
from vecenv.cli.target import load_target
from vecenv.testing import FaultyEnv, SimulatorEnv

CARTPOLE, CHEETAH, PONG = "CartPole-v1", "HalfCheetah-v5", "ale_py:ALE/Pong-v5"
WORKLOADS = [(CARTPOLE, 8, 0.40), (CARTPOLE, 64, 0.65), (CHEETAH, 16, 0.70), (PONG, 8, 0.85)]
# Short rounds, since the machine's speed drifts within seconds.
ROUNDS, SECONDS = 15, 0.25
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


def speed():
    reports = []
    for env, count, floor in WORKLOADS:
        reports.append(
            bench.bench(load_target(env, num_envs=count, num_workers="2"), ROUNDS, SECONDS, "all", False)
        )
        results = {result["name"]: result for result in reports[-1]["results"]}
        for name, result in results.items():
            share = f"{result['steps_per_second']:,.0f}/s {result['share']:.2f}"
            report(f"{env} x{count}, {name}", share, f"{floor:.2f}" * (name == "vecenv"))
        for peer in ("Gymnasium AsyncVectorEnv", "Gymnasium SyncVectorEnv"):
            ratio = statistics.median(
                a / b for a, b in zip(results["vecenv"]["rates"], results[peer]["rates"])
            )
            report(f"{env} x{count}, vecenv over {peer}", f"{ratio:.2f}")
    plots.bench(reports, Path("docs/performance.png"))


def agents():
    target = load_target("mpe2.simple_spread_v4:parallel_env", num_envs=16, num_workers="2")
    share = bench.bench(target, ROUNDS, SECONDS, "none", False)["results"][1]["share"]
    report("simple_spread x16, share of the limit", f"{share:.2f}", "0.75")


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


def _until(condition):
    began = time.perf_counter()
    while not condition():
        time.sleep(0.0005)
    return time.perf_counter() - began


def failures():
    noticed, replaced = [], []
    with vecenv.make(CARTPOLE, 8, restart=vecenv.RestartPolicy(1000)) as envs:
        envs.reset()
        for count in range(30):
            pid, actions = envs.workers[count % 8].pid, envs.sample_actions()
            began = time.perf_counter()
            os.kill(pid, signal.SIGKILL)
            noticed.append(_until(lambda count=count: len(envs.events) > count))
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
        return _until(lambda: not any(map(_lives, tree)))


def _lives(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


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


def neighbours():
    for env, count, _ in WORKLOADS[1:]:
        settings = {workers: ours(env, count, num_workers=workers) for workers in ("auto", 1, 2, 4, 8)}
        ratio = compare({**settings, "busy": _beside_a_busy_process(ours(env, count, num_workers=2))}, 9, 0.5)
        report(
            f"{env} x{count}, default num_workers over the best",
            f"{min(ratio('auto', n) for n in settings):.2f}",
            "0.8",
        )
        report(f"{env} x{count}, beside a busy process over alone", f"{ratio('busy', 2):.2f}")


def first_ready():
    delays = [0.01] * 7 + [0.2]
    with vecenv.make(FaultyEnv, env_kwargs=[{"step_time": delay} for delay in delays]) as envs:
        envs.reset()
        envs.send(np.zeros(8, int))
        served, began = Counter(), time.perf_counter()
        while (elapsed := time.perf_counter() - began) < 6:
            env_ids = envs.recv(batch_size=1)[5]
            served[env_ids[0]] += 1
            envs.send([0], env_ids)
    shares = [served[env] * delay / elapsed for env, delay in enumerate(delays)]
    report(
        "First-ready, share of the ideal rate",
        f"{served.total() / elapsed / sum(1 / d for d in delays):.2f}",
        "0.9",
    )
    report("First-ready, the worst-served env's share of its own", f"{min(shares):.2f}")


def growth():
    sizes = [(64, 8), (640, 8), (640, 80)]
    ratio = compare({size: ours(CARTPOLE, size[0], num_workers=size[1]) for size in sizes})
    for count, workers in sizes:
        with vecenv.make(CARTPOLE, count, num_workers=workers) as envs:
            envs.reset()
            each = sum(worker.memory for worker in envs.workers) / count
        cost = ratio(sizes[0], (count, workers))
        report(
            f"CartPole x{count} in {workers} workers: relative step time, MB an env",
            f"{cost:.2f}, {each / MB:.2f}",
        )


@contextlib.contextmanager
def _ray_actors(env, count):
    """The usual way with Ray: one actor for each worker, and one call for each step."""
    import ray

    @ray.remote(num_cpus=1, scheduling_strategy="SPREAD")
    class Stepper:
        def __init__(self):
            self.envs = gymnasium.vector.SyncVectorEnv(
                [lambda: gymnasium.make(env)] * (count // 2), autoreset_mode="SameStep"
            )
            self.envs.reset()

        def step(self, actions):
            return self.envs.step(actions)

    def step(halves):
        results = ray.get([actor.step.remote(half) for actor, half in zip(actors, halves)])
        return [torch.from_numpy(np.concatenate(field)) for field in list(zip(*results))[:4]]

    actors, space = [Stepper.remote() for _ in range(2)], gymnasium.make(env).action_space
    batches = [[np.array([space.sample() for _ in range(count // 2)]) for _ in actors] for _ in range(61)]
    step(batches[0])
    yield contenders.timed(step, batches, count)
    for actor in actors:
        ray.kill(actor)


def cluster():
    command = ray_sandbox.isolated([sys.executable, "-m", "scripts.benchmark", "--inside-namespace"])
    if command is None:
        report("Cluster", "skipped", "needs network namespaces")
    else:
        subprocess.run(command, check=True)


def _cluster_inside_namespace():
    with ray_sandbox.head():
        nodes, placement = [ray_sandbox.Node(4) for _ in range(4)], vecenv.RayCluster(ray_sandbox.ADDRESS)
        for harm in ("freeze", "unplug"):
            with vecenv.make(FaultyEnv, 4, cluster=placement) as envs:
                envs.reset()
                getattr(node := next(n for n in nodes if n.host == envs.workers[0].host), harm)()
                began = time.time()
                envs.step(np.zeros(4, int))
                report(f"A node's loss ({harm}) is noticed", f"{envs.events[0].time - began:.1f} s", "10 s")
            node.kill()
            nodes.remove(node)
        import ray

        _until(lambda: sum(node["Alive"] for node in ray.nodes()) == 3)
        for env, count, target in ((CHEETAH, 16, "2"), (PONG, 8, "1")):
            with ours(env, count, num_workers=2, cluster=placement) as meter:
                ratio = compare({"vecenv": contextlib.nullcontext(meter), "Ray": _ray_actors(env, count)})
                report(
                    f"{env} x{count} on two nodes, over Ray actor calls",
                    f"{ratio('vecenv', 'Ray'):.2f}",
                    target,
                )
                cpu, began = time.process_time(), time.perf_counter()
                rate = meter(3.0)
                cost = (time.process_time() - cpu) / (time.perf_counter() - began) / rate
                report(
                    f"{env} x{count} on two nodes: rate, trainer CPU an env step",
                    f"{rate:,.0f}/s, {1e6 * cost:.0f} us",
                )


SECTIONS = {
    f.__name__: f
    for f in (speed, agents, starting, failures, policies, neighbours, first_ready, growth, cluster)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--inside-namespace", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    logging.getLogger("vecenv").setLevel(logging.ERROR)
    if arguments.inside_namespace:
        _cluster_inside_namespace()
    else:
        for name in arguments.sections or SECTIONS:
            SECTIONS[name]()
