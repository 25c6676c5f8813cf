"""Every kind of env gives in another Python what it gives in ours."""

import json
import sys

import gymnasium
import numpy as np
import psutil
import pytest

import vecenv
from tests.adapters.test_rllib import FORMS, Turns
from tests.support import NO_REPLAY, ROOT, assert_same, kill, kinds, other_python, run, side_packages, zeros
from vecenv.config import load_callable

pytestmark = pytest.mark.filterwarnings("ignore:This env cannot take a seed")


def elsewhere(name, *paths):
    return vecenv.external_env(name, sys.executable, {"PYTHONPATH": ":".join(map(str, [ROOT, *paths]))})


def assert_they_play_alike(there, here, steps=40):
    assert there.behavior_specs == here.behavior_specs
    assert_same(there.reset(seed=3), here.reset(seed=3))
    for _ in range(steps):
        actions = here.sample_actions()
        assert_same(there.step(actions), here.step(actions))
    assert there.pop_episodes() == here.pop_episodes()
    assert not there.events


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum", "Blackjack-v1", "Taxi"])
def test_gymnasium_ids_under_wrappers(make, name):
    wrappers = [gymnasium.wrappers.NormalizeReward, lambda env: gymnasium.wrappers.TimeLimit(env, 15)]
    there, here = (make(env, 2, wrappers=wrappers, seed=0) for env in (elsewhere(f"gymnasium:{name}"), name))
    assert_they_play_alike(there, here)
    assert there.metadata == here.metadata
    assert there.get_attr("spec")[0].id == here.spec.id


def spaces_of_all_sorts():
    from tests.envs import Echo

    spaces = gymnasium.spaces
    parts = {
        "z": spaces.MultiDiscrete([2, 3], np.int32, start=[1, -1]),
        "text": spaces.Text(5, charset="abc"),
        "graph": spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
        "rows": spaces.Sequence(spaces.MultiBinary([2, 2]), stack=True),
        "either": spaces.OneOf([spaces.Discrete(2, start=4), spaces.Box(-1, 1, (), np.float64)]),
    }
    return Echo(spaces.Tuple([spaces.Dict(list(parts.items())), spaces.Box(0, 255, (99, 99), np.uint8)]))


def test_spaces_of_all_sorts(make):
    there = make(elsewhere(f"{__name__}:spaces_of_all_sorts"), seed=0)
    assert_they_play_alike(there, make(spaces_of_all_sorts, seed=0), 5)


def rllib_style(form):
    return type("Game", (Turns,), FORMS[form])()


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("mpe2.simple_speaker_listener_v4:parallel_env", {}),
        ("pettingzoo.classic.tictactoe_v3:env", {}),
        ("tests.adapters.envs:Workshop", {"lives": {"a_0": (0, 3), "a_1": (2, 9)}, "fixed": False}),
        *[(f"{__name__}:rllib_style", {"form": form}) for form in FORMS],
        ("vecenv.testing:BattleEnv", {}),
        ("lbforaging:Foraging-8x8-2p-1f-v3", {}),
    ],
)
def test_envs_with_several_agents(make_multi, name, kwargs):
    pytest.importorskip(name.partition(":")[0])
    local = name if "-" in name else load_callable(name)
    there, here = (make_multi(env, 2, env_kwargs=kwargs, seed=0) for env in (elsewhere(name), local))
    assert_they_play_alike(there, here)


def test_pettingzoo_wrappers_take_it(make_multi):
    conversions = pytest.importorskip("pettingzoo.utils.conversions")
    name = "mpe2.simple_spread_v4:env"
    there, here = (
        make_multi(env, wrappers=[conversions.aec_to_parallel], seed=0)
        for env in (elsewhere(name), load_callable(name))
    )
    assert_they_play_alike(there, here)


def test_a_batched_env(make):
    options = {
        "batched": True,
        "num_workers": 2,
        "seed": 0,
        "wrappers": [gymnasium.wrappers.vector.NormalizeReward],
    }
    there, here = (make(env, 6, **options) for env in (elsewhere("gymnasium:CartPole-v1"), "CartPole-v1"))
    assert_they_play_alike(there, here)


