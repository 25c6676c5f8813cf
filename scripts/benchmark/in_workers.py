"""Rollouts with the policy in the workers, beside a bare loop that does the same, EnvPool and TorchRL."""

import contextlib
import functools
import importlib.util
import itertools
import time

import gymnasium
import numpy as np
import torch
from torch import nn

import vecenv
from scripts.benchmark.bare import FORK, shared_array
from scripts.benchmark.measuring import CARTPOLE, CHEETAH, compare, report
from vecenv.cli import contenders

STEPS, WORKERS = 128, 2
HOPPER, FRAMES = "Hopper-v5", "Pong"
ROUNDS, SECONDS = 9, 0.3


def factory_for(name):
    """A function that workers get by value."""
    wants_frames = name == FRAMES

    def factory():

        if not wants_frames:
            return gymnasium.make(name)
        screens = gymnasium.make("ale_py:ALE/Pong-v5", frameskip=1)
        return gymnasium.wrappers.FrameStackObservation(gymnasium.wrappers.AtariPreprocessing(screens, 0), 4)

    return factory


def spaces_of(name):
    with factory_for(name)() as env:
        return env.observation_space, env.action_space


def policy_for(name):
    """Two layers of 256, or for frames the network of DQN. It samples its actions."""
    seen, choices = spaces_of(name)
    is_discrete = not choices.shape
    outputs = int(choices.n) if is_discrete else choices.shape[0]
    if name == FRAMES:
        convolutions = [nn.Conv2d(*sizes) for sizes in ((4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3))]
        layers = [part for layer in convolutions for part in (layer, nn.ReLU())]
        layers += [nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, outputs)]
    else:
        layers = [
            nn.Linear(seen.shape[0], 256),
            nn.Tanh(),
            nn.Linear(256, 256),
            nn.Tanh(),
            nn.Linear(256, outputs),
        ]
    network = nn.Sequential(*layers).requires_grad_(False)

    def policy(obs):
        scores = network(obs.float())
        scores = scores + torch.randn_like(scores)
        return scores.argmax(1) if is_discrete else scores.tanh()

    return policy


def _meter(fill, count):
    fill()
    return contenders.timed(lambda _: fill(), [None], count * STEPS, warm_up=False)


def _play_alone(name, columns, tables, policy, pipe):
    torch.set_num_threads(1)
    obs, actions, outcomes = (table[:, columns] for table in tables)
    envs = [factory_for(name)() for _ in range(obs.shape[1])]
    latest = np.array([env.reset(seed=columns.start + i)[0] for i, env in enumerate(envs)], obs.dtype)
    while pipe.recv():
        for step in range(STEPS):
            obs[step] = latest
            actions[step] = chosen = policy(torch.from_numpy(latest)).numpy()
            results = outcomes[step]
            for i, env in enumerate(envs):
                result = env.step(chosen[i])
                results[i] = result[1:4]
                latest[i] = env.reset()[0] if result[2] or result[3] else result[0]
        pipe.send(True)


@contextlib.contextmanager
def bare(name, count):
    """No checks, infos, successors, replay or supervision, and the same weights throughout."""
    seen, choices = spaces_of(name)
    kinds = (seen.shape, np.float32 if seen.dtype.kind == "f" else seen.dtype), (choices.shape, choices.dtype)
    tables = [shared_array((STEPS, count, *shape), dtype) for shape, dtype in (*kinds, ((3,), np.float32))]
    pipes = [FORK.Pipe() for _ in range(WORKERS)]
    policy = policy_for(name)
    each = count // WORKERS
    processes = [
        FORK.Process(target=_play_alone, args=(name, slice(i * each, (i + 1) * each), tables, policy, theirs))
        for i, (_, theirs) in enumerate(pipes)
    ]

    def fill():
        for pipe, _ in pipes:
            pipe.send(True)
        for pipe, _ in pipes:
            pipe.recv()

    try:
        for process in processes:
            process.start()
        yield _meter(fill, count)
    finally:
        for process in processes:
            process.kill()
            process.join()


