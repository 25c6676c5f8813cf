"""`pad=True`: envs of several sizes in one pool."""

import functools
import warnings

import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests.adapters.envs import Village
from tests.support import NO_REPLAY, assert_same, kill
from vecenv.nests import map_leaves
from vecenv.testing import BattleEnv

MAPS = [{"n_agents": count, "seed": 1, "episode_limit": 6} for count in (2, 5, 3)]


def padded(array, shape, filling=0):
    return np.pad(array, [(0, wide - own) for wide, own in zip(shape, array.shape)], constant_values=filling)


def last_legal(step):
    mask = step.behaviors["agent"].action_mask
    return {"agent": (mask * np.arange(mask.shape[-1])).argmax(-1)}


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_each_map_gives_its_own_pools_rows_and_then_padding(make_multi, transport, workers):
    options = {"transport": transport} if workers else {}
    envs = make_multi(BattleEnv, 3, env_kwargs=MAPS, pad=True, num_workers=workers, **options)
    alone = [make_multi(BattleEnv, 1, env_kwargs=own, num_workers=0) for own in MAPS]
    assert envs.behavior_specs == alone[1].behavior_specs
    assert envs.state_space == alone[1].state_space
    step = envs.reset()
    steps = [one.reset() for one in alone]
    for _ in range(14):
        for env, own in enumerate(steps):
            ours, theirs = step.behaviors["agent"], own.behaviors["agent"]
            assert_same(step.state[env], padded(own.state[0], (15,)))
            assert_same(ours.obs[env], padded(theirs.obs[0], (5, 16)))
            assert_same(ours.active[env], padded(theirs.active[0], (5,)))
            assert_same(ours.reward[env], padded(theirs.reward[0], (5,)))
            count = MAPS[env]["n_agents"]
            assert_same(ours.action_mask[env, :count], padded(theirs.action_mask[0], (count, 7)))
        step = envs.step(last_legal(step))
        steps = [one.step(last_legal(own)) for one, own in zip(alone, steps)]


def test_rollouts_are_padded_in_both_places(make_multi, transport):
    batches = []
    for where in ("trainer", "workers"):
        envs = make_multi(BattleEnv, 3, env_kwargs=MAPS, pad=True, num_workers=2, transport=transport)
        envs.reset()
        batches.append(envs.rollout(last_legal, 9, where=where))
    assert batches[0].seen.state.shape == (9, 3, 15)
    assert_same(batches[1].seen, batches[0].seen)
    assert_same(batches[1].actions, batches[0].actions)


class Field(Village):
    """Nested spaces, with a size on two axes and in two branches."""

    def __init__(self, size):
        super().__init__({f"unit_{i}": (0, 9) for i in range(size)}, size=size)

    def observation_space(self, agent):
        return spaces.Dict(
            grid=spaces.Box(1, 9, (self.size, 5 - self.size)), at=spaces.Discrete(9 + self.size)
        )

    def action_space(self, agent):
        return spaces.Dict(
            push=spaces.Box(0, 1, (1,)), tools=spaces.MultiDiscrete([self.size, 5 - self.size])
        )

    def step(self, actions):
        assert all(action in self.action_space(agent) for agent, action in actions.items())
        return super().step(dict.fromkeys(actions, 0))

    def _results(self, actions):
        seen, *rest, _ = super()._results(actions)
        view = {"grid": np.full((self.size, 5 - self.size), self.t + 1, np.float32), "at": self.t}
        return dict.fromkeys(seen, view), *rest, {}


FIELDS = [functools.partial(Field, 2), functools.partial(Field, 3)]


def test_each_axis_and_each_branch_is_padded(make_multi):
    envs = make_multi(FIELDS, pad=True)
    units = envs.reset().behaviors["unit"]
    assert units.obs["grid"][:, 0].tolist() == [[[1, 1, 1], [1, 1, 1], [0, 0, 0]], [[1, 1, 0]] * 3]
    assert units.action_mask[:, 0].tolist() == [[1, 1, 0, 1, 1, 1], [1, 1, 1, 1, 1, 0]]
    assert map_leaves(lambda _, leaf: leaf[0, 0], units.obs) in envs.behavior_specs["unit"].observation_space
    for _ in range(20):
        envs.step(envs.sample_actions())
    actions = envs.sample_actions()
    actions["unit"]["tools"][0, 0, 0] = 2
    with pytest.raises(ValueError, match=r"env 0.*action 2 in branch 0 is forbidden"):
        envs.step(actions)


def test_a_padded_env_is_replayed_resumed_and_replayed_alone(make_multi, transport, tmp_path):
    envs = make_multi(FIELDS, pad=True, num_workers=2, transport=transport, log_dir=tmp_path)
    envs.reset()
    for victim in (None, 0, 1):
        if victim is not None:
            kill(envs.workers[victim].pid)
        step = envs.step(envs.sample_actions())
    assert not step.crashed.any()
    assert envs.stats()["resumed"] == 2
    loaded = make_multi(FIELDS, pad=True)
    loaded.load_state_dict(envs.state_dict())
    assert_same(loaded.resume().behaviors["unit"].obs, step.behaviors["unit"].obs)
    file = next(event.crash_file for event in envs.events if event.crash_file)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert vecenv.replay(file, FIELDS, pad=True) == 2


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.all_combinations
def test_a_rebuilt_env_may_be_smaller_but_no_larger(make_multi, size):
    def village(ctx):
        return Village({"one": (0, 9)}, size=size if ctx.restarts else 3)

    envs = make_multi(village, 1, pad=True, restart=NO_REPLAY)
    envs.reset()
    kill(envs.workers[0].pid)
    if size > 3:
        with pytest.raises(vecenv.SpecMismatchError, match="cannot widen"):
            envs.step({"one": [[0]]})
    else:
        step = envs.step({"one": [[0]]})
        assert step.final.behaviors["one"].obs.tolist() == [[[1, 1, 1]]]
        assert step.behaviors["one"].obs.tolist() == [[[1, 1, 0]]]


def test_the_mismatch_error_names_it_where_it_would_help(make_multi):
    with pytest.raises(vecenv.SpecMismatchError, match="pad=True pads them"):
        make_multi(BattleEnv, 3, env_kwargs=MAPS)
    with pytest.raises(vecenv.SpecMismatchError, match="pad=True needs equal kinds"):
        make_multi(["CartPole-v1", "Pendulum-v1"], pad=True)


def test_it_works_in_a_config(tmp_path):
    config = tmp_path / "maps.yaml"
    config.write_text(
        "factory: vecenv.testing:BattleEnv\nmulti_agent: true\nnum_envs: 2\npad: true\ndevice: null\n"
        "env_kwargs: [{n_agents: 2}, {n_agents: 4}]\n"
    )
    with vecenv.make_from_config(config) as envs:
        assert envs.reset().state.shape == (2, 12)
