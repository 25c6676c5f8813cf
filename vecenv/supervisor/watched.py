"""One life of one worker, as its supervisor sees it: heartbeat, tree, memory and output."""

from __future__ import annotations

import contextlib
import os
import signal
import time

from vecenv.options import Timeouts
from vecenv.supervisor.child_deaths import ChildDeaths
from vecenv.supervisor.memory import Meter
from vecenv.supervisor.output import Sink, Tail
from vecenv.system import trees
from vecenv.system.process import Process, describe_exit
from vecenv.system.trees import system
from vecenv.transport import heartbeat
from vecenv.transport.messages import POLICY_PHASES, Exited, Launch, Phase

# A worker that is between calls may only be waiting for a core.
_LEAST_IDLE_DEADLINE = 2.0


class WatchedWorker:
    """A worker's process, with all that it has started."""

    def __init__(self, order: Launch) -> None:
        self.order = order
        self.pid = 0
        file, self.heartbeat_path = system.scratch_file()
        self._monitor = heartbeat.Monitor(file, max(1, len(order.env_ids)))
        self.reading = heartbeat.BOOTING
        self.stalled = 0.0  # seconds in the current call
        self.below: list[Process] = []
        self.orphans: set[int] = set()  # its descendants that the supervisor has adopted
        self.child_deaths = ChildDeaths()
        self.meter = Meter()
        self.tail = Tail()
        self.log: Sink | None = None
        self.over_soft_limit = False
        self.was_loading_policy = False  # at the last tick
        self.report: Exited | None = None  # why we killed it
        self.died_at: float | None = None
        self._awaited: heartbeat.Reading | None = None

    @property
    def watched(self) -> bool:
        return self.died_at is None and self.report is None

    @property
    def is_spare(self) -> bool:
        return not self.order.env_ids

    @property
    def pids(self) -> list[int]:
        return [self.pid, *(process.pid for process in self.below if process.exit_code is None)]

    @property
    def steps(self) -> int:
        return self._monitor.steps(len(self.order.env_ids))

    def printed(self, terminal: Sink, data: bytes) -> None:
        self.tail.write(data)
        (self.log or terminal).write(data)

    def count_job_signal(self) -> None:
        self._monitor.count_job_signal()

    def read_heartbeat(self, elapsed: float) -> None:
        before, self.reading = self.reading, self._monitor.read()
        if self.reading != before:
            self.stalled = 0.0
        elif self.reading.phase != Phase.IDLE:
            self.stalled += elapsed

    def await_reply(self, awaited: bool, elapsed: float) -> None:
        """Time between calls counts only while the trainer waits: the worker may have been stopped."""
        self.read_heartbeat(0.0)
        if self.reading.phase == Phase.IDLE:
            self.stalled = self.stalled + elapsed if awaited and self._awaited == self.reading else 0.0
        self._awaited = self.reading if awaited else None

    def walk(self) -> None:
        roots = [*(system.children(self.pid) if self.died_at is None else ()), *self.orphans]
        if not system.FORKS:  # nobody adopts orphans, so keep hold of those once seen
            roots += [process.pid for process in self.below if trees.is_alive(process)]
        if roots or self.below or self.child_deaths.suspicious:
            self.read_heartbeat(0.0)
            self.below = trees.walk(roots)
            self.child_deaths.update(self.below, self.reading.command, self.reading.phase == Phase.IDLE)

    def check_deadline(self, timeouts: Timeouts) -> None:
        phase = self.reading.phase
        name = heartbeat.DEADLINE_OF[phase]
        limit = getattr(timeouts, name)
        # The worker itself ends a replay that is only slow.
        is_late = timeouts.replay is not None and self.stalled >= timeouts.replay
        if is_late and phase != Phase.IDLE and self._monitor.is_replaying():
            name = "replay"
            limit = timeouts.replay
        if limit is not None and self.stalled >= (
            max(limit, _LEAST_IDLE_DEADLINE) if phase == Phase.IDLE else limit
        ):
            self.kill("timeout", f"it passed its {name} timeout of {limit:g} s", with_stack=True)

    def check_simulator(self, clock: float, grace: float) -> None:
        if (
            self.reading.phase in (Phase.IDLE, Phase.CLOSE, *POLICY_PHASES)
            or not self.child_deaths.suspicious
        ):
            return
        if target := self._monitor.signalled():
            self.child_deaths.signalled(target)
        if (worker := system.look(self.pid)) is not None:
            dead = self.child_deaths.blame(self.reading, clock, worker, system.nap(self.pid), grace)
            if dead is not None:
                reason = f"{dead}, and the env is stuck waiting for it"
                self.kill("simulator_exit", reason, dead.exit_code, with_stack=True)

    def kill(self, kind: str, reason: str, exit_code: int | None = None, *, with_stack: bool = False) -> None:
        self._monitor.mark_killed()
        # A worker that is still booting has no handler, and the signal would end it.
        stack = self._dump_stack() if with_stack and self.reading != heartbeat.BOOTING else None
        self.report = self._report(kind, reason, exit_code, stack)
        self.kill_tree()

    def _dump_stack(self) -> str | None:
        """The worker's, and then that of an env in another Python."""
        if (number := system.STACK_SIGNAL) is None:
            return None
        self.walk()
        others = [one.pid for one in self.below if one.exit_code is None and system.catches(one.pid, number)]
        stack, deadline = "", time.monotonic() + 0.5
        for pid in [self.pid, *others]:
            with contextlib.suppress(OSError):
                os.kill(pid, number)
                os.kill(pid, signal.SIGCONT)
            earlier = stack
            while time.monotonic() < deadline:
                time.sleep(0.005)
                before, stack = stack, self._monitor.stack()
                if stack.endswith("\n") and stack == before != earlier:
                    break
        return stack or None

    def kill_tree(self) -> None:
        self.walk()
        if self.died_at is None:
            with contextlib.suppress(OSError):
                system.kill(self.pid)
        trees.kill(self.below)

    def died(self, exit_code: int, out_of_memory: bool, now: float) -> None:
        self.died_at = now
        if self.report is None:
            self.read_heartbeat(0.0)
            reason = f"its worker {describe_exit(exit_code)}"
            if out_of_memory and exit_code == -9:
                reason += OUT_OF_MEMORY
            self.report = self._report("exit", reason, exit_code, self._monitor.stack() or None)

    def _report(self, kind: str, reason: str, exit_code: int | None, stack: str | None) -> Exited:
        env_ids = self.order.env_ids
        position = self.reading.position
        env = None if position is None or position >= len(env_ids) else env_ids[position]
        progress = None
        if env is not None or len(env_ids) == 1:
            progress = self._monitor.progress(position or 0)
        where = int(self.reading.phase), env, progress, self.stalled
        return Exited(self.order.launch, kind, reason, exit_code, stack, "", *where)

    def close(self) -> None:
        self._monitor.close()
        system.discard_scratch(self.heartbeat_path)


OUT_OF_MEMORY = "; the likely cause is that memory ran out, since the kernel has just killed for that"
