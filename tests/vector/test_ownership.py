"""Changing one result in place leaves all others as they were."""

import dataclasses
import itertools
import pickle
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests.envs import Echo
from tests.support import assert_same, zeros
from vecenv.testing import BattleEnv, FaultyEnv

NESTED = spaces.Dict(a=spaces.Box(0, 1, (2,)), b=spaces.Tuple([spaces.Discrete(9)] * 2))
autoreset = pytest.mark.parametrize("mode", ["same_step", "next_step"])


class Reporting(BattleEnv):
    """Its infos hold an array."""

    def step(self, actions):
        reward, over, info = super().step(actions)
        return reward, over, {**info, "heat": np.ones(3)}


def arrays_in(value, path=""):
    """Each array or CPU tensor, with where it was found."""
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict | list | tuple):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from arrays_in(part, f"{path}/{key}")
    elif isinstance(value, np.ndarray):
        yield path, value
    elif getattr(value, "is_cpu", False):
        yield path, value.numpy()


def assert_apart(**values):
    for (name, one), (other_name, other) in itertools.combinations(arrays_in(values), 2):
        assert not np.shares_memory(one, other), f"{name} and {other_name}"


@autoreset
@pytest.mark.parametrize("on", [None, "cpu"])
def test_next_obs_is_the_true_successor_after_obs_was_changed(make, mode, on):
    if on:
        pytest.importorskip("torch")
    envs = make(FaultyEnv, 2, env_kwargs={"episode_length": 3}, autoreset_mode=mode, device=on)
    envs.reset()
    batch = envs.rollout(lambda obs: zeros(len(obs)), 5)
    batch.obs[...] = -1
    batch.last_obs[...] = -1
    assert batch.next_obs[:, 0, 1].tolist() == ([1, 2, 3, 1, 2] if mode == "same_step" else [1, 2, 3, 3, 1])


@autoreset
@pytest.mark.parametrize("workers", [0, 2])
def test_no_two_parts_of_a_rollout_share_memory(make, mode, device, workers):
    given = []

    def policy(obs, **inputs):
        given.append((obs, inputs))
        return vecenv.PolicyOutput(obs["b"][0] % 3, obs=obs, again=obs, first=inputs["first"])

    options = {"num_workers": workers, "autoreset_mode": mode, "device": device, "copy": False}
    envs = make(lambda: Echo(NESTED), 2, seed=0, **options)
    envs.reset()
    batch = envs.rollout(policy, 6, inputs=("env_ids", "first", "info"), infos=("luck",))
    assert_apart(batch=batch, next_batch=envs.rollout(policy, 1, inputs=("first",)), given=given)


@autoreset
@pytest.mark.parametrize("workers", [0, 2])
def test_no_two_parts_of_a_multi_agent_rollout_share_memory(make_multi, mode, device, workers):
    given = []

    def policy(step):
        given.append(step)
        legal = (1 * step.behaviors["agent"].action_mask).argmax(-1)
        return vecenv.PolicyOutput({"agent": legal}, state=step.state)

    options = {"num_workers": workers, "autoreset_mode": mode, "device": device, "copy": False}
    envs = make_multi(Reporting, 2, env_kwargs={"episode_limit": 3}, **options)
    envs.reset()
    assert_apart(batch=envs.rollout(policy, 6), given=given)


@pytest.mark.parametrize("space", [None, NESTED], ids=["flat", "nested"])
def test_final_obs_is_apart_from_obs_whether_or_not_an_episode_ended(make, device, space):
    envs = make(lambda: Echo(space), 2, device=device, seed=0)
    envs.reset()
    results = [envs.step([0, 0]) for _ in range(10)]
    assert {"final_info" in info for *_, info in results} == {False, True}
    assert_apart(results=results)


def test_a_multi_agent_step_is_apart_from_its_final_step(make_multi, device):
    envs = make_multi(Reporting, env_kwargs=[{"episode_limit": 2}, {"episode_limit": 3}], device=device)
    envs.reset()
    steps = [envs.step(envs.sample_actions()) for _ in range(3)]
    assert steps[1].final is not None
    assert_apart(steps=steps)


def test_what_torchrl_gets_is_apart(make, make_multi, mode):
    pytest.importorskip("torchrl")
    from vecenv.compat.torchrl import PoolEnv

    options = {"device": "cpu", "autoreset_mode": mode, "num_workers": 0, "seed": 0}
    for pool in (make(Echo, 2, **options), make_multi(BattleEnv, 2, **options)):
        env = PoolEnv(pool)
        assert_apart(step=env.rand_step(env.reset()).to_dict())


def test_the_memory_for_next_obs_counts_before_anything_is_sent(make, monkeypatch):
    envs = make(FaultyEnv, 2, num_workers=0, env_kwargs={"padding": 50_000})
    size = envs.reset()[0].nbytes * 40
    monkeypatch.setattr("vecenv.vector.rollout.memory.system.memory", lambda: (size * 8, size * 3 // 2))
    with pytest.raises(vecenv.InsufficientMemoryError):
        envs.rollout(lambda obs: 1 / 0, 40)


def test_a_rollout_that_the_release_stored_opens_whole(make):
    stored = pickle.loads(Path(__file__).with_name("rollout-1.pickle").read_bytes())
    envs = make(FaultyEnv, 2, env_kwargs={"episode_length": 3})
    envs.reset(seed=0)
    batch = envs.rollout(lambda obs: zeros(len(obs)), 4)
    assert all(hasattr(stored, name) for name in vars(batch))
    assert_same(stored.obs[..., 1], batch.obs[..., 1])
    assert_same(stored.next_obs[..., 1], batch.next_obs[..., 1])
    assert [episode.length for episode in stored.episodes] == [3, 3]
