"""The files that a worker's envs were loaded from, and that someone may edit during the run."""

from __future__ import annotations

import itertools
import sys
import sysconfig
from collections.abc import Iterable
from typing import Any

from vecenv.guest.layers import layers

_INSTALLED = "site-packages", "dist-packages"
_STANDARD = sysconfig.get_path("stdlib")


def source_files(preloaded: int, envs: Iterable[Any]) -> list[str]:
    """Of the user's own modules after the first so many, and of the envs' and wrappers' classes."""
    # From the end: a look at the others would copy the pages that workers share.
    modules = list(itertools.islice(reversed(sys.modules), max(0, len(sys.modules) - preloaded)))
    paths = {path for path in map(_file_of, modules) if not path.startswith(_STANDARD)}
    paths = {path for path in paths if not any(folder in path for folder in _INSTALLED)}
    paths.update(map(_file_of, {type(layer).__module__ for env in envs for layer in layers(env)}))
    return sorted(filter(None, paths))


def _file_of(module: str) -> str:
    path = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return path if isinstance(path, str) else ""
