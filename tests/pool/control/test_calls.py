"""Calls that reach an env just after it was rebuilt."""

import gymnasium
import numpy as np
import pytest

import vecenv
from tests.support import kill


class Levels(gymnasium.Env):
    """Each episode is one step, at the level that was set before its reset."""

    observation_space, action_space = (
        gymnasium.spaces.MultiDiscrete([99, 2**30]),
        gymnasium.spaces.Discrete(2),
    )
    level = 0

    def set_level(self, level):
        self.level = level

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = np.array([self.level, self.np_random.integers(2**30)])
        return self.obs, {}

    def step(self, action):
        return self.obs, 0.0, True, False, {}


@pytest.fixture(params=["set_attr", "call"])
def set_level(request):
    def set_level(envs, level):
        envs.get_attr("obs")  # which has a rebuilt env reset ahead of time
        return envs.set_attr("level", level) if request.param == "set_attr" else envs.call("set_level", level)

    return set_level


def test_a_change_after_a_recycling_holds_for_the_next_episode(make, transport, set_level):
    envs = make(
        Levels,
        autoreset_mode="disabled",
        restart=vecenv.RestartPolicy(recycle_episodes=2),
        transport=transport,
    )
    envs.reset()
    for level in range(1, 7):
        envs.step([0])
        set_level(envs, level)
        assert envs.reset()[0][0, 0] == level


@pytest.mark.parametrize("then", ["reset", "step"])
def test_a_change_after_a_kill_holds_and_leaves_the_new_seed_as_it_was(make, set_level, then):
    def after_a_kill(change):
        envs = make(Levels)
        envs.reset(seed=0)
        kill(envs.workers[0].pid)
        change(envs)
        return (envs.reset() if then == "reset" else envs.step([0]))[0][0].tolist()

    assert after_a_kill(lambda envs: set_level(envs, 7)) == [7, after_a_kill(lambda envs: None)[1]]
