"""The main job, twice: 64 envs in worker processes, as tensors. The second time a worker is killed halfway."""

import psutil
import torch

import vecenv


def run(kill_at=None):
    observations = []
    with vecenv.make("CartPole-v1", 64, seed=0) as envs:
        obs, _ = envs.reset()
        print(
            f"{envs.num_envs} envs in {len(envs.workers)} workers give {obs.dtype} batches of {tuple(obs.shape)}"
        )
        for step in range(2000):
            if step == kill_at:
                victim = envs.workers[1]
                print(f"Step {step}: killing worker {victim.index} (pid {victim.pid})", flush=True)
                psutil.Process(victim.pid).kill()
            observations.append(envs.step(envs.sample_actions())[0])
        stats = envs.stats()
    print(
        f"{stats['steps']:,} steps at {stats['steps_per_second']:,.0f} a second, {stats['restarts']} restart(s), "
        f"{stats['resumed']} episodes resumed\n"
    )
    return torch.stack(observations)


is_equal = run().equal(run(kill_at=1000))
print("The two runs are equal, bit for bit." if is_equal else "The two runs differ.")
