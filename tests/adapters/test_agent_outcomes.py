"""Each agent's own flags, masks and return."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from tests.adapters.envs import Village, tictactoe
from tests.support import NO_REPLAY, kill
from vecenv.nests import map_leaves


class Pair(gymnasium.Env):
    """The first agent terminates at step 2, and the second runs out of time at step 4."""

    observation_space = spaces.Tuple([spaces.Box(0, 9, (1,))] * 2)
    action_space = spaces.Tuple([spaces.Discrete(2)] * 2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return (np.zeros(1, np.float32),) * 2, {}

    def step(self, actions):
        assert len(actions) == 2
        self.t += 1
        obs = (np.full(1, self.t, np.float32),) * 2
        return obs, [float(self.t <= 2), 1.0], [self.t >= 2, False], [False, self.t == 4], {}


def test_a_tuple_envs_agents_end_one_by_one(make_multi):
    envs = make_multi(Pair, 1)
    envs.reset()
    steps = [envs.step(envs.sample_actions()) for _ in range(4)]
    agents = [step.behaviors["agent"] for step in steps]
    assert [one.terminated[0].tolist() for one in agents] == [[0, 0], [1, 0], [0, 0], [0, 0]]
    assert [one.truncated[0].tolist() for one in agents] == [[0, 0], [0, 0], [0, 0], [0, 1]]
    assert [one.active[0].tolist() for one in agents] == [[1, 1], [0, 1], [0, 1], [1, 1]]
    assert [step.truncated.item() for step in steps] == [False, False, False, True]
    assert envs.pop_episodes()[0].agent_rewards == {"agent_0": 2, "agent_1": 4}


class Medics(Pair):
    action_space = spaces.Tuple([spaces.Discrete(4), spaces.Discrete(2)])

    def get_avail_actions(self):
        return [np.array([0, 1, 1, 1]), np.array([0, 1, 0, 0])]


def test_masks_that_are_padded_to_the_longest_are_cut(make_multi):
    masks = [
        agents.action_mask.ravel().tolist() for agents in make_multi(Medics, 1).reset().behaviors.values()
    ]
    assert masks == [[False, True, True, True], [False, True]]


class Masked(Village):
    def __init__(self, space, mask):
        super().__init__({"one": (0, 9)})
        self.action_space = lambda _: space
        self.mask = mask

    def step(self, actions):
        return super().step({"one": 0})

    def _results(self, actions):
        return *super()._results(actions)[:4], {"one": {"action_mask": self.mask}}


def bits(*values):
    return np.array(values, np.int8)


MASKS = [
    (spaces.Dict(z=spaces.Discrete(2), a=spaces.Discrete(3)), {"z": bits(0, 1), "a": bits(0, 0, 1)}),
    (spaces.Tuple([spaces.Box(0, 0, (1,)), spaces.Discrete(3, start=4)]), (None, bits(0, 1, 0))),
    (spaces.MultiBinary(3), bits(1, 0, 1)),
    (spaces.MultiDiscrete([[2, 3], [2, 2]]), ((bits(0, 1), bits(0, 0, 1)), (bits(1, 0), bits(0, 1)))),
    (
        spaces.Dict(move=spaces.Tuple([spaces.MultiDiscrete([2, 2]), spaces.MultiBinary(1)])),
        {"move": ((bits(0, 1), bits(1, 0)), bits(1))},
    ),
]


@pytest.mark.parametrize(("space", "mask"), MASKS)
@pytest.mark.all_combinations
def test_every_mask_that_a_space_takes_allows_what_it_does_there(make_multi, space, mask):
    envs = make_multi(functools.partial(Masked, space, mask), 1, num_workers=0)
    envs.reset()
    only_choice = spaces.flatten(space, space.sample(mask)).tolist()
    for _ in range(5):
        actions = envs.sample_actions()
        own = map_leaves(lambda _, leaf: leaf[0, 0], actions["one"])
        assert spaces.flatten(space, own).tolist() == only_choice
        envs.step(actions)


def lowest_move(step):
    return {"player": step.behaviors["player"].action_mask.argmax(-1)}


@pytest.mark.parametrize("moves", [0, 3])
@pytest.mark.all_combinations
def test_a_turn_based_crash_row_has_each_players_own_last_view_or_none(make_multi, moves):
    envs = make_multi(tictactoe, 1, restart=NO_REPLAY)
    step = envs.reset()
    latest = {}
    for move in range(moves + 1):
        players = step.behaviors["player"]
        latest[move % 2] = (
            players.obs["observation"][0, move % 2].tolist(),
            players.action_mask[0, move % 2].tolist(),
        )
        if move == moves:
            kill(envs.workers[0].pid)
        step = envs.step(lowest_move(step))
    last = step.final.behaviors["player"]
    slots = np.flatnonzero(last.present[0])
    assert step.crashed[0]
    assert {
        i: (last.obs["observation"][0, i].tolist(), last.action_mask[0, i].tolist()) for i in slots
    } == latest


@pytest.mark.parametrize("where", ["trainer", "workers"])
def test_an_episode_says_who_won(make_multi, where):
    envs = make_multi(tictactoe, 2)
    won = {"player_1": 1, "player_2": -1}
    assert [one.agent_rewards for one in envs.play(lowest_move, range(3), where=where)] == [won] * 3
    (cut,) = envs.play(lowest_move, [0], max_steps=2, where=where)
    assert cut.agent_rewards == {"player_1": 0, "player_2": 0}
    envs.reset()
    assert [one.agent_rewards for one in envs.rollout(lowest_move, 8, where=where).episodes] == [won] * 2
