"""Where workers run: under a supervisor on this machine, or in this very process."""

from __future__ import annotations

import abc
import os
import socket
import sys
import time
from typing import Any

from vecenv.pool.members import Worker
from vecenv.settings import Settings
from vecenv.supervisor.boot import SupervisorConfig
from vecenv.supervisor.handle import SupervisorProcess
from vecenv.system.process import describe_exit
from vecenv.transport import heartbeat
from vecenv.transport import messages as m
from vecenv.transport.poller import Connection, Poller, StreamConnection
from vecenv.worker.loop import Worker as WorkerLoop


class Node(abc.ABC):
    """One machine's supervisor."""

    connection: Connection
    silence_timeout = 20.0  # seconds of silence after which it counts as lost

    def __init__(self, host: str) -> None:
        self.host = host
        self.booted = self.lost = self.pinged = False
        self.silence = 0.0

    @abc.abstractmethod
    def launch(self, order: m.Launch, worker: Worker) -> Connection: ...

    @abc.abstractmethod
    def finish(self, timeout: float) -> str:
        """Let go of it, and see that its workers end. Returns what became of it."""


class Launcher(abc.ABC):
    poller: Poller

    @abc.abstractmethod
    def place(self, worker: Worker) -> Node | None:
        """The node to launch on, or `None` if there is none yet. Raises once there is no hope."""

    def close(self) -> None:
        self.poller.close()


def supervisor_config(settings: Settings) -> SupervisorConfig:
    path = [entry for entry in sys.path if isinstance(entry, str)]
    # An import hook may have found vecenv, and a fresh interpreter need not have that hook.
    home = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    path += [home] * (home not in path)
    options = settings.timeouts, settings.memory, settings.log_dir
    return SupervisorConfig(str(os.getpid()), settings.title, *options, path, os.getcwd())


def launch_over_zeromq(poller: Any, control: Connection, order: m.Launch, worker: Worker) -> Connection:
    from vecenv.transport.zeromq import ZmqConnection

    connection = ZmqConnection(poller, f"worker-{order.launch}".encode(), worker)
    control.send(order._replace(address=connection.address))
    return connection


class LocalNode(Node):
    connection: StreamConnection

    def __init__(self, launcher: LocalLauncher) -> None:
        super().__init__(socket.gethostname())
        self._launcher = launcher
        self._process = SupervisorProcess(launcher.config, launcher.environ)
        self.connection = StreamConnection(launcher.poller, self._process.control, self)

    def launch(self, order: m.Launch, worker: Worker) -> Connection:
        if self._launcher.zeromq:
            return launch_over_zeromq(self._launcher.poller, self.connection, order, worker)
        ours, theirs = socket.socketpair()
        with theirs:
            self.connection.send(order, theirs.fileno())
        # Each descriptor that waits in the backlog counts against the limit.
        deadline = time.monotonic() + 2.0
        while len(self.connection.stream.backlog) > 8 and time.monotonic() < deadline:
            time.sleep(0.001)
            self.connection.stream.flush()
        return StreamConnection(self._launcher.poller, ours, worker)

    def finish(self, timeout: float) -> str:
        self.connection.close()
        return f"its supervisor {describe_exit(self._process.finish(timeout))}"


class LocalLauncher(Launcher):
    def __init__(self, settings: Settings) -> None:
        self.zeromq = settings.zeromq
        # A replacement supervisor must find the world as the first one did.
        self.config, self.environ = supervisor_config(settings), dict(os.environ)
        self._node: LocalNode | None = None
        if self.zeromq:
            from vecenv.transport.zeromq import ZmqPoller

            self.poller = ZmqPoller("127.0.0.1")
        else:
            self.poller = Poller()

    def place(self, worker: Worker) -> Node:
        if self._node is None or self._node.lost:
            self._node = LocalNode(self)
        return self._node


class _InlinePoller(Poller):
    def _make_poller(self) -> Any:
        return None

    def wait(self, seconds: float, spinning: float = 0.0) -> Any:
        if not self.inbox:
            time.sleep(seconds)
        return ()

    def close(self) -> None:
        self.inbox.clear()


class _InlineConnection:
    """Has its peer handle at once."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.handle: Any = None

    def send(self, message: Any) -> None:
        self.handle(message)

    def drain(self) -> None:
        """Replies go straight to the inbox."""

    def close(self) -> None:
        self.handle(m.Close())


class InlineLauncher(Launcher, Node):
    """For `num_workers=0`: the same worker loop, with no process and so no supervisor."""

    def __init__(self) -> None:
        Node.__init__(self, socket.gethostname())
        self.poller = _InlinePoller()
        self.connection = connection = _InlineConnection(self)
        connection.handle = self._stand_in

    def place(self, worker: Worker) -> Node:
        self.lost = False
        return self

    def launch(self, order: m.Launch, worker: Worker) -> Connection:
        connection, inbox = _InlineConnection(worker), self.poller.inbox
        connection.handle = WorkerLoop(
            lambda reply: inbox.append((connection, reply)), heartbeat.attach(None), own_process=False
        ).handle
        worker.pid = os.getpid()
        return connection

    def _stand_in(self, message: Any) -> None:
        answers = {
            m.Ping: m.Pong(),
            m.Settle: m.Inspected(),
            m.Inspect: m.Inspected(),
            m.Survey: m.Surveyed({}, {}, 0, None),
            m.Stop: None,
        }
        if type(message) in answers:
            self.poller.inbox.append((self.connection, answers[type(message)]))

    def finish(self, timeout: float) -> str:
        return "it was interrupted"


def open_launcher(settings: Settings) -> Launcher:
    if settings.inline:
        return InlineLauncher()
    if settings.cluster is None:
        return LocalLauncher(settings)
    from vecenv.launch.ray import RayLauncher

    return RayLauncher(settings, settings.cluster)
