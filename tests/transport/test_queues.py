"""Steps that are ordered through shared memory, and all that can happen in the middle of one."""

import os
import signal
import threading
import time
import traceback

import gymnasium
import numpy as np
import pytest

from tests.support import PORTABLE, assert_same, kinds, zeros
from vecenv import RestartPolicy, Timeouts
from vecenv.pool.wait_strategy import Pace
from vecenv.testing import FaultyEnv
from vecenv.transport import mailbox

pytestmark = pytest.mark.skipif(PORTABLE or not mailbox.USABLE, reason="needs shared memory on x86")


@pytest.fixture(autouse=True)
def keep_polling(monkeypatch):
    """On a busy machine a pool would choose to sleep, and never ring."""
    monkeypatch.setattr(Pace, "_begin_a_trial", lambda *_: None)


class WhenRung(gymnasium.Wrapper):
    """Runs `planted` once, in the first step that comes by the bell, and adds the info that it returns."""

    def __init__(self, env):
        super().__init__(env)
        self.planted = None

    def plant(self, function):
        self.planted = function

    def step(self, action):
        extra = None
        if self.planted and any(frame.name == "listen" for frame in traceback.extract_stack()):
            planted, self.planted = self.planted, None
            extra = {"rung": 1, **(planted(self.unwrapped) or {})}
        return *self.env.step(action)[:4], extra or {}


def pool_with(make, planted, **options):
    options = {"env_kwargs": {"episode_length": 10**9}, "num_workers": 2, "seed": 0, **options}
    envs = make(FaultyEnv, 4, wrappers=[WhenRung], **options)
    envs.reset()
    envs.call("plant", planted, env_ids=[3])
    return envs


def step_until(envs, condition):
    """The first result that meets `condition`, and the number of steps that it took."""
    deadline, steps = time.monotonic() + 60, 1
    while not condition(result := envs.step(zeros(4))):
        assert result[0][:, 1].tolist() == [steps] * 4 and time.monotonic() < deadline
        steps += 1
    return result, steps


def goes_on(envs, counts):
    for ahead in range(1, 200):
        assert envs.step(zeros(4))[0][:, 1].tolist() == [count + ahead for count in counts]


@pytest.mark.parametrize(
    "info",
    [{}, {"text": "a pickle"}, {"large": np.arange(100_000)}, {f"key{i}": i / 2 for i in range(40)}],
    ids=["in the row", "in the box", "beyond the box", "beyond the row"],
)
def test_any_info_arrives(make, info):
    envs = pool_with(make, lambda env: info)
    (obs, *_, found), steps = step_until(envs, lambda result: result[4])
    assert obs[:, 1].tolist() == [steps] * 4 and found["_rung"].tolist() == [False, False, False, True]
    for key, value in info.items():
        np.testing.assert_array_equal(found[key][3], value)
    goes_on(envs, [steps] * 4)


def test_a_step_that_outlasts_the_trainers_patience_is_collected_once(make):
    envs = pool_with(make, lambda env: time.sleep(20 * mailbox.PATIENCE))
    (obs, *_), steps = step_until(envs, lambda result: result[4])
    assert obs[:, 1].tolist() == [steps] * 4 and envs.stats()["steps"] == 4 * steps
    goes_on(envs, [steps] * 4)


@pytest.mark.parametrize(
    ("fault", "kind", "cut"),
    [("raise", "exception", [3]), ("kill", "exit", [2, 3]), ("hang", "timeout", [2, 3])],
)
def test_a_failure_cuts_only_its_own_episodes(make, fault, kind, cut):
    envs = pool_with(make, lambda env: env.arm(fault), timeouts=Timeouts(step=2 if fault == "hang" else 120))
    (obs, reward, _, truncated, info), steps = step_until(envs, lambda result: "crashed" in result[4])
    assert np.flatnonzero(info["crashed"]).tolist() == np.flatnonzero(truncated).tolist() == cut
    assert [info["final_obs"][env][1] for env in cut] == [steps - 1] * len(cut) and kinds(envs) == [kind]
    counts = [0 if env in cut else steps for env in range(4)]
    assert obs[:, 1].tolist() == reward.tolist() == counts
    goes_on(envs, counts)


@pytest.mark.parametrize("info", [{}, {"text": "a pickle"}])
def test_a_death_in_the_autoreset_leaves_the_last_step_whole(make, info):
    def end_and_die(env):
        env.episode_length = 0
        env.arm("kill", "reset")
        return info

    envs = pool_with(make, end_and_die)
    (_, reward, terminated, truncated, found), steps = step_until(envs, lambda result: result[4])
    assert found["crashed"].tolist() == [False, False, True, False] and terminated[3] != truncated[3]
    assert reward[3] == found["final_obs"][3][1] == steps
    assert {key: found["final_info"][key][3] for key in ("rung", *info)} == {"rung": 1, **info}
    assert envs.stats()["recent_lengths"] == [steps]


