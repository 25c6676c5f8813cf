"""A short cut through `send` and `receive` for the usual step: all envs, and nothing to sort out.

After each context switch the trainer's code runs cold, so a step costs by the number of places that
it visits. This keeps no books unless something unusual comes; then it hands the step to the engine.
"""

from __future__ import annotations

import time
from typing import Any

from gymnasium.vector import AutoresetMode

from vecenv.pool.engine import Engine
from vecenv.pool.members import Job, Worker
from vecenv.pool.rows import Batch
from vecenv.transport.hub import StreamLink
from vecenv.transport.messages import Step
from vecenv.transport.stream import frame
from vecenv.transport.waiting import spin


class Lockstep:
    """Usable for as long as `crew.calm` holds: any other use of the pool ends that."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._commands: list[Step] = []
        self._manual = engine.settings.mode == AutoresetMode.DISABLED

    def arm(self, commands: list[Step], jobs: list[tuple[Worker, Job]]) -> None:
        """Call after a whole step. Does nothing unless the pool is at rest, with nothing owed or due."""
        engine, ledger = self._engine, self._engine.ledger
        links = [
            worker.link for worker, _ in jobs if isinstance(worker.link, StreamLink) and worker.link.at_rest
        ]
        unusual = ledger.stale or ledger.errors or (self._manual and ledger.ended) or engine.watchful
        if unusual or len(links) < len(engine.workers) or any(w.jobs or w.warned for w, _ in jobs):
            return
        if commands[0].spin and not engine.rows.table.has_objects:
            if commands is not self._commands:
                self._commands, self._frames = commands, [frame(command) for command in commands]
            self.columns, self.spin, self._jobs = commands[0].columns, commands[0].spin, jobs
            self._streams = {link.stream.sock.fileno(): link.stream for link in links}
            self._links = dict(zip(self._streams, links))
            self._poll = engine.crew.hub.poll
            engine.crew.calm = True

    def step(self) -> Batch | None:
        """The step's rows; or `None`, with the step still running and the engine in charge of it."""
        engine, streams = self._engine, self._streams
        crew, rows = engine.crew, engine.rows
        crew.torn = True
        command = self._frames[rows.back]
        for stream in streams.values():
            stream.send_frame(command)
        engine.journal.steps += rows.table.rows
        replies: dict[int, Any] = {}
        while len(replies) < len(streams):
            ready = spin(self._poll, self.spin)
            for fd, _ in ready:
                if fd in replies or fd not in streams or (done := streams[fd].read_plain()) is None:
                    ready = ()
                    break
                replies[fd] = done
            if not ready:
                self._hand_over(replies)
                return None
        batch = self._commit(replies)
        crew.torn = False
        return batch

    def _commit(self, replies: dict[int, Any]) -> Batch:
        engine = self._engine
        rows, journal, waiting = engine.rows, engine.journal, engine.ledger.ended
        waiting.clear()
        for infos, ended, sealed, episodes, _, stepped, seconds, _, _, _ in replies.values():
            if infos:
                rows.infos.update(infos)
            if episodes:
                journal.add_episodes(episodes)
                waiting.update(ended)
                rows.unseal(self._jobs[0][1], sealed)
            if stepped:
                journal.step_times.append(seconds)
        if time.monotonic() >= engine.crew.tick_at or (self._manual and waiting):
            engine.crew.calm = False
        return rows.take_all(None)

    def _hand_over(self, replies: dict[int, Any]) -> None:
        engine = self._engine
        for worker, job in self._jobs:
            worker.jobs.append(job)
            engine.ledger.pending.update(job.env_ids)
        for fd, link in self._links.items():
            link.resume(replies.get(fd))
        engine.crew.calm = engine.crew.torn = False
