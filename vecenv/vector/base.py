"""What `VectorEnv` and `MultiAgentVectorEnv` have in common."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeAlias, TypeVar

import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from vecenv.data.factories import is_list
from vecenv.data.pickling import Pickled
from vecenv.data.spaces import to_numpy
from vecenv.errors import warn_caller
from vecenv.options import check_amount, check_count
from vecenv.pool.batch import Batch
from vecenv.pool.control.pending_call import PendingCall
from vecenv.pool.members import ResetRequest
from vecenv.pool.pool import Pool
from vecenv.pool.states import Selection
from vecenv.records import Event, Stats, WorkerStatus
from vecenv.rollouts import Episode
from vecenv.settings import Settings
from vecenv.steps import ArrayT, Tensor
from vecenv.tasks import Task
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
Seed = int | Sequence[int | None] | None
Options = Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None
EnvIds: TypeAlias = int | Sequence[int] | np.ndarray | Tensor | None
_INT64 = np.dtype(np.int64)


def _close(pool: Pool, output: Output, hurry: bool) -> None:
    try:
        pool.close(hurry)
    finally:
        output.close()


class BaseVectorEnv(Generic[ArrayT]):
    """Resets, calls, checkpoints and closing, for both kinds of pool."""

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

    def _options_of_each(self, options: Any) -> list[Mapping[str, Any] | None]:
        if options is None or isinstance(options, Mapping):
            return [options] * self.num_envs
        if not is_list(options) or not all(one is None or isinstance(one, Mapping) for one in options):
            raise TypeError(f"options must be a dict, or a list with one for each env, not {options!r:.80}")
        if self._pool.settings.batched:
            raise ValueError(
                "with batched=True each worker's env takes one dict of options: give a dict, not a list"
            )
        if len(options) != self.num_envs:
            raise ValueError(f"there are {len(options)} options for {self.num_envs} envs")
        if any(one and "reset_mask" in one for one in options):
            raise ValueError("reset_mask is for the whole pool: give it in one dict, not in a list")
        return list(options)

    def _seeds(self, seed: Any) -> list[int | None]:
        seed = to_numpy(seed)
        if seed is None:
            return [None] * self.num_envs
        if isinstance(seed, np.ndarray):
            seed = seed.tolist()
        if not is_list(seed):
            first = check_count("seed", seed, 0)
            return list(range(first, first + self.num_envs))
        if self._pool.settings.batched:
            raise ValueError("with batched=True each worker's env takes one seed: give a number, not a list")
        if len(seed) != self.num_envs:
            raise ValueError(f"there are {len(seed)} seeds for {self.num_envs} envs")
        return [None if one is None else check_count("a seed", one, 0) for one in seed]

    def _masked(self, given: Any) -> list[int]:
        mask = np.asarray(to_numpy(given))
        if mask.shape != (self.num_envs,):
            raise ValueError(f"reset_mask must have shape ({self.num_envs},), not {mask.shape}")
        if mask.dtype != bool:
            raise TypeError(f"reset_mask must hold bools, not {mask.dtype}")
        return np.flatnonzero(mask).tolist()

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

    def _select(self, env_ids: EnvIds) -> Selection:
        if env_ids is None:
            return self._everyone
        if type(env_ids) is np.ndarray and env_ids.dtype is _INT64 and env_ids.ndim == 1:
            known = self._pool.states.known_selection(env_ids)  # as those from `recv` are
            if known is not None:
                return known
        return self._pool.states.select(self._ids(env_ids))

    def _ids(self, env_ids: EnvIds) -> list[int]:
        if env_ids is None:
            return list(range(self.num_envs))
        given = np.atleast_1d(to_numpy(env_ids))
        if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
            raise ValueError(f"env_ids must be a list of whole numbers, not {env_ids!r}")
        ids = given.tolist()
        if ids and not 0 <= min(ids) <= max(ids) < self.num_envs:
            raise ValueError(f"env_ids must lie between 0 and {self.num_envs - 1}, not {ids}")
        if len(set(ids)) != len(ids):
            raise ValueError(f"env_ids must not repeat: {ids}")
        self._pool.units.check_whole(ids, "env_ids")
        return ids

    def _pickled(self, value: Any, name: str) -> Pickled:
        return Pickled(value, name, live=self._pool.settings.inline)

    def _call_of(self, verb: str, name: str, argument: Any, env_ids: EnvIds) -> PendingCall:
        pickled = self._pickled(argument, f"the arguments of {name}")
        return PendingCall(verb, name, dict.fromkeys(self._ids(env_ids), pickled), self._pool.units)

    def _ask(self, verb: str, name: str, argument: Any, env_ids: EnvIds) -> tuple[Any, ...]:
        """Run the adapter's method `verb` in each env's worker."""
        return self._pool.finish_call(self._call_of(verb, name, argument, env_ids))

    def _method_call(self, name: str, args: Any, kwargs: Any, env_ids: EnvIds) -> PendingCall:
        if name in ("reset", "step", "close"):
            raise ValueError(
                f"calling {name} behind the pool's back would corrupt its results: use envs.{name}()"
            )
        return self._call_of("call", name, (args, kwargs), env_ids)

    @one_thread_at_a_time
    def call(self, name: str, /, *args: Any, env_ids: EnvIds = None, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of each env, through its wrappers. Running envs finish first, and keep their results.

        Args:
            name: The method. An attribute that is no method is returned as it is.
            *args: For the method.
            env_ids: The envs to ask; by default all.
            **kwargs: For the method.

        Returns:
            One value for each env asked.

        Raises:
            EnvError: The method raised, or its worker died. In the first case the error is also of the
                class that the env raised. Only this call fails.
            ValueError: `name` is "reset", "step" or "close".

        Example:
            >>> with vecenv.make("CartPole-v1", 3) as envs:
            ...     envs.call("get_wrapper_attr", "gravity", env_ids=[0, 2])
            (9.8, 9.8)
        """
        return self._pool.finish_call(self._method_call(name, args, kwargs, env_ids))

    @one_thread_at_a_time
    def get_attr(self, name: str, env_ids: EnvIds = None) -> tuple[Any, ...]:
        """Read an attribute of each env, through its wrappers. As in Gymnasium, a method is called.

        Args:
            name: The attribute.
            env_ids: The envs to ask; by default all.

        Returns:
            One value for each env asked.

        Raises:
            EnvError: An env lacks the attribute. The error is then an `AttributeError` too.

        Example:
            >>> with vecenv.make("CartPole-v1", 2) as envs:
            ...     envs.get_attr("gravity")
            (9.8, 9.8)
        """
        return self.call(name, env_ids=env_ids)

    @one_thread_at_a_time
    def set_attr(self, name: str, values: Any, env_ids: EnvIds = None) -> None:
        """Set an attribute of each env, through its wrappers. An env that is rebuilt gets it again.

        A name that no env has gets a warning, since it is most likely misspelt.

        Args:
            name: The attribute.
            values: One value for all, or a list or tuple with one for each env.
            env_ids: The envs to change; by default all.

        Raises:
            ValueError: There are too few or too many values.
            EnvError: An env refused the value.

        Example:
            >>> with vecenv.make("CartPole-v1", 2) as envs:
            ...     envs.set_attr("gravity", [1.6, 3.7])
            ...     envs.get_attr("gravity")
            (1.6, 3.7)
        """
        ids = self._ids(env_ids)
        if not isinstance(values, list | tuple):
            pickled = [self._pickled(values, "the value")] * len(ids)
        elif len(values) == len(ids):
            pickled = [self._pickled(value, "the value") for value in values]
            by_env = dict(zip(ids, values))
            peers = self._pool.units.peers
            for env, value in by_env.items():
                if not (value is (first := by_env[peers(env).start]) or data_equivalence(value, first, True)):
                    raise ValueError("with batched=True the envs of one worker must all get the same value")
        else:
            raise ValueError(f"there are {len(values)} values for {len(ids)} envs")
        nearest = self._pool.finish_call(
            PendingCall("set_attr", name, dict(zip(ids, pickled)), self._pool.units)
        )
        if nearest and None not in nearest:
            hint = f" Did you mean {nearest[0]!r}?" if nearest[0] else ""
            warn_caller(f"set_attr has made {name!r}, which neither the env nor its wrappers had.{hint}")

    @one_thread_at_a_time
    def render(self) -> tuple[Any, ...]:
        """Render each env, in the `render_mode` that `env_kwargs` gave it.

        Returns:
            One frame for each env.

        Raises:
            EnvError: An env could not render.

        Example:
            >>> with vecenv.make("FrozenLake-v1", 2, env_kwargs={"render_mode": "ansi"}) as envs:
            ...     _ = envs.reset(seed=0)
            ...     [type(frame) for frame in envs.render()]
            [<class 'str'>, <class 'str'>]
        """
        return self.call("render")

    @one_thread_at_a_time
    def set_reset_options(self, options: Mapping[str, Any] | None, env_ids: EnvIds = None) -> None:
        """Set options for every later reset, automatic ones too. Those given to `reset` go on top.

        Args:
            options: The options. `None` takes them away.
            env_ids: The envs to change; by default all.

        Raises:
            ValueError: `options` has a "reset_mask".

        Example:
            >>> with vecenv.make("CartPole-v1", 1) as envs:
            ...     envs.set_reset_options({"low": 0.0, "high": 0.0})
            ...     envs.reset()[0]
            tensor([[0., 0., 0., 0.]])
        """
        if options is not None and not isinstance(options, Mapping):
            raise TypeError(f"options must be a dict or None, not {options!r}")
        if options and "reset_mask" in options:
            raise ValueError("reset_mask is for one reset: pass it to reset(), or name the envs in env_ids")
        self._keep_options(dict.fromkeys(self._ids(env_ids), options or {}))

    def _keep_options(self, by_env: Mapping[int, Mapping[str, Any]]) -> None:
        kept = {}
        for env, options in by_env.items():
            earlier = self._pool.options_of(env) if self._described[env].keeps_options else {}
            kept[env] = {**earlier, **options}
        pickled = {env: self._pickled(merged, "options") if merged else None for env, merged in kept.items()}
        if pickled:
            self._pool.set_options(pickled)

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
