"""Waiting for the other side: poll briefly, then sleep."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any

_yield = getattr(os, "sched_yield", lambda: time.sleep(0))


def spin(poll: Callable[[int], Any], seconds: float) -> Any:
    """What `poll(0)` first finds within `seconds`, else something false.

    Waking a sleeping core costs more than a cheap env's step. Yielding between polls lets a
    process with real work have the core.
    """
    found = poll(0)
    if not found and seconds:
        deadline = time.perf_counter() + seconds
        while True:
            _yield()
            if (found := poll(0)) or time.perf_counter() > deadline:
                break
    return found
