"""What the pool knows of a rollout that its workers play."""

from __future__ import annotations

import io
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np

from vecenv.data import policies, tapes
from vecenv.data.buffers import Columns
from vecenv.data.pickling import Pickled
from vecenv.data.policies import PackedPolicy
from vecenv.data.tapes import Decisions
from vecenv.launch.base import Node
from vecenv.pool.batch import Batch
from vecenv.pool.row_table import RowTable
from vecenv.pool.states import Selection
from vecenv.settings import Settings
from vecenv.system.trees import system
from vecenv.transport.messages import Act

SHARED_FROM = 64 << 10  # bytes of weights; fewer go in each worker's message
_LARGEST_KEPT_TAPE = 4 << 20  # bytes, whose pages the next command fills again


class SentPolicy:
    """A policy as it stood when its rollout began. With `num_workers=0` it is the caller's own."""

    def __init__(self, function: Any, settings: Settings, needs_torch: bool) -> None:
        self.paths: dict[Node, str] = {}  # of its weights, on other machines
        self._has_files = system.FORKS and settings.cluster is None
        self._file: BinaryIO = io.BytesIO()
        self._path: str | None = None
        self.packed: PackedPolicy | Pickled
        if settings.inline:
            self.packed = Pickled(function, "the policy", live=True)
        else:
            packed = policies.pack(function, self._file_for)
            weights = self._file.getvalue() if isinstance(self._file, io.BytesIO) else self._path
            self.packed = packed._replace(weights=weights or b"")
            needs_torch = needs_torch or packed.uses_torch
        self.needs_torch = needs_torch

    def _file_for(self, size: int) -> BinaryIO:
        if self._has_files and size >= SHARED_FROM:
            raw, self._path = system.scratch_file()
            self._file = io.BufferedWriter(raw)
        return self._file

    def __del__(self) -> None:
        self._file.close()


@dataclass(eq=False)
class Lane:
    """One worker's part of a rollout, or one env's in a task."""

    env_ids: range
    selection: Selection
    seed: int  # of the policy's stream at step 0
    step: int = 0  # of its latest rows in the table
    decided: tuple[str, ...] | None = None  # the action columns of a step that is yet to be sent
    decisions: list[Decisions] = field(default_factory=list)  # their steps count from the rollout's beginning
    # Up to this step the trainer sends each itself. So a failure that recurs loses no finished step again.
    careful_until: int = 0
    policy_deaths: int = 0

    def move_on(self, steps: int) -> None:
        """To a new table, which begins so many steps later."""
        self.seed += steps
        self.careful_until -= steps
        self.step = 0
        self.decisions = []


@dataclass(eq=False)
class PlayedRollout:
    """From its beginning until the caller has taken it, or has reset the pool.

    One that `is_for_task` has some steps of one env. It ends early with the episode, and at a step that needs the
    trainer. Its last step is then an ordinary one, for the caller to receive.
    """

    table: RowTable
    policy: SentPolicy
    lanes: list[Lane]
    brief: Callable[[Lane, Batch], Pickled]  # what makes the `Decider` for a lane, which stands at these rows
    error: BaseException | None = None  # the policy's
    is_dropped: bool = False
    is_for_task: bool = False
    episodes: list[np.ndarray] | None = None  # once it is whole


@dataclass(eq=False)
class TapedCommand:
    """A command that a worker's process is carrying out under the policy, with its tape so far."""

    rollout: PlayedRollout
    lane: Lane
    columns: Columns
    order: Act
    file: BinaryIO | None  # of its tape
    pieces: list[bytes] = field(default_factory=list)  # of a tape that comes in messages instead

    @property
    def descriptors(self) -> list[int]:
        assert self.file is not None
        return [self.file.fileno(), *self.rollout.table.buffers.descriptors]

    def tape(self) -> tapes.Tape:
        if self.file is None:
            return tapes.read(b"".join(self.pieces), self.order.number)
        self.file.seek(0)
        tape = tapes.read(self.file.read(), self.order.number)
        if self.file.tell() > _LARGEST_KEPT_TAPE:
            self.file.truncate(0)
        return tape
