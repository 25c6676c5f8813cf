"""How an env is named by the caller and built by a worker."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import re
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from vecenv.data.large_arrays import LargeArrays
from vecenv.data.pickling import Pickled
from vecenv.errors import BadEnv
from vecenv.guest.factories import takes_ctx

_taken_over: set[str] = set()  # the ids that this worker has from its trainer


@dataclass(frozen=True)
class EnvFactory:
    """All that it takes to build one env, pickled."""

    factory: Pickled
    kwargs: Pickled
    wrappers: Pickled
    takes_ctx: bool
    registry: dict[str, Pickled]  # the caller's ids, for code that calls gymnasium.make

    def build(self, ctx: Any, num_envs: int | None = None, task_kwargs: Pickled | None = None) -> Any:
        """The env, before its wrappers. `num_envs` is for a batched one."""
        factory = self.factory.open()
        kwargs = self.kwargs.open()
        if task_kwargs is not None:
            kwargs = {**kwargs, **task_kwargs.open()}
        # The caller may have changed an id that is known here, or added a version of it.
        known = set(map(_without_version, gymnasium.registry))
        self._register(lambda name: _without_version(name) in known)
        if self.takes_ctx:
            kwargs = {**kwargs, "ctx": ctx}
        if num_envs is not None:
            kwargs = {**kwargs, "num_envs": num_envs}
        try:
            try:
                return factory(**kwargs)
            except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv):
                # Only now, since opening every entry may import much that this env does not need.
                if not self._register(lambda name: name not in gymnasium.registry):
                    raise
                return factory(**kwargs)
        except (
            gymnasium.error.UnregisteredEnv,
            gymnasium.error.DeprecatedEnv,
            gymnasium.error.DependencyNotInstalled,
        ) as error:
            raise BadEnv(str(error)) from error

    def _register(self, wanted: Callable[[str], bool]) -> bool:
        """Take over some of the caller's ids. Returns whether there were any."""
        names = [name for name in self.registry.keys() - _taken_over if wanted(name)]
        _taken_over.update(names)
        if not gymnasium.registry.keys() >= set(
            names
        ):  # a package that is imported later registers them again
            warnings.filterwarnings("ignore", message=".*Overriding environment")
        for name in names:
            with contextlib.suppress(Exception):
                gymnasium.registry[name] = self.registry[name].open()
        return bool(names)


def make_factories(
    env: Any,
    count: int,
    env_kwargs: Any,
    wrappers: Any,
    live: bool,
    batched: bool = False,
    arrays: LargeArrays | None = None,
) -> list[EnvFactory]:
    """One factory for each env. `live` ones are for the caller's own process, and are not pickled."""
    if wrappers is not None and not (is_list(wrappers) and all(map(callable, wrappers))):
        raise TypeError(f"wrappers must be a list of callables, not {wrappers!r}")
    if batched and (is_list(env) or is_list(env_kwargs)):
        raise ValueError(
            "batched=True takes one factory and one env_kwargs, not a list with one for each env"
        )
    packed_wrappers = Pickled(list(wrappers or ()), "wrappers", live=live, arrays=arrays)
    registry = {} if live else _pack_registry()

    def pack_factory(factory: Any) -> tuple[Pickled, bool]:
        if isinstance(factory, str):
            factory = _factory_of_id(factory, batched)
        elif isinstance(factory, EnvSpec):
            factory = _factory_of_spec(_portable(factory), batched)
        if not callable(factory):
            raise TypeError(
                f"env must be an id, an EnvSpec, a callable or a list of callables, not a {type(factory).__name__}. "
                "Each worker builds its own envs, so pass the function or class that makes one."
            )
        return Pickled(factory, "env", live=live, arrays=arrays), takes_ctx(factory)

    def pack_kwargs(kwargs: Any) -> Pickled:
        if kwargs is not None and not isinstance(kwargs, Mapping):
            raise TypeError(f"env_kwargs must be a dict, or a list with one for each env, not {kwargs!r}")
        if batched and "num_envs" in (kwargs or {}):
            raise ValueError(
                "with batched=True each worker gets its share as num_envs: leave it out of env_kwargs"
            )
        values = {name: _resolved(value) for name, value in (kwargs or {}).items()}
        return Pickled(values, "env_kwargs", live=live, arrays=arrays)

    return [
        EnvFactory(factory, kwargs, packed_wrappers, with_ctx, registry)
        for (factory, with_ctx), kwargs in zip(
            _each(env, count, "env", pack_factory), _each(env_kwargs, count, "env_kwargs", pack_kwargs)
        )
    ]


