"""The main job: 64 envs in worker processes, as tensors, and a worker killed halfway."""

import psutil

import vecenv

with vecenv.make("CartPole-v1", 64, seed=0) as envs:
    obs, info = envs.reset()
    print(
        f"{envs.num_envs} envs in {len(envs.workers)} workers give {obs.dtype} batches of {tuple(obs.shape)}"
    )
    for step in range(2000):
        if step == 1000:
            victim = envs.workers[1]
            print(f"Step {step}: killing worker {victim.index} (pid {victim.pid})", flush=True)
            psutil.Process(victim.pid).kill()
        obs, reward, terminated, truncated, info = envs.step(envs.sample_actions())
        if crashed := info["crashed"].nonzero().flatten().tolist():
            print(
                f"Step {step}: envs {crashed[0]} to {crashed[-1]} were truncated and rebuilt; the rest played on"
            )
    stats = envs.stats()
    print(
        f"{stats['steps']:,} steps at {stats['steps_per_second']:,.0f} a second, {stats['restarts']} restart"
    )
