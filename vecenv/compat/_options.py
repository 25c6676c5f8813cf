"""What the drop-ins share: their originals' defaults, and `make`'s options on top."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from vecenv.compat._adapters import Casting, Passing
from vecenv.data.pickling import Pickled
from vecenv.errors import VecEnvError, also_of_class
from vecenv.factory import make, prepare
from vecenv.settings import Settings
from vecenv.vector.tensors import Output

_DEFAULTS = {name: parameter.default for name, parameter in inspect.signature(make).parameters.items()}
del _DEFAULTS["batched"]  # an original takes one factory for each env


def make_arguments(who: str, envs: list[Any], options: dict[str, Any], **fixed: Any) -> dict[str, Any]:
    """`fixed` are the options that the original's interface decides."""
    fixed = {"env": envs, "num_envs": len(envs), "device": None, **fixed}
    for name in options:
        if name in fixed:
            raise TypeError(
                f"{name}= cannot apply to {who}, which keeps its original's interface: use vecenv.make"
            )
        if name not in _DEFAULTS:
            raise TypeError(f"{who} got an unexpected argument {name!r}")
    return {**_DEFAULTS, "num_workers": len(envs), **options, **fixed}


def pool_arguments(
    who: str,
    envs: list[Any],
    options: dict[str, Any],
    adapter: type[Casting] = Passing,
    loose: tuple[str, ...] = ("observation", "action"),
    **fixed: Any,
) -> tuple[Settings, Output]:
    """For a `DropInPool`."""
    settings, output = prepare(**make_arguments(who, envs, options, **fixed))
    build = functools.partial(adapter, mode=settings.mode, loose=loose)
    return replace(settings, adapter=Pickled(build, "the adapter", live=settings.inline)), output


def through_a_pipe(function: Callable[..., Any], *arguments: Any) -> Any:
    """In most originals, an env that fails ends its worker, and the trainer gets an `EOFError`."""
    try:
        return function(*arguments)
    except VecEnvError as ours:
        raise also_of_class(ours, EOFError if ours.env_ids else None) from ours.__cause__
