"""The trainer's end of all its connections: one wait, one inbox."""

from __future__ import annotations

import abc
import contextlib
import select
import socket
from collections import deque
from collections.abc import Callable
from typing import Any

from vecenv.transport.stream import Stream

_READABLE = 1  # to epoll and to ZeroMQ


class Connection(abc.ABC):
    """A line to one worker or supervisor. What arrives is put in the inbox, with the connection."""

    owner: Any
    moved = False  # set whenever bytes pass

    @abc.abstractmethod
    def send(self, message: Any, shared: Any = None) -> None:
        """`shared` has `descriptors`, and goes along if the peer can use it."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def wake(self) -> None:  # noqa: B027
        """Have a worker that sleeps look at its commands."""

    def drain(self) -> None:  # noqa: B027
        """Read all that a dead peer left. A reply that is still on a network counts as never sent."""


class Poller:
    """Waits on local sockets. A connection that ends gets `None` as its last message."""

    WRITABLE = 4

    def __init__(self) -> None:
        self.inbox: deque[tuple[Connection, Any]] = deque()
        self._handlers: dict[Any, Callable[[], bool | None]] = {}
        self._system_poller = self._make_poller()

    def _make_poller(self) -> Any:
        return select.epoll()

    def _poll(self, seconds: float) -> list[tuple[Any, int]]:
        return self._system_poller.poll(seconds)

    def watch(self, source: Any, handler: Callable[[], bool | None]) -> None:
        """`handler` returns whether it has stopped in the middle of a message."""
        self._handlers[source] = handler
        self._system_poller.register(source, _READABLE)

    def watch_wakeup(self, fd: int) -> None:
        """Each write to it ends one wait, with no need to read it."""
        self._system_poller.register(fd, select.EPOLLIN | select.EPOLLET)

    def want_to_write(self, source: Any, wanted: bool) -> None:
        self._system_poller.modify(source, _READABLE | self.WRITABLE if wanted else _READABLE)

    def forget(self, source: Any) -> None:
        if self._handlers.pop(source, None) is not None:
            with contextlib.suppress(OSError, ValueError):  # the caller may have closed it
                self._system_poller.unregister(source)

    def wait(self, seconds: float) -> list[Any]:
        """The sources that are ready. This takes nothing from them, so it is safe to interrupt."""
        ready = self._poll(seconds)
        return ready and [source for source, _ in ready if source in self._handlers]

    def serve(self, ready: list[Any]) -> bool:
        """Read and write what can be. Returns whether a message is partly through."""
        return any([self._handlers[source]() for source in ready])  # noqa: C419

    def close(self) -> None:
        self._handlers.clear()
        self.inbox.clear()
        self._system_poller.close()


class StreamConnection(Connection):
    """A connection over a socket pair."""

    def __init__(self, poller: Poller, sock: socket.socket, owner: Any) -> None:
        self.owner = owner
        self.stream = Stream(sock, blocking=False)
        self._poller = poller
        self._fd = sock.fileno()
        self._writing = False
        poller.watch(self._fd, self._serve)

    def send(self, message: Any, shared: Any = None) -> None:
        self.send_descriptors(message, [] if shared is None else shared.descriptors)

    def send_descriptors(self, message: Any, fds: list[int]) -> None:
        self.stream.send(message, fds)
        self._follow_backlog()

    def wake(self) -> None:
        self.stream.wake()

    def _follow_backlog(self) -> None:
        if self._writing != bool(self.stream.backlog) and self._fd >= 0:
            self._writing = not self._writing
            self._poller.want_to_write(self._fd, self._writing)

    def _serve(self) -> bool:
        self.moved = True
        self.stream.flush()
        self._follow_backlog()
        self._read()
        return bool(self.stream.partial or self.stream.backlog)

    def _read(self) -> bool:
        try:
            for message in self.stream.read():
                self._poller.inbox.append((self, message))
        except BlockingIOError:
            return False
        except EOFError:
            self._poller.forget(self._fd)
            self._fd = -1
            self._poller.inbox.append((self, None))
            return False
        return True

    def drain(self) -> None:
        while self._fd >= 0 and self._read():
            pass

    def close(self) -> None:
        self._poller.forget(self._fd)
        self._fd = -1
        self.stream.close()
