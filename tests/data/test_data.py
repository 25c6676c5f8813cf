"""Actions, observations and infos: nothing is lost, broadcast or wrapped around."""

import copy
import threading

import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests.envs import Echo, Scripted
from tests.support import assert_same, zeros
from vecenv.data import infos
from vecenv.testing import FaultyEnv


def test_bad_actions_are_refused_and_the_next_step_works(make):
    envs = make(FaultyEnv, 4, num_workers=2)
    envs.reset()
    for bad in (
        [0, 1],
        [0] * 5,
        np.zeros((4, 1), int),
        [0, 1, 0.5, 1],
        [0, 1, np.nan, 1],
        1,
        None,
        "abcd",
        {"a": 1},
    ):
        with pytest.raises(ValueError, match="bad actions for 4 envs"):
            envs.step(bad)
    assert envs.step([0, 1.0, 2, True])[0][:, 1:3].tolist() == [[1, 0], [1, 1], [1, 2], [1, 1]]


def test_nested_actions_must_have_the_spaces_structure(make):
    space = spaces.Dict(move=spaces.Discrete(3), aim=spaces.Tuple([spaces.Box(0, 1, (2,))]))
    envs = make(lambda: Echo(action_space=space), 2, num_workers=0)
    envs.reset(seed=0)
    good = {"move": [0, 1], "aim": (np.ones((2, 2)),)}
    for bad, words in [
        ({"move": [0, 1]}, "lacks the key 'aim'"),
        ({**good, "jump": [0, 0]}, "unknown key 'jump'"),
        ({**good, "aim": (np.ones((2, 3)),)}, r"\['aim'\]\[0\] has shape \(2, 3\)"),
    ]:
        with pytest.raises(ValueError, match=words):
            envs.step(bad)
    envs.step([{"move": i, "aim": ([0.5, i],)} for i in range(2)])
    assert_same(envs.get_attr("action")[1], {"move": np.int64(1), "aim": (np.array([0.5, 1.0]),)})


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float_actions_arrive_as_given_and_the_env_may_keep_them(make, transport, dtype):
    class Hoarder(Echo):
        def step(self, action):
            self.kept = [*getattr(self, "kept", []), action]
            return super().step(action)

    envs = make(lambda: Hoarder(action_space=spaces.Box(0, 1, (2,))), 2, num_workers=1, transport=transport)
    envs.reset()
    for value in (0.1, 0.7, 0.3):
        envs.step(np.full((2, 2), value, dtype))
    assert_same(envs.get_attr("kept")[1], [np.full(2, value, dtype) for value in (0.1, 0.7, 0.3)])


@pytest.mark.parametrize(
    ("result", "words"),
    [
        ({"obs": {"pixels": [300.5, 0, 0]}}, r"obs\['pixels'\] holds 300.5"),
        ({"obs": {"pixels": [-1, 0, 0]}}, r"obs\['pixels'\] holds -1"),
        ({"obs": {"pixels": np.zeros(1, np.uint8)}}, r"obs\['pixels'\] has shape \(1,\)"),
        ({"obs": {"pixels": None}}, r"obs\['pixels'\] must hold real numbers"),
        ({"obs": {}}, "lacks the key 'pixels'"),
        ({"reward": None}, "reward must be one number"),
        ({"reward": [1.0, 2.0]}, "make_multi_agent"),
        ({"over": [False, False]}, "terminated must be one bool"),
        (lambda: {"info": {"deep": {"lock": threading.Lock()}}}, r"info\['deep'\]\['lock'\]"),
    ],
)
def test_bad_data_names_env_and_key_and_reset_recovers(make, result, words):
    envs = make(lambda: Scripted(spaces.Dict(pixels=spaces.Box(0, 255, (3,), np.uint8))), 3, num_workers=2)
    envs.reset()
    envs.set_attr("result", [result], env_ids=[1])
    with pytest.raises(vecenv.EnvError, match=f"Env 1 .*{words}"):
        envs.step(zeros(3))
    envs.set_attr("result", {"obs": {"pixels": [255.0, 1, 2]}})
    envs.reset()
    assert envs.step(zeros(3))[0]["pixels"].tolist() == [[255, 1, 2]] * 3


def test_a_float_may_lose_precision_but_not_overflow(make):
    envs = make(lambda: Scripted(spaces.Box(-np.inf, np.inf, (2,), np.float16)), num_workers=0)
    envs.reset()
    envs.set_attr("result", {"obs": np.array([0.1, np.inf])})
    assert_same(envs.step([0])[0], np.array([[0.1, np.inf]], np.float16))
    envs.set_attr("result", {"obs": np.array([0.1, 1e6])})
    with pytest.raises(vecenv.EnvError, match="1000000"):
        envs.step([0])


