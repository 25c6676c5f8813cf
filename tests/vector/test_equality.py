"""With no failure, results equal SyncVectorEnv's."""

import copy
import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st

import vecenv
from tests.envs import Echo
from tests.support import PORTABLE, assert_same
from vecenv.settings import parse_mode


def step_both(ours, theirs, mode, repair=lambda result: result):
    actions = theirs.action_space.sample()
    result, expected = ours.step(copy.deepcopy(actions)), theirs.step(actions)
    assert_same(*repair((result, expected)))
    done = expected[2] | expected[3]
    if mode == "disabled" and done.any():
        assert_same(ours.reset(options={"reset_mask": done}), theirs.reset(options={"reset_mask": done}))
    return done.sum()


def without_prob(results):
    """Toy text reports an int at reset and a float later, which SyncVectorEnv cuts down to the int."""
    for result in results:
        result[4].pop("prob", None)
    return results


@pytest.mark.parametrize(
    ("name", "needs"),
    [
        ("CartPole-v1", "gymnasium"),
        ("Pendulum-v1", "gymnasium"),
        ("FrozenLake-v1", "gymnasium"),
        ("Blackjack-v1", "gymnasium"),
        ("Hopper-v5", "mujoco"),
        ("ale_py:ALE/Pong-v5", "ale_py"),
    ],
)
@pytest.mark.windows
def test_real_envs_equal_sync_vector_env(make, transport, mode, name, needs):
    pytest.importorskip(needs)
    kwargs = {"max_episode_steps": 25}
    theirs = SyncVectorEnv([lambda: gymnasium.make(name, **kwargs)] * 3, autoreset_mode=parse_mode(mode))
    ours = make(name, 3, env_kwargs=kwargs, num_workers=2, autoreset_mode=mode, transport=transport)
    assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
    assert ours.metadata == theirs.metadata
    theirs.action_space.seed(0)
    assert_same(ours.reset(seed=7), theirs.reset(seed=7))
    assert sum(step_both(ours, theirs, mode, without_prob) for _ in range(60)) >= 6


DTYPES = [np.float16, np.float32, np.float64, np.uint8, np.int16, np.int64, np.uint32]
LEAVES = st.one_of(
    st.builds(
        lambda shape, dtype: spaces.Box(0, 9, shape, dtype),
        st.sampled_from([(), (1,), (2, 3)]),
        st.sampled_from(DTYPES),
    ),
    st.builds(lambda n, start: spaces.Discrete(n, start=start), st.integers(1, 5), st.integers(-2, 2)),
    st.builds(spaces.MultiDiscrete, st.just([2, 3])),
    st.builds(spaces.MultiBinary, st.sampled_from([3, (2, 2)])),
    st.builds(spaces.Text, st.just(5)),
    st.builds(lambda: spaces.Sequence(spaces.Discrete(3))),
    st.builds(lambda: spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (2,))])),
    st.builds(lambda: spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(2))),
)
SPACES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.builds(spaces.Tuple, st.lists(inner, min_size=1, max_size=3)),
        st.builds(spaces.Dict, st.dictionaries(st.sampled_from("abc"), inner, min_size=1)),
    ),
    max_leaves=5,
)
CALLS = st.lists(
    st.sampled_from(["step"] * 6 + ["reset", "seeded", "masked", "get_attr"]), min_size=8, max_size=25
)


@settings(max_examples=8 if PORTABLE else 40)
@given(SPACES, SPACES, st.integers(1, 5), st.integers(0, 3), CALLS, st.data())
def test_any_spaces_workers_and_calls_equal_sync_vector_env(obs, action, count, workers, calls, data):
    mode = data.draw(st.sampled_from(["same_step", "next_step", "disabled"]))
    transport = data.draw(st.sampled_from(["auto", "zmq"]))
    factory = functools.partial(Echo, obs, action)
    theirs = SyncVectorEnv([factory] * count, autoreset_mode=parse_mode(mode))
    theirs.action_space.seed(0)
    options = {"num_workers": workers, "autoreset_mode": mode, "transport": transport, "device": None}
    with vecenv.make(factory, count, **options) as ours:
        assert_same(ours.reset(seed=1), theirs.reset(seed=1))
        for i, call in enumerate(["step", *calls]):
            if call == "step":
                step_both(ours, theirs, mode)
            elif call == "get_attr":
                assert_same(ours.get_attr("action"), theirs.get_attr("action"))
                assert ours.get_attr("options") == theirs.get_attr("options")
            elif call == "masked":
                mask = np.arange(count) % 2 == i % min(count, 2)
                assert_same(*(pool.reset(seed=i, options={"reset_mask": mask}) for pool in (ours, theirs)))
            else:
                seed = list(range(i, i + count))[::-1] if call == "seeded" else None
                assert_same(*(pool.reset(seed=seed, options={"level": i}) for pool in (ours, theirs)))


def test_gymnasiums_vector_wrappers_work(make):
    wrappers = gymnasium.wrappers.vector
    envs = make("CartPole-v1", 3, autoreset_mode="NextStep")
    envs = wrappers.RecordEpisodeStatistics(wrappers.NormalizeObservation(envs))
    envs.reset(seed=0)
    infos = [info for _ in range(30) if "episode" in (info := envs.step(np.zeros(3, int))[4])]
    assert infos
    assert all((info["episode"]["r"] == info["episode"]["l"]).all() for info in infos)
