"""Resetting some envs while others are stepping."""

import numpy as np
import pytest

from tests.support import zeros
from vecenv.pool.waiting.strategies import SLEEP
from vecenv.testing import FaultyEnv

FIRST = {"reset_mask": np.array([True, False])}


def with_a_step_held(make, length, **options):
    envs = make(FaultyEnv, 2, env_kwargs={"episode_length": length}, **options)
    envs.reset(seed=0)
    envs.send([2], [1])
    obs, info = envs.reset(options=FIRST)
    assert obs[0, [1, 3]].tolist() == [0, 2]
    assert info == {}
    return envs, obs


def test_another_envs_last_step_stays_for_recv(make, transport, mode):
    envs, shown = with_a_step_held(make, 1, transport=transport, autoreset_mode=mode)
    envs.reset(options=FIRST)
    envs.get_attr("resets")
    obs, reward, terminated, truncated, info, ids = envs.recv()
    assert ids.tolist() == [1]
    assert reward.tolist() == [1.5]
    assert (terminated | truncated).all()
    assert (obs == shown[1]).all()
    assert info.get("final_obs", obs)[0][1:3].tolist() == [1, 2]
    assert envs.stats()["episodes"] == 1


def test_it_stays_while_the_others_step_and_its_env_cannot(make, transport):
    envs, shown = with_a_step_held(make, 9, transport=transport)
    assert shown[1, 1:3].tolist() == [1, 2]
    with pytest.raises(ValueError, match=r"env 1 cannot be sent more work before recv\(\)"):
        envs.step(zeros(2))
    envs.send([0], [0])
    assert envs.recv()[1].tolist() == [1, 1.5]


def test_several_agents_get_the_reward_once(make_multi, transport):
    envs = make_multi(FaultyEnv, 2, transport=transport)
    envs.reset(seed=0)
    envs.send({"agent": [[2]]}, [1])
    shown = envs.reset(options=FIRST).behaviors["agent"]
    assert shown.obs[:, 0, 1].tolist() == [0, 1]
    assert not shown.reward.any()
    assert envs.recv().behaviors["agent"].reward.tolist() == [[1.5]]


def test_a_reset_that_sleeps_through_a_running_step_happens_once(make, transport):
    envs = make(FaultyEnv, 2, env_kwargs={"step_time": 0.001}, transport=transport)
    envs.reset()
    envs._pool._trials._adopt(SLEEP)
    for resets in range(2, 40):
        envs.send(zeros(2))
        assert envs.reset()[0][:, 3].tolist() == [resets] * 2
