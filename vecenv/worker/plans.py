"""What a worker works out once for each kind of step that it is given."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from vecenv.data.buffers import Buffers, index_of
from vecenv.transport.queues import FORMAT_SHIFT, FORMATS, SLOT_MASK
from vecenv.worker.runner import EnvRunner

# The low bits of commands: one for all the envs, or one each.
Codes = int | tuple[int, ...]


class StepPlan:
    def __init__(
        self,
        env_ids: Sequence[int],
        codes: Codes,
        runners: Mapping[int, EnvRunner],
        formats: list[tuple[str, ...]],
        buffers: Buffers,
    ) -> None:
        each = [codes] * len(env_ids) if isinstance(codes, int) else codes
        self.env_ids, self.envs = env_ids, index_of(env_ids)
        self.codes = codes if isinstance(codes, int) else np.array(codes)
        self.code_of = dict(zip(env_ids, each))
        self.rows = [(code & SLOT_MASK) * buffers.num_envs + env for env, code in zip(env_ids, each)]
        self.row_index = index_of(self.rows)
        self.members = [(runners[env].adapter, env, row) for env, row in zip(env_ids, self.rows)]
        self.columns = formats[(each[0] >> FORMAT_SHIFT) % FORMATS]
        self._sources = [buffers.actions[name] for name in self.columns]

    def read_actions(self) -> Iterable[tuple[Any, ...]]:
        """For each env, its value in each action column. They are copies, which an env may keep."""
        values = []
        for source in self._sources:
            values.append(source[self.envs].copy())
        return zip(*values) if values else repeat(())

    def decode_actions(self, sent: list[Any]) -> Iterable[tuple[Any, ...]]:
        """The same, from a `Step` message."""
        values: list[Iterable[Any]] = []
        for source, rows in zip(self._sources, sent):
            if isinstance(rows, bytes):
                values.append(np.ndarray((len(self.rows), *source.shape[1:]), source.dtype, rows).copy())
            else:
                values.append(map(pickle.loads, rows))
        return zip(*values) if values else repeat(())
