"""A worker's envs, apart from their episodes: building, calling and closing them."""

from __future__ import annotations

import sys

from vecenv.adapters.base import EPISODES
from vecenv.adapters.row_writer import RowWriter
from vecenv.data.pickling import Pickled
from vecenv.transport import messages as m
from vecenv.transport.heartbeat import progress_of
from vecenv.transport.messages import Phase
from vecenv.worker.reporter import Reporter
from vecenv.worker.runner import EnvRunner, seed_globals, seed_torch
from vecenv.worker.snapshots import SnapshotSchedule
from vecenv.worker.sources import source_files


class Host:
    _setup: m.Setup
    _writer: RowWriter

    def __init__(self, reporter: Reporter) -> None:
        self.runners: dict[int, EnvRunner] = {}
        self.options: dict[int, Pickled | None] = {}  # for every reset
        self.snapshots = SnapshotSchedule(reporter)
        self.earlier_episodes = 0  # of envs that were rebuilt in this process
        self._reporter = reporter
        self._spare: EnvRunner | None = None  # until it is given a row
        self._preloaded = len(sys.modules)

    def set_up(self, setup: m.Setup, writer: RowWriter) -> None:
        self._setup, self._writer = setup, writer

    def assign(self, message: m.Assign) -> None:
        self._writer.env_ids, self.options = message.env_ids, message.options
        for env in [env for env in self.runners if env not in message.env_ids]:
            self._remove(env)

    def set_options(self, message: m.SetOptions) -> None:
        self.options.update(message.options)
        for env in message.options.keys() & self.runners.keys():
            self.runners[env].unchanged = False

    def prepare(self, message: m.Prepare) -> None:
        self._reporter.enter(Phase.BUILD)
        progress = progress_of(self._reporter.heartbeat, 0)
        runner = self._spare = EnvRunner(message.env, message.order, progress, self._reporter.own_process)
        try:
            self._construct(runner, message.order.ctx_seed, first=True)
            self._reporter.enter(Phase.FIRST_RESET)
            runner.reset(None, None, None)
        except Exception as error:
            self._reporter.note_fault(runner, error)
        self._reporter.reply(m.Prepared(self._reporter.take_faults()))

    def _construct(self, runner: EnvRunner, seed: int, first: bool) -> None:
        had_torch = "torch" in sys.modules
        if self._reporter.own_process and first:
            seed_globals(seed)
        try:
            runner.build(self._setup, self._writer)
        finally:
            if self._reporter.own_process and not had_torch:
                seed_torch(seed)

    def build(self, message: m.Build) -> None:
        tried, has_simulator = [], False
        for env, order in message.orders.items():
            tried.append(runner := self._build_one(env, order))
            if order.restarts or order.kept.snapshot:
                self._reporter.unproven.add(env)
            if has_simulator := message.probe and runner.has_simulator:
                break
        if self._reporter.own_process:
            envs = [runner.adapter.env for runner in tried if hasattr(runner, "adapter")]
            self._reporter.reply(m.Sources(source_files(self._preloaded, envs)))
        self._reporter.reply(
            m.Built([runner.index for runner in tried], self._reporter.take_faults(), has_simulator)
        )

    def _build_one(self, env: int, order: m.Order) -> EnvRunner:
        first, spare, self._spare = not self.runners, self._spare, None
        if env in self.runners:
            self._remove(env)
        self._reporter.enter(Phase.BUILD, env)
        progress = progress_of(self._reporter.heartbeat, self._writer.env_ids.index(env))
        runner = self.runners[env] = spare or EnvRunner(env, order, progress, self._reporter.own_process)
        try:
            if spare is None:
                self._construct(runner, order.ctx_seed, first)
            else:
                seed_globals(order.ctx_seed)
                spare.take_over(env, order)
            self._reporter.enter(Phase.RESTORE, env)
            runner.restore(order.kept)
            self.snapshots.add(runner)
        except Exception as error:
            self._reporter.note_fault(runner, error)
        if problems := runner.take_problems():
            self._reporter.send_aside(m.Snapshots({}, problems))
        return runner

    def _remove(self, env: int) -> None:
        self._reporter.enter(Phase.CLOSE, env)
        runner = self.runners.pop(env)
        self.snapshots.remove(env)
        self.earlier_episodes += runner.progress[EPISODES]
        runner.close()
        runner.end_processes(alone=not self.runners)
        self._reporter.unproven.discard(env)

    def close(self) -> None:
        for env, runner in self.runners.items():
            self._reporter.enter(Phase.CLOSE, env)
            runner.close()
        if self._spare is not None:
            self._reporter.enter(Phase.CLOSE)
            self._spare.close()
        self.runners.clear()
        self._spare = None

    def call(self, message: m.Call) -> None:
        verb, name, results, changed = message.verb, message.name, {}, False
        for env, arguments in message.arguments.items():
            runner = self.runners[env]
            try:
                if runner.needs_a_reset_for(verb, name):
                    self._reporter.enter(Phase.FIRST_RESET, env)
                    runner.reset(None, None, self.options.get(env))
                self._reporter.enter(Phase.CALL, env)
                with self.snapshots.around_call(runner, always=verb in ("checkpoint", "resume")):
                    result = runner.answer(verb, name, arguments.open())
                results[env] = Pickled(result, f"the value of {name}", live=not self._reporter.own_process)
            except Exception as error:
                self._reporter.note_fault(runner, error)
            changed = changed or (runner.adapter.altered and verb in ("call", "run"))
        self._reporter.reply(m.Returned(results, self._reporter.take_faults(), changed))
