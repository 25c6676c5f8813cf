"""What the pool remembers about each env and each worker."""

from __future__ import annotations

import enum
from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from vecenv.data.buffers import Columns, Index, Table
from vecenv.data.factories import EnvFactory
from vecenv.data.pickling import Pickled
from vecenv.pool.failures import Budget
from vecenv.transport.poller import Connection

if TYPE_CHECKING:
    from vecenv.launch.local import Node


class Job(NamedTuple):
    """A command that a worker has yet to answer."""

    kind: type
    env_ids: list[int]
    where: Index
    table: Table  # the one that the worker has by the time it obeys
    resume: bool = False


class Request(NamedTuple):
    """A reset that an env owes."""

    seed: int | None = None
    options: Pickled | None = None
    resume: bool = False


class State(enum.Enum):
    DOWN = enum.auto()
    BUILDING = enum.auto()
    UP = enum.auto()


@dataclass(eq=False)
class Worker:
    index: int
    env_ids: range
    budget: Budget
    restarts: int = 0
    launch_at: float | None = 0.0  # None: running, or given up on
    node: Node | None = None
    # The rest describes the current launch.
    connection: Connection | None = None
    launch: int = -1
    pid: int | None = None
    jobs: deque[Job] = field(default_factory=deque)
    layout: Columns = field(default_factory=dict)
    settled: bool = False
    episodes: int = 0
    over_soft_limit: str | None = None
    warned: bool = False  # it knows to skip its next autoreset
    leaving: bool = False

    def forget_launch(self) -> None:
        self.connection = self.pid = self.over_soft_limit = None
        self.launch, self.episodes, self.jobs = -1, 0, deque()
        self.settled = self.warned = self.leaving = False


@dataclass(eq=False)
class Env:
    index: int
    worker: Worker
    factory: EnvFactory
    budget: Budget
    latest_seed: int
    ctx_seed: int
    next_seed: int | None  # for its next reset, if that brings none
    state: State = State.DOWN
    build_at: float = 0.0
    restarts: int = 0
    ran: bool = False
    owed: Request | None = None
    resetting: bool = False  # `owed` has been sent
    attributes: dict[str, Pickled] = field(default_factory=dict)
    options: Pickled | None = None

    def go_down(self) -> None:
        """This instance is gone. Its successor must not replay its episodes."""
        self.state, self.resetting = State.DOWN, False
        self.restarts += 1
        if self.ran:
            mixed = np.random.SeedSequence([self.latest_seed, self.index, self.restarts])
            self.ctx_seed = self.next_seed = int(mixed.generate_state(1)[0]) >> 1
