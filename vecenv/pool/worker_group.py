"""The pool's worker processes: launching them, hearing from them, and learning of their ends."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterable
from typing import Any, Protocol

from vecenv.errors import VecEnvError
from vecenv.launch.base import Launcher, Node
from vecenv.pool.failures import Budget
from vecenv.pool.members import Launch, Worker
from vecenv.settings import Settings
from vecenv.transport import messages as m
from vecenv.transport.poller import Connection
from vecenv.transport.queues import LATEST, Queues, fence

TICK = 0.05
_PING_EVERY = 0.5
# A longer gap means that the trainer was busy elsewhere, which is not the node's fault.
_LONGEST_TICK = 0.5
_NEXT_PIECE = 0.01  # seconds to wait for the rest of a message
_ANSWERS = (m.Surveyed, m.Inspected)
_CLEANUP, _LAST_SURVEY = 3.0, 0.5


class Listener(Protocol):
    def launched(self, worker: Worker) -> None: ...
    def replied(self, worker: Worker, reply: Any) -> None: ...
    def died(self, worker: Worker, launch: Launch, end: m.Exited) -> None: ...
    def stranded(self, worker: Worker, error: VecEnvError) -> None: ...
    def short_of_memory(self, shortage: m.Shortage) -> None: ...
    def warned(self, message: str) -> None: ...
    def measured(self, worker: Worker, size: int, baseline: int | None) -> None: ...
    def is_awaited(self, worker: Worker) -> bool: ...
    def ticked(self) -> None: ...


class WorkerGroup:
    listener: Listener

    def __init__(self, settings: Settings, launcher: Launcher, queues: Queues, workers: list[Worker]) -> None:
        self.workers = workers
        places = range(len(workers), len(workers) + settings.restart.spares)
        self.spares = [Worker(place, range(0), Budget(settings.restart), place) for place in places]
        self.poller = launcher.poller
        self.tick_at = self._ticked_at = self._pinged_at = time.perf_counter()
        self._settings, self._launcher, self._queues = settings, launcher, queues
        self._nodes: list[Node] = []
        self._launches: dict[int, Worker] = {}
        self._numbers = itertools.count()
        self._launch_at = dict.fromkeys(workers, 0.0)

    # Sending

    def post(self, worker: Worker, message: Any, shared: Any = None) -> None:
        """The worker handles it after the steps that were ordered before, and before any later."""
        if worker.launch is not None:
            self._queues.sequence += 1
            self._queues.posted[worker.place] = self._queues.sequence
            fence()
            self._queues.latest[LATEST] = self._queues.sequence
            worker.launch.connection.send(m.InOrder(self._queues.sequence, message), shared)

    def broadcast(self, message: Any) -> None:
        """To every supervisor."""
        for node in self._nodes:
            node.connection.send(message)

    # Launching

    def schedule(self, worker: Worker, delay: float) -> None:
        self._launch_at[worker] = time.perf_counter() + delay
        self.hurry()
        if not delay:
            self._launch(worker)

    def dismiss(self, worker: Worker, backoff: float) -> None:
        """Have it close its envs and end, to be launched again."""
        assert worker.launch is not None
        if not worker.launch.leaving:
            worker.launch.leaving, worker.launch.backoff = True, backoff
            self.post(worker, m.Close())

    def swap(self, worker: Worker, spare: Worker) -> None:
        """Exchange their processes."""
        worker.launch, spare.launch = spare.launch, worker.launch
        worker.node, spare.node = spare.node, worker.node
        worker.place, spare.place = spare.place, worker.place
        for owner in (worker, spare):
            if owner.launch is not None:
                self._launches[owner.launch.number] = owner.launch.connection.owner = owner
        self.tell_assignment(worker)

    def tell_assignment(self, worker: Worker) -> None:
        assert worker.launch is not None
        self.broadcast(m.Assigned(worker.launch.number, worker.index, worker.env_ids))

    def hurry(self) -> None:
        """Something waits for a tick, so have the next one soon."""
        self.tick_at = min(self.tick_at, time.perf_counter() + TICK)

    def revive(self, worker: Worker) -> None:
        """Launch a worker that was given up."""
        if worker.launch is None and worker not in self._launch_at:
            self.schedule(worker, 0.0)

    def launch_due(self) -> None:
        now = time.perf_counter()
        for worker, due in sorted(self._launch_at.items(), key=lambda entry: entry[0].index):
            if due <= now:
                self._launch(worker)

    def _launch(self, worker: Worker) -> None:
        try:
            node = self._launcher.place(worker.place)
        except VecEnvError as error:
            del self._launch_at[worker]
            self.listener.stranded(worker, error)
            return
        if node is None:
            return
        if node not in self._nodes:
            self._nodes.append(node)
        number, env_vars = next(self._numbers), self._settings.env_vars[worker.place]
        connection = node.launch(m.Launch(number, worker.index, worker.env_ids, env_vars, None), worker)
        del self._launch_at[worker]
        worker.node, worker.launch = node, Launch(number, connection)
        self._launches[number] = worker
        self.listener.launched(worker)

    # Hearing

    def pump(self) -> None:
        """Pass on all that has arrived. A message that has begun to arrive is read to its end."""
        poller, wait, deadline = self.poller, 0.0, time.perf_counter() + TICK
        while True:
            if time.perf_counter() >= self.tick_at:
                self._tick()
            ready = poller.wait(wait)
            wait = _NEXT_PIECE if poller.serve(ready) else 0.0
            while poller.inbox:
                connection, message = poller.inbox.popleft()
                owner = connection.owner
                if not isinstance(owner, Worker):
                    self._from_node(owner, message)
                elif (
                    owner.launch is not None and connection is owner.launch.connection and message is not None
                ):
                    self.listener.replied(owner, message)
            if not ready or time.perf_counter() > deadline:
                return

    def unheard(self) -> list[tuple[Connection, Any]]:
        """All that has arrived, and that `pump` has yet to pass on."""
        deadline = time.perf_counter() + TICK
        while (ready := self.poller.wait(0)) and time.perf_counter() < deadline:
            self.poller.serve(ready)
        return list(self.poller.inbox)

    def _from_node(self, node: Node, message: Any) -> None:
        if node.lost:
            return
        if message is None:
            self._lose(node, None)
            return
        node.booted, node.pinged, node.silence = True, False, 0.0
        if isinstance(message, m.Shortage):
            self.listener.short_of_memory(message)
        self._pass_on_notice(message)
        worker = self._launches.get(getattr(message, "launch", -1))
        if worker is None or worker.launch is None:
            return
        if isinstance(message, m.Started):
            worker.launch.pid = message.pid
        elif isinstance(message, m.OverSoftLimit):
            self.post(worker, m.Retire(message.reason))
        elif isinstance(message, m.Exited):
            self._bury(worker, message)

    def _pass_on_notice(self, message: Any) -> None:
        """What changes no state, and so is heard during a close too."""
        if isinstance(message, m.Warned):
            self.listener.warned(message.message)
        elif isinstance(message, m.Usage):
            for number in message.memory.keys() & self._launches.keys():
                self.listener.measured(self._launches[number], *message.memory[number])

    def _bury(self, worker: Worker, end: m.Exited) -> None:
        launch, inbox = worker.launch, self.poller.inbox
        assert launch is not None
        # What a worker finished before it died is real, and must be heard first.
        launch.connection.drain()
        for connection, reply in list(inbox):
            if connection is launch.connection and reply is not None:
                self.listener.replied(connection.owner, reply)
        worker = launch.connection.owner  # one of those replies may have led to a takeover
        self.disconnect(worker)
        self.listener.died(worker, launch, end)

    def disconnect(self, worker: Worker) -> None:
        launch, worker.launch = worker.launch, None
        if launch is not None:
            del self._launches[launch.number]
            launch.connection.close()
            self._queues.asleep[worker.place] = False

    def _lose(self, node: Node, reason: str | None) -> None:
        node.lost = True
        self._nodes.remove(node)
        # Before any crash row is written: its workers may still be writing in the buffers.
        fate = node.finish(_CLEANUP if reason is None else 0.0)
        for number in [number for number, worker in self._launches.items() if worker.node is node]:
            self._bury(self._launches[number], m.Exited(number, "lost", reason or fate, stalled=node.silence))

    def _tick(self) -> None:
        now = time.perf_counter()
        elapsed, self._ticked_at = min(now - self._ticked_at, _LONGEST_TICK), now
        self.tick_at = now + (TICK if self._launch_at else _PING_EVERY)
        for node in list(self._nodes):
            if node.pinged and self._fell_silent(node, elapsed):
                self._lose(node, f"its supervisor on {node.host} has not answered for {node.silence:.0f} s")
        if now >= self._pinged_at + _PING_EVERY:
            self._pinged_at = now
            for node in self._nodes:
                node.pinged = True
                node.connection.send(m.Ping(self._stalled_launches(node)))
        self.launch_due()
        self.listener.ticked()

    def _stalled_launches(self, node: Node) -> list[int]:
        """Those that owe an answer. One that is in the middle of a large message is getting on."""
        stalled = []
        for number, worker in self._launches.items():
            if worker.node is node and worker.launch is not None:
                moved, worker.launch.connection.moved = worker.launch.connection.moved, False
                if not moved and self.listener.is_awaited(worker):
                    stalled.append(number)
        return stalled

    def _fell_silent(self, node: Node, elapsed: float) -> bool:
        node.silence += elapsed
        start = self._settings.timeouts.start
        return node.silence > max(node.silence_timeout, 0.0 if node.booted else start or math.inf)

    # Asking supervisors

    def ask(self, node: Node | None, question: Any, deadline: float = math.inf) -> Any:
        """A supervisor's answer, or `None` if it is gone or late. Other messages stay in the inbox."""
        if node is None or node.lost:
            return None
        node.connection.send(question)
        inbox, seen = self.poller.inbox, 0
        while True:
            for position, (connection, message) in itertools.islice(enumerate(inbox), seen, None):
                if connection is not node.connection:
                    continue
                if message is None:
                    return None
                node.booted, node.silence = True, 0.0
                if isinstance(message, _ANSWERS):
                    del inbox[position]
                    return message
            seen, began = len(inbox), time.perf_counter()
            if began >= deadline:
                return None
            self.poller.serve(self.poller.wait(TICK))
            if self._fell_silent(node, min(time.perf_counter() - began, _LONGEST_TICK)):
                inbox.append((node.connection, None))

    def survey(self, workers: Iterable[Worker], deadline: float = math.inf) -> dict[Node, m.Surveyed]:
        by_node: dict[Node, list[int]] = {}
        for worker in workers:
            if worker.launch is not None and worker.node is not None:
                by_node.setdefault(worker.node, []).append(worker.launch.number)
        answers = {node: self.ask(node, m.Survey(launches), deadline) for node, launches in by_node.items()}
        return {node: answer for node, answer in answers.items() if answer is not None}

    # Closing

    def close(self, grace: float | None, busy_timeout: float | None) -> None:
        """Have every env closed, and end every process. The listener hears only notices."""
        try:
            if self._settings.log_folder.path is not None:  # the record gets their last sizes
                self.survey(self.workers, time.perf_counter() + _LAST_SURVEY)
            # Stop first, or a supervisor would report the exits that follow.
            self.broadcast(m.Stop(grace, busy_timeout))
            for worker in self.workers + self.spares:
                self.post(worker, m.Close())
            deadline = time.perf_counter() + (math.inf if grace is None else grace + 0.5)
            remaining, inbox = {node.connection for node in self._nodes}, self.poller.inbox
            while remaining and time.perf_counter() < deadline:
                if not inbox:
                    self.poller.serve(self.poller.wait(TICK))
                remaining -= {connection for connection, message in inbox if message is None}
                for _, message in inbox:
                    self._pass_on_notice(message)
                inbox.clear()
        finally:
            self._let_go()

    def _let_go(self) -> None:
        interrupt = None
        for node in self._nodes:
            node.lost = True
            try:
                node.finish(1.0)
            except KeyboardInterrupt as error:
                interrupt = error
                node.finish(0.0)
        self._nodes.clear()
        for worker in self.workers + self.spares:
            self.disconnect(worker)
        if interrupt is not None:
            raise interrupt
