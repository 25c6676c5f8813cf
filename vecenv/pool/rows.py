"""The trainer's table: results as they arrive, crash rows, and handing rows out."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

from vecenv.data import buffers as tables
from vecenv.data.buffers import FINAL, ROW, VIEW, Bank, Columns, Index, Parts, Table
from vecenv.data.infos import Packed
from vecenv.errors import InsufficientMemoryError
from vecenv.pool.members import Job, Worker
from vecenv.pool.row_infos import RowInfos
from vecenv.sizes import format_size
from vecenv.system.trees import system
from vecenv.transport.messages import Ended


class Batch(NamedTuple):
    """Rows of `bank`, valid until the pool is next used. `env_ids` is `None` for all, in order."""

    env_ids: list[int] | None
    bank: Bank
    infos: dict[int, Packed]  # those that are not in the rows
    finals: dict[int, tuple[Packed | None, bytes | None]]  # envs that were reset in this step
    final_bank: Bank
    any_crashed: bool


class Rows:
    """The front bank has each env's last delivered row. Workers write only in the back bank."""

    def __init__(self, count: int, shareable: bool) -> None:
        self.table = Table({}, count)
        self.back = 0
        self.infos: dict[int, Packed] = {}
        self.finals: dict[int, tuple[Packed | None, bytes | None]] = {}
        self.row_infos = RowInfos(count)
        self._crashed: set[int] = set()
        self._shareable = shareable

    @property
    def front(self) -> Bank:
        return self.table.banks[1 - self.back]

    def grow(self, needs: Columns, in_use: bool) -> bool:
        """Move to a table that has these columns too. Running workers go on with the old one."""
        old = self.table
        if tables.covers(old.columns, needs):
            return False
        columns = tables.union(old.columns, needs)
        # Writing past a container's limit is fatal, not an error.
        size, available = tables.table_size(columns, old.rows), system.memory()[1]
        if size > available:
            fits = old.rows * available // size
            raise InsufficientMemoryError(
                f"The buffers for {old.rows} envs take {format_size(size)}, but only "
                f"{format_size(available)} is available: at most {fits} fit. Use fewer envs.",
                fits,
            )
        if self._shareable:
            self.table = Table.in_new_file(columns, old.rows, system.memory_file("vecenv-table"))
        else:
            self.table = Table(columns, old.rows)
        self.row_infos.forget_table()
        if in_use:
            self.table.copy_from(old, tables.EVERYTHING, slice(None))
        return True

    def release(self) -> None:
        self.table = Table({}, 0)
        self.row_infos.forget_table()

    def info_of(self, batch: Batch, env: int) -> Packed | None:
        return self.row_infos.of(batch.bank, env, batch.infos.get(env))

    def final_info_of(self, batch: Batch, env: int) -> Packed | None:
        return self.row_infos.of(batch.final_bank, env, batch.finals[env][0])

    def absorb(self, worker: Worker, job: Job, parts: Parts, index: Index, count: int, reply: Any) -> None:
        """Bring in whatever the worker did not write in the current table itself."""
        if reply.rows is not None:
            self.table.load(parts, index, count, worker.layout, reply.rows)
        elif job.table is not self.table:
            self.table.copy_from(job.table, parts, index)
        if self.table.has_objects:
            self.table.load_objects(parts, index, reply.objects or {})

    def absorb_endings(self, worker: Worker, job: Job, reply: Ended) -> None:
        ended = list(reply.finals)
        self.absorb(worker, job, tables.written_by_ending(self.back), ended, len(ended), reply)
        self.finals.update(reply.finals)

    def salvage(self, worker: Worker, jobs: Sequence[Job], will: bytes | None) -> list[tuple[float, int]]:
        """Take in the last steps of a worker that died in their autoresets. Returns those episodes."""
        episodes = [episode for job in jobs for episode in self.unseal(job)]
        if will is not None and jobs:
            worker.layout, signatures, ended = pickle.loads(will)
            self.row_infos.signatures.update(signatures)
            unheard = self.finals.keys().isdisjoint(ended.finals)
            if unheard and tables.covers(self.table.columns, worker.layout):
                self.absorb_endings(worker, jobs[0], ended)
                episodes += ended.episodes
        return episodes

    def unseal(self, job: Job) -> list[tuple[float, int]]:
        """Take in the last steps that a worker has left in the table. Returns those episodes."""
        table, episodes = job.table, []
        lengths = table.lengths
        for env in job.env_ids:
            if length := lengths[env]:
                episodes.append((table.returns[env], length))
                lengths[env], self.finals[env] = 0, (None, None)
                if table is not self.table:
                    self.table.copy_from(table, tables.written_by_ending(self.back), [env])
        return episodes

    def crash(self, env: int, keep_final: bool) -> None:
        """Write the row of an episode that a failure has cut, from the last good one."""
        self._synthesize(env, "on_crash")
        self._crashed.add(env)
        if keep_final:
            for _, name, array in self.table.select(((FINAL, VIEW),)):
                array[env] = self.table.banks[self.back][name][env]
            self.finals[env] = None, None

    def skip(self, env: int) -> None:
        self._synthesize(env, "on_skip")

    def _synthesize(self, env: int, rule_name: str) -> None:
        front = self.front
        for _, name, array in self.table.select(((self.back, ROW),)):
            rule = getattr(self.table.columns[name], rule_name)
            array[env] = rule if isinstance(rule, int) else front[rule or name][env]
        self.infos.pop(env, None)

    def discard(self, env: int) -> None:
        self.infos.pop(env, None)
        self.finals.pop(env, None)
        self._crashed.discard(env)
        self.table.lengths[env] = 0

    def take_all(self, order: list[int] | None) -> Batch:
        """With every row in, the banks just change places."""
        banks, crashed = self.table.banks, bool(self._crashed)
        batch = tuple.__new__(
            Batch, (order, banks[self.back], self.infos, self.finals, banks[FINAL], crashed)
        )
        self.infos, self.finals = {}, {}
        self.back = 1 - self.back
        if crashed:
            self._crashed.clear()
        return batch

    def take(self, env_ids: list[int]) -> Batch:
        front, index = self.front, tables.quick_index(env_ids)
        for _, name, array in self.table.select(((self.back, ROW),)):
            front[name][index] = array[index]
        infos = {env: self.infos.pop(env) for env in env_ids if env in self.infos} if self.infos else {}
        finals = {env: self.finals.pop(env) for env in env_ids if env in self.finals} if self.finals else {}
        crashed = not self._crashed.isdisjoint(env_ids)
        self._crashed.difference_update(env_ids)
        return Batch(env_ids, front, infos, finals, self.table.banks[FINAL], crashed)
