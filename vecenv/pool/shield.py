"""Running the pool's bookkeeping where no interrupt can land in it.

Python runs signal handlers in the main thread alone. So whatever cannot be done in one assignment
runs in a thread of its own, while the caller waits. If a handler raises in that wait, the work goes on to
its end, and the pool's next use waits for it. The caller's handlers and signal mask are never touched.
"""

from __future__ import annotations

import _thread
import threading
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


class _Job:
    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self.result: Any = None
        self.error: BaseException | None = None
        self._function, self._arguments = function, arguments
        self._claims: dict[str, int] = {}
        self._finished = False
        self._lock = threading.Lock()
        self._lock.acquire()

    def _claim(self) -> bool:
        """The first thread to ask gets the job: to run it or, after an interrupt, to call it off."""
        return self._claims.setdefault("thread", threading.get_ident()) == threading.get_ident()

    def start(self) -> None:
        if threading.get_ident() == threading.main_thread().ident:
            try:
                # Not a threading.Thread, whose start has locks that an interrupt can leave held.
                _thread.start_new_thread(self._run, ())
                return
            except RuntimeError as error:
                if "new thread" not in str(error):  # having no more threads must not end the run
                    raise
        self._run()

    def _run(self) -> None:
        if self._claim():
            try:
                self.result = self._function(*self._arguments)
            except BaseException as error:
                self.error = error
            self._finished = True
            self._lock.release()

    def wait(self) -> None:
        if not self._finished:
            self._lock.acquire()

    def wait_or_call_off(self) -> None:
        if not self._claim():
            self.wait()


class Shield:
    def __init__(self, afterwards: Callable[[], None], repair: Callable[[], None] | None = None) -> None:
        """`afterwards` runs in the caller's thread, after each job.

        With `repair`, so do the jobs themselves, and it is called after one that did not get through.
        """
        self.job: _Job | None = None  # between uses of the pool, one that an interrupt has left behind
        self._afterwards, self._repair = afterwards, repair

    def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        self.settle()
        job = self.job = _Job(function, arguments)
        if self._repair is not None:
            job.result = function(*arguments)
        else:
            job.start()
            job.wait()
        self.job = None
        self._afterwards()
        if job.error is not None:
            raise job.error
        return job.result

    def settle(self) -> None:
        if self.job is not None:
            self.job.wait_or_call_off()
            if self._repair is not None:
                self._repair()
            self.job = None
