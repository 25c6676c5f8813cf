"""`play`: each task exactly once, with the result of a plain loop."""

import itertools
import os
import pickle

import gymnasium
import numpy as np
import pytest

import vecenv
from tests.support import assert_same, kinds, linux_only, zeros
from tests.vector.rollout.quests import Quest, Riddle, answer, assert_plain, choose, mixed_tasks
from tests.vector.rollout.test_evaluation import Arcade, EndsWithEachLife
from vecenv import Task
from vecenv.testing import BattleEnv, FaultyEnv


@pytest.mark.parametrize(("num_envs", "num_workers"), [(1, 0), (3, 0), (3, 3), (5, 2)])
def test_each_result_equals_a_plain_loops(make, transport, mode, way, num_envs, num_workers):
    policy, options = way
    envs = make(Quest, num_envs, num_workers=num_workers, transport=transport, autoreset_mode=mode)
    tasks = [*mixed_tasks(40), 7, np.int64(8)]
    played = list(envs.play(policy, tasks, record=True, **options))
    assert_plain(played, tasks, policy)
    assert envs.stats()["steps"] == sum(episode.length for episode in played)
    assert envs.pop_episodes() == []
    assert not envs.events
    assert envs.get_attr("bonus") == (0,) * num_envs
    assert envs.get_attr("scale") == (1,) * num_envs
    assert_plain(envs.play(policy, tasks[:2], max_steps=4, **options), tasks[:2], policy, max_steps=4)
    assert envs.reset(seed=0)[0][:, 3:].tolist() == [[0, 1]] * num_envs


def test_records_are_on_the_pools_device_with_the_extras(make, device, way):
    policy, options = way

    def with_extras(obs, task, first, env_ids, info):
        assert first.tolist() == (obs[:, 1] == 0).tolist()
        assert len(env_ids) == len(task)
        return vecenv.PolicyOutput(
            policy(obs.cpu()), seen={"step": obs[:, 1]}, seed=[one.seed for one in task]
        )

    envs = make(Quest, 2, device=device, num_workers=0)
    inputs = "task", "first", "env_ids", "info"
    played = list(envs.play(with_extras, range(6), record=True, inputs=inputs, **options))
    assert_plain(played, range(6), policy)
    size = 3 if "chunk" in options else 1
    for episode in played:
        steps = episode.steps
        assert steps.extras["seed"].tolist() == [episode.index] * episode.length
        assert steps.extras["seen"]["step"].tolist() == [
            step // size * size for step in range(episode.length)
        ]
        assert {
            one.device.type for one in (steps.obs, steps.actions, steps.reward, steps.extras["seed"])
        } == {device}
        assert pickle.loads(pickle.dumps(episode)) == episode


def test_a_task_with_no_seed_and_a_stochastic_policy_in_the_workers_repeat_in_any_pool(make):
    def results(num_envs):
        envs = make(Quest, num_envs, num_workers=min(2, num_envs), seed=5)
        played = envs.play(lambda obs: np.random.randint(5, size=1), [Task()] * 8, where="workers")
        return sorted((episode.index, episode.total_reward) for episode in played)

    assert results(1) == results(3)
    assert len({reward for _, reward in results(1)}) == 8


def test_a_long_episode_holds_up_no_other_env(make, tmp_path):
    class Waits(gymnasium.Wrapper):
        def step(self, action):
            while self.env.length == 99 and not (tmp_path / "gate").exists():
                os.sched_yield()
            return self.env.step(action)

    episodes = make(Quest, 2, wrappers=[Waits]).play(choose, [Task(0, {"length": 99}), *range(1, 9)])
    assert [next(episodes).index for _ in range(8)] == list(range(1, 9))
    (tmp_path / "gate").touch()
    assert [episode.index for episode in episodes] == [0]


def test_tasks_go_to_envs_that_are_built_for_them(make, tmp_path):
    def factory(scale=1):
        with open(tmp_path / "builds", "a") as file:
            file.write("x")
        return Quest(scale)

    tasks = [Task(seed, env_kwargs={"scale": 2 + seed % 4}) for seed in range(200)]
    played = list(itertools.islice(make(factory, 2).play(choose, iter(tasks)), 200))
    assert_plain(played, tasks)
    assert len((tmp_path / "builds").read_text()) <= 2 + 4 + 1 + 2


