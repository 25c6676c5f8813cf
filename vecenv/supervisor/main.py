"""A supervisor process, from its first line to its exit."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import socket
import sys
import traceback
from typing import NoReturn

from vecenv.supervisor import boot
from vecenv.supervisor.feed import remove_socket
from vecenv.supervisor.loop import Supervisor
from vecenv.system import signals, trees
from vecenv.system.trees import system


def main(config: boot.SupervisorConfig, control: int | bytes, parent: int) -> NoReturn:
    """`control` is an inherited descriptor or, on Windows, a shared socket."""
    code = 1
    try:
        if sys.platform == "win32":
            sock = socket.fromshare(control)
        else:
            assert isinstance(control, int)
            sock = socket.socket(fileno=control)
        with contextlib.suppress(OSError):  # another machine may not have it
            os.chdir(config.cwd)
        signals.take_charge()
        parents = [system.look(parent)]
        if system.FORKS:
            parents.append(system.look(os.getpid()))
            _split_off_reaper(config, sock)
            system.adopt_orphans()
            system.set_name("vecenv-super")
        boot.leave_group()
        _load_for_workers()
        if None not in parents:
            Supervisor(config, sock, [process for process in parents if process]).run()
        code = 0
    except BaseException:
        traceback.print_exc()
    os._exit(code)


def _load_for_workers() -> None:
    """What is loaded and frozen here, all forked workers share."""
    for name in ("numpy.random", "gymnasium.envs.classic_control", "gymnasium.envs.toy_text"):
        importlib.import_module(name)
    # With no collection first: the holes that it leaves would be filled, and so copied, by each worker.
    gc.freeze()


def _split_off_reaper(config: boot.SupervisorConfig, control: socket.socket) -> None:
    """Returns in a child. The parent stays behind, to end every tree if that child is killed."""
    system.adopt_orphans()
    supervisor = os.fork()
    if not supervisor:
        return
    control.close()
    os.setsid()
    system.set_name("vecenv-reaper")
    while (ended := os.wait())[0] != supervisor:
        pass
    remove_socket(config.pool, supervisor)
    for _ in range(100):
        if not (left := trees.walk(system.children(os.getpid()))):
            break
        trees.end(left)
        system.reap()
    code = os.waitstatus_to_exitcode(ended[1])
    os._exit(code if code >= 0 else 128 - code)
