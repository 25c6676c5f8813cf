"""`state_dict` and `load_state_dict`."""

import copy
import io
import json
import os
import signal

import numpy as np
import psutil
import pytest
from gymnasium import spaces, wrappers

import vecenv
from tests.envs import Echo, Gated, Levels
from tests.support import ROOT, assert_same, is_alive, kill, linux_only, start_python, zeros
from vecenv.testing import BattleEnv, FaultyEnv

OPTIONS = {
    "wrappers": [wrappers.NormalizeObservation, wrappers.NormalizeReward],
    "restart": vecenv.RestartPolicy(keep_attrs=("level",)),
}


def played(envs, steps=25):
    return [envs.reset(), *(envs.step(zeros(envs.num_envs)) for _ in range(steps))]


def only_plain(value):
    if type(value) is dict:
        return all(type(key) is str and only_plain(part) for key, part in value.items())
    return (
        all(map(only_plain, value))
        if type(value) is list
        else type(value) in (str, int, float, bool, type(None))
    )


@pytest.mark.parametrize("num_workers", [0, 1, 3])
def test_a_resumed_pool_goes_on_as_the_old_one_would(make, transport, num_workers):
    def factory():
        return wrappers.TransformObservation(
            Levels(), lambda obs: obs[:3], spaces.Box(0, 2**40, (3,), np.int64)
        )

    old = make(factory, 3, seed=0, transport=transport, **OPTIONS)
    played(old)
    old.set_attr("episode_length", [3, 4, 5])
    state = json.loads(json.dumps(old.state_dict()))
    assert only_plain(old.state_dict())
    new = make(factory, 3, seed=0, num_workers=num_workers, transport=transport, **OPTIONS)
    new.load_state_dict(state)
    assert_same(played(new), played(old))
    assert new.get_attr("level") == (50,) * 3
    for key in ("steps", "episodes", "recent_returns", "recent_lengths"):
        assert new.stats()[key] == old.stats()[key]
    assert new.stats()["seconds"] > state["stats"]["seconds"] > 0


def test_options_and_restart_counts_are_saved_and_torch_loads_it_all(make):
    torch = pytest.importorskip("torch")
    old, new = make(Echo, 2), make(Echo, 2)
    old.set_reset_options({"hard": True}, [1])
    old.reset()
    kill(old.workers[1].pid)
    old.step(zeros(2))
    torch.save(old.state_dict(), file := io.BytesIO())
    file.seek(0)
    new.load_state_dict(torch.load(file, weights_only=True))
    new.reset()
    assert new.get_attr("options") == ([None], [{"hard": True}])
    assert [worker.restarts for worker in new.workers] == [0, 1]
    assert new.stats()["restarts"] == 1


def test_a_seed_for_reset_wins_and_an_unused_one_is_saved(make):
    old, new = make(FaultyEnv, 2, seed=5), make(FaultyEnv, 2, seed=9)
    new.load_state_dict(old.state_dict())
    assert_same(new.reset(), old.reset())
    new.load_state_dict(old.state_dict())
    assert_same(new.reset(seed=1), old.reset(seed=1))


def test_loading_into_a_running_pool_asks_for_a_reset_and_outlives_a_crash(make, transport):
    envs = make(Levels, 2, transport=transport, **OPTIONS)
    played(envs, 3)
    envs.send(zeros(2))
    state = envs.state_dict()
    assert len(envs.recv()[1]) == 2
    played(envs, 9)
    envs.send(zeros(2))
    envs.load_state_dict(state)
    with pytest.raises(ValueError, match=r"call reset\(\)"):
        envs.step(zeros(2))
    kill(envs.workers[0].pid)
    envs.reset()
    assert envs.get_attr("level") == (4, 4)


def test_an_env_that_was_given_up_is_saved_from_its_snapshot(make):
    policy = vecenv.RestartPolicy(max_restarts=0, keep_attrs=("level",))
    old, new = (make(Levels, 2, restart=policy) for _ in range(2))
    played(old, 4)
    kill(old.workers[0].pid)
    with pytest.raises(vecenv.RestartLimitError):
        old.step(zeros(2))
    for envs in (new, old):
        envs.load_state_dict(old.state_dict())
        envs.reset()
        assert envs.get_attr("level") == (4, 5)


