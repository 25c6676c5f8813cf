"""The user's modules, as the run first imported them. A later edit reaches no process of the run."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import linecache
import os
import sys
import sysconfig
from typing import Any

_INSTALLED = "site-packages", "dist-packages"
_OURS = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_STANDARD = sysconfig.get_paths()["stdlib"] + os.sep


def is_users(path: str) -> bool:
    return not path.startswith((_STANDARD, _OURS)) and not any(folder in path for folder in _INSTALLED)


class FrozenSources:
    """Once installed, it loads the modules that it knows from memory, and learns each other one of the user's."""

    def __init__(self) -> None:
        # By path: the module's name and its source.
        self.known: dict[str, tuple[str, bytes]] = {}
        self.unreported: dict[str, tuple[str, bytes]] = {}

    def install(self) -> None:
        kind: Any = importlib.machinery.SourceFileLoader
        from_disk = kind.get_code

        def get_code(loader: Any, name: str) -> Any:
            source = self._if_edited(loader, name)
            return from_disk(loader, name) if source is None else loader.source_to_code(source, loader.path)

        kind.get_code = get_code
        sys.meta_path.append(self)

    def _if_edited(self, loader: Any, name: str) -> bytes | None:
        """The source to use, if that is not the file's."""
        path = os.fspath(loader.path)
        if not is_users(path):
            return None
        try:
            current = loader.get_data(path)
        except OSError:
            current = None
        if path not in self.known and current is not None:
            self.known[path] = self.unreported[path] = name, current
        if path not in self.known or self.known[path][1] == current:
            return None
        source = self.known[path][1]
        lines = importlib.util.decode_source(source).splitlines(keepends=True)
        linecache.cache[path] = len(source), None, lines, path  # for tracebacks
        return source

    def find_spec(self, name: str, *_: Any) -> Any:
        """The last finder, for a module whose file has been deleted or moved."""
        for path, (module, _source) in self.known.items():
            if module == name:
                loader = importlib.machinery.SourceFileLoader(name, path)
                return importlib.util.spec_from_file_location(name, path, loader=loader)
        return None

    def take_unreported(self) -> dict[str, tuple[str, bytes]]:
        unreported = self.unreported
        self.unreported = {}
        return unreported
