"""What one run's logs come to: how it ended, its failures by cause, and which workers grew."""

from __future__ import annotations

import itertools
import re
import socket
import time
from typing import Any

import psutil

from vecenv.cli.logs import EventLine, Run, Sample, Start
from vecenv.cli.screen import Report

_MUCH_GROWTH = 16 << 20  # and a tenth of the worker's size after its first reset
_SILENCE = 120.0  # seconds, after which a run on another machine may have ended
_CLOCK_SLACK = 5.0
# The parts of a message that are not its cause: who failed and in what, and what came of it.
_WHO = re.compile(r"^(Envs? .*?|A spare) \(worker \d+\) (failed [^:]*|is being recycled): ")
_AFTERMATH = re.compile(r"\. (That was a retry|The env's code has changed since)\b.*", re.DOTALL)
_FIGURE = re.compile(r"(?<![^\s(\[/=])[^\s\d(\[/=]*\d[\w.,:+-]*( [KMG]iB| B\b)?")
_FRAME = re.compile(r'^  File ".*", line \d+, in .*', re.MULTILINE)


def summarize(run: Run) -> Report:
    start, end, last = run.start, run.end, run.samples[-1] if run.samples else None
    ending, began, latest = _ending(run), min(run.times()), max(run.times())
    seconds = (max(time.time(), latest) if ending == "running" else latest) - began
    about = start.model_dump() if start else {}
    recycles = [event for event in run.events if event.kind == "recycle"]
    return {
        "run": run.name,
        **{key: about.get(key) for key in Start.model_fields if key not in ("line", "time")},
        "began": began,
        "last_heard": latest,
        "seconds": seconds,
        "ending": ending,
        "error": end and end.error,
        "traceback": end and end.traceback,
        "steps": last and last.steps,
        "seconds_lost": last and sum(last.lost.values(), 0.0),
        "seconds_lost_by_kind": last and last.lost,
        "failures": by_cause([event for event in run.events if event.kind != "recycle"]),
        "recycles": by_cause(recycles),
        "workers": _workers(run.samples),
        "samples": _samples(run.samples),
    }


def _ending(run: Run) -> str:
    if run.end is not None:
        return run.end.ending
    if run.start is None:
        return "unknown"
    if run.start.host != socket.gethostname():
        return "running" if time.time() < max(run.times()) + _SILENCE else "unknown"
    return "running" if _is_alive(run.start) else "killed"


def _is_alive(start: Start) -> bool:
    """A process that has the trainer's number, but is younger than the run, is another."""
    try:
        process = psutil.Process(start.pid)
        return process.status() != psutil.STATUS_ZOMBIE and process.create_time() < start.time + _CLOCK_SLACK
    except (psutil.Error, OverflowError):
        return False


def by_cause(events: list[EventLine]) -> list[Report]:
    """The commonest first. Events have one cause if they differ only in their figures, such as pids and sizes."""
    groups: dict[Any, list[EventLine]] = {}
    for event in events:
        frames = _FRAME.findall(event.traceback or "") if event.kind == "exception" else []
        key = event.kind, event.exit_code, _FIGURE.sub("#", _cause(event)), *frames[-1:]
        groups.setdefault(key, []).append(event)
    return [_group(group) for group in sorted(groups.values(), key=len, reverse=True)]


def _cause(event: EventLine) -> str:
    return _AFTERMATH.sub("", _WHO.sub("", event.message))


def _group(events: list[EventLine]) -> Report:
    example = next((event for event in events if event.traceback), events[0])
    own = {
        "time",
        "worker",
        "env_ids",
        "message",
        "seed",
        "episode",
        "step",
        "resumed",
        "crash_file",
        "not_resumed",
    }
    return {
        "kind": example.kind,
        "cause": _cause(example),
        "count": len(events),
        **example.model_dump(include={"exit_code", "traceback", "log_tail"}),
        "events": [event.model_dump(include=own) for event in events],
    }


def _workers(samples: list[Sample]) -> list[Report]:
    readings = (list(zip(sample.memory, sample.growth)) for sample in samples)
    workers = []
    for index, own in enumerate(itertools.zip_longest(*readings, fillvalue=(0, 0))):
        size, growth = max(own, key=lambda reading: reading[1])
        grew = growth >= max(_MUCH_GROWTH, (size - growth) / 10)
        workers.append({"index": index, "peak_memory": max(own)[0], "growth": growth, "grew": grew})
    return workers


def _samples(samples: list[Sample]) -> list[Report]:
    """Each has the rate since the one before it."""
    rows = []
    for before, sample in zip([None, *samples], samples):
        passed = sample.time - before.time if before else 0.0
        rate = (sample.steps - before.steps) / passed if before and passed > 0 else None
        own = sample.model_dump(include={"time", "steps", "memory", "trainer_memory", "available"})
        rows.append({**own, "steps_per_second": rate})
    return rows
