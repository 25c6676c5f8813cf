"""Exceptions and exits: the crash row, the budget, events and errors."""

import ctypes
import json
import logging
import os
import signal
import time

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests.envs import Echo, Runner, Scripted
from tests.support import (
    KILL,
    NO_REPLAY,
    SEGFAULT,
    SIGKILL,
    WINDOWS,
    assert_same,
    is_alive,
    kill,
    kinds,
    supervisor_of,
    wait_until,
    zeros,
)
from vecenv.testing import FaultyEnv

QUICK = vecenv.RestartPolicy(backoff=0)


def play(envs, mode, steps):
    rows = []
    for step in range(steps):
        rows.append(envs.step(np.full(envs.num_envs, step % 3)))
        if mode == "disabled":
            envs.reset(options={"reset_mask": rows[-1][2] | rows[-1][3]})
    return rows


@pytest.mark.parametrize(
    ("fault", "kind", "code", "words"),
    [
        ("segfault", "exit", *SEGFAULT),
        ("exit", "exit", 3, "code 3"),
        ("kill", "exit", *KILL),
        ("raise", "exception", None, "RuntimeError: a planted failure"),
    ],
)
@pytest.mark.windows
def test_a_failure_gives_a_crash_row_and_leaves_other_episodes_untouched(
    make, transport, mode, fault, kind, code, words
):
    options = {"env_kwargs": {"episode_length": 5}, "autoreset_mode": mode, "seed": 0}
    calm, envs = (
        make(FaultyEnv, 4, num_workers=0, **options),
        make(FaultyEnv, 4, num_workers=2, transport=transport, **options),
    )
    calm.reset()
    envs.reset()
    envs.call("arm", fault, after=2, env_ids=[3])
    expected, rows = play(calm, mode, 14), play(envs, mode, 14)
    cut = [3] if kind == "exception" else [2, 3]
    spared = [env for env in range(4) if env not in cut]
    for row, want in zip(rows, expected):
        assert_same([field[spared] for field in row[:4]], [field[spared] for field in want[:4]])

    obs, reward, terminated, truncated, info = rows[2]
    assert [step for step, row in enumerate(rows) if "crashed" in row[4]] == [2]
    assert np.flatnonzero(info["crashed"]).tolist() == np.flatnonzero(truncated).tolist() == cut
    assert not terminated.any()
    assert not reward[cut].any()
    assert_same(np.stack(info["final_obs"][cut]) if mode == "same_step" else obs[cut], rows[1][0][cut])
    fresh = obs if mode == "same_step" else rows[3][0]
    assert fresh[3, 1] == (mode == "disabled")
    assert fresh[3, 3] == 1
    assert fresh[3, 0] != rows[1][0][3, 0]

    (event,) = envs.events
    assert (event.kind, event.worker, event.env_ids, event.exit_code) == (kind, 1, tuple(cut), code)
    assert "Env 3 " in event.message
    assert words in event.message
    assert fault in ("exit", "kill") or "faulty.py" in event.traceback
    assert [worker.restarts for worker in envs.workers] == [0, 1]


@pytest.mark.windows
def test_a_read_of_a_bad_address_is_named_with_its_stack(make):
    envs = make(FaultyEnv, wrappers=[Runner])
    envs.reset()
    envs.call("in_next_step", lambda env: ctypes.c_int.from_address(8).value)
    assert envs.step([0])[4]["crashed"][0]
    (event,) = envs.events
    assert ("0xc0000005" if WINDOWS else "SIGSEGV") in event.message
    assert "test_restarts.py" in event.traceback
    assert "\r" not in event.traceback


def test_a_row_that_was_being_written_is_never_seen(make, transport):
    class Mine:
        def __array__(self, *args, **kwargs):
            os.kill(os.getpid(), SIGKILL)

    space = spaces.Dict(a=spaces.Box(0, 255, (3,), np.uint8), b=spaces.Text(3), c=spaces.Discrete(5))
    envs = make(lambda: Scripted(space), 2, num_workers=1, transport=transport, autoreset_mode="next_step")
    envs.reset()
    obs = envs.step(zeros(2))[0]
    good = {**obs, "a": obs["a"].copy(), "c": obs["c"].copy()}
    obs["a"][:] = 77  # the caller's own copy
    envs.set_attr("result", [{"obs": {"a": [1, 2, 3], "b": "new", "c": Mine()}}], env_ids=[1])
    assert_same(envs.step(zeros(2))[0], good)


