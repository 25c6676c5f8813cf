"""From a multi-agent pool's steps to a `MultiAgentRollout`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from vecenv.data import infos
from vecenv.data.buffers import Index
from vecenv.data.spaces import OBJECT, Tree
from vecenv.nests import Path, map_leaves
from vecenv.pool.batch import Batch
from vecenv.pool.row_table import RowTable
from vecenv.pool.states import Selection
from vecenv.pool.telemetry.episodes import episodes_in
from vecenv.rollouts import MultiAgentRollout
from vecenv.steps import AgentBatch, MultiAgentStep
from vecenv.tasks import EpisodeSteps
from vecenv.vector.agents.observer import MultiAgentObserver
from vecenv.vector.rollout.objects import as_lists, first_column, pickled_rows, pickled_slots
from vecenv.vector.rollout.recorder import Recorder, numeric_rows

# What a slot that is not present holds, where that is not zero.
_PADDING = {"action_mask": 1, "agent_id": -1}
_ENV_FIELDS = "state", "team_reward", "first", "terminated", "truncated", "crashed", "env_ids"


def _map_arrays(function: Callable[[Path, Any], Any], step: MultiAgentStep[Any]) -> dict[str, Any]:
    """A path begins with a behavior's name or `None`, and a field."""
    fields = map_leaves(function, {name: getattr(step, name) for name in _ENV_FIELDS}, (None,))
    fields["behaviors"] = map_leaves(function, {name: vars(batch) for name, batch in step.behaviors.items()})
    return fields


def _has_objects(tree: Tree) -> bool:
    return any(leaf.dtype is OBJECT for leaf in tree.leaves)


def _map_objects(function: Callable[[Any], Any], tree: Tree, value: Any) -> Any:
    parts = zip(tree.leaves, tree.split(value))
    return tree.join([function(part) if leaf.dtype is OBJECT else part for leaf, part in parts])


def _as_result(values: Any) -> Any:
    return (
        as_lists(values, "an observation")
        if isinstance(values, np.ndarray) and values.dtype == OBJECT
        else values
    )


