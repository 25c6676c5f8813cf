"""A worker's side of the buffers: where its envs find their actions and put their rows."""

from __future__ import annotations

import contextlib
import marshal
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from vecenv.data import descriptions
from vecenv.data.buffers import (
    COMMON_COLUMNS,
    ENDED,
    HAS_PAYLOAD,
    PAYLOAD_SENT,
    SLOTS,
    Buffers,
    Columns,
    covers,
    index_of,
    union,
)
from vecenv.data.descriptions import Description
from vecenv.data.infos import INFO_DATA, Record
from vecenv.errors import BadData
from vecenv.transport.messages import Configure, Described, InfoKind, Setup, Warned
from vecenv.transport.queues import GENERATION, Queues


class _Target(NamedTuple):
    """Buffers to write in, with views of them."""

    attached: Buffers  # those that have the trainer's columns
    is_shared: bool
    buffers: Buffers  # the same, unless an env has outgrown them
    cells: dict[str, Any]
    vectors: dict[int, memoryview]

    @classmethod
    def of(cls, attached: Buffers, is_shared: bool, needs: Columns) -> _Target:
        buffers = attached
        if not covers(attached.columns, needs):
            buffers = Buffers(union(attached.columns, needs), attached.num_envs)
        # As memoryviews, which are quicker for writing one number.
        cells: dict[str, Any] = {
            name: array.data for name, array in buffers.arrays.items() if name not in buffers.objects
        }
        if INFO_DATA in cells:  # all of its slots in a line, under the code of each type that they hold
            slots = cells[INFO_DATA].cast("B")
            cells.update(d=slots.cast("d"), q=slots.cast("q"))
        return cls(attached, is_shared, buffers, cells, {})


