"""Leaves with no fixed shape, such as text. A trajectory holds their pickles, and a result has them as lists."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from vecenv.data import pickling


def pickled_rows(values: Iterable[Any]) -> np.ndarray:
    return np.array(list(map(pickling.dumps, values)), object)


def pickled_slots(rows: Iterable[Iterable[Any]]) -> np.ndarray:
    return np.stack(list(map(pickled_rows, rows)))


def as_lists(pickles: Any, label: str) -> Any:
    """`None` stands where there is no pickle."""
    if isinstance(pickles, np.ndarray):
        return [as_lists(part, label) for part in pickles]
    return pickling.loads(pickles, label) if pickles else None


def first_column(_: Any, leaf: Any) -> Any:
    """Of a leaf with the axes `[steps, envs]`."""
    return [row[0] for row in leaf] if isinstance(leaf, list) else leaf[:, 0]
