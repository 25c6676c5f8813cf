"""`evaluate` plays a fixed list of whole games."""

import os
import signal

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers

import vecenv
from tests.envs import Gated
from tests.support import kill, kinds, zeros
from tests.worker.dice import Dice
from vecenv import Episode
from vecenv.testing import BattleEnv, FaultyEnv


def idle(obs):
    return zeros(len(obs))


def key_of(seed):
    return int(np.random.default_rng(seed).integers(2**31))


class Lottery(FaultyEnv):
    """Its infos name the episode. With `in_odd`, that fault strikes in each episode that has an odd key."""

    def __init__(self, in_odd=None):
        super().__init__(episode_length=4)
        self.in_odd = in_odd

    def reset(self, **options):
        result = super().reset(**options)
        self.arm(self.in_odd if self._key % 2 else None, "step", 2)
        return result

    def step(self, action):
        return *super().step(action)[:4], {"key": self._key}


def keys(episodes):
    return sorted(episode.info["key"] for episode in episodes if not episode.crashed)


def test_short_episodes_are_not_favoured(make, transport, mode):
    kwargs = [{"episode_length": length} for length in (1, 9, 4)]
    envs = make(FaultyEnv, env_kwargs=kwargs, autoreset_mode=mode, transport=transport, num_workers=2)
    played = envs.evaluate(idle, 8)
    assert [(e.env_id, e.length) for e in played] == [(0, 1)] * 3 + [(1, 9)] * 3 + [(2, 4)] * 2
    assert envs.get_attr("resets") == (3, 3, 2)
    assert [e.env_id for e in envs.evaluate(idle, 1)] == [0]
    assert envs.pop_episodes() == []
    assert envs.stats()["recent_returns"] == []
    with pytest.raises(ValueError, match=r"call reset\(\) first"):
        envs.step([0] * 3)
    envs.reset()
    assert ("final_obs" in envs.step([0] * 3)[4]) == (mode == "same_step")
    assert [e.env_id for e in envs.pop_episodes()] == [0]


def test_it_equals_plain_loops(make, mode, device):
    expected = []
    for k in sorted(range(12), key=lambda k: k % 3):
        env = gymnasium.make("CartPole-v1")
        (obs, _), length, over = env.reset(seed=5 + k), 0, False
        while not over:
            obs, _, over, *_ = env.step(int(obs[2] > 0))
            length += 1
        expected.append(Episode(k % 3, length, length, False, {}))
    envs = make("CartPole-v1", 3, autoreset_mode=mode, device=device)
    assert envs.evaluate(lambda obs: (obs[:, 2] > 0).long(), 12, seed=5) == expected


def test_envs_that_use_the_global_generators_score_the_same_in_any_pool(make):
    pools = [make(Dice, count, env_kwargs={"steps": ["by name"]}, num_workers=1) for count in (1, 4)]
    one, four = (sorted(episode.score for episode in envs.evaluate(idle, 6, seed=3)) for envs in pools)
    assert one == four
    assert len(set(one)) == 6


def test_with_no_seed_it_takes_the_pools_and_then_new_ones(make):
    envs, twin = (make(Lottery, 2, seed=20) for _ in range(2))
    first, second = keys(envs.evaluate(idle, 4)), keys(envs.evaluate(idle, 4))
    assert first == sorted(map(key_of, range(20, 24)))
    assert not set(first) & set(second)
    assert [keys(twin.evaluate(idle, 4)) for _ in range(2)] == [first, second]


def test_a_kill_does_not_change_which_episodes_are_played(make, transport, mode):
    envs = make(Lottery, 2, autoreset_mode=mode, transport=transport)
    starts = zeros(2)

    def policy(obs, env_ids, first):
        starts[env_ids] += first
        if starts[0] == 2 and obs[0, 1] == 2:
            kill(envs.workers[0].pid)
        return idle(obs)

    played = envs.evaluate(policy, 4, seed=0, inputs=("env_ids", "first"))
    assert keys(played) == sorted(map(key_of, range(4)))
    assert starts.tolist() == [3, 2]


@pytest.mark.parametrize(("fault", "num_workers"), [("raise", 0), ("raise", 3), ("segfault", 1)])
def test_episodes_that_always_fail_are_returned_as_crashed_and_no_others(make, fault, num_workers):
    envs = make(Lottery, 3, env_kwargs={"in_odd": fault}, num_workers=num_workers)
    played = envs.evaluate(idle, 30, seed=0)
    sound = sorted(key for key in map(key_of, range(30)) if key % 2 == 0)
    assert keys(played) == sound
    assert [(e.length, e.score) for e in played if e.crashed] == [(2, 3)] * (30 - len(sound))


def test_max_steps_truncates(make, make_multi, mode):
    for maker, policy in ((make, idle), (make_multi, lambda step: {"agent": zeros((len(step.first), 1))})):
        envs = maker(Lottery, 2, autoreset_mode=mode)
        played = envs.evaluate(policy, 3, seed=0, max_steps=3)
        assert [(e.length, e.total_reward, e.crashed) for e in played] == [(3, 6, False)] * 3
        assert keys(played) == sorted(map(key_of, range(3)))
    with pytest.raises(ValueError, match="max_steps"):
        envs.evaluate(idle, 1, max_steps=0)


