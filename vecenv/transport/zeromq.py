"""Connections over ZeroMQ: TCP, with CURVE keys that last for one run and prove both sides."""

from __future__ import annotations

import contextlib
import hmac
import platform
import time
from dataclasses import dataclass, field
from typing import Any

import zmq
from zmq.utils import z85

from vecenv.transport.messages import Gone, Hello, decode, encode
from vecenv.transport.poller import Connection, Poller
from vecenv.transport.queues import give_way
from vecenv.version import __version__

_ZAP = "inproc://zeromq.zap.01"
# The trainer answers handshakes only while it waits for envs, which may be long after one began.
_HANDSHAKE_MS = 3_600_000
_LOOK_EVERY = 0.02  # seconds


def versions() -> str:
    """What must be the same on every machine, since code travels as pickles."""
    return f"vecenv {__version__} on Python {'.'.join(platform.python_version_tuple()[:2])}"


@dataclass(frozen=True)
class Address:
    """All that a peer needs to get in."""

    endpoint: str
    name: bytes
    server_key: bytes = field(repr=False)
    public_key: bytes = field(repr=False)
    secret_key: bytes = field(repr=False)


def _socket(context: zmq.Context, kind: int) -> zmq.Socket:
    sock = context.socket(kind)
    sock.linger = 0
    sock.sndhwm = sock.rcvhwm = 0  # never drop or block: the protocol bounds what is in flight
    sock.handshake_ivl = _HANDSHAKE_MS
    return sock


class ZmqPoller(Poller):
    """A poller that also listens on one TCP port."""

    WRITABLE = zmq.POLLOUT

    def __init__(self, host: str) -> None:
        super().__init__()
        self.connections: dict[bytes, ZmqConnection] = {}
        self._server_key, server_secret = zmq.curve_keypair()
        self._client_keys = zmq.curve_keypair()
        self._context = zmq.Context()
        # Bound first: without a handler, libzmq would let in any client key.
        self._authenticator = self._context.socket(zmq.REP)
        self._authenticator.bind(_ZAP)
        self.router = _socket(self._context, zmq.ROUTER)
        self.router.curve_server = True
        self.router.curve_secretkey = server_secret
        self.router.zap_domain = b"vecenv"
        self.router.ipv6 = ":" in host
        self.router.bind(f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*")
        self._endpoint = self.router.get_string(zmq.LAST_ENDPOINT)
        self.watch(self._authenticator, self._authenticate)
        self.watch(self.router, self._route)

    def _make_poller(self) -> Any:
        return zmq.Poller()

    def _poll(self, seconds: float) -> list[tuple[Any, int]]:
        return self._system_poller.poll(seconds * 1000)

    def address(self, name: bytes) -> Address:
        return Address(self._endpoint, name, self._server_key, *self._client_keys)

    def _authenticate(self) -> None:
        version, request, _, _, _, mechanism, *credentials = self._authenticator.recv_multipart()
        known = mechanism == b"CURVE" and hmac.compare_digest(
            credentials[0], z85.decode(self._client_keys[0])
        )
        self._authenticator.send_multipart([version, request, b"200" if known else b"400", b"", b"", b""])

    def _route(self) -> None:
        try:
            name = self.router.recv(1)  # NOBLOCK, as a plain int: the enum is slow
        except zmq.Again:
            return
        data = self.router.recv()
        # A name is never used twice, so late words from a peer that was given up find no connection.
        if (connection := self.connections.get(name)) is not None:
            connection.arrived(decode(data))

    def close(self) -> None:
        self._handlers.clear()
        self.inbox.clear()
        self._context.destroy(linger=0)


class ZmqConnection(Connection):
    """The trainer's end of a connection to a peer that has yet to connect."""

    def __init__(self, poller: ZmqPoller, name: bytes, owner: Any) -> None:
        self.owner = owner
        self.said_goodbye = False
        self.address = poller.address(name)
        self._poller = poller
        self._early: list[Any] | None = []
        poller.connections[name] = self

    def send(self, message: Any, shared: Any = None) -> None:
        if self._early is not None:
            self._early.append(message)
        else:
            self._poller.router.send(self.address.name, 2)  # SNDMORE
            self._poller.router.send(encode(message))

    def arrived(self, message: Any) -> None:
        if type(message) is Hello:
            early, self._early = self._early or [], None
            for waiting in early:
                self.send(waiting)
        elif type(message) is Gone:
            self.said_goodbye = True
            self._poller.inbox.append((self, None))
        else:
            self._poller.inbox.append((self, message))

    def close(self) -> None:
        self._poller.connections.pop(self.address.name, None)


class ZmqChannel:
    """A worker's or a remote node's end."""

    def __init__(self, address: Address, *, monitored: bool = False) -> None:
        self._context = zmq.Context()
        self.sock = sock = _socket(self._context, zmq.DEALER)
        sock.routing_id = address.name
        sock.curve_serverkey = address.server_key
        sock.curve_publickey = address.public_key
        sock.curve_secretkey = address.secret_key
        sock.ipv6 = "[" in address.endpoint
        # A second connection could have lost messages, so there is none.
        sock.reconnect_ivl = -1
        if monitored:
            # The trainer's kernel answers these probes even while the trainer is stopped or busy.
            sock.tcp_keepalive = 1
            sock.tcp_keepalive_idle = 2
            sock.tcp_keepalive_intvl = 1
            sock.tcp_keepalive_cnt = 5
            sock.tcp_maxrt = sock.connect_timeout = 7000
            self.hangups = sock.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED)
        sock.connect(address.endpoint)
        self._poller = zmq.Poller()
        self._poller.register(sock, zmq.POLLIN)
        self._look_at = 0.0
        self.send(Hello())

    def send(self, message: Any) -> None:
        """After the trainer has hung up it goes nowhere. Until then there is always room for it."""
        with contextlib.suppress(zmq.Again):
            self.sock.send(encode(message), 1)  # NOBLOCK

    def has_mail(self) -> bool:
        """It may be asked at every step, so it looks only now and then."""
        now = time.perf_counter()
        if now < self._look_at:
            return False
        self._look_at = now + _LOOK_EVERY
        return self.is_readable()

    def is_readable(self) -> bool:
        return bool(self._poller.poll(0))

    @property
    def fd(self) -> int:
        """It shows only what has come since the last look, so ask `is_readable` before each wait."""
        return self.sock.fileno()

    def receive(self, spin: float = 0.0) -> Any:
        """The next message. Polls for `spin` seconds before it sleeps."""
        deadline = time.perf_counter() + spin
        while time.perf_counter() < deadline and not self._poller.poll(0):
            give_way()
        return decode(self.sock.recv())

    def close(self, linger: float = 0.0) -> None:
        self._context.destroy(linger=int(linger * 1000))
