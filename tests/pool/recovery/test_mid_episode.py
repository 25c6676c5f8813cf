"""Save, stop, load and resume equals not stopping."""

import base64
import functools
import importlib
import json
from dataclasses import replace

import pytest
from gymnasium import wrappers

from scripts.model.envs import SeveralAgents
from scripts.model.serial import multi_rows
from tests.pool.recovery.replaying import PATIENT, Struck, Wander, plant, play
from tests.support import assert_same, kill, wait_until
from vecenv.compat.gymnasium import AsyncVectorEnv
from vecenv.testing import FaultyEnv, SimulatorEnv

OPTIONS = {"wrappers": [wrappers.NormalizeReward], "restart": PATIENT}


def saved(envs):
    return json.loads(json.dumps(envs.state_dict()))


def loaded(maker, state, env=Wander, **options):
    envs = maker(env, state["num_envs"], **{**OPTIONS, **options})
    envs.load_state_dict(state)
    return envs


@pytest.mark.parametrize("steps", [0, 12, 17])
def test_it_goes_on_from_the_very_step(make, transport, mode, steps):
    first = make(Wander, 3, num_workers=0, autoreset_mode=mode, seed=0, **OPTIONS)
    last = [first.reset(), *play(first, steps)][-1]
    first.set_attr("speed", [1.0, 2.0, 3.0])
    envs = loaded(make, saved(first), num_workers=2, autoreset_mode=mode, transport=transport)
    obs, info = envs.resume()
    assert_same(obs, last[0])
    assert info["resumed"].tolist() == [True] * 3
    last_info = last[1] if len(last) == 2 else last[4]
    for key in ("steps", "began"):
        assert_same(info.get(key), last_info.get(key))
    assert_same(play(envs, 30, kills=2), play(first, 30))
    for key in ("steps", "episodes", "recent_returns"):
        assert envs.stats()[key] == first.stats()[key]
    assert envs.pop_episodes() == first.pop_episodes()[3 * (steps >= 12) :]


def test_a_run_may_be_stopped_again_and_again_within_one_episode(make):
    kwargs = {"env_kwargs": {"length": 100}, "num_workers": 0}
    calm = make(Wander, 2, seed=0, **OPTIONS, **kwargs)
    calm.reset()
    state = saved(calm)
    for _ in range(3):
        envs = loaded(make, saved(loaded(make, state, **kwargs)), **kwargs)
        assert envs.resume()[1]["resumed"].all()
        assert_same(play(envs, 5), play(calm, 5))
        for pool in (envs, calm):
            pool.call("set_speed", 2.5)
        state = saved(envs)


def test_a_rollout_goes_on_in_the_pool_that_was_saved(make, device):
    def policy(obs, first):
        return first.long()

    envs = make(Wander, 2, device=device, seed=0)
    envs.reset()
    envs.rollout(policy, 12 + 5, inputs=["first"])
    state = saved(envs)
    expected = envs.rollout(policy, 20, inputs=["first"])
    envs.load_state_dict(state)
    assert envs.resume()[1]["resumed"].all()
    batch = envs.rollout(policy, 20, inputs=["first"])
    assert batch.obs["place"].equal(expected.obs["place"])
    assert batch.first.equal(expected.first)
    assert batch.episodes == expected.episodes


def test_a_step_that_was_not_received_is_part_of_the_checkpoint(make):
    first = make(Wander, 2, seed=0, **OPTIONS)
    first.reset()
    first.send([1, 2])
    envs = loaded(make, saved(first))
    assert_same(envs.resume()[0], first.recv()[0])


def test_a_checkpoint_that_is_taken_while_a_worker_is_replaced_has_its_episodes(make):
    first = make(Wander, 2, seed=0, **OPTIONS)
    first.reset()
    play(first, 5)
    kill(first.workers[0].pid)
    envs = loaded(make, saved(first))
    assert envs.resume()[1]["resumed"].all()
    assert_same(play(envs, 20), play(first, 20))


def test_a_kill_during_the_resume_is_survived(make, tmp_path):
    options = {"wrappers": [functools.partial(Struck, folder=tmp_path)], "num_workers": 1}
    first = make(Wander, 2, seed=0, **options)
    first.reset()
    play(first, 6)
    envs = loaded(make, saved(first), **options)
    plant(tmp_path, "kill-step-3")
    assert envs.resume()[1]["resumed"].all()
    assert_same(play(envs, 20), play(first, 20))
    assert len(wait_until(lambda: envs.events)) == 1


def test_what_is_set_between_the_load_and_the_resume_holds(make):
    first = make(Wander, 1, seed=0, **OPTIONS)
    first.reset()
    play(first, 5)
    envs = loaded(make, saved(first))
    for pool in (envs, first):
        pool.set_attr("speed", 9.0)
    assert envs.resume()[1]["resumed"].all()
    assert_same(play(envs, 20), play(first, 20))


def test_an_env_that_cannot_go_on_begins_the_episode_that_a_reset_would(make, caplog):
    kwargs = {"env_kwargs": [{"noise": "reward"}, {}], "num_workers": 1}
    first = make(Wander, 2, seed=0, **OPTIONS, **kwargs)
    first.reset()
    last = play(first, 5)[-1][0]["place"]
    state = saved(first)
    envs = loaded(make, state, **kwargs)
    obs, info = envs.resume()
    assert info["resumed"].tolist() == [False, True]
    assert_same(obs["place"][0], loaded(make, state, **kwargs).reset()[0]["place"][0])
    assert_same(obs["place"][1], last[1])
    assert "Env 0 begins a new episode, since its replay differed in reward at step 2" in caplog.text
    assert not envs.events
    kill(envs.workers[0].pid)
    assert wait_until(lambda: envs.events)[0].resumed == (0, 1)


