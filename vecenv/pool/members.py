"""What the pool remembers about each env object, worker and process, besides the envs' states."""

from __future__ import annotations

import enum
import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from vecenv.data.factories import EnvFactory
from vecenv.data.pickling import Pickled
from vecenv.data.recordings import Recording
from vecenv.data.snapshots import ATTRIBUTE, GENERATOR, STATE, WRAPPER, SavedState
from vecenv.launch.base import Node
from vecenv.pool.control.pending_call import PendingCall
from vecenv.pool.recovery.failures import RestartBudget
from vecenv.pool.telemetry.event_log import OpenEvent
from vecenv.records import WorkerStatus
from vecenv.transport import messages as m
from vecenv.transport.poller import Connection

NEVER = math.inf


def derived_seed(*numbers: int) -> int:
    """A seed that has nothing in common with that of any other numbers."""
    return int(np.random.SeedSequence(numbers).generate_state(1)[0]) >> 1


class ResetRequest(NamedTuple):
    """A reset that an env owes."""

    seed: int | None = None
    options: Pickled | None = None
    resumes: bool = False  # it stands in for an autoreset, so the outcome of the last step stays
    is_one_try: bool = False  # of a task: if the env fails in this reset and is not replayed, it is withdrawn


class ReplayStage(enum.Enum):
    """How far an env has got with catching up."""

    UNBUILT = enum.auto()
    DUE = enum.auto()  # an instance for it is built, or being built
    PLAYING = enum.auto()
    RETAKING = enum.auto()  # it has caught up, and takes the step or reset that was lost


@dataclass(eq=False)
class Resumption:
    """An env on its way back into its episode."""

    recording: Recording
    is_of_checkpoint: bool = False  # then the caller waits for its last row
    stage: ReplayStage = ReplayStage.UNBUILT
    events: list[OpenEvent] = field(default_factory=list)  # that wait for its outcome
    was_at_fault: bool = False  # in the step or reset that was lost
    kills: int = 0  # since the first failure
    weighs: bool = False  # its worker was too large
    has_new_process: bool = False  # its failure has cost the old one
    has_caught_up: bool = False


class Stage(enum.Enum):
    """Where a worker's process is in its life. The first three are a spare's."""

    EMPTY = enum.auto()
    PREPARING = enum.auto()  # it is building an env
    READY = enum.auto()  # it can take over a row
    STARTING = enum.auto()  # some of its envs have yet to be reset
    RUNNING = enum.auto()
    LEAVING = enum.auto()  # it has been told to close, so its exit is no failure


@dataclass(eq=False)
class WorkerProcess:
    """One life of one worker."""

    number: int
    connection: Connection
    stage: Stage
    configuration: m.Configure  # as it was last told
    pid: int | None = None
    calls: deque[tuple[PendingCall, list[int]]] = field(
        default_factory=deque
    )  # unanswered, by the envs asked
    backoff: float = 0.0  # seconds from the exit of a leaving process to the next launch
    event: OpenEvent | None = None  # for which it is leaving, if other envs go with it
    commands: dict[int, Any] = field(
        default_factory=dict
    )  # each `TapedCommand` that it has, by its first env
    tape: BinaryIO | None = None  # the file for a rollout's
    timed: m.Timed | None = None  # until that has been acted on
    probed: set[int] = field(default_factory=set)  # the envs that were sent a step which it may leave out
    policy: Any = None  # the `SentPolicy` that it has
    has_torch: bool = False  # for a policy
    # What has been heard from it or about it, and not yet acted on.
    reports: deque[Any] = field(default_factory=deque)
    exit: m.Exited | None = None


