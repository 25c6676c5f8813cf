"""Running code around each import that an env makes."""

from __future__ import annotations

import importlib
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any


def wrap_imports(around: Callable[[str], AbstractContextManager[Any]]) -> Callable[[], None]:
    """Have this thread load each new module inside `around(name)`. Returns a function that undoes that."""
    # A finder hears only of an import's start. Statements, `import_module` and pickles all come through here.
    machinery: Any = vars(importlib)["_bootstrap"]
    original = machinery._find_and_load
    thread = threading.get_ident()

    def find_and_load(name: str, *arguments: Any) -> Any:
        if name in sys.modules or threading.get_ident() != thread:
            return original(name, *arguments)
        with around(name):
            return original(name, *arguments)

    def undo() -> None:
        machinery._find_and_load = original

    machinery._find_and_load = find_and_load
    return undo
