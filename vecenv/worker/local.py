"""Serving a trainer on this machine: commands over a socket, and usual steps through the mailbox."""

from __future__ import annotations

import itertools
import select
import socket
from collections.abc import Callable
from typing import Any

from vecenv.data.buffers import Table
from vecenv.system.trees import system
from vecenv.transport import mailbox
from vecenv.transport.messages import Attach, Close, Collect, Setup, Step
from vecenv.transport.stream import Stream
from vecenv.transport.waiting import spin
from vecenv.worker.loop import Worker
from vecenv.worker.routine import Routine

_SEAT_CHECK = 4  # commands


class LocalServer:
    _setup: Setup
    _routine: Routine

    def __init__(self, fd: int, heartbeat: memoryview) -> None:
        self._stream = Stream(socket.socket(fileno=fd), blocking=True, takes_fds=True)
        poller = select.poll()
        poller.register(fd, select.POLLIN)
        self._poll = poller.poll
        self._worker = Worker(self._stream.send, heartbeat, own_process=True)
        self._go_home: Callable[[], None] = lambda: None
        self._listening = False

    def run(self) -> None:
        worker, turns = self._worker, itertools.cycle(range(_SEAT_CHECK))
        while not worker.closed:
            if self._listening:
                self._routine.listen(self._poll, self._go_home)
            for command in self._receive(0.0 if self._listening else worker.spin):
                self._handle(command)
            if worker.spin and not next(turns):
                self._go_home()

    def _receive(self, spinning: float) -> list[Any]:
        self._listening = False
        # A blocking read would also wake each time the trainer takes a reply.
        if not spin(self._poll, spinning):
            self._poll()
        try:
            return self._stream.read()
        except EOFError:
            return [Close()]

    def _handle(self, command: Any) -> None:
        kind = type(command)
        whole = kind is Step and not (command.env_ids or command.objects)
        self._listening = whole and bool(command.spin) and mailbox.USABLE
        if self._listening:
            self._routine.begin(command)
        elif kind is Collect:
            self._routine.collect()
            return
        elif kind is Attach:
            table = Table(command.columns, self._setup.num_envs, self._stream.fds.popleft())
            command = Attach(command.columns, table)
            self._routine = Routine(self._worker, self._stream.send, table, self._setup.env_ids)
        elif kind is Setup:
            self._setup = command
            if command.seat is not None:
                self._go_home = system.core_returner(command.seat)
        self._worker.handle(command)
