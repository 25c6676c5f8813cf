"""The signal settings of the pool's processes, which owe nothing to those of the trainer."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

# A terminal or a scheduler sends these to every process of a job, and the trainer may catch them to
# checkpoint. If it does not, it dies, and that ends the pool.
_NAMES = "SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU"
_TO_THE_JOB = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
_PATIENCE = 1.0  # seconds for a signal to reach every process
_forking = threading.local()


@contextlib.contextmanager
def held() -> Iterator[None]:
    """A child inherits the mask, and so is deaf to them until it calls `take_charge`."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _TO_THE_JOB)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _outlive(*_: Any) -> None:
    """A handler, since the programs that an env starts would inherit `SIG_IGN`."""


def catch(handler: Callable[[int, Any], None]) -> None:
    for number in _TO_THE_JOB if hasattr(signal, "siginterrupt") else ():
        signal.signal(number, handler)
        signal.siginterrupt(number, False)


def take_charge() -> None:
    if not hasattr(signal, "pthread_sigmask"):
        return
    catch(_outlive)
    for number in signal.valid_signals().difference(_TO_THE_JOB):
        if number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGTTOU):
            signal.signal(number, signal.SIG_IGN)
        elif signal.getsignal(number) not in (signal.SIG_DFL, None):
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def outlive_only_the_jobs(count: Callable[[], int]) -> None:
    """For a worker. A signal that its supervisor, which counts them, did not get too is meant for it alone."""
    seen = count()

    def judge(number: int, _: Any) -> None:
        nonlocal seen
        deadline = time.monotonic() + _PATIENCE
        while count() <= seen:
            if time.monotonic() > deadline:
                signal.signal(number, signal.SIG_DFL)
                os.kill(os.getpid(), number)
            time.sleep(0.01)
        seen += 1

    catch(judge)
    _default_in_forks(judge)


def _default_in_forks(handler: Any) -> None:
    """Envs must be able to end their own forks, however soon after starting them."""

    def hold() -> None:
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _TO_THE_JOB)

    def release() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)

    def in_child() -> None:
        for number in _TO_THE_JOB:
            if signal.getsignal(number) is handler:
                signal.signal(
                    number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
                )
        release()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=hold, after_in_parent=release, after_in_child=in_child)
