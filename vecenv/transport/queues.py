"""Commands and completions in shared memory.

An env has at most one command outstanding, so its command queue is one word, and so is its completion
queue. The trainer orders any number of envs with one array write, and finds who has finished with one
comparison.

    trainer                                    worker
    actions, commands[envs] = word
    latest = sequence             ───────>     sees `latest` move, and reads its envs' words
    wakes those who are asleep                 steps the envs, and writes their rows
                                               commits[env] = word | LAST_STEP, before an autoreset
    commits == commands           <───────     commits[envs] = word
                                               wakes the trainer, if it is asleep

A command says which slot to write, and whether the actions are in the action buffer or in a message. A command of
many steps commits to a tape instead (`data/tapes.py`), and only its last step has a word here.

A side that wants to sleep sets its flag and looks once more. The other may have read that flag just
before its own write could be seen, so the sleeper looks a last time after `FIRST_SLEEP`.
"""

from __future__ import annotations

import os
import platform
import sys
import threading
import time
from typing import Any

import numpy as np

from vecenv.data.buffers import SLOTS
from vecenv.system.memory import Block, Layout
from vecenv.system.trees import system

# A command, from its lowest bits up: the slot to write, the format of its actions, two flags, and a
# sequence number that it shares with messages, so that a worker can take both in the order of sending.
SLOT_MASK = 0xFF
FORMAT_SHIFT, FORMATS = 8, 128
# In place of a format: a row that no env plays, and a reset that is no part of a step.
UNPLAYED, ORDERED_RESET = FORMATS - 2, FORMATS - 1
BY_MESSAGE = 1 << 15  # the worker gets the command over its connection, and ignores the word
CODE_MASK = (1 << 16) - 1
LAST_STEP = 1 << 16  # in a commit: the final row is whole, and the autoreset is not
SEQUENCE_SHIFT = 17

LATEST, GENERATION = range(2)
SENT_AT, SPIN = range(2)
UNTIL_ANY, UNTIL_ALL = 1, 2  # envs have finished: for how long the trainer sleeps
STEP_TIMES = 256  # kept for each worker
FIRST_SLEEP = 0.002
LONGEST_SPIN = 0.005  # beside a longer wait, waking costs little
# x86 keeps writes in order, and reads too. Other processors need a `fence` at each hand-over.
REORDERS = platform.machine().lower() not in ("x86_64", "amd64")

give_way = getattr(os, "sched_yield", lambda: time.sleep(0))


def format_of(commands: Any) -> Any:
    return (commands >> FORMAT_SHIFT) % FORMATS


def fence() -> None:
    """A memory barrier: no processor moves an access across a release that an acquire follows."""
    lock = threading.Lock()
    lock.acquire()
    lock.release()
    lock.acquire()


class Queues:
    """One side's view of the words that the trainer and its workers share."""

    def __init__(
        self, num_envs: int, num_workers: int, shared: bool = False, descriptors: list[int] | None = None
    ) -> None:
        """`shared` queues can be opened by other processes, from their `descriptors`."""
        self.num_envs = num_envs
        self.num_workers = num_workers
        self.sequence = 0  # the trainer's count of commands and messages
        self.payload_size = 4096 if num_envs <= 4096 else 256
        self.wakeup = descriptors[1] if descriptors else None
        self._map(shared, descriptors[0] if descriptors else None)
        self.descriptors: list[int] = []
        if shared and self._block.fd is not None:
            self.wakeup = system.wakeup_descriptor()
            self.descriptors = [self._block.fd, self.wakeup]

    def _map(self, shared: bool, fd: int | None) -> None:
        envs = (self.num_envs,)
        workers = (self.num_workers,)
        layout: Layout = [
            (np.int64, (2,)), (np.float64, (2,)), (np.int64, envs), (np.int64, workers), (np.uint8, (1,)),
            (np.int64, envs), (np.float64, envs), (np.uint8, workers), (np.float64, (*workers, STEP_TIMES)),
            (np.uint8, (SLOTS * self.num_envs * self.payload_size,)),
        ]  # fmt: skip
        self._block = Block(layout, shared=shared, fd=fd)
        arrays = iter(self._block.arrays)
        # Written by the trainer.
        self.latest = next(
            arrays
        ).data  # the sequence number up to which commands are whole, and the buffers' generation
        self.times: Any = next(arrays).data  # its clock at the latest send, and the seconds to poll
        self.commands = next(arrays)
        self.posted = next(arrays).data  # the sequence number of each worker's latest message
        self.trainer_asleep = next(arrays).data
        # Written by workers, and by the trainer for a worker that is dead or has answered by message.
        self.commits = next(arrays)
        self.finished = next(arrays)  # on the trainer's clock
        self.asleep = next(arrays).data
        self.step_times = next(arrays)
        self._payloads = next(arrays).data

    def payload_area(self, row: int) -> memoryview:
        """With those of the rows that follow, which a batched env uses too."""
        return self._payloads[row * self.payload_size :]

    def wake_trainer(self) -> None:
        """After a commit."""
        if self.trainer_asleep[0] == UNTIL_ALL:
            fence()  # so that, of two that finish last, one sees the other's commit
            if self.commits.tobytes() != self.commands.tobytes():
                return
        if self.wakeup is not None:
            os.write(self.wakeup, (1).to_bytes(8, sys.byteorder))

    def release(self) -> None:
        """Let go of what is shared. Only the step times can still be read."""
        step_times = self.step_times.copy()
        self.payload_size = 0
        self.descriptors = []
        self._map(shared=False, fd=None)
        self.step_times = step_times
        if self.wakeup is not None:
            wakeup, self.wakeup = self.wakeup, None
            os.close(wakeup)
