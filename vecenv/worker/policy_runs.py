"""One command whose actions come from a policy or a chunk. Its steps are committed to a tape, and its last by message."""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any, Protocol

from vecenv.adapters.row_writer import RowWriter
from vecenv.data import tapes
from vecenv.data.buffers import ENDED, FINAL, index_of
from vecenv.data.tapes import Decision, DecisionLayout, Payloads
from vecenv.transport import messages as m
from vecenv.transport.heartbeat import KILLED
from vecenv.worker.faults import describe_fault
from vecenv.worker.plans import Member, StepPlan
from vecenv.worker.policies import PolicyHost
from vecenv.worker.reporter import Reporter
from vecenv.worker.runner import EnvRunner

# A tape that goes in messages is sent once it is this large, this long or this old.
_MESSAGE_BYTES = 4 << 20
_MESSAGE_STEPS = 256
_MESSAGE_SECONDS = 1.0
_IS_ENDED = bytes(flags & ENDED for flags in range(256))


class Decider(Protocol):
    """Shows rows to the policy, and writes its actions in the buffers. The trainer's own code, sent along."""

    def decide(self, slot: int, payloads: Payloads) -> tuple[DecisionLayout, Decision] | None:
        """The layout is the same object for as long as it is equal. `None` if the trainer must see the rows first."""


