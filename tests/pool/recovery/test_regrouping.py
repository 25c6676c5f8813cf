"""The default number of workers."""

import os

import pytest

import vecenv
from tests.envs import Runner
from tests.support import kill, linux_only, zeros
from vecenv.settings import default_workers
from vecenv.system.trees import system
from vecenv.testing import BattleEnv, FaultyEnv, SimulatorEnv


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(system, "usable_cores", lambda: 2)


@pytest.mark.parametrize(
    ("cores", "counts"),
    [
        (1, [1, 8, 2, 2, 2, 2]),
        (2, [1, 8, 2, 2, 2, 2]),
        (16, [1, 8, 9, 16, 9, 16]),
        (128, [1, 8, 9, 16, 17, 128]),
    ],
)
def test_a_few_envs_get_a_process_each_and_more_follow_the_cores(monkeypatch, cores, counts):
    monkeypatch.setattr(system, "usable_cores", lambda: cores)
    assert [default_workers(envs) for envs in (1, 8, 9, 16, 17, 1024)] == counts


def test_plain_envs_share_workers_unless_a_limit_is_for_each(make):
    def use_shared_memory():
        from multiprocessing import resource_tracker

        resource_tracker.ensure_running()
        return FaultyEnv()

    for factory, memory, workers in [
        (FaultyEnv, None, 2),
        (use_shared_memory, None, 2),
        (FaultyEnv, "1GB", 9),
    ]:
        envs = make(factory, 9, memory=vecenv.MemoryPolicy(hard_limit=memory))
        envs.reset()
        assert len(envs.workers) == workers


class Eager(SimulatorEnv):
    def __init__(self, ctx):
        super().__init__(ctx=ctx)
        self._launch()


@pytest.mark.parametrize("factory", [Eager, SimulatorEnv], ids=["in the constructor", "in the first reset"])
def test_separate_simulators_get_a_process_each(make, transport, factory):
    envs = make(factory, 9, wrappers=[Runner], env_vars=lambda i: {"RANK": i}, seed=3, transport=transport)
    envs.set_attr("level", list(range(9)))
    assert envs.reset()[0][:, 0].tolist() == [FaultyEnv().reset(seed=3 + i)[0][0] for i in range(9)]
    assert [worker.env_ids for worker in envs.workers] == [(i,) for i in range(9)]
    assert not envs.events
    assert envs.get_attr("level") == tuple(range(9))
    assert envs.get_attr("resets") == (1,) * 9
    assert envs.call("run", lambda env: (os.environ["RANK"], env.ctx.restarts)) == tuple(
        (str(i), 0) for i in range(9)
    )
    envs.step(zeros(9))
    kill(envs.workers[1].pid)
    assert envs.step(zeros(9))[4]["crashed"].tolist() == [i == 1 for i in range(9)]
    assert envs.events[0].step == 1


def test_so_do_smac_like_games(make_multi):
    envs = make_multi(BattleEnv, 9)
    envs.reset()
    assert len(set(envs.get_attr("game_pid"))) == len(envs.workers) == 9


def test_a_given_number_or_a_call_that_would_be_lost_keeps_them_together(make):
    given, called = make(SimulatorEnv, 9, num_workers=2), make(SimulatorEnv, 9, wrappers=[Runner])
    called.call("run", lambda env: setattr(env, "mark", 1))
    for envs in (given, called):
        envs.reset()
        assert len(envs.workers) == 2
    assert called.get_attr("mark") == (1,) * 9


@linux_only
def test_simulators_that_do_not_fit_are_still_refused_in_time(make):
    with pytest.raises(vecenv.InsufficientMemoryError) as caught:
        make(
            SimulatorEnv, 9, env_kwargs={"memory": "200MB"}, memory=vecenv.MemoryPolicy(total_limit="900MB")
        ).reset()
    assert 2 <= caught.value.fits <= 4
