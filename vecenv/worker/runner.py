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
import psutil

from vecenv import adapters
from vecenv.adapters.base import EPISODES, STEPS
from vecenv.adapters.row_writer import RowWriter
from vecenv.data.pickling import Pickled
from vecenv.records import EnvContext
from vecenv.system import trees
from vecenv.system.ports import claim_port
from vecenv.transport.messages import Order, Setup

# For factories of vecenv's own, which must give up just before the supervisor would.
start_timeout: float | None = None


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
        self.was_reset = False
        self.playing = False  # it has begun an episode that the trainer knows of
        self.reset_ahead = False  # it was reset ahead of time, for a call, and nothing has changed since
        self._order = order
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
            ctx = EnvContext(self.index, order.ctx_seed, port, order.restarts, log_dir)
        before = self._look()
        try:
            self._env = order.factory.build(ctx, writer.rows_each if setup.batched else None)
            for wrapper in order.factory.wrappers.open():
                self._env = adapters.wrap(self._env, wrapper)
            self.adapter = adapters.adapt(self._env, self.index, writer, self.progress, setup)
        finally:
            self._adopt(before)
        for name, value in order.attributes.items():
            self.adapter.set_attr(name, value.open())

    @property
    def needs_a_reset(self) -> bool:
        """A rebuilt env that was never reset would give answers that fit no episode."""
        return self._order.replaces and not self.was_reset

    def reset_for_a_call(self, standing: Pickled | None) -> None:
        self._reset(None, None, standing)
        self.reset_ahead = True

    def begin_episode(
        self, row: int, seed: int | None, options: Pickled | None, standing: Pickled | None
    ) -> None:
        if not self.reset_ahead or seed is not None or (options is not None and options.open()):
            self._reset(seed, options, standing)
        self.reset_ahead = self.adapter.ended = False
        self.adapter.write_start(row)
        self.playing = True

    def _reset(self, seed: int | None, options: Pickled | None, standing: Pickled | None) -> None:
        given: Mapping[str, Any] | None = None if options is None else options.open()
        if standing is not None:
            given = {**standing.open(), **(given or {})}
        if seed is None and not self.playing:
            seed = self._order.first_seed
        # Most envs start no process, and their resets need not pay for looking.
        before = self._look() if self._children or not self.was_reset else None
        try:
            self.adapter.reset(seed, given)
        finally:
            if before is not None:
                self._adopt(before)
        self.was_reset = True

    @property
    def has_simulator(self) -> bool:
        """Whether it has started a process that still runs. Python's own resource tracker does not count."""
        for pid in self._children or ():
            with contextlib.suppress(psutil.Error):
                command = " ".join(psutil.Process(pid).cmdline())  # a zombie has none
                if command and "multiprocessing.resource_tracker" not in command:
                    return True
        return False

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
