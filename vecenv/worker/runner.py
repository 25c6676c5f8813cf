"""One env's life inside a worker: built, reset, and removed with all that it started."""

from __future__ import annotations

import contextlib
import os
import random
import socket
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from vecenv import adapters
from vecenv.adapters.base import EPISODES, STEPS
from vecenv.adapters.known_wrappers import monitors_appending
from vecenv.adapters.row_writer import RowWriter
from vecenv.data.pickling import Pickled
from vecenv.data.snapshots import Kept
from vecenv.errors import MustRebuild
from vecenv.records import EnvContext
from vecenv.system import trees
from vecenv.system.ports import claim_port
from vecenv.transport.messages import Order, Setup
from vecenv.worker.kept_state import KeptState

# For factories of vecenv's own.
start_timeout: float | None = None
watch: tuple[str, int, int] | None = (
    None  # the heartbeat's file, its count of job signals, and the signal for stacks
)
_A_YEAR = 365 * 86400


def time_to_start() -> float:
    """Giving up just before the supervisor would lets an error say what to check."""
    return _A_YEAR if start_timeout is None else max(0.8 * start_timeout - 1, 1)


def seed_globals(seed: int) -> None:
    """Forked workers would otherwise all draw the same numbers."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    seed_torch(seed)


def seed_torch(seed: int) -> None:
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed % 2**63)


class EnvRunner:
    adapter: adapters.Adapter

    def __init__(self, index: int, order: Order, progress: memoryview, own_process: bool) -> None:
        self.index, self.progress = index, progress
        self.state = KeptState(None, (), False)
        self.was_reset = False
        self.playing = False  # it has begun an episode that the trainer knows of
        self.unchanged = False  # no attribute, option or method has come between its latest reset and now
        self._has_begun = False  # a reset, which may have failed
        self._order = order
        self._next_seed = order.first_seed  # for a reset that brings none
        self._env: Any = None
        self._claim: socket.socket | None = None
        # In the caller's process, children are none of our business.
        self._children: set[int] | None = set() if own_process else None
        progress[STEPS] = progress[EPISODES] = 0

    def build(self, setup: Setup, writer: RowWriter) -> None:
        global start_timeout
        start_timeout = setup.start_timeout
        order, ctx = self._order, None
        if order.factory.takes_ctx:
            port, self._claim = claim_port()
            log_dir = None if setup.log_dir is None else Path(setup.log_dir)
            ctx = EnvContext(self.index, order.ctx_seed, port, order.restarts, log_dir, setup.run)
        before = self._look()
        try:
            with monitors_appending() if order.appends else contextlib.nullcontext():
                self._env = order.factory.build(ctx, writer.rows_each if setup.batched else None)
                for wrapper in order.factory.wrappers.open():
                    self._env = adapters.wrap(self._env, wrapper)
            self.adapter = adapters.adapt(self._env, self.index, writer, self.progress, setup)
        finally:
            self._adopt(before)
        self.state = KeptState(self._env, setup.keep_attrs, setup.keep_state)
        self.state.find_attributes(required=False)

    def take_over(self, index: int, order: Order) -> None:
        """For a spare, which has been built and reset."""
        self.index = self.adapter.index = index
        self._order, self._next_seed = order, order.first_seed
        self.was_reset = self.unchanged = self.adapter.keeps_spares_episode
        self.adapter.writer.declare(index, self.adapter.description)

    def restore(self, kept: Kept) -> None:
        for name, value in kept.attributes.items():
            if name not in kept.newer:
                self.adapter.set_attr(name, value.open())
        self.state.load(kept.snapshot)
        for name, value in kept.attributes.items():
            if name in kept.newer:
                self.adapter.set_attr(name, value.open())

    @property
    def steps(self) -> int:
        return self.progress[STEPS]

    def take_problems(self) -> dict[str, str]:
        problems, self.state.problems = self.state.problems, {}
        return problems

    # Calls

    def needs_a_reset_for(self, verb: str, name: str) -> bool:
        """A rebuilt env that was never reset would give answers that fit no episode."""
        if self.was_reset or not self._order.replaces or verb not in ("call", "run", "get_attr", "has_attr"):
            return False
        # It could not be reset again to make a method's change hold.
        changes = verb == "call" and name not in self.adapter.READ_ONLY and self.adapter.has_method(name)
        return not (changes and self.adapter.must_finish_episode)

    def answer(self, verb: str, name: str, argument: Any) -> Any:
        if verb == "checkpoint":
            return self.state.save_generators(), self._next_seed
        if verb == "resume":
            kept, self._next_seed = argument
            self.unchanged = False
            return self.restore(kept)
        if verb == "skip_reset":
            self.unchanged = True  # which makes it stand for the next reset
        self.adapter.altered = False
        try:
            return getattr(self.adapter, verb)(name, argument)
        finally:
            self.unchanged = self.unchanged and not self.adapter.altered

    # Resets

    def begin_episode(
        self, row: int, seed: int | None, options: Pickled | None, standing: Pickled | None
    ) -> None:
        if not (self.unchanged and self._has_unused_reset(seed, options)):
            self.reset(seed, options, standing)
        self.playing, self.adapter.ended = True, False
        if self.was_reset:
            self._next_seed = None
        self.adapter.write_start(row)

    def _has_unused_reset(self, seed: int | None, options: Pickled | None) -> bool:
        """One that was made ahead of time will do. So will the first, if another would cost a rebuild."""
        if self.playing and (self.progress[STEPS] or not self.adapter.must_finish_episode):
            return False
        seeded = seed is not None and self.adapter.description.takes_seed
        return not seeded and not (options is not None and options.open())

    def reset(self, seed: int | None, options: Pickled | None, standing: Pickled | None) -> None:
        if self._has_begun and self.adapter.must_finish_episode:
            raise MustRebuild
        given: Mapping[str, Any] | None = None if options is None else options.open()
        self.unchanged, for_once = False, bool(given)
        if standing is not None:
            given = {**standing.open(), **(given or {})}
        # Most envs start no process, and their resets need not pay for looking.
        before = self._look() if self._children or not self.was_reset else None
        self._has_begun = True
        try:
            self.adapter.reset(self._next_seed if seed is None else seed, given)
        finally:
            if before is not None:
                self._adopt(before)
        if not self.was_reset:
            self.state.find_attributes(required=True)
        self.was_reset, self.unchanged = True, not for_once

    # Its processes

    @property
    def has_simulator(self) -> bool:
        """Whether it has started a process that still runs. Python's own resource tracker does not count."""
        commands = map(trees.system.command_of, self._children or ())  # a zombie has none
        return any(command and "multiprocessing.resource_tracker" not in command for command in commands)

    def _look(self) -> set[int] | None:
        return None if self._children is None else set(trees.system.children(os.getpid()))

    def _adopt(self, before: set[int] | None) -> None:
        if before is not None and self._children is not None:
            now = set(trees.system.children(os.getpid()))
            self._children = (self._children & now) | (now - before)

    def close(self) -> None:
        try:
            if hasattr(self._env, "close"):
                self._env.close()
        except Exception:
            traceback.print_exc()
        if self._claim is not None:
            self._claim.close()

    def end_processes(self, alone: bool) -> None:
        """A failed env's `close` often leaves its simulator running."""
        if self._children is not None:
            now = set(trees.system.children(os.getpid()))
            trees.end_children(now if alone else now & self._children)
