"""The processes that one env has started."""

from __future__ import annotations

import os

from vecenv.system import trees


class ChildProcesses:
    """In the caller's process there are none: its children are none of our business."""

    def __init__(self, own_process: bool) -> None:
        self.pids: set[int] = set()
        self._own_process = own_process

    def look(self) -> set[int] | None:
        """All of the worker's, before the env runs."""
        return set(trees.system.children(os.getpid())) if self._own_process else None

    def adopt(self, before: set[int] | None) -> None:
        if before is not None:
            now = self.look() or set()
            self.pids = (self.pids & now) | (now - before)

    def has_simulator(self) -> bool:
        commands = map(trees.system.command_of, self.pids)  # a zombie has none
        return any(command and "multiprocessing.resource_tracker" not in command for command in commands)

    def end(self, alone: bool) -> None:
        """A failed env's `close` often leaves its simulator running."""
        now = self.look()
        if now is not None:
            trees.end_children(now if alone else now & self.pids)
