"""The episodes that have ended, read from the outcomes of delivered rows."""

from __future__ import annotations

import contextlib
import itertools
import operator
import pickle
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from vecenv.data.infos import Ending, agent_returns_in
from vecenv.rollouts import Episode

_RECENT, _KEPT = 100, 10_000
_MOST_UNREAD = 1 << 16  # bytes
_TABLE = np.dtype(
    [("env_id", "i8"), ("total_reward", "f8"), ("length", "i8"), ("crashed", "?"), ("ending", object)]
)
_SOURCES = {"total_reward": "episode_return", "length": "episode_length", "crashed": "crashed"}


# The arguments of `EpisodeLog.add`.
Delivered = tuple[np.ndarray, np.dtype, bytes, dict[int, Ending]]


def episodes_in(tables: Iterable[np.ndarray]) -> list[Episode]:
    rows = itertools.chain.from_iterable(table.tolist() for table in tables)
    return [_episode(*row) for row in rows]


def _episode(env: int, total_reward: float, length: int, crashed: bool, ending: Ending | None) -> Episode:
    if ending is None:
        return Episode(env, total_reward, length, crashed, {})
    return Episode(
        env,
        total_reward,
        length,
        crashed,
        pickle.loads(ending[0]),
        ending[1],
        agent_rewards=agent_returns_in(ending),
    )


class EpisodeLog:
    """Rows are read many at a time, into tables, so that an episode costs a step almost nothing."""

    def __init__(self) -> None:
        self._count = 0
        self._recent: deque[tuple[float, int]] = deque(maxlen=_RECENT)
        self._unread: list[Delivered] = []
        self._unread_bytes = 0
        self._kept: deque[tuple[int, np.ndarray]] = deque()  # each with the number of episodes up to its end
        self._watched: list[np.ndarray] | None = None

    def add(
        self, env_ids: np.ndarray, outcome_type: np.dtype, outcomes: bytes, endings: dict[int, Ending]
    ) -> None:
        """Some rows, of which at least one ends an episode. `endings` are by env."""
        self._unread.append((env_ids, outcome_type, outcomes, endings))
        self._unread_bytes += len(outcomes)
        if self._unread_bytes > _MOST_UNREAD:
            self._read()

    def add_agents_episodes(self, episodes: Sequence[tuple[float, int]]) -> None:
        """Of an env that has none as a whole. They show only in the statistics."""
        self._count += len(episodes)
        self._recent.extend(episodes)

    @contextlib.contextmanager
    def watching(self) -> Iterator[list[np.ndarray]]:
        """Gives a list that gets the episodes of this block."""
        self._read()
        tables: list[np.ndarray] = []
        self._watched = tables
        try:
            yield tables
        finally:
            if self._watched is tables:
                self.unwatch()

    def unwatch(self) -> None:
        """Each reset calls this too, since an interrupt can skip the end of a block."""
        if self._watched is not None:
            self._read()
        self._watched = None

    def pop(self) -> list[Episode]:
        self._read()
        kept, self._kept = self._kept, deque()
        return episodes_in(table for _, table in kept)[-_KEPT:]

    def summary(self) -> tuple[int, list[tuple[float, int]]]:
        """Of those that no failure truncated: how many, and the latest returns and lengths."""
        self._read()
        return self._count, list(self._recent)

    def resume(self, count: int, recent: Iterable[tuple[float, int]]) -> None:
        """From a `summary`."""
        self._read()
        self._count, self._recent = count, deque(recent, maxlen=_RECENT)

    def _read(self) -> None:
        unread, self._unread, self._unread_bytes = self._unread, [], 0
        for _, alike in itertools.groupby(unread, operator.itemgetter(1)):
            table = _table_of(list(alike))
            if self._watched is not None:
                self._watched.append(table)
            self._keep(table)

    def _keep(self, table: np.ndarray) -> None:
        whole = (~table["crashed"]).nonzero()[0]
        self._count += len(whole)
        self._recent.extend(table[whole[-_RECENT:]][["total_reward", "length"]].tolist())
        if len(table):
            total = len(table) + (self._kept[-1][0] if self._kept else 0)
            self._kept.append((total, table[-_KEPT:].copy()))
            while total - self._kept[0][0] >= _KEPT:
                self._kept.popleft()


def _table_of(delivered: list[Delivered]) -> np.ndarray:
    env_ids, types, outcomes, endings = zip(*delivered)
    records = np.frombuffer(b"".join(outcomes), types[0])
    over = records["episode_over"].nonzero()[0]
    table = np.empty(len(over), _TABLE)
    table["env_id"] = np.concatenate(env_ids)[over]
    for field, column in _SOURCES.items():
        table[field] = records[column][over]
    if any(endings):
        owners = np.cumsum(list(map(len, env_ids))).searchsorted(over, side="right")
        for row, (owner, env) in enumerate(zip(owners.tolist(), table["env_id"].tolist())):
            table["ending"][row] = endings[owner].get(env)
    return table
