"""The names of `linux`, through psutil, for systems that lack its calls."""

from __future__ import annotations

import contextlib
import os
import signal
import tempfile
from typing import BinaryIO

import psutil

from vecenv.system.process import TAG, Process

FORKS = False
STACK_SIGNAL: int | None = getattr(signal, "SIGUSR2", None)


def children(pid: int) -> list[int]:
    with contextlib.suppress(psutil.Error):
        return [child.pid for child in psutil.Process(pid).children()]
    return []


def look(pid: int) -> Process | None:
    try:
        process = psutil.Process(pid)
        with process.oneshot():
            status = process.status()
            if status == psutil.STATUS_ZOMBIE:
                # Only its parent can learn the real code.
                return Process(pid, process.create_time(), process.name(), 0, 0.0, False, 0)
            cpu, running = sum(process.cpu_times()[:2]), os.name != "nt" and status == psutil.STATUS_RUNNING
            return Process(pid, process.create_time(), process.name(), 0, cpu, running, None)
    except psutil.Error:
        return None


def tag_of(pid: int) -> str | None:
    with contextlib.suppress(psutil.Error, OSError):
        return psutil.Process(pid).environ().get(TAG)
    return None


def catches(pid: int, number: int) -> bool:
    """There is no telling here."""
    return False


def nap(pid: int) -> int | None:
    """There is no telling a sleep from a wait here, so assume the harmless one."""
    return 0


def resident(pid: int) -> int:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).memory_info().rss
    return 0


def proportional(pid: int) -> tuple[int, int]:
    with contextlib.suppress(psutil.Error):
        return (psutil.Process(pid).memory_full_info().uss,) * 2
    return (resident(pid),) * 2


def memory() -> tuple[int, int]:
    machine = psutil.virtual_memory()
    return machine.total, machine.available


def oom_kills() -> int:
    return 0


def usable_cores() -> int:
    return os.cpu_count() or 1


def may_be_a_fork() -> bool:
    """There is no telling here."""
    return True


def prefer_as_oom_victim() -> None:
    """Only Linux has such a setting."""


def scratch_file() -> tuple[BinaryIO, str]:
    fd, path = tempfile.mkstemp(prefix="vecenv-heartbeat-")
    return open(fd, "r+b", buffering=0), path


def discard_scratch(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def kill(pid: int) -> None:
    with contextlib.suppress(psutil.Error):
        psutil.Process(pid).kill()
