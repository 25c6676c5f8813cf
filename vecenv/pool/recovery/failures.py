"""Failures: how they are worded, and whether one more may be survived."""

from __future__ import annotations

import contextlib
import sys
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from vecenv.data.text import LINE_LIMIT, TRACEBACK_LIMIT, plain_text
from vecenv.errors import (
    EnvError,
    Error,
    ErrorPhase,
    RemoteError,
    RestartLimitError,
    StartupError,
    VecEnvError,
    blamed,
)
from vecenv.options import RestartPolicy
from vecenv.records import Event
from vecenv.supervisor.watched import OUT_OF_MEMORY
from vecenv.system.memory import limits_in_force
from vecenv.transport.messages import Exited, Fault, Inspected, Phase, Progress

_PHASES: dict[Phase, tuple[str, ErrorPhase | None]] = {
    Phase.IDLE: ("between calls", None),
    Phase.BUILD: ("while starting", "build"),
    Phase.RESTORE: ("while getting its state back", "build"),
    Phase.FIRST_RESET: ("in its first reset", "reset"),
    Phase.RESET: ("in reset", "reset"),
    Phase.STEP: ("in step", "step"),
    Phase.CALL: ("in a call", "call"),
    Phase.CLOSE: ("in close", "close"),
    Phase.LOAD_POLICY: ("while loading the policy", None),
    Phase.POLICY: ("in the policy", None),
}
_KINDS = {"relaunched": "simulator_exit", "exited": "simulator_exit", "timeout": "timeout"}  # by a fault's
_LONGEST_BACKOFF = 600.0
_KILLS = (9, 15) if sys.platform == "win32" else (-9, -15)  # exit codes after SIGKILL and SIGTERM
_ADVICE = {
    "exception": "Run with num_workers=0 to debug it in this process.",
    "exit": "A log_dir keeps all of its output. With num_workers=0 it runs under your debugger.",
    "simulator_exit": "A log_dir keeps all of the simulator's output.",
    "timeout": "If the env is only slow, raise that deadline with timeouts=vecenv.Timeouts(...).",
    "memory": "Use fewer envs, raise the limit, or recycle workers with a soft_limit.",
    "lost": "Check what is ending the supervisor, or cutting off its machine.",
}


def name_envs(env_ids: Sequence[int]) -> str:
    if len(env_ids) == 1:
        return f"env {env_ids[0]}"
    shown = ", ".join(map(str, env_ids[:8]))
    return f"envs {shown}" + (f" and {len(env_ids) - 8} more" if len(env_ids) > 8 else "")


def cause_of(fault: Fault) -> BaseException:
    """The env's own exception where that can be had without importing anything, and else a stand-in."""
    stand_in = RemoteError(f"\n{fault.traceback.rstrip()}")
    stand_in.error_class = fault.error_class
    if fault.error is not None and fault.module in sys.modules:
        with contextlib.suppress(Exception):
            error = fault.error.open()
            if error.__traceback__ is None:  # else it was raised in this process
                error.__cause__ = stand_in
            return error
    return stand_in


