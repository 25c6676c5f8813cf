"""NaN gets one warning."""

import re

import gymnasium
import numpy as np
import pytest

from tests.support import zeros
from tests.worker.dice import Dice


class Diverges(gymnasium.Wrapper):
    def __init__(self, env, field, step):
        super().__init__(env)
        self.field, self.first_bad = field, step

    def step(self, action):
        result = list(self.env.step(action))
        if self.unwrapped.steps >= self.first_bad:
            result[self.field] = result[self.field] * np.nan
        return tuple(result)


def warnings_in(caplog):
    return re.findall(r"Env (\d+) has given NaN in an? (\w+), by its step (\d+)", caplog.text)


@pytest.mark.parametrize(("field", "name"), [(0, "observation"), (1, "reward")])
@pytest.mark.parametrize("step", [3, 200])
def test_it_names_the_env_and_the_step(make, transport, caplog, field, name, step):
    envs = make([Dice, *[lambda: Diverges(Dice(), field, step)] * 2], num_workers=1, transport=transport)
    envs.reset()
    for _ in range(300):
        envs.step(zeros(3))
    ((env, what, seen_at),) = warnings_in(caplog)
    assert (env, what) == ("1", name)
    assert step <= int(seen_at) <= step + (61 if step > 61 else 0)


def test_so_it_does_with_several_agents_and_in_a_batched_env(make, make_multi, caplog):
    factories = [Dice, lambda: Diverges(Dice(), 0, 2)]
    batched = make(lambda num_envs: gymnasium.vector.SyncVectorEnv(factories), 2, batched=True, num_workers=1)
    for envs in (make_multi(factories), batched):
        envs.reset()
        for _ in range(3):
            envs.step(envs.sample_actions())
    assert warnings_in(caplog) == [("1", "observation", "2")] * 2
