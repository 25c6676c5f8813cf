"""What `VectorEnv` and `MultiAgentVectorEnv` have in common."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from vecenv.data.infos import INFO_KIND
from vecenv.data.pickling import Pickled
from vecenv.options import check_amount, check_count
from vecenv.pool.calls import PendingCall
from vecenv.pool.members import Request
from vecenv.pool.pool import Pool
from vecenv.pool.rows import Batch
from vecenv.records import Event, WorkerStatus
from vecenv.settings import Settings
from vecenv.vector.tensors import Output, to_numpy

Self = TypeVar("Self", bound="BaseVectorEnv")
Seed = int | Sequence[int | None] | None


class BaseVectorEnv:
    def __init__(self, settings: Settings, output: Output) -> None:
        self.num_envs = settings.num_envs
        self.autoreset_mode = settings.mode
        self.device = output.device
        self.closed = False
        self._output = output
        self._pool = pool = Pool(settings)
        # Runs when this object is collected, or at the latest when the interpreter exits.
        weakref.finalize(self, pool.close, True)
        self._options: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        self._warned_of_seed = False
        try:
            pool.start()
            first = pool.specs.of_env[0]
            self.metadata = {**first.metadata, "autoreset_mode": settings.mode}
            self.render_mode = first.render_mode
            self._adopt_specs()
            if settings.seed is not None:
                self._warn_of_seed(
                    [i for i, factory in enumerate(settings.factories) if not factory.takes_ctx]
                )
        except BaseException:
            pool.close(hurry=True)
            raise

    def _adopt_specs(self) -> None:
        """Set up what depends on the envs' spaces."""
        raise NotImplementedError

    def async_reset(self, seed: Seed = None, options: Mapping[str, Any] | None = None) -> None:
        """Start resetting all envs, or those in `options["reset_mask"]`. `recv` returns the results."""
        self._begin_reset(seed, options)

    def _end_reset(self, env_ids: Sequence[int], timeout: float | None = None) -> Batch:
        """All rows, with the infos of the envs that were reset."""
        pool = self._pool
        if len(env_ids) == self.num_envs:
            return pool.receive(None, timeout)
        infos = {}
        if pool.ledger.pending:
            batch = pool.receive(None, timeout)
            infos = {env: info for env in env_ids if (info := pool.rows.info_of(batch, env))}
        # The other rows still hold the infos of their last steps.
        bank = {**pool.rows.front, INFO_KIND: np.zeros(self.num_envs, np.int64)}
        return Batch(None, bank, infos, {}, {}, False)

    def _request(self, seed: int | None, options: Mapping[str, Any] | None) -> Request:
        return Request(seed, None if options is None else self._pickled_value(options, "options"))

    def _begin_reset(self, seed: Seed, options: Mapping[str, Any] | None) -> Sequence[int]:
        """Returns the envs that are being reset."""
        seeds = self._seeds(seed)
        env_ids: Sequence[int] = range(self.num_envs)
        if options is not None:
            if not isinstance(options, Mapping):
                raise TypeError(f"options must be a dict, not {options!r}")
            options = dict(options)
            if "reset_mask" in options:
                env_ids = self._masked(options.pop("reset_mask"))
        request = self._request(None, options)
        self._warn_of_seed([env for env in env_ids if seeds[env] is not None])
        if options:
            self._keep_options(
                [env for env in env_ids if self._pool.specs.of_env[env].keeps_options], options
            )
        self._pool.reset({env: request._replace(seed=seeds[env]) for env in env_ids})
        return env_ids

    def _seeds(self, seed: Any) -> list[int | None]:
        seed = to_numpy(seed)
        if seed is None:
            return [None] * self.num_envs
        if isinstance(seed, np.ndarray):
            seed = seed.tolist()
        if not isinstance(seed, list | tuple | range):
            first = check_count("seed", seed, 0)
            return list(range(first, first + self.num_envs))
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
        if not self._warned_of_seed and not all(self._pool.specs.of_env[env].takes_seed for env in env_ids):
            self._warned_of_seed = True
            warnings.warn(
                "This env cannot take a seed in reset. Pass seed= when making the pool, give the factory a "
                "parameter named ctx, and hand ctx.seed to the env's constructor.",
                stacklevel=4,
            )

    def _receive(self, batch_size: int | None, timeout: float | None) -> tuple[Batch, np.ndarray]:
        if batch_size is not None:
            batch_size = check_count("batch_size", batch_size, 1)
        if timeout is not None:
            check_amount("timeout", timeout, zero=True)
        batch = self._pool.receive(batch_size, timeout)
        return batch, np.array(range(self.num_envs) if batch.env_ids is None else batch.env_ids, np.int64)

    def _ids(self, env_ids: Any) -> list[int]:
        if env_ids is None:
            return list(range(self.num_envs))
        from_recv = type(env_ids) is np.ndarray and env_ids.ndim
        given = env_ids if from_recv else np.atleast_1d(to_numpy(env_ids))
        if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
            raise ValueError(f"env_ids must be a list of whole numbers, not {env_ids!r}")
        ids = given.tolist()
        if ids and not 0 <= min(ids) <= max(ids) < self.num_envs:
            raise ValueError(f"env_ids must lie between 0 and {self.num_envs - 1}, not {ids}")
        if len(set(ids)) != len(ids):
            raise ValueError(f"env_ids must not repeat: {ids}")
        return ids

    def _pickled_value(self, value: Any, name: str) -> Pickled:
        return Pickled(value, name, live=self._pool.settings.inline)

    def _post(self, verb: str, name: str, argument: Any, env_ids: Any) -> PendingCall:
        pickled_value = self._pickled_value(argument, f"the arguments of {name}")
        return self._pool.call(verb, name, dict.fromkeys(self._ids(env_ids), pickled_value))

    def _ask(self, verb: str, name: str, argument: Any, env_ids: Any) -> tuple[Any, ...]:
        """Run the adapter's method `verb` in each env's worker."""
        return self._post(verb, name, argument, env_ids).wait()

    def call(self, name: str, /, *args: Any, env_ids: Any = None, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of each env, through its wrappers. An attribute that is no method is returned."""
        return self._begin_call(name, args, kwargs, env_ids).wait()

    def _begin_call(self, name: str, args: Any, kwargs: Any, env_ids: Any) -> PendingCall:
        if name in ("reset", "step", "close"):
            raise ValueError(
                f"calling {name} behind the pool's back would corrupt its results: use envs.{name}()"
            )
        return self._post("call", name, (args, kwargs), env_ids)

    def get_attr(self, name: str, env_ids: Any = None) -> tuple[Any, ...]:
        """An attribute of each env. As in Gymnasium, a method is called."""
        return self.call(name, env_ids=env_ids)

    def set_attr(self, name: str, values: Any, env_ids: Any = None) -> None:
        """Set an attribute: a list or tuple gives each env its own value. Rebuilt envs get it again."""
        ids = self._ids(env_ids)
        if not isinstance(values, list | tuple):
            pickled_values = [self._pickled_value(values, "the value")] * len(ids)
        elif len(values) == len(ids):
            pickled_values = [self._pickled_value(value, "the value") for value in values]
        else:
            raise ValueError(f"there are {len(values)} values for {len(ids)} envs")
        self._pool.call("set_attr", name, dict(zip(ids, pickled_values))).wait()

    def render(self) -> tuple[Any, ...]:
        """Each env's frame."""
        return self.call("render")

    def set_reset_options(self, options: Mapping[str, Any] | None, env_ids: Any = None) -> None:
        """Options for every later reset, automatic ones too. `None` takes them away."""
        if options is not None and not isinstance(options, Mapping):
            raise TypeError(f"options must be a dict or None, not {options!r}")
        if options and "reset_mask" in options:
            raise ValueError("reset_mask is for one reset: pass it to reset(), or name the envs in env_ids")
        self._keep_options(self._ids(env_ids), options or {})

    def _keep_options(self, env_ids: list[int], options: Mapping[str, Any]) -> None:
        kept = {}
        for env in env_ids:
            earlier = self._options[env] if self._pool.specs.of_env[env].keeps_options else {}
            kept[env] = {**earlier, **options}
        pickled_values = {
            env: self._pickled_value(merged, "options") if merged else None for env, merged in kept.items()
        }
        for env, merged in kept.items():
            self._options[env] = merged
        if pickled_values:
            self._pool.set_options(pickled_values)

    @property
    def workers(self) -> list[WorkerStatus]:
        """Each worker's process, envs and memory, measured now."""
        return self._pool.workers()

    @property
    def events(self) -> list[Event]:
        """The latest 1,000 failures and recyclings, oldest first."""
        return self._pool.events()

    def stats(self) -> dict[str, Any]:
        """Steps, rate, episodes, recent returns and lengths, restarts, and step-time percentiles."""
        return self._pool.stats()

    def close(self, **_: Any) -> None:
        """Close each env, then end every process that the pool or its envs started."""
        self.closed = True
        self._pool.close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        """The finalizer does the work; Gymnasium 1.1's version would close a second time."""

    def __reduce__(self) -> Any:
        raise TypeError("a pool owns running processes, so it cannot be pickled or copied")
