"""A short cut through `send` and `receive` for the usual step: all envs, and nothing to sort out.

After each context switch the trainer's code runs cold, so a step costs by the number of places that
it visits. This keeps no books unless something unusual comes; then it hands the step to the engine.
"""

from __future__ import annotations

from time import monotonic

from gymnasium.vector import AutoresetMode

from vecenv.pool.engine import Engine
from vecenv.pool.members import Job, Worker
from vecenv.pool.rows import Batch
from vecenv.pool.wait_strategy import Pace
from vecenv.transport import mailbox
from vecenv.transport.mailbox import ANSWERED, LISTENING, NEWS_SIZE, SEALED
from vecenv.transport.messages import Collect
from vecenv.transport.waiting import give_way


class Lockstep:
    """Usable for as long as `crew.calm` holds: any other use of the pool ends that."""

    def __init__(self, engine: Engine, pace: Pace) -> None:
        self._engine, self._crew, self._rows, self._journal = engine, engine.crew, engine.rows, engine.journal
        self._pace, self._waiting = pace, engine.ledger.ended
        self._count = engine.settings.num_envs
        self._manual = engine.settings.mode == AutoresetMode.DISABLED
        self._usable = mailbox.USABLE and not (engine.settings.zeromq or engine.settings.inline)
        self._jobs: list[tuple[Worker, Job]] = []

    def arm(self, columns: tuple[str, ...], jobs: list[tuple[Worker, Job]]) -> None:
        """Call after a whole step by socket. Does nothing if anything is owed or due."""
        engine, ledger, table = self._engine, self._engine.ledger, self._rows.table
        if not (self._usable and self._pace.spin) or table.has_objects:
            return
        unusual = ledger.stale or ledger.errors or (self._manual and ledger.ended) or engine.watchful
        if unusual or any(worker.jobs or worker.warned for worker, _ in jobs):
            return
        if jobs is not self._jobs:
            self._jobs, self._bell = jobs, mailbox.bell(table)
            self._boxes = [(mailbox.Box(table, worker.env_ids), job) for worker, job in jobs]
            self._words = [box.words for box, _ in self._boxes]
        self._columns, self._until = columns, min(self._crew.tick_at, self._pace.due)
        self._crew.calm = True

    def step(self, columns: tuple[str, ...]) -> Batch | None:
        """The step's rows. Else `None`: the step has not begun, or is pending with the engine."""
        for words in self._words:
            if not words[LISTENING]:
                return None
        if columns != self._columns:
            return None
        crew, bell, rows, journal = self._crew, self._bell, self._rows, self._journal
        crew.torn, crew.calm = True, False
        bell[0] = order = (bell[0] | 1) + 1 + rows.back
        answered = False
        try:
            give_way()
            for words in self._words:
                if words[ANSWERED] != order and not self._wait(words, order):
                    return None
            answered = True
        finally:  # an interrupt, too, leaves the step with the engine
            journal.steps += self._count
            if not answered:
                self._hand_over(order)
        waiting = self._waiting
        if waiting:
            waiting.clear()
        for box, job in self._boxes:
            if box.words[SEALED]:
                journal.add_episodes(rows.unseal(job))
            if box.words[NEWS_SIZE]:
                infos, ended, episodes = box.read_news()
                rows.infos.update(infos)
                waiting.update(ended)
                journal.add_episodes(episodes)
            if seconds := box.seconds[0]:
                journal.step_times.append(seconds)
        batch = rows.take_all(None)
        self._pace.marks.append(now := monotonic())
        crew.torn, crew.calm = False, now < self._until and not (waiting and self._manual)
        return batch

    def _wait(self, words: memoryview, order: int) -> bool:
        """Whether a worker answers soon, and before anything comes over a socket."""
        poll, deadline = self._crew.poller.poll, monotonic() + mailbox.PATIENCE
        while True:
            give_way()
            if words[ANSWERED] == order:
                return True
            if poll(0) or monotonic() > deadline:
                return False

    def _hand_over(self, order: int) -> None:
        crew = self._crew
        for (worker, job), (box, _) in zip(self._jobs, self._boxes):
            assert worker.connection is not None
            worker.jobs.append(job)
            self._engine.ledger.pending.update(job.env_ids)
            if box.words[ANSWERED] == order:
                crew.poller.inbox.append((worker.connection, box.as_reply()))
            else:
                worker.connection.send(Collect())
        crew.torn = False
