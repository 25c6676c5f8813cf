"""A pool's life: putting its parts together, raising its errors, looking at it, and closing it."""

from __future__ import annotations

import copy
import functools
import os
import sys
import weakref
from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv.errors import VecEnvError
from vecenv.launch import open_launcher
from vecenv.pool.control.calls import Calls
from vecenv.pool.control.commands import Commands
from vecenv.pool.control.handlers import Handlers
from vecenv.pool.control.lanes import Lanes
from vecenv.pool.control.processes import Processes
from vecenv.pool.control.reconcile import Reconciler
from vecenv.pool.facts import Facts
from vecenv.pool.recovery.incidents import Incidents
from vecenv.pool.recovery.journal import NO_EPISODE
from vecenv.pool.recovery.moves import Moves
from vecenv.pool.recovery.restarts import Restarts
from vecenv.pool.recovery.spares import Spares
from vecenv.pool.states import Instance
from vecenv.pool.telemetry.event_log import EventLog
from vecenv.pool.telemetry.installed_files import InstalledFiles
from vecenv.pool.telemetry.run_record import RunRecord
from vecenv.pool.telemetry.stats import Counters
from vecenv.pool.units import Units
from vecenv.pool.waiting.shield import Shield
from vecenv.pool.waiting.strategies import WaitTrials
from vecenv.pool.waiting.waiter import Waiter
from vecenv.records import Event, Stats, WorkerStatus
from vecenv.rollouts import Episode
from vecenv.settings import Settings

Result = TypeVar("Result")
# On the way out after an interrupt, a step that is still running gets this many seconds.
_HURRIED_TIMEOUT = 1.0
_WAIT_FOR_REPLAYS = 2.0  # seconds from a failure
_open_pools: weakref.WeakSet[BasePool] = weakref.WeakSet()


def _disown_pools() -> None:
    for pool in _open_pools:
        pool.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_pools)