def test_the_envs_own_state_is_as_before_after_tasks_with_kwargs_and_attrs(make):
    class Leveled(Quest):
        def state_dict(self):
            return {"scale": self.scale, "bonus": self.bonus}

        def load_state_dict(self, state):
            vars(self).update(state)

    envs = make(Leveled, env_kwargs={"replayable": False})
    envs.reset()
    envs.call("load_state_dict", {"scale": 9})
    tasks = [
        Task(0, {"fault": "raise", "at": 2, "length": 5}, {"bonus": 4}),
        Task(1, env_kwargs={"scale": 2}),
        2,
    ]
    played = sorted(envs.play(choose, tasks, record=True), key=lambda episode: episode.index)
    assert [episode.steps.obs[0, 3:].tolist() for episode in played] == [[4, 9], [0, 2], [0, 9]]
    assert envs.reset()[0][0, 3:].tolist() == [0, 9]


def test_set_attr_in_the_middle_of_a_task_holds_after_it_and_a_misspelt_name_gets_a_warning(make, caplog):
    envs = make(Quest)

    def policy(obs):
        envs.set_attr("bonus", 7)
        return choose(obs)

    (episode,) = envs.play(policy, [Task(0, {"length": 3}, {"bonus": 1, "bonsu": 2})], record=True)
    assert episode.steps.obs[:, 3].tolist() == [1, 1, 1]
    assert envs.get_attr("bonus") == (7,)
    assert (
        "A task sets 'bonsu', which neither the env nor its wrappers have. Did you mean 'bonus'?"
        in caplog.text
    )
    with pytest.raises(AttributeError):
        envs.get_attr("bonsu")


def test_tasks_are_read_lazily_and_a_break_leaves_the_pool_usable(make, transport, way):
    policy, options = way
    envs = make(Quest, 3, num_workers=2, transport=transport)
    tasks = (Task(seed, attrs={"bonus": 1}) for seed in itertools.count())
    for count, _ in enumerate(envs.play(policy, tasks, **options), 1):
        with pytest.raises(ValueError, match=r"play\(\) is under way"):
            envs.recv()
        assert len(envs.get_attr("scale")) == 3
        assert envs.state_dict()["num_envs"] == 3
        if count == 10:
            break
    assert next(tasks).seed <= 10 + 2 * 3
    assert envs.get_attr("bonus") == (0, 0, 0)
    with pytest.raises(ValueError, match=r"call reset\(\) first"):
        envs.step(zeros(3))
    twin = make(Quest, 3, num_workers=0)
    assert envs.reset(seed=1)[0][:, 1:].tolist() == twin.reset(seed=1)[0][:, 1:].tolist()
    assert envs.step(zeros(3))[1].shape == (3,)


def test_a_reset_ends_it(make):
    envs = make(Quest)
    episodes = envs.play(choose, range(9))
    next(episodes)
    envs.reset()
    with pytest.raises(ValueError, match="was ended by a reset"):
        next(episodes)
    envs.step([0])
    assert list(envs.play(choose, [])) == []


def test_text_is_recorded_as_lists(make, transport, way):
    _, options = way
    policy = (lambda obs: [[word, "b"] for word in answer(obs)]) if "chunk" in options else answer
    for episode in make(Riddle, 3, num_workers=2, transport=transport).play(
        policy, range(6), record=True, **options
    ):
        steps = episode.steps
        first = steps.obs["text"][0]
        assert steps.actions[0] == f"{len(first)}!"
        assert steps.obs["text"] == [" ".join([first, *steps.actions[:turn]]) for turn in range(3)]
        assert steps.obs["turn"].tolist() == [0, 1, 2]
        assert steps.last_obs["text"] == " ".join([first, *steps.actions])
        assert steps.reward.tolist() == list(map(len, steps.actions))


def test_several_agents(make_multi, transport, way):
    policy, options = way
    envs = make_multi(Quest, 3, num_workers=2, transport=transport)
    tasks = mixed_tasks(12)

    def for_agents(step):
        return {"agent": policy(step.behaviors["agent"].obs[:, 0])[..., None]}

    played = list(envs.play(for_agents, tasks, record=True, **options))
    for episode in played:
        assert episode.steps.active["agent"].all()
        for name in ("obs", "actions", "reward"):
            vars(episode.steps)[name] = getattr(episode.steps, name)["agent"][:, 0]
        vars(episode.steps)["last_obs"] = episode.steps.last_obs["agent"][0]
    assert_plain(played, tasks, policy)


@pytest.mark.parametrize("where", ["trainer", "workers"])
def test_a_turn_based_game_has_each_move_once(make_multi, where):
    tictactoe = pytest.importorskip("pettingzoo.classic.tictactoe_v3")

    def policy(step):
        return {name: agents.action_mask.argmax(axis=2) for name, agents in step.behaviors.items()}

    for episode in make_multi(tictactoe.env, 2).play(policy, range(3), record=True, where=where):
        (name,) = episode.steps.actions
        assert episode.steps.actions[name][episode.steps.active[name]].tolist() == list(range(7))
        assert episode.steps.reward[name].sum(axis=0).tolist() == [1, -1]


