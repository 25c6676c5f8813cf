"""What the pool remembers about each env and each worker, besides their states."""

from __future__ import annotations

import enum
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from vecenv.data.factories import EnvFactory
from vecenv.data.pickling import Pickled
from vecenv.data.snapshots import ATTRIBUTE, GENERATOR, STATE, WRAPPER, Kept
from vecenv.launch.base import Node
from vecenv.pool.calls import Call
from vecenv.pool.failures import Budget
from vecenv.records import WorkerStatus
from vecenv.transport.messages import Order
from vecenv.transport.poller import Connection


def derived_seed(*numbers: int) -> int:
    """One that has nothing in common with that of any other numbers."""
    return int(np.random.SeedSequence(numbers).generate_state(1)[0]) >> 1


class Request(NamedTuple):
    """A reset that an env owes."""

    seed: int | None = None
    options: Pickled | None = None
    resumes: bool = False  # it stands in for an autoreset, so the outcome of the last step stays


class Readiness(enum.Enum):
    """Of a spare."""

    EMPTY = enum.auto()
    PREPARING = enum.auto()
    READY = enum.auto()


@dataclass(eq=False)
class Launch:
    """One life of one worker."""

    number: int
    connection: Connection
    pid: int | None = None
    calls: deque[tuple[Call, list[int]]] = field(default_factory=deque)  # unanswered, with the envs asked
    settled: bool = False  # through its first reset
    leaving: bool = False  # it has been told to close, to be replaced
    backoff: float = 0.0  # seconds from then to the next launch
    readiness: Readiness = Readiness.EMPTY


@dataclass(eq=False)
class Worker:
    index: int
    env_ids: range  # none for a spare
    budget: Budget
    # What goes with the process in a takeover: its words in the queues, its env_vars, and its room on a cluster.
    place: int
    restarts: int = 0
    node: Node | None = None
    launch: Launch | None = None

    def status(self, memory_by_launch: dict[int, int]) -> WorkerStatus:
        pid, memory = (
            (self.launch.pid, memory_by_launch.get(self.launch.number, 0)) if self.launch else (None, 0)
        )
        host = self.node.host if self.node else ""
        return WorkerStatus(self.index, pid, host, tuple(self.env_ids), memory, self.restarts)


@dataclass(eq=False)
class Env:
    index: int
    worker: Worker
    factory: EnvFactory
    budget: Budget
    latest_seed: int  # from which the seeds of rebuilds are derived
    ctx_seed: int
    first_seed: int | None
    given_seed: int | None = None  # the last that its current instance was given
    build_at: float = 0.0
    restarts: int = 0
    ran: bool = False
    request: Request = field(default_factory=Request)  # while it is queued or resetting
    kept: Kept = field(default_factory=Kept)
    on_trial: bool = False  # its instance was given a snapshot, and has not stepped yet
    failed_trials: int = 0  # of instances in a row, with that snapshot
    failures: int = 0  # of its own, or of its worker with no env known to be at fault
    unkept_calls: set[str] = field(default_factory=set)  # whose effects its next instance will lack
    options: Pickled | None = None

    def count_restart(self) -> None:
        """Its next instance must not replay the episodes of this one."""
        self.restarts += 1
        # A checkpoint's generators that are yet to be used go on, whatever has happened since the load.
        if self.ran and not self.kept.has(GENERATOR):
            self.ctx_seed = self.first_seed = derived_seed(self.latest_seed, self.index, self.restarts)

    def order(self, appends: bool) -> Order:
        self.given_seed = self.ctx_seed if self.factory.takes_ctx else self.first_seed
        self.on_trial = self.kept.has(WRAPPER, ATTRIBUTE, STATE)
        self.unkept_calls.clear()
        return Order(
            self.factory, self.ctx_seed, self.first_seed, self.restarts, self.ran, self.kept, appends
        )