class RowWriter:
    """Writes in the trainer's buffers where it can.

    Over ZeroMQ, or when an env outgrows those buffers in the middle of a step, it writes in private
    ones, and the rows go in a message. What has no fixed size is a row's payload: a dict with any of
    "info", "obs", "episodes", "endings", "new_game", "objects", "start" and a batched env's "infos" and
    "final_infos". An adapter may add keys of its own.
    """

    attached: Buffers

    def __init__(self, send: Callable[[Any], None], setup: Setup) -> None:
        self.env_ids = range(0)
        self.batched = setup.batched
        self.action_columns: tuple[str, ...] = ()
        self.payloads: dict[int, dict[str, Any]] = {}  # by row, until they are stored
        self.unsent: dict[int, bytes] = {}  # payloads that have to go in a message
        self.signatures: dict[int, bytes] = {}  # of infos, by the number that stands for one in a row
        self.declarations = 0
        self._send = send
        self._queues: Queues | None = setup.shared
        self._latest: Any = setup.shared and setup.shared.latest
        self._num_envs = setup.num_envs
        self._needs: Columns = dict(COMMON_COLUMNS)
        self.attach(Configure(columns=COMMON_COLUMNS))

    @property
    def rows_each(self) -> int:
        """That one env object fills."""
        return len(self.env_ids) if self.batched else 1

    def attach(self, message: Configure) -> None:
        self.generation = message.generation
        attached = message.shared or Buffers(message.columns, self._num_envs)
        # By whether it is private.
        self._targets = {False: _Target.of(attached, message.shared is not None, self._needs)}
        self._use(is_private=False)

    def _use(self, is_private: bool) -> None:
        if is_private not in self._targets:
            attached = Buffers(self.attached.columns, self._num_envs)
            self._targets[True] = _Target.of(attached, False, self._needs)
        self._is_private = is_private
        # `vectors` is for adapters: by row, where a 1-D observation goes.
        self.attached, self.is_shared, self.buffers, self.cells, self.vectors = self._targets[is_private]
        self.in_place = self.is_shared and self.buffers is self.attached
        self.arrays = self.buffers.arrays

    @contextlib.contextmanager
    def in_private(self) -> Iterator[None]:
        """In this block rows go where the trainer does not look."""
        self._use(is_private=True)
        try:
            yield
        finally:
            self.payloads.clear()
            self._use(is_private=False)

    def put_aside(self) -> tuple[Any, ...]:
        """Take out what belongs to the current command, so that another can run."""
        state = self.payloads, self.unsent, self.action_columns, self._is_private
        self.payloads = {}
        self.unsent = {}
        if self._is_private:
            self._use(is_private=False)
        return state

    def take_up(self, state: tuple[Any, ...]) -> None:
        self.payloads, self.unsent, self.action_columns, is_private = state
        if is_private != self._is_private:
            self._use(is_private)

    def declare(self, env: int, description: Description) -> None:
        """Tell the trainer what an env is, or has become, and make room for it."""
        self.declarations += 1
        self._send(Described(env, descriptions.pack(description)))
        if not description.compared:
            self._check_shapes(description.columns)
        self._needs = union(self._needs, description.columns)
        # Until the trainer has made its first buffers, nothing is written.
        if self.attached.columns != COMMON_COLUMNS and not covers(self.buffers.columns, self._needs):
            rows = index_of([slot * self._num_envs + env for slot in range(SLOTS) for env in self.env_ids])
            for is_private, outgrown in self._targets.items():
                self._targets[is_private] = target = _Target.of(*outgrown[:2], self._needs)
                target.buffers.copy_from(outgrown.buffers, rows)
                target.buffers.copy_actions_from(outgrown.buffers)
            self._use(self._is_private)

    def _check_shapes(self, columns: Columns) -> None:
        """Only a behavior's columns may grow, by agent slots. Another shape would spoil the other envs' rows."""
        for name in columns.keys() & self.attached.columns.keys():
            known = self.attached.columns[name].shape
            if "/" not in name and columns[name].shape != known:
                raise BadData(f"{name} has the shape {columns[name].shape} here, but {known} in the pool")

    def warn(self, text: str) -> None:
        """The pool passes each text on once."""
        self._send(Warned(text, text))

    def announce(self, record: Record) -> None:
        self.signatures[record.number] = record.signature
        self._send(InfoKind(record.number, record.signature))

    def add_payload(self, row: int, key: str, value: Any) -> None:
        self.payloads.setdefault(row, {})[key] = value

    def clear(self, row: int, endings: tuple[str, ...]) -> None:
        """Zero a row in each column whose name ends in one of these ways."""
        for name, array in self.arrays.items():
            if name.endswith(endings):
                array[row] = 0

    def keep_final(self, row: int) -> None:
        """Move an episode's last step out of its autoreset's way. The outcome also stays where it is."""
        final = self.buffers.copy_to_final(row)
        self.cells["flags"][row] = ENDED
        if row in self.payloads or self.buffers.objects:
            self._store_payload(final, self.payloads.pop(row, {}))

    def store_payloads(self, rows: Sequence[int]) -> None:
        for row in rows if self.buffers.objects else list(self.payloads):
            self._store_payload(row, self.payloads.pop(row, {}))

    def _store_payload(self, row: int, payload: dict[str, Any]) -> None:
        if self.buffers.objects:
            payload["objects"] = self.buffers.objects_in(row)
        data = marshal.dumps(payload)
        if (
            self.is_shared
            and self._queues is not None
            and len(data) <= self._queues.payload_size * self.rows_each
        ):
            self._queues.payload_area(row)[: len(data)] = data
            self.cells["flags"][row] |= HAS_PAYLOAD
        else:
            self.unsent[row] = data
            self.cells["flags"][row] |= HAS_PAYLOAD | PAYLOAD_SENT

    def can_commit(self) -> bool:
        """Whether the trainer will find all that has been written. Ask only after the writing."""
        return self.in_place and not self.unsent and self._latest[GENERATION] == self.generation

    def export(self, rows: list[int]) -> dict[str, Any]:
        """The fields of a `Completion` for whatever of these rows the trainer cannot read for itself."""
        unsent = self.unsent
        self.unsent = {}
        if self.can_commit() or not rows:
            return {"payloads": unsent}
        columns = None if self.buffers is self.attached else self.buffers.columns
        return {
            "payloads": unsent,
            "rows": rows,
            "data": self.buffers.export(index_of(rows)),
            "generation": self.generation,
            "columns": columns,
        }
