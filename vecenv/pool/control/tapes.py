"""Taking in a worker's tape, so that the pool stands as if it had sent and received each of those steps itself.

The step that was under way is then an ordinary one. Its completion follows, or else the rules for a lost step apply.
"""

from __future__ import annotations

import time
from typing import Any

import numpy as np

from vecenv.data import tapes
from vecenv.data.buffers import FINAL
from vecenv.data.digests import RowDigests
from vecenv.data.infos import count_of_keys
from vecenv.errors import InsufficientMemoryError, VecEnvError, also_of_class, class_of
from vecenv.pool.facts import Facts
from vecenv.pool.members import WorkerProcess, WorkerRecord
from vecenv.pool.recovery.failures import Failure, cause_of
from vecenv.pool.recovery.row_blocks import RowBlock
from vecenv.pool.rollout_facts import Lane, TapedCommand
from vecenv.pool.row_table import RowTable
from vecenv.transport import messages as m
from vecenv.transport.queues import BY_MESSAGE, FORMAT_SHIFT, SEQUENCE_SHIFT


def hear_of_tape(facts: Facts, worker: WorkerRecord, process: WorkerProcess, message: m.Taped) -> None:
    command: TapedCommand = process.commands[message.env]
    command.pieces.append(message.data)
    if message.fault is not None:
        command.rollout.error = command.rollout.error or _error_of(message.fault, worker)
    if message.is_last:
        process.has_torch = process.has_torch or command.rollout.policy.needs_torch
        del process.commands[message.env]
        _take_in(facts, command)
        if worker in facts.untimed:
            facts.unsettled.add(worker)


def take_last_tapes(facts: Facts, worker: WorkerRecord, process: WorkerProcess, end: m.Exited) -> None:
    """Of a process that has died in the middle of its commands."""
    failure = Failure.of_exit(end, worker.index, tuple(worker.env_ids))
    commands: list[TapedCommand] = list(process.commands.values())
    process.commands.clear()
    for command in commands:
        lane = command.lane
        _take_in(facts, command)
        if command.file is None and any(map(failure.blames, lane.env_ids)):
            # Messages that it had sent may have died with it, so it may have got to any of its steps.
            lane.careful_until = max(lane.careful_until, command.order.step + command.order.steps)
    _judge_policy(commands[0], failure)


def _judge_policy(command: TapedCommand, failure: Failure) -> None:
    lane = command.lane
    if failure.phase not in m.POLICY_PHASES or failure.may_be_from_outside:
        return
    if failure.is_of_memory and failure.phase == m.Phase.LOAD_POLICY:
        advice = 'Give the workers more memory, or use where="trainer".'
        command.rollout.error = InsufficientMemoryError(f"{failure.message}. {advice}")
    elif failure.kind in ("timeout", "exit") and not failure.is_of_memory:
        lane.policy_deaths += 1
        if lane.policy_deaths > 1:  # the first may have been a worker that was stopped or struck just then
            kind = TimeoutError if failure.kind == "timeout" else None
            error = VecEnvError(f"The policy has twice hung or crashed. {failure.details}")
            command.rollout.error = also_of_class(error, kind)


def _error_of(fault: m.Fault, worker: WorkerRecord) -> BaseException:
    """The policy's own where that can travel, with its traceback as the cause."""
    cause = cause_of(fault)
    if cause.__cause__ is not None or cause.__traceback__ is not None:
        return cause
    error = VecEnvError(f"The policy failed in worker {worker.index}: {fault.summary}")
    error.__cause__ = cause
    return also_of_class(error, class_of(error))


def _take_in(facts: Facts, command: TapedCommand) -> None:
    lane = command.lane
    table = command.rollout.table
    tape = command.tape()
    if not tape.decisions:
        return
    lane.decisions += [one._replace(first=one.first + lane.step) for one in tape.decisions]
    if tape.rows:
        payloads = table.put_tape(tape, lane.step, lane.env_ids, command.columns)
        _note_in_journal(facts, table, lane, tape, payloads)
        for payload in payloads.values():
            facts.agents_episodes += payload.pop("episodes", ())
        lane.step += len(tape.rows)
        table.copy_to_pool(lane.step, lane.env_ids, _rows_of(facts, lane))
    last = tape.decisions[-1]
    for name, values in last.of_kind(tapes.ACTION).items():
        own = values[-len(lane.env_ids) :]
        # The columns may have got more agent slots since.
        facts.rows.buffers.actions[name][(lane.selection.index, *map(slice, own.shape[1:]))] = own
    if not command.order.steps:
        lane.decided = last.layout.columns
        return
    states = facts.states
    bits = facts.format_number(last.layout.columns) << FORMAT_SHIFT
    states.send(states.plan_send(lane.selection), bits + BY_MESSAGE, time.perf_counter())
    if (finals := tape.finals.get(len(tape.rows))) is not None and not facts.settings.batched:
        facts.rows.take_in_finals(np.array(finals.env_ids) + FINAL * len(facts.envs), finals, command.columns)
        states.commit_last_steps(finals.env_ids)


def _rows_of(facts: Facts, lane: Lane) -> slice:
    rows = facts.states.received_rows(lane.selection)
    assert isinstance(rows, slice)
    return rows


def _note_in_journal(
    facts: Facts, table: RowTable, lane: Lane, tape: tapes.Tape, payloads: dict[int, dict[str, Any]]
) -> None:
    """Each step gets a sequence number of its own."""
    first_sequence = facts.queues.sequence + 1
    facts.queues.sequence += len(tape.rows)
    starts = {}
    for place, payload in payloads.items():
        if "start" in payload:
            sequence = first_sequence + place // table.num_envs - lane.step - 1
            starts[table.envs_at(place)] = sequence << SEQUENCE_SHIFT, payload.pop("start")
    if not starts and not facts.journal.is_on:
        return
    digests = RowDigests(table.buffers, max(map(count_of_keys, table.signatures), default=0))
    for place, payload in payloads.items():
        digests.note_payload(place, payload)
    count = len(lane.env_ids)
    blocks = []
    for decisions in tape.decisions:
        steps = min(decisions.steps, len(tape.rows) - decisions.first)
        if steps:
            places = table.places(lane.step + 1 + decisions.first, steps, lane.env_ids)
            tapped = [read() for read in digests.taps(places)]
            sequences = first_sequence + decisions.first + np.arange(steps, dtype=np.int64)
            block = RowBlock(
                (decisions.layout.columns,),
                table.envs_at(places).astype(np.int32),
                sequences.repeat(count) << SEQUENCE_SHIFT,
                digests.outcomes_in(tapped)["step_time"].copy(),
                {name: values[: steps * count] for name, values in decisions.of_kind(tapes.ACTION).items()},
                digests.of(tapped),
            )
            blocks.append(block)
    facts.journal.note_blocks(blocks, starts)
