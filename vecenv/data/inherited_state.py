"""What a child of `multiprocessing` has from its parent, and so what an env may count on in a worker."""

from __future__ import annotations

import functools
import multiprocessing
import os
import sys
from dataclasses import dataclass, field
from multiprocessing import process, resource_tracker, shared_memory, util
from typing import Any


@dataclass(frozen=True)
class InheritedState:
    """The path, directory, environment and interpreter flags come with the supervisor. The script is not run."""

    argv: list[str]
    authkey: bytes = field(repr=False)
    parent: tuple[str, int]  # name and pid
    start_method: str | None
    log_level: int | None  # of `multiprocessing`'s logger, if that writes to standard error

    @classmethod
    def of_this_process(cls) -> InheritedState:
        # Not `spawn.get_preparation_data`, which would fix the caller's start method for good.
        me = multiprocessing.current_process()
        method = multiprocessing.get_start_method(allow_none=True)
        level = util.get_logger().getEffectiveLevel() if vars(util)["_log_to_stderr"] else None
        return cls(list(sys.argv), bytes(me.authkey), (me.name, os.getpid()), method, level)

    def adopt(self, worker: int) -> None:
        sys.argv = self.argv
        me: Any = multiprocessing.current_process()
        me.authkey, me.name, me._identity = self.authkey, f"Worker-{worker + 1}", (worker + 1,)
        # The pipe stays open, since a worker never outlives its trainer.
        private = vars(process)
        private["_parent_process"] = private["_ParentProcess"](*self.parent, os.pipe()[0])
        if self.start_method is not None:
            multiprocessing.set_start_method(self.start_method, force=True)
        if self.log_level is not None:
            util.log_to_stderr(self.log_level)
        _leave_attached_memory_alone()


def _leave_attached_memory_alone() -> None:
    """A true child shares its parent's resource tracker. A worker's own would delete what it only attached to."""
    original = shared_memory.SharedMemory.__init__
    register = resource_tracker.register

    @functools.wraps(original)
    def attach(self: Any, name: str | None = None, create: bool = False, *args: Any, **kwargs: Any) -> None:
        resource_tracker.register = register if create else lambda *_: None
        try:
            original(self, name, create, *args, **kwargs)
        finally:
            resource_tracker.register = register

    shared_memory.SharedMemory.__init__ = attach  # type: ignore[method-assign]
