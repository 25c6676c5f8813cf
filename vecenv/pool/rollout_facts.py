"""What the pool knows of a rollout that its workers play."""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np

from vecenv.data import policies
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

SHARED_FROM = 64 << 10  # bytes of weights; fewer go in each worker's message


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
    """One worker's part of a rollout."""

    env_ids: range
    selection: Selection
    seed: int  # of the policy's stream at step 0
    step: int = 0  # of its latest rows in the table
    decided: tuple[str, ...] | None = None  # the action columns of a step that is yet to be sent
    decisions: list[Decisions] = field(default_factory=list)  # their steps count from the rollout's beginning
    # Up to this step the trainer sends each itself. So a failure that recurs loses no finished step again.
    careful_until: int = 0
    policy_deaths: int = 0


@dataclass(eq=False)
class PlayedRollout:
    """From its beginning until the caller has taken it, or has reset the pool."""

    table: RowTable
    policy: SentPolicy
    lanes: list[Lane]
    brief: Callable[[Lane, Batch], Pickled]  # what makes the `Decider` for a lane, which stands at these rows
    error: BaseException | None = None  # the policy's
    is_dropped: bool = False
    episodes: list[np.ndarray] | None = None  # once it is whole


class TapedCommand:
    """A command that a worker's process is carrying out under the policy, with its tape so far."""

    def __init__(
        self, rollout: PlayedRollout, lane: Lane, columns: Columns, steps: int, is_shared: bool
    ) -> None:
        """With no `steps`, the worker only decides."""
        self.rollout = rollout
        self.lane = lane
        self.columns = columns
        self.steps = steps
        self.pieces: list[bytes] = []  # of a tape that comes in messages
        self.descriptors: list[int] = []  # of one in a file, and of the table
        if is_shared:
            self.descriptors = [system.memory_file("vecenv-tape"), *rollout.table.buffers.descriptors]

    def tape(self) -> bytes:
        if not self.descriptors:
            return b"".join(self.pieces)
        with open(self.descriptors[0], "rb", closefd=False) as file:
            return file.read()

    def __del__(self) -> None:
        if self.descriptors:
            os.close(self.descriptors[0])
