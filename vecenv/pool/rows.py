"""The trainer's side of the buffers: rows that arrive in messages, rows that it writes itself, and growth."""

from __future__ import annotations

import marshal
from collections.abc import Container
from typing import Any

from vecenv.data.buffers import (
    ACTION,
    COMMON_COLUMNS,
    ENDED,
    FINAL,
    PAYLOAD_SENT,
    SLOTS,
    Buffers,
    Columns,
    buffers_size,
    covers,
    index_of,
    union,
)
from vecenv.errors import InsufficientMemoryError
from vecenv.pool.states import EnvStates
from vecenv.sizes import format_size
from vecenv.system.trees import system
from vecenv.transport import messages as m
from vecenv.transport.queues import Queues


class Rows:
    def __init__(self, queues: Queues, states: EnvStates, shared: bool, same_step: bool) -> None:
        self.buffers = Buffers(COMMON_COLUMNS, queues.num_envs)
        self.generation = 0
        self.same_step = same_step
        self.signatures: dict[int, bytes] = {}  # of infos, by the number that stands for one in a row
        self.sent_payloads: dict[int, bytes] = {}  # by row
        self._queues, self._states, self._shared = queues, states, shared
        # For an env whose worker was at work during a move: the generation and buffers that it writes in.
        self._left_behind: dict[int, tuple[int, Buffers]] = {}

    def final_row(self, env: int) -> int:
        return FINAL * self.buffers.num_envs + env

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

    def grow(self, needs: Columns, in_use: bool) -> bool:
        """Move to buffers that have these columns too. Returns whether that was needed."""
        old, count = self.buffers, self.buffers.num_envs
        if covers(old.columns, needs):
            return False
        columns = union(old.columns, needs)
        # Writing past a container's limit is fatal, not an error.
        size, available = buffers_size(columns, count), system.memory()[1]
        if size > available:
            fits = count * available // size
            raise InsufficientMemoryError(
                f"The buffers for {count} envs take {format_size(size)}, but only "
                f"{format_size(available)} is available: at most {fits} fit. Use fewer envs.",
                fits,
            )
        self.buffers = Buffers(columns, count, shared=self._shared)
        self._states.forget_batches()
        if in_use:
            for env in range(count):
                if self._states.is_with_worker(env):
                    self._left_behind.setdefault(env, (self.generation, old))
                    self._states.set_moved(env, True)
            self.buffers.copy_from(old, slice(None))
            self.buffers.copy_actions_from(old)
        self.generation += 1
        return True

    def fetch_left_behind(self, env: int, before_generation: int | None = None) -> None:
        """Bring in what an env wrote in earlier buffers, once its worker is done with them."""
        if env not in self._left_behind:
            return
        generation, old = self._left_behind[env]
        if before_generation is None or generation < before_generation:
            del self._left_behind[env]
            self.buffers.copy_from(old, index_of([self._states.row(env), self.final_row(env)]))
            self._states.set_moved(env, False)

    def take_in(self, sent: m.Completion) -> None:
        env_ids = sent.env_ids
        self.sent_payloads.update(sent.payloads)
        if sent.data is not None and sent.columns is None:
            attached = self._left_behind[env_ids[0]][1] if env_ids[0] in self._left_behind else self.buffers
            attached.load(index_of(sent.rows), len(sent.rows), sent.data)
        for env in env_ids if self._left_behind else ():
            self.fetch_left_behind(env)
        if sent.data is not None and sent.columns is not None:
            private = Buffers(sent.columns, self.buffers.num_envs)
            private.load(index_of(sent.rows), len(sent.rows), sent.data)
            self.buffers.copy_from(private, index_of(sent.rows))

    def had_ended(self, env: int) -> bool:
        """Whether a pending env was between episodes when it was sent its step."""
        return not self.same_step and bool(self.buffers.flags[self._states.last_good_row(env)] & ENDED)

    def write_crash_row(self, env: int, endless: bool) -> None:
        row, arrays = self._states.row(env), self.buffers.arrays
        self._write_from_last_good(env, "on_crash")
        if self.buffers.flags[self._states.last_good_row(env)] & ENDED:  # those were an earlier episode's
            arrays["episode_return"][row] = arrays["episode_length"][row] = 0
        if endless or self.had_ended(env):
            arrays["episode_over"][row] = False
        if self.same_step:
            self.buffers.copy_to_final(row)

    def write_skipped_row(self, env: int) -> None:
        self._write_from_last_good(env, "on_skip")

    def _write_from_last_good(self, env: int, rule_name: str) -> None:
        row, last, arrays = self._states.row(env), self._states.last_good_row(env), self.buffers.arrays
        for name, column in self.buffers.columns.items():
            if column.role != ACTION:
                rule = getattr(column, rule_name)
                arrays[name][row] = rule if isinstance(rule, int) else arrays[rule or name][last]

    def restore_outcome(self, env: int) -> None:
        """After a reset that stood in for an autoreset, the row ends the old episode again."""
        row, flags = self._states.row(env), self.buffers.arrays["flags"]
        own_flags = flags[row]
        self.buffers.outcomes[row] = self.buffers.outcomes[self.final_row(env)]
        flags[row] = own_flags | ENDED

    def release(self) -> None:
        self.buffers = Buffers(COMMON_COLUMNS, 1)
        self._states.forget_batches()
        self._left_behind.clear()
        self.sent_payloads.clear()
