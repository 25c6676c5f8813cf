"""All that a pool knows. The caller and the handlers write here, and `reconcile` acts on what it finds."""

from __future__ import annotations

import enum
import os
import secrets
from collections.abc import Iterable

from vecenv.data.descriptions import Descriptions
from vecenv.data.pickling import Pickled
from vecenv.data.recordings import SET_OPTIONS, Change
from vecenv.errors import VecEnvError
from vecenv.pool.members import NEVER, EnvRecord, ResetRequest, WorkerRecord
from vecenv.pool.recovery.failures import RestartBudget
from vecenv.pool.recovery.journal import NO_EPISODE, Journal
from vecenv.pool.rows import Rows
from vecenv.pool.states import EnvStates, Instance
from vecenv.settings import Settings
from vecenv.system.trees import system
from vecenv.transport.queues import ORDERED_RESET, UNPLAYED, Queues, format_of


class Sharing(enum.Enum):
    """Whether envs go on sharing workers."""

    PROBING = enum.auto()  # the first env may yet turn out to need a process of its own
    MUST_SEPARATE = enum.auto()  # it has
    DECIDED = enum.auto()


class Facts:
    """The pool's envs, workers, rows and errors. Nothing here sends a message or starts a process."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.shared = not settings.zeromq and not settings.inline
        self.same_step = settings.same_step
        self.queues = Queues(settings.num_envs, len(settings.env_vars), shared=self.shared)
        self.states = EnvStates(self.queues)
        self.rows = Rows(self.queues, self.states, self.shared, self.same_step)
        self.descriptions = Descriptions()
        self.objects = _env_records(settings)
        self.envs = [env for env in self.objects for _ in env.env_ids]  # by row
        self.journal = Journal(self.queues, self.states, self.rows, self.envs)
        # The bits of a command that stand for some action columns, where memory can carry those.
        self.memory_formats: dict[tuple[str, ...], int] = {}
        self.is_loaded = False  # from a checkpoint, and neither reset nor resumed since
        self.workers: list[WorkerRecord] = []
        self.unsettled: set[WorkerRecord] = set()  # something has changed for them since `reconcile` last ran
        self.assign(settings.shares)
        places = range(len(self.workers), len(self.workers) + settings.restart.spares)
        self.spares = [WorkerRecord(i, RestartBudget(settings.restart), i, launch_at=NEVER) for i in places]
        self.sharing = Sharing.PROBING if settings.most_workers > len(self.workers) else Sharing.DECIDED
        self.idle_size: int | None = None  # of a worker with one env, if the envs have turned out to wait
        # The workers whose envs may yet move to further ones, and those further ones until they have them.
        self.untimed = {one for one in self.workers if len(one.envs) > 1 and self.sharing is Sharing.PROBING}
        self.newcomers: list[WorkerRecord] = []
        self.evaluating = False
        self.agents_episodes: list[tuple[float, int]] = []  # from tapes, and not yet counted
        self.sources: dict[str, tuple[str, bytes]] = {}  # the user's modules, as the run first imported them
        self.errors: dict[int | None, VecEnvError] = {}  # by env, and not yet raised
        self.unlogged_errors: list[VecEnvError] = []  # they end the run, and have no event yet
        self.broken: VecEnvError | None = None  # an error that no reset mends

    def assign(self, shares: list[range]) -> None:
        """Give each share of the envs to a worker. Workers are added as needed."""
        crowded = self.shared and system.crowded(len(shares))
        for index, share in enumerate(shares):
            if index == len(self.workers):
                self.workers.append(WorkerRecord(index, RestartBudget(self.settings.restart), index))
            self.give(self.workers[index], share)
            # Pools begin at different cores, so that their surplus workers do not all fall on the first.
            self.workers[index].core = index + os.getpid() if crowded else None

    def give(self, worker: WorkerRecord, share: range) -> None:
        worker.env_ids = share
        worker.envs = self.objects_of(share)
        for env in worker.envs:
            env.worker = worker.index
        self.unsettled.add(worker)

    def stop_timing(self, workers: Iterable[WorkerRecord]) -> None:
        """Their envs stay with them."""
        stopped = self.untimed.intersection(workers)
        self.untimed -= stopped
        self.unsettled |= stopped
        settings = self.settings
        is_replayed = settings.restart.replay and any(
            one.replayable for one in self.descriptions.of_env.values()
        )
        if stopped and not (self.untimed or is_replayed or settings.log_folder.path):
            self.journal.release()

    @property
    def all_workers(self) -> list[WorkerRecord]:
        return self.workers + self.spares + self.newcomers

    def worker_of(self, env: int) -> WorkerRecord:
        return self.workers[self.envs[env].worker]

    def objects_of(self, env_ids: Iterable[int]) -> list[EnvRecord]:
        """The env objects that fill these rows, each once."""
        return list(dict.fromkeys(self.envs[env] for env in env_ids))

    def by_worker(self, env_ids: Iterable[int]) -> dict[WorkerRecord, list[int]]:
        """In env order within each worker, as the commands in memory are taken."""
        groups: dict[WorkerRecord, list[int]] = {}
        for env in sorted(env_ids):
            groups.setdefault(self.worker_of(env), []).append(env)
        return groups

    def is_at_work(self, env: int) -> bool:
        """On something that a reset cannot take the place of."""
        record = self.envs[env]
        is_owed = record.resumption is not None and (
            record.resumption.is_of_checkpoint or record.request.resumes
        )
        return self.states.is_with_worker(env) or (is_owed and self.states.is_running(env))

    def has_resumptions(self, worker: WorkerRecord) -> bool:
        return any(env.resumption is not None for env in worker.envs)

    def unsettle_all(self) -> None:
        self.unsettled.update(self.all_workers)

    def format_number(self, columns: tuple[str, ...]) -> int:
        """What stands for these action columns in a command. Workers have yet to be told of a new one."""
        journal = self.journal
        if columns not in journal.formats:
            number = len(journal.formats) if len(journal.formats) < UNPLAYED else self._free_a_format()
            journal.formats = (*journal.formats[:number], columns, *journal.formats[number + 1 :])
            self.unsettle_all()
        return journal.formats.index(columns)

    def _free_a_format(self) -> int:
        """One that the command of no pending env names."""
        pending = [env.index for env in self.objects if self.states.is_pending(env.index)]
        free = set(range(UNPLAYED)).difference(format_of(self.queues.commands[pending]).tolist())
        if not free:
            raise ValueError(
                f"the running envs' actions have {UNPLAYED} combinations of dtypes: call recv() first"
            )
        self.memory_formats.pop(self.journal.formats[min(free)], None)
        return min(free)

    # What the caller wants

    def request_resets(self, requests: dict[int, ResetRequest]) -> None:
        """These also bring back envs that were given up."""
        self.rows.in_use = True
        if self.is_loaded:
            self.is_loaded = False
            for env in self.objects:
                if env.resumption is None:
                    self.journal.lose(env.index, NO_EPISODE)
        for index in requests:
            self.errors.pop(index, None)
        for env in self.objects_of(requests):
            if self.states.instances[env.index] == Instance.ABANDONED:
                self.states.move_instance(env.env_ids, Instance.DOWN)
            env.request = requests[env.index]
            if env.request.seed is not None:
                env.latest_seed = env.request.seed
            is_resumed = env.resumption is not None and env.resumption.is_of_checkpoint
            self.states.queue_reset(env.env_ids, UNPLAYED if is_resumed else ORDERED_RESET)
            self.unsettled.add(self.workers[env.worker])

    def request_rebuilds(self, env_ids: Iterable[int]) -> None:
        """Of envs that are not pending, and have not failed."""
        for env in self.objects_of(env_ids):
            if self.states.instances[env.index] <= Instance.FRESH:
                self.states.move_instance(env.env_ids, Instance.DOWN)
                self.unsettled.add(self.workers[env.worker])

    def set_options(self, options: dict[int, Pickled | None]) -> None:
        for env in self.objects_of(options):
            env.options = options[env.index]
            self.journal.note_change(env.index, Change(self.queues.sequence, SET_OPTIONS, "", env.options))
            self.unsettled.add(self.workers[env.worker])

    def set_evaluating(self, under_way: bool) -> None:
        """No env is pending. A batched env goes on resetting itself."""
        self.evaluating = under_way
        for env in self.objects:
            self.set_task_kwargs(env, None)
            for index in env.env_ids if under_way else ():
                self.errors.pop(index, None)
        if not self.settings.batched:
            self.rows.same_step = self.same_step and not under_way
        self.unsettle_all()

    def drop_resumption(self, env: EnvRecord, reason: str) -> None:
        """An instance that is in its replay goes down once that has ended."""
        if self.states.instances[env.index] == Instance.REPLAYING and not env.is_replaying:
            self.states.move_instance(env.env_ids, Instance.DOWN)
        env.end_resumption(reason)

    def set_task_kwargs(self, env: EnvRecord, kwargs: Pickled | None) -> None:
        """It is not pending. `reconcile` then replaces an instance that has others."""
        if kwargs is env.task_kwargs:
            return
        env.task_kwargs = kwargs
        self.drop_resumption(env, "its task had ended")
        env.reseed()
        self.journal.lose(env.index, NO_EPISODE)
        self.unsettled.add(self.workers[env.worker])

    # Errors

    def fail(self, env_ids: Iterable[int], error: VecEnvError) -> None:
        """Take envs out of use until the caller, who gets `error`, resets them."""
        for env in self.objects_of(env_ids):
            self.states.withdraw(env.env_ids)
            if not self.is_loaded:
                self.journal.lose(env.index, NO_EPISODE)
            for index in env.env_ids:
                self.errors.setdefault(index, error)
            self.unsettled.add(self.workers[env.worker])

    def withdraw_all(self) -> None:
        """Leave every env in need of a reset."""
        for env in self.objects:
            self.states.withdraw(env.env_ids)

    def break_down(self, error: VecEnvError) -> None:
        """From now on every use of the pool raises `error`."""
        self.broken = error
        self.errors[None] = error


def _env_records(settings: Settings) -> list[EnvRecord]:
    first = secrets.randbelow(1 << 30) if settings.seed is None else settings.seed
    each_alone = (range(i, i + 1) for i in range(settings.num_envs))
    records = []
    for env_ids in settings.shares if settings.batched else each_alone:
        seed = first + env_ids.start
        record = EnvRecord(
            index=env_ids.start,
            env_ids=env_ids,
            worker=0,
            factory=settings.factories[env_ids.start],
            budget=RestartBudget(settings.restart),
            latest_seed=seed,
            ctx_seed=seed,
            first_seed=None if settings.seed is None else seed,
        )
        records.append(record)
    return records
