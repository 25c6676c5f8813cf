"""Walking and ending process trees, with whichever calls this system has."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

import psutil

from vecenv.system.process import Process

if TYPE_CHECKING or (sys.platform == "linux" and os.environ.get("VECENV_PORTABLE") != "1"):
    from vecenv.system import linux as system
else:
    from vecenv.system import portable as system


def walk(roots: Iterable[int]) -> list[Process]:
    """The roots and all below them, parents first."""
    found, waiting, seen = [], list(roots), set()
    while waiting:
        pid = waiting.pop()
        if pid not in seen and (process := system.look(pid)) is not None:
            seen.add(pid)
            found.append(process)
            waiting += system.children(pid)
    return found


def is_alive(process: Process) -> bool:
    now = system.look(process.pid)
    return now is not None and now.key == process.key and now.exit_code is None


def kill(processes: Iterable[Process]) -> list[Process]:
    """Kill those that still live, and return them."""
    killed = []
    for process in processes:
        if is_alive(process):  # by now its number may be a stranger's
            with contextlib.suppress(OSError):
                system.kill(process.pid)
            killed.append(process)
    return killed


def end(processes: list[Process], timeout: float = 2.0) -> None:
    """Kill them, and wait until they are dead."""
    deadline = time.monotonic() + timeout
    while (processes := kill(processes)) and time.monotonic() < deadline:
        time.sleep(0.002)


def end_children(pids: Iterable[int]) -> None:
    """End children of this process, with all below them, and collect their exit codes."""
    pids = list(pids)
    end(walk(pids))
    for pid in pids if hasattr(os, "WNOHANG") else ():
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, os.WNOHANG)


def tagged(prefix: str) -> list[Process]:
    """Processes anywhere that descend from a worker whose tag begins so."""
    return walk(pid for pid in psutil.pids() if (system.tag_of(pid) or "").startswith(prefix))
