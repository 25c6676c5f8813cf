"""The trainer's end of all its connections: one wait, one inbox."""

from __future__ import annotations

import contextlib
import select
import socket
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from vecenv.data.buffers import Table
from vecenv.transport.messages import Attach, Step
from vecenv.transport.stream import Stream, frame
from vecenv.transport.waiting import spin


class Connection(Protocol):
    """A line to one worker or supervisor. What arrives is put in the inbox, with the connection."""

    owner: Any

    def send(self, message: Any) -> None: ...

    def drain(self) -> None:
        """Read all that a dead peer left."""

    def close(self) -> None: ...


class Poller:
    """Waits on local sockets. A connection that ends gets `None` as its last message."""

    def __init__(self) -> None:
        self.inbox: deque[tuple[Connection, Any]] = deque()
        self.backlogged: set[StreamConnection] = set()
        self._readers: dict[Any, Callable[[], Any]] = {}
        self._system_poller = self._make_poller()

    @property
    def poll(self) -> Callable[[int], Any]:
        return self._system_poller.poll

    def _make_poller(self) -> Any:
        return select.epoll()

    def _sleep(self, seconds: float) -> Any:
        return self._system_poller.poll(seconds)

    def watch(self, source: Any, read: Callable[[], Any]) -> None:
        self._readers[source] = read
        self._system_poller.register(source, 1)  # "readable", to epoll and to ZeroMQ

    def forget(self, source: Any) -> None:
        if self._readers.pop(source, None) is not None:
            self._system_poller.unregister(source)

    def wait(self, seconds: float, spinning: float = 0.0) -> Any:
        """Sources with something to read. This changes nothing, so it is safe to interrupt."""
        return spin(self._system_poller.poll, spinning) or self._sleep(
            min(seconds, 0.001) if self.backlogged else seconds
        )

    def read(self, ready: Any) -> None:
        for source, _ in ready:
            self._readers[source]()
        if self.backlogged:
            for connection in self.backlogged:
                connection.stream.flush()
            self.backlogged = {connection for connection in self.backlogged if connection.stream.backlog}

    def close(self) -> None:
        self._readers.clear()
        self.inbox.clear()
        self._system_poller.close()


class StreamConnection:
    """A connection over a socket pair."""

    def __init__(self, poller: Poller, sock: socket.socket, owner: Any) -> None:
        self.owner = owner
        self.stream = Stream(sock, blocking=False)
        self._poller, self._fd = poller, sock.fileno()
        self._frames: list[tuple[Any, bytes]] = [(None, b"")] * 2
        poller.watch(self._fd, self._read)

    def send(self, message: Any, fd: int | None = None) -> None:
        if type(message) is Step:
            # In a training loop the same two commands take turns.
            known, data = self._frames[message.bank]
            if known is not message:
                data = frame(message)
                self._frames[message.bank] = message, data
            self.stream.send_frame(data)
        elif type(message) is Attach and isinstance(message.table, Table):
            self.stream.send(Attach(message.columns), message.table.fd)
        else:
            self.stream.send(message, fd)
        if self.stream.backlog:
            self._poller.backlogged.add(self)

    def _read(self) -> bool:
        try:
            for message in self.stream.read():
                self._poller.inbox.append((self, message))
        except BlockingIOError:
            return False
        except EOFError:
            self._unwatch()
            self._poller.inbox.append((self, None))
            return False
        return True

    def drain(self) -> None:
        while self._fd >= 0 and self._read():
            pass

    def _unwatch(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._poller.forget(self._fd)
        self._fd = -1

    def close(self) -> None:
        self._unwatch()
        self._poller.backlogged.discard(self)
        self.stream.close()
