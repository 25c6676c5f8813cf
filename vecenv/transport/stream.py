"""Messages, and descriptors with them, over a connected local socket."""

from __future__ import annotations

import array
import contextlib
import os
import socket
import struct
from collections import deque
from collections.abc import Sequence
from typing import Any

from vecenv.transport.messages import decode, encode

_HEADER = struct.Struct("<Q")
_CHUNK = 1 << 16
# The caller may have SIGPIPE at its default, which kills.
_QUIETLY = getattr(socket, "MSG_NOSIGNAL", 0)


class Stream:
    """One end of a socket pair. A non-blocking end never waits: it keeps a backlog for `flush`."""

    def __init__(self, sock: socket.socket, *, blocking: bool, takes_fds: bool = False) -> None:
        sock.setblocking(blocking)
        sock.set_inheritable(False)
        self.sock = sock
        self.fds: deque[int] = deque()
        self.backlog: deque[tuple[memoryview, list[int]]] = deque()
        self.partial = bytearray()  # the start of a message that is still arriving
        self._fd_space = socket.CMSG_SPACE(64) if takes_fds else 0

    def send(self, message: tuple[Any, ...], fds: Sequence[int] = ()) -> None:
        """Sending to a peer that is gone is no error: `read` reports that."""
        data = encode(message)
        self.backlog.append((memoryview(_HEADER.pack(len(data)) + data), [os.dup(fd) for fd in fds]))
        self.flush()

    def wake(self) -> None:
        """Make the peer's end readable, with an empty frame. It goes whole or not at all, and keeps no state."""
        if not self.backlog:
            try:  # noqa: SIM105
                self.sock.send(bytes(_HEADER.size), _QUIETLY)
            except (BlockingIOError, ConnectionError):  # it has enough to read, or is gone
                pass

    def flush(self) -> None:
        while self.backlog:
            data, fds = self.backlog[0]
            try:
                if fds:
                    rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))
                    sent = self.sock.sendmsg([data], [rights], _QUIETLY)
                else:
                    sent = self.sock.send(data, _QUIETLY)
            except BlockingIOError:
                return
            except ConnectionError:
                self._drop_backlog()
                return
            self.backlog.popleft()
            for fd in fds:
                os.close(fd)
            if sent < len(data):
                self.backlog.appendleft((data[sent:], []))

    def read(self) -> list[Any]:
        """The messages that one read completes. Raises `BlockingIOError`, or at the end `EOFError`."""
        try:
            if self._fd_space:
                data, rights, _, _ = self.sock.recvmsg(_CHUNK, self._fd_space, socket.MSG_CMSG_CLOEXEC)
                for _, _, fds in rights:
                    self.fds.extend(array.array("i", fds))
            else:
                data = self.sock.recv(_CHUNK)
        except ConnectionError:
            raise EOFError from None
        if not data:
            raise EOFError
        buffer = self.partial
        messages = []
        buffer += data
        while len(buffer) >= _HEADER.size:
            end = _HEADER.size + _HEADER.unpack_from(buffer)[0]
            if len(buffer) < end:
                break
            if end > _HEADER.size:
                messages.append(decode(buffer[_HEADER.size : end]))
            del buffer[:end]
        return messages

    def close(self) -> None:
        self._drop_backlog()
        # A fork of this process may hold a copy of the socket, which would keep it open.
        with contextlib.suppress(OSError):
            self.sock.shutdown(socket.SHUT_RDWR)
        self.sock.close()

    def _drop_backlog(self) -> None:
        while self.backlog:
            for fd in self.backlog.pop()[1]:
                os.close(fd)
