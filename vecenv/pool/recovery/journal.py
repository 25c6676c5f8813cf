"""The trainer's log of each env since its latest start: its actions, the digests of its rows, and the caller's changes.

Rows, starts and changes each have a sequence number, which is the order in which the worker met them. So they may
be noted late, or twice.
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from vecenv.data.buffers import ENDED, FINAL, STEP_TIME_UNIT
from vecenv.data.digests import RowDigests
from vecenv.data.pickling import Pickled
from vecenv.data.recordings import (
    SET_ATTR,
    SET_OPTIONS,
    Change,
    EpisodeStart,
    Recording,
    Stretch,
    join_digests,
)
from vecenv.pool.batch import Batch
from vecenv.pool.members import EnvRecord
from vecenv.pool.recovery.intake import Intake, Segment
from vecenv.pool.recovery.row_blocks import EnvRows, RowBlock, RowBlocks
from vecenv.pool.rows import Rows
from vecenv.pool.states import EnvStates, State, StateChange
from vecenv.sizes import format_size
from vecenv.transport.queues import ORDERED_RESET, SEQUENCE_SHIFT, Queues, fence, format_of

ENV_LIMIT = 8 << 20  # bytes
POOL_LIMIT = 1 << 30
NO_EPISODE = "it had no episode under way"
# Bytes of rows that may wait to be digested: for each env, and at most.
_UNDIGESTED_EACH = 512 << 10
_MOST_UNDIGESTED = 64 << 20
_LARGEST_SEGMENT = 4 << 20
_NEVER = np.iinfo(np.int64).max


@dataclass
class _Track:
    """What the journal has on one env, besides its rows."""

    start: EpisodeStart | None = None
    reset_options: Pickled | None = None  # of that start's reset
    earlier: Recording | None = None  # from a checkpoint, in place of a start
    problem: str = NO_EPISODE  # why it has neither
    lost_at: int = -1  # a start up to this sequence number is of no use
    # As they were at its start.
    attributes: dict[str, Pickled] = field(default_factory=dict)
    options: Pickled | None = None
    changes: deque[Change] = field(default_factory=deque)


def _size_of(change: Change) -> int:
    return 256 + (0 if change.value is None else change.value.size)


class Journal:
    """`note` runs in the caller's thread, and may be interrupted. All else runs behind the shield."""

    def __init__(self, queues: Queues, states: EnvStates, rows: Rows, envs: list[EnvRecord]) -> None:
        self.is_on = False  # some env has a start
        self._most_undigested = min(_UNDIGESTED_EACH * len(envs), _MOST_UNDIGESTED)
        self._segment_size = min(self._most_undigested // 2, _LARGEST_SEGMENT)
        self.room = self._segment_size  # bytes, until `tidy` is due
        self.formats: tuple[
            tuple[str, ...], ...
        ] = ()  # the action columns that each format number stands for
        self._queues = queues
        self._states = states
        self._rows = rows
        self._envs = envs
        self._limit = min(ENV_LIMIT, POOL_LIMIT // len(envs))
        self._tracks = [_Track() for _ in envs]
        self._changed: set[int] = set()  # the envs that have changes
        self._new_starts: dict[int, tuple[int, Any, Pickled | None]] = {}  # each with its command and options
        self._since = np.full(len(envs), _NEVER)  # the sequence number of each env's first row
        self._row_bytes = np.zeros(len(envs), np.int64)
        self._other_bytes = np.zeros(len(envs), np.int64)
        self._blocks = RowBlocks()
        self._intakes = [Intake(queues, rows, ())]  # the last is in use
        self._segments: deque[Segment] = deque()

    # Noting

    def note(self, change: StateChange, payloads: dict[int, dict[str, Any]]) -> None:
        """These rows have finished. Their envs' commands and actions are still in place."""
        intake = self._intakes[-1]
        rows = self._rows
        if intake.key != (rows.buffers, self.formats, len(rows.signatures)):
            intake = Intake(self._queues, rows, self.formats)
            self._intakes.append(intake)
        if payloads:
            self._note_payloads(intake, payloads)
            if not self.is_on:
                return
        if change.taps is None or change.taps[0] is not intake:
            change.taps = intake.taps_for(change)
        _, env_ids, taps, size = change.taps
        pieces = [env_ids]
        for tap in taps:
            pieces.append(tap())
        intake.pieces += pieces
        self.room -= size

    def _note_payloads(self, intake: Intake, payloads: dict[int, dict[str, Any]]) -> None:
        count = len(self._envs)
        for row, payload in payloads.items():
            if row >= FINAL * count:
                continue
            if "start" in payload:
                env = row % count
                self.is_on = True
                self._new_starts[env] = (
                    self._queues.commands.item(env),
                    payload["start"],
                    self._envs[env].request.options,
                )
            if self.is_on:
                intake.digests.note_payload(row, payload)

    def note_blocks(self, blocks: list[RowBlock], starts: dict[int, tuple[int, Any]]) -> None:
        """Rows from a tape, which are later than all others of their envs. Each start has its row's command."""
        self.is_on = True
        for env, (command, fields) in starts.items():
            self._new_starts[env] = command, fields, None
        self.tidy(digests_all=True)
        for block in blocks:
            self._keep(block.since(self._since))

    def note_change(self, env: int, change: Change) -> None:
        self._tracks[env].changes.append(change)
        self._changed.add(env)
        self._other_bytes[env] += _size_of(change)
        self.room -= _size_of(change)
        if self.room < 0:
            self.tidy()

    def lose(self, env: int, problem: str, after: int | None = None) -> None:
        """Its log is of no use until a start that is later than this sequence number, or than now."""
        track = self._tracks[env]
        track.lost_at = max(track.lost_at, self._queues.sequence if after is None else after)
        has_log = track.start is not None or track.earlier is not None
        if not has_log or self._since[env] <= track.lost_at:
            self._drop(env, problem)

    def adopt(self, env: EnvRecord, recording: Recording | str) -> None:
        """From a checkpoint: its episode under way, or why there is none. It is not pending."""
        self._queues.sequence += 1
        self.lose(env.index, recording if isinstance(recording, str) else "")
        track = self._tracks[env.index]
        track.attributes = dict(env.kept.attributes)
        track.options = env.options
        track.changes.clear()
        self._other_bytes[env.index] = 0
        if isinstance(recording, Recording):
            self.is_on = True
            track.earlier = recording
            self._since[env.index] = self._queues.sequence
            self._other_bytes[env.index] = recording.nbytes

    def _drop(self, env: int, problem: str) -> None:
        track = self._tracks[env]
        if track.earlier is not None:
            self._other_bytes[env] -= track.earlier.nbytes
        track.start = None
        track.earlier = None
        track.problem = problem
        self._since[env] = _NEVER
        self._row_bytes[env] = 0

    # Digesting

    def tidy(self, digests_all: bool = False) -> None:
        """Forget what no replay needs, and digest as much of the rest as may not wait."""
        self._adopt_starts()
        self._seal()
        segments = self._segments
        needed_from = self._since.min()
        while segments and segments[0].sequence < needed_from:
            segments.popleft()
        while segments and (digests_all or sum(one.size for one in segments) > self._most_undigested):
            self._digest(segments.popleft())
        for env in list(self._changed):
            self._merge_changes(env)
        is_over = (self._row_bytes + self._other_bytes > self._limit) & (self._since != _NEVER)
        for env in is_over.nonzero()[0].tolist():
            self._drop(env, f"its episode's log passed the limit of {format_size(self._limit)}")
        self._blocks.tidy(self._since, int(self._row_bytes.sum()))

    def _seal(self) -> None:
        size = self._segment_size - self.room
        self.room = self._segment_size
        for intake in self._intakes:
            if intake.pieces:
                self._segments.append(intake.seal(self._queues.sequence, size))
        del self._intakes[:-1]

    def _digest(self, segment: Segment) -> None:
        self._keep(segment.intake.block_of(segment.pieces, self._since))

    def _keep(self, block: RowBlock | None) -> None:
        if block:
            sizes = np.bincount(block.env_ids, block.sizes(), len(self._envs)).astype(np.int64)
            self._row_bytes += sizes
            self._blocks.add(block, int(sizes.sum()))

    def _adopt_starts(self) -> None:
        for env, (command, fields, options) in self._new_starts.items():
            sequence = command >> SEQUENCE_SHIFT
            track = self._tracks[env]
            if sequence > track.lost_at and sequence != self._since[env]:
                self._drop(env, "a part of its state could not be saved")
                if fields is not None:
                    track.start = EpisodeStart(*fields)
                    track.reset_options = options if format_of(command) == ORDERED_RESET else None
                    self._since[env] = sequence
        self._new_starts.clear()

    def _merge_changes(self, env: int) -> None:
        """Those that came before its start, or before any that it can still get."""
        track = self._tracks[env]
        before: float = self._since.item(env)
        if before == _NEVER:
            is_pending = self._states.is_pending(env)
            before = self._queues.commands.item(env) >> SEQUENCE_SHIFT if is_pending else math.inf
        while track.changes and track.changes[0].after < before:
            change = track.changes.popleft()
            self._other_bytes[env] -= _size_of(change)
            if change.kind == SET_OPTIONS:
                track.options = change.value
            elif change.kind == SET_ATTR and change.value is not None:
                track.attributes.pop(change.name, None)  # they are set in this order
                track.attributes[change.name] = change.value
        if not track.changes:
            self._changed.remove(env)

    def release(self) -> None:
        self.is_on = False
        self._intakes = [Intake(self._queues, self._rows, ())]
        self._segments.clear()
        self._blocks = RowBlocks()
        self._tracks = [_Track() for _ in self._envs]
        self._new_starts.clear()
        self._since[:] = _NEVER
        self._row_bytes[:] = 0
        self._other_bytes[:] = 0

    # Reading

    def recordings(self, env_ids: list[int]) -> dict[int, Recording | str]:
        """For each of these envs, all that it has finished; or else why that is not known."""
        states = self._states
        running = set(filter(states.is_running, env_ids))
        unreceived = [env for env in env_ids if states.is_pending(env) and env not in running]
        if unreceived:
            fence()
            change = states.as_they_stand(states.select(unreceived))
            batch = Batch(self._rows, change)
            batch.read()
            self.note(change, batch.payloads)
        self.tidy(digests_all=True)
        logged = [env for env in env_ids if self._since[env] != _NEVER]
        rows = {env: EnvRows(self._tracks[env].earlier is None) for env in logged}
        self._blocks.hand_out(rows, self._since)
        recordings: dict[int, Recording | str] = {env: self._tracks[env].problem for env in env_ids}
        for env, own in rows.items():
            if own.stretches or self._tracks[env].earlier is not None:
                recordings[env] = self._recording(env, own, env in running)
        return recordings

    def _recording(self, env: int, rows: EnvRows, is_running: bool) -> Recording:
        track = self._tracks[env]
        earlier = track.earlier
        stretches = rows.stretches
        if earlier is None:
            assert track.start is not None
            earlier = Recording(track.start, dict(track.attributes), track.options, [])
            stretches = [Stretch(1, seed=track.start.seed, options=track.reset_options), *stretches[1:]]
        is_only_loaded = not stretches and self._states.of_env[env] == State.UNRESET
        before = earlier.rows
        places = before + rows.sequences.searchsorted([change.after for change in track.changes], "right")
        changes = [change._replace(after=place) for change, place in zip(track.changes, places.tolist())]
        return replace(
            earlier,
            stretches=earlier.stretches + stretches,
            changes=earlier.changes + changes,
            digests=join_digests([(before, earlier.digests), (len(rows.sequences), rows.digests)]),
            last=earlier.last if is_only_loaded else self._last_row(env, is_running),
            seconds=earlier.seconds + rows.step_time * STEP_TIME_UNIT,
        )

    def _last_row(self, env: int, is_running: bool) -> dict[str, int]:
        """From the buffers and not from the log, so a replay must arrive at just what the caller has."""
        own, before, _ = self._states.rows_of(range(env, env + 1))
        row = before.start if is_running else own.start
        buffers = self._rows.buffers
        has_agents = any(column.shown_by for column in buffers.columns.values())
        if (
            has_agents and buffers.flags[row] & ENDED and not self._rows.same_step
        ):  # it may have been skipped since
            return {}
        return RowDigests(buffers).whole(row)
