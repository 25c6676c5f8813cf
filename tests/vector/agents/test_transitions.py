"""`MultiAgentRollout.transitions`, beside a plain loop over each agent."""

import functools
import random
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests.adapters.envs import tictactoe
from tests.support import NO_REPLAY, kill

NAMES = [f"{family}_{number}" for family in ("red", "blue") for number in range(3)]
FIELDS = "obs", "actions", "reward", "next_obs", "terminated", "truncated", "first", "valid"


class Tavern(gymnasium.Env):
    """RLlib-style. At random, agents join, die, skip turns and are paid while they wait. It logs what each has met.

    No two observations are equal.
    """

    def __init__(self, has_roster, ctx):
        self.rng = random.Random(ctx.seed)
        self.count = 100_000 * ctx.restarts
        self.outcomes = {}
        if has_roster:
            self.possible_agents = NAMES

    def get_observation_space(self, _):
        return spaces.Box(0, np.inf, (), np.float64)

    def get_action_space(self, _):
        return spaces.Discrete(5)

    def look(self, agents):
        self.latest.update({agent: self.count + place for place, agent in enumerate(agents, 1)})
        self.count += len(agents)
        return {agent: np.float64(self.latest[agent]) for agent in agents}

    def reset(self, *, seed=None, options=None):
        self.waiting = self.rng.sample(NAMES, len(NAMES))
        self.alive = [self.waiting.pop()]
        self.latest = {}
        self.decided = {}
        self.veterans = set()
        return self.look(self.alive), {}

    def step(self, actions):
        rng = self.rng
        for agent, action in actions.items():
            self.decided[agent] = [self.latest[agent], int(action), 0, agent not in self.veterans]
            self.veterans.add(agent)
        rewards = {agent: rng.randrange(4) for agent in self.alive}
        dead = [agent for agent in self.alive if rng.random() < 0.12]
        seen = [agent for agent in self.alive if agent in dead or rng.random() < 0.5]
        is_over = rng.random() < 0.06 or len(dead) == len(self.alive)
        if is_over:
            seen = self.alive
        elif self.waiting and rng.random() < 0.4:
            self.alive.append(self.waiting.pop())
            seen.append(self.alive[-1])
        obs = self.look(seen)
        for agent, reward in rewards.items():
            self.decided[agent][2] += reward
            if agent in seen:
                before, action, total, first = self.decided[agent]
                flags = agent in dead, is_over and agent not in dead
                self.outcomes[before] = before, action, total, self.latest[agent], *flags, first, True
        self.alive = [agent for agent in self.alive if agent not in dead]
        return obs, rewards, {**dict.fromkeys(dead, True), "__all__": False}, {"__all__": is_over}, {}


def policy(step):
    acting = {name: agents.obs for name, agents in step.behaviors.items() if agents.active.any()}
    actions = {name: obs.astype(int) % 5 for name, obs in acting.items()}
    return vecenv.PolicyOutput(actions, value={name: -obs for name, obs in acting.items()})


@pytest.mark.parametrize("has_roster", [True, False])
@pytest.mark.parametrize("where", ["trainer", "workers"])
@pytest.mark.parametrize("autoreset_mode", ["same_step", "next_step"])
@pytest.mark.parametrize("seed", range(2))
def test_each_column_is_an_agents_own_decisions(make_multi, has_roster, where, autoreset_mode, seed):
    factory = functools.partial(Tavern, has_roster)
    envs = make_multi(factory, 3, num_workers=3, seed=seed, autoreset_mode=autoreset_mode, restart=NO_REPLAY)
    rng = random.Random(seed)
    envs.reset()
    expected = [{} for _ in range(3)]
    decided, columns = [set() for _ in range(3)], {}
    for turn in range(40):
        if turn % 13 == 12:
            kill(envs.workers[rng.randrange(3)].pid)
        batch = envs.rollout(policy, rng.choice([1, 2, 9]), where=where)
        for known, outcomes in zip(expected, envs.get_attr("outcomes")):
            known.update(outcomes)
        for name, agents in batch.seen.behaviors.items():
            own = batch.transitions(name)
            assert not own.obs.size or (own.extras["value"] == -own.obs).all()
            for env in range(3):
                decided[env].update(agents.obs[:, env][agents.active[:, env]].tolist())
            for column in range(own.obs.shape[1]):
                rows = list(zip(*[getattr(own, field)[:, column].tolist() for field in FIELDS]))
                count = np.count_nonzero(own.obs[:, column])
                assert not np.any(rows[count:]), "the padding is at the end, and empty"
                assert (own.crashed != own.valid)[:count, column].all()
                columns.setdefault((name, *divmod(column, agents.active.shape[2])), []).extend(rows[:count])

    found = [{} for _ in range(3)]
    for (_, env, _), rows in columns.items():
        found[env].update({row[0]: row for row in rows})
        for row, following in zip(rows, rows[1:]):
            assert following[6] == (row[4] or row[5]), "an episode begins just where one has ended"
            assert following[6] or following[0] == row[3], "there is no gap"
    for env in range(3):
        assert {obs: row for obs, row in found[env].items() if row[-1]} == expected[env]
        assert len(decided[env] - found[env].keys()) <= len(NAMES), "only the latest are still open"
    assert sum(map(len, columns.values())) == sum(map(len, found)), "none comes twice"
    assert sum(not row[-1] for rows in columns.values() for row in rows) >= 3


def lowest_move(step):
    return {"player": step.behaviors["player"].action_mask.float().argmax(-1)}


def test_the_loser_gets_its_reward_for_its_last_move_and_a_reset_drops_what_is_open(make_multi, device):
    envs = make_multi(tictactoe, 1, device=device)
    envs.reset()
    envs.rollout(lowest_move, 3)
    envs.reset()
    early, late = (envs.rollout(lowest_move, steps).transitions("player") for steps in (6, 1))
    assert early.actions.T.tolist() == [[0, 2, 4], [1, 3, 0]]
    assert early.valid.T.tolist() == [[True, True, True], [True, True, False]]
    assert (late.actions.tolist(), late.reward.tolist()) == ([[6, 5]], [[1, -1]])
    assert late.obs["observation"].device.type == envs.device.type
    with pytest.raises(ValueError, match="no behavior 'plyer'"):
        envs.rollout(lowest_move, 1).transitions("plyer")


def test_its_python_work_does_not_grow_with_the_rollout(make_multi):
    envs = make_multi(functools.partial(Tavern, True), 2, num_workers=0)
    calls = []
    for steps in (20, 400):
        envs.reset()
        batch = envs.rollout(policy, steps)
        events = []
        sys.setprofile(lambda *_, events=events: events.append(None))
        batch.transitions("red")
        sys.setprofile(None)
        calls.append(len(events))
    assert calls[1] < 1.1 * calls[0]
