"""Equality with a plain loop in one process."""

import importlib

import gymnasium
import numpy as np
import pytest

from tests.adapters.envs import names
from tests.support import assert_same, python_env, run_python, side_packages


def factory_of(module, name, **kwargs):
    pytest.importorskip(module)
    return lambda: getattr(importlib.import_module(module), name)(**kwargs)


def by_name(envs, step, env, field, rows="present"):
    found = {}
    for behavior, batch in step.behaviors.items():
        array = getattr(batch, field) if isinstance(field, str) else field[behavior]
        slots = np.flatnonzero(getattr(batch, rows)[env])
        for name, slot in zip(names(envs, step, behavior, env, rows), slots):
            found[name] = (
                {k: v[env, slot] for k, v in array.items()} if isinstance(array, dict) else array[env, slot]
            )
    return found


def assert_equal(ours, theirs):
    assert set(ours) == set(theirs)
    for name in ours:
        np.testing.assert_equal(ours[name], theirs[name])


@pytest.mark.parametrize(
    ("module", "kwargs", "behaviors", "steps"),
    [
        ("mpe2.simple_spread_v4", {"max_cycles": 6}, ["agent"], 20),
        ("mpe2.simple_speaker_listener_v4", {"max_cycles": 6}, ["speaker", "listener"], 20),
        ("pettingzoo.butterfly.knights_archers_zombies_v11", {"spawn_delay": 2}, ["archer", "knight"], 260),
    ],
)
def test_parallel_envs(make_multi, transport, mode, module, kwargs, behaviors, steps):
    factory = factory_of(module, "parallel_env", **kwargs)
    envs = make_multi(factory, 2, autoreset_mode=mode, transport=transport, seed=0)
    plain, step = factory(), envs.reset(seed=3)
    assert list(step.behaviors) == behaviors
    assert envs.state_space == plain.state_space
    obs, episodes, early_deaths = plain.reset(seed=4)[0], 0, 0
    for _ in range(steps):
        assert_equal(by_name(envs, step, 1, "obs", "active"), {name: obs[name] for name in plain.agents})
        actions = envs.sample_actions()
        chosen, step = by_name(envs, step, 1, actions, "active"), envs.step(actions)
        if not plain.agents:
            obs = plain.reset()[0]
            assert step.first[1]
            assert not any(by_name(envs, step, 1, "reward").values())
            continue
        obs, rewards, terminated, truncated, infos = plain.step(chosen)
        shown = step.final or step
        for field, wanted in {
            "obs": obs,
            "reward": rewards,
            "terminated": terminated,
            "truncated": truncated,
        }.items():
            assert_equal(by_name(envs, shown, 1, field), wanted)
        assert sum(batch.reward[1].sum() for batch in step.behaviors.values()) == pytest.approx(
            sum(rewards.values())
        )
        np.testing.assert_array_equal(shown.state[1], plain.state().astype(envs.state_space.dtype))
        assert shown.infos[1] == infos
        assert (step.terminated | step.truncated)[1] == (not plain.agents)
        episodes += not plain.agents
        early_deaths += bool(plain.agents) and any(terminated.values())
        if mode == "disabled":
            step = envs.reset(options={"reset_mask": step.terminated | step.truncated})
        if mode != "next_step" and not plain.agents:
            obs = plain.reset()[0]
    assert episodes
    assert early_deaths or "mpe2" in module


def test_connect_four(make_multi, transport):
    factory = factory_of("pettingzoo.classic.connect_four_v3", "env")
    envs = make_multi(factory, 2, transport=transport, seed=0)
    plain, step, rewards = factory(), envs.reset(seed=0), []
    plain.reset(seed=1)
    while len(rewards) < 4:
        obs = plain.last()[0]
        assert_equal(by_name(envs, step, 1, "obs"), {plain.agent_selection: obs})
        assert_equal(by_name(envs, step, 1, "action_mask"), {plain.agent_selection: obs["action_mask"] == 1})
        actions = envs.sample_actions()
        plain.step(by_name(envs, step, 1, actions, "active")[plain.agent_selection])
        step = envs.step(actions)
        if step.terminated[1]:
            assert by_name(envs, step.final, 1, "reward") == plain.rewards
            assert step.behaviors["player"].terminated[1].all()
            assert not step.final.behaviors["player"].active[1].any()
            rewards.append(sorted(plain.rewards.values()))
            plain.reset()
        else:
            assert not any(plain.terminations.values())
            assert not step.behaviors["player"].reward[1].any()
    assert [-1, 1] in rewards


def test_lbforaging(make_multi, transport):
    pytest.importorskip("lbforaging")
    name = "lbforaging:Foraging-5x5-2p-1f-v3"
    envs, plain = make_multi(name, 2, transport=transport, seed=0), gymnasium.make(name)
    step, obs, total = envs.reset(seed=0), plain.reset(seed=1)[0], 0
    for _ in range(300):
        assert_same(step.behaviors["agent"].obs[1], np.stack(obs))
        actions = envs.sample_actions()
        step = envs.step(actions)
        obs, rewards, terminated, truncated, _ = plain.step(actions["agent"][1].tolist())
        assert step.behaviors["agent"].reward[1].tolist() == rewards
        assert step.team_reward is None
        assert (step.terminated[1], step.truncated[1]) == (terminated, truncated)
        total += sum(rewards)
        if terminated or truncated:
            assert_same(step.final.behaviors["agent"].obs[1], np.stack(obs))
            obs = plain.reset()[0]
    assert total > 0


def test_agents_of_one_name_with_unequal_spaces_get_a_behavior_each(make_multi):
    spread = factory_of("mpe2.simple_speaker_listener_v4", "parallel_env")

    def factory():
        class Renamed:
            inner, possible_agents = spread(), ["unit_0", "unit_1"]
            reset = step = print

            def observation_space(self, agent):
                return self.inner.observation_space(self.inner.possible_agents[int(agent[-1])])

            action_space = observation_space

        return Renamed()

    assert list(make_multi(factory).behavior_specs) == ["unit_0", "unit_1"]


def test_an_old_gym_wrapper_whose_reset_takes_nothing_restarts():
    program = """
        import os, gym, vecenv
        class Older(gym.Wrapper):
            def reset(self):
                return self.env.reset()
        policy = vecenv.RestartPolicy(replay=False)
        envs = vecenv.make(lambda: Older(gym.make("CartPole-v1")), device=None, restart=policy)
        envs.reset()
        os.kill(envs.workers[0].pid, 9)
        print(envs.step([0])[4]["crashed"], envs.step([0])[1])
    """
    assert run_python(program, env=python_env(side_packages("gym-0.23.1"))).stdout == "[ True] [1.]\n"
