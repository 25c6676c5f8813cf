"""The workers' processes and their supervisors: launching them, writing to them, and ending them."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterable, Iterator
from typing import Any

from vecenv.data.text import LINE_LIMIT, plain_text
from vecenv.launch.base import Launcher, Node
from vecenv.pool.facts import Facts
from vecenv.pool.members import Stage, WorkerProcess, WorkerRecord
from vecenv.pool.states import Instance
from vecenv.transport import messages as m
from vecenv.transport.queues import LATEST, fence

TICK = 0.05
PING_EVERY = 0.5
# A longer gap means that the trainer was busy elsewhere, which is not the node's fault.
_LONGEST_TICK = 0.5
_ANSWERS = (m.Surveyed, m.Inspected, m.Stored)
_CLEANUP = 3.0
_LAST_SURVEY = 0.5


class Processes:
    """It does what it is told, and decides nothing."""

    def __init__(self, facts: Facts, launcher: Launcher) -> None:
        self.poller = launcher.poller
        self.by_number: dict[int, WorkerProcess] = {}
        self._facts = facts
        self._queues = facts.queues
        self._launcher = launcher
        self._nodes: list[Node] = []
        self._numbers = itertools.count()
        self._checked_at = self._pinged_at = time.perf_counter()
        if facts.queues.wakeup is not None:
            self.poller.watch_wakeup(facts.queues.wakeup)

    # Sending

    def post(self, worker: WorkerRecord, message: Any, shared: Any = None) -> None:
        """The worker handles it after the steps that were ordered before, and before any later."""
        if worker.process is not None:
            self._queues.sequence += 1
            self._queues.posted[worker.place] = self._queues.sequence
            fence()
            self._queues.latest[LATEST] = self._queues.sequence
            worker.process.connection.send(m.InOrder(self._queues.sequence, message), shared)

    def broadcast(self, message: Any) -> None:
        """To every supervisor."""
        for node in self._nodes:
            node.connection.send(message)

    # Beginnings and ends

    def launch(self, worker: WorkerRecord) -> None:
        """Start a process for a worker, unless it has no machine yet. Raises once there is no hope of one."""
        node = self._launcher.place(worker.place)
        if node is None:
            return
        if node not in self._nodes:
            self._nodes.append(node)
        number = next(self._numbers)
        env_vars = self._facts.settings.env_vars[worker.place]
        connection = node.launch(m.Launch(number, worker.index, worker.env_ids, env_vars, None), worker)
        stage = Stage.STARTING if worker.envs else Stage.EMPTY
        worker.node = node
        worker.process = self.by_number[number] = WorkerProcess(number, connection, stage, m.UNCONFIGURED)

    def dismiss(self, worker: WorkerRecord, backoff: float) -> None:
        """Have its process close its envs and end. The next one is launched `backoff` seconds after that."""
        assert worker.process is not None
        if worker.process.stage is not Stage.LEAVING:
            worker.process.stage = Stage.LEAVING
            worker.process.backoff = backoff
            self.post(worker, m.Close())

    def swap(self, worker: WorkerRecord, spare: WorkerRecord) -> None:
        """Exchange their processes."""
        worker.process, spare.process = spare.process, worker.process
        worker.node, spare.node = spare.node, worker.node
        worker.place, spare.place = spare.place, worker.place
        for owner in (worker, spare):
            if owner.process is not None:
                owner.process.connection.owner = owner
        self.tell_assignment(worker)

    def tell_assignment(self, worker: WorkerRecord) -> None:
        assert worker.process is not None
        self.broadcast(m.Assigned(worker.process.number, worker.index, worker.env_ids))

    def disconnect(self, worker: WorkerRecord) -> None:
        process = worker.process
        worker.process = None
        if process is not None:
            del self.by_number[process.number]
            process.connection.close()
            if process.tape is not None:
                process.tape.close()
            self._queues.asleep[worker.place] = False

    def lose(self, node: Node) -> list[m.Exited]:
        """End what is left of a node whose supervisor is gone or silent. Returns its workers' exits."""
        node.lost = True
        self._nodes.remove(node)
        if node.silence > self._patience_with(node):
            node.finish(0.0)
            reason = f"its supervisor on {node.host} has not answered for {node.silence:.0f} s"
        else:
            reason = node.finish(_CLEANUP)
        reason = plain_text(reason, LINE_LIMIT)
        numbers = [number for number, one in self.by_number.items() if one.connection.owner.node is node]
        return [m.Exited(number, "lost", reason, stalled=node.silence) for number in numbers]

    # Watching supervisors

    def ping(self, now: float) -> None:
        """A supervisor that has been silent for too long shows in the inbox as a connection that has ended."""
        elapsed = min(now - self._checked_at, _LONGEST_TICK)
        self._checked_at = now
        for node in self._nodes:
            if node.pinged:
                self._count_silence(node, elapsed)
        if now >= self._pinged_at + PING_EVERY:
            self._pinged_at = now
            for node in self._nodes:
                node.pinged = True
                node.connection.send(m.Ping(self._stalled_launches(node)))

    def _count_silence(self, node: Node, seconds: float) -> None:
        node.silence += seconds
        if node.silence > self._patience_with(node):
            self.poller.inbox.append((node.connection, None))

    def _patience_with(self, node: Node) -> float:
        if node.booted:
            return node.silence_timeout
        return max(node.silence_timeout, self._facts.settings.timeouts.start or math.inf)

    def _stalled_launches(self, node: Node) -> list[int]:
        """Those that owe an answer. One that is in the middle of a large message is getting on."""
        stalled = []
        for number, process in self.by_number.items():
            if process.connection.owner.node is node:
                if not process.connection.moved and self._owes_an_answer(process):
                    stalled.append(number)
                process.connection.moved = False
        return stalled

    def _owes_an_answer(self, process: WorkerProcess) -> bool:
        if process.calls or process.commands or process.stage is Stage.LEAVING:
            return True
        states = self._facts.states
        env_ids = [env.index for env in process.connection.owner.envs]
        built = [env for env in env_ids if states.instances[env] <= Instance.FRESH]
        is_building = any(states.instances[env] == Instance.BUILDING for env in env_ids)
        is_replaying = any(env.is_replaying for env in process.connection.owner.envs)
        return is_building or is_replaying or any(map(states.is_with_worker, built))

    # Asking supervisors

    def ask(self, node: Node | None, question: Any, deadline: float = math.inf) -> Any:
        """A supervisor's answer, or `None` if it is gone or late. Other messages stay in the inbox."""
        if node is None or node.lost:
            return None
        node.connection.send(question)
        inbox = self.poller.inbox
        seen = 0
        while True:
            for position, (connection, message) in itertools.islice(enumerate(inbox), seen, None):
                if connection is not node.connection:
                    continue
                if message is None:
                    return None
                node.booted = True
                node.silence = 0.0
                if isinstance(message, _ANSWERS):
                    del inbox[position]
                    return message
            seen = len(inbox)
            began = time.perf_counter()
            if began >= deadline:
                return None
            self.poller.serve(self.poller.wait(TICK))
            self._count_silence(node, min(time.perf_counter() - began, _LONGEST_TICK))

    def survey(self, workers: Iterable[WorkerRecord], deadline: float = math.inf) -> dict[Node, m.Surveyed]:
        by_node: dict[Node, list[int]] = {}
        for worker in workers:
            if worker.process is not None and worker.node is not None:
                by_node.setdefault(worker.node, []).append(worker.process.number)
        answers = {node: self.ask(node, m.Survey(launches), deadline) for node, launches in by_node.items()}
        return {node: answer for node, answer in answers.items() if answer is not None}

    # Closing

    def stop(self, grace: float | None, busy_timeout: float | None) -> Iterator[Any]:
        """Have every env closed. Yields the messages that arrive until the supervisors have gone."""
        facts = self._facts
        if facts.settings.log_folder.path is not None:  # the record gets their last sizes
            self.survey(facts.workers, time.perf_counter() + _LAST_SURVEY)
        # Stop first, or a supervisor would report the exits that follow.
        self.broadcast(m.Stop(grace, busy_timeout))
        for worker in facts.all_workers:
            self.post(worker, m.Close())
        deadline = time.perf_counter() + (math.inf if grace is None else grace + 0.5)
        remaining = {node.connection for node in self._nodes}
        inbox = self.poller.inbox
        while remaining and time.perf_counter() < deadline:
            if not inbox:
                self.poller.serve(self.poller.wait(TICK))
            while inbox:
                connection, message = inbox.popleft()
                if message is None:
                    remaining.discard(connection)
                yield message

    def let_go(self) -> None:
        """End every process that is left."""
        interrupt = None
        for node in self._nodes:
            node.lost = True
            try:
                node.finish(1.0)
            except KeyboardInterrupt as error:
                interrupt = error
                node.finish(0.0)
        self._nodes.clear()
        for worker in self._facts.all_workers:
            self.disconnect(worker)
        if interrupt is not None:
            raise interrupt
