"""Starting a fresh interpreter on one of vecenv's functions."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from vecenv.options import MemoryPolicy, Timeouts

ONE_THREAD = dict.fromkeys(
    (
        "OMP_NUM_THREADS",
        "OPENBLAS_NUM_THREADS",
        "MKL_NUM_THREADS",
        "NUMEXPR_NUM_THREADS",
        "VECLIB_MAXIMUM_THREADS",
    ),
    "1",
)
# Arguments may hold keys, so they go through standard input and not the command line.
_PROGRAM = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "function, arguments = pickle.load(sys.stdin.buffer); function(*arguments)"
)

# A worker's entry point. It gets the path of its heartbeat, and a descriptor or an address.
WorkerMain = Callable[[str, Any], NoReturn]


@dataclass(frozen=True)
class SupervisorConfig:
    """What a supervisor is told once, at its start."""

    pool: str
    title: str
    timeouts: Timeouts
    memory: MemoryPolicy
    log_dir: str | None
    path: list[str]
    cwd: str
    worker_main: WorkerMain


def start(role: str, **options: Any) -> subprocess.Popen[bytes]:
    """An interpreter that waits for `send_work`. `role` shows in process listings."""
    if sys.platform == "win32":
        options["creationflags"] = subprocess.CREATE_NEW_PROCESS_GROUP
    with _ctrl_c_held():
        return subprocess.Popen([sys.executable, "-c", _PROGRAM, role], stdin=subprocess.PIPE, **options)


def send_work(process: subprocess.Popen[bytes], path: list[str], function: Any, *arguments: Any) -> None:
    assert process.stdin is not None
    # One that is already dead is reported by whoever watches it.
    with contextlib.suppress(OSError), process.stdin:
        process.stdin.write(pickle.dumps(path) + pickle.dumps((function, arguments)))


@contextlib.contextmanager
def _ctrl_c_held() -> Iterator[None]:
    """A child inherits the mask, and so is deaf to Ctrl-C until it has left the caller's process group."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def leave_group() -> None:
    """Go out of reach of Ctrl-C, and shed the signal settings and standard input of the caller."""
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    if not hasattr(os, "setpgid"):
        return
    # A group, not a session: Linux schedules sessions apart, and a yield would then not reach the trainer.
    with contextlib.suppress(PermissionError):
        os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # drops one that is pending
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
