"""The actions and digests of many envs' rows, in the order in which they were received.

Episodes differ in length without bound, so they share no table of `[steps, envs]`. Rows are kept in a few
large blocks instead, which are sorted by env only when an env has to be replayed.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from vecenv.data.recordings import Stretch, join_digests, sizes_of
from vecenv.transport.queues import ORDERED_RESET, SEQUENCE_SHIFT, format_of

_SLACK = 1 << 20  # bytes of rows that nobody needs, beyond as many as are needed


@dataclass
class RowBlock:
    """Rows with the same columns. Each array has a value for each row."""

    formats: tuple[tuple[str, ...], ...]  # the action columns that each format number stands for
    env_ids: np.ndarray
    commands: np.ndarray
    step_times: np.ndarray
    actions: dict[str, np.ndarray]
    digests: dict[str, np.ndarray]

    def __len__(self) -> int:
        return len(self.env_ids)

    @property
    def layout(self) -> Any:
        return self.formats, [column.shape[1:] for column in self.actions.values()], list(self.digests)

    def sizes(self) -> np.ndarray:
        """The bytes of each row."""
        arrays = [
            self.env_ids,
            self.commands,
            self.step_times,
            *self.actions.values(),
            *self.digests.values(),
        ]
        fixed = sum(array[:1].nbytes for array in arrays if array.dtype != object)
        return sum((sizes_of(array) for array in arrays if array.dtype == object), np.full(len(self), fixed))

    def pick(self, rows: np.ndarray) -> RowBlock:
        return RowBlock(
            self.formats,
            self.env_ids[rows],
            self.commands[rows],
            self.step_times[rows],
            {name: column[rows] for name, column in self.actions.items()},
            {name: column[rows] for name, column in self.digests.items()},
        )

    def since(self, sequences: np.ndarray) -> RowBlock:
        """Each env's rows from a sequence number on."""
        is_kept = self.commands >> SEQUENCE_SHIFT >= sequences[self.env_ids]
        return self if is_kept.all() else self.pick(is_kept.nonzero()[0])


def _join(blocks: list[RowBlock]) -> RowBlock:
    first = blocks[0]
    if len(blocks) == 1:
        return first
    return RowBlock(
        first.formats,
        np.concatenate([block.env_ids for block in blocks]),
        np.concatenate([block.commands for block in blocks]),
        np.concatenate([block.step_times for block in blocks]),
        {name: np.concatenate([block.actions[name] for block in blocks]) for name in first.actions},
        {name: np.concatenate([block.digests[name] for block in blocks]) for name in first.digests},
    )


class RowBlocks:
    """The rows that some env may need. `since` has the first sequence number that each does."""

    def __init__(self) -> None:
        self._blocks: list[RowBlock] = []
        self._bytes = 0

    def add(self, block: RowBlock, size: int) -> None:
        self._blocks.append(block)
        self._bytes += size

    def tidy(self, since: np.ndarray, needed: int) -> None:
        """Drop the other rows, once they outweigh the `needed` bytes."""
        if self._bytes > 2 * needed + _SLACK:
            self._compact(since)
            self._bytes = needed

    def _compact(self, since: np.ndarray) -> None:
        kept = filter(None, (block.since(since) for block in self._blocks))
        self._blocks = [
            _join(list(alike)) for _, alike in itertools.groupby(kept, lambda block: block.layout)
        ]

    def hand_out(self, found: dict[int, EnvRows], since: np.ndarray) -> None:
        """Give each of these envs its rows."""
        self._compact(since)
        for block in self._blocks:
            order = block.env_ids.argsort(kind="stable")
            bounds = block.env_ids[order].searchsorted(np.arange(len(since) + 1)).tolist()
            for env, rows in found.items():
                if bounds[env] < bounds[env + 1]:
                    rows.add(block.pick(order[bounds[env] : bounds[env + 1]]))


class EnvRows:
    """One env's rows, oldest first."""

    def __init__(self, begins_with_start: bool) -> None:
        self._begins_with_start = begins_with_start
        self.sequences = np.zeros(0, np.int64)
        self.stretches: list[Stretch] = []
        self.step_time = 0
        self._digests: list[tuple[int, dict[str, np.ndarray]]] = []

    def add(self, block: RowBlock) -> None:
        # A row that was looked at before it was received, or around an interrupt, is there twice.
        sequences = block.commands >> SEQUENCE_SHIFT
        is_new = np.diff(sequences, prepend=self.sequences[-1] if len(self.sequences) else -1) > 0
        block = block.pick(is_new.nonzero()[0])
        numbers = format_of(block.commands)
        if self._begins_with_start and not len(self.sequences):  # whose row stands for its reset alone
            numbers[0] = ORDERED_RESET
            block.step_times[0] = 0
        self.sequences = np.concatenate([self.sequences, sequences[is_new]])
        self.step_time += int(block.step_times.sum())
        self._digests.append((len(block), block.digests))
        bounds = [*np.diff(numbers, prepend=-1).nonzero()[0].tolist(), len(block)]
        for first, end in itertools.pairwise(bounds):
            if numbers[first] == ORDERED_RESET:
                self.stretches += [Stretch(1)] * (end - first)
            else:
                columns = block.formats[numbers[first]]
                actions = tuple(block.actions[name][first:end] for name in columns)
                self.stretches.append(Stretch(end - first, columns, actions))

    @property
    def digests(self) -> dict[str, np.ndarray]:
        return join_digests(self._digests)
