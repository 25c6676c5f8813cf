"""What the recorders of both kinds of pool share."""

from __future__ import annotations

import abc
import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from vecenv.data.buffers import Index
from vecenv.data.spaces import OBJECT
from vecenv.data.trajectory import Trajectory
from vecenv.pool.batch import Batch
from vecenv.pool.row_table import RowTable
from vecenv.pool.states import Selection
from vecenv.tasks import EpisodeSteps
from vecenv.vector.rollout.hidden import HIDDEN, HiddenState
from vecenv.vector.rollout.info_keys import InfoKeys
from vecenv.vector.rollout.memory import RolloutBudget
from vecenv.vector.rollout.objects import as_lists
from vecenv.vector.rollout.observers import Observer
from vecenv.vector.rollout.policy import Extras


class Recorder(abc.ABC):
    """Fills the trajectory of one rollout, and makes the result from it."""

    places: Index  # of the envs whose turn it is
    stepped: bool  # false for the rows that the rollout begins from

    def __init__(
        self,
        observer: Observer,
        budget: RolloutBudget,
        same_step: bool,
        info_keys: list[Any],
        hidden: HiddenState | None,
    ) -> None:
        self._budget = budget
        self._output = output = observer.output
        self._hidden = hidden
        self._same_step = same_step
        self._info_keys = info_keys
        self._trajectory = trajectory = Trajectory(budget.steps, budget.num_envs, budget.allocate)
        self._actions = trajectory.fields("action")
        self._infos = trajectory.fields("info")
        self.extras = Extras(trajectory, output)
        self._seen_keys: set[Any] = set()  # of infos, while some that were asked for are missing

    @abc.abstractmethod
    def record(self, batch: Batch) -> Any:
        """Returns what the policy sees."""

    @abc.abstractmethod
    def record_table(self, table: RowTable) -> Any:
        """All rows at once. Returns what the policy would see next."""

    def keep_actions(self, column: str, places: Index, values: np.ndarray) -> None:
        self._trajectory.put("action", column, places, values)

    @abc.abstractmethod
    def write_actions(
        self, actions: Any, targets: dict[str, np.ndarray], selection: Selection
    ) -> tuple[str, ...]:
        """An `ActionWriter` that also keeps them."""

    def result(self, last: Any, episodes: list[np.ndarray]) -> Any:
        with self._budget.refusing("more memory for its result"):
            result = self._result(last, episodes)
            if self._hidden is None:
                return result
            hidden, last_hidden = self._hidden.result(result.extras.pop(HIDDEN), *self._firsts(result))
            return replace(result, hidden=hidden, last_hidden=last_hidden)

    @abc.abstractmethod
    def _firsts(self, result: Any) -> tuple[Any, Any]:
        """Where its observations begin an episode, and where its last ones do."""

    @abc.abstractmethod
    def _result(self, last: Any, episodes: list[np.ndarray]) -> Any: ...

    @abc.abstractmethod
    def as_episode(self, result: Any) -> EpisodeSteps:
        """Of a rollout of one env."""

    def slots(self) -> Mapping[str, int]:
        """For each behavior, in the latest rows."""
        return {}

    def _kept_actions(self, leaf: str) -> Any:
        """A float leaf has a column for each precision, and each row was written in one of them."""
        fields = [field for column, field in self._actions.items() if column.rpartition("#")[0] == leaf]
        if fields[0].flat.dtype == OBJECT:
            return as_lists(fields[0].by_step()[:-1], "an action")
        return self._output.deliver([functools.reduce(np.add, [field.by_step()[:-1] for field in fields])])[0]

    def _keep_info(self, key: Any, places: Index, values: np.ndarray) -> None:
        known = self._infos.get(key)
        if known is not None and known.shape != values.shape[1:]:
            raise ValueError(f"info[{key!r}] has had the shapes {known.shape} and {values.shape[1:]}")
        self._trajectory.put("info", key, places, values.astype(self._output.reward_dtype))

    def _misses_infos(self) -> bool:
        return len(self._infos) < len(self._info_keys)

    def _kept_infos(self, known: InfoKeys) -> dict[Any, Any]:
        known.review(self._info_keys, self._infos.keys(), self._seen_keys)
        absent = (self._trajectory.steps, self._trajectory.num_envs), self._output.reward_dtype
        arrays = [
            self._infos[k].by_step()[1:] if k in self._infos else np.zeros(*absent) for k in self._info_keys
        ]
        return dict(zip(self._info_keys, self._output.deliver(arrays)))


def numeric_rows(key: Any, values: Any) -> np.ndarray | None:
    """An info's values as one array, with zero for those that are no numbers. `None` if none is."""
    if isinstance(values, np.ndarray) and values.dtype != OBJECT:
        return values if values.dtype.kind in "biuf" else None
    found = {
        row: array
        for row, value in enumerate(values if isinstance(values, list | np.ndarray) else ())
        if isinstance(value, int | float | np.generic | np.ndarray)
        and (array := np.asarray(value)).dtype.kind in "biuf"
    }
    shapes = {array.shape for array in found.values()}
    if len(shapes) > 1:
        raise ValueError(f"info[{key!r}] has had the shapes {' and '.join(map(str, sorted(shapes)))}")
    if not found:
        return None
    rows = np.zeros((len(values), *shapes.pop()))
    rows[list(found)] = list(found.values())
    return rows
