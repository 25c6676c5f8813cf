"""The loop in which a policy plays a rollout."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from time import perf_counter, thread_time
from typing import Any

from gymnasium.vector import AutoresetMode

from vecenv.options import check_count
from vecenv.pool.pool import Pool
from vecenv.vector.rollout.batch_sizes import BatchSizer
from vecenv.vector.rollout.memory import RolloutBudget, UsedTables
from vecenv.vector.rollout.policy import Policy, names_in
from vecenv.vector.rollout.recorder import Recorder
from vecenv.vector.rollout.schedule import Schedule
from vecenv.vector.tensors import Output, without_gradients


class Collector:
    """It keeps what one rollout can use of those before."""

    def __init__(self, pool: Pool, output: Output) -> None:
        self._pool = pool
        self._output = output
        self._sizer = BatchSizer(pool)
        self._used_tables = UsedTables()

    def release(self) -> None:
        self._used_tables = UsedTables()

    def rollout(
        self,
        make_recorder: Callable[..., Recorder],
        policy: Policy,
        steps: int,
        infos: Iterable[Any],
        batch_size: int | None,
        reproducible: bool,
    ) -> Any:
        pool = self._pool
        num_envs = self._pool.settings.num_envs
        steps = check_count("steps", steps, 1)
        if batch_size is not None and (batch_size := check_count("batch_size", batch_size, 1)) > num_envs:
            raise ValueError(f"batch_size is {batch_size}, but there are only {num_envs} envs")
        if pool.mode == AutoresetMode.DISABLED:
            raise ValueError("a rollout needs autoreset: make the pool with 'same_step' or 'next_step'")
        budget = RolloutBudget(steps, num_envs, self._used_tables)
        recorder = make_recorder(budget, self._output, pool.rows.same_step, names_in(infos, "infos"))
        pool.check_sendable(pool.states.everyone)
        schedule = Schedule(pool, steps, self._sizer, batch_size, reproducible)
        with without_gradients(), pool.episodes.watching() as episodes:
            last = self._play(policy, schedule, recorder)
        return recorder.result(last, episodes)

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
