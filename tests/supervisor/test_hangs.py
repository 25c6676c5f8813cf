"""Deadlines, and simulators that die."""

import os
import signal
import subprocess
import threading
import time

import psutil
import pytest

import vecenv
from tests.envs import Runner
from tests.support import WINDOWS, is_alive, kill, kinds, linux_only, supervisor_of, wait_until, zeros
from vecenv.testing import FaultyEnv, SimulatorEnv


@pytest.mark.windows
def test_a_hang_that_holds_the_gil_gives_its_python_stack(make, transport):
    kwargs = [{}, {"fault": "hang", "after": 1}]
    envs = make(FaultyEnv, env_kwargs=kwargs, timeouts=vecenv.Timeouts(step=1), transport=transport)
    envs.reset()
    envs.step(zeros(2))
    assert envs.step(zeros(2))[4]["crashed"].tolist() == [False, True]
    (event,) = envs.events
    assert event.kind == "timeout"
    assert "step timeout of 1 s" in event.message
    assert event.traceback is None if WINDOWS else "in _hang" in event.traceback


@pytest.mark.windows
def test_a_second_reset_that_never_returns_costs_the_worker_and_its_simulator(make):
    kwargs = {"fault": "hang", "phase": "reset", "after": 1, "launch": "session"}
    envs = make(SimulatorEnv, env_kwargs=kwargs, timeouts=vecenv.Timeouts(reset=1))
    envs.reset()
    old = envs.workers[0].pid, *envs.get_attr("simulator_pid")
    assert envs.reset()[0][0, 3] == 1
    assert kinds(envs) == ["timeout"]
    assert not any(map(is_alive, old))
    assert WINDOWS or "in reset" in envs.events[0].traceback


@linux_only
@pytest.mark.parametrize("phase", ["init", "reset"])
def test_an_env_that_always_hangs_at_its_start_is_an_error(make, phase):
    with pytest.raises(vecenv.StartupError, match=r"(?s)start timeout.*in _hang.*Timeouts"):
        kwargs = {"fault": "hang", "phase": phase, "launches": None}
        policy = vecenv.RestartPolicy(max_in_a_row=1)
        make(FaultyEnv, env_kwargs=kwargs, timeouts=vecenv.Timeouts(start=1), restart=policy).reset()


def test_deadlines_count_each_call_and_only_while_it_runs(make):
    envs = make(
        FaultyEnv, 10, env_kwargs={"step_time": 0.25}, num_workers=1, timeouts=vecenv.Timeouts(step=1.5)
    )
    envs.reset()
    envs.step(zeros(10))
    envs.send([0], [0])
    time.sleep(2.5)  # the trainer is busy for longer than the deadline
    assert envs.recv()[1].tolist() == [2]
    assert not envs.events


@pytest.mark.windows
def test_a_worker_that_is_stopped_between_calls_is_replaced(make, transport):
    envs = make(FaultyEnv, 2, timeouts=vecenv.Timeouts(step=1), transport=transport)
    envs.reset()
    psutil.Process(envs.workers[0].pid).suspend()
    assert envs.step(zeros(2))[4]["crashed"].tolist() == [True, False]
    assert kinds(envs) == ["timeout"]


def test_a_supervisor_that_is_stopped_is_replaced(make, monkeypatch):
    monkeypatch.setattr("vecenv.launch.local.Node.silence_timeout", 2.0)
    envs = make(FaultyEnv, env_kwargs={"fault": "hang"})
    envs.reset()
    supervisor = supervisor_of(envs)
    supervisor.suspend()
    assert envs.step([0])[4]["crashed"][0]
    assert kinds(envs) == ["lost"]
    assert not is_alive(supervisor.pid)


@linux_only
@pytest.mark.parametrize(
    ("launch", "name", "code"),
    [
        ("child", "SIGKILL", -9),
        ("session", "SIGSEGV", -11),
        ("shell", "SIGKILL", 137),
        ("daemon", "SIGTERM", -15),
    ],
)
def test_an_env_stuck_on_its_dead_simulator_is_restarted(make, transport, launch, name, code):
    envs = make(SimulatorEnv, 2, env_kwargs={"launch": launch}, transport=transport)
    envs.reset()
    (pid,) = envs.get_attr("simulator_pid", [1])
    os.kill(pid, signal.Signals[name])
    wait_until(lambda: not is_alive(pid))
    assert envs.step(zeros(2))[4]["crashed"].tolist() == [False, True]
    (event,) = envs.events
    assert (event.kind, event.exit_code) == ("simulator_exit", code)
    assert name in event.message


@linux_only
def test_a_simulator_that_quits_cleanly_under_a_waiting_env_is_noticed(make):
    envs = make(SimulatorEnv, wrappers=[Runner])
    envs.reset()
    envs.call("in_next_step", lambda env: os.write(env._requests[1], b"\xff" * 8))
    assert envs.step([0])[4]["crashed"][0]
    assert [(event.kind, event.exit_code) for event in envs.events] == [("simulator_exit", 0)]


