"""From a name to an env, in the other Python."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import inspect
import sys
from typing import Any

from vecenv.errors import BadEnv

_REGISTRIES = "gymnasium", "gym"


def takes_ctx(factory: Any) -> bool:
    try:
        return "ctx" in inspect.signature(factory).parameters
    except (TypeError, ValueError):
        return False


def build_env(name: str, kwargs: dict[str, Any], ctx: Any) -> Any:
    factory = find_callable(name) or _find_id(name, batched="num_envs" in kwargs)
    return factory(**kwargs, ctx=ctx) if takes_ctx(factory) else factory(**kwargs)


def find_callable(name: str) -> Any:
    """What `module:attribute` names, if it is there. The module is imported in any case."""
    module, _, path = name.rpartition(":")
    try:
        found = importlib.import_module(module) if module else None
    except ImportError as error:
        raise BadEnv(
            f"{module} cannot be imported ({error}). Install what is missing there, or add its folder to PYTHONPATH"
        ) from error
    for part in path.split("."):
        found = getattr(found, part, None)
    return found if callable(found) else None


def _find_id(name: str, batched: bool) -> Any:
    env_id = name.rpartition(":")[2]
    # A module that registers ids has imported the library that knows them.
    libraries = [one for one in _REGISTRIES if one in sys.modules] or filter(
        importlib.util.find_spec, _REGISTRIES
    )
    for library in map(importlib.import_module, libraries):
        with contextlib.suppress(library.error.Error):
            if "-v" in env_id:
                library.spec(env_id)
            else:
                env_id = _latest(library, env_id)
            if batched:
                return functools.partial(library.make_vec, env_id, vectorization_mode="vector_entry_point")
            return functools.partial(library.make, env_id)
    raise BadEnv(f"{name!r} names no function or class, and no id that Gymnasium or Gym knows")


def _latest(library: Any, name: str) -> str:
    registry = library.envs.registry
    known = getattr(registry, "env_specs", None) or registry
    versions = [int(one.rpartition("-v")[2]) for one in known if one.rpartition("-v")[0] == name]
    return library.spec(f"{name}-v{max(versions)}" if versions else name).id
