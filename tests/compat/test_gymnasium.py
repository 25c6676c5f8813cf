"""The drop-in for AsyncVectorEnv, against the real one."""

import contextlib
import multiprocessing
import os
import time

import gymnasium
import numpy as np
import pytest
from gymnasium import error, spaces

import vecenv
from tests.envs import Echo, Gated, Mirror
from tests.support import NO_REPLAY, assert_same, kill, kinds
from vecenv.compat.gymnasium import AsyncVectorEnv
from vecenv.testing import FaultyEnv

CARTS = [lambda: gymnasium.make("CartPole-v1")] * 3


def test_it_equals_the_original_under_gymnasiums_wrappers():
    def wrapped(envs):
        wrappers = gymnasium.wrappers.vector
        return wrappers.NormalizeReward(wrappers.NormalizeObservation(envs))

    with (
        contextlib.closing(wrapped(gymnasium.vector.AsyncVectorEnv(CARTS, context="fork"))) as theirs,
        AsyncVectorEnv(CARTS) as envs,
    ):
        ours = wrapped(envs)
        assert ours.metadata == theirs.metadata
        assert len(envs.workers) == 3
        assert_same(ours.reset(seed=0), theirs.reset(seed=0))
        for _ in range(40):
            assert_same(ours.step(np.ones(3, int)), theirs.step(np.ones(3, int)))
        assert envs.np_random_seed == theirs.unwrapped.np_random_seed


def test_the_async_methods_and_their_errors(tmp_path):
    with AsyncVectorEnv([lambda: Gated(FaultyEnv())] * 2) as envs:
        for name in ("reset", "step", "call"):
            with pytest.raises(error.NoAsyncCallError) as caught:
                getattr(envs, f"{name}_wait")()
            assert caught.value.name == name
        envs.reset_async(seed=0)
        with pytest.raises(error.AlreadyPendingCallError):
            envs.step_async([0, 0])
        assert envs.reset_wait(timeout=60)[0].shape == (2, 4)
        envs.set_attr("gate", str(gate := tmp_path / "gate"))
        gate.touch()
        envs.step_async([1, 2])
        for attempt in (envs.reset, lambda: envs.call("resets"), lambda: envs.set_attr("gate", None)):
            with pytest.raises(error.AlreadyPendingCallError):
                attempt()
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step_wait(timeout=0.05)
        gate.unlink()
        assert envs.step_wait()[1].tolist() == [1.25, 1.5]
        envs.call_async("get_wrapper_attr", "resets")
        assert envs.call_wait() == (1, 1)
        envs.close(terminate=True)
        with pytest.raises(error.ClosedEnvironmentError):
            envs.step([0, 0])


def test_arguments():
    with pytest.raises(TypeError, match="worker="):
        AsyncVectorEnv(CARTS, worker=print)
    with pytest.raises(TypeError, match="device="):
        AsyncVectorEnv(CARTS, device="cpu")
    factories = [lambda high=high: Echo(spaces.Box(0, high, (2,))) for high in (1, 5)]
    with AsyncVectorEnv(factories, observation_mode="different", num_workers=1) as envs:
        assert envs.observation_space.high[:, 0].tolist() == [1, 5]
        assert envs.reset()[0] in envs.observation_space


@pytest.mark.filterwarnings("ignore")
def test_torchrl_collects_from_it_through_a_crash():
    torch, collectors = pytest.importorskip("torch"), pytest.importorskip("torchrl.collectors")
    from torchrl.envs import GymWrapper

    def collect(envs, between=lambda: None):
        env = GymWrapper(envs, categorical_action_encoding=True)
        env.set_seed(0)
        kind = getattr(collectors, "Collector", None) or collectors.SyncDataCollector
        collector = kind(
            env,
            lambda data: data.set("action", torch.ones(3, dtype=torch.long)),
            frames_per_batch=45,
            total_frames=90,
            trust_policy=True,
        )
        batches = [(batch.clone(), between())[0] for batch in collector]
        collector.shutdown()
        return batches

    same_step = gymnasium.vector.AutoresetMode.SAME_STEP
    theirs = collect(gymnasium.vector.AsyncVectorEnv(CARTS, context="fork", autoreset_mode=same_step))
    with AsyncVectorEnv(CARTS, autoreset_mode=same_step) as envs:
        ours = collect(envs, lambda: envs.events or kill(envs.workers[0].pid))
    for key in ("observation", ("next", "observation"), ("next", "reward"), ("next", "done")):
        assert torch.equal(ours[0][key], theirs[0][key])
        assert torch.equal(ours[1][key], theirs[1][key])
    assert ours[0]["next", "done"].any()
    assert kinds(envs) == ["exit"]


