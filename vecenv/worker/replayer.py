"""Playing a recording on a new instance of its env, in rows that the trainer does not see."""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import os
import pickle
from collections.abc import Iterator
from time import perf_counter
from typing import Any

from vecenv.data.buffers import ENDED
from vecenv.data.recordings import CALL_EFFECT, SET_ATTR, Change, Stretch
from vecenv.system import trees
from vecenv.transport import messages as m
from vecenv.transport.heartbeat import COMMANDS, REPLAYING, phase_word
from vecenv.transport.messages import Phase
from vecenv.worker.comparison import Comparison
from vecenv.worker.driver import EnvDriver
from vecenv.worker.host import Host
from vecenv.worker.reporter import Reporter

_MUCH_GROWTH = 0.25  # of the worker's size after the replay


class Replayer:
    """One replay. It stops at the first fault, at its deadline and, if it is strict, at the first difference."""

    def __init__(self, order: m.Replay, host: Host, driver: EnvDriver, reporter: Reporter) -> None:
        self._order = order
        self._host = host
        self._driver = driver
        self._reporter = reporter
        self._writer = driver.writer
        self._runner = runner = host.runners[order.env]
        self._row = order.env if order.row is None else order.row
        word = phase_word(order.env - self._writer.env_ids.start)
        self._members = [(runner.adapter, order.env, self._row, word, runner.resident)]
        self._comparison = Comparison(order.recording, self._row)
        self._changes = collections.deque(order.recording.changes)
        self._deadline = perf_counter() + (order.timeout or math.inf)
        self._step = 0  # of the latest row, in its episode
        self._steps_played = 0  # in the episode of the latest step
        self._payload: dict[str, Any] = {}  # of the latest row
        self._problem: str | None = None
        self._carried = set(order.carried)
        self._lacks: set[str] = set()  # attributes that the earlier instance carried into this episode
        self._first_size = math.inf  # of the worker, after the first reset

    def run(self) -> m.Replayed:
        order = self._order
        with self._aside():
            try:
                self._play()
            except Exception as error:
                self._reporter.note_fault(self._runner, error)
            self._comparison.catch_up()
            faults = self._reporter.take_faults()
            if faults:
                self._problem = f"failed after step {self._step}: {faults[0].summary}"
            problem = self._comparison.difference or self._problem
            is_kept = not (problem or self._lacks)
            row = None if not is_kept or order.row is None else self._last_row()
        with contextlib.suppress(Exception):  # its simulator may have died, which its next use will show
            self._runner.end_replay(is_kept)
            if not self._driver.evaluating:
                self._runner.end_task()
        self._host.snapshots.add(self._runner)  # the recording may have given it something to keep
        return m.Replayed(
            order.env,
            problem,
            is_unlike=bool(faults or self._comparison.difference),
            has_grown=order.weighs and self._first_size < (1 - _MUCH_GROWTH) * _size(),
            steps=self._steps_played,
            lacks=self._lacks,
            row=row,
            needs_own_worker=order.probe and self._runner.needs_own_worker,
        )

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        """The worker's own settings come back afterwards."""
        host = self._host
        driver = self._driver
        env = self._order.env
        options = host.options.get(env)
        host.options[env] = self._order.recording.options
        host.start_budget.is_replaying = True
        self._reporter.heartbeat[REPLAYING] = True
        try:
            with self._writer.in_private():
                yield
        finally:
            self._reporter.heartbeat[REPLAYING] = False
            host.start_budget.is_replaying = False
            host.options[env] = options
            self._runner.adapter.evaluating = driver.evaluating

    def _play(self) -> None:
        recording = self._order.recording
        self._reporter.enter(Phase.RESTORE, self._order.env)
        if self._runner.has_begun:  # a spare, which is too dear to throw away
            self._carried |= self._runner.state.compare_carried(recording.start.state).keys()
        self._runner.begin_replay(recording.start, recording.attributes, self._carried)
        if len(self._writer.env_ids) == 1:
            self._host.earlier_episodes = recording.start.earlier_episodes
        rows = ((stretch, place) for stretch in recording.stretches for place in range(stretch.rows))
        for count in itertools.count():
            while self._changes and self._changes[0].after <= count:
                self._apply(self._changes.popleft())
            row = next(rows, None)
            if self._must_stop() or row is None:
                return
            if perf_counter() > self._deadline:
                self._problem = f"passed its timeout of {self._order.timeout:g} s"
                return
            self._play_row(*row)
            if not count:
                self._after_first_reset()

    def _after_first_reset(self) -> None:
        order = self._order
        if order.weighs:
            self._first_size = _size()
        if order.is_strict and not self._reporter.faults:
            compared = self._runner.state.compare_carried(order.recording.start.state)
            self._lacks = {key for key, is_alike in compared.items() if not is_alike} - self._carried

    def _must_stop(self) -> bool:
        for action, error in self._runner.take_problems().items():
            self._problem = f"could not {action} ({error})"
        is_unlike = self._comparison.difference or self._problem
        return bool(self._reporter.faults or (is_unlike and self._order.is_strict))

    def _apply(self, change: Change) -> None:
        env = self._order.env
        self._reporter.enter(Phase.CALL, env)
        if change.value is not None and change.kind == SET_ATTR:
            self._runner.answer("set_attr", change.name, change.value.open())
        elif change.value is not None and change.kind == CALL_EFFECT:
            self._runner.state.load({change.name: change.value.data})
        else:
            self._host.options[env] = change.value

    def _play_row(self, stretch: Stretch, place: int) -> None:
        writer = self._writer
        self._reporter.heartbeat[COMMANDS] += 1
        writer.buffers.outcomes[self._row] = 0
        if stretch.columns is None:
            self._driver.end_episode(self._runner)
            self._driver.begin_episode(self._order.env, self._row, stretch.seed, stretch.options)
            self._step = self._steps_played = 0
        else:
            writer.action_columns = stretch.columns
            self._take_step([_value(column, place) for column in stretch.actions])
        self._payload = writer.payloads.pop(self._row, {})
        if not self._reporter.faults:
            self._comparison.add(writer.buffers, self._payload, self._step, self._runner.adapter.ended)

    def _take_step(self, values: list[Any]) -> None:
        self._reporter.enter(Phase.STEP)
        no_step: list[int] = []
        ended = self._driver.step(self._members, [values[0] if len(values) == 1 else tuple(values)], no_step)
        if self._reporter.faults:
            return
        self._step = self._steps_played = 0 if no_step else self._step + 1
        if ended and self._order.recording.start.autoresets:
            self._writer.cells["flags"][self._row] = ENDED
            self._writer.payloads.pop(self._row, None)
            self._driver.begin_episode(self._order.env, self._row)
            self._step = 0

    def _last_row(self) -> m.Completion:
        """For a pool that goes on from a checkpoint. It has counted the episode that this row may end."""
        writer = self._writer
        row = self._row
        if not self._step:
            info_flags = writer.cells["flags"][row] & ~ENDED
            writer.buffers.outcomes[row] = 0
            writer.cells["flags"][row] = info_flags
        writer.cells["episode_over"][row] = False
        for key in self._payload.keys() & {"info", "obs"}:
            writer.add_payload(row, key, self._payload[key])
        writer.store_payloads([row])
        return m.Completion(**writer.export([row]))


def _value(column: Any, place: int) -> Any:
    """A copy, which the env may keep or change."""
    return pickle.loads(column[place]) if column.dtype == object else column[place].copy()


def _size() -> int:
    """Of the worker's process tree."""
    return sum(trees.system.resident(process.pid) for process in trees.walk([os.getpid()]))
