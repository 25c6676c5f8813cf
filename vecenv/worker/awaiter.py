"""One event loop for a worker's async envs.

Each command runs the worker's usual code in a greenlet of its own. Where an env awaits, the greenlet stops, and it
goes on once the env's coroutine has ended. All of it is in one thread, so each env keeps its global generators.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import math
import traceback
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from greenlet import getcurrent, greenlet

from vecenv.adapters.row_writer import RowWriter
from vecenv.errors import TimedOut
from vecenv.transport.heartbeat import COMMANDS, DEADLINE_OF, PHASE
from vecenv.transport.messages import Phase, Setup
from vecenv.worker.reporter import Reporter
from vecenv.worker.runner import EnvRunner
from vecenv.worker.starts import StartBudget

_CALL = int(Phase.CALL)
_AT_A_TIME = 16  # commands
_TICK = 0.05  # seconds
_LONGEST_TICK = 0.25  # a longer gap is a stop, or an env that blocks, and no fault of those that wait
_runner: contextvars.ContextVar[EnvRunner] = contextvars.ContextVar("runner")


class _Command:
    """The state of a command while it does not run. All greenlets that work on the command share it."""

    state: tuple[Any, ...] | None = None


@dataclass(eq=False, slots=True)
class _Sleeper:
    """A greenlet that waits for something."""

    which: greenlet
    is_woken: bool = False
    # For an env's call:
    runner: EnvRunner | None = None
    seconds_left: float = math.inf


class _Slices(Coroutine[Any, Any, Any]):
    """A coroutine of an env's. Each stretch between two awaits runs as a call of that env."""

    def __init__(self, inner: Any, runner: EnvRunner, run: Callable[..., Any]) -> None:
        self._inner = inner
        self._runner = runner
        self._run = run

    def send(self, value: Any) -> Any:
        return self._run(self._runner, self._inner.send, value)

    def throw(self, *error: Any) -> Any:
        return self._run(self._runner, self._inner.throw, *error)

    def close(self) -> None:
        self._inner.close()

    def __await__(self) -> Any:
        return self._inner.__await__()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


