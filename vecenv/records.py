"""The small read-only records that a pool hands out."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class EnvContext:
    """What a factory with a parameter named `ctx` learns about the env that it builds."""

    index: int
    seed: int
    port: int
    restarts: int
    log_dir: Path | None


@dataclass(frozen=True)
class WorkerStatus:
    """One worker. `memory` is bytes for its whole process tree; `pid` is `None` between launches."""

    index: int
    pid: int | None
    host: str
    env_ids: tuple[int, ...]
    memory: int
    restarts: int


@dataclass(frozen=True)
class Event:
    """A failure or a recycling. `time` is seconds since the epoch."""

    time: float
    kind: str
    worker: int
    env_ids: tuple[int, ...]
    message: str
    exit_code: int | None = None
    traceback: str | None = None
    log_tail: str = ""
