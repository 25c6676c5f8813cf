"""The read-only status feed that `vecenv top` shows.

ZeroMQ starts threads, which a process that forks must not have. So the supervisor only listens on
the socket, and at the first connection forks a publisher to take it over.
"""

from __future__ import annotations

import contextlib
import json
import os
import selectors
import socket
import stat
import tempfile
from collections import Counter, deque
from pathlib import Path
from typing import Any, NoReturn

from vecenv.supervisor.boot import SupervisorConfig
from vecenv.supervisor.spawn import shed_supervisor
from vecenv.supervisor.watched import WatchedWorker
from vecenv.system.trees import system

FORMAT = 1
_EVERY = 0.5
_LINGER = 5.0  # seconds that a publisher waits for its first reader


def socket_folder() -> Path | None:
    """A folder that only this user can enter, or `None` if someone else has taken its name."""
    if not system.FORKS:
        return None
    folder = Path(os.environ.get("XDG_RUNTIME_DIR") or tempfile.gettempdir(), f"vecenv-{os.getuid()}")
    try:
        folder.mkdir(0o700, exist_ok=True)
        found = folder.lstat()
    except OSError:
        return None
    private = stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077
    return folder if private else None


def _socket_path(pool: str, supervisor: int) -> Path | None:
    folder = socket_folder()
    return None if folder is None else folder / f"{pool}-{supervisor}.sock"


def remove_socket(pool: str, supervisor: int) -> None:
    if (path := _socket_path(pool, supervisor)) is not None:
        path.unlink(missing_ok=True)


class Feed:
    """Publishes the workers' status while somebody watches."""

    def __init__(self, config: SupervisorConfig, selector: selectors.BaseSelector) -> None:
        self.pid: int | None = None
        self._config, self._selector = config, selector
        self._events: deque[dict[str, Any]] = deque(maxlen=20)
        self._launches: Counter[int] = Counter()
        self._steps: dict[int, int] = {}
        self._published_at = 0.0
        self._publisher: socket.socket | None = None
        self._listener: socket.socket | None = None
        if (path := _socket_path(config.pool, os.getpid())) is not None:
            listener = socket.socket(socket.AF_UNIX)
            with contextlib.suppress(OSError):  # a run goes on without its feed
                listener.bind(str(path))
                path.chmod(0o600)
                listener.listen()
                self._listener = listener
                selector.register(listener, selectors.EVENT_READ, self._start_publisher)

    def launched(self, worker: int) -> None:
        self._launches[worker] += 1

    def add_event(self, event: dict[str, Any]) -> None:
        self._events.append(event)

    def _start_publisher(self) -> None:
        assert self._listener is not None
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._selector.unregister(self._listener)
        with theirs, contextlib.suppress(OSError):
            self.pid = os.fork()
            if not self.pid:
                _publish(self._listener, theirs)
            ours.setblocking(False)
            self._publisher, self._steps = ours, {}

    def reaped(self, pid: int) -> None:
        if pid == self.pid and self._listener is not None and self._publisher is not None:
            self._publisher.close()
            self.pid = self._publisher = None
            self._selector.register(self._listener, selectors.EVENT_READ, self._start_publisher)

    def publish(self, workers: list[WatchedWorker], now: float) -> None:
        if self._publisher is None or now - self._published_at < _EVERY:
            return
        elapsed, self._published_at = now - self._published_at, now
        before, self._steps = self._steps, {worker.order.launch: worker.steps for worker in workers}
        if not before:  # rates need two readings
            return
        rows = [
            {
                "index": worker.order.worker,
                "pid": worker.pid,
                "envs": len(worker.order.env_ids),
                "state": worker.reading.phase.name.lower(),
                "seconds_in_state": round(worker.stalled, 1),
                "rate": max(0, self._steps[worker.order.launch] - before.get(worker.order.launch, 0))
                / elapsed,
                "memory": worker.meter.estimate(worker.pids, now),
                "restarts": self._launches[worker.order.worker] - 1,
            }
            for worker in sorted(workers, key=lambda worker: worker.order.worker)
        ]
        status: dict[str, Any] = {"format": FORMAT, "pool": self._config.pool, "env": self._config.title}
        status.update(workers=[row for row in rows if row["envs"]], spares=[r for r in rows if not r["envs"]])
        with contextlib.suppress(OSError):  # a slow publisher misses one
            self._publisher.send(json.dumps({**status, "events": list(self._events)}).encode())

    def close(self) -> None:
        remove_socket(self._config.pool, os.getpid())


def _publish(listener: socket.socket, source: socket.socket) -> NoReturn:
    """Pass statuses on until the last reader leaves."""
    try:
        path = listener.getsockname()
        shed_supervisor(keep=[listener.fileno(), source.fileno()])
        system.die_with_parent()
        import zmq

        out = zmq.Context().socket(zmq.XPUB)
        out.sndhwm, out.maxmsgsize = 4, 1024
        listener.setblocking(False)
        out.setsockopt(zmq.USE_FD, listener.fileno())
        out.bind(f"ipc://{path}")
        readers, idle = False, 0.0
        while idle < _LINGER and (status := source.recv(1 << 20)):
            while out.poll(0):
                readers = out.recv()[:1] == b"\1"
            out.send(status)
            idle = 0.0 if readers else idle + _EVERY
    finally:
        os._exit(0)
