"""Behaviors, slots and actions, whatever the kind of env."""

from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.spaces import Box

import vecenv
from scripts.model.envs import AGENT, SeveralAgents
from tests.adapters.envs import Village, Workshop, names
from tests.envs import Gated
from tests.support import NO_REPLAY, assert_same, kill
from vecenv.testing import BattleEnv, FaultyEnv

THREE = {"farmer_0": (0, 2), "farmer_1": (0, 9), "farmer_2": (4, 9)}


def ones(step):
    return {name: np.ones(batch.active.shape, int) for name, batch in step.behaviors.items()}


@pytest.mark.parametrize("fixed", [True, False])
def test_one_agent_dies_and_one_joins(make_multi, transport, fixed):
    envs = make_multi(lambda: Village(THREE, fixed), 2, transport=transport)
    steps = [envs.reset()]
    for _ in range(6):
        steps.append(envs.step(ones(steps[-1])))
    batches = [(step.final or step).behaviors["farmer"] for step in steps]
    assert [names(envs, step.final or step, "farmer", 1, "active") for step in steps] == [
        *[["farmer_0", "farmer_1"]] * 2, *[["farmer_1"]] * 2,
        *[["farmer_1", "farmer_2"] if fixed else ["farmer_2", "farmer_1"]] * 2, [],
    ]  # fmt: skip
    assert batches[2].present[0, 0]
    assert batches[2].terminated[0, 0]
    assert not batches[3].present[0, 0]
    assert [batch.reward[0, 0] for batch in batches[:4]] == [0, 1.25, 2.25, 0]
    assert not batches[3].obs[0, 0].any()
    assert batches[3].agent_id[0, 0] == -1
    assert batches[2].action_mask[0, 1].tolist() == [1, 1, 0]
    assert [list(heard) for heard in envs.get_attr("heard")[0]][2] == ["farmer_1"]
    assert envs.behavior_specs["farmer"].max_agents == (3 if fixed else 2)

    last = steps[-1]
    assert [step.first[0] for step in steps] == [True] + [False] * 5 + [True]
    assert not last.final.first.any()
    assert last.truncated.all()
    assert not last.terminated.any()
    assert last.state is last.team_reward is None
    assert_same(last.behaviors["farmer"].reward, last.final.behaviors["farmer"].reward)
    assert_same(last.behaviors["farmer"].obs, steps[0].behaviors["farmer"].obs)
    assert [step.new_behaviors for step in steps[:2]] == [("farmer",), ()]


@pytest.mark.parametrize("workers", [0, 2, 3])
def test_a_late_behavior_and_more_slots_arrive_with_their_step(make_multi, transport, workers):
    late = {"farmer_0": (0, 9), "wolf_0": (3, 9), **{f"farmer_{i}": (4, 9) for i in range(1, 6)}}
    kwargs = [
        {"lives": lives, "fixed": False} for lives in ({"farmer_0": (0, 9)}, late, {"farmer_0": (0, 9)})
    ]
    envs = make_multi(Village, env_kwargs=kwargs, num_workers=workers, transport=transport)
    step = envs.reset()
    for t in range(1, 6):
        step = envs.step(ones(step))
        assert step.new_behaviors == (("wolf",) if t == 3 else ())
        assert list(envs.behavior_specs) == list(step.behaviors) == ["farmer", "wolf"][: 1 + (t >= 3)]
        farmers = step.behaviors["farmer"]
        assert farmers.present.sum(axis=1).tolist() == [1, 6 if t >= 4 else 1, 1]
        assert (farmers.obs[farmers.present] == t + 1).all()
        assert (farmers.reward[:, 0] == t + 0.25).all()
    assert step.behaviors["wolf"].reward.tolist() == [[0], [5.25], [0]]
    step = envs.step(ones(step))
    assert step.final.behaviors["wolf"].truncated[1, 0]
    assert not step.behaviors["wolf"].present.any()
    assert envs.step({"farmer": ones(step)["farmer"]}).behaviors["farmer"].reward[:, 0].tolist() == [1.25] * 3


def test_the_table_grows_while_another_env_is_in_its_step(make_multi, transport, tmp_path):
    class Slow(Village):
        step_gate = tmp_path / "gate"

        def step(self, actions):
            while self.step_gate.exists():
                pass
            return super().step(actions)

    crowd = {f"farmer_{i}": (min(i, 1), 9) for i in range(4)}
    factories = [
        lambda: Slow({"farmer_0": (0, 9)}, False),
        lambda: Village(crowd, False),
        lambda: Village(THREE, False),
    ]
    envs = make_multi(factories, transport=transport)
    envs.reset()
    Slow.step_gate.touch()
    envs.send({"farmer": [[1, 0], [0, 0]]}, [0, 1])
    assert envs.recv(batch_size=1).behaviors["farmer"].present.tolist() == [[True] * 4]
    envs.send({"farmer": [[0, 1]]}, [2])  # as wide as the rows that env 2 last gave
    Slow.step_gate.unlink()
    assert envs.recv().behaviors["farmer"].reward.tolist() == [[1.25, 0, 0, 0], [1, 1.25, 0, 0]]


