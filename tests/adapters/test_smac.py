"""SMAC-like envs."""

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium import spaces

import vecenv
from tests.support import assert_same, kill, kinds, wait_for_spares
from vecenv.testing import BattleEnv


class FiveValues:
    """As EPyMARL wraps SMAC: the game's counter is hidden, and a seed is taken but would raise."""

    def __init__(self, ctx):
        self.env = BattleEnv(ctx=ctx)
        for name in ("get_obs", "get_state", "get_avail_actions", "get_env_info", "close"):
            setattr(self, name, getattr(self.env, name))

    def reset(self, seed=None, options=None):
        assert seed is None
        return self.env.reset()[0], {}

    def step(self, actions):
        reward, terminated, info = self.env.step(actions)
        return self.get_obs(), reward, terminated, False, info


class Lite(gymnasium.Env):
    """As SMAClite: Tuple spaces, one reward, float masks, and only Python ints."""

    state_size = 9

    def __init__(self, ctx):
        self.game = BattleEnv(ctx=ctx)
        self.observation_space = spaces.Tuple([spaces.Box(0, 1, (10,))] * 3)
        self.action_space = spaces.Tuple([spaces.Discrete(5)] * 3)
        self.get_state, self.close = self.game.get_state, self.game.close

    def get_avail_actions(self):
        return list(np.array(self.game.get_avail_actions(), float))

    def reset(self, seed=None, options=None):
        return tuple(self.game.reset()[0]), {}

    def step(self, actions):
        assert all(type(action) is int for action in actions)
        reward, terminated, info = self.game.step(actions)
        return tuple(self.game.get_obs()), reward, terminated, False, info


@pytest.mark.parametrize("factory", [BattleEnv, FiveValues, Lite])
def test_each_form_equals_a_plain_loop(make_multi, transport, factory):
    envs, plain = make_multi(factory, 2, seed=5, transport=transport), BattleEnv(seed=6)
    step, dead = envs.reset(), 0
    plain.reset()
    for _ in range(60):
        batch = step.behaviors["agent"]
        assert_same((batch.obs[1], step.state[1]), (np.stack(plain.get_obs()), plain.get_state()))
        assert batch.action_mask[1].tolist() == plain.get_avail_actions()
        assert batch.active.all()
        dead += batch.action_mask[1, :, 0].any()
        actions = envs.sample_actions()
        step, (reward, terminated, info) = envs.step(actions), plain.step(actions["agent"][1])
        assert [step.team_reward[1], *step.behaviors["agent"].reward[1]] == [reward] * 4
        assert (step.terminated | step.truncated)[1] == terminated
        assert (step.final or step).infos[1] == info
        if terminated:
            assert_same(step.final.state[1], plain.get_state())
            plain.reset()
    plain.close()
    assert dead
    assert plain.resets > 2


def test_the_time_limit_is_a_truncation_and_each_episode_has_one_reset(make_multi):
    envs = make_multi(BattleEnv, env_kwargs={"episode_limit": 2})
    assert (envs.episode_limit, envs.state_space.shape, envs.get_attr("game_pid")) == (2, (9,), (None,))
    envs.reset()
    steps = [envs.step(envs.sample_actions()) for _ in range(4)]
    assert [(step.terminated[0], step.truncated[0]) for step in steps] == [(False, False), (False, True)] * 2
    assert steps[1].behaviors["agent"].truncated.all()
    assert envs.get_attr("resets") == (3,)


@pytest.mark.parametrize("factory", [BattleEnv, FiveValues])
def test_a_game_that_the_env_relaunched_is_a_crash_row_and_no_terminal(make_multi, mode, factory):
    envs = make_multi(factory, 2, autoreset_mode=mode)
    envs.reset()
    envs.set_attr("episode_limit", 1)
    envs.step(envs.sample_actions())  # in its first episode, it would be rebuilt
    envs.set_attr("episode_limit", 20)
    first, workers = envs.reset(), [worker.pid for worker in envs.workers]
    resets = envs.get_attr("resets")[0]
    kill(envs.get_attr("game_pid")[0])
    step = envs.step(envs.sample_actions())
    assert (step.crashed.tolist(), step.truncated[0], step.terminated[0]) == ([True, False], True, False)
    assert_same((step.final or step).state[0], first.state[0])
    if mode == "disabled":
        envs.reset(options={"reset_mask": step.crashed})
    assert not envs.step(envs.sample_actions()).crashed.any()
    assert kinds(envs) == ["simulator_exit"]
    assert [worker.pid for worker in envs.workers] == workers
    assert envs.get_attr("force_restarts") == (1, 0)
    assert envs.get_attr("resets") == (resets + 1, resets)