def test_errors_take_the_classes_that_the_original_raises():
    with AsyncVectorEnv([lambda: FaultyEnv("bug")]) as envs:
        envs.reset()
        with pytest.raises(ValueError, match="planted bug") as caught:
            envs.step([0])
        assert isinstance(caught.value, vecenv.EnvError)
        assert caught.value.phase == "step"
    with pytest.raises(RuntimeError, match="disagree"):
        AsyncVectorEnv([Echo, FaultyEnv])


def test_vector_rewards_come_as_from_the_original():
    def factory():
        return gymnasium.wrappers.TransformReward(
            FaultyEnv(episode_length=2), lambda reward: np.array([reward, 7])
        )

    options = {"autoreset_mode": "SameStep"}
    original = gymnasium.vector.AsyncVectorEnv([factory] * 2, context="fork", **options)
    with contextlib.closing(original) as theirs, AsyncVectorEnv([factory] * 2, **options) as ours:
        assert_same(ours.reset(seed=0), theirs.reset(seed=0))
        for _ in range(3):
            assert_same(ours.step([1, 2]), theirs.step([1, 2]))
        kill(ours.workers[0].pid)
        assert ours.step([0, 0])[1].tolist() == [[0, 0], [2, 7]]


GRAPH = spaces.Graph(spaces.Box(0, 1, (2,)), None, seed=0)
PAIR = spaces.Tuple([spaces.Discrete(9), spaces.Box(0, 1, (2,))])


@pytest.mark.parametrize(
    ("options", "actions"),
    [
        ({}, [0, 1]),
        ({"action_space": GRAPH}, (GRAPH.sample(), GRAPH.sample())),
        ({}, np.array([0.5, 1])),
        ({"action_space": spaces.Box(-1, 1, (3,))}, np.zeros((2, 4, 3), np.float32)),
        ({"action_space": PAIR}, (np.array([1, 2]), np.ones((2, 2), np.float32))),
        ({"action_space": PAIR}, ([1, 2], np.ones((2, 5)))),
        ({"obs": np.array([[0.1], [0.2]]), "reward": np.ones(1)}, np.array([0, 1], np.int32)),
        ({"obs": np.array([1.5, 2]), "observation_space": spaces.Box(0, 9, (2,), np.uint8)}, [0, 1]),
    ],
)
def test_what_fits_no_space_goes_through_as_in_the_original(options, actions):
    factories, same_step = [lambda: Mirror(**options)] * 2, {"autoreset_mode": "SameStep"}
    original = gymnasium.vector.AsyncVectorEnv(factories, context="fork", **same_step)
    with contextlib.closing(original) as theirs, AsyncVectorEnv(factories, **same_step) as ours:
        assert_same(ours.reset(), theirs.reset())
        for _ in range(3):
            assert_same(ours.step(actions), theirs.step(actions))


def test_max_concurrency_holds_through_a_kill(tmp_path):
    class Counting(FaultyEnv):
        def step(self, action):
            (mine := tmp_path / str(os.getpid())).touch()
            time.sleep(0.05)
            together = len(os.listdir(tmp_path))
            mine.unlink()
            return *super().step(action)[:4], {"together": together}

    with AsyncVectorEnv([Counting] * 4, max_concurrency=1) as envs:
        envs.reset()
        envs.call("arm", "kill", env_ids=[0])
        for _ in range(3):
            assert envs.step([0] * 4)[4]["together"].max() == 1
        assert kinds(envs) == ["exit"]
        assert len(envs.workers) == 4
    with pytest.raises(ValueError, match="max_concurrency"):
        AsyncVectorEnv([Counting], max_concurrency=0)


