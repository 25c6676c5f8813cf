"""What a worker tells others: its supervisor through the heartbeat, and the trainer by message."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from vecenv.transport import messages as m
from vecenv.transport.heartbeat import KILLED, PHASE, REPLAYING, phase_word
from vecenv.transport.messages import Phase
from vecenv.worker.faults import describe_fault
from vecenv.worker.runner import EnvRunner


class Reporter:
    """`own_process` is false for `num_workers=0`."""

    def __init__(self, send: Callable[[Any], None], heartbeat: memoryview, own_process: bool) -> None:
        self.heartbeat = heartbeat
        self.own_process = own_process
        self.env_ids = range(0)
        self._send = send
        self._word = 0  # of the env that `enter` has last named, if any
        self.fatal: Any = ()  # the classes that count as bugs
        self.raises = False  # an env's exception goes to the caller, and to its debugger
        # Reasons to complete a step by message.
        self.faults: list[m.Fault] = []
        self.announced = False  # a message has gone ahead, and must be heard first
        self.unproven: set[int] = set()  # failed or rebuilt envs, whose next good step the budget waits for

    @property
    def phase(self) -> Phase:
        return Phase(self.heartbeat[PHASE])

    def enter(self, phase: int, env: int = -1) -> None:
        """Show what the worker does from now on, and in which env."""
        heartbeat = self.heartbeat
        if self._word:
            heartbeat[self._word] = 0
        heartbeat[PHASE] = phase
        self._word = phase_word(env - self.env_ids.start) if env in self.env_ids else 0
        if self._word:
            heartbeat[self._word] = phase

    def put_aside(self, env: int) -> tuple[Any, ...]:
        """Take out what belongs to the current command, so that another can run. `env` awaits, if it is one."""
        heartbeat = self.heartbeat
        state = self.faults, self.announced, heartbeat[PHASE], heartbeat[REPLAYING]
        self.faults = []
        self.announced = False
        heartbeat[PHASE] = heartbeat[REPLAYING] = 0
        if env in self.env_ids:
            heartbeat[phase_word(env - self.env_ids.start)] = 0
        return state

    def take_up(self, state: tuple[Any, ...], env: int) -> None:
        self.faults, self.announced, phase, self.heartbeat[REPLAYING] = state
        self.enter(phase, env)

    def reply(self, message: Any) -> None:
        if self.heartbeat[KILLED]:
            os._exit(1)
        # Sending blocks while the trainer is busy elsewhere, and that is no hang.
        self.heartbeat[PHASE] = 0
        self._send(message)
        self.announced = False

    def send_aside(self, message: Any) -> None:
        """In the middle of a command."""
        phase = self.heartbeat[PHASE]
        announced = self.announced
        self.reply(message)
        self.heartbeat[PHASE] = phase
        self.announced = announced

    def announce(self, message: Any) -> None:
        self.send_aside(message)
        self.announced = True

    def note_fault(self, runner: EnvRunner, error: Exception) -> None:
        if self.raises:
            raise error
        if self.phase != Phase.CALL:
            runner.unchanged = False
            runner.starts.force()
        progress = m.Progress(*runner.progress)
        # An env that was stepped before any reset would refuse that after a restart too.
        fatal = Exception if self.phase == Phase.STEP and not runner.was_reset else self.fatal
        self.faults.append(
            describe_fault(runner.index, self.phase, progress, error, fatal, not self.own_process)
        )
        self.unproven.add(runner.index)

    def take_faults(self) -> list[m.Fault]:
        faults, self.faults = self.faults, []
        return faults
