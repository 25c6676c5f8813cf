"""Steps that are ordered through shared memory, and all that can happen in the middle of one."""

import contextlib
import os
import signal
import threading
import time

import gymnasium
import numpy as np
import pytest

from tests.envs import Echo, Gated
from tests.support import assert_same, kinds, linux_only, wait_until, zeros
from vecenv import RestartPolicy, Timeouts
from vecenv.pool.waiting.shield import Shield
from vecenv.pool.waiting.strategies import WaitTrials
from vecenv.testing import BattleEnv, FaultyEnv

pytestmark = linux_only


@pytest.fixture(autouse=True)
def keep_polling(monkeypatch):
    """On a busy machine a pool would choose to sleep."""
    monkeypatch.setattr(WaitTrials, "_begin_a_trial", lambda *_: None)


class Planted(gymnasium.Wrapper):
    """Runs `planted` once, a few steps after it was planted, and adds the info that it returns."""

    def __init__(self, env):
        super().__init__(env)
        self.planted, self.wait = None, 0

    def plant(self, function):
        self.planted, self.wait = function, 5

    def step(self, action):
        self.wait -= 1
        extra = {"struck": 1, **(self.planted(self.unwrapped) or {})} if self.wait == 0 else {}
        return *self.env.step(action)[:4], extra


def pool_with(make, planted, **options):
    options = {"env_kwargs": {"episode_length": 10**9}, "num_workers": 2, "seed": 0, **options}
    envs = make(FaultyEnv, 4, wrappers=[Planted], **options)
    envs.reset()
    envs.call("plant", planted, env_ids=[3])
    return envs


def step_until(envs, condition):
    """The first result that meets `condition`, and the number of steps that it took."""
    deadline, steps = time.monotonic() + 60, 1
    while not condition(result := envs.step(zeros(4))):
        assert result[0][:, 1].tolist() == [steps] * 4
        assert time.monotonic() < deadline
        steps += 1
    return result, steps


def goes_on(envs, counts):
    for ahead in range(1, 200):
        assert envs.step(zeros(4))[0][:, 1].tolist() == [count + ahead for count in counts]


@pytest.mark.parametrize(
    "info",
    [{}, {"text": "a pickle"}, {"large": np.arange(100_000)}, {f"key{i}": i / 2 for i in range(40)}],
    ids=["in the row", "in the payload area", "beyond it", "beyond the row"],
)
def test_any_info_arrives(make, info):
    envs = pool_with(make, lambda env: info)
    (obs, *_, found), steps = step_until(envs, lambda result: result[4])
    assert obs[:, 1].tolist() == [steps] * 4
    assert found["_struck"].tolist() == [False, False, False, True]
    for key, value in info.items():
        np.testing.assert_array_equal(found[key][3], value)
    goes_on(envs, [steps] * 4)


def test_a_step_that_outlasts_the_trainers_polling_is_received_once(make):
    envs = pool_with(make, lambda env: time.sleep(0.1))
    (obs, *_), steps = step_until(envs, lambda result: result[4])
    assert obs[:, 1].tolist() == [steps] * 4
    assert envs.stats()["steps"] == 4 * steps
    goes_on(envs, [steps] * 4)


@pytest.mark.parametrize(
    ("fault", "kind", "cut"),
    [("raise", "exception", [3]), ("kill", "exit", [2, 3]), ("hang", "timeout", [2, 3])],
)
def test_a_failure_truncates_only_its_own_episodes(make, fault, kind, cut):
    envs = pool_with(make, lambda env: env.arm(fault), timeouts=Timeouts(step=2 if fault == "hang" else 120))
    (obs, reward, _, truncated, info), steps = step_until(envs, lambda result: "crashed" in result[4])
    assert np.flatnonzero(info["crashed"]).tolist() == np.flatnonzero(truncated).tolist() == cut
    assert [info["final_obs"][env][1] for env in cut] == [steps - 1] * len(cut)
    assert kinds(envs) == [kind]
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
    assert found["crashed"].tolist() == [False, False, True, False]
    assert terminated[3] != truncated[3]
    assert reward[3] == found["final_obs"][3][1] == steps
    assert {key: found["final_info"][key][3] for key in ("struck", *info)} == {"struck": 1, **info}
    assert envs.stats()["recent_lengths"] == [steps]


def test_a_worker_that_dies_between_steps_is_replaced(make):
    envs = pool_with(make, lambda env: {"pid": os.getpid()})
    (*_, info), _ = step_until(envs, lambda result: result[4])
    os.kill(int(info["pid"][3]), signal.SIGKILL)
    deadline = time.monotonic() + 60
    while "crashed" not in (info := envs.step(zeros(4))[4]):
        assert time.monotonic() < deadline
    assert info["crashed"].tolist() == [False, False, True, True]


