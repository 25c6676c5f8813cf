"""Walking and ending process trees, with whichever calls this system has."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from vecenv.system.process import Process


def _has_linux_calls() -> bool:
    if sys.platform != "linux" or os.environ.get("VECENV_PORTABLE") == "1":
        return False
    from vecenv.system import linux

    return linux.is_complete()


if TYPE_CHECKING or _has_linux_calls():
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
    return now is not None and now.born is not None and now.key == process.key and now.exit_code is None


def may_be_alive(process: Process) -> bool:
    """A reading that fails is no proof of death."""
    now = system.look(process.pid)
    return (
        now is not None
        and now.exit_code is None
        and (now.key == process.key or None in (now.born, process.born))
    )


def kill(processes: Iterable[Process]) -> None:
    for process in filter(is_alive, processes):  # by now its number may be a stranger's
        with contextlib.suppress(OSError):
            system.kill(process.pid)


def end(processes: list[Process], timeout: float = 2.0) -> None:
    """Kill them, and wait until they are dead."""
    deadline = time.monotonic() + timeout
    while processes and time.monotonic() < deadline:
        kill(processes)
        if processes := list(filter(may_be_alive, processes)):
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
    return walk(pid for pid in system.pids() if (system.tag_of(pid) or "").startswith(prefix))
