"""Failures: how they are worded, and whether one more may be survived."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from vecenv.errors import EnvError, RestartLimitError, StartupError, VecEnvError
from vecenv.options import RestartPolicy
from vecenv.records import Event
from vecenv.transport.messages import Phase

_LONGEST_BACKOFF = 600.0
_ADVICE = {
    "exception": "Run with num_workers=0 to debug it in this process.",
    "exit": "Pass log_dir= to keep all of its output, or run with num_workers=0 under a debugger.",
    "simulator_exit": "Pass log_dir= to keep all of the simulator's output.",
    "timeout": "If the env is only slow, raise that deadline with timeouts=vecenv.Timeouts(...).",
    "memory": "Use fewer envs, raise the limit, or recycle workers with a soft_limit.",
    "lost": "Check what is ending the supervisor, or cutting off its machine.",
}


def name_envs(env_ids: Sequence[int]) -> str:
    if len(env_ids) == 1:
        return f"env {env_ids[0]}"
    shown = ", ".join(map(str, env_ids[:8]))
    return f"envs {shown}" + (f" and {len(env_ids) - 8} more" if len(env_ids) > 8 else "")


@dataclass(frozen=True)
class Failure:
    kind: str
    worker: int
    env_ids: tuple[int, ...]  # all that it takes down
    culprit: int | None
    phase: Phase
    reason: str
    exit_code: int | None = None
    traceback: str | None = None
    log_tail: str = ""

    @property
    def message(self) -> str:
        who = name_envs(self.env_ids if self.culprit is None else [self.culprit]).capitalize()
        return f"{who} (worker {self.worker}) failed {self.phase.words}: {self.reason}"

    @property
    def details(self) -> str:
        parts = [self.message, (self.traceback or "").rstrip()]
        if self.log_tail:
            parts.append(f"The worker's last output:\n{self.log_tail}")
        return "\n\n".join(filter(None, parts))

    def event(self) -> Event:
        rest = self.exit_code, self.traceback, self.log_tail
        return Event(time.time(), self.kind, self.worker, self.env_ids, self.message, *rest)


def fatal_error(failure: Failure, fault_kind: str) -> VecEnvError:
    """The error for something that a restart would not mend."""
    if fault_kind == "unusable":
        return StartupError(failure.details)
    if fault_kind == "data":
        return EnvError(
            f"{failure.message}. Correct the env or its spaces; reset() makes the pool usable again."
        )
    advice = (
        "This looks like a bug, so the env was not restarted (RestartPolicy.fatal decides that). "
        + _ADVICE["exception"]
    )
    return (StartupError if failure.phase == Phase.BUILD else EnvError)(f"{failure.details}\n\n{advice}")


class Budget:
    """The recent failures of one env, or of one worker."""

    def __init__(self, policy: RestartPolicy) -> None:
        self._policy = policy
        self._recent: deque[tuple[float, Failure]] = deque()
        self._streak: list[Failure] = []

    def succeeded(self) -> None:
        self._streak.clear()

    def charge(self, failure: Failure, now: float, ever_ran: bool) -> float | VecEnvError:
        """Seconds to wait before restarting, or the error to raise instead."""
        policy, recent, streak = self._policy, self._recent, self._streak
        recent.append((now, failure))
        streak.append(failure)
        while recent[0][0] < now - policy.window:
            recent.popleft()
        if len(streak) > policy.max_in_a_row:
            first = streak[0]
            limit = (
                f"{len(streak)} failures with no successful step between (max_in_a_row={policy.max_in_a_row})"
            )
        elif len(recent) > policy.max_restarts:
            first = recent[0][1]
            limit = f"{len(recent)} failures within {policy.window:g} s (max_restarts={policy.max_restarts})"
        else:
            doublings = min(len(streak) - 2, 30)
            return (
                0.0
                if doublings < 0
                else min(policy.backoff * 2**doublings, max(policy.backoff, _LONGEST_BACKOFF))
            )
        latest = "" if failure.message == first.message else f"\n\nThe latest: {failure.details}"
        text = f"{first.details}{latest}\n\nGave up after {limit}. {_ADVICE[first.kind]}"
        return RestartLimitError(text) if ever_ran else StartupError(text)
