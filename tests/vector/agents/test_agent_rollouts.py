"""`rollout` with several agents, against a step loop."""

import importlib

import numpy as np
import pytest

import vecenv
from tests.adapters.envs import Village, Workshop
from tests.support import assert_same, kill, kinds
from tests.vector.rollout.policies import assert_same_rollouts
from vecenv.data.spaces import to_numpy
from vecenv.nests import map_leaves
from vecenv.testing import BattleEnv

pytestmark = pytest.mark.filterwarnings("ignore:No step has given")
LATE = {"farmer_0": (0, 9), "wolf_0": (3, 9), **{f"farmer_{i}": (4, 9) for i in range(1, 4)}}
PADDING = {"action_mask": True, "agent_id": -1}


def policy(step):
    """The last allowed choice. Behaviors in which nobody has to act are left out."""
    masks = {name: to_numpy(b.action_mask) for name, b in step.behaviors.items() if b.active.any()}
    actions = {name: mask.shape[2] - 1 - mask[..., ::-1].argmax(axis=2) for name, mask in masks.items()}
    actions = {name: batch * to_numpy(step.behaviors[name].active) for name, batch in actions.items()}
    active = {name: step.behaviors[name].active for name in masks}
    return vecenv.PolicyOutput(actions, ids=step.env_ids, active=active)


def assert_padded(ours, theirs, padding, where):
    """`theirs` may have fewer slots, or be missing."""
    ours = to_numpy(ours)
    width = 0 if theirs is None else theirs.shape[1]
    if theirs is not None:
        assert_same(ours[:, :width], to_numpy(theirs), where)
    assert (ours[:, width:] == padding).all(), where


def assert_row(stacked, t, step):
    for name, agents in stacked.behaviors.items():
        for field, value in vars(agents).items():
            theirs = getattr(step.behaviors.get(name), field, None)
            if value is not None:
                assert_padded(value[t], theirs, PADDING.get(field, 0), f"{name}.{field} at {t}")
    assert step.behaviors.keys() <= stacked.behaviors.keys()
    assert stacked.final is None
    for field in ("state", "team_reward", "first", "terminated", "truncated", "crashed", "env_ids"):
        ours = map_leaves(lambda _, leaf: to_numpy(leaf[t]), getattr(stacked, field))
        assert_same(ours, to_numpy(getattr(step, field)), f"{field} at {t}")
    assert_same(stacked.infos[t], step.infos)


def assert_equals_step_loop(make_multi, env, chosen, steps=11, **options):
    envs, stepped = (make_multi(env, seed=0, **options) for _ in range(2))
    envs.reset()
    step, next_step = stepped.reset(), envs.autoreset_mode.value == "NextStep"
    batches = [envs.rollout(policy, steps, infos=("dead_allies",), **chosen) for _ in range(2)]
    for batch in batches:
        for t in range(steps):
            assert_row(batch.seen, t, step)
            output, ignored = policy(step), (step.terminated | step.truncated) & next_step
            step = stepped.step(output.actions)
            assert_row(batch.result, t, result := step.final or step)
            assert batch.valid[t].tolist() == (~step.crashed & ~ignored).tolist()
            assert batch.infos["dead_allies"][t].tolist() == [i.get("dead_allies", 0) for i in result.infos]
            assert batch.extras["ids"][t].tolist() == list(range(envs.num_envs))
            for name, actions in batch.actions.items():
                assert actions.shape == batch.seen.behaviors[name].active.shape
                assert_padded(actions[t], output.actions.get(name), 0, f"actions of {name}")
                assert_padded(batch.extras["active"][name][t], output.extras["active"].get(name), 0, name)
        for name, agents in step.behaviors.items():
            assert_same(to_numpy(batch.last.behaviors[name].obs), to_numpy(agents.obs))
    ended = [episode for batch in batches for episode in batch.episodes]
    assert ended
    assert sorted(ended, key=lambda e: e.env_id) == sorted(stepped.pop_episodes(), key=lambda e: e.env_id)
    return envs, batches


@pytest.mark.parametrize("mode", ["same_step", "next_step"])
@pytest.mark.parametrize(
    "chosen", [{}, {"batch_size": 1}, {"reproducible": True}, {"where": "workers"}], ids=str
)
def test_smac_like_envs_through_a_crash_and_recyclings(make_multi, transport, mode, chosen):
    def factory(ctx):
        env = BattleEnv(episode_limit=4, ctx=ctx)
        if (ctx.index, ctx.restarts) == (1, 0):
            env.step = lambda actions, step=env.step: step(actions) if env._steps < 2 else 1 / 0
        return env

    restart = vecenv.RestartPolicy(recycle_episodes=3)
    options = {"num_envs": 3, "autoreset_mode": mode, "transport": transport, "restart": restart}
    envs, batches = assert_equals_step_loop(make_multi, factory, chosen, **options)
    assert set(kinds(envs)) == {"exception", "recycle"}
    assert batches[0].result.crashed[2].tolist() == [0, 1, 0]


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("chosen", [{}, {"batch_size": 1}, {"where": "workers"}], ids=str)
def test_a_late_behavior_and_more_slots_are_padded_in_earlier_rows(make_multi, transport, workers, chosen):
    kwargs = [
        {"lives": lives, "fixed": False} for lives in ({"farmer_0": (0, 9)}, LATE, {"farmer_0": (0, 2)})
    ]
    options = {"env_kwargs": kwargs, "num_workers": workers, "transport": transport}
    _, (batch, later) = assert_equals_step_loop(make_multi, Village, chosen, **options)
    assert (batch.seen.new_behaviors, later.seen.new_behaviors) == (("wolf",), ())
    assert batch.seen.behaviors["wolf"].present[:4, 1, 0].tolist() == [False, False, False, True]


