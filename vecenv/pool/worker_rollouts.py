"""A rollout in the workers, from the caller's side: begin it, wait for it, and take it or drop it."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any

import numpy as np

from vecenv.data.pickling import Pickled
from vecenv.pool.base import BasePool
from vecenv.pool.batch import Batch
from vecenv.pool.members import derived_seed
from vecenv.pool.rollout_facts import Lane, PlayedRollout, SentPolicy
from vecenv.pool.row_table import RowTable
from vecenv.pool.states import Selection

UNDER_WAY = "a batch of collect() is under way: close its iterator, and call reset()"
NO_SPIN = 1e-9  # seconds; the workers need the cores


class RolloutPool(BasePool, abc.ABC):
    """While there is a `rollout`, its envs take no other step."""

    rollout: PlayedRollout | None = None
    _used_tables: tuple[RowTable, ...] = ()  # the caller mostly holds one batch while it gets the next

    @abc.abstractmethod
    def take(self, selection: Selection | None, build: Callable[[Batch], Any]) -> Any: ...

    @abc.abstractmethod
    def discard_results(self) -> None: ...

    def close(self, hurry: bool = False) -> None:
        self.rollout = None
        self._used_tables = ()
        super().close(hurry)

    def begin_rollout(
        self, policy: SentPolicy, steps: int, brief: Callable[[Lane, Batch], Pickled]
    ) -> PlayedRollout:
        """Every env can step."""
        facts = self.facts
        states = self.states
        table = next((table for table in self._used_tables if table.can_serve_again(steps)), None)
        self._used_tables = tuple(other for other in self._used_tables if other is not table)
        may_share = facts.shared and self.settings.agents is None
        table = table or RowTable(self.rows, steps, range(len(facts.envs)), may_share)
        first_rows = Batch(self.rows, states.as_they_stand(states.everyone))
        first_rows.read()
        table.begin(first_rows)
        if facts.untimed:  # each worker has its own stream, and its own copy of the policy
            self.apply(facts.stop_timing, facts.workers)
        lanes = []
        for worker in facts.workers:
            # A checkpoint has all of these, so a resumed run draws on as it would have.
            seed = derived_seed(
                worker.envs[0].latest_seed, worker.env_ids.start, self.counters.steps, 0, 0, 2
            )
            lanes.append(Lane(worker.env_ids, states.select(worker.env_ids), seed))
        rollout = PlayedRollout(table, policy, lanes, brief, is_dropped=True)
        self.uses += 1
        self.rollout = rollout
        self._shield.run(self._lanes.advance, rollout, self.take)
        rollout.is_dropped = False
        return rollout

    def finish_rollout(self) -> None:
        """Wait until the one under way is whole, and keep it. One that was dropped is ended."""
        rollout = self.rollout
        if rollout is None or (rollout.episodes is not None and not rollout.is_dropped):
            return
        if rollout.is_dropped:
            self.end_rollout()
            return
        self.check_open()
        self._waiter.for_messages(lambda: self._lanes.advance(rollout, self.take), spin=NO_SPIN)
        if self._errors or rollout.error:
            self.drop_rollout(rollout)
            self.check_usable()
            assert rollout.error is not None
            raise rollout.error
        self._shield.run(self._count, rollout)

    def _count(self, rollout: PlayedRollout) -> None:
        """Episodes go in the order of their steps, and not in that of the workers' messages."""
        table = rollout.table
        count = table.num_envs
        endings: dict[int, dict[int, Any]] = {}
        for place, payload in table.payloads.items():
            if "endings" in payload:
                endings.setdefault(place // count % (table.steps + 1), {}).update(payload["endings"])
        outcomes = table.buffers.outcomes
        is_over = table.buffers.arrays["episode_over"][: (table.steps + 1) * count].reshape(-1, count)
        with self.episodes.watching() as episodes:
            for step in (np.flatnonzero(is_over[1:].any(axis=1)) + 1).tolist():
                own = outcomes[step * count : (step + 1) * count].tobytes()
                self.episodes.add(
                    self.states.everyone.array, table.buffers.outcome_type, own, endings.get(step, {})
                )
        self.episodes.add_agents_episodes(self.facts.agents_episodes)
        self.facts.agents_episodes.clear()
        self.counters.steps += table.steps * count
        rollout.episodes = episodes

    def take_rollout(self, rollout: PlayedRollout) -> None:
        """Wait until it is whole. The pool is then free again."""
        self.check_open()
        if self.rollout is not rollout or rollout.is_dropped:
            raise ValueError("this batch of collect() was ended by a reset or an error: call collect() again")
        self.finish_rollout()
        self._shield.run(self._let_go)

    def give_back(self, table: RowTable) -> None:
        """Once a result has been made from it."""
        table.payloads.clear()
        self._used_tables = (*self._used_tables[-1:], table)

    def _let_go(self) -> None:
        self.rollout = None
        for worker in self.facts.workers:
            if worker.process is not None:
                worker.process.policy = None

    def drop_rollout(self, rollout: PlayedRollout, halts: bool = True) -> None:
        """If it `halts` the workers, it does not wait for that. Else the pool's next use does so."""
        rollout.is_dropped = True
        if halts and self.rollout is rollout and self._shield.job is None and not self.facts.broken:
            self._shield.run(self._lanes.halt)

    def end_rollout(self) -> None:
        """Drop any that is under way. Every env then needs a reset."""
        if self.rollout is None:
            return
        self.check_open()
        self.drop_rollout(self.rollout)
        self._discard_commands()

    def _discard_commands(self) -> None:
        while not self._waiter.for_messages(self._lanes.have_halted, despite_errors=True):
            self.check_open()
        self.discard_results()
        self._shield.run(self._let_go)

    def refuse_if_taken(self) -> None:
        if self.rollout is not None and not self.rollout.is_dropped:
            raise ValueError(UNDER_WAY)
        self.end_rollout()
