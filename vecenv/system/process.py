"""A snapshot of one process, and words for how it ended."""

from __future__ import annotations

import signal
from typing import NamedTuple

# Set in the environment of every worker, and so of what it starts: "<pool>:<launch>:". Another Python adds to it.
TAG = "VECENV_WORKER"


class Process(NamedTuple):
    """One process, as it was when it was looked at."""

    pid: int
    born: float | None  # with the pid, tells it from a later process of the same number; None if unreadable
    name: str
    group: int
    cpu: float
    running: bool
    exit_code: int | None  # of a zombie; negative for a signal

    @property
    def key(self) -> tuple[int, float | None]:
        return self.pid, self.born


def describe_exit(code: int | None) -> str:
    if code is None:
        return "ended"
    if code < 0:
        return f"was killed by {_signal_name(-code)}"
    if 128 < code < 160:
        return f"exited with code {code} (a shell's code for {_signal_name(code - 128)})"
    if code >> 30:  # a status of Windows' own
        return f"exited with code {code:#x}"
    return f"exited with code {code}"


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
