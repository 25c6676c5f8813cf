"""One event loop for a worker's async envs.

Each command runs the worker's usual code in a greenlet of its own. Where an env awaits, the greenlet stops, and it
goes on once the env's coroutine has ended. All of it is in one thread, so each env keeps its global generators.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import traceback
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from greenlet import getcurrent, greenlet

from vecenv.adapters.row_writer import RowWriter
from vecenv.errors import TimedOut
from vecenv.options import Timeouts
from vecenv.transport.heartbeat import COMMANDS, DEADLINE_OF
from vecenv.transport.messages import Phase
from vecenv.worker.reporter import Reporter
from vecenv.worker.runner import EnvRunner
from vecenv.worker.starts import StartBudget

_TICK = 0.05  # seconds
_LONGEST_TICK = 0.25  # a longer gap is a stop, or an env that blocks, and no fault of those that wait
_runner: contextvars.ContextVar[EnvRunner] = contextvars.ContextVar("runner")


@dataclass(eq=False)
class _Job:
    """The state of a command, which all greenlets that work on it share."""

    state: list[Any] = field(default_factory=list)  # while none of them runs


@dataclass(eq=False)
class _Sleeper:
    """A greenlet that waits for something."""

    which: greenlet = field(default_factory=getcurrent)
    is_woken: bool = False


@dataclass(eq=False)
class _Wait:
    """An env's call that is under way."""

    runner: EnvRunner
    seconds_left: float
    sleeper: _Sleeper


class _Slices(Coroutine[Any, Any, Any]):
    """A coroutine of an env's. Each stretch between two awaits runs as a call of that env."""

    def __init__(self, inner: Any, run: Callable[..., Any]) -> None:
        self._inner = inner
        self._run = run

    def send(self, value: Any) -> Any:
        return self._run(self._inner.send, value)

    def throw(self, *error: Any) -> Any:
        return self._run(self._inner.throw, *error)

    def close(self) -> None:
        self._inner.close()

    def __await__(self) -> Any:
        return self._inner.__await__()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


