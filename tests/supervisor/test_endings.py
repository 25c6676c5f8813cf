"""However things end, nothing is left."""

import gc
import os
import signal
import subprocess
import sys

import psutil
import pytest

import vecenv
from tests.envs import Runner
from tests.support import (
    SIGKILL,
    WINDOWS,
    is_alive,
    kill,
    kinds,
    linux_only,
    marked_processes,
    run_python,
    start_python,
    supervisor_of,
    wait_until,
)  # fmt: skip
from vecenv.testing import FaultyEnv, SimulatorEnv

# A trainer with a simulator of each kind, and one env that is stuck in C code.
TRAINER = """
    import os, signal, sys, time, vecenv
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts deaf to it
    from vecenv.testing import SimulatorEnv
    kwargs = [dict(launch=launch) for launch in ("child", "session", "shell", "daemon")]
    envs = vecenv.make(SimulatorEnv, env_kwargs=kwargs, device=None, transport={transport!r})
    envs.reset()
    envs.call("arm", "hang", env_ids=[1])
    envs.send([0] * 4)
    print("ready")
    {then}
"""


def start_trainer(then, transport="auto"):
    trainer = start_python(TRAINER.format(then=then, transport=transport))
    assert trainer.stdout.readline() == "ready\n"
    assert len(marked_processes()) >= 10
    return trainer


@linux_only
def test_close_leaves_no_process_descriptor_or_shared_memory(transport):
    def holdings():
        maps = [line for line in psutil.Process().memory_maps() if "vecenv-buffers" in line.path]
        return psutil.Process().num_fds(), maps, psutil.Process().children()

    gc.collect()
    before = holdings()
    envs = vecenv.make(SimulatorEnv, 3, env_kwargs={"launch": "session"}, device=None, transport=transport)
    envs.reset()
    kill(envs.workers[0].pid)
    envs.step([0] * 3)
    envs.send([0] * 3)
    envs.close()
    envs.close()
    assert holdings() == before
    assert not marked_processes()
    assert envs.closed
    assert kinds(envs) == ["exit"]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.windows
def test_close_calls_each_envs_close(make, transport, tmp_path, workers):
    class Tidy(FaultyEnv):
        def close(self):
            (tmp_path / str(self.ctx.index)).touch()

    make(Tidy, 3, num_workers=workers, transport=transport).close()
    assert sorted(os.listdir(tmp_path)) == ["0", "1", "2"]


@pytest.mark.windows
def test_close_returns_though_an_envs_close_hangs_and_ignores_sigterm(make, transport):
    kwargs = {"fault": "hang", "phase": "close", "launch": "session"}
    envs = make(
        SimulatorEnv,
        2,
        env_kwargs=kwargs,
        wrappers=[Runner],
        timeouts=vecenv.Timeouts(close=0.5),
        transport=transport,
    )
    envs.reset()
    envs.call("run", lambda env: signal.signal(signal.SIGTERM, signal.SIG_IGN) and None)
    envs.close()
    assert not marked_processes()


def test_a_pool_that_is_dropped_closes_itself():
    envs = vecenv.make(FaultyEnv, 2, device=None)
    envs.reset()
    assert marked_processes()
    del envs
    assert not marked_processes()


@pytest.mark.parametrize(
    ("then", "code"), [("input()", 0), ("input(); 1 / 0", 1), ("input(); os._exit(4)", 4)]
)
@pytest.mark.windows
def test_a_script_that_ends_without_close_leaves_nothing(then, code):
    trainer = start_trainer(then)
    trainer.communicate("\n", timeout=60)
    assert trainer.returncode == code
    wait_until(lambda: not marked_processes())


@pytest.mark.parametrize("number", [SIGKILL] if WINDOWS else [SIGKILL, signal.SIGTERM])
@pytest.mark.windows
def test_a_killed_trainer_leaves_nothing(transport, number):
    trainer = start_trainer("envs.recv()", transport)
    (os.kill if WINDOWS else os.killpg)(trainer.pid, number)
    assert "Traceback" not in trainer.communicate(timeout=60)[1]
    wait_until(lambda: not marked_processes())


def test_a_killed_trainer_is_noticed_though_its_fork_holds_the_sockets():
    trainer = start_trainer("print(os.fork() or time.sleep(600)); envs.recv()")
    fork = int(trainer.stdout.readline())
    trainer.kill()
    wait_until(lambda: [process.pid for process in marked_processes()] == [fork])
    kill(fork)
    trainer.communicate()


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_gives_one_keyboard_interrupt_and_nothing_else(presses):
    trainer = start_trainer("with envs: print('waiting'), envs.recv()")
    trainer.stdout.readline()
    everyone = len(marked_processes())
    os.killpg(trainer.pid, signal.SIGINT)
    if presses == 2:
        wait_until(lambda: len(marked_processes()) < everyone, "close() to begin")
        os.killpg(trainer.pid, signal.SIGINT)
    errors = trainer.communicate(timeout=60)[1]
    assert errors.count("Traceback") == errors.count("KeyboardInterrupt") == 1
    assert "failed" not in errors
    assert not marked_processes()


@pytest.mark.windows
def test_an_interrupt_that_wakes_no_system_call_ends_a_wait():
    """That is how Ctrl-C arrives on Windows."""
    interrupt = "import threading; threading.Timer(1, signal.raise_signal, [signal.SIGINT]).start()"
    assert "KeyboardInterrupt" in start_trainer(f"{interrupt}; envs.recv()").communicate(timeout=60)[1]
    wait_until(lambda: not marked_processes())


def test_a_fork_of_the_trainer_leaves_the_pool_alone(transport):
    run_python(f"""
        import os, sys, vecenv
        envs = vecenv.make("CartPole-v1", 2, device=None, transport={transport!r})
        envs.reset()
        if not os.fork():
            envs.close()
            sys.exit()
        os.wait()
        assert envs.step([0, 0])[1].tolist() == [1, 1] and not envs.events
    """)


@linux_only
@pytest.mark.parametrize("victims", [["supervisor"], ["reaper"], ["reaper", "supervisor"]])
def test_a_killed_supervisor_leaves_no_simulator(make, victims):
    envs = make(SimulatorEnv, env_kwargs=[{"launch": launch} for launch in ("session", "shell", "daemon")])
    envs.reset()
    simulators, supervisor = envs.get_attr("simulator_pid"), supervisor_of(envs)
    processes = [{"supervisor": supervisor, "reaper": supervisor.parent()}[name] for name in victims]
    for act in (psutil.Process.suspend, psutil.Process.kill):
        for process in reversed(processes):
            act(process)
    if len(victims) == 1:  # the other cleans up, with no help from the trainer
        wait_until(lambda: not any(map(is_alive, simulators)))
    wait_until(lambda: len(envs.events) == 3)
    assert envs.step([0] * 3)[4]["crashed"].all()
    assert not any(map(is_alive, simulators))


@pytest.mark.windows
def test_the_callers_other_children_are_never_signalled(make):
    with subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]) as bystander:
        for workers in (0, 1):
            envs = make(SimulatorEnv, env_kwargs={"fault": "raise"}, num_workers=workers)
            envs.reset()
            envs.step([0])
            if workers:
                kill(supervisor_of(envs).pid)
                envs.step([0])
            envs.close()
        assert bystander.poll() is None
        bystander.kill()
