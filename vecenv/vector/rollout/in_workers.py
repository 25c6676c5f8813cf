"""A rollout whose policy runs in the workers: what they are told, and the result from what they have recorded."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from vecenv.data import pickling, tapes
from vecenv.data.host_arrays import from_host
from vecenv.data.pickling import Pickled
from vecenv.errors import EnvError, Unreadable
from vecenv.nests import map_leaves
from vecenv.pool.batch import Batch
from vecenv.pool.pool import Pool
from vecenv.pool.rollout_facts import Lane, SentPolicy
from vecenv.pool.row_table import table_size
from vecenv.vector.rollout.deciders import Brief, TaskBrief
from vecenv.vector.rollout.hidden import HIDDEN
from vecenv.vector.rollout.memory import RolloutBudget
from vecenv.vector.rollout.observers import Observer
from vecenv.vector.rollout.policy import Policy
from vecenv.vector.rollout.recorder import Recorder
from vecenv.vector.tensors import Output


class RolloutInWorkers:
    """It is under way once this is made. Calling it waits for the result."""

    def __init__(
        self, pool: Pool, observer: Observer, policy: Policy, recorder: Recorder, budget: RolloutBudget
    ) -> None:
        self._pool = pool
        self._recorder = recorder
        settings = pool.settings
        sent = SentPolicy(policy.function, settings, needs_torch=observer.output.device is not None)
        # The caller may come to write in both `obs` and `next_obs`.
        budget.reserve(2 * table_size(pool.rows.buffers.columns, budget.steps, budget.num_envs))
        self._rollout = pool.begin_rollout(
            sent, budget.steps, functools.partial(_brief, pool, observer, policy)
        )
        if settings.inline:  # its policy is the caller's own, which must not act once it has been updated
            pool.finish_rollout()

    def drop(self, halts: bool = True) -> None:
        self._pool.drop_rollout(self._rollout, halts)

    def __call__(self) -> Any:
        rollout = self._rollout
        try:
            self._pool.take_rollout(rollout)
        except BaseException:
            self.drop()
            raise
        assert rollout.episodes is not None
        try:
            last = self._recorder.record_table(rollout.table)
        except Unreadable as error:
            raise EnvError(f"An env gave a value that cannot be used: {error}") from error.__cause__
        for lane in rollout.lanes:
            for decisions in lane.decisions:
                self._record(decisions, rollout.table.places(decisions.first, decisions.steps, lane.env_ids))
        result = self._recorder.result(last, rollout.episodes)
        self._pool.give_back(rollout.table)
        return result

    def _record(self, decisions: tapes.Decisions, places: np.ndarray) -> None:
        for name, values in decisions.actions.items():
            self._recorder.keep_actions(name, places, values)
        self._recorder.extras.keep(extras_in(decisions), places, len(places), decisions.layout.slots)


def extras_in(decisions: tapes.Decisions) -> dict[str, Any]:
    leaves = {
        field.name: from_host(array, field.torch_dtype)
        for field, array in zip(decisions.layout.fields, decisions.arrays)
        if field.kind == tapes.EXTRA
    }
    return map_leaves(lambda path, _: leaves[path], decisions.layout.extras)


def _brief(pool: Pool, observer: Observer, policy: Policy, lane: Lane, batch: Batch) -> Pickled:
    hidden = None
    if policy.hidden is not None:
        leaves = _latest_hidden(lane) if lane.decisions else policy.hidden.initial_on_host(lane.env_ids)
        hidden = policy.hidden.nesting, leaves
    return pack_brief(pool, observer, policy, batch, hidden, None)


def pack_brief(
    pool: Pool, observer: Observer, policy: Policy | None, batch: Batch, hidden: Any, task: TaskBrief | None
) -> Pickled:
    """With no `policy` the worker only plays a chunk, and needs no torch."""
    is_inline = pool.settings.inline
    output = Output(True) if policy is None else observer.output
    make_output = (lambda: output) if is_inline else output.on_the_cpu()
    inputs = [] if policy is None else policy.inputs
    brief = Brief(observer.for_worker(batch), make_output, inputs, pool.rows.same_step, hidden, task)
    return Pickled(brief, "the brief", live=True) if is_inline else Pickled.from_data(pickling.dumps(brief))


def _latest_hidden(lane: Lane) -> list[tuple[np.ndarray, str]]:
    latest = lane.decisions[-1]
    return [
        (array[-len(lane.env_ids) :], field.torch_dtype)
        for field, array in zip(latest.layout.fields, latest.arrays)
        if field.kind == tapes.EXTRA and field.name[0] == HIDDEN
    ]
