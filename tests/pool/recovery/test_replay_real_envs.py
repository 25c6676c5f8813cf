"""Through kills at random moments, real envs under real wrappers equal a plain loop."""

import functools
import importlib
import random

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers

from tests.pool.recovery.replaying import PATIENT, Wander, play, strike, without_times
from tests.support import assert_same, kill

pytestmark = pytest.mark.filterwarnings("ignore")


def build(name, wrapping, **kwargs):
    env = gymnasium.make(name, **kwargs)
    is_wrapped = wrapping != "bare"
    if name.startswith("minigrid"):
        env = importlib.import_module("minigrid.wrappers").ImgObsWrapper(env) if is_wrapped else Words(env)
    if not is_wrapped:
        return env
    recorder = wrappers.RecordEpisodeStatistics
    if wrapping == "monitored":
        recorder = importlib.import_module("stable_baselines3.common.monitor").Monitor
    env = recorder(wrappers.TimeLimit(env, 25))
    return wrappers.FrameStackObservation(wrappers.NormalizeReward(wrappers.NormalizeObservation(env)), 3)


class Words(gymnasium.Wrapper):
    """MiniGrid's missions, in a space that `SyncVectorEnv` batches as a pool does."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space = gymnasium.spaces.Dict(
            {**env.observation_space, "mission": gymnasium.spaces.Text(99)}
        )


@pytest.mark.parametrize("wrapping", ["bare", "wrapped", pytest.param("monitored", marks=pytest.mark.long)])
@pytest.mark.parametrize(
    ("module", "name", "kwargs", "steps"),
    [
        ("gymnasium", "Acrobot-v1", {"max_episode_steps": 40}, 150),
        ("Box2D", "LunarLander-v3", {}, 300),
        ("Box2D", "BipedalWalker-v3", {"max_episode_steps": 60}, 400),
        ("mujoco", "Hopper-v5", {}, 150),
        ("ale_py", "ale_py:ALE/Breakout-v5", {"obs_type": "grayscale", "max_episode_steps": 70}, 160),
        ("minigrid", "minigrid:MiniGrid-Dynamic-Obstacles-Random-6x6-v0", {}, 150),
    ],
    ids=["classic", "box2d", "one world", "mujoco", "ale", "minigrid"],
)
def test_a_gymnasium_env(make, module, name, kwargs, steps, wrapping):
    pytest.importorskip(module)
    factory = functools.partial(build, name, wrapping, **kwargs)
    envs = make(factory, 2, num_workers=1, seed=0, restart=PATIENT)
    plain = gymnasium.vector.SyncVectorEnv([factory] * 2, autoreset_mode="SameStep")
    assert_same(envs.reset()[0], plain.reset(seed=0)[0])
    rng = random.Random(0)
    struck = rng.sample(range(steps - 2), 4)
    episodes = 0
    for step in range(steps):
        actions = envs.sample_actions()
        envs.send(actions)
        if step in struck:
            strike(envs, rng)
        *ours, info, _ = envs.recv()
        *theirs, their_info = plain.step(actions)
        assert_same(ours, theirs)
        np.testing.assert_equal(
            without_times(info.get("final_info")), without_times(their_info.get("final_info"))
        )
        episodes += (ours[2] | ours[3]).sum()
    assert episodes >= 2
    assert envs.stats()["resumed"] >= 4


@pytest.mark.parametrize(
    ("module", "maker", "kwargs"),
    [
        ("mpe2.simple_spread_v4", "parallel_env", {"max_cycles": 15}),
        ("pettingzoo.butterfly.knights_archers_zombies_v11", "parallel_env", {"spawn_delay": 2}),
        ("pettingzoo.classic.connect_four_v3", "env", {}),
        ("mpe2.simple_tag_v4", "env", {"max_cycles": 6}),
    ],
)
@pytest.mark.parametrize("is_wrapped", [False, True], ids=["bare", "wrapped"])
def test_a_pettingzoo_env(make_multi, module, maker, kwargs, mode, is_wrapped):
    """Other tests show that a pool with no failure equals a plain loop."""
    pytest.importorskip(module)

    def factory():
        env = getattr(importlib.import_module(module), maker)(**kwargs)
        if is_wrapped and "connect_four" not in module:  # whose observations are dicts
            supersuit = importlib.import_module("supersuit")
            env = supersuit.frame_stack_v1(supersuit.clip_reward_v0(supersuit.flatten_v0(env)), 3)
        return env

    def run(workers, kills):
        envs = make_multi(
            factory,
            2,
            num_workers=workers,
            autoreset_mode=mode,
            seed=0,
            restart=PATIENT,
        )
        return [envs.reset(), *play(envs, 200, kills)], envs.stats()["resumed"]

    results, resumed = run(1, 4)
    assert_same(results, run(0, 0)[0])
    assert resumed >= 4


def test_a_monitor_has_each_episode_once(make, tmp_path):
    monitor = pytest.importorskip("stable_baselines3.common.monitor").Monitor

    class DiesAfterItsRow(gymnasium.Wrapper):
        def step(self, action):
            result = super().step(action)
            if result[2] and not (mark := tmp_path / "died").exists() and self.env.get_total_steps() > 20:
                mark.touch()
                raise RuntimeError("a planted failure")
            return result

    def run(name, outer, kills):
        envs = make(lambda: outer(monitor(Wander(length=4), str(tmp_path / name))), seed=0, restart=PATIENT)
        envs.reset()
        results = play(envs, 2400, kills)
        lines = (tmp_path / f"{name}.monitor.csv").read_text().splitlines()[2:]
        return results, [line.rpartition(",")[0] for line in lines], envs.call("get_episode_rewards")

    ours = run("struck", DiesAfterItsRow, 1)
    assert_same(ours, run("calm", gymnasium.Wrapper, 0))
    assert len(ours[1]) == 600
    assert (tmp_path / "died").exists()


class Lives(gymnasium.Wrapper):
    """As SB3's `EpisodicLifeEnv`, whose module takes long to import."""

    was_real_done = True
    lives = 0

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.was_real_done = terminated or truncated
        terminated = terminated or info["lives"] < self.lives
        self.lives = info["lives"]
        return obs, reward, terminated, truncated, info

    def reset(self, **arguments):
        obs, *_, info = self.env.reset(**arguments) if self.was_real_done else self.env.step(0)
        self.lives = info["lives"]
        return obs, info


def test_a_game_whose_lives_are_episodes(make):
    pytest.importorskip("ale_py")

    def run(workers, kills):
        options = {"env_kwargs": {"obs_type": "ram"}, "wrappers": [Lives], "seed": 0, "restart": PATIENT}
        envs = make("ale_py:ALE/Breakout-v5", num_workers=workers, **options)
        envs.reset()
        return play(envs, 500, kills), envs.stats()["episodes"]

    ours = run(1, 5)
    assert_same(ours, run(0, 0))
    assert ours[1] > 6


def test_each_video_is_written_once_and_whole(make, tmp_path):
    pytest.importorskip("moviepy")

    def run(name, kills_at):
        video = functools.partial(
            wrappers.RecordVideo, video_folder=tmp_path / name, episode_trigger=lambda _: True
        )
        kwargs = {"render_mode": "rgb_array", "max_episode_steps": 5}
        with make("Pendulum-v1", env_kwargs=kwargs, wrappers=[video], seed=0) as envs:
            envs.reset()
            for step in range(12):
                if step == kills_at:
                    kill(envs.workers[0].pid)
                envs.step([[0.5]])
        return {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()}

    videos = run("struck", 7)
    assert len(videos) == 3
    assert videos == run("calm", None)