class BasePool:
    """The parts of a pool, running. `Pool` adds what the caller asks of the envs."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.closed = False
        self.uses = 0  # grows whenever envs move on
        self.units = Units(settings)
        self._owner = os.getpid()
        self._launcher = open_launcher(settings)
        try:
            self.facts = facts = Facts(settings)
            self._assemble_control()
        except BaseException:
            self._launcher.close()
            raise
        self.states = facts.states
        self.rows = facts.rows
        self.descriptions = facts.descriptions
        self.episodes = self.counters.episodes
        self._queues = facts.queues
        self._journal = facts.journal
        self._errors = facts.errors
        # With num_workers=0 the envs run inside the bookkeeping, and they belong in the caller's thread.
        repair = functools.partial(_start_afresh, facts, self._processes) if settings.inline else None
        self._shield = Shield(self.event_log.flush, repair)
        self._trials = WaitTrials(self._queues, shares_cores=not settings.inline and settings.cluster is None)
        self._waiter = Waiter(facts, self._reconciler, self._launcher.poller, self._shield, self._trials)
        self._memory_formats = facts.memory_formats
        self._sent_at = self._trials.sent_at
        if not settings.inline:  # whose fork has envs of its own
            _open_pools.add(self)

    def _assemble_control(self) -> None:
        facts = self.facts
        self.event_log = log = EventLog(self.settings.log_folder)
        self.counters = Counters(facts.queues)
        self._record = record = RunRecord(facts, self.counters, log.warn_once)
        files = InstalledFiles(log.warn_once)
        self._processes = processes = Processes(facts, self._launcher)
        spares = Spares(facts, processes, log)
        self.calls = Calls(facts, processes)
        self._commands = Commands(facts, processes)
        self._handlers = Handlers(facts, processes, log, files, record)
        self._incidents = incidents = Incidents(facts, processes, log, self.counters, files)
        self._restarts = Restarts(facts, processes, spares, log, self.counters, incidents, record.downtime)
        self.replays = self._restarts.replays
        moves = Moves(facts, processes, self._commands, log)
        self._reconciler = Reconciler(
            facts, processes, self._commands, self._handlers, self._restarts, spares, moves, record
        )
        self._lanes = Lanes(facts, processes, self._commands, self._reconciler)

    def apply(self, change: Callable[..., Result], *arguments: Any) -> Result:
        """Change the facts where no interrupt can land, and have `reconcile` act on them."""
        return self._shield.run(self._reconciler.apply, change, *arguments)

    def start(self) -> None:
        self._waiter.for_messages(self.states.all_built)
        self.check_usable()
        given = self.settings.mode
        own = self.descriptions.of_env[0].mode
        if given and own and given != own:
            raise ValueError(
                f"a batched env resets itself, and this one does so in {own.name.lower()} mode, not in "
                f"{given.name.lower()}. Leave autoreset_mode out, or set the env's own through env_kwargs."
            )
        self.mode = given or own or AutoresetMode.SAME_STEP
        self.rows.same_step = self.mode == AutoresetMode.SAME_STEP
        self._manual = self.mode == AutoresetMode.DISABLED and not self.descriptions.of_env[0].steps_past_end

    # Errors

    def check_open(self) -> None:
        self._shield.settle()
        if self.facts.broken is not None:
            self._record.raised(self.facts.broken)
            raise copy.copy(self.facts.broken)

    def check_usable(self) -> None:
        """Raise the oldest error that has come up: once, however many envs share it."""
        self.check_open()
        if self._errors:
            error = next(iter(self._errors.values()))
            self._record.raised(error)
            for env in [env for env, other in self._errors.items() if other is error]:
                del self._errors[env]
            self.uses += 1
            raise error

    def disown(self) -> None:
        """In a fork of the trainer."""
        self._shield.forget()
        if not self.closed:
            text = "this pool belongs to the process that made it, and this is a fork: make another pool here"
            self.facts.break_down(VecEnvError(text))

    # Looking

    def catch_up(self) -> bool:
        usable = not self.closed and os.getpid() == self._owner
        if usable:
            self._waiter.pump()
        return usable

    def events(self) -> list[Event]:
        """A replay that is quick is waited for, so that its event tells how it went."""
        open_events = self._incidents.open_events
        if self.catch_up() and open_events:
            deadline = self._shield.run(self._incidents.last_opened_at) + _WAIT_FOR_REPLAYS
            self._waiter.for_messages(lambda: not open_events, deadline)
        return self._shield.run(self._incidents.events)

    def stats(self) -> Stats:
        self.catch_up()
        return self._shield.run(self.counters.stats)

    def pop_episodes(self) -> list[Episode]:
        return self._shield.run(self.episodes.pop)

    def step_times(self) -> np.ndarray:
        return self.counters.step_times()

    @property
    def num_workers(self) -> int:
        return len(self.facts.workers)

    @property
    def shares(self) -> list[range]:
        return sorted((worker.env_ids for worker in self.facts.workers), key=lambda share: share.start)

    def workers(self) -> list[WorkerStatus]:
        memory: dict[int, int] = {}
        if self.catch_up():
            for survey in self._shield.run(self._processes.survey, self.facts.workers).values():
                memory.update(survey.memory)
            self._waiter.pump()
        return [worker.status(memory) for worker in self.facts.workers]

    def close(self, hurry: bool = False) -> None:
        # A fork of the trainer, such as a DataLoader's, must leave the pool alone.
        if self.closed or os.getpid() != self._owner:
            return
        self._shield.settle()
        self.closed = True
        self.facts.break_down(VecEnvError("this pool is closed"))
        self.counters.ended = perf_counter()
        self._incidents.close()
        interrupted = isinstance(sys.exc_info()[1], KeyboardInterrupt)
        grace = self.settings.timeouts.close
        try:
            self._end_processes(grace, _HURRIED_TIMEOUT if hurry or interrupted else grace)
        except KeyboardInterrupt:
            # The second Ctrl-C has done its work by cutting the wait short.
            if not (hurry or interrupted):
                raise
        finally:
            self._launcher.close()
            self.rows.release()
            self._queues.release()
            self._journal.release()
            self.settings.large_arrays.close()
            self._record.close()
            self.settings.log_folder.close()
            self.event_log.flush()

    def _end_processes(self, grace: float | None, busy_timeout: float | None) -> None:
        try:
            for message in self._processes.stop(grace, busy_timeout):
                self._handlers.notice(message)
        finally:
            self._processes.let_go()


def _start_afresh(facts: Facts, processes: Processes) -> None:
    """With `num_workers=0` an interrupt can land anywhere, so after one every env is built again."""
    processes.disconnect(facts.workers[0])
    processes.poller.inbox.clear()
    for env in facts.objects:
        facts.states.move_instance(env.env_ids, Instance.DOWN)
        facts.states.withdraw(env.env_ids)
        facts.journal.lose(env.index, NO_EPISODE)
        env.end_resumption("the pool was interrupted")
        env.restarts += 1
        env.reseed()
