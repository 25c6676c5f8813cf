"""A worker's envs, apart from their episodes: building, calling and closing them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from vecenv.adapters.base import EPISODES
from vecenv.adapters.row_writer import RowWriter
from vecenv.data.pickling import Pickled
from vecenv.errors import BadEnv, SimulatorExited
from vecenv.guest.generators import GlobalGenerators
from vecenv.system.trees import system
from vecenv.transport import messages as m
from vecenv.transport.heartbeat import progress_of
from vecenv.transport.messages import Phase
from vecenv.worker import surroundings
from vecenv.worker.reporter import Reporter
from vecenv.worker.runner import EnvRunner
from vecenv.worker.sharing import library_for_one_env
from vecenv.worker.snapshots import SnapshotSchedule
from vecenv.worker.sources import installed_files
from vecenv.worker.starts import StartBudget

if TYPE_CHECKING:
    from vecenv.worker.awaiter import Awaiter


class Host:
    """The env objects of one worker."""

    setup: m.Setup
    _writer: RowWriter

    def __init__(self, reporter: Reporter) -> None:
        self.runners: dict[int, EnvRunner] = {}
        self.options: dict[int, Pickled | None] = {}  # for every reset
        self.snapshots = SnapshotSchedule(reporter)
        self.generators = GlobalGenerators(reporter.own_process)
        self.start_budget = StartBudget()
        self.earlier_episodes = 0  # of envs that were rebuilt in this process
        self.awaiter: Awaiter | None = None  # once an env has turned out to be async
        self.size_with_one_env: int | None = None  # bytes, if its envs may move
        self.configuration = m.UNCONFIGURED  # the latest
        self._reporter = reporter
        self._spare: EnvRunner | None = None  # until it is given a row
        self._env_of_layer: dict[int, int] = {}  # by the layer's id

    def set_up(self, setup: m.Setup, writer: RowWriter) -> None:
        self.setup = setup
        self._writer = writer
        if self._reporter.own_process:
            surroundings.sources.known.update(setup.sources)
            surroundings.sources.install()

    def _find_awaiter(self) -> Awaiter:
        if self.awaiter is None:
            from vecenv.worker.awaiter import Awaiter  # asyncio would cost every other worker memory

            self.awaiter = Awaiter(self._reporter, self._writer, self.start_budget, self.setup)
        return self.awaiter

    def each(self, function: Callable[[Any], Any], items: Iterable[Any]) -> None:
        """Async envs do this at the same time."""
        if self.awaiter is not None:
            self.awaiter.each(function, items)
            return
        for item in items:
            function(item)

    def report_sources(self) -> None:
        """Those that its envs have imported since the last time, in any Python."""
        frozen = surroundings.sources.take_unreported()
        for runner in self.runners.values():
            for resident in runner.state.residents.values():
                if resident is not runner.resident:
                    self._reporter.enter(Phase.CALL, runner.index)
                    with contextlib.suppress(SimulatorExited):  # its next use will show that
                        frozen.update(resident.take_sources())
        if frozen and self._reporter.own_process:
            self._reporter.announce(m.Sources(frozen))

    def configure(self, message: m.Configure) -> None:
        if self._reporter.own_process:
            surroundings.sources.known.update(message.sources)
        self._writer.env_ids = message.env_ids
        self._reporter.env_ids = message.env_ids
        for env in [env for env in self.runners if env not in message.env_ids]:
            self._remove(env)
        if self.configuration.may_move and not message.may_move:
            for runner in self.runners.values():
                if runner.starts.is_on and not runner.is_recorded:
                    runner.starts.switch_off()
        self.configuration = message
        self.options.update(message.options)
        for env in message.options.keys() & self.runners.keys():
            self.runners[env].unchanged = False

    def prepare(self, message: m.Prepare) -> None:
        self._reporter.enter(Phase.BUILD)
        runner = self._spare = self._new_runner(message.env, message.request, 0)
        read_index = False
        try:
            runner.build(self._writer, self._find_awaiter, may_move=False)
            self._reporter.enter(Phase.FIRST_RESET)
            runner.reset(None, None, None)
            read_index = runner.has_read("index")
        except Exception as error:
            self._reporter.note_fault(runner, error)
        self._reporter.reply(m.Prepared(self._reporter.take_faults(), read_index))

    def _new_runner(self, env: int, request: m.BuildRequest, position: int) -> EnvRunner:
        self.generators.start(request.ctx_seed, shared=len(self._writer.env_ids) > self._writer.rows_each)
        progress = progress_of(self._reporter.heartbeat, position)
        return EnvRunner(
            env,
            request,
            self.setup,
            progress,
            self.generators,
            self.start_budget,
            self._reporter.own_process,
        )

    def build(self, message: m.Build) -> None:
        tried = []
        needs_own_worker = False
        for env, request in message.requests.items():
            runner = self._build_one(env, request)
            tried.append(runner)
            if self.configuration.may_move and not self.size_with_one_env:
                self.size_with_one_env = system.private(os.getpid())
            if request.restarts or request.kept.snapshot:
                self._reporter.unproven.add(env)
            needs_own_worker = message.probe and runner.needs_own_worker
            if needs_own_worker:
                break
        if self._reporter.own_process and not all(request.appends for request in message.requests.values()):
            envs = [runner.adapter.env for runner in tried if hasattr(runner, "adapter")]
            self._reporter.send_aside(m.Sources({}, installed_files(envs)))
        self.report_sources()
        self._reporter.reply(
            m.Built([runner.index for runner in tried], self._reporter.take_faults(), needs_own_worker)
        )

    def _build_one(self, env: int, request: m.BuildRequest) -> EnvRunner:
        spare = self._spare
        self._spare = None
        if spare is not None and request.task_kwargs is not None:
            self._reporter.enter(Phase.CLOSE)
            spare.close()
            spare.children.end(alone=True)
            spare = None
        if env in self.runners:
            old = self.runners[env]
            if request.task_kwargs is not None and old.was_reset and env not in self._reporter.unproven:
                self._reporter.enter(Phase.CLOSE, env)  # it comes back after the tasks
                with contextlib.suppress(Exception):
                    old.end_task()
                    self.snapshots.take([old])
            self._remove(env)
        self._reporter.enter(Phase.BUILD, env)
        runner = self.runners[env] = spare or self._new_runner(env, request, self._writer.env_ids.index(env))
        try:
            if spare is None:
                runner.build(self._writer, self._find_awaiter, self.configuration.may_move)
            else:
                spare.take_over(env, request)
            self._check_own_objects(runner)
            self._reporter.enter(Phase.RESTORE, env)
            runner.restore(request.kept)
            self.snapshots.add(runner)
        except Exception as error:
            self._reporter.note_fault(runner, error)
        if problems := runner.take_problems():
            self._reporter.send_aside(m.Snapshots({}, problems))
        return runner

    def _check_own_objects(self, runner: EnvRunner) -> None:
        for layer in runner.resident.all_layers:
            other = self._env_of_layer.setdefault(id(layer), runner.index)
            if other != runner.index:
                raise BadEnv(
                    f"its factory returned the same {type(layer).__name__} instance as for env {other}, so both "
                    "rows would be one env. A factory must build a new env each time that it is called"
                )

    def check_own_simulation(self) -> None:
        """Before an env's first reset. By now, a pool that could have given each env a worker has done so."""
        library = library_for_one_env()
        if library is None or len(self.runners) < 2:
            return
        problem = f"{library} holds one simulation in a process, which {len(self.runners)} envs would share"
        advice = "Pass num_workers=num_envs"
        if self.setup.chose_workers:
            raise BadEnv(f"{problem}. {advice}")
        self._reporter.send_aside(m.Warned(f"{problem} if they use it. {advice}.", library))

    def _remove(self, env: int) -> None:
        self._reporter.enter(Phase.CLOSE, env)
        runner = self.runners.pop(env)
        for layer in runner.resident.all_layers:
            if self._env_of_layer.get(id(layer)) == env:
                del self._env_of_layer[id(layer)]
        self.snapshots.remove(env)
        self.earlier_episodes += runner.progress[EPISODES]
        runner.close()
        runner.children.end(alone=not self.runners)
        self._reporter.unproven.discard(env)

    def close(self) -> None:
        self.each(self._close_one, self.runners.values())
        if self._spare is not None:
            self._reporter.enter(Phase.CLOSE)
            self._spare.close()
        self.runners.clear()
        self._spare = None
        if self.awaiter is not None:
            self.awaiter.close()
            self.awaiter = None

    def _close_one(self, runner: EnvRunner) -> None:
        self._reporter.enter(Phase.CLOSE, runner.index)
        runner.close()

    def end_tasks(self) -> None:
        """An env that fails in this shows that at its next use."""
        for env, runner in self.runners.items():
            self._reporter.enter(Phase.CALL, env)
            with contextlib.suppress(Exception):
                runner.end_task()

    def call(self, message: m.Call) -> None:
        verb = message.verb
        name = message.name
        results = {}
        unkept = []
        effects = {}
        changed = False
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
            if runner.state.unkept_calls:
                runner.state.unkept_calls.clear()
                unkept.append(env)
            if runner.starts.call_effects != {}:
                effects[env] = runner.starts.call_effects
                runner.starts.call_effects = {}
        if changed:
            self.report_sources()
        faults = self._reporter.take_faults()
        self._reporter.reply(m.Returned(results, faults, changed, unkept, effects, message.after))
