"""What differs on other systems, brought about on this one."""

import dataclasses
import platform
import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces

from tests.envs import Echo
from tests.support import linux_only, python_env, run, run_python
from vecenv.system.process import describe_exit
from vecenv.vector import links, tensors

SURVIVE = """
import os, vecenv
from vecenv.system.trees import system
from vecenv.testing import SimulatorEnv
with vecenv.make(SimulatorEnv, 2, device=None, memory=vecenv.MemoryPolicy(hard_limit="2GB")) as envs:
    envs.reset()
    for _ in range(15):
        envs.step([0, 0])
        pids = [worker.pid for worker in envs.workers]
    os.kill(pids[1], 9)
    while not envs.events:
        envs.step([0, 0])
    envs.step([0, 0])
    assert envs.workers[0].pid == pids[0]
    print(system.__name__, *[(event.kind, event.worker) for event in envs.events])
"""
SURVIVED = "vecenv.system.portable ('exit', 1)\n"

MISREADING = """
import functools, itertools, psutil
def misread(owner, name):
    real, calls = getattr(owner, name), itertools.count()
    @functools.wraps(real)
    def read(*args, **kwargs):
        if {when}:
            raise {error}("a planted misreading")
        return real(*args, **kwargs)
    setattr(owner, name, read)
for name in {readings}:
    misread(psutil if hasattr(psutil, name) else psutil.Process, name)
"""
OFTEN = ["name", "status", "cpu_times", "memory_info", "memory_full_info", "cmdline", "virtual_memory"]


@pytest.mark.parametrize(
    ("error", "when", "readings"),
    [
        ("OSError", "True", OFTEN),
        ("SystemError", "next(calls) % 3 == 0", [*OFTEN, "children", "create_time", "environ", "pids"]),
    ],
)
def test_a_reading_that_psutil_fails_at_is_skipped(tmp_path, error, when, readings):
    (tmp_path / "sitecustomize.py").write_text(MISREADING.format(error=error, when=when, readings=readings))
    assert run_python(SURVIVE, env=python_env(tmp_path, VECENV_PORTABLE="1")).stdout == SURVIVED


@linux_only
def test_a_c_library_without_memfd_gets_the_fallback(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import ctypes; find = ctypes.CDLL.__getitem__\n"
        "ctypes.CDLL.__getitem__ = lambda library, name: find(library, name.replace('memfd', 'missing'))"
    )
    assert run_python(SURVIVE, env=python_env(tmp_path)).stdout == SURVIVED


# A seccomp filter: load the call's number, and answer memfd_create's with ENOSYS.
NO_MEMFD = """
import ctypes, struct
steps = [(0x20, 0, 0, 0), (0x15, 0, 1, 319), (6, 0, 0, 0x50000 | 38), (6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
prctl, program = ctypes.CDLL(None).prctl, struct.pack("HP", len(steps), ctypes.addressof(code))
assert not prctl(38, 1, 0, 0, 0) and not prctl(22, 2, program, 0, 0)
"""


@linux_only
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the call's number is that of x86-64")
def test_a_kernel_without_memfd_gets_the_fallback():
    assert run_python(NO_MEMFD + SURVIVE).stdout == SURVIVED


@linux_only
def test_a_kernel_without_mem_available_gets_the_fallback(tmp_path):
    alone = "unshare", "--map-root-user", "--mount"
    if subprocess.run([*alone, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    script = 'grep -v MemAvailable /proc/meminfo > "$0"; mount --bind "$0" /proc/meminfo && exec "$@"'
    command = *alone, "sh", "-c", script, tmp_path / "meminfo", sys.executable, "-c", SURVIVE
    assert run(*command).stdout == SURVIVED


def test_windows_exit_codes_read_as_windows_writes_them():
    assert describe_exit(0xC0000005) == "exited with code 0xc0000005"


def leaves(value):
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict | tuple | list):
        parts = value.values() if isinstance(value, dict) else value
        return [leaf for part in parts for leaf in leaves(part)]
    return [value]


def test_mps_gets_no_float64(make, monkeypatch):
    """Its link runs here with the CPU as its device."""
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(tensors, "CpuOutput", tensors.DeviceOutput)
    monkeypatch.setitem(links._LINKS, "cpu", links._LINKS["mps"])
    doubles = spaces.Box(-1, 1, (2,), np.float64)
    envs = make(Echo, 2, env_kwargs={"observation_space": doubles, "action_space": doubles}, device="cpu")
    results = [envs.reset(seed=0), actions := envs.sample_actions(), envs.step(actions)]
    assert actions.dtype == torch.float32
    results.append(envs.rollout(lambda obs: obs.clone(), 20))
    assert torch.float64 not in {leaf.dtype for leaf in leaves(results) if torch.is_tensor(leaf)}
