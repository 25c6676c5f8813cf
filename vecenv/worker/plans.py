"""What a worker works out once for each kind of step that it is given."""

from __future__ import annotations

import pickle
import struct
from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any, cast

import numpy as np

from vecenv.adapters import Adapter
from vecenv.adapters.row_writer import RowWriter
from vecenv.data.buffers import index_of
from vecenv.errors import BadData
from vecenv.guest.resident import Resident
from vecenv.transport.heartbeat import phase_word
from vecenv.transport.queues import (
    LAST_STEP,
    REORDERS,
    SEQUENCE_SHIFT,
    SLOT_MASK,
    Queues,
    fence,
    format_of,
)
from vecenv.worker.runner import EnvRunner

# The low bits of commands: one for envs that are neighbours, or one each.
Codes = int | tuple[int, ...]
# An env's adapter, its index, its row, the word of its heartbeat's phase, and who has its random streams.
Member = tuple[Adapter, int, int, int, Resident]
_pack_time = struct.Struct("d").pack
_pack_word = struct.Struct("q").pack


class StepPlan:
    """The envs, rows and action columns of one step, with views of them."""

    def __init__(
        self,
        env_ids: Sequence[int],
        codes: Codes,
        runners: Mapping[int, EnvRunner],
        formats: Sequence[tuple[str, ...]],
        writer: RowWriter,
        queues: Queues | None,
    ) -> None:
        each = [codes] * len(env_ids) if isinstance(codes, int) else codes
        buffers = writer.attached
        self.env_ids = env_ids
        self.count = len(env_ids)
        self.rows = [(code & SLOT_MASK) * buffers.num_envs + env for env, code in zip(env_ids, each)]
        self.members: list[Member] = [
            (runners[env].adapter, env, row, phase_word(env - writer.env_ids.start), runners[env].resident)
            for env, row in list(zip(env_ids, self.rows))[:: writer.rows_each]
        ]
        self._columns = formats[format_of(each[0])]
        self._sources = [buffers.actions[name] for name in self._columns]
        self._pickled = [place for place, source in enumerate(self._sources) if source.dtype == object]
        self._envs = index_of(env_ids)
        self._rows = index_of(self.rows)
        self.refusals: dict[int, BadData] = {}  # by env, from `begin`, until they are taken
        self._code_of = dict(zip(env_ids, each))
        self._codes = codes if isinstance(codes, int) else np.array(codes)
        self._queues = cast(Queues, queues)  # it commits only where there are some
        # Neighbours in one slot are read and written through views.
        self._whole = isinstance(codes, int)
        if self._whole:
            self._views = [source[self._envs] for source in self._sources]
            # As bytes: right after an env's own code, NumPy's `fill` would run cold.
            self._commits = self._queues.commits[self._envs].data.cast("B")
            self._finished = self._queues.finished[self._envs].data.cast("B")
            self._outcomes = buffers.outcomes[self._rows].reshape(-1).data
            self._zeros = bytes(self._outcomes.nbytes)

    def begin(self, writer: RowWriter, sent: list[Any] | None) -> Iterable[Any]:
        """Clear the rows' outcomes, so that adapters write only what happened, and give each env's action.

        Actions are copies, which an env may keep. They are in the buffers, unless they were `sent`.
        """
        writer.action_columns = self._columns
        if self._whole and writer.in_place:
            self._outcomes[:] = self._zeros
            if len(self._views) == 1 and not writer.batched:
                return self._views[0].copy()
        else:
            writer.buffers.outcomes[self._rows] = 0
        if sent is None:
            values: list[Any] = [source[self._envs].copy() for source in self._sources]
            for place in self._pickled:
                values[place] = list(map(self._unpickle, self.env_ids, values[place]))
        else:
            values = list(map(self._decode, self._sources, sent))
        if writer.batched:  # its one member gets them all
            values = [[column] for column in values]
        if len(values) == 1:
            return values[0]
        return zip(*values) if values else repeat(())

    def _decode(self, source: np.ndarray, rows: bytes | list[bytes]) -> Any:
        if isinstance(rows, list):
            return list(map(self._unpickle, self.env_ids, rows))
        return np.ndarray((self.count, *source.shape[1:]), source.dtype, rows).copy()

    def _unpickle(self, env: int, data: bytes) -> Any:
        try:
            return pickle.loads(data)
        except Exception as error:
            self.refusals[env] = BadData(f"its action cannot be unpickled in its worker ({error!r})")
            return None

    def commit_last_steps(self, sequence: int, ended: list[Member]) -> None:
        if REORDERS:
            fence()
        for _, env, *_ in ended:
            self._queues.commits[env] = (sequence << SEQUENCE_SHIFT) + self._code_of[env] + LAST_STEP

    def commit(self, sequence: int, finished: float, wakes: bool) -> None:
        commands = (sequence << SEQUENCE_SHIFT) + self._codes
        if self._whole:
            self._finished[:] = _pack_time(finished) * self.count
            if REORDERS:
                fence()
            self._commits[:] = _pack_word(commands) * self.count
        else:
            self._queues.finished[self._envs] = finished
            fence()
            self._queues.commits[self._envs] = commands
        if wakes and self._queues.trainer_asleep[0]:
            self._queues.wake_trainer()
