"""Reading a `log_dir`, which may be in use, cut off, or written by another version."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter

from vecenv.log_folder import EVENTS, EVENTS_FORMAT, RUN_FORMAT, RUNS

Time = Annotated[float, Field(ge=0, lt=1e10)]
Count = Annotated[int, Field(ge=0, lt=1 << 63)]
# After a line that was cut off, the next writer begins in the same line. Inside a string these quotes are escaped.
_LINE_START = re.compile(r'(?=\{"format": )')


class EventLine(BaseModel):
    """A line of `events.jsonl`."""

    time: Time
    kind: str
    worker: int
    env_ids: list[int]
    message: str
    exit_code: int | None = None
    traceback: str | None = None
    log_tail: str = ""
    run: str | None = None
    seed: int | None = None
    episode: int | None = None
    step: int | None = None
    resumed: list[int] = []
    crash_file: str | None = None
    not_resumed: str | None = None


class Start(BaseModel):
    """The first line of a run's record."""

    line: Literal["start"]
    time: Time
    version: str
    env: str
    num_envs: int
    seed: int | None
    host: str
    pid: Annotated[int, Field(gt=0, lt=1 << 32)]
    rank: str | None
    worker_logs: str | None


class Sample(BaseModel):
    """A line of a run's record, with its steps and memory so far."""

    line: Literal["sample"]
    time: Time
    steps: Count
    lost: dict[str, Time]
    memory: list[Count]
    growth: list[Count]
    trainer_memory: Count
    available: int


class End(BaseModel):
    """The last line of a run's record."""

    line: Literal["end"]
    time: Time
    ending: Literal["closed", "interrupted", "error"]
    error: str | None = None
    traceback: str | None = None


_EVENT: TypeAdapter[Any] = TypeAdapter(EventLine)
_RUN_LINE: TypeAdapter[Any] = TypeAdapter(Annotated[Start | Sample | End, Field(discriminator="line")])


@dataclass
class Run:
    """All that a log folder has on one run."""

    name: str | None  # None for the events of versions that gave runs no id
    start: Start | None = None
    end: End | None = None
    samples: list[Sample] = field(default_factory=list)
    events: list[EventLine] = field(default_factory=list)

    def times(self) -> list[float]:
        return [line.time for line in (self.start, self.end, *self.samples, *self.events) if line is not None]


class Logs:
    """A folder's runs, oldest first, and a sentence for each thing in it that could not be used."""

    def __init__(self, folder: Path) -> None:
        records = sorted(folder.glob(f"{RUNS}/*.jsonl"))
        if not records and not (folder / EVENTS).is_file():
            raise ValueError(_why_no_logs(folder))
        self.skipped: list[str] = []
        self._folder = folder
        runs: dict[str | None, Run] = {path.stem: self._read_run(path) for path in records}
        if (folder / EVENTS).is_file():
            for event in self._lines(folder / EVENTS, EVENTS_FORMAT, _EVENT):
                runs.setdefault(event.run, Run(event.run)).events.append(event)
        self.runs = sorted((run for run in runs.values() if run.times()), key=lambda run: min(run.times()))

    def _read_run(self, path: Path) -> Run:
        run = Run(path.stem)
        for line in self._lines(path, RUN_FORMAT, _RUN_LINE):
            if isinstance(line, Start):
                run.start = line
            elif isinstance(line, End):
                run.end = line
            else:
                run.samples.append(line)
        return run

    def _lines(self, path: Path, known_format: int, kind: TypeAdapter[Any]) -> Iterator[Any]:
        problems = Counter[str]()
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            for piece in (piece for line in file for piece in _LINE_START.split(line) if piece.strip()):
                try:
                    found = json.loads(piece)
                    if found["format"] > known_format:
                        problems["written by a newer vecenv"] += 1
                    else:
                        yield kind.validate_python(found)
                except (ValueError, LookupError, TypeError, RecursionError):
                    problems["cut off, damaged, or not in UTF-8"] += 1
        for problem, count in problems.items():
            lines = "1 line" if count == 1 else f"{count:,} lines"
            self.skipped.append(f"Skipped {lines} of {path.relative_to(self._folder)}: {problem}.")


def _why_no_logs(folder: Path) -> str:
    if not folder.is_dir():
        return f"{str(folder)!r} is not a folder. Give the one that was passed as log_dir."
    text = f"{str(folder)!r} has no {EVENTS}, so it is no pool's log_dir."
    below = sorted(str(path.parent) for depth in ("*", "*/*") for path in folder.glob(f"{depth}/{EVENTS}"))
    return f"{text} These are: {', '.join(below[:10])}" if below else text
