"""The memory in which a worker shows its supervisor which call it is in.

A worker stores one number before each call. The supervisor times how long that number stays the
same, so deadlines cost a step neither a clock nor a system call. Each env's counts of steps and
episodes come next, and stack dumps follow them in the file.
"""

from __future__ import annotations

import mmap
import os
import struct
from typing import BinaryIO, NamedTuple

from vecenv.transport.messages import Phase, Progress

COMMANDS, CALL, KILLED, SIGNALLED, JOB_SIGNALS, _HEADER = range(6)
# A call is a phase and an env index, or zero between calls. With the count of commands it makes a token.
PHASE_UNIT, COMMAND_UNIT = 1 << 20, 1 << 23
NO_ENV = PHASE_UNIT - 1
MAX_ENVS = 1_000_000


class Reading(NamedTuple):
    token: int

    @property
    def command(self) -> int:
        return self.token // COMMAND_UNIT

    @property
    def phase(self) -> Phase:
        return Phase(self.token % COMMAND_UNIT // PHASE_UNIT)

    @property
    def env(self) -> int | None:
        env = self.token % PHASE_UNIT
        return None if env == NO_ENV or self.phase == Phase.IDLE else env


BOOTING = Reading(Phase.BUILD * PHASE_UNIT + NO_ENV)


def _size(num_envs: int) -> int:
    return 8 * (_HEADER + 2 * num_envs)


def attach(path: str) -> memoryview:
    """The worker's side."""
    with open(path, "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("q")


def unwatched(num_envs: int) -> memoryview:
    """For a worker with no supervisor."""
    return memoryview(bytearray(_size(num_envs))).cast("q")


def progress_of(heartbeat: memoryview, position: int) -> memoryview:
    """The two words of a `Progress`, for the worker's env at this position."""
    return heartbeat[_HEADER + 2 * position :][:2]


class Monitor:
    """The supervisor's side."""

    def __init__(self, file: BinaryIO, num_envs: int) -> None:
        self._file, self._size = file, _size(num_envs)
        self._job_signals = 0
        file.write(struct.pack("qq", 0, BOOTING.token).ljust(self._size, b"\0"))

    def _read_words(self, offset: int, count: int) -> tuple[int, ...]:
        self._file.seek(offset)
        return struct.unpack(f"{count}q", self._file.read(8 * count))

    def read(self) -> Reading:
        commands, call = self._read_words(0, 2)
        return Reading(commands * COMMAND_UNIT + call)

    def progress(self, position: int) -> Progress:
        return Progress(*self._read_words(_size(position), 2))

    def steps(self, num_envs: int) -> int:
        """Of its envs together, since each was built."""
        return sum(self._read_words(_size(0), 2 * num_envs)[::2])

    def signalled(self) -> int:
        """The process, or the negated group, to which an env has last sent a signal."""
        return self._read_words(8 * SIGNALLED, 1)[0]

    def count_job_signal(self) -> None:
        """For a signal handler, so it leaves the file's position alone."""
        self._job_signals += 1
        if not self._file.closed:
            os.pwrite(self._file.fileno(), struct.pack("q", self._job_signals), 8 * JOB_SIGNALS)

    def mark_killed(self) -> None:
        """Tell the worker to report nothing more: what goes wrong from here on is our doing."""
        self._file.seek(8 * KILLED)
        self._file.write(struct.pack("q", 1))

    def stack(self) -> str:
        self._file.seek(self._size)
        return self._file.read(1 << 16).decode(errors="replace")

    def close(self) -> None:
        self._file.close()
