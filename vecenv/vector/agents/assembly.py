"""From a batch of multi-agent rows to a `MultiAgentStep`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from vecenv.data import pickling
from vecenv.data.buffers import ENDED, Index
from vecenv.data.descriptions import Description
from vecenv.data.padding import PaddedTree
from vecenv.data.spaces import OBJECT, Tree
from vecenv.pool.batch import Batch
from vecenv.steps import AgentBatch, MultiAgentStep
from vecenv.vector.agents.roster import AgentRows, Roster
from vecenv.vector.rollout.info_keys import InfoKeys
from vecenv.vector.tensors import Output

_ENV_FLAGS = "first", "terminated", "truncated", "crashed"


class Assembly:
    """Collects a step's fields in one list, so that all reach the device together, and then builds the step."""

    def __init__(self, output: Output, same_step: bool) -> None:
        self.rosters: dict[str, Roster] = {}
        self.state: Tree | None = None
        self.padded_state: PaddedTree | None = None
        self.team_reward = False
        self.episode_limit: int | None = None
        self.info_keys = InfoKeys()
        self.output = output
        self.same_step = same_step

    def merge(self, changes: list[tuple[int, Description]]) -> None:
        """Take in what envs have said of themselves since the last time. An interrupt only makes it repeat."""
        if not changes:
            return
        taken = changes[:]
        # In env order, so that slots do not depend on which worker was faster.
        for _, described in sorted(taken, key=lambda change: change[0]):
            for name, behavior in described.behaviors.items():
                if name not in self.rosters:
                    self.rosters[name] = Roster(name, behavior, described.pads)
                self.rosters[name].include(described.roster_key, behavior)
            if self.state is None and described.state_space is not None:
                self.state = Tree(described.state_space, "state")
            if self.state is not None and described.state_space is not None and described.pads:
                self.padded_state = self.padded_state or PaddedTree(self.state)
                self.state = self.padded_state.include(described.state_space, "", described.roster_key)
            if described.episode_limit is not None:
                self.episode_limit = max(self.episode_limit or 0, described.episode_limit)
            self.team_reward = self.team_reward or described.team_reward
        del changes[: len(taken)]

    def step(self, batch: Batch, new: tuple[str, ...], untouched: Sequence[int] = ()) -> MultiAgentStep[Any]:
        """`untouched` are the positions of envs that a partial reset left alone."""
        infos = batch.info_dicts()
        if not batch.has_finals:
            fields = self._fields(batch.arrays, batch.rows, batch.rows, list(untouched))
            return self._build(self._deliver(fields), batch, new, infos, None)
        last = batch.rows_before_resets()
        last_infos = batch.info_dicts(before_resets=True)
        fields = self._fields(batch.arrays, last, last, []) + self._fields(batch.arrays, batch.rows, last, [])
        values = self._deliver(fields)
        return self._build(values, batch, new, infos, self._build(values, batch, new, last_infos, None))

    def _deliver(self, fields: list[Any]) -> Iterator[Any]:
        delivered = iter(self.output.deliver([field for field in fields if type(field) is np.ndarray]))
        return iter([next(delivered) if type(field) is np.ndarray else field for field in fields])

    def _fields(
        self, arrays: Mapping[str, np.ndarray], rows: Index, outcome_rows: Index, untouched: list[int]
    ) -> list[Any]:
        """In the order in which `_build` takes them. Outcomes may be of an earlier episode than views."""
        fields: list[Any] = []
        for roster in self.rosters.values():
            views = AgentRows(roster, arrays, rows)
            outcomes = views if outcome_rows is rows else AgentRows(roster, arrays, outcome_rows)
            fields += self._agent_fields(roster, views, outcomes, untouched)
        for i, leaf in enumerate(self.state.leaves if self.state else ()):
            column = (
                self.padded_state.read(i, arrays, rows) if self.padded_state else arrays[f"state{i}"][rows]
            )
            fields.append(
                _unpickle(column)
                if leaf.dtype is OBJECT
                else column.astype(self.output.obs_dtype(leaf.dtype))
            )
        team_reward = (
            arrays["team_reward"][rows].astype(self.output.reward_dtype) if self.team_reward else None
        )
        first, terminated, truncated, crashed = [arrays[name][rows].copy() for name in _ENV_FLAGS]
        if untouched:  # their rewards and last steps must not be delivered twice
            ended = arrays["flags"][rows] & ENDED
            playing = [i for i in untouched if self.same_step or not ended[i]]
            terminated[playing] = truncated[playing] = crashed[untouched] = False
            if team_reward is not None:
                team_reward[untouched] = 0
        return [*fields, team_reward, first, terminated, truncated, crashed]

    def _agent_fields(
        self, roster: Roster, views: AgentRows, outcomes: AgentRows, untouched: list[int]
    ) -> list[Any]:
        output = self.output
        present = views.read("present")
        active = views.read("active")
        reward = outcomes.read("reward", output.reward_dtype)
        terminated = outcomes.read("terminated")
        truncated = outcomes.read("truncated")
        group_reward = outcomes.read("group_reward", output.reward_dtype) if roster.groups else None
        if untouched:
            present[untouched] = active[untouched]
            for outcome in (reward, terminated, truncated, group_reward):
                if outcome is not None:
                    outcome[untouched] = 0
        absent = ~present if 0 in present.tobytes() else None
        fields = []
        for i, leaf in enumerate(roster.obs.leaves):
            column = views.read(f"obs{i}", output.obs_dtype(leaf.dtype))
            if absent is not None:
                column[absent] = 0
            fields.append(_unpickle(column) if leaf.dtype is OBJECT else column)
        mask = None
        if roster.masked:
            mask = ~views.read("forbidden")
            if roster.mask_order is not None:
                mask = mask.take(roster.mask_order, axis=2)
            if absent is not None:
                mask[absent] = True
        group_id = views.read("group") * present if roster.groups else None
        agent_id = views.agent_ids(present)
        return [
            *fields,
            reward,
            terminated,
            truncated,
            present,
            active,
            mask,
            agent_id,
            group_id,
            group_reward,
        ]

    def _build(
        self, values: Iterator[Any], batch: Batch, new: tuple[str, ...], infos: list[Any], final: Any
    ) -> MultiAgentStep[Any]:
        behaviors = {}
        for name, roster in self.rosters.items():
            behaviors[name] = AgentBatch(self._join(roster.obs, values), *[next(values) for _ in range(9)])
        state = None if self.state is None else self._join(self.state, values)
        team_reward, first, terminated, truncated, crashed = [next(values) for _ in range(5)]
        env_ids = batch.env_ids.copy()
        return MultiAgentStep(
            behaviors, new, state, team_reward, first, terminated, truncated, crashed, env_ids, infos, final
        )

    def _join(self, tree: Tree, values: Iterator[Any]) -> Any:
        finish = self.output.finish_obs
        return tree.join(
            [next(values) if leaf.dtype is OBJECT else finish(next(values)) for leaf in tree.leaves]
        )


def _unpickle(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return tuple(map(_unpickle, value))
    return pickling.loads(value, "an observation") if value else None
