"""Looking for NaN in the rows that a worker has written."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from vecenv.data.buffers import VIEW, Buffers


def find_nan(buffers: Buffers, rows: Sequence[int]) -> tuple[int, str] | None:
    """An env that has given one, and in what. A return shows the rewards of its whole episode so far."""
    for name, column in buffers.columns.items():
        is_view = column.role == VIEW and column.dtype.startswith("float")
        if not (is_view or name == "episode_return"):
            continue
        values = buffers.arrays[name][rows].reshape(len(rows), -1)
        found = np.isnan(values).any(axis=1)
        if found.any():
            return rows[found.argmax()] % buffers.num_envs, "an observation" if is_view else "a reward"
    return None
