"""Giving players their next actions: from the policy in the trainer, as chunks, or from the policy in the workers."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from vecenv.data.pickling import Pickled
from vecenv.nests import map_leaves
from vecenv.pool.batch import Batch
from vecenv.pool.members import derived_seed
from vecenv.pool.pool import Pool
from vecenv.pool.rollout_facts import Lane, PlayedRollout, SentPolicy
from vecenv.pool.row_table import RowTable
from vecenv.pool.states import Selection
from vecenv.vector.rollout.chunks import chunks_in
from vecenv.vector.rollout.deciders import TaskBrief
from vecenv.vector.rollout.episode_records import copy_of_row
from vecenv.vector.rollout.in_workers import pack_brief
from vecenv.vector.rollout.observers import Observer
from vecenv.vector.rollout.players import EnvPlayer
from vecenv.vector.rollout.policy import Policy, adopt_extra
from vecenv.vector.rollout.task_errors import name_tasks, naming

# Of one command.
_MOST_STEPS = 256
_MOST_BYTES = 16 << 20


class Actor:
    """Each player that it is given has delivered its row, and is then pending or has a `command`."""

    def __init__(
        self,
        pool: Pool,
        observer: Observer,
        policy: Policy,
        in_workers: bool,
        chunked: bool,
        max_steps: int | None,
    ) -> None:
        self._pool = pool
        self._observer = observer
        self._policy = policy
        self._observe = policy.observing(observer.observe)
        self._in_workers = in_workers
        self._chunked = chunked
        self._max_steps = max_steps
        self.commands: dict[PlayedRollout, None] = {}  # the players', oldest first
        self._sent: SentPolicy | None = None
        if in_workers:
            self._sent = SentPolicy(
                policy.function, pool.settings, needs_torch=observer.output.device is not None
            )
        elif chunked:
            self._sent = SentPolicy(None, pool.settings, needs_torch=False)

    def look(self, players: list[EnvPlayer], batch: Batch) -> tuple[Selection, Any] | None:
        """What the policy is to see of them, if it is asked here at each step."""
        return self._look(players, batch) if self._sent is None else None

    def _look(self, players: list[EnvPlayer], batch: Batch) -> tuple[Selection, Any]:
        if "task" in self._policy.inputs:
            self._policy.tasks = [player.assignment.task for player in players]
        return batch.selection, self._observe(batch)

    def act(self, players: list[EnvPlayer], seen: tuple[Selection, Any] | None) -> None:
        """`seen` is from `look`, or else their rows are read again."""
        if self._sent is None:
            self._send_steps(players, seen)
            return
        asking = [player for player in players if not (player.chunk and player.chunk.steps_left)]
        if asking and not self._in_workers:
            _, actions, extras = self._ask(asking, None)
            with naming(player.assignment.name for player in asking):
                for player, chunk in zip(asking, chunks_in(self._observer, actions, extras, len(asking))):
                    player.chunk = chunk
        self._pool.begin_commands([self._begin_command(player, self._sent) for player in players])

    def _ask(
        self, players: list[EnvPlayer], seen: tuple[Selection, Any] | None
    ) -> tuple[Selection, Any, dict[str, Any]]:
        """The extras are checked, unless nobody keeps them."""
        if seen is None:
            selection = self._pool.states.select([env for player in players for env in player.env.env_ids])
            seen = self._pool.reread(selection, functools.partial(self._look, players))
        selection = seen[0]
        actions, extras = self._policy.act(seen[1])
        if players[0].record is None:
            return selection, actions, {}
        adopt = functools.partial(adopt_extra, self._observer.output, leading=(selection.count,))
        with naming(player.assignment.name for player in players):
            return selection, actions, map_leaves(adopt, extras)

    def _send_steps(self, players: list[EnvPlayer], seen: tuple[Selection, Any] | None) -> None:
        observer = self._observer
        selection, actions, extras = self._ask(players, seen)

        def write_and_keep(
            actions: Any, targets: dict[str, np.ndarray], selection: Selection
        ) -> tuple[str, ...]:
            columns = observer.write(actions, targets, selection)
            given = observer.as_given(actions, targets, columns)
            kept = dict(zip(columns, given or [targets[name][selection.index] for name in columns]))
            for position, player in enumerate(players):
                assert player.record is not None
                own_actions, own_extras = copy_of_row((kept, extras), position)
                player.record.add_choice(own_actions, own_extras, observer.slots())
            return columns

        try:
            self._pool.send(
                selection, observer.write if players[0].record is None else write_and_keep, actions
            )
        except ValueError as error:
            name_tasks(error, [player.assignment.name for player in players])
            raise

    def _begin_command(self, player: EnvPlayer, sent: SentPolicy) -> PlayedRollout:
        pool = self._pool
        env_ids = player.env.env_ids
        if player.lane is None:  # so a stochastic policy repeats for a task, on any env
            player.lane = Lane(
                env_ids, pool.states.select(env_ids), derived_seed(player.assignment.seed, 0, 0, 3)
            )
        row_size = sum(part.shape[1] for part in pool.rows.buffers.parts)
        limits = [_MOST_STEPS, max(1, _MOST_BYTES // row_size)]
        if self._max_steps is not None:
            limits.append(self._max_steps - player.steps)
        if player.chunk is not None and not self._in_workers:
            limits.append(player.chunk.steps_left)
        table = RowTable(pool.rows, min(limits), env_ids)
        brief = functools.partial(self._brief, player)
        player.command = PlayedRollout(table, sent, [player.lane], brief, is_for_task=True)
        self.commands[player.command] = None
        return player.command

    def _brief(self, player: EnvPlayer, lane: Lane, batch: Batch) -> Pickled:
        policy = self._policy
        task = TaskBrief(
            name=player.assignment.name,
            task=player.assignment.task if self._in_workers and "task" in policy.inputs else None,
            is_recorded=player.record is not None,
            is_chunked=self._chunked,
            chunk=player.chunk and replace(player.chunk, extras={}),
        )
        return pack_brief(self._pool, self._observer, policy if self._in_workers else None, batch, None, task)
