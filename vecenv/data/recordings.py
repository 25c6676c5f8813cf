"""All that it takes to play an env's episode again: how it began, what was done since, and what came of it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from vecenv.data.pickling import Pickled
from vecenv.data.snapshots import Snapshot

# Kinds of change.
SET_ATTR = "set_attr"
SET_OPTIONS = "set_reset_options"
CALL_EFFECT = "call"  # a part of the env's state that a call has changed

# Among a reset's options: the attributes that a task sets for that episode. So a recording has them too.
TASK_ATTRIBUTES = "vecenv.attrs"


class EpisodeStart(NamedTuple):
    """An env just before a reset. A worker sends it in the payload of that reset's row."""

    state: Snapshot  # its kept state and its generators
    seed: int | None  # of the reset
    ctx_seed: int
    steps: int  # that it had finished
    episodes: int
    earlier_episodes: int  # those of earlier instances in its worker, which count toward a recycling
    autoresets: bool  # in the step that ends an episode
    file_sizes: dict[str, int]  # of its Monitors, by layer


class Stretch(NamedTuple):
    """Rows that came about in one way: steps with these action columns or, without any, resets."""

    rows: int
    columns: tuple[str, ...] | None = None
    actions: tuple[np.ndarray, ...] = ()  # for each column, with a value for each row
    seed: int | None = None
    options: Pickled | None = None


class Change(NamedTuple):
    """Something that the caller did to an env between two rows."""

    after: int  # so many rows; in the trainer's journal, a sequence number
    kind: str
    name: str  # of the attribute, or the key of the part
    value: Pickled | None


@dataclass(frozen=True)
class Recording:
    """One env's rows from a start on. The first is that start's reset.

    It may span several episodes: a start is not saved where that would cost too much, or in the middle of a game.
    """

    start: EpisodeStart
    attributes: dict[str, Pickled]  # from `set_attr`, before the start
    options: Pickled | None  # from `set_reset_options`, likewise
    stretches: list[Stretch]
    changes: list[Change] = field(default_factory=list)
    digests: dict[str, np.ndarray] = field(default_factory=dict)  # by column, with one for each row
    last: dict[str, int] = field(default_factory=dict)  # checksums of the last row's columns, whole
    seconds: float = 0.0  # that its steps took, at least

    @property
    def rows(self) -> int:
        return sum(stretch.rows for stretch in self.stretches)

    @property
    def nbytes(self) -> int:
        actions = [column for stretch in self.stretches for column in stretch.actions]
        return sum(int(sizes_of(column).sum()) for column in [*actions, *self.digests.values()])

    def then(self, stretch: Stretch) -> Recording:
        """With a last row that has no digest, since it never came."""
        return replace(self, stretches=[*self.stretches, stretch])


def sizes_of(column: np.ndarray) -> np.ndarray:
    """The bytes that each row takes. An object column holds pickles."""
    if column.dtype != object:
        return np.full(len(column), column[:1].nbytes)
    return np.array([64 + (len(data) if data else 0) for data in column], np.int64)


def join_digests(parts: list[tuple[int, dict[str, np.ndarray]]]) -> dict[str, np.ndarray]:
    """Each part has its number of rows. A column that is missing counts as zeros, whose digest is zero."""
    names = dict.fromkeys(name for _, digests in parts for name in digests)
    return {
        name: np.concatenate([digests.get(name, np.zeros(rows, np.uint32)) for rows, digests in parts])
        for name in names
    }
