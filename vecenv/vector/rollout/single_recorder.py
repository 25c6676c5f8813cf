"""From a single-agent pool's rows to a `Rollout`."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from vecenv.data.buffers import ENDED, Index
from vecenv.data.spaces import OBJECT
from vecenv.data.trajectory import Field, put_rows
from vecenv.nests import map_leaves
from vecenv.pool.batch import Batch
from vecenv.pool.row_table import RowTable
from vecenv.pool.states import Selection
from vecenv.pool.telemetry.episodes import episodes_in
from vecenv.rollouts import Rollout
from vecenv.tasks import EpisodeSteps
from vecenv.vector.rollout.objects import as_lists, first_column
from vecenv.vector.rollout.observers import SingleAgentObserver, begins_episode
from vecenv.vector.rollout.recorder import Recorder, numeric_rows


class SingleAgentRecorder(Recorder):
    """It keeps final observations apart until the end, when it fills `next_obs`."""

    def __init__(self, observer: SingleAgentObserver, *common: Any) -> None:
        super().__init__(observer, *common)
        results = observer.results
        actions = observer.actions
        self._results = results
        self._writer = actions
        self._pickled = [f"obs{i}" for i, leaf in enumerate(results.obs.leaves) if leaf.dtype is OBJECT]
        self._flat = results.obs.flat and not self._pickled
        self._obs: list[Field] = []
        self._next_obs: list[Field] = []  # filled at the end, but they must fit before anything is sent
        # For each batch with autoresets: the places of those rows, and each leaf of their last observations.
        self._finals: list[list[np.ndarray]] = []
        self._has_successors = False  # `next_obs` has the rows of `obs`

    def record(self, batch: Batch) -> Any:
        leaves = self._results.own_leaves(batch)
        places = self.places
        stepped = self.stepped
        if not stepped and not hasattr(self, "_outcomes"):
            add = self._trajectory.add
            self._obs = [add("obs", i, leaf, padding=None) for i, leaf in enumerate(leaves)]
            self._next_obs = [add("next_obs", i, leaf, padding=None) for i, leaf in enumerate(leaves)]
            self._outcomes = add("outcome", "all", batch.outcome_bytes)
            self._outcome_type = batch.outcome_type
        for field, leaf in zip(self._obs, leaves):
            field.put(places, leaf)
        self._outcomes.flat[places] = batch.outcome_bytes
        if stepped and batch.has_finals:
            own = batch.finals + places.start if isinstance(places, slice) else places[batch.finals]
            self._finals.append([own, *self._results.final_leaves(batch)])
        if stepped and self._info_keys and (batch.has_infos or batch.has_final_infos):
            self._record_infos(batch, places)
        if self._pickled:
            self._record_pickles(batch, places)
        return leaves[0] if self._flat else self._results.join(leaves, batch, last=False)

    def _record_pickles(self, batch: Batch, places: Index) -> None:
        for name in self._pickled:
            self._trajectory.put("pickled obs", name, places, batch.arrays[name][batch.rows])
            self._trajectory.put(
                "pickled next_obs", name, places, batch.arrays[name][batch.rows_before_resets()]
            )

    def _joined(self, numeric: list[Any], pickled: list[np.ndarray]) -> Any:
        tree = self._results.obs
        return tree.join(
            [
                as_lists(pickled.pop(0), leaf.label) if leaf.dtype is OBJECT else numeric.pop(0)
                for leaf in tree.leaves
            ]
        )

    def _pickles(self, kind: str) -> list[np.ndarray]:
        return [field.by_step() for field in self._trajectory.fields(f"pickled {kind}").values()]

    def record_table(self, table: RowTable) -> Any:
        output = self._output
        steps = table.steps
        count = table.num_envs
        for name, dtype in self._results.leaf_columns:
            obs, successors = table.column_twice(name, dtype)
            delivered = output.finish_obs(*output.deliver([obs]))
            is_shared = not (output.uploads or (output.casts_late and dtype.kind == "f"))
            self._obs.append(Field.over(steps, count, delivered))
            self._next_obs.append(
                Field.over(steps, count, output.deliver([successors])[0] if is_shared else delivered.clone())
            )
        self._has_successors = True
        self._outcomes = Field.over(steps, count, table.buffers.outcomes[: (steps + 1) * count])
        self._outcome_type = table.buffers.outcome_type
        batch = table.batch(1, steps + 1)
        if batch.has_finals:
            self._finals.append([batch.finals + count, *self._results.final_leaves(batch)])
        if self._pickled:
            self._record_pickles(table.batch(0, 1), slice(0, count))
            self._record_pickles(batch, slice(count, None))
        for step in range(1, steps + 1) if self._info_keys else ():
            batch = table.batch(step, step + 1)
            if batch.has_infos or batch.has_final_infos:
                self._record_infos(batch, slice(step * count, (step + 1) * count))
        return self._results.own_observations(table.batch(steps, steps + 1))

    def _firsts(self, result: Rollout[Any]) -> tuple[Any, Any]:
        return result.first, result.last_first

    def _record_infos(self, batch: Batch, places: Index) -> None:
        infos = batch.merged_infos() if batch.has_infos else {}
        last_infos = batch.merged_final_infos() if batch.has_final_infos else {}
        if self._misses_infos():
            for merged in (infos, last_infos):
                self._seen_keys.update(key for key in merged if f"_{key}" in merged)  # not the masks
        for key in self._info_keys:
            own_key = "crashed" if key == "env_crashed" else key  # as `step` renames it
            values, last = (numeric_rows(key, one.get(key, one.get(own_key))) for one in (infos, last_infos))
            if values is not None:
                values[batch.finals] = 0  # those are of resets
                self._keep_info(key, places, values)
            if last is not None:
                own = np.r_[places][batch.finals]
                self._keep_info(key, own, last[batch.finals])

    def write_actions(
        self, actions: Any, targets: dict[str, np.ndarray], selection: Selection
    ) -> tuple[str, ...]:
        columns = self._writer.write(actions, targets, selection)
        for name in columns:
            if name not in self._actions:
                self._trajectory.add("action", name, targets[name])
            self._actions[name].flat[self.places] = targets[name][selection.index]
        return columns

    def _result(self, last: Any, episodes: list[np.ndarray]) -> Rollout[Any]:
        output = self._output
        actions = self._writer.tree
        outcomes = self._outcomes.by_step().view(self._outcome_type)[..., 0]
        first = begins_episode(outcomes, self._same_step)
        after = outcomes[1:]
        # In next-step mode, a step from an episode's last observation is a reset.
        ignored = (outcomes["flags"][:-1] & ENDED).astype(bool) & (not self._same_step)
        fields = {
            "first": first[:-1],
            "last_first": first[-1].copy(),
            "reward": after["reward"].astype(output.reward_dtype),
            **{name: after[name].copy() for name in ("terminated", "truncated", "crashed")},
            "valid": ~(after["crashed"] | ignored),
        }
        later = {
            "next_obs": self._successors(ignored),
            "episodes": functools.partial(episodes_in, episodes),
        }
        return Rollout(
            obs=self._joined(
                [field.by_step()[:-1] for field in self._obs], [one[:-1] for one in self._pickles("obs")]
            ),
            actions=actions.join([self._kept_actions(f"action{i}") for i in range(len(actions.leaves))]),
            extras=self.extras.result({}),
            infos=self._kept_infos(self._results.info_keys),
            last_obs=last,
            _later=later,
            **dict(zip(fields, output.deliver(fields.values()))),
        )

    def _successors(self, ignored: np.ndarray) -> Any:
        """The next rows' observations, but for those that are a reset's."""
        output = self._output
        stayed = np.flatnonzero(ignored)
        columns = [np.concatenate(column) for column in zip(*self._finals)]
        for i, (obs, successors) in enumerate(zip(self._obs, self._next_obs)):
            if not self._has_successors:
                successors.put(slice(None), obs.flat)
            if columns:
                successors.put(columns[0], output.finish_obs(*output.deliver([columns[i + 1]])))
            if stayed.size:
                put_rows(successors.flat, stayed + self._trajectory.num_envs, obs.flat, stayed)
        pickles = [
            np.where(ignored, before[:-1], after[1:])
            for before, after in zip(self._pickles("obs"), self._pickles("next_obs"))
        ]
        return self._joined([field.by_step()[1:] for field in self._next_obs], pickles)

    def as_episode(self, result: Rollout[Any]) -> EpisodeSteps:
        tree = self._results.obs
        fields = {name: getattr(result, name) for name in ("obs", "actions", "reward", "extras")}
        return EpisodeSteps(
            **map_leaves(first_column, fields),
            last_obs=tree.join([leaf[0] for leaf in tree.split(result.last_obs)]),
        )