def test_a_last_step_with_no_info_survives_a_kill_in_its_autoreset(make, transport):
    envs = make(FaultyEnv, 2, env_kwargs={"episode_length": 1}, num_workers=1, transport=transport)
    for _ in range(5):
        keys = envs.reset(seed=0)[0][:, 0]
        envs.call("arm", "kill", "reset", env_ids=[1])
        _, reward, _, _, info = envs.step([1, 2])
        assert reward.tolist() == [1.25, 1.5]
        assert "crashed" not in info
        assert [final[:2].tolist() for final in info["final_obs"]] == [[key, 1] for key in keys]
        envs.step([0, 0])
    assert envs.stats()["episodes"] == 20
    assert kinds(envs) == ["exit"] * 5


@pytest.mark.parametrize("fault", ["segfault", "raise"])
def test_a_failure_in_the_autoreset_cuts_no_episode(make, transport, mode, fault):
    wrappers = [gymnasium.wrappers.RecordEpisodeStatistics]
    envs = make(
        FaultyEnv,
        env_kwargs={"episode_length": 2},
        wrappers=wrappers,
        autoreset_mode=mode,
        transport=transport,
    )
    key = envs.reset(seed=0)[0][0, 0]
    envs.call("arm", fault, "reset")
    rows = play(envs, mode, 4)
    obs, reward, terminated, truncated, info = rows[1]
    assert (reward[0], terminated[0], truncated[0]) == (2.25, key % 2 == 0, key % 2 == 1)
    assert (info["final_obs"][0] if mode == "same_step" else obs[0])[:2].tolist() == [key, 2]
    assert info.get("final_info", info)["episode"]["r"][0] == 3.25
    assert not any("crashed" in row[4] for row in rows)
    assert len(envs.events) == 1


def test_a_death_between_episodes_cuts_none(make, transport):
    envs = make(FaultyEnv, env_kwargs={"episode_length": 1}, autoreset_mode="next_step", transport=transport)
    envs.reset(seed=0)
    envs.step([0])
    kill(envs.workers[0].pid)
    obs, reward, terminated, truncated, info = envs.step([0])
    assert (obs[0, 1], reward[0], terminated[0], truncated[0], info) == (0, 0, False, False, {})


@pytest.mark.windows
def test_a_result_that_arrived_before_the_death_stands(make, transport):
    envs = make(FaultyEnv, transport=transport)
    envs.reset(seed=0)
    envs.send([2])
    envs.get_attr("resets")
    kill(envs.workers[0].pid)
    wait_until(lambda: envs.events)
    assert envs.recv()[1].tolist() == [1.5]
    assert envs.step([0])[4]["final_obs"][0][1:3].tolist() == [1, 2]


def test_a_death_during_the_restart_still_gives_one_crash_row(make, transport, mode):
    def factory(ctx):
        plans = [("exit", "step"), ("kill", "init"), ("segfault", "reset"), (None,)]
        return FaultyEnv(*plans[ctx.restarts])

    envs = make(factory, autoreset_mode=mode, restart=QUICK, transport=transport)
    envs.reset(seed=0)
    rows = play(envs, mode, 4)
    assert ["crashed" in row[4] for row in rows] == [True, False, False, False]
    assert [event.exit_code for event in envs.events] == [3, KILL[0], SEGFAULT[0]]
    assert rows[-1][0][0, 3] == 1


