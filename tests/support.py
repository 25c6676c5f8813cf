"""Helpers that several test modules share."""

import contextlib
import dataclasses
import os
import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from vecenv import RestartPolicy

ROOT = Path(__file__).parent.parent
MARK = "VECENV_TEST_MARK"
PORTABLE = os.environ.get("VECENV_PORTABLE") == "1" or sys.platform != "linux"
WINDOWS = sys.platform == "win32"
SIGKILL = 9  # Windows has no name for it, and ends the process with that code
# The exit code, and the words for it, of FaultyEnv's faults.
SEGFAULT, KILL = ((3, "code 3"), (15, "code 15")) if WINDOWS else ((-11, "SIGSEGV"), (-9, "SIGKILL"))
NO_REPLAY = RestartPolicy(replay=False)  # for tests of crash rows
linux_only = pytest.mark.skipif(PORTABLE, reason="needs the Linux calls")


def wait_until(condition, what="a condition", timeout=30):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return value


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill(pid):
    os.kill(pid, SIGKILL)
    wait_until(lambda: not is_alive(pid), f"process {pid} to die")


def marked_processes():
    """Everything that the current test started, wherever it has been reparented to."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.pid != os.getpid() and process.environ().get(MARK) == os.environ[MARK]:
                found.append(process)
    return found


def supervisor_of(envs):
    return psutil.Process(envs.workers[0].pid).parent()


def wait_for_spares(envs, count=1):
    """The pids of the spares that are ready, once there are as many."""

    def ready():
        envs.stats()  # which lets the pool hear from them
        processes = [spare.process for spare in envs._pool.facts.spares if spare.process]
        pids = [one.pid for one in processes if one.stage.name == "READY"]
        if envs._pool.settings.cluster is None:  # a node's pids mean nothing here
            pids = list(filter(is_alive, pids))
        return pids if len(pids) >= count else None

    return wait_until(ready, "spares")


def has_torch(worker):
    return any("libtorch" in part.path for part in psutil.Process(worker.pid).memory_maps())


def kinds(envs):
    return [event.kind for event in envs.events]


def zeros(count):
    return np.zeros(count, np.int64)


def python_env(*extra_paths, **variables):
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [*extra_paths, ROOT])), **variables}


def run(*command, code=0, **options):
    options = {"env": python_env(), "timeout": 240, **options}
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == code, f"{result.stdout}\n{result.stderr}"
    return result


def run_python(program, **options):
    return run(sys.executable, "-c", textwrap.dedent(program), **options)


def start_python(program, **options):
    """A trainer in a process group of its own."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-u", "-c", textwrap.dedent(program)]
    return subprocess.Popen(command, text=True, env=python_env(), start_new_session=True, **pipes, **options)


def side_packages(name):
    """A folder in which scripts/setup installs packages that clash with the others."""
    folder = ROOT / ".venv" / "apart" / name
    if not folder.is_dir():
        assert not os.environ.get("CI"), f"{name} must be installed in CI"
        pytest.skip(f"{name} is not installed: run scripts/test")
    return str(folder)


def other_python(name):
    """One of those that scripts/setup makes."""
    return os.path.join(side_packages(name), "bin", "python")


def assert_same(ours, theirs, where="result"):
    """Equal in structure, dtype and value."""
    if dataclasses.is_dataclass(theirs):
        ours, theirs = vars(ours), vars(theirs)
    if isinstance(theirs, dict):
        assert isinstance(ours, dict), f"{where}: {ours} != {theirs}"
        assert set(ours) == set(theirs), f"{where}: {ours} != {theirs}"
        for key in theirs:
            assert_same(ours[key], theirs[key], f"{where}[{key!r}]")
    elif isinstance(theirs, tuple | list) or (isinstance(theirs, np.ndarray) and theirs.dtype == object):
        assert type(ours) is type(theirs), f"{where}: {ours} != {theirs}"
        assert len(ours) == len(theirs), f"{where}: {ours} != {theirs}"
        for i, (one, other) in enumerate(zip(ours, theirs)):
            assert_same(one, other, f"{where}[{i}]")
    else:
        assert type(ours) is type(theirs), f"{where}: {ours!r} != {theirs!r}"
        assert getattr(ours, "dtype", None) == getattr(theirs, "dtype", None), where
        assert np.shape(ours) == np.shape(theirs), where
        np.testing.assert_array_equal(ours, theirs, err_msg=where)


def examples(page, needs="", language="python"):
    """A page's code blocks. One that needs more than packages has `<!-- needs: what -->` above it."""
    blocks = re.findall(rf"(?:<!-- needs: (\w+) -->\n)?```{language}\n(.*?)```", page.read_text(), re.DOTALL)
    return [code for need, code in blocks if need == needs]