def test_a_worker_that_dies_between_rings_is_replaced(make):
    envs = pool_with(make, lambda env: {"pid": os.getpid()})
    (*_, info), _ = step_until(envs, lambda result: result[4])
    os.kill(int(info["pid"][3]), signal.SIGKILL)
    deadline = time.monotonic() + 60
    while "crashed" not in (info := envs.step(zeros(4))[4]):
        assert time.monotonic() < deadline
    assert info["crashed"].tolist() == [False, False, True, True]


def test_an_interrupt_during_the_wait_leaves_the_step_to_recv(make, monkeypatch):
    envs = pool_with(make, lambda env: None)
    steps = step_until(envs, lambda result: result[4])[1]

    def interrupt():
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("vecenv.pool.lockstep.give_way", interrupt)
        for steps in range(steps + 1, 10**6):  # noqa: B007, B020
            envs.step(zeros(4))
    assert envs.recv()[0][:, 1].tolist() == [steps] * 4 and not envs.events
    goes_on(envs, [steps] * 4)


@pytest.mark.parametrize("mode", ["same_step", "next_step"])
def test_pauses_calls_and_new_dtypes_between_steps_change_nothing(make, mode):
    options = {"seed": 0, "autoreset_mode": mode, "env_kwargs": {"max_episode_steps": 7}, "device": "cpu"}
    pools = [make("Pendulum-v1", 5, num_workers=workers, **options) for workers in (2, 0)]
    runs = []
    for envs in pools:
        rng, results = np.random.default_rng(0), [envs.reset()]
        for luck in rng.random(1500):
            if luck < 0.02:
                envs.set_attr("g", float(luck * 500), env_ids=[3])
            elif luck < 0.1:  # around the time at which a worker stops listening
                time.sleep(luck / 50)
            results.append(envs.step(rng.uniform(-2, 2, (5, 1)).astype("d" if luck > 0.98 else "f")))
        runs.append(results)
    assert_same(*runs)
    ours, theirs = (envs.stats() for envs in pools)
    assert (ours["steps"], ours["episodes"]) == (theirs["steps"], theirs["episodes"])


class Erratic(gymnasium.Wrapper):
    """Now and then it is slow, or has an info that needs the socket."""

    def step(self, action):
        *result, _ = self.env.step(action)
        luck = self.np_random.random()
        if luck < 0.01:
            time.sleep(luck)
        return *result, {"text": "x" * (20_000 if luck > 0.97 else 1), "steps": int(result[0][1])}


@pytest.mark.parametrize("workers", [1, 2, 4])
def test_answers_by_box_and_by_socket_never_cross(make, workers):
    lengths = np.array([3, 5, 11, 29])
    kwargs = [{"episode_length": length} for length in lengths.tolist()]
    envs = make(FaultyEnv, env_kwargs=kwargs, wrappers=[Erratic], num_workers=workers, seed=0)
    envs.reset()
    for step in range(1, 4000):
        obs, reward, _, _, info = envs.step(zeros(4))
        assert (obs[:, 1] == step % lengths).all() and (reward == (step - 1) % lengths + 1).all()
        assert (info.get("steps", 0) == step % lengths).all()
    assert envs.stats()["episodes"] == (step // lengths).sum() and not envs.events


class Signed(gymnasium.Wrapper):
    def step(self, action):
        *result, _ = self.env.step(action)
        return *result, {"pid": os.getpid(), "steps": int(result[0][1])}


def test_kills_at_any_moment_spoil_no_row(make, kills=25):
    options = {"env_kwargs": {"episode_length": 7, "padding": 500}, "num_workers": 2}
    envs = make(FaultyEnv, 4, wrappers=[Signed], restart=RestartPolicy(10**6, max_in_a_row=100), **options)
    rng, before = np.random.default_rng(0), envs.reset(seed=0)[0]

    def step():
        nonlocal before
        actions = rng.integers(3, size=4)
        obs, reward, terminated, truncated, info = envs.step(actions)
        for env, crashed in enumerate(info.get("crashed", [False] * 4)):
            (key, steps, total), over = before[env, :3].tolist(), terminated[env] or truncated[env]
            last, told = (info["final_obs"][env], info["final_info"]) if over else (obs[env], info)
            if crashed:
                assert (last == before[env]).all() and truncated[env] and reward[env] == 0
            else:
                assert last[:3].tolist() == [key, steps + 1, total + actions[env]] and over == (steps == 6)
                assert (last[4:] == key + steps + 1).all() and told["steps"][env] == steps + 1
                assert reward[env] == steps + 1 + actions[env] / 4
            assert not over or obs[env, 1] == 0
        before = obs
        return info

    for count in range(kills):
        while not np.all((info := step()).get("_pid", False)):
            pass
        killer = threading.Timer(rng.random() * 0.02, os.kill, (int(rng.choice(info["pid"])), signal.SIGKILL))
        killer.start()
        while len(envs._pool.journal.events) <= count:  # `events` would end the ringing
            step()
        killer.join()
    assert kinds(envs) == ["exit"] * kills
