"""The memory in which a worker shows its supervisor which call it is in.

Each env has its own heartbeat: its counts of steps and episodes, and the phase that it is in. The worker has
a phase too, and counts its commands. The supervisor times how long all that stays the same, so deadlines
cost a step neither a clock nor a system call. Stack dumps follow the heartbeats in the file.
"""

from __future__ import annotations

import mmap
import os
import struct
from typing import BinaryIO, NamedTuple

import numpy as np

from vecenv.transport.messages import Phase, Progress

COMMANDS, PHASE, KILLED, SIGNALLED, JOB_SIGNALS, REPLAYING, _HEADER = range(7)
_ENV_WORDS = 3  # those of a `Progress`, and its phase
MAX_ENVS = 1_000_000
# Which of the `Timeouts` each phase has.
DEADLINE_OF = {
    Phase.IDLE: "step",
    Phase.BUILD: "start",
    Phase.RESTORE: "start",
    Phase.FIRST_RESET: "start",
    Phase.RESET: "reset",
    Phase.STEP: "step",
    Phase.CALL: "step",
    Phase.CLOSE: "close",
    Phase.LOAD_POLICY: "start",
    Phase.POLICY: "step",
}


class Reading(NamedTuple):
    """One look at a worker. Two that are equal show the same call."""

    command: int
    phase: Phase
    position: int | None = None  # of the env that is in that call, among the worker's


BOOTING = Reading(0, Phase.BUILD)


def _size(num_envs: int) -> int:
    return 8 * (_HEADER + _ENV_WORDS * num_envs)


def phase_word(position: int) -> int:
    """Where the worker's env at this position shows its phase. It counts only while the worker's is not idle."""
    return _HEADER + _ENV_WORDS * position + 2


def attach(path: str) -> memoryview:
    """The worker's side."""
    with open(path, "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("q")


def unwatched(num_envs: int) -> memoryview:
    """For a worker with no supervisor."""
    return memoryview(bytearray(_size(num_envs))).cast("q")


def progress_of(heartbeat: memoryview, position: int) -> memoryview:
    """The two words of a `Progress`, for the worker's env at this position."""
    return heartbeat[_HEADER + _ENV_WORDS * position :][:2]


class Monitor:
    """The supervisor's side."""

    def __init__(self, file: BinaryIO, num_envs: int) -> None:
        self._file = file
        self._size = _size(num_envs)
        self._job_signals = 0
        file.write(struct.pack("qq", BOOTING.command, BOOTING.phase).ljust(self._size, b"\0"))

    def _read_words(self, offset: int, count: int) -> tuple[int, ...]:
        self._file.seek(offset)
        return struct.unpack(f"{count}q", self._file.read(8 * count))

    def read(self) -> Reading:
        self._file.seek(0)
        words = np.frombuffer(self._file.read(self._size), np.int64)
        phases = words[phase_word(0) :: _ENV_WORDS]
        position = int(phases.argmax())
        if words[PHASE] and phases[position]:
            return Reading(words.item(COMMANDS), Phase(phases.item(position)), position)
        return Reading(words.item(COMMANDS), Phase(words.item(PHASE)))

    def progress(self, position: int) -> Progress:
        return Progress(*self._read_words(_size(position), 2))

    def steps(self, num_envs: int) -> int:
        """Of its envs together, since each was built."""
        return sum(self._read_words(_size(0), _ENV_WORDS * num_envs)[::_ENV_WORDS])

    def is_replaying(self) -> bool:
        return bool(self._read_words(8 * REPLAYING, 1)[0])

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