def test_a_method_may_have_a_keyword_called_name_and_workers_are_no_mpi_ranks(monkeypatch):
    class Named(FaultyEnv):
        def variable(self, name):
            return os.environ.get(name)

    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "3")
    with AsyncVectorEnv([Named]) as envs:
        envs.call_async("variable", name="OMPI_COMM_WORLD_RANK")
        assert envs.call_wait() == (None,)
        assert envs.call("variable", name="PATH") == (os.environ["PATH"],)
        envs.call_async(name="resets")
        assert envs.call_wait() == (0,)
        assert gymnasium.vector.VectorEnv in type(envs).__bases__  # which is where skrl looks


class Unordered(gymnasium.Env):
    """It needs no reset, and goes on after its end."""

    observation_space, action_space = spaces.Box(0, 99, (2,)), spaces.Discrete(2)
    steps = resets = 0

    def reset(self, *, seed=None, options=None):
        self.steps, self.resets = 0, self.resets + 1
        return np.float32([0, self.resets]), {"seed": -1 if seed is None else seed}

    def step(self, action):
        self.steps += 1
        return np.float32([self.steps, self.resets]), 1.0, self.steps in (2, 4), False, {}


@pytest.mark.parametrize("mode", list(gymnasium.vector.AutoresetMode))
def test_steps_before_the_first_reset_and_past_an_end_reach_the_env(mode, transport):
    original = gymnasium.vector.AsyncVectorEnv([Unordered] * 2, context="fork", autoreset_mode=mode)
    with (
        contextlib.closing(original) as theirs,
        AsyncVectorEnv([Unordered] * 2, autoreset_mode=mode, transport=transport) as ours,
    ):
        for _ in range(2):
            for _ in range(5):
                assert_same(ours.step([0, 1]), theirs.step([0, 1]))
            assert_same(ours.reset(), theirs.reset())
        assert {episode.length for episode in ours.pop_episodes()} == {2}
        assert not ours.events


def test_an_env_that_needs_a_reset_says_so_and_the_seed_waits_for_one():
    with AsyncVectorEnv(CARTS) as envs:
        with pytest.raises(error.ResetNeeded):
            envs.step([0] * 3)
        envs.reset()
        assert envs.step([0] * 3)[1].tolist() == [1] * 3
        assert envs.stats()["restarts"] == 0
    with AsyncVectorEnv([Unordered] * 2, seed=5) as envs:
        envs.step([0, 0])
        assert envs.reset()[1]["seed"].tolist() == [5, 6]


def test_an_env_that_fails_after_its_end_gives_crash_rows_until_it_is_reset():
    with AsyncVectorEnv([Unordered] * 2, autoreset_mode="Disabled", restart=NO_REPLAY) as envs:
        envs.reset()
        assert [envs.step([0, 0]) for _ in range(2)][-1][2].all()
        kill(envs.workers[0].pid)
        for _ in range(2):
            *_, truncated, info = envs.step([0, 0])
            assert truncated.tolist() == info["crashed"].tolist() == [True, False]
        envs.reset(options={"reset_mask": np.array([True, False])})
        assert envs.step([0, 0])[0][:, 0].tolist() == [1, 5]
        assert [episode.crashed for episode in envs.pop_episodes()] == [False, False]


class Blackout(Mirror):
    """An episode's last observation is `None`."""

    def __init__(self, nested):
        super().__init__()
        if nested:
            self.observation_space = spaces.Dict(view=self.observation_space)
            self.obs = {"view": self.obs}

    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        return None if terminated else obs, reward, terminated, truncated, info


def test_a_final_observation_may_be_none():
    factories = [lambda: Blackout(nested=False)] * 2
    original = gymnasium.vector.AsyncVectorEnv(factories, context="fork", autoreset_mode="SameStep")
    with contextlib.closing(original) as theirs, AsyncVectorEnv(factories, autoreset_mode="SameStep") as ours:
        assert_same(ours.reset(), theirs.reset())
        for _ in range(4):
            assert_same(ours.step(np.array([0, 1])), theirs.step(np.array([0, 1])))