@pytest.mark.parametrize("several", [False, True])
def test_usual_steps_need_no_message_however_they_are_asked_for(make, make_multi, monkeypatch, several):
    envs = make_multi(BattleEnv, 4, num_workers=2) if several else make("CartPole-v1", 4, num_workers=2)
    envs.reset()
    envs.step(envs.sample_actions())
    jobs, run = [], Shield.run
    monkeypatch.setattr(
        Shield, "run", lambda self, job, *rest: jobs.append(job.__name__) or run(self, job, *rest)
    )
    monkeypatch.setattr(
        "vecenv.pool.control.handlers.Handlers._from_worker", lambda *_: jobs.append("a reply")
    )
    for _ in range(100):
        envs.step(envs.sample_actions())
        envs.send(envs.sample_actions())
        envs.recv(batch_size=3)
        envs.recv()
    assert set(jobs) <= {"pump"}
    assert envs.stats()["episodes"] > 4


def test_no_wake_up_is_lost_whenever_either_side_falls_asleep(make, monkeypatch):
    # With no tick to come to the rescue, a lost wake-up is a timeout.
    envs = make(FaultyEnv, 2, env_kwargs=[{"step_time": 0.001}, {}])
    envs.reset()
    monkeypatch.setattr(envs._pool._reconciler, "tick_at", time.perf_counter() + 3600)
    for pause in np.random.default_rng(0).uniform(0.0005, 0.002, 1000):
        time.sleep(pause)
        envs.send(zeros(2))
        began = time.monotonic()
        envs.recv(timeout=60)
        assert time.monotonic() < began + 60


def test_messages_and_steps_reach_a_busy_worker_in_the_order_of_sending(make, tmp_path):
    class Noting(FaultyEnv):
        def reset(self, *, seed=None, options=None):
            self.options = options
            return super().reset(seed=seed)

    envs = make(Noting, 3, env_kwargs={"episode_length": 1}, wrappers=[Gated], num_workers=1)
    envs.reset()
    envs.step(zeros(3))
    (gate := tmp_path / "gate").touch()
    envs.set_attr("gate", str(gate), [0])
    for env in range(3):
        envs.set_reset_options({"order": env})
        envs.send([0], [env])
    envs.set_reset_options({"order": 3})
    gate.unlink()
    envs.recv()
    assert envs.get_attr("options") == tuple({"order": env} for env in range(3))


def test_actions_may_come_in_more_formats_than_a_command_can_name(make):
    space = gymnasium.spaces.Tuple([gymnasium.spaces.Box(0, 999, ())] * 8)
    envs = make(lambda: Echo(action_space=space), 2, num_workers=1)
    envs.reset()
    for turn in [*range(200), 0, 199]:
        dtypes = ["f" if turn >> bit & 1 else "d" for bit in range(8)]
        envs.step(tuple(np.full(2, turn, dtype) for dtype in dtypes))
        assert [(value, value.dtype.char) for value in envs.get_attr("action")[1]] == [
            (turn, d) for d in dtypes
        ]


def test_a_large_reply_arrives_for_a_trainer_that_only_looks_now_and_then(make):
    envs = pool_with(make, lambda env: {"video": np.zeros(6_000_000, np.uint8)}, timeouts=Timeouts(step=2))
    for _ in range(4):
        envs.step(zeros(4))
    envs.send(zeros(4))

    def look():
        time.sleep(0.25)
        with contextlib.suppress(TimeoutError):
            return envs.recv(timeout=0)

    assert wait_until(look)[4]["video"].shape == (4, 6_000_000)
    assert not envs.events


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
            elif luck < 0.1:  # around the time at which a worker falls asleep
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
def test_commits_and_completions_by_message_never_cross(make, workers):
    lengths = np.array([3, 5, 11, 29])
    kwargs = [{"episode_length": length} for length in lengths.tolist()]
    envs = make(FaultyEnv, env_kwargs=kwargs, wrappers=[Erratic], num_workers=workers, seed=0)
    envs.reset()
    for step in range(1, 1500):
        obs, reward, _, _, info = envs.step(zeros(4))
        assert (obs[:, 1] == step % lengths).all()
        assert (reward == (step - 1) % lengths + 1).all()
        assert (info.get("steps", 0) == step % lengths).all()
    assert envs.stats()["episodes"] == (step // lengths).sum()
    assert not envs.events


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
                assert (last == before[env]).all()
                assert truncated[env]
                assert reward[env] == 0
            else:
                assert last[:3].tolist() == [key, steps + 1, total + actions[env]]
                assert over == (steps == 6)
                assert (last[4:] == key + steps + 1).all()
                assert told["steps"][env] == steps + 1
                assert reward[env] == steps + 1 + actions[env] / 4
            assert not over or obs[env, 1] == 0
        before = obs
        return info

    for count in range(kills):
        while not np.all((info := step()).get("_pid", False)):
            pass
        killer = threading.Timer(rng.random() * 0.02, os.kill, (int(rng.choice(info["pid"])), signal.SIGKILL))
        killer.start()
        while len(envs._pool.event_log.events) <= count:  # `events` would let the workers rest
            step()
        killer.join()
    assert kinds(envs) == ["exit"] * kills
