"""The pool's worker processes: launching them, hearing from them, and learning of their ends."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections.abc import Iterable
from typing import Any, Protocol

from vecenv.errors import InsufficientMemoryError, VecEnvError
from vecenv.launch.local import Launcher, Node
from vecenv.pool.event_log import logger
from vecenv.pool.members import Worker
from vecenv.settings import Settings
from vecenv.transport import messages as m

TICK = 0.05
_PING_EVERY = 0.5
# A longer gap means that the trainer was busy elsewhere, which is not the node's fault.
_LONGEST_TICK = 0.5
_ANSWERS = (m.Surveyed, m.Inspected)
_CLEANUP = 3.0


class Listener(Protocol):
    def launched(self, worker: Worker) -> None: ...
    def replied(self, worker: Worker, reply: Any) -> None: ...
    def died(self, worker: Worker, end: m.Exited) -> None: ...
    def over_soft_limit(self, worker: Worker) -> None: ...
    def stranded(self, worker: Worker | None, error: VecEnvError) -> None: ...
    def ticked(self) -> None: ...


class WorkerGroup:
    def __init__(
        self, settings: Settings, launcher: Launcher, workers: list[Worker], listener: Listener
    ) -> None:
        self.workers = workers
        # True while state is changing. If it stays so, an interrupt has left that state in doubt.
        self.torn = False
        self.calm = False  # nothing has happened since `Lockstep` last looked
        self._settings, self._launcher, self._listener = settings, launcher, listener
        self.poller = launcher.poller
        self._nodes: list[Node] = []
        self._launches: dict[int, Worker] = {}
        self._numbers = itertools.count()
        self._unlaunched = set(workers)
        self.tick_at = self._pinged_at = time.monotonic()

    def pump(self, timeout: float = TICK, spin: float = 0.0) -> None:
        """Wait for news, at most `timeout`, and pass on all that there is."""
        poller, inbox, listener = self.poller, self.poller.inbox, self._listener
        self.calm = False
        ready = () if inbox else poller.wait(timeout, spin)
        self.torn = True
        poller.read(ready)
        while True:
            while inbox:
                connection, message = inbox.popleft()
                owner = connection.owner
                if type(owner) is not Worker:
                    self._from_node(owner, message)
                elif connection is owner.connection and message is not None:
                    listener.replied(owner, message)
            if time.monotonic() < self.tick_at:
                break
            self._tick()
        self.torn = False

    def catch_up(self) -> None:
        """Pass on what has arrived, without waiting."""
        for _ in range(8):  # a death takes a few rounds to read
            self.pump(0.0)

    def schedule(self, worker: Worker, delay: float) -> None:
        worker.launch_at = time.monotonic() + delay
        self._unlaunched.add(worker)
        if not delay:
            self._launch(worker)

    def launch_due(self) -> None:
        now = time.monotonic()
        for worker in sorted(self._unlaunched, key=lambda worker: worker.index):
            if worker.launch_at is not None and worker.launch_at <= now:
                self._launch(worker)

    def _launch(self, worker: Worker) -> None:
        try:
            node = self._launcher.place(worker)
        except VecEnvError as error:
            worker.launch_at = None
            self._listener.stranded(worker, error)
            return
        if node is None:
            return
        if node not in self._nodes:
            self._nodes.append(node)
        self._unlaunched.discard(worker)
        worker.node, worker.launch, worker.launch_at = node, next(self._numbers), None
        self._launches[worker.launch] = worker
        env_vars = self._settings.env_vars[worker.index]
        worker.connection = node.launch(
            m.Launch(worker.launch, worker.index, worker.env_ids, env_vars, None), worker
        )
        self._listener.launched(worker)

    def _from_node(self, node: Node, message: Any) -> None:
        if node.lost:
            return
        if message is None:
            self._lose(node, None)
            return
        node.booted, node.pinged, node.silence = True, False, 0.0
        if type(message) is m.Shortage:
            if message.fits is None:
                logger.warning("%s", message.message)
            else:
                self._listener.stranded(None, InsufficientMemoryError(message.message, message.fits))
        elif (worker := self._launches.get(getattr(message, "launch", -1))) is None:
            return
        elif type(message) is m.Started:
            worker.pid = message.pid
        elif type(message) is m.OverSoftLimit:
            worker.over_soft_limit = message.reason
            self._listener.over_soft_limit(worker)
        elif type(message) is m.Exited and not self._requeue_behind_replies(worker, node, message):
            self._bury(worker, message)

    def _requeue_behind_replies(self, worker: Worker, node: Node, message: Any) -> bool:
        """What a worker finished before it died is real, and must be heard first."""
        assert worker.connection is not None
        worker.connection.drain()
        unheard = any(connection is worker.connection for connection, _ in self.poller.inbox)
        if unheard:
            self.poller.inbox.append((node.connection, message))
        return unheard

    def _bury(self, worker: Worker, end: m.Exited) -> None:
        self._unlink(worker)
        self._listener.died(worker, end)

    def _unlink(self, worker: Worker) -> None:
        connection, worker.connection = worker.connection, None
        self._launches.pop(worker.launch, None)
        if connection is not None:
            connection.close()

    def _lose(self, node: Node, reason: str | None) -> None:
        node.lost = True
        self._nodes.remove(node)
        # Before any crash row is written: its workers may still be writing in the table.
        fate = node.finish(_CLEANUP if reason is None else 0.0)
        for worker in [worker for worker in self._launches.values() if worker.node is node]:
            self._bury(worker, m.Exited(worker.launch, "lost", reason or fate))

    def _tick(self) -> None:
        now = time.monotonic()
        elapsed, self.tick_at = min(now - self.tick_at + TICK, _LONGEST_TICK), now + TICK
        for node in list(self._nodes):
            if node.pinged and self._fell_silent(node, elapsed):
                self._lose(node, f"its supervisor on {node.host} has not answered for {node.silence:.0f} s")
        if now >= self._pinged_at + _PING_EVERY:
            self._pinged_at = now
            for node in self._nodes:
                node.pinged = True
                node.connection.send(
                    m.Ping([w.launch for w in self._launches.values() if w.node is node and w.jobs])
                )
        if self._unlaunched:
            self.launch_due()
        self._listener.ticked()

    def _fell_silent(self, node: Node, elapsed: float) -> bool:
        node.silence += elapsed
        start = self._settings.timeouts.start
        return node.silence > max(node.silence_timeout, 0.0 if node.booted else start or math.inf)

    def ask(self, node: Node | None, question: Any) -> Any:
        """A supervisor's answer, or `None` if it is gone. Other news stays in the inbox."""
        if node is None or node.lost:
            return None
        was_torn, self.torn = self.torn, True
        node.connection.send(question)
        inbox, seen, answer = self.poller.inbox, 0, None
        while answer is None:
            news = [
                (i, message)
                for i, (connection, message) in enumerate(inbox)
                if connection is node.connection and i >= seen
            ]
            seen = len(inbox)
            if news:
                node.booted, node.silence = True, 0.0
            if found := [(i, message) for i, message in news if type(message) in _ANSWERS]:
                del inbox[found[0][0]]
                answer = found[0][1]
            elif any(message is None for _, message in news):
                break
            else:
                began = time.monotonic()
                self.poller.read(self.poller.wait(TICK))
                if self._fell_silent(node, min(time.monotonic() - began, _LONGEST_TICK)):
                    inbox.append((node.connection, None))
        self.torn = was_torn
        return answer

    def survey(self, workers: Iterable[Worker]) -> dict[Node, m.Surveyed]:
        by_node: dict[Node, list[int]] = {}
        for worker in workers:
            if worker.connection is not None and worker.node is not None:
                by_node.setdefault(worker.node, []).append(worker.launch)
        answers = {node: self.ask(node, m.Survey(launches)) for node, launches in by_node.items()}
        return {node: answer for node, answer in answers.items() if answer is not None}

    def broadcast(self, message: Any) -> None:
        for node in self._nodes:
            node.connection.send(message)

    def dismiss(self, grace: float | None, patience: float | None) -> None:
        """Have every env closed, and end every process. Nothing is reported to the listener."""
        try:
            # Stop first, or a supervisor would report the exits that follow.
            self.broadcast(m.Stop(grace, patience))
            for worker in self.workers:
                if worker.connection is not None:
                    worker.connection.send(m.Close())
            deadline = time.monotonic() + (math.inf if grace is None else grace + 0.5)
            remaining = {node.connection for node in self._nodes}
            while remaining and time.monotonic() < deadline:
                if not self.poller.inbox:
                    self.poller.read(self.poller.wait(TICK))
                remaining -= {connection for connection, message in self.poller.inbox if message is None}
                self.poller.inbox.clear()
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
        for worker in self.workers:
            with contextlib.suppress(Exception):
                self._unlink(worker)
            worker.forget_launch()
        self.poller.inbox.clear()
        if interrupt is not None:
            raise interrupt