def test_envs_that_take_no_seed_get_a_warning(make_multi):
    envs = make_multi(BattleEnv, 2, env_kwargs={"episode_limit": 3})
    with pytest.warns(UserWarning, match="cannot take a seed"):
        episodes = envs.play(
            lambda step: {"agent": step.behaviors["agent"].action_mask.argmax(axis=2)}, range(5)
        )
    assert [episode.length for episode in episodes] == [3] * 5


def test_a_record_spans_the_lives_of_a_game_through_a_recycling(make, way):
    _, options = way
    chain = [gymnasium.wrappers.RecordEpisodeStatistics, EndsWithEachLife]
    envs = make(Arcade, wrappers=chain, restart=vecenv.RestartPolicy(recycle_episodes=1))
    shape = (1, 2) if "chunk" in options else 1
    for episode in envs.play(lambda obs: zeros(shape), range(2), record=True, **options):
        assert episode.score == 90
        assert episode.steps.obs[:, 1].tolist() == [0, 1, 2, 4, 5, 7, 8]
        assert_same(episode.steps.reward, np.ones(7))
    assert kinds(envs) == ["recycle"]


@pytest.mark.parametrize(
    ("task", "kind", "words"),
    [
        ("level 3", TypeError, "a task must be a vecenv.Task or an int, not a str"),
        (True, TypeError, "not a bool"),
        (-1, ValueError, "seed"),
        (Task(1, {"lenght": 3}), vecenv.EnvError, "no such option"),
        (Task(1, attrs={"bonus": (one for one in ())}), TypeError, "cannot be pickled"),
        (Task(1, env_kwargs={"scael": 2}), vecenv.StartupError, "scael"),
        (Task(1, env_kwargs={"width": 6}), vecenv.SpecMismatchError, "observation space"),
        (Task(1, {"fault": "bug", "at": 1}), vecenv.EnvError, "a planted bug"),
    ],
)
def test_a_bad_task_is_named_and_the_pool_lives_on(make, task, kind, words):
    envs = make(Quest, 2, num_workers=1)
    with pytest.raises(kind, match=words) as caught:
        list(envs.play(choose, iter([0, 1, 2, task, 4])))
    assert str(caught.value).startswith(f"In task 3, {repr(task)[:30]}")
    assert_plain(envs.play(choose, range(3)), range(3))
    assert envs.reset()[0].shape == (2, 5)


@pytest.mark.parametrize("where", ["trainer", "workers"])
@pytest.mark.parametrize("shape", [(1,), (1, 0), (2, 3), (1, 3, 2)])
@pytest.mark.all_combinations
def test_a_chunk_of_the_wrong_shape_names_the_task(make, where, shape):
    envs = make(Quest, num_workers=0)
    with pytest.raises(ValueError, match=r"In task 0, Task\(seed=5\): bad .*shape"):
        list(envs.play(lambda obs: zeros(shape), [5], chunk=True, where=where))
    envs.reset()


def test_bad_arguments_are_refused_at_once(make):
    envs = make(Quest, num_workers=0)
    for tasks, options, words in [
        (5, {}, "tasks must be a list"),
        ([0, None], {}, "In task 1, None"),
        ([0], {"retries": -1}, "retries"),
        ([0], {"max_steps": 0}, "max_steps"),
        ([0], {"where": "gpu"}, "where"),
        ([0], {"chunk": 8}, "chunk must be True or False"),
        ([0], {"inputs": ["tasks"]}, "inputs may name"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            envs.play(choose, tasks, **options)
    assert len({Task(1, {"level": 2}), Task(1, {"level": 2}), Task(1)}) == 2
    with pytest.raises(TypeError, match="options must be a dict"):
        Task(options=[1])
    with pytest.raises(ValueError, match="batched"):
        make("CartPole-v1", 2, batched=True, num_workers=0).play(choose, [0])


@linux_only
def test_a_bar_shows_only_on_a_terminal_or_on_request(make, capsys, monkeypatch):
    envs = make(FaultyEnv, num_workers=0)
    list(envs.play(lambda obs: [0], range(3)))
    assert capsys.readouterr().err == ""
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    list(envs.play(lambda obs: [0], range(3)))
    assert "3/3" in capsys.readouterr().err
    list(envs.play(lambda obs: [0], range(3), progress=False))
    assert capsys.readouterr().err == ""
