"""What a `log_dir` holds, and one run's part of it. Several pools may use one folder at a time."""

from __future__ import annotations

import contextlib
import secrets
from pathlib import Path
from typing import Any

EVENTS, EVENTS_FORMAT = "events.jsonl", 1
RUNS, RUN_FORMAT = "runs", 1  # a folder with a `<run>.jsonl` for each
CRASHES = "crashes"  # a folder with a `<run>-<env>-<n>.npz` for each failure


class LogFolder:
    """One run's files in a `log_dir`. Without one, it has no path."""

    def __init__(self, given: Any) -> None:
        """`given` is a path, or `None` for a run that keeps no logs."""
        self.run = secrets.token_hex(6)
        self.path: Path | None = None
        self.worker_log = f"worker-{{}}.{self.run}.log"
        self._held = contextlib.ExitStack()
        if given is None:
            return
        self.path = Path(given).expanduser()
        try:
            self.path = self.path.absolute()
            (self.path / RUNS).mkdir(parents=True, exist_ok=True)
            (self.path / EVENTS).touch()
        except OSError as error:
            raise ValueError(f"log_dir {str(self.path)!r} cannot be written: {error.strerror}") from None
        self._claim_plain_names(self.path / RUNS / ".lock")

    def _claim_plain_names(self, path: Path) -> None:
        """They go to one open pool at a time, and to none on a file system without locks."""
        from filelock import FileLock

        with contextlib.suppress(OSError, NotImplementedError):
            self._held.enter_context(FileLock(path, timeout=0, thread_local=False))
            self.worker_log = "worker-{}.log"

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._held.close()
