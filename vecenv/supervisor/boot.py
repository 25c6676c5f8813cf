"""Starting a fresh interpreter on one of vecenv's functions."""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from vecenv.options import MemoryPolicy, Timeouts
from vecenv.supervisor.output import WorkerLogs
from vecenv.system import signals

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
    "import sys; sys.path[:] = filter(None, sys.path); "  # not the working directory
    "import pickle; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "import gc; gc.disable(); "  # imports make no garbage, and a tenth of their time would go to looking for it
    "function, arguments = pickle.load(sys.stdin.buffer); gc.freeze(); gc.enable(); function(*arguments)"
)
_NO_ERROR_DIALOGS = 0x3

# A worker's entry point. It gets the path of its heartbeat, and a descriptor or an address.
WorkerMain = Callable[[str, Any], NoReturn]


@dataclass(frozen=True)
class SupervisorConfig:
    """What a supervisor is told once, at its start."""

    pool: str
    title: str
    timeouts: Timeouts
    memory: MemoryPolicy
    logs: WorkerLogs | None
    path: list[str]
    cwd: str
    worker_main: WorkerMain
    hash_seed: str


def hash_seed() -> str:
    """The user's, or else a fixed one. An env that iterates a set must get one order in every worker."""
    given = os.environ.get("PYTHONHASHSEED", "")
    return "0" if given in ("", "random") else given


def start(role: str, env: dict[str, str], **options: Any) -> subprocess.Popen[bytes]:
    """An interpreter that waits for `send_work`. `role` shows in process listings."""
    python = sys.executable
    if sys.platform == "win32":
        options["creationflags"] = subprocess.CREATE_NEW_PROCESS_GROUP
        # A virtual environment's Python is only a launcher here, and we need the interpreter's own pid.
        if (python := vars(sys)["_base_executable"]) != sys.executable:
            env = {**env, "__PYVENV_LAUNCHER__": sys.executable}
    flags = vars(subprocess)["_args_from_interpreter_flags"]()  # as multiprocessing passes them on
    if sys.flags.ignore_environment:  # it would ignore the hash seed too, so the others are left out instead
        flags = ["-s" if flag == "-I" else flag for flag in flags if flag != "-E"]
        env = {name: env[name] for name in env if name == "PYTHONHASHSEED" or not name.startswith("PYTHON")}
    with signals.held():
        return subprocess.Popen(
            [python, *flags, "-c", _PROGRAM, role], stdin=subprocess.PIPE, env=env, **options
        )


def send_work(process: subprocess.Popen[bytes], path: list[str], function: Any, *arguments: Any) -> None:
    assert process.stdin is not None
    # One that is already dead is reported by whoever watches it.
    with contextlib.suppress(OSError), process.stdin:
        process.stdin.write(pickle.dumps(path) + pickle.dumps((function, arguments)))


def open_standard_streams() -> None:
    """A socket would take the number of one that is closed, and then get whatever is printed."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def leave_group() -> None:
    """Go out of the terminal's reach, and shed the signal settings and standard input of the caller."""
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    # A group, not a session: Linux schedules sessions apart, and a yield would then not reach the trainer.
    if hasattr(os, "setpgid"):
        with contextlib.suppress(PermissionError):
            os.setpgid(0, 0)
    signals.take_charge()
    if sys.platform == "win32":  # where a crash would otherwise wait for someone to close a dialog
        import ctypes

        ctypes.windll.kernel32.SetErrorMode(_NO_ERROR_DIALOGS)
