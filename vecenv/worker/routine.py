"""Repeating a whole step each time the trainer rings, for as long as it rings soon enough."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter, time
from typing import Any

from vecenv.data.buffers import Table
from vecenv.transport import mailbox
from vecenv.transport.mailbox import ANSWERED, LISTENING, NEWS_SIZE, SEALED
from vecenv.transport.messages import Done, Step
from vecenv.transport.waiting import give_way
from vecenv.worker.loop import Worker


class Routine:
    def __init__(self, worker: Worker, send: Callable[[Any], None], table: Table, env_ids: range) -> None:
        self._worker, self._send = worker, send
        self._bell, self._box = mailbox.bell(table), mailbox.Box(table, env_ids)
        self._box.words[LISTENING] = False  # whatever a worker before this one has left
        self._steps: list[Step] = []
        self._count, self._heard = len(env_ids), 0
        self._posted: Any = None  # the last answer, unless it went over the socket

    def begin(self, command: Step) -> None:
        """Call before obeying a whole step: once that is answered, the trainer may ring."""
        if command not in self._steps:
            self._steps = [command._replace(bank=bank) for bank in (0, 1)]
        self._heard, self._box.words[LISTENING] = self._bell[0], True

    def listen(self, poll: Callable[[int], Any], go_home: Callable[[], None]) -> None:
        """Returns when the socket has a command, or when it is time to sleep."""
        bell = self._bell
        while True:
            give_way()
            if bell[0] == self._heard:
                go_home()  # now, while it holds up nobody
                if not self._wait(poll):
                    return
            self._answer()

    def _wait(self, poll: Callable[[int], Any]) -> bool:
        # The other workers may well need as long again as this one did.
        patience = min(self._steps[0].spin + self._box.seconds[0] * self._count, mailbox.PATIENCE)
        bell, heard, words, deadline = self._bell, self._heard, self._box.words, perf_counter() + patience
        while not poll(0):
            # Said a turn early, since a trainer that has just looked is about to ring. A ring that is
            # missed all the same only makes it collect.
            if leaving := perf_counter() > deadline:
                words[LISTENING] = False
            give_way()
            if bell[0] != heard:
                words[LISTENING] = True
                return True
            if leaving:
                break
        words[LISTENING] = False
        return False

    def _answer(self) -> None:
        box, worker = self._box, self._worker
        words = box.words
        self._heard = order = self._bell[0]
        self._posted = fields = worker.take_step(self._steps[order & 1])
        infos, ended, episodes, words[SEALED], faults, box.seconds[0], _, _ = fields
        words[NEWS_SIZE] = 0
        # What went ahead over the socket must be heard first, so then the answer follows it there.
        if faults or worker.has_spoken or ((infos or ended or episodes) and not box.write_news(fields[:3])):
            self._send_posted()
        else:
            words[ANSWERED] = order

    def collect(self) -> None:
        """The trainer has given up on the box, and wants the answer over the socket."""
        if self._bell[0] != self._heard:
            self._answer()
        self._send_posted()

    def _send_posted(self) -> None:
        if self._posted is not None:
            self._send(Done(time(), *self._posted))
            self._posted = None
