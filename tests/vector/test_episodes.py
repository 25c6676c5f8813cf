"""`pop_episodes`."""

import gymnasium
import numpy as np
import pytest

from tests.adapters.envs import Village
from tests.envs import Scripted
from tests.support import kill, zeros
from vecenv import Episode
from vecenv.testing import BattleEnv, FaultyEnv


def idle(obs):
    return zeros(len(obs))


def test_episodes_come_once_and_oldest_first(make, transport):
    wrappers = [lambda env: gymnasium.wrappers.TransformReward(env, lambda reward: 2 * reward)]
    kwargs = [{"episode_length": length} for length in (3, 2)]
    envs = make(FaultyEnv, env_kwargs=kwargs, wrappers=wrappers, transport=transport)
    envs.reset()
    for _ in range(5):
        envs.step([0, 0])
    short, long = Episode(1, 6.0, 2, False, {}), Episode(0, 12.0, 3, False, {})
    assert envs.pop_episodes() == [short, long, short]
    assert envs.pop_episodes() == []
    envs.reset()
    assert envs.pop_episodes() == []
    assert envs.stats()["recent_lengths"] == [2, 3, 2]


@pytest.mark.parametrize("before", [0, 2, 3, 4])
def test_a_crash_ends_an_episode_with_what_it_had_earned(make, transport, mode, before):
    envs = make(FaultyEnv, env_kwargs={"episode_length": 3}, autoreset_mode=mode, transport=transport)
    envs.reset()
    for step in range(1, before + 1):
        envs.step([0])
        if step == 3 and mode != "same_step":
            envs.step([0]) if mode == "next_step" else envs.reset()
    kill(envs.workers[0].pid)
    envs.step([0])
    lost = Episode(0, sum(range(before % 3 + 1)), before % 3, True, {})
    assert envs.pop_episodes() == [Episode(0, 6.0, 3, False, {})] * (before >= 3) + [lost]
    assert envs.stats()["episodes"] == (before >= 3)


def test_an_episode_has_the_small_values_of_its_last_info(make, transport, mode):
    def factory():
        env = Scripted()
        info = {
            "won": np.True_,
            "text": "x" * 5000,
            "frame": np.zeros(999),
            "at": np.ones(2),
            7: np.array(0.5),
        }
        env.result = {
            "over": True,
            "reward": 2.0,
            "info": {**info, "deep": {"kills": np.uint8(3), "name": "n"}},
        }
        return gymnasium.wrappers.RecordEpisodeStatistics(env)

    envs = make(factory, 2, num_workers=1, autoreset_mode=mode, transport=transport)
    envs.reset()
    envs.step([0, 0])
    for episode in (episodes := envs.pop_episodes()):
        recorded = episode.info.pop("episode")
        assert (recorded["r"], recorded["l"]) == (2, 1)
        kept = {"won": True, "text": "x" * 5000, "at": np.ones(2), 7: 0.5, "deep": {"kills": 3, "name": "n"}}
        assert repr(episode.info) == repr(kept)
        assert episode == Episode(episode.env_id, 2, 1, False, kept, score=2)
    assert len(episodes) == 2


def test_the_latest_ten_thousand_are_kept(make):
    envs = make(FaultyEnv, 64, num_workers=1, env_kwargs={"episode_length": 1})
    envs.reset()
    assert len(envs.rollout(idle, 200).episodes) == 12_800
    envs.step([2] * 64)
    envs.close()
    episodes = envs.pop_episodes()
    assert len(episodes) == 10_000
    assert [e.total_reward for e in episodes[-65:]] == [1] + [1.5] * 64


def test_several_agents_sum_the_team_reward_or_else_everyones(make_multi):
    envs = make_multi(lambda: Village({"a_0": (0, 9), "a_1": (0, 2)}))
    envs.reset()
    for _ in range(6):
        envs.step({"a": [[0, 0]]})
    assert [(episode.total_reward, episode.length) for episode in envs.pop_episodes()] == [(21 + 3, 6)]
    envs, total = make_multi(BattleEnv, seed=0), 0.0
    envs.reset()
    while not (episodes := envs.pop_episodes()):
        total += (step := envs.step(envs.sample_actions())).team_reward[0]
    assert total
    assert (episodes[0].total_reward, episodes[0].info) == (total, step.final.infos[0])