def test_several_agents_and_batched_envs(make, make_multi):
    old, new = (make_multi(BattleEnv, 2) for _ in range(2))
    old.set_attr("episode_limit", 3)
    new.load_state_dict(old.state_dict())
    assert new.get_attr("episode_limit") == (3, 3)
    old, new, other = (make("CartPole-v1", 6, batched=True, num_workers=n, seed=0) for n in (2, 2, 3))
    played(old)
    new.load_state_dict(old.state_dict())
    with pytest.raises(ValueError, match="num_workers"):
        other.load_state_dict(old.state_dict())
    assert_same(played(new), played(old))


def test_one_that_does_not_fit_is_refused_by_name_and_changes_nothing(make):
    envs, twin = (make(FaultyEnv, 2, seed=0) for _ in range(2))
    good = make(FaultyEnv, 2, seed=7).state_dict()
    damaged = copy.deepcopy(good)
    damaged["envs"][1]["options"] = "not base 64"
    refusals = {
        "is CartPole-v1, but this pool's is FaultyEnv": make("CartPole-v1", 2).state_dict(),
        r"obs \(5,\).*obs \(4,\)": make(FaultyEnv, 2, env_kwargs={"padding": 1}).state_dict(),
        "for 3 envs, but this pool has 2": make(FaultyEnv, 3).state_dict(),
        "format 3.*upgrade": {**good, "format": 3},
        r"damaged at envs\.1\.options": damaged,
        "damaged at num_envs": {"format": 1},
        "no checkpoint": [good],
    }
    played(envs, 3), played(twin, 3)
    for text, state in refusals.items():
        with pytest.raises(ValueError, match=text):
            envs.load_state_dict(state)
    assert_same([envs.step(zeros(2)), played(envs)], [twin.step(zeros(2)), played(twin)])


def test_format_1_still_loads(make):
    envs = make(
        "CartPole-v1", 2, wrappers=OPTIONS["wrappers"], restart=vecenv.RestartPolicy(keep_attrs="tau")
    )
    envs.load_state_dict(json.loads((ROOT / "tests/stored/checkpoint-small-00bc3e7.json").read_text()))
    assert [round(rms.count) for rms in envs.get_attr("return_rms")] == [5, 5]
    assert envs.get_attr("gravity") == (1.6, 3.7)
    assert envs.stats()["steps"] == 10


def test_a_signal_handler_can_take_one_in_the_middle_of_a_step(make, transport, tmp_path):
    envs, states = make(Levels, 2, wrappers=[Gated], transport=transport), []
    envs.reset()
    (gate := tmp_path / "gate").touch()
    envs.set_attr("gate", str(gate))
    before = signal.signal(signal.SIGUSR1, lambda *_: (gate.unlink(), states.append(envs.state_dict())))
    try:
        with psutil.Popen(["sh", "-c", f"sleep 0.3; kill -USR1 {os.getpid()}"]):
            assert envs.step(zeros(2))[1].tolist() == [1, 1]
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert states[0]["stats"]["steps"] == 2
    assert envs.step(zeros(2))[1].tolist() == [2, 2]


@linux_only
@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGINT"])
def test_a_job_that_is_signalled_as_a_whole_checkpoints_and_resumes(make, transport, name, tmp_path):
    trainer = start_python(f"""
        import json, signal, vecenv
        from gymnasium.wrappers import NormalizeReward
        caught = []
        signal.signal(signal.{name}, lambda *_: caught.append(1))
        envs = vecenv.make("CartPole-v1", 2, wrappers=[NormalizeReward], device=None, seed=0, transport={transport!r})
        print(envs.reset()[0].tolist())
        while not caught:
            envs.step([0, 0])
        input()
        envs.step([0, 0])
        print(json.dumps([envs.state_dict(), len(envs.events)]))
    """)
    first = json.loads(trainer.stdout.readline())
    pool = psutil.Process(trainer.pid).children(recursive=True)
    for process in [*pool, psutil.Process(trainer.pid)]:
        process.send_signal(signal.Signals[name])
    state, events = json.loads(trainer.communicate("\n", timeout=60)[0])
    assert not events
    assert len(pool) == 4
    assert not any(is_alive(process.pid) for process in pool)
    envs = make("CartPole-v1", 2, wrappers=[wrappers.NormalizeReward], seed=0)
    envs.load_state_dict(state)
    assert envs.reset()[0].tolist() != first
    assert sum(round(rms.count) for rms in envs.get_attr("return_rms")) == state["stats"]["steps"] > 0
