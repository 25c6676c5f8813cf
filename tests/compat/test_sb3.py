"""The drop-in for SubprocVecEnv, in the real Stable-Baselines3."""

import contextlib
import os

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests.adapters.envs import Village, spread, tictactoe
from tests.compat.test_gymnasium import Blackout
from tests.envs import Echo, Mirror
from tests.support import assert_same, has_torch, kill, kinds
from vecenv.testing import FaultyEnv

sb3 = pytest.importorskip("stable_baselines3")
from stable_baselines3.common.env_util import make_vec_env  # noqa: E402
from stable_baselines3.common.evaluation import evaluate_policy  # noqa: E402
from stable_baselines3.common.monitor import Monitor  # noqa: E402
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize  # noqa: E402

from vecenv.compat.sb3 import AgentsVecEnv, SubprocVecEnv  # noqa: E402

PPO = {"n_steps": 64, "batch_size": 64, "n_epochs": 2, "seed": 0, "device": "cpu"}


def test_ppo_learns_the_same_weights_as_with_dummy_vec_env():
    def train(kind):
        envs = make_vec_env("CartPole-v1", 2, seed=0, vec_env_cls=kind, env_kwargs={"max_episode_steps": 15})
        with contextlib.closing(VecNormalize(envs)) as envs:
            model = sb3.PPO("MlpPolicy", envs, **PPO).learn(512)
            return (
                model.policy.parameters_to_vector(),
                evaluate_policy(model, envs, 4),
                envs.env_is_wrapped(Monitor),
            )

    assert_same(train(SubprocVecEnv), train(DummyVecEnv))


@pytest.mark.parametrize(
    ("algorithm", "env_id", "options"),
    [
        ("PPO", "CartPole-v1", PPO),
        (
            "SAC",
            "Pendulum-v1",
            {"seed": 0, "device": "cpu", "train_freq": 8, "policy_kwargs": {"net_arch": [16]}},
        ),
    ],
)
def test_twenty_kills_change_no_weight(algorithm, env_id, options):
    def train(kind, kills, **pool_options):
        def callback(variables, _):
            if variables["self"].num_timesteps // 2 in kills:
                kill(envs.pool.workers[0].pid)
            return True

        arguments = {"env_kwargs": {"max_episode_steps": 15}, "vec_env_kwargs": pool_options}
        envs = make_vec_env(env_id, 2, seed=0, vec_env_cls=kind, **arguments)
        with contextlib.closing(VecNormalize(envs)) as normalized:
            model = getattr(sb3, algorithm)("MlpPolicy", normalized, **options).learn(512, callback)
            assert not kills or envs.pool.stats()["resumed"] == 2 * len(kills)
            return model.policy.parameters_to_vector(), [(one["r"], one["l"]) for one in model.ep_info_buffer]

    kills = np.random.default_rng(0).choice(range(1, 250), 20, replace=False).tolist()
    struck = train(SubprocVecEnv, kills, num_workers=1, restart=vecenv.RestartPolicy(max_restarts=20))
    assert_same(struck, train(DummyVecEnv, []))


def test_results_and_methods_equal_dummy_vec_envs():
    factories = [lambda: Echo(gymnasium.spaces.Dict(a=gymnasium.spaces.Box(0, 1, (2,))))] * 3
    theirs = DummyVecEnv(factories)
    with contextlib.closing(SubprocVecEnv(factories, "spawn", num_workers=2)) as ours:
        for envs in (ours, theirs):
            envs.seed(0)
            envs.set_options([{}, {"level": 1}, {}])
            envs.set_attr("pair", [1, 2], indices=[0, -1])
        assert_same(ours.reset(), dict(theirs.reset()))
        for _ in range(30):
            (obs, reward, done, infos), want = ours.step(np.ones(3, int)), theirs.step(np.ones(3, int))
            assert_same((obs, reward.astype(np.float32), done, infos), (dict(want[0]), *want[1:]))
        assert ours.reset_infos == theirs.reset_infos
        assert ours.get_attr("options") == theirs.get_attr("options")
        assert ours.get_attr("pair", 2) == [[1, 2]]
        assert callable(ours.get_attr("close", 0)[0])
        assert ours.has_attr("options")
        assert not ours.has_attr("pair")
        assert ours.env_method("has_wrapper_attr", "pair") == [True, False, True]
        with pytest.raises(AttributeError):
            ours.get_attr("nonsense")
    with pytest.raises(TypeError, match="autoreset_mode="):
        SubprocVecEnv(factories, autoreset_mode="next_step")


