"""A tape: what a worker has done in a command of many steps, as frames that it only ever appends.

    LAYOUT   what the decisions that follow consist of
    STEP     the rows of the step before, if there was one, and the decision for the next
    FINALS   the last rows of episodes that the step under way has ended, ahead of their autoresets

A step is committed once its frame is whole, so the number of frames is the count of finished steps. The last
decision is that of the step which was under way.

A frame has its length before it, and its command's number after it. So it shows as whole only once all of it is
written, even over an earlier command's tape.
"""

from __future__ import annotations

import itertools
import marshal
import math
import pickle
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

LAYOUT, STEP, FINALS = range(3)
# Kinds of field: the action columns, actions as the policy gave them where that differs, extras, and the pickle
# of a chunk that this decision begins.
ACTION, GIVEN, EXTRA, CHUNK = "action", "given", "extra", "chunk"
_WORD = struct.Struct("<Q")

Payloads = dict[int, bytes]  # by the row in the worker's buffers
# The bytes of its numeric fields. If some fields hold pickles, a list of that and of their rows.
Decision = bytes | list[Any]


class DecisionField(NamedTuple):
    """One array of a decision. It has a row for each of the command's envs."""

    kind: str
    name: Any
    dtype: np.dtype
    shape: tuple[int, ...]
    torch_dtype: str = ""


class DecisionLayout(NamedTuple):
    """All that a reader needs to know of some decisions, besides their bytes."""

    columns: tuple[str, ...]  # of the actions
    fields: list[DecisionField]
    extras: dict[str, Any]  # their nesting, with `...` at each leaf
    slots: dict[str, int]  # by behavior


class Finals(NamedTuple):
    """The last rows of the episodes that one step has ended."""

    env_ids: list[int]
    rows: bytes  # one after the other
    payloads: Payloads


class Decisions(NamedTuple):
    """Some steps' decisions, with one layout. Each array has a row for each step and env."""

    first: int  # the step, counted from the tape's beginning
    steps: int
    layout: DecisionLayout
    arrays: list[np.ndarray]

    def of_kind(self, kind: str) -> dict[Any, np.ndarray]:
        return {one.name: array for one, array in zip(self.layout.fields, self.arrays) if one.kind == kind}

    @property
    def actions(self) -> dict[str, np.ndarray]:
        """By column, as a rollout keeps them."""
        return self.of_kind(GIVEN) or self.of_kind(ACTION)


@dataclass
class Tape:
    """One that has been read. Steps count from its beginning."""

    rows: list[bytes] = field(default_factory=list)  # of each finished step
    payloads: dict[int, Payloads] = field(default_factory=dict)  # by step
    finals: dict[int, Finals] = field(default_factory=dict)  # by step, with the one under way
    decisions: list[Decisions] = field(default_factory=list)


def frame(number: int, *content: Any) -> bytes:
    data = marshal.dumps(content)
    return b"".join((_WORD.pack(len(data)), data, _WORD.pack(number)))


def _frames(data: bytes, number: int) -> Iterator[Any]:
    """A kill may have cut the last one short."""
    view = memoryview(data)
    mark = _WORD.pack(number)
    start = _WORD.size
    while start <= len(data):
        end = start + _WORD.unpack_from(data, start - _WORD.size)[0]
        if data[end : end + _WORD.size] != mark:
            return
        yield marshal.loads(view[start:end])
        start = end + 2 * _WORD.size


def read(data: bytes, number: int) -> Tape:
    tape = Tape()
    groups: list[tuple[DecisionLayout, list[Any]]] = []
    for content in _frames(data, number):
        if content[0] == STEP:
            _, rows, payloads, decision = content
            if payloads:
                tape.payloads[len(tape.rows)] = payloads
            if rows is not None:
                tape.rows.append(rows)
            groups[-1][1].append(decision)
        elif content[0] == FINALS:
            tape.finals[len(tape.rows)] = Finals(*content[1:])
        else:
            groups.append((pickle.loads(content[1]), []))
    first = 0
    for layout, decisions in groups:
        if decisions:
            tape.decisions.append(Decisions(first, len(decisions), layout, _arrays_in(decisions, layout)))
        first += len(decisions)
    return tape


def side_by_side(pieces: list[bytes], sizes: list[int]) -> list[np.ndarray]:
    """Each piece consists of parts of these sizes. Returns each part, as bytes with a row for each piece."""
    table = np.frombuffer(b"".join(pieces), np.uint8).reshape(len(pieces), sum(sizes))
    bounds = [0, *itertools.accumulate(sizes)]
    return [table[:, start:end] for start, end in itertools.pairwise(bounds)]


def _arrays_in(decisions: list[Any], layout: DecisionLayout) -> list[np.ndarray]:
    numeric = [one for one in layout.fields if one.dtype != object]
    numbers, *pickles = [decisions] if len(numeric) == len(layout.fields) else map(list, zip(*decisions))
    parts = side_by_side(numbers, [one.dtype.itemsize * math.prod(one.shape) for one in numeric])
    arrays = []
    for one in layout.fields:
        shape = (len(decisions) * one.shape[0], *one.shape[1:])
        if one.dtype == object:
            arrays.append(np.array(pickles.pop(0), object).reshape(shape))
        else:
            arrays.append(np.ndarray(shape, one.dtype, parts.pop(0).copy()))
    return arrays
