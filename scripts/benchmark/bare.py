"""The least that a lock-step pool can do: no checks, no infos and no supervision."""

import contextlib
import mmap
import multiprocessing
import os

import gymnasium
import numpy as np
import torch

from vecenv.cli import contenders

FORK = multiprocessing.get_context("fork")
_LINE = 8  # words in a cache line


def shared_array(shape, dtype):
    return np.ndarray(shape, dtype, mmap.mmap(-1, max(1, int(np.prod(shape)) * np.dtype(dtype).itemsize)))


def _serve(name, env_ids, obs, outcomes, actions, order, answer, resume):
    envs = {index: gymnasium.make(name) for index in env_ids}
    for index, env in envs.items():
        env.reset(seed=index)
    seen = 0
    while resume.acquire():
        while (turn := order[0]) >= 0:
            if turn == seen:
                os.sched_yield()
                continue
            for index, env in envs.items():
                result = env.step(actions[index])
                outcomes[index] = result[1:4]
                obs[index] = env.reset()[0] if result[2] or result[3] else result[0]
            answer[0] = seen = turn
        answer[0] = turn


@contextlib.contextmanager
def bare_loop(name, count, workers):
    """A meter. Its workers spin while it measures, and sleep in between."""
    with gymnasium.make(name) as env:
        seen, space = env.observation_space, env.action_space
    obs = shared_array((count, *seen.shape), np.float32 if seen.dtype.kind == "f" else seen.dtype)
    outcomes, actions = shared_array((count, 3), np.float32), shared_array((count, *space.shape), space.dtype)
    order, *answers = [line.data for line in shared_array((1 + workers, _LINE), np.int64)]
    tensors = [torch.from_numpy(array) for array in (obs, outcomes, actions)]
    resumes, processes, turns = [FORK.Semaphore(0) for _ in answers], [], 0

    def command(word):
        order[0] = word
        for answer in answers:
            while answer[0] != word:
                os.sched_yield()

    def step(batch):
        nonlocal turns
        tensors[2].copy_(batch)
        command(turns := turns + 1)
        return tensors[0].clone(), tensors[1].clone()

    batches = [torch.from_numpy(np.array([space.sample() for _ in range(count)])) for _ in range(61)]
    timed = contenders.timed(step, batches, count)

    def meter(seconds):
        nonlocal turns
        order[0] = turns = turns + 1
        for resume in resumes:
            resume.release()
        command(turns)
        try:
            return timed(seconds)
        finally:
            command(-1)

    try:
        for env_ids, answer, resume in zip(np.array_split(range(count), workers), answers, resumes):
            arguments = name, env_ids.tolist(), obs, outcomes, actions, order, answer, resume
            processes.append(FORK.Process(target=_serve, args=arguments))
            processes[-1].start()
        yield meter
    finally:
        for process in processes:
            process.kill()
            process.join()
