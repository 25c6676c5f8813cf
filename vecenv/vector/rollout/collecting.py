"""Rollouts, with the policy in the trainer or in the workers, one at a time or one after the other."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Iterable, Sized
from dataclasses import dataclass, replace
from time import perf_counter, thread_time
from typing import Any, Literal

from gymnasium.vector import AutoresetMode

from vecenv.options import check_count
from vecenv.pool.pool import Pool
from vecenv.rollouts import MultiAgentRollout
from vecenv.system.gradients import without_gradients
from vecenv.transitions import AgentDecisions, OpenDecisions
from vecenv.vector.rollout.batch_sizes import BatchSizer
from vecenv.vector.rollout.hidden import HiddenState
from vecenv.vector.rollout.in_workers import RolloutInWorkers
from vecenv.vector.rollout.memory import RolloutBudget, UsedTables
from vecenv.vector.rollout.observers import Observer
from vecenv.vector.rollout.policy import Policy, names_in
from vecenv.vector.rollout.recorder import Recorder
from vecenv.vector.rollout.schedule import Schedule

Where = Literal["trainer", "workers"]


def check_where(where: Where) -> Where:
    if where not in ("trainer", "workers"):
        raise ValueError(f"where must be 'trainer' or 'workers', not {where!r}")
    return where


@dataclass(frozen=True)
class RolloutRequest:
    """The arguments of `rollout`."""

    policy: Callable[..., Any]
    steps: int
    inputs: Iterable[str]
    infos: Iterable[Any]
    batch_size: int | None
    reproducible: bool
    where: Where
    hidden: Any


class Collector:
    """It keeps what one rollout can use of those before."""

    def __init__(self, pool: Pool, observer: Observer, make_recorder: Callable[..., Recorder]) -> None:
        self._pool = pool
        self._observer = observer
        self._make_recorder = make_recorder
        self._sizer = BatchSizer(pool)
        self._used_tables = UsedTables()
        # With several agents: what the latest rollout has left open, and the pool's count of uses then.
        self._open: dict[str, OpenDecisions] | None = None
        self._uses = -1

    def release(self) -> None:
        self._used_tables = UsedTables()

    def checked(self, request: RolloutRequest) -> RolloutRequest:
        num_envs = self._pool.settings.num_envs
        batch_size = request.batch_size
        check_where(request.where)
        if batch_size is not None and (batch_size := check_count("batch_size", batch_size, 1)) > num_envs:
            raise ValueError(f"batch_size is {batch_size}, but there are only {num_envs} envs")
        if batch_size is not None and request.where == "workers":
            raise ValueError("in the workers each call gets one worker's envs, so leave batch_size out")
        if self._pool.mode == AutoresetMode.DISABLED:
            raise ValueError("a rollout needs autoreset: make the pool with 'same_step' or 'next_step'")
        return replace(
            request,
            steps=check_count("steps", request.steps, 1),
            inputs=Policy(request.policy, request.inputs, self._observer, self._pool).inputs,
            infos=names_in(request.infos, "infos"),
            batch_size=batch_size,
        )

    def rollout(self, request: RolloutRequest) -> Any:
        return self._finish(self._begin(self.checked(request)))

    def collect(
        self, request: RolloutRequest, guard: Callable[..., Any], user: Sized
    ) -> Generator[Any, None, None]:
        """`guard` calls a function as one of the pool's own methods, and `user` is empty between those."""
        finish = guard(self._begin, request)
        try:
            while True:
                batches = [guard(self._finish, finish)]
                request = replace(request, hidden=batches[0].last_hidden)
                finish = None  # it holds that batch's memory
                finish = guard(self._begin, request)
                yield batches.pop()  # so that this frame does not hold it
        finally:
            if isinstance(finish, RolloutInWorkers):
                finish.drop(halts=not user)  # the garbage collector may come here in the middle of any

    def _finish(self, finish: Callable[[], Any]) -> Any:
        batch = finish()
        if isinstance(batch, MultiAgentRollout):
            earlier = self._open
            batch = replace(batch, _open=earlier)
            names = batch.seen.behaviors
            self._open = {
                name: AgentDecisions(batch, name, (earlier or {}).get(name)).still_open() for name in names
            }
            self._uses = self._pool.uses
        return batch

    def _begin(self, request: RolloutRequest) -> Callable[[], Any]:
        """Returns a function that gives the rollout."""
        pool = self._pool
        observer = self._observer
        if pool.uses != self._uses:
            self._open = None
        num_envs = pool.settings.num_envs
        hidden = None if request.hidden is None else HiddenState(request.hidden, observer.output, num_envs)
        budget = RolloutBudget(request.steps, num_envs, self._used_tables)
        recorder = self._make_recorder(observer, budget, pool.rows.same_step, request.infos, hidden)
        pool.check_sendable(pool.states.everyone)
        policy = Policy(request.policy, request.inputs, observer, pool, hidden)
        if request.where == "workers":
            return RolloutInWorkers(pool, observer, policy, recorder, budget)
        schedule = Schedule(pool, request.steps, self._sizer, request.batch_size, request.reproducible)
        with pool.episodes.watching() as episodes:
            last = without_gradients(self._play, policy, schedule, recorder)
        return functools.partial(recorder.result, last, episodes)

    def _play(self, policy: Policy, schedule: Schedule, recorder: Recorder) -> Any:
        """Returns what the policy would see next."""
        pool = self._pool
        sizer = schedule.sizer
        extras = recorder.extras
        observe = policy.observing(recorder.record)
        act = policy.act
        write = recorder.write_actions
        for selection, recorder.places, recorder.stepped in schedule:
            began = sizer and (now := perf_counter()) >= sizer.review_at and (now, thread_time())
            actions, given = act((pool.take if recorder.stepped else pool.reread)(selection, observe))
            if given or extras.expected:
                extras.keep(given, recorder.places, selection.count, recorder.slots())
            if sizer and began:
                sizer.add_call(began, selection.count)
            pool.send(selection, write, actions, schedule.parts)
        recorder.places, recorder.stepped = schedule.last_places, True
        return pool.receive(recorder.record)