def test_maskable_ppo_trains_on_through_crashes():
    contrib = pytest.importorskip("sb3_contrib")

    class Masked(gymnasium.Wrapper):
        def action_masks(self):
            return np.array([self.unwrapped.state is not None, False])

        def step(self, action):
            assert action == 0
            return self.env.step(action)

    options = {"restart": vecenv.RestartPolicy(max_restarts=5, replay=False)}
    envs = make_vec_env(
        "CartPole-v1", 2, wrapper_class=Masked, vec_env_cls=SubprocVecEnv, vec_env_kwargs=options
    )
    cut = []

    def callback(variables, _):
        cut.extend(info for info in variables["infos"] if info.get("crashed"))
        if variables["self"].num_timesteps in (40, 200):
            kill(envs.pool.workers[1].pid)
        return True

    with contextlib.closing(envs):
        model = contrib.MaskablePPO("MlpPolicy", envs, **PPO).learn(384, callback)
        assert model.num_timesteps == 384
        assert kinds(envs.pool) == ["exit"] * 2
    assert [(info["TimeLimit.truncated"], info["terminal_observation"].shape) for info in cut] == [
        (True, (4,))
    ] * 2


def test_vector_rewards_pass_and_a_bug_is_also_the_originals_error():
    envs = SubprocVecEnv(
        [lambda: gymnasium.wrappers.TransformReward(FaultyEnv("bug", after=1), lambda r: [r, 7])]
    )
    try:
        envs.reset()
        assert envs.step(np.array([2]))[1].tolist() == [[1.5, 7]]
        with pytest.raises(EOFError, match="planted bug"):
            envs.step(np.array([0]))
    finally:
        envs.close()


PAIR = spaces.Tuple([spaces.Discrete(9)] * 2)


@pytest.mark.parametrize(
    ("options", "actions"),
    [
        ({"action_space": PAIR}, [(1, 2), (3, 4)]),
        ({"action_space": PAIR}, np.array([[1, 2], [3, 4]])),
        ({"action_space": spaces.Dict(a=PAIR)}, [{"a": (1, 2)}, {"a": (3, 4)}]),
        ({}, np.zeros((2, 4, 3), np.float16)),
        ({"reward": np.float32(0.1), "obs": np.array([0.1, 0.2])}, [0, "any"]),
        ({"reward": 2, "obs": np.ones((3, 3), np.uint8)}, np.array([0, 1], np.int32)),
        ({"reward": np.ones(1, np.float32), "obs": [1, 2]}, np.array([0, 1])),
    ],
)
def test_what_fits_no_space_goes_through_as_in_the_original(options, actions):
    factories = [lambda: Mirror(**options)] * 2
    original = sb3.common.vec_env.SubprocVecEnv(factories, "fork")
    with contextlib.closing(original) as theirs, contextlib.closing(SubprocVecEnv(factories)) as ours:
        assert_same(ours.reset(), theirs.reset())
        for _ in range(3):
            *arrays, infos = theirs.step(actions)
            assert_same(ours.step(actions), (*arrays, list(infos)))
        with pytest.raises(ValueError):
            ours.step(actions[:1])


def test_envs_may_differ_in_bounds_and_no_question_loads_torch():
    factories = [lambda n=n: Echo(spaces.Box(0, n, (2,)), spaces.Discrete(n)) for n in (2, 3)]
    with contextlib.closing(SubprocVecEnv(factories)) as envs:
        envs.seed(0)
        assert envs.reset().shape == (2, 2)
        assert envs.action_space.n == 2
        assert envs.env_is_wrapped(Monitor) == [False] * 2
        assert envs.has_attr("options")
        assert envs.get_attr("options")
        assert not any(map(has_torch, envs.pool.workers))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("nested", [False, True])