@pytest.mark.parametrize("factory", [BattleEnv, FiveValues])
def test_a_reset_seed_gets_one_warning_that_points_to_ctx(make_multi, factory):
    envs = make_multi(factory, 2)
    with pytest.warns(UserWarning, match=r"ctx\.seed") as caught:
        envs.reset(seed=0)
        envs.reset(seed=1)
    assert len(caught) == 1


def assert_one_game_and_the_same_rewards(envs):
    assert len(psutil.Process(envs.workers[0].pid).children()) == 1
    assert envs.get_attr("max_reward") == envs.get_attr("_most_reward")


def test_the_stand_in_has_smacs_habit():
    env = BattleEnv()
    env.reset(), env.reset()
    assert len(psutil.Process().children()) >= 2
    assert env.max_reward == 2 * env._most_reward
    env.close(), env.close()


@pytest.mark.parametrize("factory", [BattleEnv, FiveValues])
def test_a_reset_within_the_first_episode_gets_a_new_env_and_not_a_second_game(
    make_multi, transport, factory
):
    envs = make_multi(factory, transport=transport, restart=vecenv.RestartPolicy(keep_attrs="resets"))
    envs.reset()
    game = envs.get_attr("game_pid")
    envs.reset()
    assert envs.get_attr("game_pid") == game  # that episode had not begun
    envs.step(envs.sample_actions())
    assert envs.reset().first.all()
    assert envs.get_attr("resets") == (2,)
    assert not envs.events
    assert_one_game_and_the_same_rewards(envs)
    kill(envs.workers[0].pid)
    assert envs.step(envs.sample_actions()).crashed.all()
    envs.set_attr("episode_limit", 9)
    envs.reset()
    assert envs.get_attr("episode_limit") == (9,)
    assert kinds(envs) == ["exit"]
    assert_one_game_and_the_same_rewards(envs)


def test_a_game_that_dies_in_the_first_episode_leaves_one_game(make_multi, mode):
    envs = make_multi(BattleEnv, autoreset_mode=mode)
    envs.reset()
    kill(envs.get_attr("game_pid")[0])
    assert envs.step(envs.sample_actions()).crashed.all()
    envs.reset() if mode == "disabled" else envs.step(envs.sample_actions())
    assert kinds(envs) == ["simulator_exit"]
    assert_one_game_and_the_same_rewards(envs)


def test_a_game_that_dies_in_a_reset_gives_an_event_and_fresh_units(make_multi):
    envs = make_multi(BattleEnv)
    envs.reset()
    while envs.get_attr("_episode_count") == (0,) or envs.call("get_state")[0][:6].min() == 1:
        envs.step(envs.sample_actions())
    kill(envs.get_attr("game_pid")[0])
    assert (envs.reset().state[0, :6] == 1).all()
    assert kinds(envs) == ["simulator_exit"]
    assert "in reset" in envs.events[0].message
    assert not envs.step(envs.sample_actions()).crashed.any()
    assert_one_game_and_the_same_rewards(envs)


def test_a_method_of_a_rebuilt_env_costs_no_second_reset(make_multi):
    class Harder(BattleEnv):
        def harden(self):
            self.episode_limit = 2

    envs = make_multi(Harder, autoreset_mode="next_step")
    envs.reset()
    kill(envs.workers[0].pid)
    envs.step(envs.sample_actions())
    envs.call("harden")
    envs.reset()
    assert (envs.get_attr("episode_limit"), envs.get_attr("resets")) == ((2,), (1,))


def test_a_spare_plays_the_episode_that_it_began(make_multi, transport):
    envs = make_multi(BattleEnv, transport=transport, restart=vecenv.RestartPolicy(spares=1))
    envs.reset()
    envs.set_attr("episode_limit", 2)
    (spare,) = wait_for_spares(envs)
    (game,) = psutil.Process(spare).children()
    kill(envs.workers[0].pid)
    assert envs.step(envs.sample_actions()).crashed.all()
    assert (envs.get_attr("game_pid"), envs.get_attr("resets")) == ((game.pid,), (1,))
    assert [envs.step(envs.sample_actions()).truncated[0] for _ in range(2)] == [False, True]
    assert_one_game_and_the_same_rewards(envs)