@pytest.mark.parametrize("version", ["0.23.1", "0.26.2"])
def test_old_gym(make, version):
    folder, kwargs = side_packages(f"gym-{version}"), {"disable_env_checker": True} if "26" in version else {}
    there = make(elsewhere("gym:Pendulum-v1", folder), env_kwargs=kwargs, seed=0)
    assert (
        there.reset(seed=1)[0].tolist() == there.reset(seed=1)[0].tolist() != there.reset(seed=2)[0].tolist()
    )
    ends = [there.step([[0.0]])[2:4] for _ in range(200)]
    assert [(bool(terminated), bool(truncated)) for terminated, truncated in ends[-2:]] == [(0, 0), (0, 1)]


def test_a_smac_like_env_with_no_gym_and_its_relaunch(make_multi, far):
    envs = make_multi(far("Skirmish"))
    step = envs.reset()
    steps = [envs.step({"agent": np.array([[1, 1]])}) for _ in range(3)]
    assert step.behaviors["agent"].action_mask[0, 0].tolist() == [1, 1, 0]
    assert steps[1].state.tolist() == [[2, 7]]
    assert [episode.info for episode in envs.pop_episodes()] == [{"battle_won": True}]
    envs.set_attr("game_dies", True)
    assert envs.step({"agent": np.array([[1, 1]])}).crashed.all()
    assert kinds(envs) == ["simulator_exit"]


PLAIN_LOOP = """
import json, sys, gym, numpy
assert (sys.version_info[:2], gym.__version__, numpy.__version__[0]) == ((3, 8), "0.21.0", "1")
env = gym.make("CartPole-v1")
env.seed(int(sys.argv[1]))
rows = [env.reset().tolist()]
for t in range(120):
    obs, reward, done, info = env.step(t % 3 % 2)
    rows.append([obs.tolist(), reward, done, (env.reset() if done else obs).tolist()])
print(json.dumps(rows))
"""


def test_gym_0_21_equals_a_plain_loop_and_survives_a_kill_and_a_hang(make):

    python = other_python("gym-0.21")
    first, *rows = json.loads(run(python, "-c", PLAIN_LOOP, 7).stdout)
    envs = make(vecenv.external_env("gym:CartPole-v1", python), 3, timeouts=vecenv.Timeouts(step=3))
    assert envs.reset(seed=7)[0][0].tolist() == first
    for t, (last, reward, done, shown) in enumerate(rows):
        if t in (30, 60):
            (simulator,) = psutil.Process(envs.workers[t // 30].pid).children()
            kill(simulator.pid) if t == 30 else simulator.suspend()
        obs, rewards, terminated, _, info = envs.step([t % 3 % 2] * 3)
        assert (obs[0].tolist(), rewards[0], terminated[0]) == (shown, reward, done)
        assert not done or info["final_obs"][0].tolist() == last
        assert list(info.get("crashed", [False] * 3)) == [False, False, t == 60]
    assert kinds(envs) == ["simulator_exit", "timeout"]
    assert sum(row[2] for row in rows) > 2


def test_the_statistics_of_gym_0_21s_wrappers_outlive_a_restart(make):
    variables = {"PYTHONPATH": ROOT / "tests/external"}
    envs = make(
        vecenv.external_env("far_envs:normalized_cartpole", other_python("gym-0.21"), variables),
        seed=0,
        restart=NO_REPLAY,
    )
    envs.reset()
    for _ in range(50):
        envs.step(zeros(1))
    envs.state_dict()  # which takes a snapshot
    (before,), (episodes,) = envs.get_attr("obs_rms"), envs.get_attr("episode_count")
    kill(envs.workers[0].pid)
    assert envs.step(zeros(1))[4]["crashed"].all()
    assert before.count > 50
    assert episodes > 2
    assert envs.get_attr("obs_rms")[0].count == pytest.approx(before.count + 1)
    assert envs.get_attr("episode_count") == (episodes,)
