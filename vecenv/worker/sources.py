"""The installed files that a worker's envs were loaded from, which an upgrade may replace during the run."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from vecenv.guest.layers import layers
from vecenv.guest.sources import is_users


def installed_files(envs: Iterable[Any]) -> list[str]:
    """Those of the envs' and wrappers' classes."""
    paths = set()
    for module in {type(layer).__module__ for env in envs for layer in layers(env)}:
        path = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
        if isinstance(path, str) and not is_users(path):
            paths.add(path)
    return sorted(paths)
