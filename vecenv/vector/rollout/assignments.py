"""Which episode an env plays next: any from a list of tasks, or its own of `evaluate`'s rounds."""

from __future__ import annotations

import numbers
import reprlib
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from vecenv.data.pickling import Pickled
from vecenv.data.recordings import TASK_ATTRIBUTES
from vecenv.data.spaces import to_numpy
from vecenv.data.text import LINE_LIMIT, plain_text
from vecenv.pool.members import EnvRecord, derived_seed
from vecenv.pool.pool import Pool
from vecenv.tasks import Task
from vecenv.vector.rollout.task_errors import naming

READ_AHEAD = 1000  # tasks, in search of one for an env as it is built
_BRIEF = reprlib.Repr()
_BRIEF.maxother = 200


@dataclass(eq=False)
class Assignment:
    """One episode for each of these rows of an env object."""

    seed: int
    env_ids: Sequence[int] = ()
    options: Pickled | None = None
    kwargs: Pickled | None = None
    task: Task | None = None
    index: int | None = None
    is_one_try: bool = True  # a failure in its reset counts as a try
    counts_tries: bool = True  # else only the restart budget ends them

    @property
    def name(self) -> str:
        return "" if self.task is None else _name_of(self.index, self.task)


class Assignments(Protocol):
    """A source of them."""

    def next_for(self, env: EnvRecord) -> Assignment | None: ...


def _name_of(index: int | None, task: Any) -> str:
    return f"task {index}, {plain_text(_BRIEF.repr(task), LINE_LIMIT)}"


def unused_seed(pool: Pool) -> int:
    """`make`'s, until a reset has used it, and then one that depends on how far the run has come."""
    first = pool.facts.envs[0]
    if not pool.was_reset and first.first_seed is not None:
        return first.first_seed
    return derived_seed(first.latest_seed, pool.counters.steps, 0, 0, 1)


class Rounds:
    """In round `r`, env `i` plays episode `r * N + i`. A batched env's rows can only be reset together."""

    def __init__(self, pool: Pool, count: int, seeds: Sequence[int]) -> None:
        self._described = pool.descriptions.of_env
        self._count = count
        self._seeds = seeds
        self._played: dict[EnvRecord, int] = {}  # its rounds, times the number of envs

    def next_for(self, env: EnvRecord) -> Assignment | None:
        first = self._played.get(env, 0)
        self._played[env] = first + len(self._seeds)
        env_ids = [row for row in env.env_ids if first + row < self._count]
        takes_seed = self._described[env.index].takes_seed
        seed = self._seeds[env.index] + first
        # An env that has never got through a reset is at fault itself, and not its episode.
        is_one_try = takes_seed and env.ran
        return Assignment(seed, env_ids, is_one_try=is_one_try, counts_tries=takes_seed) if env_ids else None


def _as_task(index: int, given: Any) -> Task:
    if isinstance(given, Task):
        return given
    seed = to_numpy(given)
    seed = seed[()] if isinstance(seed, np.ndarray) else seed
    with naming(map(_name_of, [index], [given])):
        if isinstance(seed, bool) or not isinstance(seed, numbers.Integral):
            raise TypeError(f"a task must be a vecenv.Task or an int, not a {type(given).__name__}")
        return Task(int(seed))


class TaskList:
    """It reads a task only when an env is free, and reads ahead only where that may save a rebuild."""

    def __init__(self, pool: Pool, tasks: Any) -> None:
        if isinstance(tasks, str | bytes | Mapping) or not isinstance(tasks, Iterable):
            raise TypeError(f"tasks must be a list or other iterable of tasks, not a {type(tasks).__name__}")
        if isinstance(tasks, list | tuple):
            for entry in enumerate(tasks):
                _as_task(*entry)
        self._pool = pool
        self._unread = enumerate(tasks)
        self._base_seed = unused_seed(pool)
        self._kwargs: dict[bytes, Pickled] = {}  # by a pickle, so that equal ones are one object
        self._waiting: dict[Pickled | None, deque[Assignment]] = {}  # by their kwargs, oldest first
        self._count_waiting = 0

    def next_for(self, env: EnvRecord) -> Assignment | None:
        while env.task_kwargs not in self._waiting and self._count_waiting < READ_AHEAD:
            if not self._read():
                break
        if not self._waiting:
            return None
        kwargs = env.task_kwargs if env.task_kwargs in self._waiting else self._most_wanted()
        assignment = self._waiting[kwargs].popleft()
        self._count_waiting -= 1
        if not self._waiting[kwargs]:
            del self._waiting[kwargs]
        assignment.env_ids = env.env_ids
        return assignment

    def _most_wanted(self) -> Pickled | None:
        """The kwargs of the oldest task that no env is built for, or else those with the most tasks for each env."""
        built = [env.task_kwargs for env in self._pool.facts.objects]
        known = set(built)
        self._kwargs = {key: one for key, one in self._kwargs.items() if one in known or one in self._waiting}
        for kwargs in self._waiting:
            if kwargs not in known:
                return kwargs
        return max(self._waiting, key=lambda kwargs: len(self._waiting[kwargs]) / built.count(kwargs))

    def _read(self) -> bool:
        """Returns false at the end."""
        entry = next(self._unread, None)
        if entry is None:
            return False
        index = entry[0]
        task = _as_task(*entry)
        seed = derived_seed(self._base_seed, index) if task.seed is None else task.seed
        options = task.options
        if task.attrs:
            options = {**(options or {}), TASK_ATTRIBUTES: task.attrs}
        with naming(map(_name_of, [index], [task])):
            pickled = None if options is None else self._pickled(options, "its options and attrs")
            kwargs = self._kwargs_of(task.env_kwargs) if task.env_kwargs else None
        self._waiting.setdefault(kwargs, deque()).append(Assignment(seed, (), pickled, kwargs, task, index))
        self._count_waiting += 1
        return True

    def _pickled(self, value: Any, name: str) -> Pickled:
        return Pickled(value, name, live=self._pool.settings.inline)

    def _kwargs_of(self, given: Mapping[str, Any]) -> Pickled:
        pickled = self._pickled(dict(sorted(given.items())), "env_kwargs")
        try:
            return self._kwargs.setdefault(pickled.data, pickled)
        except TypeError:  # with `num_workers=0` they need not be picklable
            return pickled
