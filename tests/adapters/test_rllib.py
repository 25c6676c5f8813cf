"""RLlib-style envs, and pools that leave the state out."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests.support import NO_REPLAY, kill
from vecenv.testing import BattleEnv

SEEN, CHOICE = spaces.Box(0, 99, (1,)), spaces.Discrete(3)


class Turns(gymnasium.Env):
    """Two players take turns, and a move pays the other. A bystander comes in step 1 and leaves in step 2."""

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return {"player_0": np.zeros(1, np.float32)}, {}

    def step(self, actions):
        mover, other = f"player_{self.t % 2}", f"player_{(self.t + 1) % 2}"
        assert set(actions) == {mover} | ({"guest"} if self.t == 1 else set())
        self.t += 1
        obs = dict.fromkeys([other] + ["guest"] * (self.t == 1), np.full(1, self.t, np.float32))
        rewards = {other: float(actions[mover]), mover: 0.5}
        return obs, rewards, {"guest": self.t >= 2, "__all__": self.t == 4}, {"__all__": False}, {}


NAMES = ["player_0", "player_1", "guest"]
FORMS = {
    "spaces by agent": {
        "possible_agents": NAMES,
        "observation_spaces": dict.fromkeys(NAMES, SEEN),
        "action_spaces": dict.fromkeys(NAMES, CHOICE),
    },
    "Dict spaces": {
        "agents": NAMES[:1],
        "observation_space": spaces.Dict(dict.fromkeys(NAMES, SEEN)),
        "action_space": spaces.Dict(dict.fromkeys(NAMES, CHOICE)),
    },
    "one space for all": {"_agent_ids": set(NAMES), "observation_space": SEEN, "action_space": CHOICE},
    "getters and no roster": {
        "get_observation_space": lambda *_: SEEN,
        "get_action_space": lambda *_: CHOICE,
    },
}


def play(envs):
    return envs.step({name: np.full((1, spec.max_agents), 2) for name, spec in envs.behavior_specs.items()})


@pytest.mark.parametrize("form", FORMS)
def test_each_reward_reaches_its_agents_next_row(make_multi, transport, form):
    envs = make_multi(type("Game", (Turns,), FORMS[form]), transport=transport, restart=NO_REPLAY)
    assert envs.reset().behaviors["player"].active.sum() == 1
    steps = [play(envs) for _ in range(4)]
    players = [(step.final or step).behaviors["player"] for step in steps]
    assert [one.reward[0].tolist() for one in players] == [[0, 2], [2.5, 0], [0, 2.5], [2.5, 0.5]]
    assert [one.active[0].tolist() for one in players] == [
        [False, True],
        [True, False],
        [False, True],
        [False] * 2,
    ]
    assert steps[1].behaviors["guest"].terminated.all()
    assert not steps[2].behaviors["guest"].present.any()
    assert players[3].terminated.all()
    assert [step.terminated[0] for step in steps] == [False] * 3 + [True]
    assert [episode.total_reward for episode in envs.pop_episodes()] == [10]
    play(envs)
    kill(envs.workers[0].pid)
    assert play(envs).final.behaviors["player"].truncated.all()


def test_a_gymnasium_env_that_lists_its_agents_is_not_taken_for_one(make_multi):
    def factory():
        env = gymnasium.make("CartPole-v1").unwrapped
        env.agents = ["cart"]
        return env

    envs = make_multi(factory)
    assert envs.reset().behaviors["agent"].obs.shape == (1, 1, 4)


def test_tasks_with_unequal_states_share_a_pool_without_them(make_multi):
    tasks = [
        pytest.importorskip(f"mpe2.{name}").parallel_env
        for name in ("simple_spread_v4", "simple_speaker_listener_v4")
    ]
    with pytest.raises(vecenv.SpecMismatchError, match="state=False"):
        make_multi(tasks)
    envs = make_multi(tasks, state=False)
    envs.reset()
    step = [envs.step(envs.sample_actions()) for _ in range(26)][-1]
    assert step.state is envs.state_space is None
    assert len(envs.pop_episodes()) == 2
    assert {name: agents.active.any(axis=1).tolist() for name, agents in step.behaviors.items()} == {
        "agent": [True, False], "speaker": [False, True], "listener": [False, True],
    }  # fmt: skip
    assert make_multi(BattleEnv, state=False).reset().state is None


class Posthumous(gymnasium.Env):
    """The scout ends in step 1, is paid once more in step 2, and begins again in step 3."""

    possible_agents = ["scout", "base"]
    observation_space = SEEN
    action_space = CHOICE

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return dict.fromkeys(self.possible_agents, np.zeros(1, np.float32)), {}

    def step(self, actions):
        self.t += 1
        obs = dict.fromkeys(["base"] + ["scout"] * (self.t != 2), np.full(1, self.t, np.float32))
        return obs, {"scout": self.t}, {"scout": self.t < 3, "__all__": self.t == 4}, {"__all__": False}, {}


def test_nothing_is_dropped_of_an_agent_that_has_ended(make_multi):
    envs = make_multi(Posthumous, 1)
    envs.reset()
    scouts = [play(envs).behaviors["scout"] for _ in range(4)]
    assert [scout.reward.item() for scout in scouts] == [1, 2, 3, 4]
    assert [scout.terminated.item() for scout in scouts] == [True, True, False, True]
    assert envs.pop_episodes()[0].agent_rewards == {"scout": 10, "base": 0}