class PolicyRun:
    """The worker's buffers are private meanwhile, so the trainer's keep the rows that the command began from."""

    plan: StepPlan
    _decider: Decider

    def __init__(
        self,
        order: m.Act,
        policy: PolicyHost,
        runners: Mapping[int, EnvRunner],
        writer: RowWriter,
        reporter: Reporter,
        must_end: Callable[[], bool],
    ) -> None:
        self._order = order
        self._policy = policy
        self._runners = runners
        self._writer = writer
        self._reporter = reporter
        self._must_end = must_end
        self._buffers = buffers = writer.buffers
        self._declarations = writer.declarations
        self._step = order.step
        self._layout: DecisionLayout | None = None
        self._fault: m.Fault | None = None
        self._unsent: list[bytes] = []
        self._size = 0  # of the tape in its file, or of what is unsent
        self._send_at = perf_counter() + _MESSAGE_SECONDS
        self._tape: int | None = order.shared[0] if order.shared else None
        self._table: int = order.shared and order.shared[-1]
        envs = order.env_ids
        self._first_final = FINAL * buffers.num_envs
        start = order.slot * buffers.num_envs + envs.start
        rows = slice(start, start + len(envs))
        self._flags = buffers.flags[rows]
        self._taped = [
            part[rows].data for place, part in enumerate(buffers.parts) if place not in order.direct
        ]
        # Each with where its first step lies in the table, and the bytes from there to the next.
        self._direct = []
        for place, offset in order.direct.items():
            size = buffers.parts[place].shape[1]
            self._direct.append(
                (
                    buffers.parts[place][rows].data.cast("B"),
                    offset + envs.start * size,
                    buffers.num_envs * size,
                )
            )

    def begin(self) -> bool:
        """Make the first decision. Returns whether a step follows; if not, the command has ended."""
        order = self._order
        writer = self._writer
        # An env may have outgrown the columns that the order was made for. The trainer then makes another.
        fits = self._buffers is writer.attached
        try:
            if order.policy is not None:
                self._policy.load(order.policy, order.needs_torch)
            if fits:
                self._take_up_rows()
        except Exception as error:
            self._note(error)
        is_ready = fits and self._fault is None
        if is_ready and self._decide(1 - order.slot, order.payloads, has_stepped=False) and order.steps:
            return True
        self.end()
        return False

    def _take_up_rows(self) -> None:
        order = self._order
        self._buffers.load(index_of(order.rows), len(order.rows), order.data)
        for row, objects in zip(order.rows, order.objects):
            self._buffers.load_objects(row, objects)
        self._writer.signatures.update(order.signatures)
        arguments = self._policy.function, self._buffers, order.env_ids, self._writer.signatures
        self._decider = self._policy.run(0, lambda: order.decider.open()(*arguments))

    def can_commit(self) -> bool:
        """Once an env has described itself anew, the trainer must hear that first."""
        return self._writer.declarations == self._declarations

    def commit_last_steps(self, _: int, ended: list[Member]) -> None:
        self._write_finals([member[1] for member in ended])

    def go_on(self, ended: list[Member]) -> bool:
        """Commit the step, with the decision for the next. Returns false if it is to be the last."""
        order = self._order
        self._step += 1
        if self._step == order.step + order.steps or not self.can_commit() or self._must_end():
            return False
        if ended and order.is_for_task:
            return False
        if self._writer.batched and order.same_step:  # it has written its final rows itself
            marks = self._flags.tobytes().translate(_IS_ENDED)
            if 1 in marks:
                self._write_finals([env for env, mark in zip(self._order.env_ids, marks) if mark])
        if not self._decide(order.slot, self._writer.unsent, has_stepped=True):
            return False
        self._writer.unsent = {}
        self._reporter.announced = False
        return True

    def end(self) -> None:
        """Before the last step's completion."""
        try:
            if self._fault is None:
                self._policy.check_unchanged()
        except Exception as error:
            self._note(error)
        self._reporter.send_aside(
            m.Taped(self._order.env_ids.start, b"".join(self._unsent), True, self._fault)
        )

    def _note(self, error: Exception) -> None:
        is_live = not self._reporter.own_process
        env = self._order.env_ids.start
        self._fault = describe_fault(env, self._reporter.phase, m.Progress(0, 0), error, (), is_live)

    def _decide(self, slot: int, payloads: Payloads, has_stepped: bool) -> bool:
        try:
            decided = self._policy.run(self._order.seed + self._step, self._decider.decide, slot, payloads)
        except Exception as error:
            self._note(error)
            return False
        if decided is None:
            return False
        layout, decision = decided
        if layout is not self._layout:
            self._adopt(layout)
        if not has_stepped:
            self._write(tapes.STEP, None, None, decision)
            return True
        for data, offset, stride in self._direct:
            _write_whole(self._table, data, offset + self._step * stride)
        own = payloads and {row: data for row, data in payloads.items() if row < self._first_final}
        self._write(tapes.STEP, b"".join(self._taped), own, decision)
        if self._tape is None:
            self._send_if_due()
        return True

    def _adopt(self, layout: DecisionLayout) -> None:
        if self._layout is None or layout.columns != self._layout.columns:
            envs = self._order.env_ids
            codes = (self._order.slot,) * len(envs)
            self.plan = StepPlan(envs, codes, self._runners, [layout.columns], self._writer, None)
        self._layout = layout
        self._write(tapes.LAYOUT, pickle.dumps(layout))

    def _write_finals(self, env_ids: list[int]) -> None:
        pieces: list[memoryview] = []
        for env in env_ids:
            pieces += self._buffers.bytes_of(self._first_final + env)
        payloads = self._writer.unsent
        own = payloads and {row: data for row, data in payloads.items() if row >= self._first_final}
        self._write(tapes.FINALS, env_ids, b"".join(pieces), own)

    def _write(self, *content: Any) -> None:
        frame = tapes.frame(self._order.number, *content)
        if self._tape is None:
            self._unsent.append(frame)
            self._size += len(frame)
        elif self._reporter.heartbeat[KILLED]:
            os._exit(1)
        else:
            _write_whole(self._tape, frame, self._size)
            self._size += len(frame)

    def _send_if_due(self) -> None:
        is_full = self._size >= _MESSAGE_BYTES or not (self._step - self._order.step) % _MESSAGE_STEPS
        if is_full or perf_counter() >= self._send_at:
            self._reporter.send_aside(m.Taped(self._order.env_ids.start, b"".join(self._unsent), False, None))
            self._unsent = []
            self._size = 0
            self._send_at = perf_counter() + _MESSAGE_SECONDS


def _write_whole(fd: int, data: Any, offset: int) -> None:
    """Not through a mapping, whose pages would count against the worker's memory limits."""
    while (written := os.pwrite(fd, data, offset)) < len(data):
        data = data[written:]
        offset += written
