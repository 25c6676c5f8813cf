"""When a worker with one env is due to be replaced."""

from __future__ import annotations

from vecenv.adapters.base import EPISODES
from vecenv.worker.host import Host


class Recycling:
    """It is due after so many episodes, or once the trainer has asked for it."""

    def __init__(self, host: Host, most_episodes: int | None) -> None:
        self.possible = most_episodes is not None
        self._host = host
        self._most_episodes = most_episodes
        self._requested: str | None = None

    def request(self, reason: str) -> None:
        self.possible = True
        self._requested = reason

    def reason(self) -> str | None:
        """Why this worker should be replaced, if it should. An env with no end is told to make one."""
        if not self.possible or not self._host.runners:
            return None
        (runner,) = self._host.runners.values()
        reason = self._requested
        episodes = self._host.earlier_episodes + runner.progress[EPISODES]
        if reason is None and self._most_episodes is not None and episodes >= self._most_episodes:
            reason = f"it has run {episodes} episodes"
        if reason is not None and runner.playing:
            runner.adapter.retiring = True
        return reason