def is_list(given: Any) -> bool:
    """Any sequence will do for one, such as Hydra's `ListConfig`."""
    return isinstance(given, Sequence) and not isinstance(given, str | bytes)


def _resolved(value: Any) -> Any:
    """A part of a Hydra config with its interpolations filled in, since a worker lacks the caller's resolvers."""
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is None or not omegaconf.OmegaConf.is_config(value):
        return value
    resolved = copy.deepcopy(value)
    # An entry that cannot be resolved is an error only for an env that reads it.
    with contextlib.suppress(omegaconf.errors.OmegaConfBaseException), omegaconf.read_write(resolved):
        omegaconf.OmegaConf.resolve(resolved)
    return resolved


def _each(given: Any, count: int, name: str, pack: Callable[[Any], Any]) -> list[Any]:
    values = list(given) if is_list(given) else [given] * count
    if len(values) != count:
        raise ValueError(f"{name} has {len(values)} entries, but num_envs is {count}")
    packed = {key: pack(value) for key, value in {id(value): value for value in values}.items()}
    return [packed[id(value)] for value in values]


def _factory_of_id(name: str, batched: bool) -> Callable[..., Any]:
    if ":" in name and not name.startswith("__main__:"):
        return functools.partial(_make_from_module, name, batched)
    name = _with_version(name.removeprefix("__main__:"))
    try:
        spec = _portable(gymnasium.spec(name))
    except gymnasium.error.Error as error:
        if "gym" in sys.modules and not batched:
            with contextlib.suppress(Exception):
                return functools.partial(_make_old_gym, sys.modules["gym"].spec(name))
        raise ValueError(
            f"Gymnasium {gymnasium.__version__} does not know the env id {name!r}: {error} If a package "
            f"registers it, import that first, or write 'package:{name}'."
        ) from None
    return _factory_of_spec(spec, batched)


def spec_of(env: Any, env_kwargs: Any) -> EnvSpec | None:
    """The one that all envs are made from, where this process knows it."""
    spec = gymnasium.registry.get(_with_version(env.rpartition(":")[2])) if isinstance(env, str) else env
    if not isinstance(spec, EnvSpec) or is_list(env_kwargs):
        return None
    kwargs = {**spec.kwargs, **(env_kwargs or {})}
    limit = kwargs.pop("max_episode_steps", None)
    return replace(spec, kwargs=kwargs, max_episode_steps=spec.max_episode_steps if limit is None else limit)


def _without_version(name: str) -> str:
    return re.sub(r"-v\d+$", "", name)


def _with_version(name: str) -> str:
    namespace, base, version = _parse_id(name)
    latest = gymnasium.envs.registration.find_highest_version(namespace, base) if version is None else None
    return name if latest is None else f"{name}-v{latest}"


def _factory_of_spec(spec: EnvSpec, batched: bool) -> Callable[..., Any]:
    if not batched:
        return functools.partial(gymnasium.make, spec)
    if spec.vector_entry_point is None:
        raise ValueError(
            f"{spec.id} has no vector_entry_point: leave batched=True out, or pass a vector env's factory"
        )
    return functools.partial(gymnasium.make_vec, spec, vectorization_mode="vector_entry_point")


def _parse_id(name: str) -> tuple[str | None, str, int | None]:
    try:
        return gymnasium.envs.registration.parse_env_id(name)
    except gymnasium.error.Error as error:
        raise ValueError(str(error)) from None


def _portable(spec: Any) -> Any:
    """`spec`, with no reference to the caller's __main__, which workers do not have."""
    for field in ("entry_point", "vector_entry_point"):
        if isinstance(name := getattr(spec, field, None), str) and name.startswith("__main__:"):
            spec = replace(spec, **{field: gymnasium.envs.registration.load_env_creator(name)})
    return spec


def _pack_registry() -> dict[str, Pickled]:
    registry = {}
    for name, spec in gymnasium.registry.items():
        with contextlib.suppress(Exception):  # most likely an id that this pool does not use
            registry[name] = Pickled(_portable(spec), name)
    return registry


def _make_from_module(name: str, batched: bool, /, **kwargs: Any) -> Any:
    module, _, env_id = name.partition(":")
    importlib.import_module(module)
    try:
        factory = _factory_of_id(env_id, batched)
    except ValueError as error:
        raise BadEnv(str(error)) from None
    return factory(**kwargs)


def _make_old_gym(spec: Any, /, **kwargs: Any) -> Any:
    if hasattr(spec, "make") and not hasattr(spec, "disable_env_checker"):
        return spec.make(**kwargs)
    # Gym's checker uses names that NumPy 2 has removed.
    return importlib.import_module("gym").make(spec, **{"disable_env_checker": True, **kwargs})
