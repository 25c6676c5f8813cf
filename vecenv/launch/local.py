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
from vecenv.supervisor.boot import Charter
from vecenv.supervisor.handle import SupervisorProcess
from vecenv.system.process import describe_exit
from vecenv.transport import heartbeat as pulse
from vecenv.transport import messages as m
from vecenv.transport.poller import Hub, Link, StreamLink
from vecenv.worker.loop import Worker as WorkerLoop


class Node(abc.ABC):
    """One machine's supervisor."""

    link: Link
    patience = 20.0  # seconds of silence after which it counts as lost

    def __init__(self, host: str) -> None:
        self.host = host
        self.booted = self.lost = self.pinged = False
        self.silence = 0.0

    @abc.abstractmethod
    def launch(self, order: m.Launch, worker: Worker) -> Link: ...

    @abc.abstractmethod
    def finish(self, patience: float) -> str:
        """Let go of it, and see that its workers end. Returns what became of it."""


class Site(abc.ABC):
    hub: Hub

    @abc.abstractmethod
    def place(self, worker: Worker) -> Node | None:
        """The node to launch on, or `None` if there is none yet. Raises once there is no hope."""

    def close(self) -> None:
        self.hub.close()


def charter(settings: Settings) -> Charter:
    path = [entry for entry in sys.path if isinstance(entry, str)]
    # An import hook may have found vecenv, and a fresh interpreter need not have that hook.
    home = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    path += [home] * (home not in path)
    options = settings.timeouts, settings.memory, settings.log_dir
    return Charter(str(os.getpid()), settings.title, *options, path, os.getcwd())


def launch_over_zeromq(hub: Any, control: Link, order: m.Launch, worker: Worker) -> Link:
    from vecenv.transport.zeromq import ZmqLink

    link = ZmqLink(hub, f"worker-{order.launch}".encode(), worker)
    control.send(order._replace(address=link.address))
    return link


class LocalNode(Node):
    link: StreamLink

    def __init__(self, site: LocalSite) -> None:
        super().__init__(socket.gethostname())
        self._site = site
        self._process = SupervisorProcess(site.charter, site.environ)
        self.link = StreamLink(site.hub, self._process.control, self)

    def launch(self, order: m.Launch, worker: Worker) -> Link:
        if self._site.zeromq:
            return launch_over_zeromq(self._site.hub, self.link, order, worker)
        ours, theirs = socket.socketpair()
        with theirs:
            self.link.send(order, theirs.fileno())
        # Each descriptor that waits in the backlog counts against the limit.
        deadline = time.monotonic() + 2.0
        while len(self.link.stream.backlog) > 8 and time.monotonic() < deadline:
            time.sleep(0.001)
            self.link.stream.flush()
        return StreamLink(self._site.hub, ours, worker)

    def finish(self, patience: float) -> str:
        self.link.close()
        return f"its supervisor {describe_exit(self._process.finish(patience))}"


class LocalSite(Site):
    def __init__(self, settings: Settings) -> None:
        self.zeromq = settings.zeromq
        # A replacement supervisor must find the world as the first one did.
        self.charter, self.environ = charter(settings), dict(os.environ)
        self._node: LocalNode | None = None
        if self.zeromq:
            from vecenv.transport.zeromq import ZmqHub

            self.hub = ZmqHub("127.0.0.1")
        else:
            self.hub = Hub()

    def place(self, worker: Worker) -> Node:
        if self._node is None or self._node.lost:
            self._node = LocalNode(self)
        return self._node


class _InlineHub(Hub):
    def _make_poller(self) -> Any:
        return None

    def wait(self, seconds: float, spinning: float = 0.0) -> Any:
        if not self.inbox:
            time.sleep(seconds)
        return ()

    def close(self) -> None:
        self.inbox.clear()


class _InlineLink:
    """Has its peer obey at once."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.obey: Any = None

    def send(self, message: Any) -> None:
        self.obey(message)

    def drain(self) -> None:
        """Replies go straight to the inbox."""

    def close(self) -> None:
        self.obey(m.Close())


class InlineSite(Site, Node):
    """For `num_workers=0`: the same worker loop, with no process and so no supervisor."""

    def __init__(self) -> None:
        Node.__init__(self, socket.gethostname())
        self.hub = _InlineHub()
        self.link = link = _InlineLink(self)
        link.obey = self._stand_in

    def place(self, worker: Worker) -> Node:
        self.lost = False
        return self

    def launch(self, order: m.Launch, worker: Worker) -> Link:
        link, inbox = _InlineLink(worker), self.hub.inbox
        link.obey = WorkerLoop(
            lambda reply: inbox.append((link, reply)), pulse.attach(None), own_process=False
        ).obey
        worker.pid = os.getpid()
        return link

    def _stand_in(self, message: Any) -> None:
        answers = {
            m.Ping: m.Pong(),
            m.Settle: m.Inspected(),
            m.Inspect: m.Inspected(),
            m.Survey: m.Surveyed({}, {}, 0, None),
            m.Stop: None,
        }
        if type(message) in answers:
            self.hub.inbox.append((self.link, answers[type(message)]))

    def finish(self, patience: float) -> str:
        return "it was interrupted"


def open_site(settings: Settings) -> Site:
    if settings.inline:
        return InlineSite()
    if settings.cluster is None:
        return LocalSite(settings)
    from vecenv.launch.ray import RaySite

    return RaySite(settings, settings.cluster)
