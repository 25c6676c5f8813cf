"""From inside, a worker looks like a child of the trainer."""

import dataclasses
import os
import re
import sys
import threading
import time

import gymnasium
import numpy as np
import pytest

import vecenv
from tests.envs import Runner
from tests.support import kill, linux_only, run, run_python
from vecenv.testing import FaultyEnv


def test_it_has_the_command_line_the_flags_and_a_parent_and_the_script_runs_once(tmp_path):
    (script := tmp_path / "train.py").write_text("""
import multiprocessing as mp, sys, vecenv
from vecenv.testing import FaultyEnv
class Looking(FaultyEnv):
    def look(self):
        return sys.argv[1:], __debug__ or sys.flags.optimize, mp.parent_process().name, mp.get_start_method()
    def step(self, action):
        return {}["missing"] + 12345
vecenv.make(FaultyEnv, device=None).close()
mp.set_start_method("spawn")
envs = vecenv.make(Looking, device=None)
print(envs.call("look"))
envs.reset(), envs.step([0])
""")
    done = run(sys.executable, "-O", script, "--gravity", "1.5", code=1)
    assert done.stdout == "((['--gravity', '1.5'], 1, 'MainProcess', 'spawn'),)\n"
    assert 'train.py", line 8, in step' in done.stderr
    assert "+ 12345" in done.stderr


def test_a_managers_objects_reach_it_and_a_plain_queue_is_refused_with_advice(transport):
    done = run_python(f"""
        import multiprocessing, vecenv
        from vecenv.testing import FaultyEnv
        shared, queue = multiprocessing.Manager().dict(length=3), multiprocessing.Queue()
        envs = vecenv.make(lambda: FaultyEnv(episode_length=shared["length"]), device=None, transport={transport!r})
        print(envs.get_attr("episode_length"))
        vecenv.make(lambda: queue and FaultyEnv(), device=None)
    """, code=1)  # fmt: skip
    assert done.stdout == "(3,)\n"
    assert re.search(r"TypeError.*`queue`.*Manager", done.stderr)


def test_a_changed_registration_reaches_it(make, monkeypatch):
    changed = dataclasses.replace(gymnasium.spec("CartPole-v1"), max_episode_steps=3)
    monkeypatch.setitem(gymnasium.registry, "CartPole-v1", changed)
    assert make(lambda: gymnasium.make("CartPole-v1"), 2).get_attr("_max_episode_steps") == (3, 3)


def test_make_takes_a_spec_and_has_one(make):
    spec = dataclasses.replace(gymnasium.spec("Pendulum-v1"), id="Mine-v0", max_episode_steps=3)
    envs = make(spec, 2, env_kwargs={"g": 1.6})
    assert (envs.spec.id, envs.spec.kwargs) == ("Mine-v0", {"g": 1.6})
    assert "Mine-v0" in repr(envs)
    assert envs.get_attr("_max_episode_steps") == (3, 3)
    assert envs.get_attr("g") == (1.6, 1.6)
    assert make("CartPole").spec == gymnasium.spec("CartPole-v1")
    assert make(FaultyEnv).spec is None


def test_memory_that_an_env_attached_to_is_not_its_to_delete():
    done = run_python("""
        from multiprocessing.shared_memory import SharedMemory
        import psutil, vecenv
        from vecenv.testing import FaultyEnv
        block = SharedMemory(create=True, size=8)
        name, block.buf[:2] = block.name, b"hi"
        class Attached(FaultyEnv):
            def attach(self):
                self.block = SharedMemory(name)
                return bytes(self.block.buf[:2]), psutil.Process().children()  # a resource tracker would be one
        with vecenv.make(Attached, device=None) as envs:
            print(envs.call("attach"))
        SharedMemory(name).close(), block.close(), block.unlink()
    """)
    assert (done.stdout, done.stderr) == ("((b'hi', []),)\n", "")


def test_it_ends_as_an_interpreter_does(make, transport, tmp_path):
    class Recorder(FaultyEnv):
        def close(self):
            sys.never_closed = (tmp_path / "log").open("w")
            sys.never_closed.write("buffered")
            threading.Thread(
                target=lambda: (time.sleep(0.5), (tmp_path / "clip").write_text("whole"))
            ).start()

    make(Recorder, transport=transport).close()
    assert [(tmp_path / name).read_text() for name in ("log", "clip")] == ["buffered", "whole"]


def test_a_close_that_misses_its_deadline_is_a_warning(make, transport, caplog):
    options = {"timeouts": vecenv.Timeouts(close=1), "transport": transport}
    make(FaultyEnv, env_kwargs=[{}, {"fault": "hang", "phase": "close"}], **options).close()
    assert "Worker 1 was killed" in caplog.text
    assert caplog.text.count("Timeouts(close=") == 1


@pytest.mark.parametrize("stop", ["breakpoint()", "import pdb; pdb.Pdb(nosigint=True).set_trace()\nlen('')"])
def test_a_breakpoint_is_an_error_at_once(make, stop):
    envs = make(FaultyEnv, wrappers=[Runner])
    envs.reset()
    envs.call("in_next_step", lambda env: exec(stop))
    with pytest.raises(vecenv.EnvError, match=r"breakpoint.*num_workers=0"):
        envs.step([0])
    assert envs.stats()["restarts"] == 0


@linux_only
def test_a_large_array_in_the_factories_is_shared_until_it_is_written(make, transport):
    class Prices(FaultyEnv):
        def __init__(self, table):
            super().__init__()
            self.table, self.total = table, table.sum()

    table = np.ones((2500, 2500), order="F")
    descriptors = len(os.listdir("/proc/self/fd"))
    envs = make([lambda: Prices(table) for _ in range(4)], wrappers=[Runner], transport=transport)
    table[:] = 5
    assert sum(worker.memory for worker in envs.workers) < 3 * table.nbytes
    envs.call("run", lambda env: env.table.fill(2), env_ids=[0, 1])
    kill(envs.workers[1].pid)
    assert envs.call("run", lambda env: env.table.mean()) == (2, 1, 1, 1)
    envs.close()
    assert len(os.listdir("/proc/self/fd")) <= descriptors
