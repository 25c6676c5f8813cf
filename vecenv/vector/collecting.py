"""The loops in which a policy plays: for a rollout, and for an evaluation."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from time import perf_counter, thread_time
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv.options import check_count
from vecenv.pool.batch import Batch
from vecenv.pool.batch_sizes import BatchSizer
from vecenv.pool.episodes import episodes_in
from vecenv.pool.pool import ActionWriter, Pool
from vecenv.pool.schedule import Schedule
from vecenv.rollouts import Episode
from vecenv.vector.policy import Policy, names_in
from vecenv.vector.recorder import Recorder
from vecenv.vector.tables import Room, UsedTables
from vecenv.vector.tensors import Output, without_gradients


class Collector:
    """It keeps what one rollout can use of those before."""

    def __init__(self, pool: Pool, output: Output) -> None:
        self._pool, self._output = pool, output
        self._sizer, self._used_tables = BatchSizer(pool), UsedTables()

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
        pool, num_envs, steps = self._pool, self._pool.settings.num_envs, check_count("steps", steps, 1)
        if batch_size is not None and (batch_size := check_count("batch_size", batch_size, 1)) > num_envs:
            raise ValueError(f"batch_size is {batch_size}, but there are only {num_envs} envs")
        if pool.mode == AutoresetMode.DISABLED:
            raise ValueError("a rollout needs autoreset: make the pool with 'same_step' or 'next_step'")
        room = Room(steps, num_envs, self._used_tables)
        recorder = make_recorder(room, self._output, pool.rows.same_step, names_in(infos, "infos"))
        pool.check_sendable(pool.states.everyone)
        schedule = Schedule(pool, steps, self._sizer, batch_size, reproducible)
        with without_gradients(), pool.episodes.watching(hidden=False) as episodes:
            last = self._play(policy, schedule, recorder)
        return recorder.result(last, episodes)

    def _play(self, policy: Policy, schedule: Schedule, recorder: Recorder) -> Any:
        """Returns what the policy would see next."""
        pool, sizer, extras = self._pool, schedule.sizer, recorder.extras
        observe, act, write = policy.observing(recorder.record), policy.act, recorder.write_actions
        for selection, recorder.places, recorder.stepped in schedule:
            began = sizer and (now := perf_counter()) >= sizer.review_at and (now, thread_time())
            actions, given = act((pool.take if recorder.stepped else pool.review)(selection, observe))
            if given or extras.expected:
                extras.keep(given, recorder.places, selection.count, recorder.slots())
            if sizer and began:
                sizer.add_call(began, selection.count)
            pool.send(selection, write, actions, schedule.parts)
        recorder.places, recorder.stepped = schedule.last_places, True
        return pool.receive(recorder.record)

    def evaluate(
        self,
        policy: Policy,
        episodes: int,
        seed: Any,
        reset: Callable[..., Any],
        observe: Callable[[Batch], Any],
        write: ActionWriter,
    ) -> list[Episode]:
        """In lock-step, so that a seeded policy repeats. `reset` is the public method."""
        pool, num_envs, count = self._pool, self._pool.settings.num_envs, check_count("episodes", episodes, 1)
        if any(description.endless for description in pool.descriptions.of_env.values()):
            raise ValueError("a Unity env has no episodes as a whole: see stats() for those of its agents")
        owed = count // num_envs + (np.arange(num_envs) < count % num_envs)
        played: list[Episode] = []
        observe = policy.observing(observe)
        reset(seed=seed)
        while owed.any():
            selection = pool.states.select(pool.units.with_peers(owed.nonzero()[0].tolist()))
            with without_gradients():
                pool.send(selection, write, policy.act(pool.review(selection, observe))[0])
            with pool.episodes.watching(hidden=True) as tables:
                pool.receive(lambda batch: None)
            ended = episodes_in(tables)
            for episode in ended:
                if owed[episode.env_id] and not episode.crashed:
                    owed[episode.env_id] -= 1
                    played.append(episode)
            again = [episode.env_id for episode in ended if owed[episode.env_id]]
            if again and pool.mode == AutoresetMode.DISABLED:
                reset(options={"reset_mask": np.isin(np.arange(num_envs), again)})
        pool.demand_reset()
        return sorted(played, key=lambda episode: episode.env_id)
