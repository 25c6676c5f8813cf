"""The trainer's side of the buffers: rows that arrive in messages, rows that it writes itself, and growth."""

from __future__ import annotations

import marshal
import time
from collections.abc import Container
from typing import Any

import numpy as np

from vecenv.data.buffers import (
    ACTION,
    COMMON_COLUMNS,
    ENDED,
    HAS_PAYLOAD,
    PAYLOAD_SENT,
    SLOTS,
    Buffers,
    Columns,
    buffers_size,
    covers,
    index_of,
    union,
)
from vecenv.data.tapes import Finals
from vecenv.errors import InsufficientMemoryError
from vecenv.pool.states import EnvStates
from vecenv.sizes import format_size
from vecenv.system.trees import system
from vecenv.transport import messages as m
from vecenv.transport.queues import FIRST_SLEEP, GENERATION, Queues, fence


class Rows:
    """The buffers, and what is needed to read them. Each growth begins a generation."""

    def __init__(self, queues: Queues, states: EnvStates, shared: bool, same_step: bool) -> None:
        self.buffers = Buffers(COMMON_COLUMNS, queues.num_envs)
        self.generation = 0
        self.in_use = False  # some row may have been written
        self.same_step = same_step
        self.signatures: dict[int, bytes] = {}  # of infos, by the number that stands for one in a row
        self.sent_payloads: dict[int, bytes] = {}  # by row
        self._queues = queues
        self._states = states
        self._shared = shared
        self._columns = [COMMON_COLUMNS]  # by generation

    def payload(self, row: int, flags: int) -> dict[str, Any]:
        """Also puts the row's objects in their columns."""
        sent = flags & PAYLOAD_SENT
        payload = marshal.loads(self.sent_payloads[row] if sent else self._queues.payload_area(row))
        if "objects" in payload:
            self.buffers.load_objects(row, payload["objects"])
        return payload

    def forget_payloads(self, env_ids: list[int], but: Container[int]) -> None:
        """An env's latest stay until its next are delivered, since a rollout may begin from them."""
        count = self.buffers.num_envs
        for env in env_ids:
            for row in range(env, SLOTS * count, count):
                if row not in but:
                    self.sent_payloads.pop(row, None)

    def grow(self, needs: Columns) -> bool:
        """Move to buffers that have these columns too. Returns whether that was needed."""
        old = self.buffers
        count = self.buffers.num_envs
        if covers(old.columns, needs):
            return False
        columns = union(old.columns, needs)
        # Writing past a container's limit is fatal, not an error.
        size = buffers_size(columns, count)
        available = system.memory()[1]
        if size > available:
            fits = count * available // size
            raise InsufficientMemoryError(
                f"The buffers for {count} envs take {format_size(size)}, but only "
                f"{format_size(available)} is available: at most {fits} fit. Use fewer envs.",
                fits,
            )
        self.buffers = Buffers(columns, count, shared=self._shared)
        self._states.forget_batches()
        self._columns.append(columns)
        self.generation += 1
        # A worker that finishes a step in the old buffers looks at this word, and then sends its rows.
        self._queues.latest[GENERATION] = self.generation
        if self.in_use:
            fence()
            time.sleep(FIRST_SLEEP)  # until the rows of one that looked just too early can be seen
            self.buffers.copy_from(old, slice(None))
            self.buffers.copy_actions_from(old)
        return True

    def take_in(self, sent: m.Completion) -> None:
        self.sent_payloads.update(sent.payloads)
        if sent.data is None:
            return
        rows = index_of(sent.rows)
        columns = sent.columns or self._columns[sent.generation]
        if columns is self.buffers.columns:
            self.buffers.load(rows, len(sent.rows), sent.data)
        else:
            theirs = Buffers(columns, self.buffers.num_envs)
            theirs.load(rows, len(sent.rows), sent.data)
            self.buffers.copy_from(theirs, rows)

    def take_in_finals(self, rows: np.ndarray, finals: Finals, columns: Columns) -> None:
        """From a tape that was written under these columns."""
        self.sent_payloads.update(finals.payloads)
        theirs = self.buffers if columns is self.buffers.columns else Buffers(columns, self.buffers.num_envs)
        theirs.load_rows(rows, finals.rows)
        if theirs is not self.buffers:
            self.buffers.copy_from(theirs, rows)

    def align(self, env_ids: range) -> None:
        """Bring the latest rows of these envs, which are not pending, into one slot."""
        for env in self._states.align_slots(env_ids):
            new, old, _ = self._states.rows_of(range(env, env + 1))
            self.buffers.copy_rows(new, self.buffers, old)
            flags = self.buffers.flags[old.start]
            if flags & HAS_PAYLOAD:
                self.sent_payloads[new.start] = marshal.dumps(self.payload(old.start, flags))
                self.buffers.flags[new.start] = flags | PAYLOAD_SENT

    # The rows of one pending env object

    def had_ended(self, env_ids: range) -> bool:
        """Whether its last good rows all end an episode."""
        _, last, _ = self._states.rows_of(env_ids)
        return bool((self.buffers.arrays["flags"][last] & ENDED).all())

    def write_crash_rows(self, env_ids: range, endless: bool) -> None:
        rows, last, final = self._states.rows_of(env_ids)
        arrays = self.buffers.arrays
        self._write_from_last_good(rows, last, "on_crash")
        had_ended = (arrays["flags"][last] & ENDED).astype(bool)
        arrays["episode_return"][rows][had_ended] = 0  # those were an earlier episode's
        arrays["episode_length"][rows][had_ended] = 0
        arrays["episode_over"][rows] = (self.same_step | ~had_ended) & (not endless)
        if self.same_step:
            for array in arrays.values():
                array[final] = array[rows]

    def write_skipped_rows(self, env_ids: range) -> None:
        rows, last, _ = self._states.rows_of(env_ids)
        self._write_from_last_good(rows, last, "on_skip")

    def _write_from_last_good(self, rows: slice, last: slice, rule_name: str) -> None:
        arrays = self.buffers.arrays
        for name, column in self.buffers.columns.items():
            if column.role != ACTION:
                rule = getattr(column, rule_name)
                arrays[name][rows] = rule if isinstance(rule, int) else arrays[rule or name][last]

    def restore_outcomes(self, env_ids: range) -> None:
        """After a reset that stood in for an autoreset, the rows end the old episode again."""
        rows, _, final = self._states.rows_of(env_ids)
        flags = self.buffers.arrays["flags"]
        own_flags = flags[rows] | ENDED
        self.buffers.outcomes[rows] = self.buffers.outcomes[final]
        flags[rows] = own_flags

    def release(self) -> None:
        self.buffers = Buffers(COMMON_COLUMNS, 1)
        self._states.forget_batches()
        self.sent_payloads.clear()
