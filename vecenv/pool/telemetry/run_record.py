"""A run's file in `log_dir`, for `vecenv report`: its start, samples of its steps and memory, and its end."""

from __future__ import annotations

import itertools
import json
import math
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from vecenv.data.text import LINE_LIMIT, TRACEBACK_LIMIT, plain_text
from vecenv.errors import VecEnvError
from vecenv.log_folder import RUN_FORMAT, RUNS
from vecenv.pool.facts import Facts
from vecenv.pool.telemetry.downtime import Downtime
from vecenv.pool.telemetry.stats import Counters
from vecenv.system.trees import system
from vecenv.version import __version__

Line = dict[str, Any]
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.4, 10.0  # seconds; between them, a hundredth of the run so far
_FEWEST_SAMPLES, _MOST_SAMPLES, _MOST_READINGS = 64, 1024, 1 << 17  # a sample has a reading for each worker


class RunRecord:
    """Does nothing without a `log_dir`."""

    def __init__(self, facts: Facts, counters: Counters, warn: Callable[[str, str], None]) -> None:
        self._facts = facts
        self._counters = counters
        self._warn = warn
        settings = facts.settings
        folder = settings.log_folder
        self.downtime = None if folder.path is None else Downtime(facts.states, settings.inline)
        self._path = folder.path and folder.path / RUNS / f"{folder.run}.jsonl"
        self._start = {
            "line": "start",
            "time": time.time(),
            "version": __version__,
            "env": settings.title,
            "num_envs": settings.num_envs,
            "seed": settings.seed,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "rank": os.environ.get("RANK", os.environ.get("SLURM_PROCID")),
            "worker_logs": None if settings.inline else folder.worker_log.format("N"),
        }
        self._samples: list[Line] = []
        # Each worker's size, and its growth since its first reset.
        self._latest: dict[int, tuple[int, int]] = {}
        self._peak: dict[int, tuple[int, int]] = {}  # since the last sample
        self._began = self._due = time.perf_counter()
        self._damaged = False  # a write has failed
        self._unmended: Line | None = None  # the ending, if the pool is closed with no reset after an error
        self._earlier_error = id(_error_in_flight())  # the whole run may be inside an `except`
        self._write([self._start])

    def measured(self, worker: int, size: int, baseline: int | None) -> None:
        self._latest[worker] = reading = size, 0 if baseline is None else max(0, size - baseline)
        self._peak[worker] = max(reading, self._peak.get(worker, reading))

    def tick(self) -> None:
        if self._path is not None and (now := time.perf_counter()) >= self._due:
            self._due = now + min(max((now - self._began) / 100, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)
            self._sample()

    def raised(self, error: BaseException | None) -> None:
        """The pool's latest error; `None` once the caller has reset it."""
        if self._path is not None:
            self._unmended = _ending_of(error)

    def close(self) -> None:
        if self._path is not None:
            error = _error_in_flight()
            ending = _ending_of(None if id(error) == self._earlier_error else error)
            ending = ending or self._unmended or {"ending": "closed"}
            self._sample()
            self._write([{"line": "end", "time": time.time(), **ending}])

    def _sample(self) -> None:
        assert self.downtime is not None
        known = {**self._latest, **self._peak}
        workers = [] if self._facts.settings.inline else self._facts.workers
        readings = [known.get(worker.index, (0, 0)) for worker in workers]
        self._peak.clear()
        sample = {
            "line": "sample",
            "time": round(time.time(), 3),
            "steps": self._counters.steps - self._counters.inherited_steps,
            "lost": {kind: round(seconds, 3) for kind, seconds in self.downtime.seconds.items()},
            "memory": [size for size, _ in readings],
            "growth": [growth for _, growth in readings],
            "trainer_memory": system.resident(os.getpid()),
            "available": system.memory()[1],
        }
        self._samples.append(sample)
        most = min(max(_MOST_READINGS // max(1, len(workers)), _FEWEST_SAMPLES), _MOST_SAMPLES)
        if full := len(self._samples) >= most:
            self._samples = thin(self._samples, most // 2)
        if full or self._damaged:
            self._write([self._start, *self._samples], afresh=True)
        else:
            self._write([sample])

    def _write(self, lines: list[Line], afresh: bool = False) -> None:
        if self._path is None:
            return
        # A reader must never find the file half rewritten.
        path = self._path.with_suffix(".new") if afresh else self._path
        try:
            with path.open("w" if afresh else "a", encoding="utf-8") as file:
                file.writelines(json.dumps({"format": RUN_FORMAT, **line}) + "\n" for line in lines)
            if afresh:
                path.replace(self._path)
            self._damaged = False
        except OSError as error:  # a full disk must not end the run
            self._damaged = True
            self._warn(f"Could not write to {self._path}: {error}", "the run's record")


def thin(samples: list[Line], count: int) -> list[Line]:
    """At most `count`. The first and the latest stay, and the others are merged over equal spans of time."""
    kept = count // 4
    first = samples[0]
    older = samples[1:-kept]
    latest = samples[-kept:]
    spans = count - kept - 1
    # A power of two, so that each span is made of whole spans of the last time.
    width = 2 ** math.ceil(math.log2(max((older[-1]["time"] - first["time"]) / (spans - 1), 1e-3)))
    merged: dict[int, list[Line]] = {}
    span = 0
    for sample in older:  # the clock may have been set back
        span = min(max(span, int((sample["time"] - first["time"]) / width)), spans - 1)
        merged.setdefault(span, []).append(sample)
    return [first, *map(_merge, merged.values()), *latest]


def _merge(samples: list[Line]) -> Line:
    """The counts of the last, with the worst memory of any."""
    merged = dict(samples[-1])
    for key in ("memory", "growth"):
        merged[key] = list(map(max, itertools.zip_longest(*(one[key] for one in samples), fillvalue=0)))
    merged["trainer_memory"] = max(sample["trainer_memory"] for sample in samples)
    merged["available"] = min(sample["available"] for sample in samples)
    return merged


def _error_in_flight() -> BaseException | None:
    """The exception that is being handled or, at the interpreter's exit, the one that ended the script."""
    exiting = not threading.main_thread().is_alive() and not hasattr(sys, "ps1")
    return sys.exc_info()[1] or (getattr(sys, "last_value", None) if exiting else None)


def _ending_of(error: BaseException | None) -> Line | None:
    """Text alone: an exception would keep its frames, and so the pool, alive. `None` for an orderly end."""
    if (
        error is None
        or isinstance(error, GeneratorExit)
        or (isinstance(error, SystemExit) and not error.code)
    ):
        return None
    if isinstance(error, KeyboardInterrupt):
        return {"ending": "interrupted"}
    described = traceback.TracebackException.from_exception(error)
    chain = not isinstance(error, VecEnvError)  # whose message has the env's traceback already
    summary = ": ".join([type(error).__name__, *str(described).splitlines()[:1]])
    return {
        "ending": "error",
        "error": plain_text(summary, LINE_LIMIT),
        "traceback": plain_text("".join(described.format(chain=chain)), TRACEBACK_LIMIT),
    }
