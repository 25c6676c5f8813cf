"""What a worker works out once for each kind of step that it is given."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from vecenv.adapters.row_writer import RowWriter
from vecenv.data.buffers import Buffers, index_of
from vecenv.transport.heartbeat import PHASE_UNIT
from vecenv.transport.messages import Phase
from vecenv.transport.queues import FORMAT_SHIFT, FORMATS, REORDERS, SLOT_MASK, Queues, fence
from vecenv.worker.runner import EnvRunner

# The low bits of commands: one for all of a worker's envs, or one each for some.
Codes = int | tuple[int, ...]
_copy = np.ndarray.copy


class StepPlan:
    def __init__(
        self,
        env_ids: Sequence[int],
        codes: Codes,
        runners: Mapping[int, EnvRunner],
        formats: list[tuple[str, ...]],
        buffers: Buffers,
        queues: Queues | None,
    ) -> None:
        each = [codes] * len(env_ids) if isinstance(codes, int) else codes
        self.env_ids, self.code_of = env_ids, dict(zip(env_ids, each))
        self.rows = [(code & SLOT_MASK) * buffers.num_envs + env for env, code in zip(env_ids, each)]
        self.members = [
            (runners[env].adapter, env, row, Phase.STEP * PHASE_UNIT + env)
            for env, row in zip(env_ids, self.rows)
        ]
        self._columns = formats[(each[0] >> FORMAT_SHIFT) % FORMATS]
        self._sources = [buffers.actions[name] for name in self._columns]
        self._envs, self._rows = index_of(env_ids), index_of(self.rows)
        self._codes = codes if isinstance(codes, int) else np.array(codes)
        self._queues = queues
        # Neighbours in one slot, as a worker's envs usually are, are read and written through views.
        self._neighbours = isinstance(self._rows, slice) and isinstance(codes, int) and queues is not None
        if self._neighbours and queues is not None:
            self._views = [source[self._envs] for source in self._sources]
            self._commits, self._finished = queues.commits[self._envs], queues.finished[self._envs]
            self._outcomes = buffers.outcomes[self._rows].reshape(-1).data
            self._zeros = bytes(self._outcomes.nbytes)

    def begin(self, writer: RowWriter, sent: list[Any] | None) -> Iterable[Any]:
        """Clear the rows' outcomes, so that adapters write only what happened, and give each env's action.

        Actions are copies, which an env may keep. They are in the buffers, unless they were `sent`.
        """
        writer.action_columns = self._columns
        if self._neighbours and writer.in_place:
            self._outcomes[:] = self._zeros
        else:
            writer.buffers.outcomes[self._rows] = 0
        if sent is not None:
            values = list(map(self._decode, self._sources, sent))
        elif self._neighbours:
            values = list(map(_copy, self._views))
        else:
            values = [source[self._envs].copy() for source in self._sources]
        if len(values) == 1:
            return values[0]
        return zip(*values) if values else repeat(())

    def _decode(self, source: np.ndarray, rows: bytes | list[bytes]) -> Any:
        if isinstance(rows, list):
            return map(pickle.loads, rows)
        return np.ndarray((len(self.rows), *source.shape[1:]), source.dtype, rows).copy()

    def commit(self, command: int, finished: float) -> None:
        if self._neighbours:
            self._finished.fill(finished)
            if REORDERS:
                fence()
            self._commits.fill(command + self._codes)
        elif self._queues is not None:
            self._queues.finished[self._envs] = finished
            fence()
            self._queues.commits[self._envs] = command + self._codes
