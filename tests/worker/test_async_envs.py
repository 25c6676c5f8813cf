"""Envs whose `reset` and `step` are `async def`."""

import asyncio
import subprocess
import sys

import gymnasium
import numpy as np
import pytest

import vecenv
from tests.support import assert_same, is_alive, kill, kinds, linux_only, zeros
from tests.vector.rollout.policies import assert_same_rollouts
from tests.vector.rollout.quests import AsyncQuest, Quest, assert_plain, choose, mixed_tasks
from vecenv import RestartPolicy, Task, Timeouts

gymnasium.register("AsyncQuest-v0", AsyncQuest, max_episode_steps=6)
gymnasium.register("Quest-v0", Quest, max_episode_steps=6)


@pytest.mark.parametrize("num_workers", [0, 1, 2])
def test_under_plain_wrappers_they_equal_plain_envs(make, transport, mode, num_workers):
    options = {"wrappers": [gymnasium.wrappers.NormalizeReward], "seed": 0, "autoreset_mode": mode}
    envs = make("AsyncQuest-v0", 4, num_workers=num_workers, transport=transport, **options)
    twin = make("Quest-v0", 4, num_workers=1, **options)
    assert_same(envs.reset(), twin.reset())
    for step in range(30):
        if step == 15 and num_workers:
            kill(envs.workers[0].pid)
        results = envs.step([step % 5] * 4)
        assert_same(results, twin.step([step % 5] * 4))
        if mode == "disabled" and (ended := results[2] | results[3]).any():
            assert_same(*(pool.reset(options={"reset_mask": ended}) for pool in (envs, twin)))
    assert envs.call("double", 4) == (8,) * 4
    for where in ("trainer", "workers") * (mode != "disabled"):
        assert_same_rollouts(*(pool.rollout(choose, 12, where=where) for pool in (envs, twin)))


class Meeting(AsyncQuest):
    """No reset, step or close ends before all three envs of the process are in one."""

    arrivals = 0

    async def meet(self):
        Meeting.arrivals += 1
        complete = -(-Meeting.arrivals // 3) * 3
        while Meeting.arrivals < complete:
            await asyncio.sleep(0.001)

    async def reset(self, *, seed=None, options=None):
        await self.meet()
        return await super().reset(seed=seed, options={"length": 3})

    async def step(self, action):
        await self.meet()
        return await super().step(action)

    async def close(self):
        await self.meet()
        print("all have closed")


def test_those_of_one_worker_wait_at_the_same_time(make, transport, capfd):
    envs = make(Meeting, 3, num_workers=1, transport=transport, timeouts=Timeouts(step=10, reset=10))
    envs.reset()
    for _ in range(4):
        envs.step(zeros(3))
    envs.rollout(choose, 7, where="workers")
    assert not envs.events
    kill(envs.workers[0].pid)
    envs.step(zeros(3))
    assert envs.stats()["resumed"] == 3
    envs.close()
    assert capfd.readouterr().out.count("all have closed") == 3


def test_one_that_passes_its_deadline_holds_up_and_cuts_no_other(make, transport):
    options = {"num_workers": 1, "env_kwargs": {"replayable": False}, "timeouts": Timeouts(step=1)}
    envs = make(AsyncQuest, 3, transport=transport, **options)
    pid = envs.workers[0].pid
    envs.set_reset_options({"length": 99})
    envs.set_reset_options({"fault": "stall", "at": 1}, env_ids=[1])
    envs.reset()
    for count in (1, 2):
        envs.send(zeros(3))
        obs, *_, env_ids = envs.recv(batch_size=2)
        assert sorted(env_ids) == [0, 2]
        assert obs[:, 1].tolist() == [count, count]
        assert envs.recv()[4]["crashed"].tolist() == [True]
    assert envs.workers[0].pid == pid
    assert [(event.kind, event.env_ids) for event in envs.events] == [("timeout", (1,))] * 2
    assert "its step timeout of 1 s" in envs.events[0].message
    assert "Event().wait()" in envs.events[0].traceback


def test_one_that_blocks_the_loop_is_named_and_the_others_are_resumed(make):
    envs = make(AsyncQuest, 3, num_workers=1, timeouts=Timeouts(step=1))
    envs.reset(options=[{"length": 9}, {"length": 9, "fault": "hang", "at": 1}, {"length": 9}])
    assert envs.step(zeros(3))[4]["crashed"].tolist() == [False, True, False]
    assert envs.events[0].message.startswith("Env 1 ")


@pytest.mark.parametrize("replayable", [True, False])
def test_they_play_tasks_through_stalls_and_exceptions(make, transport, way, tmp_path, replayable):
    policy, options = way
    tasks = mixed_tasks(60)
    tasks[10] = Task(10, {"length": 9, "fault": "stall", "at": 4})
    tasks[20] = Task(20, {"length": 9, "fault": "raise", "at": 4, "once": str(tmp_path / "once")})
    settings = {
        "env_kwargs": {"replayable": replayable},
        "timeouts": Timeouts(step=1),
        "transport": transport,
    }
    envs = make(AsyncQuest, 8, num_workers=1, **settings)
    assert_plain(envs.play(policy, tasks, record=True, **options), tasks, policy, crashed=[10])
    assert kinds(envs).count("exit") == 0


@linux_only
def test_a_rebuild_ends_only_the_processes_of_its_own_env(make):
    class Sandboxed(AsyncQuest):
        async def reset(self, **options):
            await asyncio.sleep(0.01)
            self.child = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)
            await asyncio.sleep(0.05)
            return await super().reset(**options)

        def pid(self):
            return self.child.pid

    envs = make(Sandboxed, 2, num_workers=1, restart=RestartPolicy(replay=False))
    envs.reset(options=[{"length": 9, "fault": "raise", "at": 1}, {"length": 9}])
    pids = envs.call("pid")
    envs.step(zeros(2))
    assert list(map(is_alive, pids)) == [False, True]


def test_with_no_workers_they_run_inside_the_callers_own_loop_and_raise_as_others_do(make):
    async def main():
        envs = make(AsyncQuest, 2, num_workers=0)
        assert envs.reset(seed=0)[0].dtype == np.float32
        with pytest.raises(vecenv.EnvError, match="no such option"):
            envs.reset(options={"other": 1})
        await asyncio.sleep(0)

    asyncio.run(main())


def test_a_crash_file_replays_one(make, tmp_path):
    envs = make(AsyncQuest, log_dir=tmp_path)
    envs.reset(options={"length": 9, "fault": "raise", "at": 1})
    envs.step([0])
    with pytest.raises(RuntimeError, match="a planted failure"):
        vecenv.replay(tmp_path / envs.events[0].crash_file, AsyncQuest)