def test_results_belong_to_the_caller_at_every_leaf(make, transport):
    space = spaces.Dict(
        a=spaces.Box(0, 1, (2,)), b=spaces.Sequence(spaces.Box(0, 1, (1,)), stack=True), c=spaces.Dict()
    )
    envs = make(lambda: Echo(space), 3, num_workers=2, transport=transport)
    envs.reset(seed=0)
    kept = envs.step(zeros(3))
    assert kept[0]["c"] == {}
    snapshot = copy.deepcopy(kept)
    for _ in range(5):
        envs.step(zeros(3))
    envs.close()
    assert_same(kept, snapshot)
    assert all(a.flags.writeable for a in (kept[0]["a"], *kept[0]["b"], *kept[1:4], kept[4]["fresh"]))


def test_copy_false_gives_views_that_last_until_those_envs_step(make):
    envs = make(FaultyEnv, 2, copy=False)
    envs.reset(seed=0)
    obs = envs.step([1, 2])[0]
    assert not obs.flags.owndata
    for _ in range(3):
        envs.send([0], [1])
        envs.recv()
    assert obs[0, 1:3].tolist() == [1, 1]


def test_an_env_that_reuses_its_buffers_keeps_its_final_observation(make):
    class Reuser(Scripted):
        buffer, info = np.zeros(3, np.uint8), {"at": np.zeros(1)}

        def reset(self, **_):
            self.buffer[:] = self.info["at"][:] = 0
            return self.buffer, self.info

        def step(self, action):
            self.buffer[:] = self.info["at"][:] = 9
            return self.buffer, 1.0, True, False, self.info

    envs = make(Reuser)
    envs.reset()
    obs, *_, info = envs.step([0])
    assert (obs.tolist(), info["final_obs"][0].tolist()) == ([[0] * 3], [9] * 3)
    assert (info["at"].item(), info["final_info"]["at"].item()) == (0, 9)


def test_masks_say_which_env_has_an_info_even_a_huge_one(make, transport):
    envs = make(Scripted, 4, num_workers=2, transport=transport)
    envs.reset()
    envs.set_attr("result", [{"info": {"blob": b"x" * 50_000_000}}], env_ids=[2])
    info = envs.step(zeros(4))[4]
    assert info["_blob"].tolist() == [False, False, True, False]
    assert len(info["blob"][2]) == 50_000_000


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([1, 0.25], np.float64),
        ([1, 2.0], np.int64),
        ([True, 5], np.int64),
        ([np.float32(1), 0.1], np.float64),
        ([np.uint8(1), -1], np.int64),
        ([1, 2**70], object),
        ([0.5, 2**60 + 1], object),
        ([0.5, None], object),
        ([1, {"a": 1}], object),
        ([np.zeros(2), np.ones(1)], object),
        ([np.array(["a"]), np.array(["longer"])], object),
    ],
)
def test_an_info_key_is_widened_where_gymnasium_would_lose_data(values, dtype):
    column = infos.batch([infos.pack({"key": value}) for value in values])["key"]
    assert column.dtype == dtype
    assert [np.asarray(value).tolist() for value in column] == [
        np.asarray(value).tolist() for value in values
    ]


def test_an_envs_own_crashed_key_cannot_pass_for_a_crash_row(make):
    envs = make(Scripted, num_workers=0)
    envs.reset()
    envs.set_attr("result", {"info": {"crashed": True}})
    with pytest.warns(UserWarning, match="env_crashed"):
        assert set(envs.step([0])[4]) == {"env_crashed", "_env_crashed"}


def test_a_custom_space_comes_as_a_tuple(make, transport):
    class Words(spaces.Space):
        def sample(self, mask=None):
            return {"word"}

    envs = make(lambda: Echo(Words(), Words()), 2, transport=transport)
    assert envs.reset()[0] == ({"word"}, {"word"})
    envs.step(({"a"}, {"b"}))
    assert envs.get_attr("action") == ({"a"}, {"b"})


def test_buffers_may_be_larger_than_a_containers_dev_shm(make):
    envs = make(FaultyEnv, 2, env_kwargs={"padding": 5_000_000})
    envs.reset(seed=0)
    obs = envs.step([0, 0])[0]
    assert obs.nbytes > 64 << 20
    assert (obs[:, 4:] == obs[:, :1] + 1).all()
