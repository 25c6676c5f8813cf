"""For `num_workers=0`: the same worker loop in the caller's process, and so with no supervisor."""

from __future__ import annotations

import os
import socket
import time
from typing import Any

from vecenv.launch.base import Launcher, Node
from vecenv.transport import heartbeat
from vecenv.transport import messages as m
from vecenv.transport.poller import Connection, Poller
from vecenv.worker.loop import WorkerLoop

_ANSWERS = {
    m.Ping: m.Pong(),
    m.Settle: m.Inspected(),
    m.Inspect: m.Inspected(),
    m.Survey: m.Surveyed({}, {}, 0, None),
    m.Stop: None,
}


class _InlinePoller(Poller):
    """Has only an inbox, and nothing to wait on."""

    def _make_poller(self) -> Any:
        return None

    def wait(self, seconds: float) -> list[Any]:
        if seconds and not self.inbox:
            time.sleep(seconds)
        return []

    def close(self) -> None:
        self.inbox.clear()


class _WorkerConnection(Connection):
    """Its worker handles each message at once."""

    def __init__(self, poller: Poller, owner: Any, num_envs: int) -> None:
        self.owner = owner
        self._worker = WorkerLoop(
            lambda reply: poller.inbox.append((self, reply)), heartbeat.unwatched(num_envs), own_process=False
        )

    def send(self, message: m.InOrder, shared: Any = None) -> None:
        self._worker.handle(message.message if shared is None else message.message._replace(shared=shared))

    def close(self) -> None:
        self._worker.handle(m.Close())


class _SupervisorConnection(Connection):
    """Answers as a supervisor with nothing to report."""

    def __init__(self, poller: Poller, owner: Any) -> None:
        self.owner = owner
        self._inbox = poller.inbox

    def send(self, message: Any, shared: Any = None) -> None:
        if type(message) in _ANSWERS:
            self._inbox.append((self, _ANSWERS[type(message)]))

    def close(self) -> None:
        """There is nothing to let go of."""


class InlineLauncher(Launcher, Node):
    """The caller's process, as a launcher and as its one node."""

    def __init__(self) -> None:
        Node.__init__(self, socket.gethostname())
        self.poller = _InlinePoller()
        self.connection = _SupervisorConnection(self.poller, self)

    def place(self, worker: int) -> Node:
        return self

    def launch(self, order: m.Launch, owner: Any) -> Connection:
        self.poller.inbox.append((self.connection, m.Started(order.launch, os.getpid())))
        return _WorkerConnection(self.poller, owner, len(order.env_ids))

    def finish(self, timeout: float) -> str:
        return "it was closed"
