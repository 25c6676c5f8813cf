"""The names of `linux`, through psutil, for systems that lack its calls."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO, TypeVar

import psutil

from vecenv.system.process import TAG, Process

FORKS = False
STACK_SIGNAL: int | None = getattr(signal, "SIGUSR2", None)


# Besides its own errors, psutil lets these through on Windows and macOS, for a process that is alive and well.
_MISREADINGS = OSError, SystemError, RuntimeError
_MOST_KEPT = 4096
Value = TypeVar("Value")


def _retried(read: Callable[..., Value], *arguments: Any) -> Value:
    """Some readings come only once, such as the search for a dead worker's simulators."""
    for _ in range(2):
        with contextlib.suppress(*_MISREADINGS):
            return read(*arguments)
    return read(*arguments)


def _reading(default: Any) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """One that fails is skipped: the one before it stands. For a process that is gone it gives `default`."""

    def guard(read: Callable[..., Value]) -> Callable[..., Value]:
        latest: dict[tuple[Any, ...], Value] = {}

        @functools.wraps(read)
        def guarded(*arguments: Any) -> Value:
            try:
                value = _retried(read, *arguments)
            except psutil.Error:
                latest.pop(arguments, None)
                return default
            except _MISREADINGS:
                return latest.get(arguments, default)
            if len(latest) >= _MOST_KEPT:
                latest.clear()
            latest[arguments] = value
            return value

        return guarded

    return guard


@_reading(default=())
def pids() -> Sequence[int]:
    return psutil.pids()


@_reading(default=())
def children(pid: int) -> Sequence[int]:
    return [child.pid for child in psutil.Process(pid).children()]


def look(pid: int) -> Process | None:
    try:
        process = _retried(psutil.Process, pid)
        born = _retried(process.create_time)
    except psutil.Error:
        return None
    except _MISREADINGS:
        return Process(pid, None, "process", 0, 0.0, False, None)
    with process.oneshot():
        status, name = _field(process, "status"), _field(process, "name") or "process"
        if status == psutil.STATUS_ZOMBIE:
            return Process(pid, born, name, 0, 0.0, False, 0)  # only its parent can learn the real code
        cpu = sum((_field(process, "cpu_times") or ())[:2])
        return Process(pid, born, name, 0, cpu, os.name != "nt" and status == psutil.STATUS_RUNNING, None)


def _field(process: psutil.Process, name: str) -> Any:
    with contextlib.suppress(psutil.Error, *_MISREADINGS):
        return getattr(process, name)()
    return None


@_reading(default=None)
def tag_of(pid: int) -> str | None:
    return psutil.Process(pid).environ().get(TAG)


@_reading(default="")
def command_of(pid: int) -> str:
    return " ".join(psutil.Process(pid).cmdline())


def catches(pid: int, number: int) -> bool:
    """There is no telling here."""
    return False


def nap(pid: int) -> int | None:
    """There is no telling a sleep from a wait here, so assume the harmless one."""
    return 0


@_reading(default=0)
def resident(pid: int) -> int:
    return psutil.Process(pid).memory_info().rss


@_reading(default=None)
def _unique(pid: int) -> int | None:
    return psutil.Process(pid).memory_full_info().uss


def waited_for_a_core() -> float:
    return 0.0


def private(pid: int) -> int:
    return _unique(pid) or resident(pid)


def proportional(pid: int) -> tuple[int, int]:
    return (private(pid),) * 2


@_reading(default=None)
def _machine() -> Any:
    return psutil.virtual_memory()


def memory() -> tuple[int, int]:
    """With no reading, memory seems plentiful."""
    machine = _machine()
    return (machine.total, machine.available) if machine else (1 << 50, 1 << 50)


def oom_kills() -> int:
    return 0


@_reading(default=())
def _allowed_cores() -> Sequence[int]:
    """macOS has no such setting."""
    return psutil.Process().cpu_affinity() if hasattr(psutil.Process, "cpu_affinity") else ()


def usable_cores() -> int:
    return len(_allowed_cores()) or os.cpu_count() or 1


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
    os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))  # on Windows, any signal is final
