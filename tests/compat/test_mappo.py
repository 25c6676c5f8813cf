"""The drop-in for MAPPO's and HARL's class. Neither is a package, so a plain loop is the reference."""

import contextlib
import functools
import types

import numpy as np
import psutil
import pytest
from gymnasium import spaces

from tests.support import NO_REPLAY, assert_same, kill, kinds
from vecenv.compat.mappo import ShareSubprocVecEnv, SubprocVecEnv
from vecenv.testing import BattleEnv


class Team(BattleEnv):
    """As their StarCraft env: lists for spaces, a done flag and an info for each agent, and a broken getter."""

    def __init__(self, seed=0):
        super().__init__(episode_limit=6, seed=seed)
        self.observation_space, self.share_observation_space = [[10, [1, 10]]] * 3, [[9]] * 3
        self.action_space = [spaces.Discrete(5)] * 3

    def seed(self, seed):
        self._seed = seed

    def get_env_info(self):
        raise NotImplementedError

    def view(self):
        return self.get_obs(), [self.get_state().astype(float)] * 3, self.get_avail_actions()

    def reset(self):
        super().reset()
        return self.view()

    def step(self, actions):
        assert actions.shape == (3, 1)
        reward, done, info = super().step(actions[:, 0])
        infos = [
            {"bad_transition": "episode_limit" in info, "battles_game": self._episode_count} for _ in range(3)
        ]
        obs, state, available = self.view()
        return (
            obs,
            state,
            [[reward]] * 3,
            np.array([done or not health for health in self._allies]),
            infos,
            available,
        )


def last_legal(available):
    return (available * np.arange(5)).argmax(-1)[..., None]


@pytest.fixture
def envs(nothing_left, transport):
    factories = [lambda seed=seed: Team(seed) for seed in range(2)]
    with contextlib.closing(ShareSubprocVecEnv(factories, transport=transport)) as envs:
        yield envs


def test_it_equals_a_plain_loop(envs):
    assert (envs.num_envs, envs.n_agents, envs.observation_space[0], envs.action_space[2].n) == (
        2,
        3,
        [10, [1, 10]],
        5,
    )
    with contextlib.closing(Team(1)) as plain:
        *_, available = first = envs.reset()
        assert_same([part[1] for part in first], list(map(np.array, plain.reset())))
        for _ in range(20):
            *_, available = step = envs.step(actions := last_legal(available))
            obs, state, rewards, dones, infos, legal = plain.step(actions[1])
            if dones.all():
                infos[0].update(original_obs=obs, original_state=state, original_avail_actions=legal)
                obs, state, legal = plain.reset()
            wanted = [*map(np.array, (obs, state, rewards, dones)), infos, np.array(legal)]
            assert_same([part[1] for part in step], wanted)
        assert plain.resets > 2


@pytest.mark.parametrize("steps", [0, 1, 7])
@pytest.mark.parametrize("victim", ["worker", "game"])
def test_a_crash_is_a_bad_transition_and_no_terminal(envs, victim, steps):
    first = obs, state, available = envs.reset()
    for _ in range(steps):
        obs, state, *_, available = envs.step(last_legal(available))
    kill(envs.pool.workers[0].pid if victim == "worker" else envs.pool.get_attr("game_pid")[0])
    *_, rewards, dones, infos, after = envs.step(last_legal(available))
    assert rewards.shape == (2, 3, 1)
    assert not rewards[0].any()
    assert dones[0].all()
    assert dones.dtype == bool
    assert all(info["bad_transition"] and info["crashed"] for info in infos[0])
    assert "crashed" not in infos[1][0]
    assert_same(
        [np.array(infos[0][0][key]) for key in ("original_obs", "original_state")], [obs[0], state[0]]
    )
    assert ("battles_game" in infos[0][0]) == bool(steps)
    assert len(kinds(envs.pool)) == 1
    assert "crashed" not in envs.step(last_legal(after))[4][0][0]
    assert len(first) == 3
    assert len(psutil.Process(envs.pool.workers[0].pid).children()) == 1
    assert envs.pool.get_attr("max_reward") == envs.pool.get_attr("_most_reward")
    assert victim == "game" or envs.pool.get_attr("_seed")[0] != 0


def test_an_env_with_no_masks_and_one_done_flag(nothing_left):
    class Continuous:
        observation_space = share_observation_space = action_space = [spaces.Box(0, 1, (2,))] * 2

        def reset(self):
            return np.zeros((2, 2)), np.zeros((2, 2)), None

        def step(self, actions):
            return actions, actions, np.ones((2, 1)), True, [{}, {}], None

        def close(self):
            pass

    with contextlib.closing(ShareSubprocVecEnv([Continuous] * 3)) as envs:
        assert envs.reset()[2].tolist() == [None] * 3
        assert envs.n_agents == 2
        obs, _, _, dones, infos, _ = envs.step(np.ones((3, 2, 2)))
        assert not obs.any()
        assert dones.tolist() == [True] * 3
        assert infos[2][0]["original_obs"].all()


class Particles:
    """As their MPE env: short results. A battle takes three steps, and the team has one info."""

    observation_space = share_observation_space = [spaces.Box(0, 99, (1,))] * 2
    action_space = [spaces.Discrete(3)] * 2
    battles = 0

    def reset(self):
        self.t = self.total = 0
        return np.zeros((2, 1))

    def step(self, actions):
        self.t += 1
        self.total += int(np.sum(actions))
        self.battles += self.t == 3
        info = {"battles_won": self.battles, "battles_game": self.battles}
        return np.full((2, 1), self.total), [[1.0]] * 2, [self.t == 3] * 2, info

    def close(self):
        pass


def steps_of(envs, count, kill_before=None):
    with contextlib.closing(envs):
        results = [envs.reset()]
        for step in range(count):
            if step == kill_before:
                kill(envs.pool.workers[0].pid)
            results.append(envs.step(np.full((envs.num_envs, 2, 1), step % 3)))
    return results


def test_short_results_with_one_info_are_the_same_through_a_kill(nothing_left):
    plain = steps_of(SubprocVecEnv([Particles] * 2), 6)
    assert plain[2][0].tolist() == [[[2], [2]]] * 2
    assert plain[3][2].tolist() == [[True, True]] * 2
    assert plain[3][3] == ({"battles_won": 1, "battles_game": 1},) * 2
    assert_same(steps_of(SubprocVecEnv([Particles] * 2), 6, kill_before=2), plain)


def test_battle_counters_go_on_after_a_rebuild(nothing_left):
    steps = steps_of(SubprocVecEnv([Particles], restart=NO_REPLAY), 11, kill_before=7)[1:]
    assert [infos[0]["battles_game"] for *_, infos in steps] == [0, 0, 1, 1, 1, 2, 2, 2, 2, 2, 3]
    assert steps[7][3][0]["bad_transition"]


class NewGameForEachSeed(Particles):
    """As HARL's SMACv2."""

    def __init__(self, log):
        with log.open("a") as file:
            file.write("built\n")
        self.seed(0)

    def seed(self, seed):
        self.env = types.SimpleNamespace(force_restarts=0, _episode_count=0, reset=None)

    def step(self, actions):
        result = super().step(actions)
        self.env._episode_count += all(result[2])
        return result


def test_an_env_that_builds_its_game_in_seed_is_rebuilt_once(nothing_left, tmp_path):
    steps_of(SubprocVecEnv([functools.partial(NewGameForEachSeed, tmp_path / "log")]), 20, kill_before=4)
    assert (tmp_path / "log").read_text().split() == ["built"] * 2