def test_on_a_device(make_multi, device):
    kwargs = [{"lives": lives, "fixed": False} for lives in ({"farmer_0": (0, 9)}, LATE)]
    _, (batch, _) = assert_equals_step_loop(
        make_multi, Village, {"batch_size": 1}, env_kwargs=kwargs, device=device
    )
    fields = batch.valid, batch.actions["wolf"], batch.extras["ids"], batch.result.behaviors["wolf"].obs
    assert {field.device.type for field in fields} == {device}


def test_an_info_key_that_no_step_gives_is_named(make_multi):
    envs = make_multi(BattleEnv, num_workers=0, env_kwargs={"episode_limit": 2})
    envs.reset()
    with pytest.warns(UserWarning, match=r"info\['batle_won'\].*Did you mean 'battle_won'") as caught:
        envs.rollout(policy, 3, infos=("dead_allies", "batle_won"))
    assert [warning.filename for warning in caught] == [__file__]


def test_the_policy_gets_its_inputs(make_multi):
    def checking(step, env_ids, first, info):
        assert_same((env_ids, first, info), (step.env_ids, step.first, step.infos))
        return policy(step)

    envs = make_multi(BattleEnv, 2, env_kwargs={"episode_limit": 2})
    envs.reset()
    batch = envs.rollout(checking, 4, inputs=("env_ids", "first", "info"))
    assert batch.seen.first[:, 0].tolist() == [True, False] * 2


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (vecenv.PolicyOutput({"agent": [[0, 1, 1]]}), "forbidden by its action_mask"),
        (vecenv.PolicyOutput({}), "must act"),
        (
            vecenv.PolicyOutput({"agent": [[1] * 3]}, odds={"agent": np.ones((1, 2))}),
            "1 envs and 3 agent slots",
        ),
    ],
)
def test_a_bad_output_is_named_and_not_sent(make_multi, output, message):
    envs = make_multi(BattleEnv, num_workers=0)
    envs.reset()
    with pytest.raises(ValueError, match=message):
        envs.rollout(lambda step: output, 2)
    assert envs.stats()["steps"] == 0


@pytest.mark.parametrize("where", ["trainer", "workers"])
def test_text_is_none_where_an_agent_is_not_present(make_multi, where):
    def talk(step):
        (agents,) = step.behaviors.values()
        leading = agents.active.shape
        said = [[note or "" for note in row] for row in agents.obs["note"]]
        return {
            "smith": {"say": said, "push": np.zeros((*leading, 2)), "tools": np.tile([0, 6], (*leading, 1))}
        }

    envs = make_multi(lambda: Workshop({"smith_0": (0, 9), "smith_1": (2, 9)}), num_workers=1)
    envs.reset()
    batch = envs.rollout(talk, 3, where=where)
    assert batch.seen.behaviors["smith"].obs["note"] == [[["t0", None]], [["t1", None]], [["t2", "t2"]]]
    assert batch.actions["smith"]["say"] == [[["t0", ""]], [["t1", ""]], [["t2", "t2"]]]


def test_in_the_workers_new_agents_have_the_ids_of_the_result_and_state_is_carried(make_multi, transport):
    def noting(step, hidden):
        ids = {name: agents.agent_id for name, agents in step.behaviors.items()}
        return vecenv.PolicyOutput(policy(step).actions, ids=ids, hidden=hidden + 1)

    kwargs = [{"lives": lives, "fixed": False} for lives in (LATE, {"farmer_7": (0, 9), "farmer_8": (5, 9)})]
    envs = make_multi(Village, env_kwargs=kwargs, transport=transport)
    envs.reset()
    batch = envs.rollout(noting, 12, hidden=np.zeros(2), where="workers")
    for name, agents in batch.seen.behaviors.items():
        assert_same(batch.extras["ids"][name][agents.present], agents.agent_id[agents.present])
    assert (batch.hidden[batch.seen.first] == 0).all()
    assert (batch.hidden[1:] == batch.hidden[:-1] + 1)[~batch.seen.first[1:]].all()


@pytest.mark.parametrize("mode", ["same_step", "next_step"])
def test_a_turn_based_game_in_the_workers_goes_on_through_kills(make_multi, transport, mode):
    pytest.importorskip("pettingzoo.classic.connect_four_v3")

    def game():
        return importlib.import_module("pettingzoo.classic.connect_four_v3").env()

    def run(where, kills):
        envs = make_multi(game, 2, num_workers=1, seed=0, autoreset_mode=mode, transport=transport)
        envs.reset()
        batches = envs.collect(policy, 30, where=where)
        first = next(batches)
        if kills:
            kill(envs.workers[0].pid)
        return first, next(batches), next(batches)

    assert_same_rollouts(run("workers", True), run("trainer", False))
