"""`MultiAgentVectorEnv`: a pool of envs with several agents."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from vecenv.data import infos
from vecenv.data.buffers import ACTIONS, OUTCOME
from vecenv.data.spaces import Tree
from vecenv.pool.rows import Batch
from vecenv.specs import BehaviorSpec, Description
from vecenv.steps import Assembly, Column, MultiAgentStep
from vecenv.vector.agent_actions import Turn
from vecenv.vector.base import BaseVectorEnv, Seed
from vecenv.vector.roster import Roster


class MultiAgentVectorEnv(BaseVectorEnv):
    """Made by `vecenv.make_multi_agent`."""

    def _adopt_specs(self) -> None:
        self._rosters: dict[str, Roster] = {}
        self._announced: set[str] = set()
        self._included: dict[int, Description] = {}
        self._version = -1
        self._state: Tree | None = None
        self._team_reward = False
        self._episode_limit: int | None = None
        self._rng = np.random.default_rng(self._pool.settings.seed)
        self._merge()

    def _merge(self) -> None:
        specs = self._pool.specs
        if self._version == specs.version:
            return
        self._version = specs.version
        # In env order, so that slots do not depend on which worker was faster.
        for env, described in sorted(specs.of_env.items()):
            if self._included.get(env) is described:
                continue
            self._included[env] = described
            for name, behavior in described.behaviors.items():
                if name not in self._rosters:
                    self._rosters[name] = Roster(name, behavior)
                self._rosters[name].include(env, behavior)
            if self._state is None and described.state_space is not None:
                self._state = Tree(described.state_space, "state")
            if described.episode_limit is not None:
                self._episode_limit = max(self._episode_limit or 0, described.episode_limit)
            self._team_reward = self._team_reward or described.team_reward

    @property
    def behavior_specs(self) -> dict[str, BehaviorSpec]:
        """Every behavior that any env has shown so far."""
        self._merge()
        return {name: roster.spec for name, roster in self._rosters.items()}

    @property
    def state_space(self) -> spaces.Space | None:
        self._merge()
        return None if self._state is None else self._state.space

    @property
    def episode_limit(self) -> int | None:
        """The longest of the envs' episode limits."""
        return self._episode_limit

    def reset(self, *, seed: Seed = None, options: Mapping[str, Any] | None = None) -> MultiAgentStep:
        """Reset all envs, or those in `options["reset_mask"]`, and return a step with every env's row."""
        were_reset = self._begin_reset(seed, options)
        batch = self._end_reset(were_reset)
        return self._step_of(batch, sorted(set(range(self.num_envs)).difference(were_reset)))

    def step(self, actions: Mapping[str, Any]) -> MultiAgentStep:
        """Step every env, with a batch of `[envs, agent slots, ...]` for each behavior."""
        self._check_sendable(actions, None)
        return self._step_of(self._pool.step(self._write_actions(actions, None)))

    def send(self, actions: Mapping[str, Any], env_ids: Any = None) -> None:
        """Start stepping all envs, or those named, and return at once."""
        ids = None if env_ids is None else self._ids(env_ids)
        self._check_sendable(actions, ids)
        if ids != []:
            self._pool.send(ids, self._write_actions(actions, ids))

    def _check_sendable(self, actions: Any, ids: list[int] | None) -> None:
        self._pool.check_sendable(ids, skip_ended=True)
        if not isinstance(actions, Mapping):
            raise ValueError(
                f"actions must be a dict from behavior name to batch, not a {type(actions).__name__}"
            )

    def _write_actions(self, actions: Mapping[str, Any], ids: list[int] | None) -> tuple[str, ...]:
        """Returns the columns written. A bad batch is a `ValueError`, and changes nothing."""
        turns, columns = self._turns(ids), {}
        for name in actions:
            if name not in turns:
                close = difflib.get_close_matches(str(name), list(turns), 1)
                hint = f" Did you mean {close[0]!r}?" if close else ""
                raise ValueError(f"there is no behavior {name!r}; there are {list(turns)}.{hint}")
        for name, turn in turns.items():
            if name in actions:
                columns.update(turn.encode(actions[name]))
            elif turn.active.any():
                raise ValueError(f"{turn.first_active()} must act, but there are no actions for {name!r}")
        bank, index = self._pool.rows.table.banks[ACTIONS], slice(None) if ids is None else ids
        for name, array in columns.items():
            if array.dtype == object:
                bank[name][index] = array
            else:
                width = min(array.shape[1], bank[name].shape[1])
                bank[name][index, :width] = array[:, :width]
        return tuple(columns)

    def recv(self, batch_size: int | None = None, timeout: float | None = None) -> MultiAgentStep:
        """The step of the first `batch_size` envs to finish, or of all running ones."""
        return self._step_of(self._receive(batch_size, timeout)[0])

    def sample_actions(self) -> dict[str, Any]:
        """Random actions that the masks allow, for every env, on the pool's device."""
        self._pool.check_open()
        actions = {}
        for name, turn in self._turns(None).items():
            values = turn.sample(self._rng)
            fields = [(value, value.dtype) for value in values if isinstance(value, np.ndarray)]
            arrays = iter(self._output.deliver(fields))
            actions[name] = turn.roster.actions.join(
                [next(arrays) if isinstance(v, np.ndarray) else v for v in values]
            )
        return actions

    def _turns(self, ids: list[int] | None) -> dict[str, Turn]:
        self._merge()
        front, env_ids = self._pool.rows.front, ids or range(self.num_envs)

        def turn(roster: Roster) -> Turn:
            def column(field: str) -> np.ndarray:
                rows = front[f"{roster.name}/{field}"]
                return roster.merged(rows if ids is None else rows[ids], env_ids)

            return Turn(roster, env_ids, column)

        return {name: turn(roster) for name, roster in self._rosters.items()}

    def _step_of(self, batch: Batch, untouched: Sequence[int] = ()) -> MultiAgentStep:
        self._merge()
        ids, bank = batch.env_ids, batch.bank
        env_ids = ids or range(self.num_envs)
        rows: Column = bank.__getitem__ if ids is None else lambda name: bank[name][ids]
        if untouched:
            rows = self._without_news(rows, list(untouched))
        assembly = Assembly(self._output, env_ids)
        layout = self._rosters, self._state, self._team_reward
        build = assembly.add_step(rows, *layout)
        build_final = (
            assembly.add_step(_before_resets(rows, batch, env_ids), *layout) if batch.finals else None
        )
        assembly.deliver()
        new = tuple(name for name in self._rosters if name not in self._announced)
        self._announced.update(new)
        for roster in self._rosters.values():
            roster.earlier_slots.add(roster.slots)
        packed = [batch.infos.get(env) for env in env_ids]
        final = None
        if build_final is not None:
            last = [
                batch.finals[env][0] if env in batch.finals else info for env, info in zip(env_ids, packed)
            ]
            final = build_final(new, list(map(infos.unpack, last)), None)
        return build(new, list(map(infos.unpack, packed)), final)

    def _without_news(self, rows: Column, untouched: list[int]) -> Column:
        """Rows that a partial reset leaves alone must not deliver their rewards and last steps twice."""
        columns, ended = self._pool.rows.table.columns, self._pool.ledger.ended

        def column(name: str) -> np.ndarray:
            if name.endswith("/present"):
                return rows(name.removesuffix("present") + "active")
            array = rows(name)
            if columns[name].role == OUTCOME:
                array, stays = array.copy(), ended if name in ("terminated", "truncated") else ()
                array[[env for env in untouched if env not in stays]] = 0
            return array

        return column

    def __repr__(self) -> str:
        return f"MultiAgentVectorEnv(num_envs={self.num_envs}, behaviors={list(self._rosters)})"


def _before_resets(rows: Column, batch: Batch, env_ids: Sequence[int]) -> Column:
    places = [row for row, env in enumerate(env_ids) if env in batch.finals]
    ended = [env_ids[row] for row in places]

    def column(name: str) -> np.ndarray:
        if name not in batch.final_bank:
            return rows(name)
        array = rows(name).copy()
        array[places] = batch.final_bank[name][ended]
        return array

    return column
