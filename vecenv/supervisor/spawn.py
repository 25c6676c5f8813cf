"""Starting a worker process: by a fork where that is possible, else as a fresh interpreter."""

from __future__ import annotations

import os
import re
import signal
import subprocess
import sys
import traceback
from typing import Any, NoReturn

from vecenv.supervisor import boot
from vecenv.system.trees import system

# Variables that are read as a process starts or loads NumPy, which a fork has long since done.
_READ_AT_START = re.compile(
    r"(LD|MALLOC|OPENBLAS|MKL|OMP|NPY|LC)_.*|PYTHON.*|.*_THREADS|GLIBC_TUNABLES|LANG|TZ"
)


class Spawner:
    """Starts workers, and collects their exit codes."""

    def __init__(self, worker_main: boot.WorkerMain) -> None:
        self._worker_main = worker_main
        self._fresh: dict[int, subprocess.Popen[bytes]] = {}
        self._descriptor_limit = raise_descriptor_limit()

    def spawn(
        self, env_vars: dict[str, str], heartbeat_path: str, connection: Any, outputs: list[int]
    ) -> int:
        """`connection` is a descriptor or an address; `outputs` become standard output and error."""
        changed = [name for name, value in env_vars.items() if os.environ.get(name) != value]
        if system.FORKS and not any(map(_READ_AT_START.fullmatch, changed)):
            if pid := os.fork():
                return pid
            self._become_worker(env_vars, heartbeat_path, connection, outputs)
        process = boot.start(
            "vecenv-worker",
            env={**os.environ, **env_vars},
            stdout=outputs[0],
            stderr=outputs[1],
            pass_fds=[connection] if isinstance(connection, int) else [],
        )
        extra = [entry for entry in env_vars.get("PYTHONPATH", "").split(os.pathsep) if entry]
        boot.send_work(
            process,
            extra + sys.path,
            _run_worker,
            self._worker_main,
            heartbeat_path,
            connection,
            self._descriptor_limit,
        )
        self._fresh[process.pid] = process
        return process.pid

    def _become_worker(
        self, env_vars: dict[str, str], heartbeat_path: str, connection: Any, outputs: list[int]
    ) -> NoReturn:
        try:
            os.dup2(outputs[0], 1)
            os.dup2(outputs[1], 2)
            shed_supervisor(keep=[connection] if isinstance(connection, int) else [])
            os.environ.update(env_vars)
            _run_worker(self._worker_main, heartbeat_path, connection, self._descriptor_limit)
        except BaseException:
            traceback.print_exc()
        os._exit(1)

    def reap(self) -> list[tuple[int, int]]:
        """Pid and exit code of each child that has ended."""
        if system.FORKS:
            ended = system.reap()
        else:
            ended = [
                (pid, code) for pid, process in self._fresh.items() if (code := process.poll()) is not None
            ]
        for pid, code in ended:
            if pid in self._fresh:
                self._fresh.pop(pid).returncode = code
        return ended


def shed_supervisor(keep: list[int]) -> None:
    """In a fork: close the supervisor's descriptors. Their objects live on, as the fork never returns."""
    signal.set_wakeup_fd(-1)
    start = 3
    for fd in [*sorted(keep), max(map(int, os.listdir("/proc/self/fd"))) + 1]:
        os.closerange(start, fd)
        start = fd + 1


def _run_worker(
    worker_main: boot.WorkerMain,
    heartbeat_path: str,
    connection: Any,
    descriptor_limit: tuple[int, int] | None,
) -> NoReturn:
    boot.leave_group()
    if system.FORKS:
        system.die_with_parent()
        system.set_name("vecenv-worker")
    if descriptor_limit is not None:
        import resource

        # Old simulators use select(), which breaks on high numbers.
        resource.setrlimit(resource.RLIMIT_NOFILE, descriptor_limit)
    worker_main(heartbeat_path, connection)


def raise_descriptor_limit() -> tuple[int, int] | None:
    """Take all the descriptors allowed. Returns the limit as it was."""
    if not system.FORKS:
        return None
    import resource

    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (before[1], before[1]))
    return before
