"""Equal Dict spaces whose keys come in different orders are matched by key."""

import contextlib
import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from tests.adapters.envs import Village
from tests.envs import Mirror
from tests.support import assert_same
from vecenv.compat.gymnasium import AsyncVectorEnv

SIZES = {"a": 2, "b": 3}
VALUES = {"a": 1, "b": 2}
MASKS = {"a": [0, 1], "b": [1, 0, 0]}


def choices(order):
    return spaces.Dict([(key, spaces.Discrete(SIZES[key])) for key in order])


def mirror(order):
    return Mirror(VALUES, observation_space=choices(order), action_space=choices(order))


MIRRORS = [functools.partial(mirror, order) for order in ("ba", "ab")]


@pytest.mark.parametrize("workers", [0, 2])
def test_in_make(make, workers):
    envs = make(MIRRORS, num_workers=workers)
    obs = envs.reset()[0]
    assert list(obs) == ["b", "a"]
    assert_same(obs, {"a": np.array([1, 1]), "b": np.array([2, 2])})
    envs.step({"a": [0, 1], "b": [2, 0]})
    got = envs.step({"a": [0, 1], "b": [2, 0]})[4]["final_info"]["action"]
    assert got[0].endswith(repr({"b": np.int64(2), "a": np.int64(0)}))
    assert got[1].endswith(repr({"a": np.int64(1), "b": np.int64(0)}))


def test_in_gymnasiums_drop_in():
    original = gymnasium.vector.AsyncVectorEnv(MIRRORS, context="fork")
    with contextlib.closing(original) as theirs, AsyncVectorEnv(MIRRORS) as ours:
        assert_same(ours.reset(), theirs.reset())
        actions = {"a": np.array([0, 1]), "b": np.array([2, 0])}
        assert_same(ours.step(actions)[:4], theirs.step(actions)[:4])


def test_in_a_checkpoint(make):
    state = make(MIRRORS).state_dict()
    state["envs"][0]["shapes"]["agent"] = "obs['b'] (), obs['a'] (), action['b'] (), action['a'] ()"
    make(MIRRORS).load_state_dict(state)


class Twins(Village):
    """Two agents, each with its own order of keys. Each gives its mask in that order."""

    def __init__(self, orders):
        super().__init__({"twin_0": (0, 9), "twin_1": (0, 9)})
        self.orders = dict(zip(self.lives, orders))
        self.state_space = choices(orders[0])

    def observation_space(self, agent):
        return choices(self.orders[agent])

    action_space = observation_space

    def state(self):
        return VALUES

    def step(self, actions):
        self.got = actions
        return super().step(dict.fromkeys(actions, 0))

    def _results(self, actions):
        _, *rest, _ = super()._results(actions)
        infos = {
            agent: {"action_mask": [MASKS[key] for key in order]} for agent, order in self.orders.items()
        }
        return dict.fromkeys(self.orders, VALUES), *rest, infos


def test_with_several_agents(make_multi):
    envs = make_multi(Twins, env_kwargs=[{"orders": ["ba", "ab"]}, {"orders": ["ab", "ba"]}])
    step = envs.reset()
    twins = step.behaviors["twin"]
    assert_same(twins.obs, {key: np.full((2, 2), value) for key, value in VALUES.items()})
    assert_same(step.state, {key: np.full(2, value) for key, value in VALUES.items()})
    assert list(envs.behavior_specs["twin"].action_space) == ["b", "a"]
    assert twins.action_mask.tolist() == [[MASKS["b"] + MASKS["a"]] * 2] * 2
    envs.step(envs.sample_actions())
    assert envs.get_attr("got") == ({"twin_0": {"a": 1, "b": 0}, "twin_1": {"a": 1, "b": 0}},) * 2
