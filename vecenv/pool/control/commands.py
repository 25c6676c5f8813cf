"""Telling workers what they need to know, and sending the steps that need more than a command in memory."""

from __future__ import annotations

import itertools
import time

import numpy as np

from vecenv.data.buffers import index_of
from vecenv.data.pickling import Pickled
from vecenv.pool.control.processes import Processes
from vecenv.pool.facts import Facts
from vecenv.pool.members import EnvRecord, WorkerRecord
from vecenv.pool.states import Instance, Selection, State
from vecenv.settings import Settings
from vecenv.transport import messages as m
from vecenv.transport.queues import BY_MESSAGE, FORMAT_SHIFT, LATEST, SPIN, UNPLAYED, fence, format_of


def setup_for(settings: Settings) -> m.Setup:
    folder = settings.log_folder
    return m.Setup(
        num_envs=settings.num_envs,
        num_workers=len(settings.env_vars),
        same_step=settings.same_step,
        mode=settings.mode,
        agents=settings.agents,
        adapter=settings.adapter,
        batched=settings.batched,
        fatal=Pickled(settings.restart.fatal, "restart.fatal", live=settings.inline),
        raw_finals=settings.raw_finals,
        inherited=settings.inherited,
        recycle_episodes=settings.restart.recycle_episodes,
        keep_attrs=settings.restart.keep_attrs,
        keep_state=settings.restart.keep_state,
        log_dir=None if folder.path is None else str(folder.path),
        run=folder.run,
        timeouts=settings.timeouts,
        chose_workers=settings.most_workers > len(settings.shares),
        replay=settings.restart.replay,
    )


class Commands:
    """The trainer's words to its workers, but for builds and resets, which `reconcile` orders."""

    def __init__(self, facts: Facts, processes: Processes) -> None:
        self._facts = facts
        self._queues = facts.queues
        self._processes = processes
        self._setup = setup_for(facts.settings)

    def configure(self, worker: WorkerRecord) -> None:
        """Tell a worker's process what has changed since it was last told, which at first is everything."""
        facts = self._facts
        process = worker.process
        assert process is not None
        known = process.configuration
        if known is m.UNCONFIGURED:
            setup = self._setup._replace(worker=worker.place, sources=facts.sources)
            self._processes.post(worker, setup, self._queues)
            known = known._replace(sources=facts.sources)
        process.configuration = wanted = m.Configure(
            env_ids=worker.env_ids,
            core=worker.core,
            generation=facts.rows.generation,
            columns=facts.rows.buffers.columns,
            formats=facts.journal.formats,
            evaluating=facts.evaluating,
            may_move=worker in facts.untimed or worker in facts.newcomers,
            options={env.index: env.options for env in worker.envs},
            sources=facts.sources,
        )
        if wanted == known:
            return
        options = {env: one for env, one in wanted.options.items() if one is not known.options.get(env)}
        sources = {path: one for path, one in wanted.sources.items() if path not in known.sources}
        buffers = None if wanted.generation == known.generation else facts.rows.buffers
        self._processes.post(worker, wanted._replace(options=options, sources=sources), buffers)

    # Steps

    def wake(self, selection: Selection) -> None:
        """Wake the workers that sleep, and have a running env among these."""
        facts = self._facts
        is_few = selection.count < len(facts.workers)
        running = b"" if is_few else (self._queues.commits != self._queues.commands).tobytes()
        for worker in set(map(facts.worker_of, selection.env_ids)) if is_few else facts.workers:
            if not self._queues.asleep[worker.place] or worker.process is None:
                continue
            if is_few or running.find(1, worker.env_ids.start, worker.env_ids.stop) >= 0:
                worker.process.connection.wake()

    def publish_again(self) -> None:
        """An interrupt may have come between a step's command and its wake-up."""
        fence()
        self._queues.latest[LATEST] = self._queues.sequence
        self.wake(self._facts.states.everyone)

    def send_steps(self, selection: Selection, columns: tuple[str, ...], parts: np.ndarray | None) -> int:
        """Begin a step from the action buffer. Returns how many envs were not skipped."""
        states = self._facts.states
        now = time.perf_counter()
        bits = self._format_of(columns)
        change = states.plan_plain_send(selection)
        skipped = 0
        if change is None:
            healthy, skipped = self._set_aside_unfit(selection.env_ids, bits, now)
            change = states.plan_send(states.select(healthy))
        if columns in self._facts.memory_formats:
            states.send(change, bits, now, parts)
            self.wake(change.selection)
        else:
            states.send(change, bits + BY_MESSAGE, now, parts)
            self._post_steps(change.selection.env_ids, columns, parts, now)
        return selection.count - skipped

    def send_again(self, env: EnvRecord) -> None:
        """A step that no instance has taken. Its actions are still in the action buffer."""
        facts = self._facts
        facts.states.send_again(env.env_ids)
        columns = facts.journal.formats[format_of(self._queues.commands.item(env.index))]
        self._post_steps(list(env.env_ids), columns, None, time.perf_counter())

    def _set_aside_unfit(self, env_ids: list[int], bits: int, now: float) -> tuple[list[int], int]:
        """Returns the envs that can step, and how many were skipped since they have ended.

        The others have lost their instances. They count as stepping, and `reconcile` answers for them.
        """
        facts = self._facts
        states = facts.states
        skipped = [env for env in env_ids if states.of_env[env] == State.ENDED]
        others = [env for env in env_ids if states.of_env[env] != State.ENDED]
        lost = [env for env in others if states.instances[env] != Instance.LIVE]
        for group, own_bits in ((skipped, UNPLAYED << FORMAT_SHIFT), (lost, bits)):
            states.send(states.plan_send(states.select(group)), own_bits + BY_MESSAGE, now)
        for record in facts.objects_of(skipped):
            facts.rows.write_skipped_rows(record.env_ids)
            states.finish(record.env_ids, now)
        facts.unsettled.update(facts.by_worker(lost))
        return [env for env in others if states.instances[env] == Instance.LIVE], len(skipped)

    def _format_of(self, columns: tuple[str, ...]) -> int:
        facts = self._facts
        bits = facts.format_number(columns) << FORMAT_SHIFT
        for worker in facts.workers:
            if worker.process is not None and worker.process.configuration.formats != facts.journal.formats:
                self.configure(worker)
        are_numbers = all(facts.rows.buffers.actions[name].dtype != object for name in columns)
        if facts.shared and are_numbers and not facts.untimed:
            facts.memory_formats[columns] = bits
        return bits

    def _post_steps(
        self, env_ids: list[int], columns: tuple[str, ...], parts: np.ndarray | None, now: float
    ) -> None:
        facts = self._facts
        for worker, own in facts.by_worker(env_ids).items():
            assert worker.process is not None
            probe = worker in facts.untimed
            if probe:
                worker.process.probed.update(own)
            groups = (
                [own] if parts is None else [list(part) for _, part in itertools.groupby(own, parts.item)]
            )
            for group in groups:
                index = index_of(group)
                actions = [_packed(facts.rows.buffers.actions[name][index]) for name in columns]
                commands = self._queues.commands[index].tolist()
                spin = self._queues.times[SPIN]
                self._processes.post(worker, m.Step(group, commands, actions, now, spin, probe))


def _packed(actions: np.ndarray) -> bytes | list[bytes]:
    return actions.tolist() if actions.dtype == object else actions.tobytes()