@contextlib.contextmanager
def ours(name, count, where="workers", **options):
    with vecenv.make(factory_for(name), count, **{"num_workers": WORKERS, **options}) as envs:
        envs.reset(seed=0)
        yield _meter(functools.partial(envs.rollout, policy_for(name), STEPS, where=where), count)


@contextlib.contextmanager
def env_pool(name, count, batch_size):
    import envpool

    policy = policy_for(name)
    with contextlib.closing(envpool.make_gymnasium(name, num_envs=count, batch_size=batch_size)) as envs:
        envs.async_reset()

        def step(_):
            obs, *_, info = envs.recv()
            envs.send(policy(torch.from_numpy(obs)).numpy(), info["env_id"])

        yield contenders.timed(step, [None], batch_size)


@contextlib.contextmanager
def torch_rl(name, count):
    from tensordict.nn import TensorDictModule
    from torchrl.collectors import MultiSyncCollector
    from torchrl.envs import GymWrapper, SerialEnv

    factory = factory_for(name)

    def build():
        return SerialEnv(count // WORKERS, lambda: GymWrapper(factory(), categorical_action_encoding=True))

    policy = TensorDictModule(policy_for(name), in_keys=["observation"], out_keys=["action"])
    collector = MultiSyncCollector([build] * WORKERS, policy, frames_per_batch=count * STEPS, total_frames=-1)
    try:
        yield _meter(functools.partial(next, iter(collector)), count)
    finally:
        collector.shutdown()


def _overlap(name, count):
    """`collect` over `rollout`, with a learner that leaves the processor for as long as a rollout takes."""
    policy = policy_for(name)
    ratios = []
    with vecenv.make(factory_for(name), count, num_workers=WORKERS) as envs:
        envs.reset(seed=0)
        one_by_one = (envs.rollout(policy, STEPS, where="workers") for _ in itertools.count())
        next(one_by_one)

        def seconds_for(batches, learning):
            began = time.perf_counter()
            for _ in range(3):
                time.sleep(learning)
                next(batches)
            return (time.perf_counter() - began) / 3

        for _ in range(5):
            learning = seconds_for(one_by_one, 0)
            in_turn = seconds_for(one_by_one, learning)
            with contextlib.closing(envs.collect(policy, STEPS)) as batches:
                next(batches)
                ratios.append(in_turn / seconds_for(batches, learning))
            envs.reset()
    return np.median(ratios)


def in_workers():
    torch.set_num_threads(1)  # a fork must find no team of threads, and this is EnvPool's best too
    workloads = [(CARTPOLE, 64, "0.85", "2"), (CHEETAH, 32, "0.92", "2"), (HOPPER, 16, "0.92", "2")]
    if importlib.util.find_spec("cv2"):
        workloads.append((FRAMES, 8, "0.92", "1.2"))
    else:
        report("Pong", "skipped", "needs opencv-python-headless")
    for name, count, of_bare, of_torch_rl in workloads:
        field = {
            "bare": bare(name, count),
            "ours": ours(name, count),
            "trainer": ours(name, count, "trainer"),
        }
        targets = {"bare": of_bare, "trainer": ""}
        if name == FRAMES:
            field["a worker for each env"] = ours(name, count, num_workers="auto")
        for size in (count, count // 2, count // 4) if name == CHEETAH else ():
            field[f"EnvPool, batches of {size}"] = env_pool(name, count, size)
        ratio = compare(field, ROUNDS, SECONDS)
        for other in field.keys() - {"ours"}:
            target = targets.get(other, "1.15" if "EnvPool" in other else "")
            report(f"{name} x{count}, in the workers over {other}", f"{ratio('ours', other):.2f}", target)
        ratio = compare({"ours": ours(name, count), "TorchRL": torch_rl(name, count)}, 3, SECONDS)
        report(
            f"{name} x{count}, in the workers over TorchRL", f"{ratio('ours', 'TorchRL'):.2f}", of_torch_rl
        )
    report(f"{CHEETAH} x32, collect over rollout, with a learner", f"{_overlap(CHEETAH, 32):.2f}", "1.8")
