"""Checkpoints run no code, survive failures, and never take a run back to its start."""

import base64
import copy
import dataclasses
import json
import os
import pickle
import signal
import sys
from types import SimpleNamespace

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium import spaces, wrappers

import vecenv
from tests.envs import Echo, Gated
from tests.support import assert_same, kill, kinds, linux_only, wait_until, zeros
from tests.worker.dice import Dice
from vecenv.testing import BattleEnv, FaultyEnv


def rewards(envs, steps=6):
    envs.reset()
    return [envs.step(zeros(envs.num_envs))[1].tolist() for _ in range(steps)]


class Hidden(Dice):
    """Its generator is where no checkpoint can reach it, as a simulator's is."""

    def __init__(self, ctx):
        super().__init__()
        self.draw = np.random.default_rng(ctx.seed).random

    def step(self, action):
        return np.zeros(3), self.draw(), False, False, {}


class Nested(Dice):
    def __init__(self):
        super().__init__()
        self.world = SimpleNamespace(rng=np.random.default_rng(np.random.randint(1 << 30)))

    def step(self, action):
        return np.zeros(3), self.world.rng.random(), False, False, {}


@pytest.mark.parametrize("num_workers", [0, 1, 2])
@pytest.mark.parametrize("factory", [lambda: Dice(steps=["gauss", "normal", "by name"]), Nested])
def test_generators_go_on_from_where_they_were(make, factory, num_workers):
    old, new = make(factory, 2, seed=0), make(factory, 2, seed=0, num_workers=num_workers)
    rewards(old)
    new.load_state_dict(json.loads(json.dumps(old.state_dict())))
    assert rewards(new) == rewards(old)


@pytest.mark.parametrize("where", ["worker", "caller", "another Python"])
def test_an_env_that_was_built_from_its_seed_gets_a_new_one_at_each_resume(make, where):
    factory = Hidden
    if where == "another Python":
        factory = vecenv.external_env(
            f"{__name__}:Hidden", sys.executable, {"PYTHONPATH": ":".join(sys.path)}
        )
    seen, state = [], None
    for _ in range(3):
        envs = make(factory, 2, seed=0, num_workers=int(where != "caller"))
        if state:
            envs.load_state_dict(state)
        seen += np.ravel(rewards(envs)).tolist()
        state = envs.state_dict()
        assert not envs.events
    assert len(set(seen)) == len(seen)


def test_so_does_a_smac_like_env(make_multi):
    old, new = (make_multi(BattleEnv, seed=0) for _ in range(2))
    old.reset()
    new.load_state_dict(old.state_dict())
    assert new.get_attr("_seed") != old.get_attr("_seed")


@pytest.mark.parametrize("has_samplers", [True, False])
def test_sampled_actions_go_on_too(make, make_multi, has_samplers):
    kwargs = {"action_space": spaces.Dict(a=spaces.Discrete(10**6), b=spaces.Tuple([spaces.Box(0, 1)]))}
    for maker, options in ((make, {"env_kwargs": kwargs}), (make_multi, {})):
        old, new = (maker(Echo, 8, seed=0, num_workers=1, **options) for _ in range(2))
        old.reset()
        first = repr([old.sample_actions() for _ in range(3)])
        state = old.state_dict()
        if not has_samplers:
            del state["samplers"]
        new.load_state_dict(state)
        new.reset()
        later = repr([new.sample_actions() for _ in range(3)])
        assert later != first
        assert (later == repr([old.sample_actions() for _ in range(3)])) == has_samplers


@dataclasses.dataclass
class Syllabus:
    stage: int


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def with_pickle(state, place, data):
    state = copy.deepcopy(state)
    text, env = base64.b64encode(data).decode(), state["envs"][1]
    if place == "samplers":
        state["samplers"] = text
    elif place == "attributes":
        env["attributes"].append({"name": "notes", "value": text, "newer": True})
    elif place == "snapshot":
        env["snapshot"]["attribute:FaultyEnv#0:notes"] = text
    else:
        env["options"] = text
    return state


@pytest.mark.parametrize("place", ["attributes", "snapshot", "options", "samplers"])
def test_one_that_is_refused_leaves_the_pool_as_it_was(make, tmp_path, place):
    envs, twin = (make(FaultyEnv, 2, seed=0) for _ in range(2))
    other = make(FaultyEnv, 2, seed=7)
    other.set_attr("episode_length", 1)
    state = other.state_dict()
    for pool in (envs, twin):
        pool.reset()
        pool.send(zeros(2))
    attack = pickle.dumps({"a": MakesFolder(tmp_path / "ran")})
    with pytest.raises(ValueError, match=r"mkdir.*load_state_dict\(state, trust=True\)"):
        envs.load_state_dict(with_pickle(state, place, attack))
    for trust in (False, True):
        with pytest.raises(ValueError, match="damaged"):
            envs.load_state_dict(with_pickle(state, place, attack[:-9]), trust=trust)
    with pytest.raises(ValueError, match="no_such_module"):
        envs.load_state_dict(with_pickle(state, place, b"cno_such_module\nThing\n."), trust=True)
    assert not (tmp_path / "ran").exists()
    assert_same(envs.recv(), twin.recv())
    assert_same([envs.sample_actions(), rewards(envs)], [twin.sample_actions(), rewards(twin)])
    assert not envs.events


