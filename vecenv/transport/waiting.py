"""Waiting for the other side: poll briefly, then sleep."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any

give_way = getattr(os, "sched_yield", lambda: time.sleep(0))


def spin(poll: Callable[[int], Any], seconds: float) -> Any:
    """What `poll(0)` first finds within `seconds`, else something false.

    Waking a sleeping core costs more than a cheap env's step. Yielding between polls lets a
    process with real work have the core.
    """
    if not seconds:
        return ()
    # The other side has only just been given its work, so yield before the first look.
    give_way()
    if not (found := poll(0)):
        deadline = time.perf_counter() + seconds
        while not found and time.perf_counter() < deadline:
            give_way()
            found = poll(0)
    return found