@dataclass(eq=False)
class EnvRecord:
    """One env object, through all its instances. It has one row, unless it is a batched env."""

    index: int  # its first row, which stands for it in messages
    env_ids: range
    worker: int
    factory: EnvFactory
    budget: RestartBudget
    latest_seed: int  # from which the seeds of rebuilds are derived
    ctx_seed: int
    first_seed: int | None
    given_seed: int | None = None  # the last that its current instance was given
    build_at: float = 0.0
    restarts: int = 0
    reseeds: int = 0  # the restarts after which it did not go on
    resumption: Resumption | None = None
    differences: int = 0  # replays in a row that gave other results
    first_difference: str = ""
    carried: frozenset[str] = frozenset()  # the attributes that have turned out to outlive its resets
    was_killed_unused: bool = (
        False  # an instance has failed before its first row, since the last that gave one
    )
    ran: bool = False
    request: ResetRequest = field(default_factory=ResetRequest)  # while it is queued or resetting
    kept: SavedState = field(default_factory=SavedState)
    on_trial: bool = False  # its instance was given a snapshot, and has not stepped yet
    failed_trials: int = 0  # of instances in a row, with that snapshot
    failures: int = 0  # of its own, or of its worker with no env known to be at fault
    unkept_calls: set[str] = field(default_factory=set)  # whose effects its next instance will lack
    options: Pickled | None = None
    task_kwargs: Pickled | None = None  # on top of its factory's
    built_with: Pickled | None = None  # those of its latest instance

    @property
    def is_replaying(self) -> bool:
        return self.resumption is not None and self.resumption.stage is ReplayStage.PLAYING

    def reseed(self) -> None:
        """Its next instance must not repeat the episodes of this one."""
        self.reseeds += 1
        # A checkpoint's generators that are yet to be used go on, whatever has happened since the load.
        if self.ran and GENERATOR not in self.kept.kinds:
            self.ctx_seed = derived_seed(self.latest_seed, self.index, self.reseeds)
            self.first_seed = self.ctx_seed

    def end_resumption(self, reason: str | None) -> None:
        """With a `reason`, it has not gone on."""
        for event in self.resumption.events if self.resumption else ():
            event.conclude(self.index, reason)
        self.resumption = None

    def begin_instance(self, appends: bool) -> m.BuildRequest:
        self.unkept_calls.clear()
        self.built_with = self.task_kwargs
        if self.resumption is not None:
            self.resumption.stage = ReplayStage.DUE
            self.on_trial = False
            return self.request_for(self.resumption.recording, appends)
        self.given_seed = self.ctx_seed if self.factory.takes_ctx else self.first_seed
        request = self.request_for(None, appends)
        self.on_trial = not request.kept.kinds.isdisjoint((WRAPPER, ATTRIBUTE, STATE))
        return request

    def request_for(self, recording: Recording | None, appends: bool) -> m.BuildRequest:
        """A recording has the instance's state. One for a task gets none that might undo the task's kwargs."""
        kept = self.kept if self.task_kwargs is None else self.kept.without(ATTRIBUTE, STATE)
        request = m.BuildRequest(
            self.factory,
            self.ctx_seed,
            self.first_seed,
            self.restarts,
            self.ran,
            kept,
            appends,
            self.task_kwargs,
        )
        if recording is None:
            return request
        seed = recording.start.ctx_seed
        return request._replace(ctx_seed=seed, first_seed=None, replaces=True, kept=SavedState())


@dataclass(eq=False)
class WorkerRecord:
    """One worker, through all its processes. A spare has no envs, nor has one that is yet to take some over."""

    index: int
    budget: RestartBudget
    # What goes with the process in a takeover: its words in the queues, its env_vars, and its room on a cluster.
    place: int
    env_ids: range = range(0)
    envs: list[EnvRecord] = field(default_factory=list)
    core: int | None = None  # which to keep to, if the workers fill all of the machine's cores
    restarts: int = 0
    launch_at: float = 0.0  # no process of its own is started before then
    admitted_on: str | None = None  # the host where it is known to fit
    node: Node | None = None
    process: WorkerProcess | None = None

    def is_commanded(self, env: int) -> bool:
        """Whether it has a command of many steps that begins with this env."""
        return self.process is not None and env in self.process.commands

    def status(self, memory_by_launch: dict[int, int]) -> WorkerStatus:
        pid = None
        memory = 0
        if self.process is not None:
            pid = self.process.pid
            memory = memory_by_launch.get(self.process.number, 0)
        host = self.node.host if self.node else ""
        return WorkerStatus(self.index, pid, host, tuple(self.env_ids), memory, self.restarts)
