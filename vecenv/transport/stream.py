"""Messages, and descriptors with them, over a connected local socket."""

from __future__ import annotations

import array
import contextlib
import os
import socket
import struct
from collections import deque
from typing import Any

from vecenv.transport.messages import Step, decode, encode

_HEADER = struct.Struct("<Q")
_CHUNK = 1 << 18
# The caller may have SIGPIPE at its default, which kills.
_QUIETLY = getattr(socket, "MSG_NOSIGNAL", 0)


def frame(message: tuple[Any, ...]) -> bytes:
    data = encode(message)
    return _HEADER.pack(len(data)) + data


class Stream:
    """One end of a socket pair. A non-blocking end never waits: it keeps a backlog for `flush`."""

    def __init__(self, sock: socket.socket, *, blocking: bool, takes_fds: bool = False) -> None:
        sock.setblocking(blocking)
        sock.set_inheritable(False)
        self.sock = sock
        self.fds: deque[int] = deque()
        self.backlog: deque[tuple[memoryview, int | None]] = deque()
        self._fd_space = socket.CMSG_SPACE(64) if takes_fds else 0
        self._partial = bytearray()
        self._known: dict[bytes, list[Any]] = {}
        self._first_chunk = 448 if blocking else 8192  # a command fits Python's small-object allocator

    def send(self, message: tuple[Any, ...], fd: int | None = None) -> None:
        self.send_frame(frame(message), fd)

    def send_frame(self, data: bytes, fd: int | None = None) -> None:
        """Sending to a peer that is gone is no error: `read` reports that."""
        sent = 0
        if fd is None and not self.backlog:
            try:
                sent = self.sock.send(data, _QUIETLY)
            except BlockingIOError:
                pass
            except ConnectionError:
                return
            if sent == len(data):
                return
        self.backlog.append((memoryview(data)[sent:], None if fd is None else os.dup(fd)))
        self.flush()

    def flush(self) -> None:
        while self.backlog:
            data, fd = self.backlog[0]
            try:
                if fd is None:
                    sent = self.sock.send(data, _QUIETLY)
                else:
                    rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [fd]))
                    sent = self.sock.sendmsg([data], [rights], _QUIETLY)
            except BlockingIOError:
                return
            except ConnectionError:
                self._drop_backlog()
                return
            self.backlog.popleft()
            if fd is not None:
                os.close(fd)
            if sent < len(data):
                self.backlog.appendleft((data[sent:], None))

    def read(self) -> list[Any]:
        """The messages that one read completes. Raises `BlockingIOError`, or at the end `EOFError`."""
        size = _CHUNK if self._partial else self._first_chunk
        try:
            if self._fd_space:
                data, rights, _, _ = self.sock.recvmsg(size, self._fd_space, socket.MSG_CMSG_CLOEXEC)
                for _, _, fds in rights:
                    self.fds.extend(array.array("i", fds))
            else:
                data = self.sock.recv(size)
        except ConnectionError:
            raise EOFError from None
        if not data:
            raise EOFError
        buffer = self._partial
        if not buffer and len(data) > 8 and _HEADER.unpack_from(data)[0] == len(data) - 8:
            messages = self._known.get(data) if self._fd_space else None
            if messages is None:
                messages = [decode(data[8:])]
                # A worker gets the same few steps again and again.
                if type(messages[0]) is Step and messages[0].objects is None and len(self._known) < 64:
                    self._known[data] = messages
            return messages
        buffer += data
        return self._complete_messages()

    def _complete_messages(self) -> list[Any]:
        buffer, messages = self._partial, []
        while len(buffer) >= 8 and len(buffer) >= (end := 8 + _HEADER.unpack_from(buffer)[0]):
            messages.append(decode(buffer[8:end]))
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
            _, fd = self.backlog.pop()
            if fd is not None:
                os.close(fd)
