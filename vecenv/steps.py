"""What a multi-agent pool returns, and how that is put together from the table's rows."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vecenv.data.spaces import OBJECT, Tree
from vecenv.vector.roster import Roster
from vecenv.vector.tensors import Field, Output


@dataclass(frozen=True)
class AgentBatch:
    """The agents of one behavior. Every field begins with the axes `[envs, agent slots]`."""

    obs: Any
    reward: Any
    terminated: Any
    truncated: Any
    present: Any
    active: Any
    action_mask: Any
    agent_id: Any
    group_id: Any
    group_reward: Any


@dataclass(frozen=True)
class MultiAgentStep:
    """One step or reset of some envs. The flags are for each env as a whole."""

    behaviors: dict[str, AgentBatch]
    new_behaviors: tuple[str, ...]
    state: Any
    team_reward: Any
    first: Any
    terminated: Any
    truncated: Any
    crashed: Any
    env_ids: np.ndarray
    infos: list[dict[Any, Any]]
    final: MultiAgentStep | None


Column = Callable[[str], np.ndarray]
Later = Callable[[], Any]


def _nothing() -> None:
    return None


class Assembly:
    """Collects every array of a step, so that all reach the device together, and then builds the step."""

    def __init__(self, output: Output, env_ids: Sequence[int]) -> None:
        self._output, self._env_ids = output, env_ids
        self._fields: list[Field] = []
        self._values: list[Any] = []

    def deliver(self) -> None:
        self._values = self._output.deliver(self._fields)

    def _add(self, array: np.ndarray, dtype: np.dtype | None = None) -> Later:
        """`array` must be nobody else's. The result can be called once `deliver` has run."""
        place = len(self._fields)
        self._fields.append((array, dtype or array.dtype))
        return lambda: self._values[place]

    def _add_tree(self, tree: Tree, column: Column, prefix: str, present: np.ndarray | None) -> Later:
        leaves: list[Any] = []
        absent = None if present is None or present.all() else ~present
        for i, leaf in enumerate(tree.leaves):
            array = column(f"{prefix}{i}")
            if absent is not None:
                array[absent] = 0
            leaves.append(
                _unpickle(array)
                if leaf.dtype is OBJECT
                else self._add(array, self._output.obs_dtype(leaf.dtype))
            )
        return lambda: tree.join(
            [self._output.finish_obs(leaf()) if callable(leaf) else leaf for leaf in leaves]
        )

    def _add_agents(self, roster: Roster, rows: Column) -> Later:
        def column(field: str) -> np.ndarray:
            return roster.merged(rows(f"{roster.name}/{field}"), self._env_ids)

        present, rewards = column("present"), self._output.reward_dtype
        parts = [
            self._add_tree(roster.obs, column, "obs", present),
            self._add(column("reward"), rewards),
            self._add(column("terminated")),
            self._add(column("truncated")),
            self._add(present),
            self._add(column("active")),
            self._add(~(column("forbidden") & present[..., None])) if roster.masked else _nothing,
            self._add(roster.agent_ids(column, present)),
            self._add(column("group") * present) if roster.groups else _nothing,
            self._add(column("group_reward"), rewards) if roster.groups else _nothing,
        ]
        return lambda: AgentBatch(*[part() for part in parts])

    def add_step(
        self, rows: Column, rosters: Mapping[str, Roster], state: Tree | None, team_reward: bool
    ) -> Callable[..., MultiAgentStep]:
        """`rows` gives a column's rows by name. The result takes `new_behaviors`, `infos` and `final`."""

        def column(name: str) -> np.ndarray:
            return rows(name).copy()

        behaviors = {name: self._add_agents(roster, rows) for name, roster in rosters.items()}
        parts = [
            _nothing if state is None else self._add_tree(state, column, "state", None),
            self._add(column("team_reward"), self._output.reward_dtype) if team_reward else _nothing,
            *[self._add(column(name)) for name in ("first", "terminated", "truncated", "crashed")],
        ]
        return functools.partial(self._build, behaviors, parts)

    def _build(
        self, behaviors: dict[str, Later], parts: list[Later], new: tuple[str, ...], infos: Any, final: Any
    ) -> MultiAgentStep:
        state, team_reward, first, terminated, truncated, crashed = [part() for part in parts]
        batches = {name: build() for name, build in behaviors.items()}
        env_ids = np.array(self._env_ids, np.int64)
        return MultiAgentStep(
            batches, new, state, team_reward, first, terminated, truncated, crashed, env_ids, infos, final
        )


def _unpickle(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return tuple(map(_unpickle, value))
    return pickle.loads(value) if value else None
