"""Serving a trainer on this machine: steps from shared memory, and messages from a socket, in one order."""

from __future__ import annotations

import functools
import os
import select
import socket
from collections.abc import Callable
from time import perf_counter
from typing import Any

from vecenv.data.buffers import Buffers
from vecenv.system.trees import system
from vecenv.transport import messages as m
from vecenv.transport.queues import (
    BY_MESSAGE,
    CODE_MASK,
    FIRST_SLEEP,
    LATEST,
    LONGEST_SPIN,
    REORDERS,
    SENT_AT,
    SEQUENCE_SHIFT,
    SPIN,
    Queues,
    fence,
    give_way,
)
from vecenv.transport.stream import Stream
from vecenv.worker import dispatch
from vecenv.worker.loop import WorkerLoop


class LocalServer:
    """Feeds a worker's loop from the queues and its socket."""

    _queues: Queues
    _index: int

    def __init__(self, fd: int, heartbeat: memoryview) -> None:
        self._stream = Stream(socket.socket(fileno=fd), blocking=True, takes_fds=True)
        self._fd = fd
        self._poller = select.poll()
        self._poller.register(fd, select.POLLIN)
        self._worker = WorkerLoop(self._stream.send, heartbeat, own_process=True)
        self._begin_steps = functools.partial(dispatch.begin_steps, self._worker.host, self._worker.step)
        self._worker.has_mail = lambda: self._queues.posted[self._index] > self._done
        self._env_ids = range(0)
        self._generation = 0  # of the buffers
        self._done = 0  # the sequence number up to which everything has been handled
        self._return_to_core: Callable[[], None] | None = None
        self._stepped = self._stepped_before = 0  # the sequence numbers of our latest two steps

    def run(self) -> None:
        worker = self._worker
        while not (self._env_ids or worker.closed):
            self._read_messages()
        while not worker.closed:
            queues = self._queues
            if worker.host.awaiter is not None:
                worker.host.awaiter.turn(0)
            elif queues.times[SPIN]:
                give_way()
            if queues.latest[LATEST] <= self._done and not self._wait():
                self._read_messages()
                continue
            latest = queues.latest[LATEST]
            if REORDERS:
                fence()
            if queues.posted[self._index] > self._done:
                self._read_messages()
            else:
                self._run_steps(latest)

    def _wait(self) -> bool:
        """Returns true when the trainer has published more, and false when the socket is readable."""
        queues = self._queues
        latest = self._queues.latest
        done = self._done
        if (awaiter := self._worker.host.awaiter) is not None:
            return self._wait_among_coroutines(awaiter)
        if spin := queues.times[SPIN]:
            # Outside lock-step the trainer works meanwhile, and the kernel must be free to share that load.
            if self._return_to_core is not None and self._stepped == self._stepped_before + 1:
                self._return_to_core()  # now, while it holds up nobody
            # The other workers may well need as long again as this one did.
            deadline = self._worker.idle_since + min(spin + self._worker.busy_for, LONGEST_SPIN)
            while perf_counter() < deadline:
                give_way()
                if latest[LATEST] > done:
                    return True
        queues.asleep[self._index] = True
        fence()
        readable = False
        for timeout in (1000 * FIRST_SLEEP, None):
            if not readable and latest[LATEST] <= done:
                readable = bool(self._poller.poll(timeout))
        queues.asleep[self._index] = False
        return not readable

    def _wait_among_coroutines(self, awaiter: Any) -> bool:
        queues = self._queues
        queues.asleep[self._index] = True
        fence()
        readable = awaiter.turn(FIRST_SLEEP, self._fd) if queues.latest[LATEST] <= self._done else False
        while not readable and queues.latest[LATEST] <= self._done:
            readable = awaiter.turn(fd=self._fd)
        queues.asleep[self._index] = False
        return not readable

    def _run_steps(self, limit: int) -> None:
        """Take the steps of our envs that were ordered since the last look, up to a sequence number."""
        done, self._done = self._done, limit
        worker = self._worker
        step: Any = worker.step if worker.host.awaiter is None else self._begin_steps
        data = self._commands.tobytes()
        if data == data[:8] * len(self._env_ids):
            command = self._commands[0]
            sequence = command >> SEQUENCE_SHIFT
            if done < sequence <= limit and not command & BY_MESSAGE:
                self._stepped_before, self._stepped = self._stepped, sequence
                step(self._env_ids, command & CODE_MASK, sequence, self._queues.times[SENT_AT])
            return
        sends: dict[int, dict[int, int]] = {}
        for env, command in zip(self._env_ids, self._commands):
            sequence = command >> SEQUENCE_SHIFT
            if done < sequence <= limit and not command & BY_MESSAGE:
                sends.setdefault(sequence, {})[env] = command & CODE_MASK
        for sequence, codes in sorted(sends.items()):
            self._stepped_before, self._stepped = self._stepped, sequence
            step(tuple(codes), tuple(codes.values()), sequence, self._queues.times[SENT_AT])

    def _read_messages(self) -> None:
        try:
            messages = self._stream.read()
        except EOFError:
            self._worker.handle(m.Close())
            return
        for sequence, message in messages:
            if self._env_ids:
                self._run_steps(sequence)
            self._done = sequence
            self._handle(message)

    def _handle(self, message: object) -> None:
        fds = self._stream.fds
        if isinstance(message, m.Setup):
            self._index = message.worker
            descriptors = [fds.popleft(), fds.popleft()]
            self._queues = Queues(message.num_envs, message.num_workers, descriptors=descriptors)
            self._queues.asleep[self._index] = False  # whatever the worker before this one has left
            message = message._replace(shared=self._queues)
        elif isinstance(message, m.Configure):
            if message.generation != self._generation:
                self._generation = message.generation
                buffers = Buffers(message.columns, self._queues.num_envs, fd=fds.popleft())
                message = message._replace(shared=buffers)
            self._env_ids = env_ids = message.env_ids
            self._commands = self._queues.commands[env_ids.start : env_ids.stop].data
            self._return_to_core = None if message.core is None else system.core_returner(message.core)
        elif isinstance(message, m.Act):
            self._act(message, [fds.popleft() for _ in range(message.files)])
            return
        self._worker.handle(message)

    def _act(self, order: m.Act, fds: list[int]) -> None:
        if self._return_to_core is not None:
            self._return_to_core()
        self._worker.handle(order._replace(shared=fds))
        for fd in fds:
            os.close(fd)