class Arcade(Lottery):
    """Three lives of three steps. Each step earns 10."""

    def step(self, action):
        obs, *_, info = super().step(action)
        return obs, 10.0, self._steps == 9, False, {**info, "lives": 3 - self._steps // 3}


class EndsWithEachLife(gymnasium.Wrapper):
    game_over = True

    def reset(self, **options):
        if self.game_over:
            self.lives = 3
            return self.env.reset(**options)
        obs, *_, info = self.env.step(0)
        return obs, info

    def step(self, action):
        obs, reward, self.game_over, _, info = self.env.step(action)
        lost = info["lives"] < self.lives
        self.lives = info["lives"]
        return obs, np.sign(reward), lost, False, info


@pytest.fixture(params=["RecordEpisodeStatistics", "Monitor"])
def recorder(request):
    if request.param == "Monitor":
        return pytest.importorskip("stable_baselines3.common.monitor").Monitor
    return wrappers.RecordEpisodeStatistics


def test_an_episode_is_a_whole_game_even_in_a_pool_that_was_in_the_middle_of_one(make, recorder):
    envs = make(Arcade, wrappers=[recorder, EndsWithEachLife])
    envs.reset()
    for _ in range(4):
        envs.step([0])
    assert [(e.total_reward, e.score) for e in envs.pop_episodes()] == [(3, 30)]
    played = envs.evaluate(idle, 2, seed=0)
    assert [(e.score, e.total_reward, e.length, e.info["lives"]) for e in played] == [(90, 7, 7, 0)] * 2
    assert keys(played) == sorted(map(key_of, range(2)))
    assert [e.score for e in envs.evaluate(idle, 2, max_steps=4)] == [50, 50]
    assert not envs.events


def test_a_game_is_not_cut_by_a_recycling(make):
    chain = [wrappers.RecordEpisodeStatistics, EndsWithEachLife]
    envs = make(Arcade, wrappers=chain, restart=vecenv.RestartPolicy(recycle_episodes=1))
    assert [episode.score for episode in envs.evaluate(idle, 3)] == [90] * 3
    assert kinds(envs) == ["recycle"] * 2


def test_a_game_that_an_outer_wrapper_ends_is_over(make):
    class Succeeds(gymnasium.Wrapper):
        def step(self, action):
            obs, reward, *_, info = self.env.step(action)
            return obs, reward, obs[1] == 2, False, info

    for outer in (Succeeds, lambda env: wrappers.TimeLimit(env, 2)):
        played = make(Arcade, wrappers=[wrappers.RecordEpisodeStatistics, outer]).evaluate(idle, 2, seed=0)
        assert [episode.score for episode in played] == [20, 20]
        assert keys(played) == sorted(map(key_of, range(2)))


def test_atari_under_sb3s_wrappers_scores_what_a_plain_game_does(make):
    atari = pytest.importorskip("stable_baselines3.common.atari_wrappers")
    monitor = pytest.importorskip("stable_baselines3.common.monitor").Monitor
    pytest.importorskip("ale_py")
    name = "ale_py:ALE/SpaceInvaders-v5"
    env = gymnasium.make(name, repeat_action_probability=0)
    env.reset(seed=0)
    score, over = 0, False
    while not over:
        _, reward, over, *_ = env.step(0 if env.unwrapped.ale.lives() < 3 else 1)
        score += reward
    chain = [monitor, atari.EpisodicLifeEnv, atari.ClipRewardEnv]
    envs = make(name, env_kwargs={"repeat_action_probability": 0}, wrappers=chain)
    (episode,) = envs.evaluate(lambda obs, info: 1 * (info["lives"] == 3), 1, seed=0, inputs=["info"])
    assert episode.score == score > episode.total_reward
    assert episode.info["lives"] == 0


@pytest.mark.parametrize("own_mode", ["NextStep", "SameStep", "Disabled"])
def test_a_batched_env_plays_in_rounds(make, own_mode):
    def factory(num_envs):
        members = [lambda n=n: wrappers.TimeLimit(Lottery(), n) for n in (2, 4)]
        return gymnasium.vector.SyncVectorEnv(members, autoreset_mode=own_mode)

    played = make(factory, 4, batched=True, num_workers=2).evaluate(idle, 7, seed=0)
    assert [(e.env_id, e.length) for e in played] == [(0, 2)] * 2 + [(1, 4)] * 2 + [(2, 2)] * 2 + [(3, 4)]
    assert keys(played) == sorted(map(key_of, range(7)))


def test_envs_that_take_no_seed_play_a_cut_episode_again(make_multi, mode):
    envs = make_multi(BattleEnv, 2, env_kwargs={"episode_limit": 3}, autoreset_mode=mode)
    calls = []

    def policy(step):
        calls.append(step)
        if len(calls) in (2, 4):
            kill(envs.workers[0].pid)
        return {"agent": step.behaviors["agent"].action_mask.argmax(axis=2)}

    played = envs.evaluate(policy, 5)
    assert [(e.env_id, e.length, e.info["battle_won"]) for e in played] == [(0, 3, 0)] * 3 + [(1, 3, 0)] * 2


def test_one_that_is_interrupted_leaves_no_episodes_behind(make, transport, tmp_path):
    class Interrupting(Gated):
        def step(self, action):
            if self.gate and os.path.exists(self.gate):
                os.kill(trainer, signal.SIGINT)
            return super().step(action)

    trainer, gate = os.getpid(), tmp_path / "gate"
    envs = make(FaultyEnv, env_kwargs={"episode_length": 1}, wrappers=[Interrupting], transport=transport)
    gate.touch()
    envs.set_attr("gate", str(gate))
    with pytest.raises(KeyboardInterrupt):
        envs.evaluate(idle, 2)
    gate.unlink()
    envs.reset()
    assert envs.pop_episodes() == []
    assert envs.stats()["episodes"] == 0
    assert "final_obs" in envs.step([0])[4]
    assert len(envs.pop_episodes()) == 1
