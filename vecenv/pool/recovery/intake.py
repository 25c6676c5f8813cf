"""Copying the bytes of each batch of rows as it is received, until there are enough to be worth digesting."""

from __future__ import annotations

from typing import Any

import numpy as np

from vecenv.data.digests import RowDigests, Tap, read_tap, rows_in, tap
from vecenv.data.infos import count_of_keys
from vecenv.pool.recovery.row_blocks import RowBlock
from vecenv.pool.rows import Rows
from vecenv.pool.states import StateChange
from vecenv.transport.queues import SEQUENCE_SHIFT, UNPLAYED, Queues, format_of

_OVERHEAD = 48  # bytes for each piece


class _Pickles:
    """A tap on a column of pickled actions, which are wanted whole."""

    def __init__(self, array: np.ndarray, change: StateChange) -> None:
        self._array = array
        self._env_ids = change.selection.array

    def tobytes(self) -> Any:
        return self._array[self._env_ids]


class Intake:
    """For one layout of the rows. Its `key` changes with that."""

    def __init__(self, queues: Queues, rows: Rows, formats: tuple[tuple[str, ...], ...]) -> None:
        self.key = rows.buffers, formats, len(rows.signatures)
        self.digests = RowDigests(rows.buffers, max(map(count_of_keys, rows.signatures), default=0))
        self.pieces: list[Any] = []  # for each batch, what each of its taps gave
        self._queues = queues
        self._formats = formats
        self._actions = {name: rows.buffers.actions[name] for columns in formats for name in columns}
        self._taps_each = 2 + len(self._actions) + len(self.digests.taps(slice(0, 1)))

    def taps_for(self, change: StateChange) -> tuple[Intake, list[Tap], int]:
        """Also gives about how many bytes they take at each reading."""
        index = change.selection.index
        taps: list[Tap] = [change.selection.array.data, tap(self._queues.commands, index)]
        for column in self._actions.values():
            taps.append(_Pickles(column, change) if column.dtype == object else tap(column, index))
        taps += self.digests.taps(change.rows)
        pieces = map(read_tap, taps)
        size = sum(_OVERHEAD + (len(one) if type(one) is bytes else 1024 * len(one)) for one in pieces)
        return self, taps, size

    def take_block(self, since: np.ndarray) -> RowBlock | None:
        """The rows that envs have played, each from its sequence number in `since` on."""
        pieces = self.pieces
        self.pieces = []
        if not pieces:
            return None
        by_tap = [pieces[place :: self._taps_each] for place in range(self._taps_each)]
        env_ids = np.frombuffer(b"".join(by_tap[0]), np.int64)
        commands = np.frombuffer(b"".join(by_tap[1]), np.int64)
        is_kept = (commands >> SEQUENCE_SHIFT >= since[env_ids]) & (format_of(commands) != UNPLAYED)
        if not is_kept.any():
            return None
        actions = {}
        for (name, column), own in zip(self._actions.items(), by_tap[2:]):
            if column.dtype == object:
                actions[name] = np.concatenate(own)
            else:
                actions[name] = rows_in(b"".join(own), column, len(env_ids))
        tapped = [b"".join(own) for own in by_tap[2 + len(actions) :]]
        step_times = self.digests.outcomes_in(tapped)["step_time"].copy()
        digests = self.digests.of(tapped)
        block = RowBlock(self._formats, env_ids.astype(np.int32), commands, step_times, actions, digests)
        return block if is_kept.all() else block.pick(is_kept.nonzero()[0])