def test_a_slot_is_the_same_agent_in_every_env(make_multi, transport):
    rosters = [["a_0", "a_1"], ["a_2", "a_0"], ["b_0"]]
    kwargs = [{"lives": dict.fromkeys(roster, (0, 9))} for roster in rosters]
    envs = make_multi(Village, env_kwargs=kwargs, transport=transport)
    assert envs.behavior_specs["a"].agent_names == {0: "a_0", 1: "a_1", 2: "a_2"}
    assert envs.reset().behaviors["a"].agent_id.tolist() == [[0, 1, -1], [0, -1, 2], [-1] * 3]
    step = envs.step({"a": [[0, 1, 99], [1, np.nan, 0], [7] * 3], "b": [[0], [0], [1]]})
    assert envs.get_attr("heard") == ([{"a_0": 0, "a_1": 1}], [{"a_2": 0, "a_0": 1}], [{"b_0": 1}])
    assert step.behaviors["a"].reward.tolist() == [[1, 1.25, 0], [1.25, 0, 1], [0] * 3]


def test_behavior_of_and_max_agents(make_multi):
    envs = make_multi(lambda: Village({7: (0, 9), "x_1": (0, 9)}), behavior_of={"x_1": "agent"}, max_agents=4)
    assert envs.reset().behaviors["agent"].agent_id.tolist() == [[0, 1, -1, -1]]
    crowded = make_multi(lambda: Village({"x_0": (0, 9), "x_1": (1, 9)}, False), max_agents=1)
    crowded.reset()
    with pytest.raises(vecenv.EnvError, match="'x' needs 2 agent slots, but max_agents is 1"):
        crowded.step({"x": [[0]]})


@pytest.mark.parametrize("workers", [1, 2])
def test_one_name_with_two_spaces_names_both_envs(make_multi, workers):
    kwargs = [{"lives": {"x_0": (0, 9), "y_0": (0, 9)}}, {"lives": {"z_0": (0, 9), "y_0": (1, 9)}, "size": 3}]
    envs = make_multi(lambda **k: Village(fixed=False, **k), env_kwargs=kwargs, num_workers=workers)
    step = envs.reset()
    for attempt in (lambda: envs.step(ones(step)), envs.reset):
        with pytest.raises(vecenv.SpecMismatchError, match=r"Env 0 and env 1 .*'y'.*\(2,\).*\(3,\)"):
            attempt()


def test_bad_actions_name_env_behavior_and_agent_and_nothing_is_sent(make_multi):
    envs = make_multi(lambda: Village(THREE), 2)
    step = envs.reset()
    for bad, words in [
        (
            {"farmer": [[0, 0, 2], [0, 2, 0]]},
            "env 1, behavior 'farmer', agent 'farmer_1'.*action 2 is forbidden",
        ),
        (
            {"farmer": [[0, 3, 0], [0, 0, 0]]},
            "env 0, behavior 'farmer', agent 'farmer_1'.*not in the action space",
        ),
        ({"farmer": [[0, 0, 0], [0.5, 0, 0]]}, "env 1, behavior 'farmer', agent 'farmer_0'.*0.5"),
        ({"farmer": [0, 0]}, r"behavior 'farmer', agent 'farmer_0'.*shape \(2,\), but needs \(2, 3\)"),
        ({}, "env 0, behavior 'farmer', agent 'farmer_0'.* must act"),
        ({**ones(step), "farmers": 0}, "no behavior 'farmers'.*Did you mean 'farmer'"),
        (np.zeros((2, 3)), "must be a dict"),
    ]:
        with pytest.raises(ValueError, match=words):
            envs.step(bad)
    assert envs.step(ones(step)).behaviors["farmer"].obs[0, 0, 0] == 2


def test_nested_spaces_with_text_and_branches(make_multi, transport):
    envs = make_multi(lambda: Workshop(THREE), 2, transport=transport, seed=0)
    batch = envs.reset().behaviors["farmer"]
    assert batch.obs["note"] == (("t0", "t0", None),) * 2
    assert batch.action_mask[0].tolist() == [[1, 1, 0, 1, 0]] * 2 + [[1] * 5]
    actions = envs.sample_actions()["farmer"]
    assert (actions["tools"][:, :2, 1] == 6).all()
    envs.step({"farmer": actions})
    assert_same(envs.get_attr("got")[1]["farmer_1"], {key: value[1][1] for key, value in actions.items()})
    actions["tools"][1, 0, 1] = 7
    with pytest.raises(ValueError, match="action 7 in branch 1 is forbidden"):
        envs.step({"farmer": actions})