class Awaiter:
    """It also enforces the deadlines of calls that await. The supervisor only sees an env that blocks the loop."""

    def __init__(self, reporter: Reporter, writer: RowWriter, budget: StartBudget, setup: Setup) -> None:
        self.is_in_own_process = reporter.own_process
        self._reporter = reporter
        self._writer = writer
        self._budget = budget
        self._queues = setup.shared
        limits: dict[int, Any] = {phase: getattr(setup.timeouts, name) for phase, name in DEADLINE_OF.items()}
        self._limits = {phase: limit for phase, limit in limits.items() if limit and reporter.own_process}
        self._loop = asyncio.SelectorEventLoop()
        self._loop.set_task_factory(self._make_task)
        self._root = _Command()  # of whoever runs the loop
        self._jobs: dict[greenlet, _Command] = {}
        self._unused: list[greenlet] = []  # a new one takes longer than the rest of a step
        self._ready: deque[greenlet] = deque()
        self._waits: dict[asyncio.Task[Any], _Sleeper] = {}
        self._phases: dict[EnvRunner, int] = {}  # of those calls
        self._ticked_at = perf_counter()
        self._is_readable = False

    # Commands

    def spawn(self, function: Callable[..., Any], arguments: Iterable[tuple[Any, ...]]) -> None:
        """Run a command for each of these, until it first waits."""
        self._put_aside(self._root)
        try:
            for count, own in enumerate(arguments, 1):
                self._start(_Command(), function, own)
                if not count % _AT_A_TIME:  # so that these wait while the next are started
                    self._turn(0, None)
        finally:
            self._take_up(self._root)

    def each(self, function: Callable[[Any], Any], items: Iterable[Any]) -> None:
        """As parts of the current command, which wait at the same time."""
        todo = list(items)
        left = [len(todo)]
        sleeper = _Sleeper(getcurrent())

        def run_one(item: Any) -> None:
            try:
                function(item)
            finally:
                left[0] -= 1
                if not left[0]:
                    self._wake(sleeper)

        job = self._jobs.get(sleeper.which, self._root)
        self._put_aside(job)
        try:
            for item in todo:
                self._start(job, run_one, (item,))
        finally:
            self._take_up(job)
        if todo:
            self._sleep(sleeper)

    def _start(self, job: _Command, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        child = self._unused.pop() if self._unused else greenlet(self._serve)
        child.parent = getcurrent()
        self._jobs[child] = job
        child.switch(function, arguments)

    def _serve(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        me: Any = getcurrent()
        while True:
            self._take_up(self._jobs[me])
            try:
                function(*arguments)
            finally:
                self._put_aside(self._jobs.pop(me))
            if not self.is_in_own_process:  # the caller's next command may come from another thread
                return
            del function, arguments
            self._unused.append(me)
            function, arguments = me.parent.switch()

    def _put_aside(self, job: _Command, env: int = -1) -> None:
        job.state = self._reporter.put_aside(env), self._writer.put_aside(), self._budget.is_replaying
        self._budget.is_replaying = False

    def _take_up(self, job: _Command, env: int = -1) -> None:
        if job.state is not None:
            self._reporter.take_up(job.state[0], env)
            self._writer.take_up(job.state[1])
            self._budget.is_replaying = job.state[2]

    def _wake(self, sleeper: _Sleeper) -> None:
        sleeper.is_woken = True
        if sleeper.which in self._jobs:
            self._ready.append(sleeper.which)
        if self._loop.is_running():
            self._loop.stop()

    def _sleep(self, sleeper: _Sleeper, env: int = -1) -> None:
        job = self._jobs.get(sleeper.which, self._root)
        self._put_aside(job, env)
        try:
            if sleeper.which in self._jobs:
                sleeper.which.parent.switch()  # type: ignore[union-attr]
            while not sleeper.is_woken:
                self._turn(_TICK, None)
        finally:
            self._take_up(job, env)

    # The envs' coroutines

    def wait(self, runner: EnvRunner, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """Its result. An env's own async code gets the coroutine itself, to await."""
        if self._loop.is_running():
            return coroutine
        phase = self._phases[runner] = self._reporter.heartbeat[PHASE]
        _runner.set(runner)
        task = asyncio.Task(_Slices(coroutine, runner, self._run_slice), loop=self._loop)
        task.add_done_callback(self._end_wait)
        if not self._waits:
            self._ticked_at = perf_counter()
        sleeper = self._waits[task] = _Sleeper(getcurrent(), False, runner, self._limits.get(phase, math.inf))
        self._sleep(sleeper, runner.index)
        runner.enter()
        if not task.done():
            stack = _stack_of(coroutine)
            task.cancel()
            raise TimedOut(
                f"it passed its {DEADLINE_OF[Phase(phase)]} timeout of {self._limits[phase]:g} s", stack
            )
        if task.cancelled():
            raise RuntimeError("its coroutine was cancelled")
        return task.result()

    def _end_wait(self, task: asyncio.Task[Any]) -> None:
        sleeper = self._waits.pop(task, None)
        if sleeper is not None and sleeper.runner is not None:
            del self._phases[sleeper.runner]
            self._wake(sleeper)

    def _make_task(
        self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any
    ) -> asyncio.Task[Any]:
        """The tasks that an env starts are its own too."""
        runner = _runner.get(None)
        own = coroutine if runner is None else _Slices(coroutine, runner, self._run_slice)
        return asyncio.Task(own, loop=loop, **options)

    def _run_slice(self, runner: EnvRunner, method: Callable[..., Any], *arguments: Any) -> Any:
        reporter = self._reporter
        reporter.heartbeat[COMMANDS] += 1
        reporter.enter(self._phases.get(runner, _CALL), runner.index)
        try:
            return runner.run_slice(method, *arguments)
        finally:
            reporter.enter(0)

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
        count = len(self._ready)
        for left in reversed(range(count)):
            job = self._ready.popleft()
            job.parent = getcurrent()
            job.switch()
            # A wake-up for each commit would take the core from the next.
            if not left % _AT_A_TIME and self._queues is not None and self._queues.trainer_asleep[0]:
                self._queues.wake_trainer()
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
        self._unused.clear()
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