def test_a_trusted_one_may_hold_the_users_classes(make):
    old, new = make(FaultyEnv), make(FaultyEnv)
    old.set_attr("resets", Syllabus(3))
    with pytest.raises(ValueError, match="Syllabus"):
        new.load_state_dict(old.state_dict())
    new.load_state_dict(old.state_dict(), trust=True)
    assert new.get_attr("resets") == (Syllabus(3),)


class Fragile(FaultyEnv):
    """It dies in one method while a file of that name exists, and removes the file."""

    level = 0

    def __init__(self, folder, ctx):
        self.folder = folder
        self.die_in("build")
        wait_until(lambda: not (ctx.restarts and (folder / "slow").exists()), timeout=300)
        super().__init__(episode_length=1)

    def die_in(self, method):
        if (self.folder / method).exists():
            (self.folder / method).unlink()
            os.kill(os.getpid(), signal.SIGKILL)

    def state_dict(self):
        self.die_in("state_dict")
        return {"level": self.level}

    def load_state_dict(self, state):
        self.die_in("load_state_dict")
        self.level = state["level"]

    def promote(self):
        self.level += 1

    def reset(self, **options):
        self.die_in("reset")
        return super().reset(**options)


@pytest.fixture
def promoted(make, tmp_path, transport):
    envs = make(Fragile, env_kwargs={"folder": tmp_path}, transport=transport, seed=0)
    envs.reset()
    envs.call("promote")
    return envs


def test_it_is_taken_although_a_worker_dies_while_it_answers(promoted, tmp_path):
    (tmp_path / "state_dict").touch()
    state = promoted.state_dict()
    assert kinds(promoted) == ["exit"]
    promoted.call("promote")
    promoted.load_state_dict(state)
    assert promoted.get_attr("level") == (1,)


def test_it_is_loaded_although_a_worker_dies_while_it_loads(promoted, tmp_path):
    state = promoted.state_dict()
    expected = promoted.reset()[0][0, 0]
    promoted.call("promote")
    (tmp_path / "load_state_dict").touch()
    promoted.load_state_dict(state)
    assert promoted.reset()[0][0, 0] == expected
    assert promoted.get_attr("level") == (1,)


def test_it_waits_for_no_rebuild(promoted, tmp_path):
    (tmp_path / "slow").touch()
    kill(promoted.workers[0].pid)
    promoted.send([0])
    state = promoted.state_dict()
    (tmp_path / "slow").unlink()
    assert state["envs"][0]["next_seed"] not in (0, None)


def test_it_waits_for_a_running_step(make, tmp_path):
    envs = make(Dice, wrappers=[Gated, wrappers.NormalizeReward])
    envs.reset()
    envs.send([0])
    envs.load_state_dict(envs.state_dict())
    assert round(envs.get_attr("return_rms")[0].count) == 1


def test_one_failure_of_a_restored_env_costs_it_nothing(promoted, tmp_path, caplog):
    (tmp_path / "reset").touch()
    kill(promoted.workers[0].pid)
    promoted.step([0])
    assert kinds(promoted) == ["exit"] * 2
    assert promoted.get_attr("level") == (1,)
    assert "dropped" not in caplog.text


@linux_only
def test_another_python_that_dies_between_calls_costs_no_checkpoint_and_no_state(make):
    factory = vecenv.external_env("gymnasium:CartPole-v1", sys.executable)
    envs = make(factory, wrappers=[wrappers.NormalizeReward], restart=vecenv.RestartPolicy(max_in_a_row=9))
    rewards(envs, 8)
    for use in (envs.state_dict, lambda: envs.step([0]), lambda: envs.get_attr("gravity"), envs.state_dict):
        envs.get_attr("gravity")
        kill(psutil.Process(envs.workers[0].pid).children()[0].pid)
        use()
    assert kinds(envs) == ["simulator_exit"] * 4
    assert round(envs.get_attr("return_rms")[0].count) >= 8


@pytest.mark.parametrize("elsewhere", [False, True])
def test_the_statistics_inside_a_batched_vector_of_envs_are_kept(make, elsewhere):
    factory = each_normalised
    if elsewhere:
        name = f"{__name__}:each_normalised"
        factory = vecenv.external_env(name, sys.executable, {"PYTHONPATH": ":".join(sys.path)})
    envs = make(factory, 2, batched=True, num_workers=1)
    rewards(envs, 8)
    envs.state_dict()
    kill(envs.workers[0].pid)
    envs.step(zeros(2))
    counts = [round(statistics.count) for statistics in envs.call("get_attr", "return_rms")[0]]
    assert min(counts) >= 6


def each_normalised(num_envs):
    return gymnasium.vector.SyncVectorEnv([lambda: wrappers.NormalizeReward(Dice(length=99))] * num_envs)


def test_a_monitors_earlier_rows_are_there_after_a_load(nothing_left, tmp_path):
    env_util = pytest.importorskip("stable_baselines3.common.env_util")
    from vecenv.compat.sb3 import SubprocVecEnv

    def play(state, episodes):
        options = {"monitor_dir": str(tmp_path), "vec_env_cls": SubprocVecEnv}
        envs = env_util.make_vec_env(lambda: FaultyEnv(episode_length=1), 1, **options)
        with envs.pool:
            if state:
                envs.pool.load_state_dict(state)
            envs.reset()
            for _ in range(episodes):
                envs.step(zeros(1))
            return envs.pool.state_dict(), (tmp_path / "0.monitor.csv").read_text().splitlines()

    state, first = play(None, 3)
    play(None, 0)  # a resume that ended before its load
    _, second = play(state, 2)
    assert second[:5] == first
    assert len(second) == 7
    assert len(play(None, 1)[1]) == 3
