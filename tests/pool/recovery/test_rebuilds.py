"""Envs that are hard to build again, and what a restart leaves in the results."""

import os
import signal
import sys

import gymnasium
import numpy as np
import pytest

import vecenv
from tests.envs import Scripted
from tests.support import NO_REPLAY, kill, kinds, run_python, wait_until, zeros
from vecenv.testing import FaultyEnv

QUICK = vecenv.RestartPolicy(backoff=0.01)


class Once(FaultyEnv):
    def __init__(self):
        super().__init__()
        if vars(sys).setdefault("library_user", self) is not self:
            raise OSError("the library is already initialised in this process")


def test_a_retry_that_fails_gets_a_fresh_worker(make, transport):
    envs = make(Once, restart=QUICK, transport=transport)
    envs.reset()
    old = envs.workers[0].pid
    envs.call("arm", "raise")
    assert envs.step([0])[4]["crashed"][0]
    assert envs.step([0])[1][0] == 1
    assert kinds(envs) == ["exception"] * 2
    assert envs.workers[0].pid != old


def test_its_neighbours_then_lose_their_episodes_and_the_event_says_so(make, transport, mode):
    envs = make([Once, FaultyEnv], num_workers=1, restart=QUICK, transport=transport, autoreset_mode=mode)
    envs.reset()
    envs.call("arm", "raise", env_ids=[0])
    crashes = np.zeros(2, int)
    for _ in range(6):
        _, reward, _, truncated, info = envs.step(zeros(2))
        crashes += info.get("crashed", False)
        if mode == "disabled" and truncated.any():
            envs.reset(options={"reset_mask": truncated})
    assert crashes.tolist() == [1, 1]
    assert reward.all()
    assert [event.env_ids for event in envs.events] == [(0,), (0, 1)]


def test_at_the_start_the_error_suggests_more_workers(make):
    with pytest.raises(vecenv.StartupError, match="num_workers=num_envs"):
        make(Once, 2, num_workers=1, restart=QUICK)


def test_a_wrapper_whose_reset_takes_no_seed_restarts(make, make_multi):
    class Older(gymnasium.Wrapper):
        def reset(self):
            return self.env.reset()

    class NoOptions(gymnasium.Wrapper):
        def reset(self, seed=None):
            return self.env.reset(seed=seed)

    for envs in (
        make(FaultyEnv, wrappers=[Older]),
        make(FaultyEnv, wrappers=[NoOptions]),
        make_multi(FaultyEnv, wrappers=[Older]),
    ):
        envs.reset()
        kill(envs.workers[0].pid)
        envs.step(envs.sample_actions()), envs.step(envs.sample_actions())
        assert kinds(envs) == ["exit"]


@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_crash_row_has_the_keys_that_final_infos_have_had(make, device):
    if device:
        pytest.importorskip("torch")
    envs = make(
        Scripted, 2, wrappers=[gymnasium.wrappers.RecordEpisodeStatistics], device=device, restart=NO_REPLAY
    )

    def crash():
        envs.set_attr("result", {})
        kill(envs.workers[1].pid)
        return envs.step(zeros(2))[4]["final_info"]

    envs.reset()
    assert crash()["_episode"].tolist() == [False, False]
    envs.set_attr("result", {"over": True, "info": {"won": True, "more": {"path": np.ones(3), "text": "a"}}})
    envs.step(zeros(2))
    final = crash()
    assert not any(mask.any() for mask in (final["_won"], final["_more"], final["episode"]["_r"]))
    assert final["more"]["path"].shape == (2, 3)
    assert final["more"]["text"].tolist() == [None, None]
    envs.set_attr("result", {"over": True})
    assert "won" not in envs.step(zeros(2))[4]["final_info"]


def test_an_envs_own_crashed_is_under_both_names_in_final_info(make):
    envs = make(Scripted, 2)
    envs.reset()
    envs.set_attr("result", {"over": True, "info": {"crashed": True}}, [1])
    final = envs.step(zeros(2))[4]["final_info"]
    for key in ("crashed", "_crashed", "env_crashed", "_env_crashed"):
        assert final[key].tolist() == [False, True]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_one_worker_alone_ends_it(make, transport, number):
    envs = make(FaultyEnv, 2, transport=transport)
    envs.reset()
    os.kill(envs.workers[1].pid, number)
    wait_until(lambda: envs.events)
    assert envs.step(zeros(2))[4]["crashed"].tolist() == [False, True]
    assert envs.events[0].exit_code == -number


def test_nothing_is_left_of_a_killed_supervisor_though_the_trainer_ignores_sigchld():
    run_python("""
        import psutil, signal, time, vecenv
        from vecenv.testing import SimulatorEnv
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        with vecenv.make(SimulatorEnv, env_kwargs=dict(launch="session"), device=None) as envs:
            envs.reset()
            above = psutil.Process(envs.workers[0].pid).parents()
            ours = above[: above.index(psutil.Process())]
            [process.suspend() for process in ours], [process.kill() for process in ours]
            while not envs.events:
                time.sleep(0.01)
    """)


def test_an_env_can_still_end_its_own_fork_at_once(make):
    class Forking(FaultyEnv):
        def try_it(self):
            import multiprocessing
            import time

            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
            child.start(), child.terminate(), child.join()
            return child.exitcode

    assert make(Forking).call("try_it") == (-15,)


@pytest.mark.skipif(os.name == "nt", reason="needs signals")
@pytest.mark.parametrize(
    "oddity",
    [
        "[os.close(fd) for fd in (0, 1, 2)]",
        "os.close(0)",
        "__import__('socket').setdefaulttimeout(0.001)",
        "[signal.signal(n, signal.SIG_IGN) for n in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}]",
        "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())",
    ],
)
def test_the_trainers_process_settings_make_no_difference(transport, oddity, tmp_path):
    run_python(f"""
        import contextlib, os, signal, subprocess, vecenv
        from vecenv.testing import SimulatorEnv
        class Noisy(SimulatorEnv):
            def step(self, action):
                print("hello"), os.write(2, b"there")
                return super().step(action)
            def end_a_child(self):
                child = subprocess.Popen(["sleep", "60"])
                child.send_signal(signal.SIGALRM)
                return child.wait()
        {oddity}
        envs = vecenv.make(Noisy, 2, env_kwargs=dict(launch="daemon"), device=None, transport={transport!r})
        envs.reset()
        with contextlib.suppress(OSError):
            os.write(1, b"noise" * 9), os.write(2, b"noise" * 9)
        assert envs.call("end_a_child") == (-signal.SIGALRM,) * 2
        envs.call("arm", "exit", env_ids=[1])
        assert envs.step([0, 0])[4]["crashed"].tolist() == [False, True]
        assert [(event.kind, event.exit_code) for event in envs.events] == [("exit", 3)]
        os._exit(0)
    """)
