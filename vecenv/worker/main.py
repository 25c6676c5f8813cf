"""A worker process, from its first line to its exit."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import functools
import gc
import io
import os
import sys
import threading
import traceback
from bdb import BdbQuit
from collections.abc import Callable
from typing import Any, NoReturn

from vecenv.system import signals
from vecenv.system.trees import system
from vecenv.transport import heartbeat
from vecenv.transport.messages import Phase
from vecenv.worker import surroundings
from vecenv.worker.local import LocalServer
from vecenv.worker.loop import WorkerLoop


def main(heartbeat_path: str, connection: Any) -> NoReturn:
    """`connection` is a socket's descriptor or a ZeroMQ address."""
    code = 0
    pid = os.getpid()
    try:
        _serve(heartbeat_path, connection)
    except SystemExit as request:
        code = request.code if isinstance(request.code, int) else int(request.code is not None)
        if os.getpid() == pid:
            traceback.print_exc()
    except BaseException:
        if os.getpid() == pid:  # else an env's fork has come back to our code, and just ends
            code = 1
            traceback.print_exc()
    finally:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        # Not sys.exit: a fork must not unwind into the supervisor.
        os._exit(code & 0xFF)


def _serve(heartbeat_path: str, connection: Any) -> None:
    system.prefer_as_oom_victim()
    # Line by line, so that a crash leaves its last words. A fork's streams were made for other files.
    sys.stdout, sys.stderr = (os.fdopen(fd, "w", 1, "utf-8", "replace", closefd=False) for fd in (1, 2))
    beat = heartbeat.attach(heartbeat_path)
    stacks = os.open(heartbeat_path, os.O_WRONLY | getattr(os, "O_BINARY", 0))
    os.lseek(stacks, beat.nbytes, os.SEEK_SET)
    signals.outlive_only_the_jobs(lambda: beat[heartbeat.JOB_SIGNALS])
    faulthandler.enable(stacks)
    if system.STACK_SIGNAL is not None:
        # Written in C, so it works while C code holds the GIL.
        faulthandler.register(system.STACK_SIGNAL, stacks)
        surroundings.watch = heartbeat_path, beat.itemsize * heartbeat.JOB_SIGNALS, system.STACK_SIGNAL
    _show_signals_sent(beat)
    if "PYTHONBREAKPOINT" not in os.environ:  # which may name a remote debugger
        sys.breakpointhook = _refuse_breakpoint
    if isinstance(connection, int):
        LocalServer(connection, beat).run()
    else:
        _serve_over_zeromq(connection, beat)
    beat[heartbeat.PHASE] = Phase.CLOSE
    _end_as_an_interpreter_does()


def _end_as_an_interpreter_does() -> None:
    vars(threading)["_shutdown"]()  # which waits for the threads that are no daemons
    atexit._run_exitfuncs()
    for value in gc.get_objects():
        if issubclass(type(value), io.IOBase):
            with contextlib.suppress(Exception):
                value.flush()


def _refuse_breakpoint(*_: Any, **__: Any) -> NoReturn:
    raise BdbQuit


def _show_signals_sent(beat: memoryview) -> None:
    """Nothing else tells the supervisor that a dead simulator was ended by its own env."""
    worker = os.getpid()

    def showing(send: Callable[[int, int], None], sign: int) -> Callable[[int, int], None]:
        @functools.wraps(send)
        def show(target: int, number: int, /) -> None:
            send(target, number)
            if number and os.getpid() == worker:
                beat[heartbeat.SIGNALLED] = sign * target

        return show

    if system.FORKS:
        os.kill, os.killpg = showing(os.kill, 1), showing(os.killpg, -1)


def _serve_over_zeromq(address: Any, beat: memoryview) -> None:
    from vecenv.transport.zeromq import ZmqChannel

    channel = ZmqChannel(address)
    worker = WorkerLoop(channel.send, beat, own_process=True)
    worker.has_mail = channel.has_mail
    while not worker.closed:
        awaiter = worker.host.awaiter
        if awaiter is not None:
            awaiter.turn(0)
            while not channel.is_readable():
                awaiter.turn(fd=channel.fd)
        worker.handle(channel.receive(worker.spin).message)
