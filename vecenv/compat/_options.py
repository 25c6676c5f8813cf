"""What the drop-ins share: their originals' defaults, and `make`'s options on top."""

from __future__ import annotations

import inspect
from typing import Any

from vecenv.factory import make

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
