"""Copying the bytes of each batch of rows as it is received, and digesting them later.

Most are never digested, since their envs have begun new episodes by then.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from vecenv.data.digests import RowDigests, Tap, rows_in, tap
from vecenv.data.infos import count_of_keys
from vecenv.data.recordings import sizes_of
from vecenv.pool.recovery.row_blocks import RowBlock
from vecenv.pool.rows import Rows
from vecenv.pool.states import StateChange
from vecenv.transport.queues import SEQUENCE_SHIFT, UNPLAYED, Queues, format_of

_OVERHEAD = 48  # bytes for each piece


class Segment(NamedTuple):
    """Batches that wait to be digested."""

    intake: Intake
    pieces: list[Any]
    sequence: int  # of the latest, or later
    size: int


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

    def taps_for(self, change: StateChange) -> tuple[Intake, bytes, list[Tap], int]:
        """With the envs before them, and after them about how many bytes a batch takes."""
        selection = change.selection
        taps = [tap(self._queues.commands, selection.index)]
        for column in self._actions.values():
            is_pickled = column.dtype == object
            taps.append(
                functools.partial(column.take, selection.array)
                if is_pickled
                else tap(column, selection.index)
            )
        taps += self.digests.taps(change.rows)
        pieces = [read() for read in taps]
        size = sum(_OVERHEAD + (len(one) if type(one) is bytes else sizes_of(one).sum()) for one in pieces)
        return self, selection.array.tobytes(), taps, int(size)

    def seal(self, sequence: int, size: int) -> Segment:
        """Take the pieces so far. No row among them is later than that sequence number."""
        pieces = self.pieces
        self.pieces = []
        return Segment(self, pieces, sequence, size)

    def block_of(self, pieces: list[Any], since: np.ndarray) -> RowBlock | None:
        """The rows that envs have played, each from its sequence number in `since` on."""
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