class Awaiter:
    """It also enforces the deadlines of calls that await. The supervisor only sees an env that blocks the loop."""

    def __init__(
        self, reporter: Reporter, writer: RowWriter, budget: StartBudget, timeouts: Timeouts
    ) -> None:
        self._reporter = reporter
        self._parts: tuple[Any, ...] = reporter, writer, budget
        self._timeouts = timeouts
        self._loop = asyncio.SelectorEventLoop()
        self._loop.set_task_factory(self._make_task)
        self._root = _Job()  # of whoever runs the loop
        self._jobs: dict[greenlet, _Job] = {}
        self._ready: deque[greenlet] = deque()
        self._waits: dict[asyncio.Task[Any], _Wait] = {}
        self._phases: dict[EnvRunner, Phase] = {}  # of those calls
        self._ticked_at = perf_counter()
        self._is_readable = False

    # Commands

    def spawn(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Run a command until it first waits."""
        self._start(_Job(), function, arguments)

    def each(self, function: Callable[[Any], Any], items: Iterable[Any]) -> None:
        """As parts of the current command, which wait at the same time."""
        todo = list(items)
        left = [len(todo)]
        sleeper = _Sleeper()

        def run_one(item: Any) -> None:
            try:
                function(item)
            finally:
                left[0] -= 1
                if not left[0]:
                    self._wake(sleeper)

        for item in todo:
            self._start(self._current_job(), run_one, (item,))
        if todo:
            self._sleep(sleeper)

    def _start(self, job: _Job, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        def run() -> None:
            self._take_up(job)
            try:
                function(*arguments)
            finally:
                self._put_aside(self._jobs.pop(getcurrent()))

        child = greenlet(run)
        self._jobs[child] = job
        own = self._current_job()
        self._put_aside(own)
        try:
            child.switch()
        finally:
            self._take_up(own)

    def _put_aside(self, job: _Job) -> None:
        job.state = [part.put_aside() for part in self._parts]

    def _take_up(self, job: _Job) -> None:
        for part, state in zip(self._parts, job.state):
            part.take_up(state)

    def _current_job(self) -> _Job:
        return self._jobs.get(getcurrent(), self._root)

    def _wake(self, sleeper: _Sleeper) -> None:
        sleeper.is_woken = True
        if sleeper.which in self._jobs:
            self._ready.append(sleeper.which)
        if self._loop.is_running():
            self._loop.stop()

    def _sleep(self, sleeper: _Sleeper) -> None:
        job = self._current_job()
        self._put_aside(job)
        try:
            if sleeper.which in self._jobs and sleeper.which.parent is not None:
                sleeper.which.parent.switch()
            while not sleeper.is_woken:
                self._turn(_TICK, None)
        finally:
            self._take_up(job)

    # The envs' coroutines

    def wait(self, runner: EnvRunner, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """Its result. An env's own async code gets the coroutine itself, to await."""
        if self._loop.is_running():
            return coroutine
        phase = self._reporter.phase
        name = DEADLINE_OF[phase]
        limit = getattr(self._timeouts, name) if self._reporter.own_process else None
        _runner.set(runner)
        task = self._loop.create_task(coroutine)
        if not self._waits:
            self._ticked_at = perf_counter()
        sleeper = _Sleeper()
        self._waits[task] = _Wait(runner, limit or float("inf"), sleeper)
        self._phases[runner] = phase
        task.add_done_callback(self._end_wait)
        self._reporter.leave(runner.index)
        self._sleep(sleeper)
        self._reporter.enter(phase, runner.index)
        runner.enter()
        if not task.done():
            stack = _stack_of(coroutine)
            task.cancel()
            raise TimedOut(f"it passed its {name} timeout of {limit:g} s", stack)
        if task.cancelled():
            raise RuntimeError("its coroutine was cancelled")
        return task.result()

    def _end_wait(self, task: asyncio.Task[Any]) -> None:
        wait = self._waits.pop(task, None)
        if wait is not None:
            self._phases.pop(wait.runner, None)
            self._wake(wait.sleeper)

    def _make_task(
        self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any
    ) -> asyncio.Task[Any]:
        """The tasks that an env starts are its own too."""
        runner = _runner.get(None)
        if runner is None:
            return asyncio.Task(coroutine, loop=loop, **options)

        def run(method: Callable[..., Any], *arguments: Any) -> Any:
            self._reporter.heartbeat[COMMANDS] += 1
            self._reporter.enter(self._phases.get(runner, Phase.CALL), runner.index)
            try:
                return runner.run_slice(method, *arguments)
            finally:
                self._reporter.enter(Phase.IDLE)

        return asyncio.Task(_Slices(coroutine, run), loop=loop, **options)

    # The loop

    def turn(self, seconds: float = _TICK, fd: int | None = None) -> bool:
        """Run until some commands have got on, or `fd` is readable, or time is up. Returns whether it is readable."""
        self._put_aside(self._root)
        try:
            return self._turn(seconds, fd)
        finally:
            self._take_up(self._root)

    def _turn(self, seconds: float, fd: int | None) -> bool:
        self._reporter.heartbeat[COMMANDS] += 1
        self._is_readable = False
        if not self._ready:
            self._run_loop(min(seconds, _TICK), fd)
        if perf_counter() >= self._ticked_at + _TICK:
            self._tick()
        for _ in range(len(self._ready)):
            job = self._ready.popleft()
            job.parent = getcurrent()
            job.switch()
        return self._is_readable

    def _run_loop(self, seconds: float, fd: int | None) -> None:
        loop = self._loop
        timer = loop.call_later(seconds, loop.stop)
        if fd is not None:
            loop.add_reader(fd, self._note_readable)
        # With num_workers=0 the caller may be in a loop of its own, as in a notebook.
        callers = asyncio._get_running_loop()
        asyncio._set_running_loop(None)
        try:
            loop.run_forever()
        finally:
            asyncio._set_running_loop(callers)
            timer.cancel()
            if fd is not None:
                loop.remove_reader(fd)

    def _note_readable(self) -> None:
        self._is_readable = True
        self._loop.stop()

    def _tick(self) -> None:
        now = perf_counter()
        elapsed = min(now - self._ticked_at, _LONGEST_TICK)
        self._ticked_at = now
        for task, wait in list(self._waits.items()):
            if wait.seconds_left <= 0:  # since the tick before, in which it may only just have begun
                self._end_wait(task)
            wait.seconds_left -= elapsed

    def finish(self) -> None:
        """Wait for every command."""
        while self._jobs:
            self.turn()

    def close(self) -> None:
        """The envs are closed, so tasks that they have left get one turn in which to end."""
        for task in asyncio.all_tasks(self._loop):
            task.cancel()
        with contextlib.closing(self._loop):
            self._run_loop(0, None)


def _stack_of(coroutine: Any) -> str:
    """Where it waits."""
    frames = []
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        frames.append((frame, frame.f_lineno))
        coroutine = coroutine.cr_await
    return "".join(
        ["Stack (most recent call last):\n", *traceback.StackSummary.extract(iter(frames)).format()]
    )
