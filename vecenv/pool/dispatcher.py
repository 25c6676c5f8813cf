"""Giving workers the commands that their envs' states call for."""

from __future__ import annotations

import itertools
import os
import secrets
import time
from collections.abc import Callable, Iterable

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv.data.buffers import index_of
from vecenv.data.descriptions import Descriptions
from vecenv.data.pickling import Pickled
from vecenv.errors import InsufficientMemoryError, VecEnvError, blamed
from vecenv.launch.base import Launcher
from vecenv.pool.admission import Admission
from vecenv.pool.calls import Call
from vecenv.pool.downtime import Downtime
from vecenv.pool.failures import Budget
from vecenv.pool.members import Env, Request, Worker
from vecenv.pool.rows import Rows
from vecenv.pool.states import EnvStates, Instance, Selection, State
from vecenv.pool.units import Units
from vecenv.pool.worker_group import WorkerGroup
from vecenv.settings import Settings
from vecenv.system.trees import system
from vecenv.transport import messages as m
from vecenv.transport.queues import (
    BY_MESSAGE,
    FORMAT_SHIFT,
    FORMATS,
    LATEST,
    SPIN,
    Queues,
    fence,
)


class Dispatcher:
    refused: Callable[[VecEnvError], None]  # hears that admission has refused some envs

    def __init__(self, settings: Settings, launcher: Launcher) -> None:
        self.settings = settings
        self.shared = not settings.zeromq and not settings.inline
        self.queues = Queues(settings.num_envs, len(settings.env_vars), shared=self.shared)
        self.states, self.units = EnvStates(self.queues), Units(settings)
        self._same_step = settings.mode in (AutoresetMode.SAME_STEP, None)
        self.rows = Rows(self.queues, self.states, self.shared, self._same_step)
        self.evaluating = False
        self.sources: dict[str, tuple[str, bytes]] = {}  # the user's modules, as the run first imported them
        self.workers = [
            Worker(i, share, Budget(settings.restart), i) for i, share in enumerate(settings.shares)
        ]
        first = secrets.randbelow(1 << 30) if settings.seed is None else settings.seed
        self.envs: list[Env] = []
        for worker in self.workers:
            for i in worker.env_ids:
                seeds = first + i, first + i, None if settings.seed is None else first + i
                self.envs.append(Env(i, worker, settings.factories[i], Budget(settings.restart), *seeds))
        self.first_envs = np.array([share.start for share in settings.shares])  # of each worker
        self.downtime = Downtime(self.states, settings.inline)
        self.descriptions = Descriptions(settings.loose_spaces)
        self.group = WorkerGroup(settings, launcher, self.queues, self.workers)
        self.admission: Admission | None = None  # set once every worker has a machine
        self.errors: dict[int | None, VecEnvError] = {}  # by env, and not yet raised
        self.broken: VecEnvError | None = None  # an error that no reset mends
        self.probing = settings.most_workers > len(self.workers)  # the envs may yet get a worker each
        self.deferred: set[Worker] = set()  # they have envs that wait out a backoff
        # The bits of a command that stand for some action columns, where memory can carry those.
        self.memory_formats: dict[tuple[str, ...], int] = {}
        self._formats: list[tuple[str, ...]] = []
        self._fatal = Pickled(settings.restart.fatal, "restart.fatal", live=settings.inline)
        if self.queues.wakeup is not None:
            launcher.poller.watch_wakeup(self.queues.wakeup)

    # Steps

    def wake(self) -> None:
        """Those workers that sleep, and have a running env."""
        busy = np.logical_or.reduceat(self.queues.commits != self.queues.commands, self.first_envs)
        for worker in itertools.compress(self.workers, busy.tobytes()):
            if self.queues.asleep[worker.place] and worker.launch is not None:
                worker.launch.connection.wake()

    def publish_again(self) -> None:
        """An interrupt may have come between a step's command and its wake-up."""
        fence()
        self.queues.latest[LATEST] = self.queues.sequence
        self.wake()

    def sort_out_steps(self, selection: Selection, columns: tuple[str, ...], parts: np.ndarray | None) -> int:
        """Begin steps that need more than a command in memory. Returns how many envs were not skipped."""
        states, now = self.states, time.perf_counter()
        bits = self._format_of(columns)
        skipped, lost, healthy = [], [], selection.env_ids
        change = states.plan_plain_send(selection)
        if change is None:
            skipped = [env for env in healthy if states.state(env) is State.ENDED]
            others = [env for env in healthy if states.state(env) is not State.ENDED]
            lost = [env for env in others if states.instance(env) is not Instance.LIVE]
            healthy = [env for env in others if states.instance(env) is Instance.LIVE]
            states.send(states.plan_send(states.select(skipped + lost)), BY_MESSAGE, now)
            change = states.plan_send(states.select(healthy))
        states.send(change, bits, now, parts)
        if not bits & BY_MESSAGE:
            self.wake()
        else:
            for worker, env_ids in self.by_worker(healthy).items():
                groups = [(0, env_ids)] if parts is None else itertools.groupby(env_ids, parts.item)
                for _, part in groups:
                    self._post_step(worker, list(part), columns, now)
        for env in skipped:
            self.rows.write_skipped_row(env)
            states.finish(env, now)
        for env in self.units.leaders_of(lost):
            self.answer_step(env)
        for worker in self.by_worker(lost):
            self.advance(worker)
        return selection.count - len(skipped)

    def _format_of(self, columns: tuple[str, ...]) -> int:
        if columns not in self._formats:
            if len(self._formats) == FORMATS:
                self._formats.clear()
                self.memory_formats.clear()
            self._formats.append(columns)
            for worker in self.workers:
                self.group.post(worker, m.Formats(self._formats))
        bits = self._formats.index(columns) << FORMAT_SHIFT
        if not self.shared or any(self.rows.buffers.actions[name].dtype == object for name in columns):
            return bits + BY_MESSAGE
        self.memory_formats[columns] = bits
        return bits

    def _post_step(self, worker: Worker, env_ids: list[int], columns: tuple[str, ...], now: float) -> None:
        index = index_of(env_ids)
        batches = [self.rows.buffers.actions[name][index] for name in columns]
        actions = [batch.tolist() if batch.dtype == object else batch.tobytes() for batch in batches]
        commands = self.queues.commands[index].tolist()
        self.group.post(worker, m.Step(env_ids, commands, actions, now, self.queues.times[SPIN]))

    def answer_step(self, leader: int) -> None:
        """Find a result for a step that a unit's instance cannot take, or cannot finish."""
        peers, rows = self.units.peers(leader), self.rows
        has_last_step, had_ended = self.states.has_last_step(leader), all(map(rows.had_ended, peers))
        for env in peers:
            if has_last_step or (had_ended and not self.settings.steps_past_end):
                self.queue_reset(env, Request(resumes=has_last_step))
                continue
            rows.write_crash_row(env, self.descriptions.of_env[env].endless)
            if rows.same_step:
                self.queue_reset(env, Request(resumes=True))
            else:
                self.states.finish(env, time.perf_counter())

    def by_worker(self, env_ids: Iterable[int]) -> dict[Worker, list[int]]:
        """In env order within each worker, as the commands in memory are taken."""
        groups: dict[Worker, list[int]] = {}
        for env in sorted(env_ids):
            groups.setdefault(self.envs[env].worker, []).append(env)
        return groups

    # Builds and resets

    def start(self) -> bool:
        """Begin building once every worker has a machine. Returns whether all envs are built."""
        if self.admission is None and all(worker.node for worker in self.workers):
            self.admission = Admission(self.group, stated=self.settings.memory.per_env is not None)
            for worker in self.workers:
                self.advance(worker)
            for spare in self.group.spares:  # only now, so that on a cluster it takes no env's room
                self.group.schedule(spare, 0.0)
        return self.states.all_built()

    def set_up(self, worker: Worker) -> None:
        settings, folder = self.settings, self.settings.log_folder
        setup = m.Setup(
            num_envs=settings.num_envs,
            num_workers=self.queues.num_workers,
            worker=worker.place,
            same_step=self._same_step,
            mode=settings.mode,
            steps_past_end=settings.steps_past_end,
            agents=settings.agents,
            batched=settings.batched,
            fatal=self._fatal,
            raw_finals=settings.raw_finals,
            misfits=settings.misfits,
            heritage=settings.heritage,
            recycle_episodes=settings.restart.recycle_episodes,
            keep_attrs=settings.restart.keep_attrs,
            keep_state=settings.restart.keep_state,
            log_dir=None if folder.path is None else str(folder.path),
            run=folder.run,
            start_timeout=settings.timeouts.start,
            sources=self.sources,
            chose_workers=settings.most_workers > len(settings.shares),
        )
        self.group.post(worker, setup, self.queues)

    def host(self, worker: Worker) -> None:
        """Give a process that has been set up the worker's rows."""
        self.assign(worker)
        if self.rows.generation:
            self.attach(worker)
        self.group.post(worker, m.Formats(self._formats))
        if self.evaluating:
            self.group.post(worker, m.Evaluating(True))
        self.advance(worker)

    def set_evaluating(self, under_way: bool) -> None:
        """No env is pending. A batched env goes on resetting itself."""
        self.evaluating = under_way
        if not self.settings.batched:
            self.rows.same_step = self._same_step and not under_way
        for worker in self.workers:
            self.group.post(worker, m.Evaluating(under_way))

    def share_sources(self, frozen: dict[str, tuple[str, bytes]]) -> None:
        """The first version of each module goes to every worker."""
        new = {path: source for path, source in frozen.items() if path not in self.sources}
        self.sources.update(new)
        for worker in self.workers + self.group.spares if new else ():
            self.group.post(worker, m.Sources(new))

    def rebuild(self, env_ids: Iterable[int]) -> None:
        """With no failure. They are not pending."""
        env_ids = self.units.with_peers(filter(self.is_built, env_ids))
        for env in env_ids:
            self.states.move_instance(env, Instance.DOWN)
        for worker in self.by_worker(env_ids):
            self.advance(worker)

    def assign(self, worker: Worker) -> None:
        crowded = self.shared and system.crowded(len(self.workers))
        # Pools begin at different cores, so that their spare workers do not all fall on the first.
        core = worker.index + os.getpid() if crowded else None
        options = {env: self.envs[env].options for env in self.units.leaders_of(worker.env_ids)}
        self.group.post(worker, m.Assign(worker.env_ids, core, options))

    def attach(self, worker: Worker) -> None:
        self.group.post(worker, m.Attach(self.rows.generation, self.rows.buffers.columns), self.rows.buffers)

    def set_options(self, options: dict[int, Pickled | None]) -> None:
        for worker, env_ids in self.by_worker(options).items():
            for env in env_ids:
                self.envs[env].options = options[env]
            self.group.post(
                worker, m.SetOptions({env: options[env] for env in self.units.leaders_of(env_ids)})
            )

    def begin_resets(self, requests: dict[int, Request]) -> None:
        """The caller's own, which also bring back envs and workers that were given up."""
        for env, request in requests.items():
            self.errors.pop(env, None)
            if self.states.instance(env) is Instance.ABANDONED:
                self.states.move_instance(env, Instance.DOWN)
            if request.seed is not None:
                self.envs[env].latest_seed = request.seed
            self.queue_reset(env, request)
        for worker in self.by_worker(requests):
            self.group.revive(worker)
            self.advance(worker)

    def queue_reset(self, env: int, request: Request) -> None:
        self.envs[env].request = request
        self.states.queue_reset(env)

    def advance(self, worker: Worker) -> None:
        """Post the builds and resets that are due."""
        self.deferred.discard(worker)
        self.downtime.update()
        launch, states, now = worker.launch, self.states, time.perf_counter()
        if launch is None or launch.leaving or self.admission is None or self.broken:
            return
        probe = self.probing and worker.index == 0
        down = [self.envs[env] for env in worker.env_ids if states.instance(env) is Instance.DOWN]
        due = [env for env in down if env.build_at <= now]
        if len(due) < len(down):
            self.deferred.add(worker)
            self.group.hurry()
        if due and self._admit(worker, resetting=False):
            for env in due:
                states.move_instance(env.index, Instance.BUILDING)
            described = self.descriptions.of_env
            orders = {env.index: env.order(appends=env.index in described) for env in self._leaders(due)}
            self.group.post(worker, m.Build(orders, probe))
        queued = [env for env in worker.env_ids if states.state(env) is State.QUEUED and self.is_built(env)]
        # A call may yet find fault with an env, in the reset that prepares it.
        if queued and not launch.calls and self._admit(worker, resetting=True):
            self.probing = probe
            self._post_reset(worker, [self.envs[env] for env in queued], probe)

    def _post_reset(self, worker: Worker, envs: list[Env], probe: bool) -> None:
        for env in envs:
            self.states.move(env.index, State.RESETTING)
            if env.request.seed is not None:
                env.given_seed = env.request.seed
        leaders = self._leaders(envs)
        env_ids = [env.index for env in leaders]
        requests = [(env.request.seed, env.request.options) for env in leaders]
        self.group.post(worker, m.Reset(env_ids, list(map(self.states.command, env_ids)), requests, probe))

    def _leaders(self, envs: list[Env]) -> list[Env]:
        return [self.envs[env] for env in self.units.leaders_of(env.index for env in envs)]

    def is_built(self, env: int) -> bool:
        return self.states.instance(env) in (Instance.LIVE, Instance.FRESH)

    def _admit(self, worker: Worker, resetting: bool) -> bool:
        assert self.admission is not None
        gate, refused = self.admission.gate(worker, resetting), [worker]
        try:
            self.admission.check_move(worker)
            refused = list(gate.waiting)
            return gate.admits(worker)
        except InsufficientMemoryError as error:
            env_ids = [env for other in refused for env in other.env_ids]
            is_new = any(env not in self.errors for env in env_ids)
            self.fail(env_ids, blamed(error, env_ids, "reset" if resetting else "build"))
            if is_new:
                self.refused(error)
            return False

    def leave_gate(self, worker: Worker, resetting: bool, through: bool) -> None:
        if self.admission is not None:
            gate = self.admission.gate(worker, resetting)
            if gate.leave(worker, through):
                for other in list(gate.waiting):
                    self.advance(other)

    # Calls

    def advance_call(self, call: Call) -> bool:
        """Ask those envs that are built and not running. Returns whether there is nothing more to wait for."""
        states = self.states
        if self.broken or any(states.instance(env) is Instance.ABANDONED for env in call.unasked):
            return True
        askable = [env for env in call.unasked if self.is_built(env) and not states.is_running(env)]
        for worker, env_ids in self.by_worker(askable).items():
            assert worker.launch is not None
            call.unasked.difference_update(env_ids)
            worker.launch.calls.append((call, env_ids))
            self.group.post(
                worker, m.Call(call.verb, call.name, {env: call.arguments[env] for env in env_ids})
            )
        return len(call.results) == len(call.arguments)

    def advance_checkpoint(self, call: Call) -> bool:
        """Like `advance_call`, but it waits for no rebuild: the env's snapshot will do."""
        for worker, env_ids in self.by_worker(call.unasked).items():
            restarting = any(map(self._is_restarting, worker.env_ids))
            for env in env_ids:
                if restarting or not self.is_built(env):
                    call.pass_over(env)
        return self.advance_call(call)

    def _is_restarting(self, env: int) -> bool:
        instance = self.states.instance(env)
        if instance is Instance.FRESH:
            return self.envs[env].ran and self.states.is_running(env)
        return instance is Instance.BUILDING

    def advance_load(self, call: Call) -> bool:
        """Like `advance_call`, for envs that have been given a checkpoint. One that is yet to be built gets it then."""
        for env in list(call.unasked):
            if self.states.instance(env) in (Instance.DOWN, Instance.ABANDONED):
                call.pass_over(env)
        return self.advance_call(call)

    # Errors

    def fail(self, env_ids: Iterable[int], error: VecEnvError) -> None:
        """Take envs out of use until the caller, who gets `error`, resets them."""
        env_ids = self.units.with_peers(env_ids)
        for env in env_ids:
            self.rows.fetch_left_behind(env)
            self.states.withdraw(env)
            self.errors.setdefault(env, error)
        self.downtime.update()
        for worker in self.by_worker(env_ids):
            self.leave_gate(worker, resetting=True, through=False)

    def start_afresh(self) -> None:
        """With `num_workers=0` an interrupt can land anywhere, so after one every env is built again."""
        self.group.disconnect(self.workers[0])
        self.group.poller.inbox.clear()
        for env in self.envs:
            self.rows.fetch_left_behind(env.index)
            self.states.move_instance(env.index, Instance.DOWN)
            self.states.withdraw(env.index)
            env.count_restart()

    def break_down(self, error: VecEnvError) -> None:
        """From now on every use of the pool raises `error`."""
        self.broken = self.errors[None] = error
