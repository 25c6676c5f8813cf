"""`hidden=`: recurrent state that the rollout carries."""

import numpy as np
import pytest

import vecenv
from tests.support import assert_same
from tests.vector.rollout.policies import idle, memory_for, remembered
from tests.vector.rollout.test_rollouts import autoreset
from vecenv.testing import FaultyEnv


@autoreset
@pytest.mark.parametrize("options", [{"where": "workers"}, {"where": "trainer", "batch_size": 1}], ids=str)
def test_each_step_sees_what_the_one_before_returned_unless_it_begins_an_episode(make, mode, options):
    envs = make(
        FaultyEnv, env_kwargs=[{"episode_length": n} for n in (3, 5, 99)], num_workers=2, autoreset_mode=mode
    )
    batches = remembered(envs, steps=5, count=4, **options)
    memory = memory_for(3)["sum"]
    for batch in batches:
        assert set(batch.extras) == {"seen"}
        for step in range(5):
            memory = memory * ~batch.first[step]
            assert_same(batch.hidden["sum"][step], memory)
            memory = memory + batch.obs[step, :, 0] % 7
            assert_same(batch.actions[step], memory % 3)
        assert_same(batch.last_hidden["sum"], memory * ~batch.last_first)
    assert batches[-1].hidden["count"][0][:, 2, 0].tolist() == [15, 16, 17, 18, 19]


@pytest.mark.parametrize("where", ["trainer", "workers"])
def test_the_callers_state_is_not_changed_and_a_bad_one_is_named(make, where):
    def run(policy, hidden):
        envs.reset()
        envs.step([0, 0])
        return envs.rollout(policy, 3, hidden=hidden, where=where)

    def in_place(obs, hidden):
        hidden += 1
        return vecenv.PolicyOutput(idle(obs), hidden=hidden)

    envs = make(FaultyEnv, 2, num_workers=1)
    given = np.zeros(2)
    assert run(in_place, given).hidden[:, 0].tolist() == [0, 1, 2]
    assert not given.any()
    with pytest.raises(ValueError, match="a row for each of the 2 envs"):
        run(in_place, np.zeros(3))
    with pytest.raises(ValueError, match="must return PolicyOutput"):
        run(lambda obs, hidden: idle(obs), given)
    with pytest.raises(ValueError, match="float32"):
        run(lambda obs, hidden: vecenv.PolicyOutput(idle(obs), hidden=hidden.astype("f")), given)
    batch = run(lambda obs: vecenv.PolicyOutput(idle(obs), hidden=idle(obs)), None)
    assert batch.extras["hidden"].shape == (3, 2)
    assert batch.hidden is None
