"""Keeping every worker at work on the rollout. Like `reconcile`, it looks only at the facts, behind the shield.

A healthy worker gets one command for all its steps. Whatever needs the trainer ends that command at a step, and the
next one goes on from there.
"""

from __future__ import annotations

import marshal
import time
from collections.abc import Callable
from typing import Any

from vecenv.data.buffers import index_of
from vecenv.data.pickling import Pickled
from vecenv.data.policies import PackedPolicy
from vecenv.errors import InsufficientMemoryError
from vecenv.pool.batch import Batch
from vecenv.pool.control.commands import Commands
from vecenv.pool.control.processes import Processes
from vecenv.pool.control.reconcile import Reconciler
from vecenv.pool.facts import Facts
from vecenv.pool.members import Stage, WorkerProcess, WorkerRecord
from vecenv.pool.recovery.torch_admission import TorchAdmission
from vecenv.pool.rollout_facts import SHARED_FROM, Lane, PlayedRollout, SentPolicy, TapedCommand
from vecenv.pool.states import Instance, Selection
from vecenv.transport import messages as m


class Lanes:
    """It posts commands, receives the steps that end them, and sends those that a worker may not take alone."""

    def __init__(
        self,
        facts: Facts,
        processes: Processes,
        commands: Commands,
        reconciler: Reconciler,
    ) -> None:
        self._facts = facts
        self._states = facts.states
        self._processes = processes
        self._commands = commands
        self._reconciler = reconciler
        self._admission = TorchAdmission(facts, processes)

    def advance(
        self, rollout: PlayedRollout, take: Callable[[Selection, Callable[[Batch], Any]], Any]
    ) -> bool:
        """Returns whether there is nothing more to wait for."""
        facts = self._facts
        is_whole = True
        for worker, lane in zip(facts.workers, rollout.lanes):
            if facts.errors or rollout.error:
                return True
            if lane.step < rollout.table.steps and not (worker.process and worker.process.command):
                self._advance(rollout, worker, lane, take)
            is_whole = is_whole and lane.step == rollout.table.steps
        return is_whole or bool(facts.errors or rollout.error)

    def _advance(self, rollout: PlayedRollout, worker: WorkerRecord, lane: Lane, take: Any) -> None:
        states = self._states
        if lane.decided is not None:
            self._reconciler.apply(self._commands.send_steps, lane.selection, lane.decided, None)
            lane.decided = None
        if states.is_pending(lane.env_ids.start):
            if not states.have_finished(lane.selection)():
                return
            lane.step += 1
            take(lane.selection, lambda batch: rollout.table.put_batch(lane.step, batch))
            if self._facts.journal.room < 0:
                self._facts.journal.tidy()
        process = worker.process
        if lane.step == rollout.table.steps or process is None or process.stage is Stage.LEAVING:
            return
        self._reconciler.apply(self._facts.unsettled.add, worker)  # which closes the cases of resumed envs
        instance = max(states.instances[env.index] for env in worker.envs)
        if instance > Instance.FRESH or self._facts.has_resumptions(worker) or worker.process is not process:
            return
        try:
            if rollout.policy.needs_torch and not self._admission.admits(worker, process):
                return
        except InsufficientMemoryError as error:
            rollout.error = error
            return
        # An env that was not resumed gets its crash row from an ordinary send.
        only_decides = instance != Instance.LIVE or lane.step < lane.careful_until
        only_decides = only_decides or self._admission.is_on_trial(process)
        self._post(rollout, worker, process, lane, 0 if only_decides else rollout.table.steps - lane.step)

    def _post(
        self, rollout: PlayedRollout, worker: WorkerRecord, process: WorkerProcess, lane: Lane, steps: int
    ) -> None:
        facts = self._facts
        policy = rollout.policy
        packed = None if process.policy is policy else self._packed_for(worker, policy)
        batch = Batch(facts.rows, self._states.as_they_stand(lane.selection))
        batch.read()
        rows = [*batch.row_array().tolist(), *batch.final_rows.tolist()]
        order = m.Act(
            step=lane.step,
            steps=steps,
            slot=1 - rows[0] // len(facts.envs),
            seed=lane.seed,
            policy=packed,
            needs_torch=policy.needs_torch,
            decider=rollout.brief(lane, batch),
            rows=rows,
            data=facts.rows.buffers.export(index_of(rows)),
            payloads={row: marshal.dumps(payload) for row, payload in batch.payloads.items()},
            signatures=facts.rows.signatures,
            same_step=facts.rows.same_step,
            direct=rollout.table.direct,
            sent_at=time.perf_counter(),
            files=facts.shared + bool(rollout.table.direct),
        )
        process.policy = policy
        process.command = TapedCommand(rollout, lane, facts.rows.buffers.columns, steps, facts.shared)
        self._processes.post(worker, order, process.command if facts.shared else None)

    def _packed_for(self, worker: WorkerRecord, policy: SentPolicy) -> PackedPolicy | Pickled:
        """Large weights go to another machine once. Its supervisor keeps them in a file."""
        packed = policy.packed
        node = worker.node
        if self._facts.settings.cluster is None or node is None or not isinstance(packed, PackedPolicy):
            return packed
        if packed.size >= SHARED_FROM and node not in policy.paths:
            assert isinstance(packed.weights, bytes)
            stored = self._processes.ask(node, m.Store(packed.weights))
            if stored is not None:
                policy.paths[node] = stored.path
        return packed._replace(weights=policy.paths.get(node, packed.weights))

    def halt(self) -> None:
        """Any message ends a worker's command at its next step."""
        for worker in self._facts.workers:
            if worker.process is not None and worker.process.command:
                self._processes.post(worker, m.Halt())

    def have_halted(self) -> bool:
        return not any(worker.process and worker.process.command for worker in self._facts.workers)
