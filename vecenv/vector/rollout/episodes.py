"""`play` and `evaluate`, from their arguments to their episodes."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any

from vecenv.options import check_count
from vecenv.pool.pool import Pool
from vecenv.rollouts import Episode
from vecenv.vector.rollout.acting import Actor
from vecenv.vector.rollout.assignments import Rounds, TaskList, unused_seed
from vecenv.vector.rollout.collecting import Where, check_where
from vecenv.vector.rollout.episode_records import EpisodeRecord
from vecenv.vector.rollout.observers import Observer
from vecenv.vector.rollout.playing import Playing, Rules
from vecenv.vector.rollout.policy import Policy
from vecenv.vector.rollout.recorder import Recorder


@dataclass(frozen=True)
class PlayRequest:
    """The arguments of `play`."""

    policy: Callable[..., Any]
    tasks: Any
    max_steps: int | None
    retries: int
    inputs: Iterable[str]
    record: bool
    chunk: bool
    where: Where
    progress: bool | None


class EpisodePlayer:
    """`guard` calls a function as one of the pool's own methods, and `user` is empty between those."""

    def __init__(self, pool: Pool, observer: Observer, guard: Callable[..., Any], user: Sized) -> None:
        self._pool = pool
        self._observer = observer
        self._guard = guard
        self._user = user

    def evaluate(
        self, function: Any, inputs: Any, episodes: int, given: Sequence[int | None], max_steps: int | None
    ) -> list[Episode]:
        pool = self._pool
        policy = Policy(function, inputs, self._observer, pool)
        rules = Rules(self._checked(max_steps), in_lock_step=True)
        unused = unused_seed(pool)
        seeds = [unused + env if seed is None else seed for env, seed in enumerate(given)]
        rounds = Rounds(pool, check_count("episodes", episodes, 1), seeds)
        actor = Actor(pool, self._observer, policy, False, False, rules.max_steps)
        played = self._episodes(functools.partial(Playing, pool, actor, rounds, rules), is_inside=True)
        return sorted(played, key=lambda episode: episode.env_id)

    def play(
        self, request: PlayRequest, make_recorder: Callable[..., Recorder]
    ) -> Generator[Episode, None, None]:
        pool = self._pool
        observer = self._observer
        pool.check_open()
        if pool.settings.batched:
            raise ValueError(
                "a batched env cannot reset one of its envs for a task: use evaluate(), or batched=False"
            )
        for name in ("record", "chunk", "progress"):
            value = getattr(request, name)
            if not isinstance(value, bool) and not (value is None and name == "progress"):
                raise TypeError(f"{name} must be True or False, not {value!r:.80}")
        policy = Policy(request.policy, request.inputs, observer, pool, has_tasks=True)
        finish = functools.partial(
            EpisodeRecord.result, rows=pool.rows, observer=observer, make_recorder=make_recorder
        )
        retries = check_count("retries", request.retries, 0)
        rules = Rules(
            self._checked(request.max_steps), retries, finish_record=finish if request.record else None
        )
        tasks = TaskList(pool, request.tasks)
        in_workers = check_where(request.where) == "workers"
        actor = Actor(pool, observer, policy, in_workers, request.chunk, rules.max_steps)
        episodes = self._episodes(functools.partial(Playing, pool, actor, tasks, rules), is_inside=False)
        shows = (
            sys.stderr is not None and sys.stderr.isatty() if request.progress is None else request.progress
        )
        total = len(request.tasks) if isinstance(request.tasks, Sized) else None
        return _with_bar(episodes, total) if shows else episodes

    def _checked(self, max_steps: int | None) -> int | None:
        if any(description.endless for description in self._pool.descriptions.of_env.values()):
            raise ValueError("a Unity env has no episodes as a whole: see stats() for those of its agents")
        return None if max_steps is None else check_count("max_steps", max_steps, 1)

    def _episodes(self, begin: Callable[[], Playing], is_inside: bool) -> Generator[Episode, None, None]:
        """`is_inside` one of the pool's methods from its beginning to its end."""
        playing = self._guard(begin)
        try:
            while played := self._guard(playing.advance):
                yield from played
        finally:
            playing.drop(
                may_end=is_inside or not self._user
            )  # the garbage collector may come here in any method


def _with_bar(episodes: Generator[Episode, None, None], total: int | None) -> Generator[Episode, None, None]:
    with contextlib.closing(episodes), _bar(total) as show:
        crashed = 0
        for episode in episodes:
            crashed += episode.crashed
            show(advance=1, description=f"episodes, {crashed} crashed" if crashed else "episodes")
            yield episode


@contextlib.contextmanager
def _bar(total: int | None) -> Iterator[Callable[..., None]]:
    from rich import console, progress

    columns = (
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
    )
    # The caller's own output stays where it was going.
    is_redirected = sys.stdout is not None and sys.stdout.isatty()
    screen = console.Console(stderr=True)
    with progress.Progress(
        *columns, console=screen, refresh_per_second=2, redirect_stdout=is_redirected
    ) as bar:
        yield functools.partial(bar.update, bar.add_task("episodes", total=total))
