"""Warning of a key in `rollout(infos=...)` that no step gives."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable
from typing import Any

from vecenv.errors import warn_caller

_MOST_LISTED = 10


class InfoKeys:
    """What one pool's rollouts have found of the keys that they asked for. A key may be merely rare."""

    def __init__(self) -> None:
        self._found: set[Any] = set()
        # Whether its warning could name a near key. The key that was meant may show up only later.
        self._warned: dict[Any, bool] = {}

    def review(self, asked: Iterable[Any], kept: Collection[Any], seen: Collection[Any]) -> None:
        """`kept` are the keys that had numbers in this rollout, and `seen` all that its infos had."""
        self._found.update(kept)
        for key in asked:
            if key in self._found or self._warned.get(key):
                continue
            names = {str(one): one for one in seen}
            near = difflib.get_close_matches(str(key), names, 1)
            if key in self._warned and not near:
                continue
            self._warned[key] = bool(near)
            if key in seen:
                hint = "Its values are not numbers."
            elif near:
                hint = f"Did you mean {names[near[0]]!r}?"
            else:
                hint = f"The keys that steps gave: {', '.join(sorted(names)[:_MOST_LISTED]) or 'none'}."
            warn_caller(f"No step has given a number for info[{key!r}] yet, so it is kept as zeros. {hint}")
