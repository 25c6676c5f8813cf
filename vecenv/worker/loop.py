"""The worker's commands, one method each, and autoreset."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
import traceback
from collections.abc import Callable
from time import perf_counter, time
from typing import Any

from vecenv.adapters import Adapter
from vecenv.adapters.row_writer import RowWriter
from vecenv.data import buffers as tables
from vecenv.data import infos as info_codec
from vecenv.data.pickling import Pickled
from vecenv.errors import BadData, BadEnv, GameRelaunched
from vecenv.transport import messages as m
from vecenv.transport.heartbeat import COMMAND_UNIT, KILLED, NO_ENV, PHASE_UNIT, STEPS, TOKEN
from vecenv.transport.messages import Phase
from vecenv.worker.runner import EnvRunner, seed_globals, seed_torch

_STEPPING, _RESETTING = Phase.STEP * PHASE_UNIT, Phase.RESET * PHASE_UNIT
_STARTING = Phase.FIRST_RESET * PHASE_UNIT
_NOTHING = None, None
_FAULT_KINDS = {BadData: "data", BadEnv: "unusable", GameRelaunched: "relaunched"}


class Worker:
    """Hosts a run of envs. `own_process` is false for `num_workers=0`."""

    def __init__(self, send: Callable[[Any], None], heartbeat: memoryview, own_process: bool) -> None:
        self.closed = False
        self.spin = 0.0
        self.has_spoken = False  # in the latest step, ahead of its reply
        self.leave_will: Callable[[bytes], None] | None = None
        self._send, self._heartbeat, self._own_process = send, heartbeat, own_process
        self._command = 0
        self._runners: dict[int, EnvRunner] = {}
        self._team: list[Adapter] = []  # the runners' adapters, in order
        self._options: dict[int, Pickled | None] = {}
        self._retiring = False
        self._handlers: dict[type, Callable[[Any], None]] = {
            m.Setup: self._set_up,
            m.Build: self._build,
            m.Attach: self._attach,
            m.SetOptions: self._set_options,
            m.Reset: self._reset,
            m.Call: self._call,
            m.Retire: self._retire,
            m.Close: self._close,
        }

    def handle(self, command: Any) -> None:
        if type(command) is m.Step:
            self.spin, fields = command.spin, self.take_step(command)
            self._send(tuple.__new__(m.Done, (time(), *fields)))
            return
        self._command += COMMAND_UNIT
        self._handlers[type(command)](command)
        self._heartbeat[TOKEN] = self._command

    def _enter(self, phase: Phase, env: int = NO_ENV) -> None:
        self._heartbeat[TOKEN] = self._command + phase * PHASE_UNIT + env

    def _reply(self, message: Any) -> None:
        if self._heartbeat[KILLED]:
            os._exit(1)
        # Sending blocks while the trainer is busy elsewhere, and that is no hang.
        self._heartbeat[TOKEN] = self._command
        self._send(message)
        self.has_spoken = True

    def _set_up(self, setup: m.Setup) -> None:
        self._enter(Phase.BUILD)
        self._setup = setup
        self._fatal = setup.fatal.open()
        self._writer = RowWriter(self._announce, setup.num_envs, setup.env_ids)

    def _announce(self, message: Any) -> None:
        token = self._heartbeat[TOKEN]
        self._reply(message)
        self._heartbeat[TOKEN] = token

    def _build(self, command: m.Build) -> None:
        faults = []
        for env, order in command.orders.items():
            first = self._own_process and not self._runners
            if env in self._runners:
                self._enter(Phase.CLOSE, env)
                self._runners[env].close()
                self._runners[env].end_processes(alone=len(self._setup.env_ids) == 1)
            self._enter(Phase.BUILD, env)
            runner = self._runners[env] = EnvRunner(env, self._own_process)
            had_torch = "torch" in sys.modules
            if first:
                seed_globals(order.seed)
            try:
                runner.build(order, self._setup, self._writer)
            except Exception as error:
                faults.append(self._fault(env, error))
            if self._own_process and not had_torch:
                seed_torch(order.seed)
        # A whole step comes only when every env is up.
        self._team = [one.adapter for _, one in sorted(self._runners.items()) if hasattr(one, "adapter")]
        self._reply(m.Built(faults))

    def _attach(self, command: m.Attach) -> None:
        table = command.table or tables.Table(command.columns, self._setup.num_envs)
        self._writer.attach(table, shared=command.table is not None)

    def _set_options(self, command: m.SetOptions) -> None:
        self._options.update(command.options)
        for env in command.options.keys() & self._runners.keys():
            self._runners[env].primed = False

    def _reset(self, command: m.Reset) -> None:
        env_ids = list(command.requests)
        self._writer.turn_to(command.bank, None if command.resume else env_ids)
        infos: dict[int, info_codec.Packed] = {}
        faults: list[m.Fault] = []
        for env, (seed, options) in command.requests.items():
            self._begin_episode(env, infos, faults, seed, options)
        exported = self._writer.export(tables.written_by_reset(command.bank, command.resume), env_ids)
        self._reply(m.Done(time(), infos, (), (), False, faults, 0.0, *exported))

    def _begin_episode(
        self,
        env: int,
        infos: dict[int, info_codec.Packed],
        faults: list[m.Fault],
        seed: int | None = None,
        options: Pickled | None = None,
    ) -> None:
        runner = self._runners[env]
        self._heartbeat[TOKEN] = self._command + (_RESETTING if runner.was_reset else _STARTING) + env
        try:
            if not (runner.primed and seed is None and not (options and options.open())):
                runner.reset(seed, options, self._options.get(env))
            runner.primed = runner.adapter.ended = False
            if info := runner.adapter.write_start():
                infos[env] = info_codec.pack(info)
        except Exception as error:
            faults.append(self._fault(env, error))

    def take_step(self, command: m.Step) -> tuple[Any, ...]:
        """Returns the fields of the step's `Done`, from the second on."""
        began = perf_counter()
        env_ids, bank, _, _, _, _ = command
        writer, heartbeat = self._writer, self._heartbeat
        self._command = idle = self._command + COMMAND_UNIT
        self.has_spoken = False
        team = self._team if env_ids is None else [self._runners[env].adapter for env in env_ids]
        infos: dict[int, info_codec.Packed] = {}
        ended: list[int] = []
        faults: list[m.Fault] = []
        token, stepped = idle + _STEPPING, len(team)
        for adapter, action in zip(team, writer.begin_step(command)):
            if adapter.ended:
                stepped -= 1
                self._begin_episode(adapter.index, infos, faults)
                continue
            heartbeat[TOKEN] = token + adapter.index
            try:
                if info := adapter.step(action):
                    infos[adapter.index] = info_codec.pack(info)
                if self._retiring:
                    adapter.wind_up()
            except Exception as error:
                stepped -= 1
                faults.append(self._fault(adapter.index, error))
                continue
            if adapter.ended:
                ended.append(adapter.index)
        heartbeat[STEPS] += stepped
        sealed = False
        if ended and self._setup.same_step:
            sealed = self._secure_endings(ended, bank, infos)
            if not self._retiring:
                for env in ended:
                    self._begin_episode(env, infos, faults)
                ended = []
        episodes, writer.episodes = writer.episodes, []
        objects, rows = (
            _NOTHING
            if writer.self_contained
            else writer.export(tables.written_by_step(bank), env_ids or writer.everyone)
        )
        if heartbeat[KILLED]:
            os._exit(1)
        heartbeat[TOKEN] = idle
        seconds = (perf_counter() - began) / len(team) if stepped else 0.0
        return infos, ended, episodes, sealed, faults, seconds, objects, rows

    def _secure_endings(self, ended: list[int], bank: int, infos: dict[int, info_codec.Packed]) -> bool:
        """Put last steps where a crash in their autoresets cannot reach. Returns whether seals did that."""
        writer, raw = self._writer, self._setup.raw_finals
        finals, bare = {}, writer.self_contained and not self._retiring
        for env in ended:
            writer.keep_final(env)
            finals[env] = infos.pop(env, None), self._runners[env].adapter.raw_final() if raw else None
            bare = bare and finals[env] == _NOTHING
        if bare and len(ended) == len(writer.episodes):
            writer.seal(ended)
            return True
        episodes, writer.episodes = writer.episodes, []
        message = m.Ended(finals, episodes, *writer.export(tables.written_by_ending(bank), ended))
        if self.leave_will is not None:
            self.leave_will(pickle.dumps((writer.columns, writer.signatures, message)))
        self._reply(message)
        return False

    def _call(self, command: m.Call) -> None:
        results, faults = {}, []
        for env, arguments in command.arguments.items():
            runner = self._runners[env]
            try:
                if env in command.prime:
                    self._enter(Phase.FIRST_RESET, env)
                    runner.reset(command.prime[env], None, self._options.get(env))
                    runner.primed = True
                self._enter(Phase.CALL, env)
                result = getattr(runner.adapter, command.verb)(command.name, arguments.open())
                results[env] = Pickled(result, f"the value of {command.name}", live=not self._own_process)
            except Exception as error:
                fault = self._fault(env, error)
                with contextlib.suppress(TypeError):
                    fault = fault._replace(
                        error=Pickled(type(error), "the error", live=not self._own_process)
                    )
                faults.append(fault)
        self._reply(m.Returned(results, faults))

    def _retire(self, command: m.Retire) -> None:
        self._retiring = True

    def _close(self, command: m.Close) -> None:
        for env, runner in self._runners.items():
            self._enter(Phase.CLOSE, env)
            runner.close()
        self._runners.clear()
        self._team.clear()
        self.closed = True

    def _fault(self, env: int, error: Exception) -> m.Fault:
        kind = _FAULT_KINDS.get(type(error))
        summary = str(error) if kind else "".join(traceback.format_exception_only(error)).strip()
        kind = kind or ("fatal" if isinstance(error, self._fatal) else "exception")
        phase = self._heartbeat[TOKEN] % COMMAND_UNIT // PHASE_UNIT
        return m.Fault(env, phase, kind, summary, "".join(traceback.format_exception(error)))
