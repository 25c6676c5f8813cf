"""Which envs are running, which have a result, and which cannot be stepped."""

from __future__ import annotations

import time
from collections.abc import Iterable

from vecenv.errors import VecEnvError


class Ledger:
    def __init__(self, count: int) -> None:
        self.pending: set[int] = set()  # sent work whose result has not been received
        self.ready: list[tuple[float, list[int]]] = []  # of those, the finished, with the time
        self.ready_count = 0
        self.ended: set[int] = set()  # the episode is over, and no reset has followed
        self.stale = set(range(count))  # the current instance must be reset before it can step
        self.unusable = set(range(count))  # the caller must reset it
        self.errors: dict[int | None, VecEnvError] = {}  # not yet raised

    def finish(self, env_ids: list[int], when: float | None = None) -> None:
        self.ready.append((when or time.time(), env_ids))
        self.ready_count += len(env_ids)

    def unfinished(self) -> set[int]:
        return self.pending.difference(*(env_ids for _, env_ids in self.ready))

    def withdraw(self, env_ids: Iterable[int]) -> None:
        """Forget these envs' work, done or not."""
        gone = self.pending.intersection(env_ids)
        if gone:
            self.pending -= gone
            self.ready = [(when, [env for env in group if env not in gone]) for when, group in self.ready]
            self.ready_count = sum(len(group) for _, group in self.ready)

    def take_oldest(self, count: int) -> list[int]:
        self.ready.sort(key=lambda entry: entry[0])
        taken: list[int] = []
        while len(taken) < count:
            when, group = self.ready.pop(0)
            room = count - len(taken)
            taken += group[:room]
            if len(group) > room:
                self.ready.insert(0, (when, group[room:]))
        self.pending.difference_update(taken)
        self.ready_count -= count
        return taken

    def clear(self) -> None:
        self.pending.clear()
        self.ready.clear()
        self.ready_count = 0

    def raise_error(self) -> None:
        """Raise the oldest error, once, however many envs share it."""
        error = next(iter(self.errors.values()))
        self.errors = {env: other for env, other in self.errors.items() if other is not error}
        raise error
