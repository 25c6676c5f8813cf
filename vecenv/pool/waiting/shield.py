"""Running the pool's bookkeeping where no interrupt can land in it.

Python runs signal handlers in the main thread alone. So whatever cannot be done in one statement runs in
a helper thread, while the caller waits. If a handler raises in that wait, the work goes on to its end, and
the pool's next use waits for it. The caller's handlers and signal mask are never touched.
"""

from __future__ import annotations

import _thread
import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")
_LINGER = 0.05  # seconds that the helper waits for another job before it ends


class _Job:
    """One call that the helper makes for the caller."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self.result: Any = None
        self.error: BaseException | None = None
        self._function = function
        self._arguments = arguments
        self._claims: dict[str, int] = {}
        self.ran = self._finished = False
        self._lock = threading.Lock()
        self._lock.acquire()

    def claim(self) -> bool:
        """The first thread to ask gets the job: to run it or, after an interrupt, to call it off."""
        me = threading.get_ident()
        return self._claims.setdefault("thread", me) == me

    def run(self) -> None:
        if self.claim():
            try:
                self.result = self._function(*self._arguments)
            except BaseException as error:
                self.error = error
            self.ran = True
            self.finish()

    def finish(self) -> None:
        if not self._finished:
            self._finished = True
            self._lock.release()

    def wait(self) -> None:
        """A signal handler that uses the pool may wait too, in the middle of this."""
        if not self._finished:
            self._lock.acquire()
            self._lock.release()


class _Helper:
    """A thread that is there only while jobs keep coming."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._listening = False

    def start(self, job: _Job) -> None:
        self._jobs.put(job)
        if not self._listening:
            try:
                # Not a threading.Thread, whose start has locks that an interrupt can leave held.
                _thread.start_new_thread(self._serve, ())
            except RuntimeError as error:
                if "new thread" not in str(error):
                    raise
                job.run()  # having no more threads must not end the run

    def _serve(self) -> None:
        while not self._jobs.empty():
            with contextlib.suppress(queue.Empty):
                while True:
                    self._listening = True
                    self._jobs.get(timeout=_LINGER).run()
            self._listening = False


class Shield:
    """Runs functions to their end, whatever interrupts the caller."""

    def __init__(self, afterwards: Callable[[], None], repair: Callable[[], None] | None = None) -> None:
        """`afterwards` runs in the caller's thread, after each job.

        With `repair`, so do the jobs themselves, and it is called after one that did not get through.
        """
        self._afterwards = afterwards
        self._repair = repair
        self.forget()

    def forget(self) -> None:
        """Also in a fork, which has none of the helper's work."""
        self.job: _Job | None = None  # between uses of the pool, one that an interrupt has left behind
        self._helper = _Helper()

    def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        self.settle()
        job = self.job = _Job(function, arguments)
        if self._repair is None and threading.get_ident() == threading.main_thread().ident:
            self._helper.start(job)
            job.wait()
            if not job.ran:  # a signal handler has used the pool, and so called it off
                return self.run(function, *arguments)
        else:
            job.result = function(*arguments)
        self.job = None
        self._afterwards()
        if job.error is not None:
            raise job.error
        return job.result

    def settle(self) -> None:
        if (job := self.job) is not None:
            if job.claim():
                job.finish()
            job.wait()
            if self._repair is not None:
                self._repair()
            self.job = None
