"""What `VectorEnv` and `MultiAgentVectorEnv` have in common."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

import numpy as np

from vecenv.errors import warn_caller
from vecenv.options import check_amount, check_count
from vecenv.pool.batch import Batch
from vecenv.pool.members import ResetRequest
from vecenv.pool.pool import Pool
from vecenv.records import Event, Stats, WorkerStatus
from vecenv.rollouts import Episode
from vecenv.settings import Settings
from vecenv.steps import ArrayT
from vecenv.tasks import Task
from vecenv.vector.arguments import Options, Seed
from vecenv.vector.env_calls import EnvCalls
from vecenv.vector.rollout.collecting import Collector, RolloutRequest, Where
from vecenv.vector.rollout.episodes import EpisodePlayer, PlayRequest
from vecenv.vector.rollout.observers import Observer
from vecenv.vector.rollout.recorder import Recorder
from vecenv.vector.tensors import Output
from vecenv.vector.threads import one_thread_at_a_time

if TYPE_CHECKING:
    import torch

Self = TypeVar("Self", bound="BaseVectorEnv")
Result = TypeVar("Result")


def _close(pool: Pool, output: Output, hurry: bool) -> None:
    try:
        pool.close(hurry)
    finally:
        output.close()


class BaseVectorEnv(EnvCalls, Generic[ArrayT]):
    """Resets, episodes, checkpoints and closing, for both kinds of pool."""

    _observer: Observer
    _recorder_class: Callable[..., Recorder]

    def __init__(self, settings: Settings, output: Output) -> None:
        self.num_envs = settings.num_envs
        self.device: torch.device | None = output.device
        self.closed = False
        self._user: dict[str, int] = {}  # the thread that is in one of its methods
        self._output = output
        self._pool = pool = Pool(settings)
        self._everyone = pool.states.everyone
        # Runs when this object is collected, or at the latest when the interpreter exits.
        weakref.finalize(self, _close, pool, output, True)
        self._warned_of_seed = False
        try:
            pool.start()
            self.autoreset_mode = pool.mode
            self._described = pool.descriptions.of_env
            self.metadata: dict[str, Any] = {**self._described[0].metadata, "autoreset_mode": pool.mode}
            self.render_mode: str | None = self._described[0].render_mode
            self._adopt_specs()
            self._collector = Collector(pool, self._observer, self._recorder_class)
            # Such a batched env has a default seed, so it could not be rebuilt.
            if settings.seed is not None or (settings.batched and pool.num_workers == 1):
                self._warn_of_seed(
                    [i for i, factory in enumerate(settings.factories) if not factory.takes_ctx]
                )
        except BaseException:
            _close(pool, output, hurry=True)
            raise

    def _adopt_specs(self) -> None:
        """Set up what depends on the envs' spaces."""
        raise NotImplementedError

    def _samplers(self) -> list[np.random.Generator]:
        """The generators from which `sample_actions` draws."""
        raise NotImplementedError

    def _collect(self, request: RolloutRequest) -> Generator[Any, None, None]:
        return self._collector.collect(self._collector.checked(request), self._as_own_method, self._user)

    @one_thread_at_a_time
    def _as_own_method(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)

    def _evaluate(
        self,
        function: Callable[..., Any],
        inputs: Iterable[str],
        episodes: int,
        seed: Seed,
        max_steps: int | None,
    ) -> list[Episode]:
        seeds = self._seeds(seed)
        self._warn_of_seed([env for env, one in enumerate(seeds) if one is not None])
        return self._player().evaluate(function, inputs, episodes, seeds, max_steps)

    def _player(self) -> EpisodePlayer:
        return EpisodePlayer(self._pool, self._observer, self._as_own_method, self._user)

    @one_thread_at_a_time
    def play(
        self,
        policy: Callable[..., Any],
        tasks: Iterable[Task | int],
        *,
        max_steps: int | None = None,
        retries: int = 1,
        inputs: Iterable[str] = (),
        record: bool = False,
        chunk: bool = False,
        where: Where = "trainer",
        progress: bool | None = None,
    ) -> Generator[Episode, None, None]:
        """Play each task exactly once, on whichever env is free. Call `reset` afterwards.

        A task that a failure cuts is resumed, or else played again. If its tries run out it is yielded as `crashed`.

        Args:
            policy: As in `rollout`. It is called on the envs that are ready.
            tasks: Any iterable of `Task`s and seeds. It is read as envs become free.
            max_steps: Truncate an episode after so many steps.
            retries: How often a task is played again after failures of its own env.
            inputs: As in `rollout`, and "task": a list with each env's.
            record: Keep each episode's steps, as `Episode.steps`.
            chunk: The policy returns `[envs, steps, ...]`, which each worker plays without asking again.
            where: With "workers", each worker calls its own copy of the policy, as it is now, on one env at a time.
            progress: Show a bar. By default it does so on a terminal.

        Returns:
            An iterator of the episodes, as they end. Each has its `task`, and that task's `index`.

        Raises:
            TypeError: A task is no `Task` or int, or cannot be pickled.
            ValueError: The policy's actions do not fit the space, or the env is batched or Unity's.
            EnvError: An env has a bug, or rejects a task's options. The message names the task.
            StartupError: An env rejects a task's `env_kwargs`.

        Example:
            >>> tasks = [vecenv.Task(seed=seed, attrs={"gravity": 20.0}) for seed in range(3)]
            >>> with vecenv.make("CartPole-v1", 2) as envs:
            ...     sorted(episode.index for episode in envs.play(lambda obs: (obs[:, 2] > 0).long(), tasks))
            [0, 1, 2]
        """
        request = PlayRequest(policy, tasks, max_steps, retries, inputs, record, chunk, where, progress)
        episodes = self._player().play(request, self._recorder_class)
        self._warn_of_seed(self._everyone.env_ids)
        return episodes

    @one_thread_at_a_time
    def pop_episodes(self) -> list[Episode]:
        """Take the episodes that have ended since the last call. The latest 10,000 are kept.

        Returns:
            The episodes, oldest first. Those that a failure truncated are marked as `crashed`.

        Example:
            >>> with vecenv.make("Pendulum-v1", 2) as envs:
            ...     _ = envs.reset(), [envs.step(envs.sample_actions()) for _ in range(200)]
            ...     [(episode.env_id, episode.length) for episode in envs.pop_episodes()]
            [(0, 200), (1, 200)]
        """
        return self._pool.pop_episodes()

    @one_thread_at_a_time
    def async_reset(self, seed: Seed = None, options: Options = None) -> None:
        """Start resetting envs, and return without their results. `recv` gives those.

        Args:
            seed: As in `reset`.
            options: As in `reset`. With a "reset_mask", only those envs are reset.

        Raises:
            ValueError: The seeds or the mask do not fit the number of envs.

        Example:
            >>> with vecenv.make("CartPole-v1", 2) as envs:
            ...     envs.async_reset(seed=0)
            ...     envs.recv()[0].shape
            torch.Size([2, 4])
        """
        self._begin_reset(seed, options)

    def _request(self, seed: int | None, options: Mapping[str, Any] | None) -> ResetRequest:
        return ResetRequest(seed, None if options is None else self._pickled(options, "options"))

    def _begin_reset(self, seed: Seed, options: Options) -> list[int]:
        """Returns the envs that are being reset."""
        seeds = self._seeds(seed)
        env_ids = self._everyone.env_ids
        if isinstance(options, Mapping):
            options = dict(options)
            if "reset_mask" in options:
                env_ids = self._masked(options.pop("reset_mask"))
                self._pool.units.check_whole(env_ids, "reset_mask")
        each = self._options_of_each(options)
        pickled = {
            key: self._request(None, one).options for key, one in {id(one): one for one in each}.items()
        }
        self._warn_of_seed([env for env in env_ids if seeds[env] is not None])
        self._keep_options(
            {env: one for env in env_ids if (one := each[env]) and self._described[env].keeps_options}
        )
        self._pool.begin_reset({env: ResetRequest(seeds[env], pickled[id(each[env])]) for env in env_ids})
        return env_ids

    def _warn_of_seed(self, env_ids: list[int]) -> None:
        if not self._warned_of_seed and not all(self._described[env].takes_seed for env in env_ids):
            self._warned_of_seed = True
            warn_caller(
                "This env cannot take a seed in reset. Pass seed= when making the pool, give the factory a "
                "parameter named ctx, and hand ctx.seed to the env's constructor."
            )

    def _receive(
        self,
        build: Callable[[Batch], Result],
        batch_size: int | None,
        timeout: float | None,
        min_size: int | None,
    ) -> Result:
        if timeout is not None:
            check_amount("timeout", timeout, zero=True)
        if min_size is None:
            count = None if batch_size is None else check_count("batch_size", batch_size, 1)
            return self._pool.receive(build, count, timeout)
        if batch_size is not None:
            raise ValueError("give batch_size or min_size, not both")
        return self._pool.receive(build, check_count("min_size", min_size, 1), timeout, or_more=True)

    @one_thread_at_a_time
    def state_dict(self) -> dict[str, Any]:
        """Take a checkpoint. Running envs finish first, and keep their results.

        It has each env's kept state, generators, `set_attr` values, reset options and restart count, and
        `stats`, and the episodes under way. An env that has failed is saved from its latest snapshot.

        Returns:
            Dicts, lists, strings, numbers, bools and `None`, which `torch.save` and JSON both take.

        Raises:
            VecEnvError: The pool is closed.

        Example:
            >>> with vecenv.make("CartPole-v1", 2) as envs:
            ...     envs.state_dict()["format"]
            2
        """
        from vecenv.pool.recovery import checkpoints  # pydantic takes long to import

        return checkpoints.save(self._pool, self._samplers())

    @one_thread_at_a_time
    def load_state_dict(self, state: Mapping[str, Any], *, trust: bool = False) -> None:
        """Load a checkpoint.

        Call `resume` next, to go on from the very step. `reset` instead begins new episodes: with no seed it
        continues the saved random streams, and `make`'s seed is dropped.

        Args:
            state: From `state_dict`, of a pool with as many of the same envs.
            trust: Also load objects of other classes than plain data, arrays, generators, CPU tensors and the
                wrappers' statistics. Unpickling those can run any code.

        Raises:
            ValueError: It is for another env or count, has a newer format, is damaged, or needs `trust`.
                Nothing has changed.

        Example:
            >>> with vecenv.make("CartPole-v1", 2, seed=0) as old, vecenv.make("CartPole-v1", 2) as new:
            ...     _ = old.reset()
            ...     new.load_state_dict(old.state_dict())
            ...     new.reset()[0].equal(old.reset()[0])
            True
        """
        from vecenv.pool.recovery import checkpoints

        checkpoints.load(self._pool, state, trust, self._samplers())

    @property
    @one_thread_at_a_time
    def workers(self) -> list[WorkerStatus]:
        """Each worker's process, envs and memory, measured now."""
        return self._pool.workers()

    @property
    @one_thread_at_a_time
    def events(self) -> list[Event]:
        """The latest 1,000 failures and recyclings, oldest first. It waits up to 2 s for a replay's outcome."""
        return self._pool.events()

    @one_thread_at_a_time
    def stats(self) -> Stats:
        """Summarize the run so far. This works after `close` too.

        Returns:
            Counts of steps, episodes and restarts, recent returns and lengths, and step times.

        Example:
            >>> with vecenv.make("CartPole-v1", 2) as envs:
            ...     _ = envs.reset(), envs.step([0, 1])
            ...     envs.stats()["steps"]
            2
        """
        return self._pool.stats()

    @one_thread_at_a_time
    def close(self, **_: Any) -> None:
        """Close each env, then end every process that the pool or its envs started.

        It takes at most `Timeouts.close`, and may be called again. Leaving a `with` block calls it.

        Args:
            **_: Ignored, as Gymnasium's callers may pass some.

        Example:
            >>> envs = vecenv.make("CartPole-v1")
            >>> envs.close()
            >>> envs.closed
            True
        """
        self.closed = True
        self._collector.release()
        _close(self._pool, self._output, hurry=False)

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        """The finalizer does the work; Gymnasium 1.1's version would close a second time."""

    def __reduce__(self) -> NoReturn:
        raise TypeError("a pool owns running processes, so it cannot be pickled or copied")

    def __repr__(self) -> str:
        settings = self._pool.settings
        workers = 0 if settings.inline else self._pool.num_workers
        device = None if self.device is None else str(self.device)
        return (
            f"{type(self).__name__}({settings.title!r}, num_envs={self.num_envs}, num_workers={workers}, "
            f"device={device!r}{', closed' if self.closed else ''})"
        )