def test_helper_programs_and_relaunches_raise_no_alarm(make):
    def helpers(env):
        subprocess.run(["false"])
        env.unreaped = [subprocess.Popen([name]) for name in ("true", "false")]
        time.sleep(3)

    def relaunch_slowly(env):
        env.old = env._process
        env.old.kill()
        env._launch()
        subprocess.run(["sleep", "3"])

    def compute(env):
        env.unreaped = subprocess.Popen(["false"])
        deadline = time.monotonic() + 3
        while time.monotonic() < deadline:
            pass

    factories = [
        FaultyEnv,
        SimulatorEnv,
        SimulatorEnv,
        FaultyEnv,
        lambda: SimulatorEnv(relaunch=True, episode_length=1),
    ]
    envs = make(factories, wrappers=[Runner])
    envs.reset()
    for env, work in enumerate([helpers, helpers, relaunch_slowly, compute]):
        envs.call("in_next_step", work, env_ids=[env])
    for _ in range(5):
        envs.step(zeros(5))
    assert not envs.events


def test_an_env_that_ends_its_simulator_and_waits_raises_no_alarm_nor_does_a_job_that_succeeds(make):
    def relaunch(end):
        def work(env):
            end(env)
            for _ in range(30):
                time.sleep(0.1)
            env._launch()

        return work

    works = [
        relaunch(lambda env: env._process.terminate()),
        relaunch(lambda env: env._process.kill()),
        relaunch(lambda env: os.write(env._requests[1], b"\xff" * 8)),
        lambda env: threading.Event().wait(4),
    ]
    envs = make([SimulatorEnv] * 3 + [FaultyEnv], wrappers=[Runner])
    envs.reset()
    envs.call("run", lambda env: os.system("sleep 1.5 &"), env_ids=[3])
    for env, work in enumerate(works):
        envs.call("in_next_step", work, env_ids=[env])
    envs.step(zeros(4))
    assert not envs.events


@linux_only
@pytest.mark.parametrize(("wait", "kind"), [(0.3, "simulator_exit"), (30, "timeout"), (None, "timeout")])
def test_dead_simulator_is_the_wait_before_a_death_is_blamed(make, wait, kind):
    def poll(env):
        while True:
            time.sleep(0.05)

    envs = make(SimulatorEnv, wrappers=[Runner], timeouts=vecenv.Timeouts(step=4, dead_simulator=wait))
    envs.reset()
    envs.call("in_next_step", poll)
    kill(envs.get_attr("simulator_pid")[0])
    assert envs.step([0])[4]["crashed"][0]
    assert kinds(envs) == [kind]


def test_what_looks_like_a_bug_is_restarted_if_the_simulator_has_just_died(make):
    def parse_garbage(env):
        env._process.kill()
        env._process.wait()
        env._process = None
        raise KeyError("observation")

    envs = make(SimulatorEnv, wrappers=[Runner])
    envs.reset()
    envs.call("in_next_step", parse_garbage)
    assert envs.step([0])[4]["crashed"][0]
    assert "after its simulator" in envs.events[0].message
    envs.call("arm", "bug")
    with pytest.raises(vecenv.EnvError, match="planted bug"):
        envs.step([0])


def test_a_failed_envs_simulator_goes_and_its_neighbours_stays(make):
    envs = make(SimulatorEnv, 2, num_workers=1, wrappers=[Runner])
    envs.reset()
    old = envs.get_attr("simulator_pid")
    envs.call("run", lambda env: setattr(env, "close", lambda: None), env_ids=[0])
    envs.call("arm", "raise", env_ids=[0])
    assert envs.step(zeros(2))[4]["crashed"].tolist() == [True, False]
    assert list(map(is_alive, old)) == [False, True]


@pytest.mark.parametrize("launch", ["child", "session", "shell", "daemon"])
@pytest.mark.windows
def test_a_killed_workers_simulator_goes_and_no_other(make, launch):
    envs = make(SimulatorEnv, 2, env_kwargs={"launch": launch}, timeouts=vecenv.Timeouts(close=2))
    envs.reset()
    old = envs.get_attr("simulator_pid")
    kill(envs.workers[0].pid)
    envs.step(zeros(2))
    assert list(map(is_alive, old)) == [False, True]


def test_the_simulator_of_a_replaced_env_explains_no_later_failure(make):
    envs = make(SimulatorEnv, env_kwargs={"fault": "raise", "after": 2, "launches": 5})
    envs.reset()
    while len(envs.events) < 5:
        envs.step([0])
    assert not [event.message for event in envs.events if "simulator" in event.message]
    envs.call("arm", "bug")
    with pytest.raises(vecenv.EnvError, match="a planted bug"):
        envs.step([0])
