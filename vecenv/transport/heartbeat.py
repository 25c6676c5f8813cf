"""The page on which a worker shows its supervisor which call it is in.

A worker stores one number before each call. The supervisor times how long that number stays the
same, so deadlines cost a step neither a clock nor a system call. Stack dumps follow the page.
Further on lies the will: what the worker wants the trainer to have if it dies in this command.
"""

from __future__ import annotations

import mmap
import struct
from typing import BinaryIO, NamedTuple

from vecenv.transport.messages import Phase

SIZE = mmap.PAGESIZE
TOKEN, STEPS, KILLED, _WILL_SIZE, _WILL_COMMAND = range(5)
_WILL = 1 << 20
# A token is a command count, a phase and an env index.
PHASE_UNIT, COMMAND_UNIT = 1 << 20, 1 << 23
NO_ENV = PHASE_UNIT - 1
MAX_ENVS = 1_000_000


class Reading(NamedTuple):
    token: int
    steps: int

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


BOOTING = Reading(Phase.BUILD * PHASE_UNIT + NO_ENV, 0)


def attach(path: str | None) -> memoryview:
    """The worker's side. With no supervisor there is no path."""
    if path is None:
        return memoryview(bytearray(SIZE)).cast("q")
    with open(path, "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), SIZE)).cast("q")


def write_will(path: str, beat: memoryview, will: bytes) -> None:
    with open(path, "r+b") as file:
        file.seek(_WILL)
        file.write(will)
    beat[_WILL_SIZE], beat[_WILL_COMMAND] = len(will), beat[TOKEN] // COMMAND_UNIT


class Monitor:
    """The supervisor's side."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        file.write(struct.pack("qq", *BOOTING).ljust(SIZE, b"\0"))

    def read(self) -> Reading:
        self._file.seek(0)
        return Reading(*struct.unpack("qq", self._file.read(16)))

    def mark_killed(self) -> None:
        """Tell the worker to report nothing more: what goes wrong from here on is our doing."""
        self._file.seek(8 * KILLED)
        self._file.write(struct.pack("q", 1))

    def stack(self) -> str:
        self._file.seek(SIZE)
        return self._file.read(1 << 16).rstrip(b"\0").decode(errors="replace")

    def will(self, command: int) -> bytes | None:
        self._file.seek(8 * _WILL_SIZE)
        size, written_in = struct.unpack("qq", self._file.read(16))
        self._file.seek(_WILL)
        return self._file.read(size) if size and written_in == command else None

    def close(self) -> None:
        self._file.close()
