"""A worker process, from its first line to its exit."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import functools
import itertools
import os
import select
import socket
import sys
import traceback
from typing import Any, NoReturn

from vecenv.supervisor.trees import system
from vecenv.transport import pulse
from vecenv.transport.messages import Attach, Close, Phase, Setup
from vecenv.transport.stream import Stream
from vecenv.transport.waiting import spin
from vecenv.worker.loop import Worker

_SEAT_CHECK = 4  # steps


class _SocketChannel:
    def __init__(self, fd: int) -> None:
        self._stream = Stream(socket.socket(fileno=fd), blocking=True, takes_fds=True)
        self.send, self.fds = self._stream.send, self._stream.fds
        poller = select.poll()
        poller.register(fd, select.POLLIN)
        self._poll = poller.poll

    def receive(self, spinning: float) -> list[Any]:
        # A blocking read would also wake each time the trainer takes a reply.
        if not spin(self._poll, spinning):
            self._poll()
        try:
            return self._stream.read()
        except EOFError:
            return [Close()]


def main(pulse_path: str, link: Any) -> NoReturn:
    """`link` is a socket's descriptor or a ZeroMQ address."""
    code = 0
    try:
        _serve(pulse_path, link)
    except SystemExit as request:
        code = request.code if isinstance(request.code, int) else int(request.code is not None)
        traceback.print_exc()
    except BaseException:
        code = 1
        traceback.print_exc()
    finally:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        # Not sys.exit: a fork must not unwind into the supervisor, nor wait for an env's threads.
        os._exit(code & 0xFF)


def _serve(pulse_path: str, link: Any) -> None:
    system.prefer_as_oom_victim()
    # Line by line, so that a crash leaves its last words. A fork's streams were made for other files.
    sys.stdout, sys.stderr = (os.fdopen(fd, "w", 1, errors="replace", closefd=False) for fd in (1, 2))
    beat = pulse.attach(pulse_path)
    stacks = os.open(pulse_path, os.O_WRONLY)
    os.lseek(stacks, pulse.SIZE, os.SEEK_SET)
    faulthandler.enable(stacks)
    if system.STACK_SIGNAL is not None:
        # Written in C, so it works while C code holds the GIL.
        faulthandler.register(system.STACK_SIGNAL, stacks)
    channel: Any
    if isinstance(link, int):
        channel = _SocketChannel(link)
    else:
        from vecenv.transport.zeromq import ZmqChannel

        channel = ZmqChannel(link)
    worker = Worker(channel.send, beat, own_process=True)
    if not isinstance(link, int):  # ZeroMQ sends from a thread, which a crash may never let run
        worker.leave_will = functools.partial(pulse.write_will, pulse_path, beat)
    beat[pulse.TOKEN] = 0
    go_home, turns = None, itertools.cycle(range(_SEAT_CHECK))
    while not worker.closed:
        for command in channel.receive(worker.spin):
            if type(command) is Attach and channel.fds:
                command = Attach(command.columns, channel.fds.popleft())
            elif type(command) is Setup and command.seat is not None:
                go_home = system.seat_keeper(command.seat)
            worker.obey(command)
        if go_home and worker.spin and not next(turns):
            go_home()
    beat[pulse.TOKEN] += Phase.CLOSE * pulse.PHASE_UNIT + pulse.NO_ENV
    atexit._run_exitfuncs()
