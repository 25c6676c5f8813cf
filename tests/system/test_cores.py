"""Which cores workers keep to."""

import os

from tests.envs import Runner
from tests.support import linux_only, python_env, run_python, zeros
from vecenv.system import cgroups
from vecenv.testing import FaultyEnv


@linux_only
def test_under_a_cpu_quota_on_a_large_host_no_worker_is_moved(make, monkeypatch):
    def watch_moves(env):
        env.moves = []
        os.sched_setaffinity = lambda pid, cores: env.moves.append(cores)

    monkeypatch.setattr(cgroups, "cpu_quota", lambda folders: 4)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(128)))
    envs = make(FaultyEnv, 64, wrappers=[Runner])
    firsts = [worker.env_ids[0] for worker in envs.workers]
    envs.call("run", watch_moves, env_ids=firsts)
    envs.reset()
    for _ in range(500):
        envs.step(zeros(64))
    assert envs.get_attr("moves", firsts) == ([],) * 4


@linux_only
def test_the_fallback_counts_only_the_cores_that_it_may_use():
    program = """
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        from vecenv.system.trees import system
        print(system.__name__, system.usable_cores())
    """
    assert run_python(program, env=python_env(VECENV_PORTABLE="1")).stdout == "vecenv.system.portable 1\n"