def test_a_last_observation_may_be_none(transport, workers, nested):
    factories = [lambda: Blackout(nested)] * 2
    original = sb3.common.vec_env.SubprocVecEnv(factories, "fork")
    drop_in = SubprocVecEnv(factories, num_workers=workers, transport=transport)
    with contextlib.closing(original) as theirs, contextlib.closing(drop_in) as ours:
        assert_same(ours.reset(), theirs.reset())
        for _ in range(4):
            *arrays, infos = theirs.step(np.array([0, 1]))
            assert_same(ours.step(np.array([0, 1])), (*arrays, list(infos)))
        assert infos[0]["terminal_observation"] is None


def test_agents_rows_are_those_of_supersuit(make_multi):
    supersuit = pytest.importorskip("supersuit")
    theirs = [supersuit.pettingzoo_env_to_vec_env_v1(spread()) for _ in range(2)]
    ours = AgentsVecEnv(make_multi(spread, 2))
    ours.seed(5)
    assert_same(ours.reset(), np.concatenate([env.reset(seed=5 + i)[0] for i, env in enumerate(theirs)]))
    for actions in np.random.default_rng(0).integers(5, size=(25, 6)):
        obs, rewards, dones, infos = ours.step(actions)
        results = [env.step(own) for env, own in zip(theirs, np.split(actions, 2))]
        expected = [np.concatenate(part) for part in zip(*results)]
        assert_same([obs, rewards], expected[:2])
        assert dones.tolist() == (expected[2] | expected[3]).astype(bool).tolist()
        last = [[info.get("terminal_observation") for info in each] for each in (infos, expected[4])]
        assert_same(*last)
        assert [bool(info.get("TimeLimit.truncated")) for info in infos] == dones.tolist()


def test_ppo_on_agents_learns_the_same_weights_through_kills(make_multi):
    weights = []
    for victims in ([], [1, 0]):
        envs = AgentsVecEnv(make_multi(spread, 2, num_workers=2))
        model = sb3.PPO("MlpPolicy", envs, **PPO)

        def strike(*_, model=model, envs=envs, victims=victims):
            if victims and model.num_timesteps % 222 == 0:
                kill(envs.pool.workers[victims.pop()].pid)
            return True

        model.learn(500, strike)
        weights.append(model.policy.parameters_to_vector())
    assert envs.pool.stats()["resumed"] == 2
    assert_same(*weights)


def test_an_agent_that_dies_early_has_empty_rows_until_its_env_ends(make_multi):
    envs = AgentsVecEnv(make_multi(lambda: Village({"a_0": (0, 2), "a_1": (0, 9)}), 1))
    envs.reset()
    assert np.array(envs.env_method("action_masks")).tolist() == [[True, True, False]] * 2
    steps = [envs.step(np.zeros(2, int)) for _ in range(6)]
    assert [step[1][0] for step in steps] == [1, 2, 0, 0, 0, 0]
    assert [step[2].tolist() for step in steps] == [[False, False]] * 5 + [[True, True]]
    assert [info["TimeLimit.truncated"] for info in steps[-1][3]] == [False, True]


def test_agents_that_take_turns_are_refused(make_multi):
    with pytest.raises(ValueError, match="take turns"):
        AgentsVecEnv(make_multi(tictactoe, 1))


@pytest.mark.parametrize("is_random", [False, True])
@pytest.mark.all_combinations
def test_a_replay_is_checked_by_observations_of_another_size_too(nothing_left, is_random):
    def widen(obs):
        return np.append(obs, os.urandom(1)[0] + os.urandom(1)[0] / 256 if is_random else 0)

    def factory():
        return gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), widen, None)

    with contextlib.closing(SubprocVecEnv([factory])) as envs:
        assert envs.reset().shape == (1, 5)
        envs.step(np.zeros(1, int))
        kill(envs.pool.workers[0].pid)
        _, _, dones, infos = envs.step(np.zeros(1, int))
        assert dones.tolist() == [is_random]
        assert not is_random or infos[0]["terminal_observation"].shape == (5,)