@pytest.mark.parametrize(
    ("env", "then", "now"),
    [
        (FaultyEnv, {}, {}),
        (Wander, {"restart": replace(PATIENT, replay=False)}, {}),
        (Wander, {}, {"restart": replace(PATIENT, replay=False)}),
        (Wander, {}, {"autoreset_mode": "next_step"}),
        ("CartPole-v1", {"batched": True, "wrappers": []}, {"batched": True, "wrappers": []}),
    ],
)
def test_some_begin_anew(make, env, then, now):
    first = make(env, 1, num_workers=0, seed=0, **{**OPTIONS, **then})
    first.reset()
    play(first, 5)
    state = saved(first)
    obs, info = loaded(make, state, env, num_workers=0, **now).resume()
    assert info["resumed"].tolist() == [False]
    assert_same(obs, loaded(make, state, env, num_workers=0, **now).reset()[0])


def test_envs_that_run_simulators_get_a_worker_each_as_they_resume(make):
    kwargs = {"env_kwargs": {"replayable": True}, "wrappers": []}
    first = make(SimulatorEnv, 10, seed=0, **kwargs)
    first.reset()
    play(first, 5)
    envs = loaded(make, saved(first), SimulatorEnv, **kwargs)
    assert envs.resume()[1]["resumed"].all()
    assert len(envs.workers) == len(first.workers) == 10
    assert_same(play(envs, 5), play(first, 5))


def test_several_agents(make_multi, mode):
    pytest.importorskip("pettingzoo")
    options = {"autoreset_mode": mode, "wrappers": [], "num_workers": 0}
    factory = importlib.import_module("pettingzoo.classic.connect_four_v3").env
    first = make_multi(factory, 4, seed=0, **options)
    first.reset()
    play(first, 23)
    envs = loaded(make_multi, saved(first), factory, **options)
    step = envs.resume()
    assert [info["resumed"] for info in step.infos] == [True] * 4
    assert not step.behaviors["player"].reward.any()
    assert_same(play(envs, 40), play(first, 40))


def next_row(envs):
    """By agents' names, since their slots depend on the rosters that a pool has seen."""
    step = envs.step({name: [[1] * spec.max_agents] for name, spec in envs.behavior_specs.items()})
    return multi_rows(step, envs.behavior_specs)


def test_a_behavior_that_joined_in_mid_episode_is_there_after_the_resume(make_multi, transport):
    options = {"wrappers": [], "transport": transport}
    first = make_multi(SeveralAgents, 1, seed=0, **options)
    first.reset(seed=3)
    last = play(first, 2)[-1]
    envs = loaded(make_multi, saved(first), SeveralAgents, **options)
    step = envs.resume()
    assert step.new_behaviors == ("p", "late")
    assert multi_rows(step, envs.behavior_specs)[0].view == multi_rows(last, first.behavior_specs)[0].view
    for _ in range(10):
        assert next_row(envs) == next_row(first)


def test_the_gymnasium_drop_in():
    with AsyncVectorEnv([Wander] * 2) as first, AsyncVectorEnv([Wander] * 2) as envs:
        first.reset(seed=0)
        last = first.step([1, 2])[0]
        envs.load_state_dict(saved(first))
        assert_same(envs.resume()[0], last)
        assert_same(envs.step([0, 1]), first.step([0, 1]))


class Goal:
    def __contains__(self, key):
        return False


def test_an_episode_with_a_class_of_its_own_is_resumed_only_on_trust(make, caplog):
    first = make(Wander, 1, seed=0, **OPTIONS)
    first.reset(options={"goal": Goal()})
    state = saved(first)
    envs = loaded(make, state)
    assert not envs.resume()[1]["resumed"].any()
    assert "test_mid_episode.Goal, which needs load_state_dict(state, trust=True)" in caplog.text
    envs.load_state_dict(state, trust=True)
    assert envs.resume()[1]["resumed"].all()


def test_a_damaged_episode_is_refused_and_nothing_changes(make):
    envs, calm = (make(Wander, 1, num_workers=0, seed=0) for _ in range(2))
    assert_same(envs.reset(), calm.reset())
    state = saved(envs)
    whole = base64.b64decode(state["envs"][0]["episode"])
    middle = len(whole) // 4
    for data in (whole[:-30], whole[:middle] + b"\xff" * 9 + whole[middle + 9 :], b"text"):
        state["envs"][0]["episode"] = base64.b64encode(data).decode()
        with pytest.raises(ValueError, match=r"damaged at envs\.0\.episode"):
            envs.load_state_dict(state)
    assert_same(play(envs, 5), play(calm, 5))


def test_resume_needs_a_load_just_before(make):
    envs = make(Wander, 1, num_workers=0)
    with pytest.raises(ValueError, match="load_state_dict"):
        envs.resume()
    envs.load_state_dict(envs.state_dict())
    assert not envs.resume()[1]["resumed"].any()
    with pytest.raises(ValueError, match="load_state_dict"):
        envs.resume()
