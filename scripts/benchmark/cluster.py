"""Workers on Ray nodes, inside a network namespace."""

import contextlib
import subprocess
import sys
import time

import gymnasium
import numpy as np
import torch

import vecenv
from scripts import ray_sandbox
from scripts.benchmark.in_workers import policy_for
from scripts.benchmark.measuring import CHEETAH, PONG, compare, ours, report, until
from vecenv.cli import contenders
from vecenv.testing import FaultyEnv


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


def inside_namespace():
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

        until(lambda: sum(node["Alive"] for node in ray.nodes()) == 3)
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
        _rollouts_in_workers(placement)


def _rollouts_in_workers(placement):
    """The trainer's processor time, in all its threads, split into a part for each step and one for each command."""
    policy = policy_for(CHEETAH)
    costs = {}
    with vecenv.make(CHEETAH, 32, num_workers=2, cluster=placement) as envs:
        envs.reset(seed=0)
        envs.rollout(policy, 128, where="workers")
        for steps, count in [(16, 8), (128, 3), (512, 1)] * 5:
            began = time.process_time()
            for _ in range(count):
                envs.rollout(policy, steps, where="workers")
            costs.setdefault(steps, []).append((time.process_time() - began) / count)
    for steps, seconds in costs.items():
        cost = f"{1e3 * np.median(seconds):.1f} ms, {1e6 * np.median(seconds) / (32 * steps):.1f} us"
        report(f"{CHEETAH} x32 on two nodes, {steps} steps: trainer CPU, and for each", cost, "3 us")
