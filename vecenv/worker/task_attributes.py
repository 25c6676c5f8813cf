"""The attributes that a task sets for its own episode."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from vecenv.adapters import Adapter
from vecenv.data.snapshots import ATTRIBUTE, STATE, Snapshot
from vecenv.guest.layers import owner_of

_ABSENT = object()


class TaskAttributes:
    """It holds the env's own values meanwhile."""

    def __init__(self) -> None:
        self.own: dict[str, Any] = {}

    def impose(self, adapter: Adapter, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            nearest = adapter.nearest_name(name)
            if nearest is not None:
                hint = f" Did you mean {nearest!r}?" if nearest else ""
                adapter.writer.warn(
                    f"A task sets {name!r}, which neither the env nor its wrappers have.{hint}"
                )
            own = adapter.get_attr(name) if nearest is None else _ABSENT
            adapter.set_attr(name, value)
            self.own[name] = own

    def lift(self, adapter: Adapter) -> None:
        while self.own:
            name, value = self.own.popitem()
            if value is not _ABSENT:
                adapter.set_attr(name, value)
                continue
            with contextlib.suppress(AttributeError):
                delattr(owner_of(adapter.env, name), name)

    def left_out_of(self, snapshot: Snapshot) -> Snapshot:
        """Without the parts from which a rebuilt env might take the task's values for its own."""
        if not self.own:
            return snapshot
        names = tuple(f":{name}" for name in self.own)
        return {
            key: part
            for key, part in snapshot.items()
            if not (key.startswith(STATE) or (key.startswith(ATTRIBUTE) and key.endswith(names)))
        }
