"""Workers under a supervisor on this machine."""

from __future__ import annotations

import os
import socket
import time
from typing import Any

from vecenv.launch.base import Launcher, Node, launch_over_zeromq, supervisor_config
from vecenv.settings import Settings
from vecenv.supervisor.handle import SupervisorProcess
from vecenv.system.process import describe_exit
from vecenv.transport import messages as m
from vecenv.transport.poller import Connection, Poller, StreamConnection


class LocalNode(Node):
    """The supervisor of this machine."""

    connection: StreamConnection

    def __init__(self, launcher: LocalLauncher) -> None:
        super().__init__(socket.gethostname())
        self._launcher = launcher
        self._process = SupervisorProcess(launcher.config, launcher.environ)
        self.connection = StreamConnection(launcher.poller, self._process.control, self)

    def launch(self, order: m.Launch, owner: Any) -> Connection:
        if self._launcher.zeromq:
            return launch_over_zeromq(self._launcher.poller, self.connection, order, owner)
        ours, theirs = socket.socketpair()
        with theirs:
            self.connection.send_descriptors(order, [theirs.fileno()])
        # Each descriptor that waits in the backlog counts against the limit.
        deadline = time.monotonic() + 2.0
        while len(self.connection.stream.backlog) > 8 and time.monotonic() < deadline:
            time.sleep(0.001)
            self.connection.stream.flush()
        return StreamConnection(self._launcher.poller, ours, owner)

    def finish(self, timeout: float) -> str:
        self.connection.close()
        return f"its supervisor {describe_exit(self._process.finish(timeout))}"


class LocalLauncher(Launcher):
    """Places every worker on this machine."""

    def __init__(self, settings: Settings) -> None:
        self.zeromq = settings.zeromq
        # A replacement supervisor must find the world as the first one did.
        self.config = supervisor_config(settings)
        self.environ = dict(os.environ)
        self._node: LocalNode | None = None
        if self.zeromq:
            from vecenv.transport.zeromq import ZmqPoller

            self.poller = ZmqPoller("127.0.0.1")
        else:
            self.poller = Poller()

    def place(self, worker: int) -> Node:
        if self._node is None or self._node.lost:
            self._node = LocalNode(self)
        return self._node
