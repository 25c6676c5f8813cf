"""When a worker takes snapshots of its envs."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from time import perf_counter, thread_time

from vecenv.data.snapshots import ATTRIBUTE
from vecenv.errors import SimulatorExited
from vecenv.transport.messages import Snapshots
from vecenv.worker.reporter import Reporter
from vecenv.worker.runner import EnvRunner

_EVERY = 1.0  # seconds
_SHARE = 0.006  # of the worker's time; the trainer has a little to do as well
_CREDIT = 5.0  # seconds' worth of that share that may be spent at once


@dataclass
class _Due:
    """An env's next snapshot is at this step or this time, whichever comes first."""

    runner: EnvRunner
    step: float = 1
    time: float = math.inf


class SnapshotSchedule:
    """Keeps snapshots within their share of the time."""

    def __init__(self, reporter: Reporter) -> None:
        self.due_at = math.inf  # no step that ends before this needs to call `after_step`
        self._reporter = reporter
        self._dues: dict[int, _Due] = {}
        self._cost = math.inf  # of the latest, in seconds
        self._paid_at = -math.inf  # when all the time spent so far is within its share

    def add(self, runner: EnvRunner) -> None:
        if runner.state:
            self._dues[runner.index], self.due_at = _Due(runner), 0.0

    def remove(self, env: int) -> None:
        self._dues.pop(env, None)

    @contextlib.contextmanager
    def around_call(self, runner: EnvRunner, always: bool) -> Iterator[None]:
        """A trainer may call at every step, so other state than the attributes waits for its share of time."""
        before = runner.state.save(ATTRIBUTE)
        yield
        if runner.index not in self._dues:  # the call may have given it something to keep
            self.add(runner)
        affordable = runner.state and runner.adapter.altered and perf_counter() >= self._paid_at - _CREDIT
        if always or affordable or runner.state.save(ATTRIBUTE) != before:
            self.take([runner])

    def after_reset(self, runner: EnvRunner) -> None:
        """An env's own state, such as its place in a list of tasks, mostly changes there."""
        if perf_counter() >= self._paid_at - _CREDIT:
            self.take([runner])

    def after_step(self, env_ids: Iterable[int]) -> None:
        now = perf_counter()
        runners = []
        for due in filter(None, map(self._dues.get, env_ids)):
            if due.runner.steps >= due.step or now >= due.time:
                runners.append(due.runner)
                due.step = 2 * due.runner.steps if now < due.time and due.step < math.inf else math.inf
                due.time = now + _EVERY
        if runners or not self._dues:  # which also moves `due_at` on
            with contextlib.suppress(SimulatorExited):  # its next step will show that
                self.take(runners)

    def take_last(self, runner: EnvRunner) -> None:
        """Of an env that is about to be replaced, so that its successor draws on from where it has stopped."""
        with contextlib.suppress(SimulatorExited):
            self.take([runner])
            if not runner.is_for_task:
                self._reporter.send_aside(Snapshots({runner.index: runner.state.save_globals()}, {}))

    def take(self, runners: Iterable[EnvRunner]) -> None:
        """Whatever it costs. This also reports what could not be saved or loaded."""
        began = perf_counter()
        parts = {}
        problems = {}
        for runner in runners:
            self._reporter.enter(self._reporter.phase, runner.index)
            if runner.state and not runner.is_for_task:
                parts[runner.index] = runner.task_attributes.left_out_of(runner.state.save())
            problems.update(runner.take_problems())
        saved, sending = perf_counter(), thread_time()  # a wait for the trainer is not its cost
        if parts or problems:
            self._reporter.send_aside(Snapshots(parts, problems))
        spent = saved - began + thread_time() - sending
        # Nor is one stall of the machine, which would otherwise leave a long gap.
        self._cost = min(spent, 4 * max(self._cost, 0.005))
        self._paid_at = max(self._paid_at, began) + self._cost / _SHARE
        times = [due.time if due.step == math.inf else 0.0 for due in self._dues.values()]
        self.due_at = max(min(times, default=math.inf), self._paid_at - _CREDIT)
