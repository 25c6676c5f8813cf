"""Envs that mostly wait get more workers than cores, and lose nothing by it."""

import os
import time

import gymnasium
import pytest

import vecenv
from tests.pool.recovery.test_regrouping import two_cores  # noqa: F401
from tests.support import assert_same, kill, linux_only, zeros
from tests.vector.rollout.policies import assert_same_rollouts
from tests.vector.rollout.quests import AsyncQuest, Quest, assert_plain, choose, strike
from vecenv import RestartPolicy
from vecenv.testing import FaultyEnv

WAITING = {"wait": 0.05}


def shares(envs):
    return sorted(worker.env_ids for worker in envs.workers)


ALONE = [(env,) for env in range(10)]


class SlowReset(gymnasium.Wrapper):
    def reset(self, **options):
        time.sleep(0.05)
        return self.env.reset(**options)


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("wrappers", [[], [SlowReset]], ids=["in steps", "in resets"])
def test_each_gets_a_worker_and_the_rows_stay_the_same(make, transport, mode, replay, wrappers):
    options = {"autoreset_mode": mode, "restart": RestartPolicy(replay=replay), "seed": 0}
    envs = make(Quest, 10, env_kwargs=WAITING, wrappers=wrappers, transport=transport, **options)
    twin = make(Quest, 10, num_workers=0, **options)
    for pool in (envs, twin):
        pool.set_attr("bonus", list(range(10)))
        pool.set_reset_options({"length": 3})
    assert_same(envs.reset(), twin.reset())
    for step in range(3 if mode == "disabled" else 6):
        assert_same(envs.step([step % 5] * 10), twin.step([step % 5] * 10))
        assert shares(envs) == ALONE
    assert not envs.events
    envs.reset()
    kill(envs.workers[5].pid)
    envs.step(zeros(10))
    assert [event.env_ids for event in envs.events] == [envs.workers[5].env_ids]
    assert envs.stats()["resumed"] == replay


def test_envs_with_no_seed_that_are_not_replayed_move_too(make):
    envs = make(FaultyEnv, 10, env_kwargs={"step_time": 0.05})
    keys = envs.reset()[0][:, 0].tolist()
    assert envs.step(zeros(10))[0][:, :2].tolist() == [[key, 1] for key in keys]
    assert shares(envs) == ALONE


def test_neither_a_time_stamp_nor_a_costly_first_step_keeps_them_together(make):
    class Lazy(Quest):
        def reset(self, **options):
            self.began = time.perf_counter()
            return super().reset(**options)

        def step(self, action):
            while time.process_time() < float(os.environ.setdefault("UNTIL", str(time.process_time() + 0.5))):
                pass
            return super().step(action)

    envs, twin = make(Lazy, 10, env_kwargs=WAITING, seed=0), make(Quest, 10, num_workers=0, seed=0)
    assert_same(envs.reset(), twin.reset())
    assert_same(envs.step(zeros(10)), twin.step(zeros(10)))
    assert shares(envs) == [(0, 1), (2,), (3,), (4,), (5, 6), (7,), (8,), (9,)]


def test_they_move_in_a_rollout(make):
    envs, twin = make(Quest, 10, env_kwargs=WAITING, seed=0), make(Quest, 10, num_workers=0, seed=0)
    assert_same(envs.reset(), twin.reset())
    assert_same_rollouts(envs.rollout(choose, 4, batch_size=3), twin.rollout(choose, 4))
    assert shares(envs) == ALONE
    assert_same_rollouts(envs.rollout(choose, 4, where="workers"), twin.rollout(choose, 4))


def test_they_move_in_play(make, way):
    policy, options = way
    envs = make(Quest, 10, env_kwargs={"wait": 0.02})
    assert_plain(envs.play(policy, range(14), record=True, **options), range(14), policy)
    assert shares(envs) == ALONE


class Unrepeatable(gymnasium.Wrapper):
    def reset(self, **options):
        return self.env.reset(**options)[0], {"session": os.urandom(8).hex()}


@pytest.mark.parametrize("obstacle", ["differs", "raise", "segfault"])
def test_if_a_new_instance_is_of_no_use_the_old_ones_go_on(make, caplog, tmp_path, obstacle):
    def factory(ctx):
        if obstacle != "differs" and (tmp_path / str(ctx.index)).exists():
            strike(obstacle)
        (tmp_path / str(ctx.index)).touch()
        return Unrepeatable(Quest(**WAITING)) if obstacle == "differs" else Quest(**WAITING)

    envs, twin = make(factory, 10, seed=0), make(Quest, 10, num_workers=0, seed=0)
    assert_same(envs.reset()[0], twin.reset()[0])
    for _ in range(2):
        assert_same(envs.step(zeros(10))[:4], twin.step(zeros(10))[:4])
    assert len(envs.workers) == 2
    assert not envs.events
    assert caplog.text.count("pass num_workers=num_envs") == 1


def test_a_kill_of_the_old_worker_in_the_middle_costs_nothing(make, tmp_path):
    def factory(ctx):
        first = tmp_path / str(ctx.index)
        if ctx.index == 2 and first.exists() and not ctx.restarts:
            kill(int(first.read_text()))
        first.write_text(str(os.getpid()))
        return Quest(**WAITING)

    envs, twin = make(factory, 10, seed=0), make(Quest, 10, num_workers=0, seed=0)
    assert_same(envs.reset(), twin.reset())
    for _ in range(3):
        assert_same(envs.step(zeros(10)), twin.step(zeros(10)))
    assert len(envs.events) == 1


@linux_only
def test_they_get_only_as_many_workers_as_fit(make):
    memory = vecenv.MemoryPolicy(total_limit="400MB")
    envs = make(FaultyEnv, 64, env_kwargs={"step_time": 0.01}, memory=memory)
    envs.reset()
    assert envs.step(zeros(64))[0][:, 1].tolist() == [1] * 64
    assert 2 < len(envs.workers) < 64
    assert sum(worker.memory for worker in envs.workers) < 400e6
    assert [env for share in shares(envs) for env in share] == list(range(64))


def test_envs_that_compute_or_are_async_or_have_a_given_number_stay(make):
    class Computes(gymnasium.Wrapper):
        def step(self, action):
            until = time.process_time() + 0.01
            while time.process_time() < until:
                pass
            return self.env.step(action)

    for envs in (
        make(Quest, 10, wrappers=[Computes]),
        make(AsyncQuest, 10, env_kwargs=WAITING),
        make(Quest, 10, env_kwargs={"wait": 0.01}, num_workers=2),
    ):
        envs.reset()
        envs.step(zeros(10))
        envs.step(zeros(10))
        assert len(envs.workers) == 2
