"""What a policy is shown of some rows, and how its actions are taken. The same code serves in a worker."""

from __future__ import annotations

import abc
import functools
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from vecenv.data import pickling
from vecenv.data.buffers import ENDED, Index
from vecenv.data.spaces import Tree, length
from vecenv.pool.batch import Batch
from vecenv.pool.states import ActionWriter, Selection
from vecenv.vector.actions import SingleAgentActions, split_batch
from vecenv.vector.results import Results
from vecenv.vector.tensors import Output

# The arrays, and the rows in them, that some envs have last delivered.
LatestRows = Callable[[Selection], tuple[Mapping[str, np.ndarray], Index]]


def begins_episode(outcomes: np.ndarray, same_step: bool) -> np.ndarray:
    """Whether the observations that came with these outcomes do."""
    return np.where(outcomes["flags"] & ENDED, same_step, outcomes["episode_length"] == 0)


class Observer(abc.ABC):
    """For one kind of pool. `env_ids`, `first` and `info` are a policy's further inputs."""

    output: Output
    observe: Callable[..., Any]  # from a batch to what the policy sees
    write: ActionWriter  # returns the columns written; a bad batch is a `ValueError`, and changes nothing
    has_agents = (
        False  # else `observe` needs no batch that has been read, and no method below `info` has work
    )

    def env_ids(self, batch: Batch, seen: Any) -> Any:
        return self.output.deliver([batch.selection.array.copy()])[0]

    @abc.abstractmethod
    def first(self, batch: Batch, seen: Any) -> Any: ...

    @abc.abstractmethod
    def info(self, batch: Batch, seen: Any) -> Any: ...

    @abc.abstractmethod
    def map_actions(self, function: Callable[[Any], Any], actions: Any) -> Any:
        """On each leaf of the action space. Raises `BadData` if they are nested otherwise."""

    def as_given(
        self, actions: Any, targets: dict[str, np.ndarray], columns: tuple[str, ...]
    ) -> list[np.ndarray]:
        """For each of those columns, what a rollout keeps, unless that is just what was written."""
        return []

    def slots(self) -> dict[str, int]:
        """For each behavior, in the latest rows."""
        return {}

    def has_met_strangers(self) -> bool:
        """In a worker: whether the latest rows have agents to which the trainer has yet to give ids."""
        return False

    @abc.abstractmethod
    def for_worker(self, batch: Batch) -> Callable[[Output, LatestRows], Observer]:
        """What makes its like in the worker that stands at these rows. It can be pickled."""


class SingleAgentObserver(Observer):
    """A policy sees observations."""

    def __init__(self, results: Results, actions: SingleAgentActions, same_step: Callable[[], bool]) -> None:
        self.output = results.output
        self.results = results
        self.actions = actions
        self._same_step = same_step
        # As they are, since each further call would run cold at every step.
        self.observe = results.own_observations
        self.write = actions.write
        self._for_worker: Callable[[Output, LatestRows], Observer] | None = None

    def first(self, batch: Batch, seen: Any) -> Any:
        return self.output.deliver([begins_episode(batch.records(), self._same_step())])[0]

    def info(self, batch: Batch, seen: Any) -> Any:
        return self.results.infos(batch) if batch.has_infos else {}

    def map_actions(self, function: Callable[[Any], Any], actions: Any) -> Any:
        tree = self.actions.tree
        return tree.join(list(map(function, split_batch(tree, actions, length(actions) or 0))))

    def for_worker(self, batch: Batch) -> Callable[[Output, LatestRows], Observer]:
        if self._for_worker is None:
            trees = pickling.dumps((self.results.obs, self.actions.tree))
            self._for_worker = functools.partial(_in_worker, trees, self._same_step())
        return self._for_worker


@functools.lru_cache(maxsize=1)
def _opened(trees: bytes) -> tuple[Tree, Tree]:
    return pickle.loads(trees)


def _in_worker(trees: bytes, same_step: bool, output: Output, _: LatestRows) -> Observer:
    obs, actions = _opened(trees)
    return SingleAgentObserver(
        Results(obs, output, same_step, {}), SingleAgentActions(actions), lambda: same_step
    )