def test_a_crash_makes_every_live_agent_present_and_truncated(make_multi, transport, mode):
    envs = make_multi(lambda: Village(THREE), 2, autoreset_mode=mode, transport=transport, restart=NO_REPLAY)
    before = envs.step(ones(envs.step(ones(envs.reset()))))
    kill(envs.workers[1].pid)
    step = envs.step(ones(before))
    batch = (step.final or step).behaviors["farmer"]
    assert step.crashed.tolist() == step.truncated.tolist() == [False, True]
    assert not step.terminated.any()
    assert batch.present[1].tolist() == batch.truncated[1].tolist() == [False, True, False]
    assert not (batch.active[1].any() or batch.reward[1].any() or batch.terminated[1].any())
    assert batch.obs[1, :, 0].tolist() == [0, 3, 0]
    assert batch.reward[0, 1] == 3.25
    if mode != "same_step":
        step = (
            envs.step(ones(step))
            if mode == "next_step"
            else envs.reset(options={"reset_mask": step.truncated})
        )
    assert step.first.tolist() == [False, True]
    assert names(envs, step, "farmer", 1) == ["farmer_0", "farmer_1"]


def test_with_autoreset_disabled_finished_envs_are_skipped(make_multi, transport):
    kwargs = [{"lives": {"x_0": (0, 1)}}, {"lives": {"x_0": (0, 9)}}]
    envs = make_multi(Village, env_kwargs=kwargs, autoreset_mode="disabled", transport=transport)
    envs.step(ones(envs.reset()))
    for _ in range(2):
        step = envs.step({"x": [[2], [0]]})
        batch = step.behaviors["x"]
        assert step.terminated.tolist() == [True, False]
        assert batch.present.tolist() == [[False], [True]]
        assert not (batch.reward[0].any() or batch.terminated.any() or batch.obs[0].any())
    step = envs.reset(options={"reset_mask": step.terminated})
    assert step.first.tolist() == [True, False]
    assert not step.terminated.any()
    assert step.behaviors["x"].obs[:, 0, 0].tolist() == [1, 4]
    assert not step.behaviors["x"].reward.any()


def test_a_plain_gymnasium_env_is_one_agent(make_multi):
    envs = make_multi(FaultyEnv, 2, wrappers=[Gated])
    envs.reset(seed=0)
    step = envs.step({"agent": [[1], [2]]})
    assert step.behaviors["agent"].reward.tolist() == [[1.25], [1.5]]
    assert step.team_reward is None
    assert make_multi("Pendulum-v1").reset().behaviors["agent"].action_mask is None


@pytest.mark.parametrize("factory", [BattleEnv, lambda: Village(THREE)])
def test_make_points_to_make_multi_agent(make, factory):
    with pytest.raises(vecenv.StartupError, match=r"use vecenv\.make_multi_agent"):
        make(factory)


@pytest.mark.parametrize("how", ["recycle", "die in step", "die in reset"])
def test_a_last_step_keeps_its_agents_though_the_rebuilt_env_has_others(make_multi, transport, how):
    policy = vecenv.RestartPolicy(recycle_episodes=1 if how == "recycle" else None, replay=False)
    envs = make_multi(
        lambda ctx: SeveralAgents(SimpleNamespace(index=0, seed=ctx.restarts)),
        restart=policy,
        transport=transport,
    )
    envs.reset(seed=4)
    envs.step({"p": [[0, 0]]})
    envs.call("arm", how)
    step = envs.step({"p": [[1, 2]]})
    assert names(envs, step.final, "p", 0) == ["p_0", "p_1"]
    assert names(envs, step, "p", 0) == ["p_1", "p_2"]
    assert step.final.behaviors["p"].obs[0, :, AGENT].tolist() == [0, 1, 0]
    assert step.behaviors["p"].obs[0, :, AGENT].tolist() == [0, 1, 2]
    rewards = [0, 0, 0] if how == "die in step" else [2.25, 3.5, 0]
    assert step.behaviors["p"].reward[0].tolist() == step.final.behaviors["p"].reward[0].tolist() == rewards


@pytest.mark.parametrize("fixed", [True, False])
def test_a_large_roster_takes_a_few_comparisons_for_each_agent(make_multi, monkeypatch, fixed):
    compared, equal = [], Box.__eq__
    monkeypatch.setattr(Box, "__eq__", lambda one, other: compared.append(1) or equal(one, other))
    envs = make_multi(lambda: Village({f"a_{i}": (0, 9) for i in range(400)}, fixed), num_workers=0)
    assert envs.reset().behaviors["a"].active.sum() == 400
    assert len(compared) < 3 * 400