@pytest.mark.parametrize("victim", ["workers", "supervisor"])
def test_all_workers_are_replaced_when_all_go(make, transport, victim):
    envs = make(FaultyEnv, 4, transport=transport)
    first, _ = envs.reset(seed=0)
    pids = [worker.pid for worker in envs.workers]
    for pid in pids if victim == "workers" else [supervisor_of(envs).pid]:
        kill(pid)
    wait_until(lambda: len(envs.events) == 4)
    info = envs.step(zeros(4))[4]
    assert info["crashed"].all()
    assert (np.stack(info["final_obs"]) == first).all()
    assert set(kinds(envs)) == {"exit" if victim == "workers" else "lost"}
    assert not any(map(is_alive, pids))
    assert envs.step(zeros(4))[1].tolist() == [1] * 4


def test_the_others_keep_stepping_while_one_restarts(make, transport, tmp_path):
    gate = tmp_path / "gate"

    def factory():
        while gate.exists():
            time.sleep(0.005)
        return FaultyEnv()

    envs = make(factory, 2, transport=transport)
    envs.reset(seed=0)
    gate.touch()
    kill(envs.workers[0].pid)
    envs.send(zeros(2))
    for _ in range(50):
        assert envs.recv(batch_size=1)[5].tolist() == [1]
        envs.send([0], [1])
    gate.unlink()
    assert envs.recv()[4]["crashed"].tolist() == [True, False]


def test_a_rebuilt_env_gets_a_new_repeatable_seed_its_attributes_and_its_options(make):
    def after_a_crash(seed):
        envs = make(Echo, 2, restart=NO_REPLAY)
        first, _ = envs.reset(seed=seed)
        envs.set_attr("difficulty", [3, 4])
        envs.set_reset_options({"level": 2})
        kill(envs.workers[1].pid)
        obs = envs.step(zeros(2))[0]
        assert envs.get_attr("difficulty") == (3, 4)
        assert envs.get_attr("options")[1] == [{"level": 2}]
        assert obs[1].tolist() not in first.tolist()
        return obs[1].tolist()

    assert after_a_crash(0) == after_a_crash(0) != after_a_crash(1)


def test_a_call_after_an_unseen_death_reaches_an_env_that_is_reset_once(make, transport):
    envs = make(FaultyEnv, transport=transport)
    envs.reset(seed=0)
    kill(envs.workers[0].pid)
    assert envs.get_attr("resets") == envs.get_attr("resets") == (1,)
    obs, *_, info = envs.step([0])
    assert info["crashed"][0]
    assert obs[0, 3] == 1


def test_a_masked_reset_takes_over_the_reset_that_a_call_needed(make):
    envs = make(FaultyEnv, autoreset_mode="disabled")
    envs.reset(seed=0)
    kill(envs.workers[0].pid)
    assert envs.get_attr("resets") == (1,)
    assert envs.reset(options={"reset_mask": np.array([True])})[0][0, 3] == 1


def test_a_death_in_a_call_fails_that_call_and_the_pool_goes_on(make):
    envs = make(FaultyEnv, 2, wrappers=[Runner])
    envs.reset()
    with pytest.raises(vecenv.EnvError, match=r"Env 1 .*in a call.*code 7"):
        envs.call("run", lambda env: os._exit(7), env_ids=[1])
    assert envs.step(zeros(2))[4]["crashed"].tolist() == [False, True]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_bug_raises_at_once_and_reset_makes_the_pool_work_again(make, workers):
    envs = make(FaultyEnv, 4, env_kwargs={"fault": "bug"}, num_workers=workers)
    envs.reset()
    with pytest.raises(
        vecenv.EnvError, match=r"(?s)in step: ValueError: a planted bug.*Traceback.*num_workers=0"
    ):
        envs.step(zeros(4))
    envs.reset()
    assert envs.step(zeros(4))[1].tolist() == [1] * 4
    assert kinds(envs) == ["exception"] * 4
    assert envs.stats()["restarts"] == 0


def test_exceptions_restart_an_env_in_the_callers_process_too(make):
    envs = make(
        FaultyEnv, 2, env_kwargs=[{"fault": "bug"}, {}], num_workers=0, restart=vecenv.RestartPolicy(fatal=())
    )
    envs.reset()
    assert envs.step(zeros(2))[4]["crashed"].tolist() == [True, False]


