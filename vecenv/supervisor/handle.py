"""A supervisor process, as its parent holds it."""

from __future__ import annotations

import contextlib
import os
import secrets
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import replace

from vecenv.supervisor import boot
from vecenv.supervisor.feed import socket_folder
from vecenv.supervisor.main import main
from vecenv.system import trees


class SupervisorProcess:
    """Talk to it through `control`. When that closes, it ends all its workers and then itself."""

    def __init__(self, config: boot.SupervisorConfig, environ: Mapping[str, str]) -> None:
        self._name = f"{config.pool}-{secrets.token_hex(4)}"
        self.control, theirs = socket.socketpair()
        with theirs:
            shared = [] if sys.platform == "win32" else [theirs.fileno()]
            environ = {**environ, **boot.ONE_THREAD, "PYTHONHASHSEED": config.hash_seed}
            self._process = boot.start("vecenv-supervisor", env=environ, pass_fds=shared)
            end: int | bytes = theirs.fileno()
            if sys.platform == "win32":
                end = theirs.share(self._process.pid)
            boot.send_work(
                self._process, config.path, main, replace(config, pool=self._name), end, os.getpid()
            )

    def has_ended(self, within: float = 0.0) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(within)
        return self._process.returncode is not None

    def finish(self, timeout: float) -> int:
        """Wait for it to clean up. If it does not, or was killed, do that here. Returns its exit code."""
        if not self.has_ended(timeout):
            trees.end(trees.walk([self._process.pid]))
        code = self._process.wait()
        # Where the caller has a way of its own with SIGCHLD, the code is lost, and reads as 0.
        if code != 0 or (hasattr(signal, "SIGCHLD") and signal.getsignal(signal.SIGCHLD) != signal.SIG_DFL):
            trees.end(trees.tagged(f"{self._name}:"))
            for path in folder.glob(f"{self._name}-*") if (folder := socket_folder()) else ():
                path.unlink(missing_ok=True)
        return code
