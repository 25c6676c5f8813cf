"""Keeping every worker at work on the rollout. Like `reconcile`, it looks only at the facts, behind the shield.

A healthy worker gets one command for all its steps. Whatever needs the trainer ends that command at a step, and the
next one goes on from there.
"""

from __future__ import annotations

import marshal
import secrets
import time
from collections.abc import Callable, Iterable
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
from vecenv.pool.members import Stage, WorkerRecord
from vecenv.pool.recovery.torch_admission import TorchAdmission
from vecenv.pool.rollout_facts import SHARED_FROM, Lane, PlayedRollout, SentPolicy, TapedCommand
from vecenv.pool.states import Instance, Selection, State
from vecenv.system.trees import system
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
        steps = rollout.table.steps
        free = [
            (worker, lane)
            for worker, lane in zip(facts.workers, rollout.lanes)
            if lane.step < steps and not worker.is_commanded(lane.env_ids.start)
        ]
        for _, lane in free:
            if not (facts.errors or rollout.error):
                self._take_plain_step(rollout, lane, take)
        idle = [(worker, lane) for worker, lane in free if lane.step < steps and self._is_idle(lane)]
        self._give_orders([(rollout, worker, lane) for worker, lane in idle])
        return bool(facts.errors or rollout.error) or all(lane.step == steps for lane in rollout.lanes)

    def advance_tasks(self, rollouts: Iterable[PlayedRollout]) -> None:
        """Bring each as far as its last step."""
        idle = []
        for rollout in rollouts:
            (lane,) = rollout.lanes
            worker = self._facts.worker_of(lane.env_ids.start)
            if not worker.is_commanded(lane.env_ids.start) and not (self._facts.errors or rollout.error):
                self._send_decided(lane)
                if self._is_idle(lane):
                    idle.append((rollout, worker, lane))
        self._give_orders(idle)

    def _give_orders(self, idle: list[tuple[PlayedRollout, WorkerRecord, Lane]]) -> None:
        facts = self._facts
        # That closes the cases of resumed envs, whose last commits may have come with no message.
        workers = {worker for _, worker, _ in idle}
        self._reconciler.apply(facts.unsettled.update, filter(facts.has_resumptions, workers))
        orders = [self._order_for(*entry) for entry in idle]
        if facts.errors or any(rollout.error for rollout, _, _ in idle):
            return
        # All at once, since a worker that wakes may take the trainer's core.
        for entry, order in zip(idle, orders):
            if order is not None:
                self._post(*entry, order)

    def _is_idle(self, lane: Lane) -> bool:
        return self._states.of_env[lane.env_ids.start] == State.IDLE

    def _send_decided(self, lane: Lane) -> None:
        if lane.decided is not None:
            self._reconciler.apply(self._commands.send_steps, lane.selection, lane.decided, None)
            lane.decided = None

    def _take_plain_step(self, rollout: PlayedRollout, lane: Lane, take: Any) -> None:
        states = self._states
        self._send_decided(lane)
        if states.is_pending(lane.env_ids.start) and states.have_finished(lane.selection)():
            lane.step += 1
            take(lane.selection, lambda batch: rollout.table.put_batch(lane.step, batch))
            if self._facts.journal.room < 0:
                self._facts.journal.tidy()

    def _order_for(self, rollout: PlayedRollout, worker: WorkerRecord, lane: Lane) -> m.Act | None:
        """`None` while it cannot take one."""
        facts = self._facts
        policy = rollout.policy
        process = worker.process
        instance = max(self._states.instances[lane.env_ids.start : lane.env_ids.stop])
        if process is None or process.stage is Stage.LEAVING or facts.errors or rollout.error:
            return None
        if instance > Instance.FRESH or any(facts.envs[env].resumption for env in lane.env_ids):
            return None
        try:
            if policy.needs_torch and not self._admission.admits(worker, process):
                return None
        except InsufficientMemoryError as error:
            rollout.error = error
            return None
        # An env that was not resumed gets its crash row from an ordinary send.
        only_decides = instance != Instance.LIVE or lane.step < lane.careful_until
        only_decides = only_decides or worker in facts.untimed or self._admission.is_on_trial(process)
        facts.rows.align(lane.env_ids)
        batch = Batch(facts.rows, self._states.as_they_stand(lane.selection))
        batch.read()
        rows = [*batch.row_array().tolist(), *batch.final_rows.tolist()]
        return m.Act(
            env_ids=lane.env_ids,
            is_for_task=rollout.is_for_task,
            number=secrets.randbits(64),
            step=lane.step,
            steps=0 if only_decides else rollout.table.steps - lane.step,
            slot=1 - rows[0] // len(facts.envs),
            seed=lane.seed,
            policy=None,
            needs_torch=policy.needs_torch,
            decider=rollout.brief(lane, batch),
            rows=rows,
            data=facts.rows.buffers.export(index_of(rows)),
            payloads={row: marshal.dumps(payload) for row, payload in batch.payloads.items()},
            objects=list(map(facts.rows.buffers.objects_in, rows)) if facts.rows.buffers.objects else [],
            signatures=facts.rows.signatures,
            same_step=facts.rows.same_step,
            direct=rollout.table.direct,
            sent_at=time.perf_counter(),
            files=(facts.shared and not rollout.is_for_task) + bool(rollout.table.direct),
        )

    def _post(self, rollout: PlayedRollout, worker: WorkerRecord, lane: Lane, order: m.Act) -> None:
        facts = self._facts
        process = worker.process
        assert process is not None
        if process.policy is not rollout.policy:
            process.policy = rollout.policy
            order = order._replace(policy=self._packed_for(worker, rollout.policy))
        if order.files and process.tape is None:
            process.tape = system.scratch_file()[0]
        file = process.tape if order.files else None
        command = TapedCommand(rollout, lane, facts.rows.buffers.columns, order, file)
        process.commands[lane.env_ids.start] = command
        self._processes.post(worker, order, command if order.files else None)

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
            if worker.process is not None and worker.process.commands:
                self._processes.post(worker, m.Halt())

    def have_halted(self) -> bool:
        return not any(worker.process and worker.process.commands for worker in self._facts.workers)