@pytest.mark.parametrize("fault", ["raise", "exit"])
def test_an_env_that_always_fails_ends_in_an_error_with_the_first_cause(make, fault):
    def factory(ctx):
        return FaultyEnv("segfault" if fault == "exit" and ctx.restarts else fault)

    envs = make(factory, restart=QUICK)
    envs.reset()
    for _ in range(3):
        assert envs.step([0])[4]["crashed"][0]
    with pytest.raises(vecenv.RestartLimitError, match=r"(?s)^Env 0 [^\n]*(planted|code 3).*max_in_a_row=3"):
        envs.step([0])
    with pytest.raises(ValueError, match="reset"):
        envs.step([0])
    assert envs.reset()[0][0, 3] == 1


@pytest.mark.parametrize("allowed", [0, 2])
def test_the_budget_counts_failures_with_good_steps_between(make, allowed):
    envs = make(
        FaultyEnv,
        env_kwargs={"fault": "exit", "after": 1, "launches": None},
        restart=vecenv.RestartPolicy(allowed),
    )
    envs.reset()
    with pytest.raises(vecenv.RestartLimitError, match=f"max_restarts={allowed}"):
        play(envs, "same_step", 20)
    assert len(envs.events) == allowed + 1


def test_the_budget_forgets_and_backs_off():
    from vecenv.pool.recovery.failures import Failure, RestartBudget
    from vecenv.transport.messages import Phase

    failure = Failure("exit", 0, (0,), 0, Phase.STEP, "it died")
    budget = RestartBudget(vecenv.RestartPolicy(max_restarts=4, window=10, max_in_a_row=4))
    assert [budget.charge(failure, now, True) for now in range(4)] == [0, 0.5, 1, 2]
    budget.succeeded()
    assert budget.charge(failure, 10.5, True) == 0
    assert isinstance(budget.charge(failure, 10.6, True), vecenv.RestartLimitError)


def test_a_restart_that_failed_waits_before_the_next(make):
    kwargs = {"fault": "raise", "phase": "init", "launches": 3}
    envs = make(FaultyEnv, env_kwargs=kwargs, restart=vecenv.RestartPolicy(backoff=0.3))
    assert envs.events[2].time - envs.events[1].time >= 0.3


@pytest.mark.windows
def test_events_and_output_reach_the_log_dir_and_the_logger(make, tmp_path, caplog):
    envs = make(FaultyEnv, 2, wrappers=[Runner], log_dir=tmp_path / "logs")
    envs.reset()
    envs.call("in_next_step", lambda env: (print("last words"), os._exit(3)), env_ids=[1])
    envs.step(zeros(2))
    (event,) = envs.events
    assert event.log_tail == "last words" == (tmp_path / "logs/worker-1.log").read_text().strip()
    assert json.loads((tmp_path / "logs/events.jsonl").read_text()) == {
        "format": 1, "time": event.time, "kind": "exit", "worker": 1, "env_ids": [1], "message": event.message,
        "exit_code": 3, "traceback": None, "log_tail": "last words",
        "run": event.run, "seed": event.seed, "episode": 0, "step": 0,
        "resumed": [], "crash_file": event.crash_file, "not_resumed": event.not_resumed,
    }  # fmt: skip
    assert caplog.record_tuples.count(("vecenv", logging.WARNING, event.message)) == 1


def test_a_pool_can_be_reset_after_an_interrupt_at_any_moment(make, transport):
    envs = make(FaultyEnv, 4, num_workers=2, transport=transport)
    first, _ = envs.reset(seed=0)

    def interrupt(*_):
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        for attempt in range(8):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.003 + attempt / 1000, 1.0)
                play(envs, "same_step", 1_000_000)
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            assert_same(envs.reset(seed=0)[0][:, :3], first[:, :3])
            assert envs.step([0, 1, 2, 1])[1].tolist() == [1, 1.25, 1.5, 1.25]
    finally:
        signal.signal(signal.SIGVTALRM, before)
