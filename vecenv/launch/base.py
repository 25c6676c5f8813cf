"""What the pool asks of any place where workers can run."""

from __future__ import annotations

import abc
import os
import sys
from typing import Any

from vecenv.errors import StartupError
from vecenv.settings import Settings
from vecenv.supervisor.boot import SupervisorConfig, hash_seed
from vecenv.supervisor.output import WorkerLogs
from vecenv.transport import messages as m
from vecenv.transport.poller import Connection, Poller
from vecenv.worker.main import main as worker_main


class Node(abc.ABC):
    """One machine's supervisor."""

    connection: Connection
    silence_timeout = 20.0  # seconds of silence after which it counts as lost

    def __init__(self, host: str) -> None:
        self.host = host
        self.booted = self.lost = self.pinged = False
        self.silence = 0.0

    @abc.abstractmethod
    def launch(self, order: m.Launch, owner: Any) -> Connection: ...

    @abc.abstractmethod
    def finish(self, timeout: float) -> str:
        """Let go of it, and see that its workers end. Returns what became of it."""


class Launcher(abc.ABC):
    """Finds a machine for each worker."""

    poller: Poller

    @abc.abstractmethod
    def place(self, worker: int) -> Node | None:
        """The node to launch on, or `None` if there is none yet. Raises once there is no hope."""

    def close(self) -> None:
        self.poller.close()


def supervisor_config(settings: Settings) -> SupervisorConfig:
    path = [entry for entry in sys.path if isinstance(entry, str)]
    # An import hook may have found vecenv, and a fresh interpreter need not have that hook.
    home = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    if home not in path:
        path.append(home)
    folder = settings.log_folder
    logs = None if folder.path is None else WorkerLogs(str(folder.path), folder.worker_log, folder.run)
    options = settings.timeouts, settings.memory, logs
    try:
        cwd = os.getcwd()
    except FileNotFoundError:
        raise StartupError(
            "The working directory has been deleted, and workers start in it: change to another."
        ) from None
    return SupervisorConfig(str(os.getpid()), settings.title, *options, path, cwd, worker_main, hash_seed())


def launch_over_zeromq(poller: Any, control: Connection, order: m.Launch, owner: Any) -> Connection:
    from vecenv.transport.zeromq import ZmqConnection

    connection = ZmqConnection(poller, f"worker-{order.launch}".encode(), owner)
    control.send(order._replace(address=connection.address))
    return connection