@dataclass(frozen=True)
class Failure:
    """An env's fault or a worker's death, with all that its event and its error tell."""

    kind: str
    worker: int
    env_ids: tuple[int, ...]  # all that it takes down
    culprit: int | None
    phase: Phase
    reason: str
    exit_code: int | None = None
    traceback: str | None = None
    log_tail: str = ""
    progress: Progress | None = None
    stalled: float = 0.0  # seconds in the call that failed
    fault: Fault | None = None
    advice: str = ""  # for an error, beyond what its kind suggests

    @classmethod
    def of_fault(cls, fault: Fault, worker: int, env_ids: tuple[int, ...], found: Inspected) -> Failure:
        untold = found.dead_child if fault.kind != "exited" else None
        after = f" (after {plain_text(untold, LINE_LIMIT)})" if untold else ""
        return cls(
            kind=_KINDS.get(fault.kind, "exception"),
            worker=worker,
            env_ids=env_ids,
            culprit=fault.env if len(env_ids) == 1 else None,
            phase=fault.phase,
            reason=fault.summary + after,
            exit_code=fault.exit_code,
            traceback=fault.traceback,
            log_tail=plain_text(found.log_tail, TRACEBACK_LIMIT),
            progress=fault.progress,
            fault=fault,
        )

    @classmethod
    def of_exit(cls, end: Exited, worker: int, env_ids: tuple[int, ...]) -> Failure:
        return cls(
            kind=end.kind,
            worker=worker,
            env_ids=env_ids,
            culprit=end.env if end.env in env_ids else None,
            phase=Phase(end.phase),
            reason=end.reason,
            exit_code=end.exit_code,
            traceback=end.stack,
            log_tail=end.log_tail,
            progress=end.progress,
            stalled=end.stalled,
        )

    def blames(self, env: int) -> bool:
        return env in self.env_ids and self.culprit in (None, env)

    @property
    def is_of_memory(self) -> bool:
        return self.kind == "memory" or self.reason.endswith(OUT_OF_MEMORY)

    @property
    def may_be_from_outside(self) -> bool:
        """A kill, which says nothing about the env."""
        is_kill = self.kind in ("exit", "simulator_exit") and self.exit_code in _KILLS
        return self.kind == "lost" or (is_kill and not self.is_of_memory)

    @property
    def message(self) -> str:
        env_ids = self.env_ids if self.culprit is None else [self.culprit]
        who = name_envs(env_ids).capitalize() if self.env_ids else "A spare"
        return f"{who} (worker {self.worker}) failed {_PHASES[self.phase][0]}: {self.reason}"

    @property
    def details(self) -> str:
        parts = [self.message, (self.traceback or "").rstrip()]
        if self.log_tail:
            parts.append(f"The worker's last output:\n{self.log_tail}")
        return "\n\n".join(filter(None, [*parts, self.advice]))

    def blame(self, error: Error) -> Error:
        stand_in = RemoteError(f"{self.reason}\n{self.traceback or ''}".rstrip())
        cause = stand_in if self.fault is None else cause_of(self.fault)
        return blamed(error, self.env_ids, _PHASES[self.phase][1], cause)

    def event(self) -> Event:
        rest = self.exit_code, self.traceback, self.log_tail
        return Event(time.time(), self.kind, self.worker, self.env_ids, self.message, *rest)


def fatal_error(failure: Failure, fault_kind: str) -> VecEnvError:
    """The error for something that a restart would not mend."""
    if fault_kind == "unusable":
        return failure.blame(StartupError(failure.details))
    if fault_kind == "data":
        advice = "Correct the env or its spaces; reset() makes the pool usable again."
        return failure.blame(EnvError(f"{failure.message}. {advice}"))
    advice = (
        "This looks like a bug, so the env was not restarted (RestartPolicy.fatal decides that). "
        + _ADVICE["exception"]
    )
    kind = StartupError if failure.phase in (Phase.BUILD, Phase.RESTORE) else EnvError
    return failure.blame(kind(f"{failure.details}\n\n{advice}"))


class RestartBudget:
    """The recent failures of one env, or of one worker."""

    def __init__(self, policy: RestartPolicy) -> None:
        self._policy = policy
        self._recent: deque[tuple[float, Failure]] = deque()
        self._streak: list[Failure] = []

    def succeeded(self) -> None:
        self._streak.clear()

    def forgive(self, env: int, count: int) -> None:
        """Forget the latest failures of this env, so many at most."""
        own = [entry for entry in self._recent if entry[1].blames(env)][-count:]
        for entry in own:
            self._recent.remove(entry)
        self._streak = [failure for failure in self._streak if not failure.blames(env)]

    @property
    def is_retrying(self) -> bool:
        return bool(self._streak)

    @property
    def is_almost_spent(self) -> bool:
        """One more failure in a row would be the last that is survived."""
        return len(self._streak) + 1 >= self._policy.max_in_a_row

    def charge(self, failure: Failure, now: float, ever_ran: bool) -> float | VecEnvError:
        """Seconds to wait before restarting, or the error to raise instead."""
        policy = self._policy
        recent = self._recent
        streak = self._streak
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
        if limits := limits_in_force():
            text += f" A limit may be the cause: {' and '.join(limits)}."
        return first.blame(RestartLimitError(text) if ever_ran else StartupError(text))
