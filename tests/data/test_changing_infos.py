"""Infos with more sets of keys than any cache on their way holds."""

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

from tests.envs import Scripted
from tests.support import zeros

KINDS = 300


class Rooms(Scripted):
    """Each step's info has one key, which comes again after `KINDS` steps."""

    steps = 0

    def step(self, action):
        self.steps += 1
        return np.zeros(3, np.uint8), 0.0, False, False, {f"room {self.steps % KINDS}": self.steps}


def assert_each_arrives(envs):
    envs.reset()
    for step in range(1, 2 * KINDS):
        key = f"room {step % KINDS}"
        info = envs.step(zeros(2))[4]
        assert info.keys() == {key, f"_{key}"}
        assert info[key].tolist() == [step, step]


@pytest.mark.parametrize("workers", [0, 2])
def test_each_one_arrives(make, transport, workers):
    assert_each_arrives(make(Rooms, 2, num_workers=workers, transport=transport))


def test_each_one_of_a_batched_env_arrives(make):
    assert_each_arrives(make(lambda num_envs: SyncVectorEnv([Rooms] * num_envs), 2, batched=True))


def test_a_policy_gets_each_one(make):
    seen = []

    def policy(obs, info):
        seen.extend(values.item() for key, values in info.items() if key.startswith("room"))
        return zeros(1)

    envs = make(Rooms)
    envs.reset()
    envs.rollout(policy, 2 * KINDS, inputs=["info"])
    assert seen == list(range(1, 2 * KINDS))
