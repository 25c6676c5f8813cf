"""The small read-only records that a pool hands out."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict


@dataclass(frozen=True)
class EnvContext:
    """What a factory with a parameter named `ctx` learns about the env that it builds.

    Attributes:
        index: The env's number in its pool.
        seed: `make`'s seed plus `index`, or from entropy. It is different after each restart, unless
            the episode is replayed.
        port: A free TCP port, new at each launch.
        restarts: How often this env has been rebuilt or recycled.
        log_dir: The pool's log folder, if it has one.
        run: The id of the pool's run, as in its events. It keeps apart the files of pools that share a folder.
    """

    index: int
    seed: int
    port: int
    restarts: int
    log_dir: Path | None
    run: str | None = None


@dataclass(frozen=True)
class WorkerStatus:
    """One worker process.

    Attributes:
        index: The worker's number.
        pid: Its process id, or `None` between two launches.
        host: The machine that it runs on.
        env_ids: The envs that it hosts.
        memory: Bytes for its whole process tree.
        restarts: How often it, or one of its envs, has been restarted after a failure.
    """

    index: int
    pid: int | None
    host: str
    env_ids: tuple[int, ...]
    memory: int
    restarts: int


@dataclass(frozen=True)
class Event:
    """A failure or a recycling.

    Attributes:
        time: Seconds since the epoch.
        kind: "exception", "exit", "simulator_exit", "timeout", "memory", "lost" or "recycle".
        worker: The index of the worker concerned.
        env_ids: All the envs that were replaced.
        message: What happened, in one sentence.
        exit_code: Of the process that ended; negative for a signal.
        traceback: The env's traceback, or the Python stack of a hang or crash.
        log_tail: The worker's last lines of output.
        run: An id that all events of one pool share.
        seed: The last seed that the env at fault was given, or `None` where that is unknown.
        episode: The episodes that it had finished since it last began anew, likewise.
        step: The steps that it had finished since then, likewise.
        resumed: Those of `env_ids` whose episodes were replayed, and went on.
        crash_file: The path of a file for `vecenv.replay`, if the pool has a `log_dir`.
        not_resumed: Why the others of `env_ids` were not resumed.
    """

    time: float
    kind: str
    worker: int
    env_ids: tuple[int, ...]
    message: str
    exit_code: int | None = None
    traceback: str | None = None
    log_tail: str = ""
    run: str | None = None
    seed: int | None = None
    episode: int | None = None
    step: int | None = None
    resumed: tuple[int, ...] = ()
    crash_file: str | None = None
    not_resumed: str | None = None


class StepTime(TypedDict):
    """Percentiles of the seconds that one env's recent steps took. `None` before the first step."""

    p50: float | None
    p90: float | None
    p99: float | None


class Stats(TypedDict):
    """What `stats()` returns.

    Attributes:
        steps: Env steps sent.
        seconds: Since the first reset.
        steps_per_second: The one over the other.
        episodes: Episodes that the envs ended. Those that a failure truncated are left out.
        recent_returns: The total rewards of the last 100 of them.
        recent_lengths: Their lengths.
        restarts: After failures.
        recycles: Planned replacements.
        step_time: How long steps take inside the workers.
        resumed: How often an env went on with its episode after a failure.
    """

    steps: int
    seconds: float
    steps_per_second: float
    episodes: int
    recent_returns: list[float]
    recent_lengths: list[int]
    restarts: int
    recycles: int
    step_time: StepTime
    resumed: int
