"""Telling a dead simulator from a helper program that has finished, or a deliberate relaunch."""

from __future__ import annotations

import signal
from dataclasses import dataclass

from vecenv.system.process import Process, describe_exit

# Signals that no env sends on purpose.
_CRASHES = {
    -getattr(signal, name)
    for name in ("SIGSEGV", "SIGABRT", "SIGFPE", "SIGILL", "SIGBUS")
    if hasattr(signal, name)
}
_ORDERLY = {0, -signal.SIGTERM, -signal.SIGINT, 128 + signal.SIGTERM, 128 + signal.SIGINT}
_BUSY = 0.1  # share of a core

Key = tuple[int, float | None]


@dataclass
class Member:
    """One process of a worker's tree."""

    process: Process
    first_command: int
    resident: bool = False  # has outlived a call, as simulators do and helper programs do not
    original: bool = False  # it was there after the first reset
    died_in: int | None = None  # the command during which its death was seen
    exit_code: int | None = None  # None if it was collected by someone else
    ended_by_env: bool = False

    def __str__(self) -> str:
        return f"its simulator {self.process.name} (pid {self.process.pid}) {describe_exit(self.exit_code)}"


class ChildDeaths:
    """The history of the processes below one worker."""

    def __init__(self) -> None:
        self._members: dict[Key, Member] = {}
        self._excused: set[Key] = set()
        self._watch: tuple[object, float, float, int | None] | None = None

    def update(self, tree: list[Process], command: int, idle: bool) -> None:
        """`tree` is what is below the worker now, zombies included."""
        now = {process.key: process for process in tree}
        self._excused &= now.keys()
        for key, process in now.items():
            if key in self._excused:
                continue
            member = self._members.setdefault(key, Member(process, command))
            if process.exit_code is None:
                member.process = process
                member.resident = member.resident or idle or command > member.first_command
            else:
                self._died(member, command, process.exit_code)
        for key, member in list(self._members.items()):
            if key not in now:
                self._died(member, command, None)
            # A whole command has come and gone without it, so the env does not need it.
            if member.died_in is not None and command >= member.died_in + (1 if idle else 2):
                self._excused.add(key)
                del self._members[key]

    def settle(self) -> None:
        """Whatever is alive after the first reset is there to stay."""
        for member in self._living():
            member.resident = member.original = True

    def forget_all_but(self, tree: list[Process]) -> None:
        """The others went with an env that has been replaced, and explain no failure of its successor."""
        present = {process.key for process in tree}
        self._members = {key: member for key, member in self._members.items() if key in present}

    def signalled(self, target: int) -> None:
        """The env has sent a signal to this process or, if negative, to this group."""
        for member in self._members.values():
            if target in (member.process.pid, -member.process.group):
                member.ended_by_env = True

    def collected(self, pid: int, exit_code: int, command: int) -> None:
        """The supervisor has adopted and reaped one."""
        for member in self._members.values():
            if member.process.pid == pid:
                self._died(member, command, exit_code)

    def _died(self, member: Member, command: int, exit_code: int | None) -> None:
        if member.died_in is None:
            member.died_in = command
        if exit_code is not None:
            member.exit_code = exit_code

    def _living(self) -> list[Member]:
        return [member for member in self._members.values() if member.died_in is None]

    def _unreplaced(self) -> list[Member]:
        living = self._living()
        dead = [member for member in self._members.values() if member.died_in is not None]
        return [
            member
            for member in dead
            if not any(
                other.first_command >= (member.died_in or 0) - 1
                and not (other.resident and member.resident)
                and (other.process.born or 0, other.process.pid)
                > (member.process.born or 0, member.process.pid)
                for other in living
            )
        ]

    def recent(self) -> Member | None:
        """A death that may explain an exception."""
        return next((member for member in self._unreplaced() if member.resident or member.exit_code), None)

    def blame(
        self, call: object, clock: float, worker: Process, nap: int | None, grace: float
    ) -> Member | None:
        """The death that the worker's current call has been stuck on for `grace` seconds."""
        living = self._living()
        suspects = [member for member in self._unreplaced() if _is_suspect(member, alone=not living)]
        if not suspects:
            self._watch = None
            return None
        cpu = worker.cpu + sum(member.process.cpu for member in living)
        if self._watch is None or self._watch[0] != call:
            self._watch = call, clock, cpu, nap
        _, since, cpu_before, nap_before = self._watch
        if clock - since < grace:
            return None
        self._watch = call, clock, cpu, nap
        worst = min(suspects, key=lambda member: (member.exit_code not in _CRASHES, not member.exit_code))
        if worst.exit_code in _CRASHES and worst.resident:
            return worst
        working = worker.running or cpu - cpu_before > _BUSY * (clock - since)
        # Short sleeps may be a wait for an answer, unless the env itself seems to have ended its simulator.
        sleeping = nap is not None and (
            nap == nap_before or worst.exit_code in _ORDERLY or worst.ended_by_env
        )
        return None if working or sleeping else worst

    @property
    def suspicious(self) -> bool:
        return any(member.died_in is not None for member in self._members.values())


def _is_suspect(member: Member, alone: bool) -> bool:
    if member.exit_code is None:  # the env waited for it, so the env knows
        return False
    if member.exit_code == 0:
        return member.original and alone
    return member.resident or alone or member.exit_code in _CRASHES
