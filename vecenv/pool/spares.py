"""Spares: workers with no rows, whose envs are built and reset ahead of need."""

from __future__ import annotations

import itertools
import math
import time
from typing import Any

from vecenv.data.snapshots import Kept
from vecenv.errors import VecEnvError
from vecenv.pool.dispatcher import Dispatcher
from vecenv.pool.event_log import EventLog
from vecenv.pool.failures import Failure
from vecenv.pool.members import Launch, Readiness, Worker, derived_seed
from vecenv.sizes import format_size
from vecenv.transport import messages as m

_LOOK_FOR_ROOM_EVERY = 5.0  # seconds


class Spares:
    """A spare's process starts with the pool. Its env is built once all others are through their first reset."""

    def __init__(self, dispatcher: Dispatcher, event_log: EventLog) -> None:
        self._dispatcher, self._event_log, self._group = dispatcher, event_log, dispatcher.group
        self._spares = dispatcher.group.spares
        self._indices = itertools.count(len(dispatcher.envs))  # never used twice: envs name files by theirs
        self._each = 0  # bytes that an env takes
        self._look_at = 0.0

    def advance(self) -> None:
        """Have those that are empty build their envs, if there is memory for that."""
        empty = self._those(Readiness.EMPTY)
        if (
            not empty
            or time.perf_counter() < self._look_at
            or not all(env.ran for env in self._dispatcher.envs)
        ):
            return
        for spare, launch in empty:
            if not self._has_room(spare):
                self._look_at = time.perf_counter() + _LOOK_FOR_ROOM_EVERY
                continue
            launch.readiness = Readiness.PREPARING
            index, first = next(self._indices), self._dispatcher.envs[0]
            seed = derived_seed(first.latest_seed, index)
            self._group.post(
                spare, m.Prepare(index, m.Order(first.factory, seed, seed, 1, True, Kept(), True))
            )

    def _those(self, *wanted: Readiness) -> list[tuple[Worker, Launch]]:
        launches = [(spare, spare.launch) for spare in self._spares if spare.launch is not None]
        return [(spare, one) for spare, one in launches if one.readiness in wanted and not one.leaving]

    def _has_room(self, spare: Worker) -> bool:
        if not self._each:
            surveys = self._group.survey(self._dispatcher.workers).values()
            sizes = [survey.per_env or size for survey in surveys for size in survey.own.values()]
            self._each = sum(sizes) // max(1, len(sizes))
        survey = self._group.survey([spare]).get(spare.node)  # type: ignore[arg-type]
        if survey is None:
            return False
        coming = 1 + sum(other.node is spare.node for other, _ in self._those(Readiness.PREPARING))
        room = min(
            survey.available - survey.keep_free,
            math.inf if survey.under_limit is None else survey.under_limit,
        )
        if coming * self._each > room:
            self._event_log.warn_once(
                f"There is no memory for a spare, which takes {format_size(self._each)}. It starts once there is."
            )
        return coming * self._each <= room

    def replied(self, spare: Worker, reply: Any) -> None:
        assert spare.launch is not None
        if not isinstance(reply, m.Prepared):
            return
        if reply.read_index:
            self._event_log.warn_once(
                "The env reads ctx.index, so a spare might give a row another task. Spares are given up, and a "
                "failed env is rebuilt with its own index."
            )
            self._group.dismiss(spare, math.inf)
            return
        if not reply.faults:
            spare.launch.readiness = Readiness.READY
            spare.budget.succeeded()
            return
        delay = self._charge(spare, Failure.of_fault(reply.faults[0], spare.index, (), m.Inspected()))
        self._group.dismiss(spare, delay)

    def died(self, spare: Worker, launch: Launch, end: m.Exited) -> None:
        delay = (
            launch.backoff if launch.leaving else self._charge(spare, Failure.of_exit(end, spare.index, ()))
        )
        if delay < math.inf:
            self._group.schedule(spare, delay)

    def _charge(self, spare: Worker, failure: Failure) -> float:
        """Seconds until the next try."""
        outcome = spare.budget.charge(failure, time.perf_counter(), ever_ran=True)
        if not isinstance(outcome, VecEnvError):
            return outcome
        self.give_up(failure.details)
        return math.inf

    def give_up(self, reason: str) -> None:
        self._event_log.warn(f"A spare keeps failing, and is given up. The run goes on without it. {reason}")

    def take_over(self, worker: Worker) -> bool:
        """Give the row of a worker whose env is down to a spare. Returns whether one was ready."""
        spare = self._find_ready()
        if spare is None:
            return False
        if worker.launch is not None:
            for call, env_ids in worker.launch.calls:
                call.unasked.update(env_ids)
            worker.launch.calls.clear()
            self._group.dismiss(worker, 0.0)
        # The next spare starts once the old process is gone, and so finds its memory free.
        self._group.swap(worker, spare)
        self._dispatcher.envs[worker.env_ids[0]].build_at = 0.0
        self._dispatcher.host(worker)
        if spare.launch is None:
            self._group.schedule(spare, 0.0)
        return True

    def _find_ready(self) -> Worker | None:
        candidates = self._those(Readiness.PREPARING, Readiness.READY)
        # A spare's word, or that of its death, may lie behind the failure in the inbox.
        unheard = self._group.unheard() if candidates else []
        dead = {message.launch for _, message in unheard if isinstance(message, m.Exited)}
        for spare, launch in candidates:
            replies = [message for connection, message in unheard if connection is launch.connection]
            if launch.number in dead or None in replies or spare.node is None or spare.node.lost:
                continue
            if launch.readiness is Readiness.READY or any(
                type(r) is m.Prepared and not (r.faults or r.read_index) for r in replies
            ):
                return spare
        return None
