"""The habits of SMAC's StarCraft env, under whichever interface it is met."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from vecenv.errors import GameRelaunched
from vecenv.guest.layers import layers


class SmacGame:
    """False for an env that has no such game."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._layer: Any = None
        self.find()
        self.has_ended = False  # an episode, by its own step

    def find(self) -> None:
        """Again after the env may have built a new one."""
        self._layer = next((layer for layer in layers(self._env) if hasattr(layer, "force_restarts")), None)

    def __bool__(self) -> bool:
        return self._layer is not None

    @property
    def must_finish_episode(self) -> bool:
        """Until it has counted an episode, each reset launches a game and adds to `max_reward`."""
        return bool(self) and not getattr(self._layer, "_episode_count", self.has_ended)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """It relaunches a dead game, and goes on with the old units or a false ending."""
        relaunches = getattr(self._layer, "force_restarts", 0)
        try:
            yield
        finally:
            if getattr(self._layer, "force_restarts", 0) != relaunches:
                raise GameRelaunched("its game died, and the env relaunched it")