class MultiAgentRecorder(Recorder):
    """It keeps each step twice: as the policy saw it, and as it was before any reset."""

    def __init__(self, observer: MultiAgentObserver, *common: Any) -> None:
        super().__init__(observer, *common)
        self._observer = observer
        self._assembly = observer.assembly
        self._new: tuple[str, ...] = ()
        self._slots: dict[str, int] = {}

    def slots(self) -> Mapping[str, int]:
        return self._slots

    def record(self, batch: Batch) -> MultiAgentStep[Any]:
        step = self._observer.observe(batch)
        places = self.places
        if step.new_behaviors:
            self._new += step.new_behaviors
        self._slots = {name: agents.active.shape[1] for name, agents in step.behaviors.items()}
        result = step.final or step
        # A rollout's first rows are no results, but their tables must fit before anything is sent.
        # Infos are unpacked anew for each, since they may hold arrays and lists.
        self._put("seen", places, step, batch.info_dicts())
        self._put("result", places, result, batch.info_dicts(before_resets=True))
        if self.stepped and self._misses_infos():
            self._seen_keys.update(*result.infos)
        for key in self._info_keys if self.stepped else ():
            if (values := numeric_rows(key, [info.get(key) for info in result.infos])) is not None:
                self._keep_info(key, places, values)
        return step

    def record_table(self, table: RowTable) -> MultiAgentStep[Any]:
        for first, end in ((0, 1), (1, table.steps + 1)):
            self.places = slice(first * table.num_envs, end * table.num_envs)
            self.stepped = first > 0
            self.record(table.batch(first, end))
        return self._observer.observe(table.batch(table.steps, table.steps + 1))

    def _firsts(self, result: MultiAgentRollout[Any]) -> tuple[Any, Any]:
        return result.seen.first, result.last.first

    def _put(self, kind: str, places: Index, step: MultiAgentStep[Any], own_infos: list[Any]) -> None:
        put = functools.partial(self._trajectory.put, kind)
        _map_arrays(
            lambda path, values: put(path, places, values, _PADDING.get(path[1], 0)), self._pickled(step)
        )
        put("infos", places, infos.objects(dict(enumerate(own_infos)), len(own_infos)))

    def _pickled(self, step: MultiAgentStep[Any]) -> MultiAgentStep[Any]:
        """With an array of pickles for each leaf that has no fixed shape."""
        assembly = self._assembly
        behaviors = dict(step.behaviors)
        for name, agents in step.behaviors.items():
            tree = assembly.rosters[name].obs
            if _has_objects(tree):
                behaviors[name] = replace(agents, obs=_map_objects(pickled_slots, tree, agents.obs))
                step = replace(step, behaviors=behaviors)
        if assembly.state is not None and _has_objects(assembly.state):
            return replace(step, state=_map_objects(pickled_rows, assembly.state, step.state))
        return step

    def as_episode(self, result: MultiAgentRollout[Any]) -> EpisodeSteps:
        seen = result.seen.behaviors
        fields = {
            "obs": {name: agents.obs for name, agents in seen.items()},
            "active": {name: agents.active for name, agents in seen.items()},
            "reward": {name: agents.reward for name, agents in result.result.behaviors.items()},
            "actions": result.actions,
            "extras": result.extras,
        }
        last_obs = {}
        for name, agents in result.last.behaviors.items():
            tree = self._assembly.rosters[name].obs
            last_obs[name] = tree.join([leaf[0] for leaf in tree.split(agents.obs)])
        return EpisodeSteps(**map_leaves(first_column, fields), last_obs=last_obs)

    def write_actions(
        self, actions: Any, targets: dict[str, np.ndarray], selection: Selection
    ) -> tuple[str, ...]:
        columns = self._observer.write(actions, targets, selection)
        for column, values in zip(columns, self._observer.as_given(actions, targets, columns)):
            self.keep_actions(column, self.places, values)
        return columns

    def _result(self, last: MultiAgentStep[Any], episodes: list[np.ndarray]) -> MultiAgentRollout[Any]:
        seen = self._stacked("seen", last, slice(-1))
        result = self._stacked("result", last, slice(1, None))
        valid = ~result.crashed
        if not self._same_step:  # a step from an episode's last observation is a reset
            valid &= ~(seen.terminated | seen.truncated)
        actions = {name: self._actions_of(name, slots) for name, slots in self._slots.items()}
        extras = self.extras.result(self._slots)
        kept_infos = self._kept_infos(self._assembly.info_keys)
        return MultiAgentRollout(
            seen, result, last, actions, extras, valid, episodes_in(episodes), kept_infos
        )

    def _stacked(self, kind: str, last: MultiAgentStep[Any], steps: slice) -> MultiAgentStep[Any]:
        kept = self._trajectory.fields(kind)
        fields = _map_arrays(lambda path, _: _as_result(kept[path].by_step()[steps]), self._pickled(last))
        fields["behaviors"] = {name: AgentBatch(**agents) for name, agents in fields["behaviors"].items()}
        all_infos = kept["infos"].by_step()[steps].tolist()
        return replace(last, **fields, new_behaviors=self._new, infos=all_infos, final=None)

    def _actions_of(self, name: str, slots: int) -> Any:
        tree = self._assembly.rosters[name].actions
        leaves = []
        for i, leaf in enumerate(tree.leaves):
            key = f"{name}/action{i}"
            given = [column for column in self._actions if column.rpartition("#")[0] == key]
            for column in given or [f"{key}#"]:  # putting no rows makes the table, or widens it
                self._trajectory.put(
                    "action", column, slice(0, 0), np.zeros((0, slots, *leaf.shape), leaf.dtype)
                )
            leaves.append(self._kept_actions(key))
        return tree.join(leaves)
