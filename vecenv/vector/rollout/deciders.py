"""The part of a rollout that runs in a worker: the policy's inputs, its call, and its decision as bytes."""

from __future__ import annotations

import functools
import marshal
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from vecenv.data import pickling, tapes
from vecenv.data.buffers import Buffers
from vecenv.data.host_arrays import to_host
from vecenv.data.tapes import Decision, DecisionField, DecisionLayout, Payloads
from vecenv.nests import Path, map_leaves
from vecenv.pool.batch import Batch
from vecenv.vector.rollout.chunks import ActionChunk, chunks_in
from vecenv.vector.rollout.hidden import HiddenState, hidden_from_host
from vecenv.vector.rollout.observers import LatestRows, Observer
from vecenv.vector.rollout.policy import Policy, adopt_extra, names_by_behavior
from vecenv.vector.rollout.task_errors import name_tasks, naming
from vecenv.vector.tensors import Output


class TaskBrief(NamedTuple):
    """What it tells of one env's task."""

    name: str
    task: Any  # if the policy asks for it
    is_recorded: bool
    is_chunked: bool
    chunk: ActionChunk | None  # the latest, which may have steps left


class Brief(NamedTuple):
    """What the trainer tells a worker, besides the policy. Calling it gives the worker's `Decider`."""

    make_observer: Callable[[Output, LatestRows], Observer]
    make_output: Callable[[], Output]
    inputs: list[str]
    same_step: bool
    hidden: (
        tuple[Any, list[tuple[np.ndarray, str]]] | None
    )  # its nesting, and the leaves of the worker's envs
    task: TaskBrief | None

    def __call__(self, function: Any, buffers: Buffers, env_ids: range, signatures: dict[int, bytes]) -> Any:
        return WorkersPolicy(self, function, buffers, env_ids, signatures)


class WorkersPolicy:
    """The policy, on the envs of one command. A `Batch` reads it as it does the pool's `Rows`."""

    uses = 0  # a worker's policy cannot reach the pool
    _batch: Batch

    def __init__(
        self, brief: Brief, function: Any, buffers: Buffers, env_ids: range, signatures: dict[int, bytes]
    ) -> None:
        self.buffers = buffers
        self.signatures = signatures
        self.same_step = brief.same_step
        self._payloads: Payloads = {}
        self._output = output = brief.make_output()
        self._observer = observer = brief.make_observer(output, lambda _: (buffers.arrays, self._batch.rows))
        self._count = len(env_ids)
        hidden = (
            None
            if brief.hidden is None
            else HiddenState(hidden_from_host(*brief.hidden), output, self._count)
        )
        self._task = task = brief.task or TaskBrief("", None, is_recorded=True, is_chunked=False, chunk=None)
        self._chunk = task.chunk
        # With no function, the command ends with the chunk.
        self._policy = Policy(
            bool if function is None else function,
            brief.inputs,
            observer,
            self,
            hidden,
            env_ids.start,
            has_tasks=True,
        )
        self._policy.tasks = [task.task]
        self._observe = self._policy.observing(observer.observe)
        self._must_read = bool(observer.has_agents or brief.inputs or hidden)
        self._batches = [Batch.of_slot(self, np.array(env_ids, np.int64), slot) for slot in (0, 1)]
        self._actions = {
            name: column[env_ids.start : env_ids.stop] for name, column in buffers.actions.items()
        }
        self._action_bytes: dict[str, Any] = {
            name: rows.data for name, rows in self._actions.items() if rows.dtype != object
        }
        self._layout = DecisionLayout((), [], {}, {})
        self._key: Any = None  # changes with the layout

    def payload(self, row: int, flags: int) -> dict[str, Any]:
        return marshal.loads(self._payloads[row])

    def decide(self, slot: int, payloads: Payloads) -> tuple[DecisionLayout, Decision] | None:
        observer = self._observer
        self._batch = batch = self._batches[slot]
        fields: list[Any] = []  # all but the action columns, each as a `DecisionField` is
        pickles: list[Any] = []
        new_chunk = None
        if self._chunk is None or not self._chunk.steps_left:
            if self._must_read:
                self._payloads = payloads
                batch.read()
            seen = self._observe(batch)
            if observer.has_agents and observer.has_met_strangers():
                return None
            actions, extras = self._policy.act(seen)
            extras = extras if self._task.is_recorded else {}
            new_chunk = self._task.is_chunked and self._begin_chunk(actions, extras)
        if self._chunk is not None:
            actions = self._chunk.take(observer)
            extras = {}
        try:
            columns = observer.write(actions, self.buffers.actions, batch.selection)
        except ValueError as error:
            name_tasks(error, [self._task.name])
            raise
        pieces = []
        for name in columns:
            if name in self._action_bytes:
                pieces.append(self._action_bytes[name])
            else:
                pickles.append(self._actions[name].tolist())
        if observer.has_agents:
            for name, array in zip(columns, observer.as_given(actions, self.buffers.actions, columns)):
                fields.append((tapes.GIVEN, name, array.dtype, array.shape, ""))
                if array.dtype == object:
                    pickles.append(array.tolist())
                else:
                    pieces.append(array.tobytes())
        if self._chunk is not None:
            fields.append((tapes.CHUNK, "", np.dtype(object), (1,), ""))
            pickles.append([new_chunk])
        nesting = extras and self._add_extras(extras, fields, pieces)
        if (columns, fields, nesting) != self._key:
            self._adopt_layout(columns, fields, nesting)
        return self._layout, [b"".join(pieces), *pickles] if pickles else b"".join(pieces)

    def _begin_chunk(self, actions: Any, extras: dict[str, Any]) -> bytes:
        """Returns its pickle, from which the trainer can have another command go on with it."""
        with naming([self._task.name]):
            extras = map_leaves(functools.partial(adopt_extra, self._output, leading=(1,)), extras)
            (self._chunk,) = chunks_in(self._observer, actions, extras, 1)
        return pickling.dumps(self._chunk)

    def _adopt_layout(self, columns: tuple[str, ...], fields: list[Any], nesting: dict[str, Any]) -> None:
        self._key = columns, fields, nesting
        written = [
            (tapes.ACTION, name, self._actions[name].dtype, self._actions[name].shape) for name in columns
        ]
        described = [DecisionField(*field) for field in written + fields]
        self._layout = DecisionLayout(columns, described, nesting, self._observer.slots())

    def _add_extras(self, extras: dict[str, Any], fields: list[Any], pieces: list[bytes]) -> dict[str, Any]:
        """Returns their nesting. The trainer checks that they stay the same from call to call."""
        slots = self._observer.slots()
        by_behavior = names_by_behavior(extras, slots)

        def add_leaf(path: Path, given: Any) -> Any:
            leading = (self._count, slots[path[1]]) if path[0] in by_behavior else (self._count,)
            array, torch_dtype = to_host(adopt_extra(self._output, path, given, leading))
            fields.append((tapes.EXTRA, path, array.dtype, array.shape, torch_dtype))
            pieces.append(array.tobytes())
            return ...

        return map_leaves(add_leaf, extras)
