"""`collect`: the next batch is simulated while the caller learns."""

import gc
import itertools
import time

import numpy as np
import pytest
from gymnasium import wrappers

import vecenv
from scripts.model.machine import interrupted
from tests.pool.recovery.replaying import PATIENT, Wander
from tests.support import assert_same, kill, wait_until, zeros
from tests.vector.rollout.policies import (
    assert_same_rollouts,
    drawing,
    idle,
    memory_for,
    remembered,
    remembering,
)
from vecenv.testing import FaultyEnv


def started(make, env=FaultyEnv, count=2, **options):
    envs = make(env, count, **{"seed": 0, **options})
    envs.reset()
    return envs


@pytest.mark.parametrize(("workers", "where"), [(2, "workers"), (0, "workers"), (1, "trainer")])
def test_the_policy_lags_by_exactly_one_update(make, transport, workers, where):
    version = np.zeros(1 << 14)

    def policy(obs):
        return vecenv.PolicyOutput(idle(obs), version=np.full(len(obs), version[-1]))

    # After each recycling the new worker must get the policy as it was, too.
    restart = vecenv.RestartPolicy(recycle_episodes=1 if workers == 2 else None)
    envs = started(make, num_workers=workers, transport=transport, restart=restart)
    seen = []
    for batch in itertools.islice(envs.collect(policy, 15, where=where), 4):
        seen.append(np.unique(batch.extras["version"]).tolist())
        version += 1
    assert seen == [[0], [0], [1], [2]]


def test_its_batches_are_those_of_rollouts_in_a_row(make, transport):
    envs = started(make, count=3, num_workers=2, transport=transport)
    batches = envs.collect(remembering, 20, inputs=("env_ids", "first"), hidden=memory_for(3))
    ours = list(itertools.islice(batches, 3))
    assert_same_rollouts(ours, remembered(make(FaultyEnv, 3, seed=0), "trainer"))


def test_the_next_batch_is_played_while_the_caller_is_away(make, transport, tmp_path):
    def noting():
        def note(reward):
            with open(tmp_path / "steps", "a") as file:
                file.write(".")
            return reward

        return wrappers.TransformReward(Wander(), note)

    envs = started(make, noting, 1, transport=transport)
    batches = envs.collect(drawing, 600)
    next(batches)
    wait_until(lambda: (tmp_path / "steps").stat().st_size == 1200)


def test_calls_and_checkpoints_wait_for_the_batch_and_keep_it(make):
    def run(between):
        envs = started(make, Wander, restart=PATIENT)
        batches = envs.collect(drawing, 17)
        first = next(batches)
        found = between(envs)
        return found, [first, next(batches), next(batches)]

    _, expected = run(lambda envs: None)
    (steps, saved), batches = run(lambda envs: (envs.get_attr("steps"), envs.state_dict()))
    assert steps == (34 % 12,) * 2
    assert_same_rollouts(batches, expected)
    assert_same_rollouts(run(lambda envs: kill(envs.workers[0].pid))[1], expected)
    resumed = make(Wander, 2)
    resumed.load_state_dict(saved)
    resumed.resume()
    assert_same_rollouts(next(resumed.collect(drawing, 17)), expected[2])


@pytest.mark.parametrize("how", ["close", "drop", "reset"])
def test_ending_it_ends_the_batch_under_way(make, transport, how):
    """That batch would take longer than a test may."""

    def policy(obs):
        if obs[0, 1] > 6000:
            time.sleep(0.06)
        return idle(obs)

    envs = started(make, transport=transport, env_kwargs={"episode_length": 10**6})
    batches = envs.collect(policy, 6000)
    next(batches)
    for use in (lambda: envs.step(zeros(2)), envs.recv, lambda: envs.rollout(idle, 1)):
        with pytest.raises(ValueError, match="collect"):
            use()
    if how == "close":
        batches.close()
    elif how == "drop":
        del batches
        gc.collect()
    if how != "reset":
        with pytest.raises(ValueError, match="call reset"):
            envs.step(zeros(2))
    envs.reset()
    assert envs.step(zeros(2))[0][:, 1].tolist() == [1, 1]
    assert envs.stats()["steps"] == 2 * 6001
    assert not envs.events
    if how == "reset":
        with pytest.raises(ValueError, match="ended by a reset"):
            next(batches)


def test_bad_arguments_are_refused_before_the_first_batch(make):
    envs = started(make, num_workers=0)
    with pytest.raises(ValueError, match="steps"):
        envs.collect(idle, 0)
    with pytest.raises(TypeError, match="callable"):
        envs.collect(None, 3)


def test_after_an_interrupt_anywhere_a_reset_makes_the_pool_usable(make, transport):
    def use():
        batches = envs.collect(idle, 3)
        next(batches)
        envs.get_attr("resets")
        next(batches)
        batches.close()

    envs = started(make, transport=transport)
    for at in itertools.count(0, 67):
        struck = interrupted(use, at)
        key = envs.reset(seed=at)[0][:, 0]
        batch = envs.rollout(idle, 2, where="workers")
        assert_same(batch.next_obs[:, :, :2], np.stack([np.c_[key, [step] * 2] for step in (1, 2)]))
        if not struck:
            break
    assert at > 100
    assert not envs.events
