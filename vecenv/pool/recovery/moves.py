"""More workers for envs that have turned out to wait in their steps.

A worker times the first step that it is given. If that has mostly waited, it leaves the other envs' steps out. New
workers build those envs and repeat their resets, while the old instances stay. Only if every row is the same do the
new ones take over, so a move never costs an episode.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Any

from vecenv.data.recordings import Recording
from vecenv.data.snapshots import CARRIED
from vecenv.pool.control.commands import Commands
from vecenv.pool.control.processes import Processes
from vecenv.pool.facts import Facts
from vecenv.pool.members import EnvRecord, Stage, WorkerProcess, WorkerRecord
from vecenv.pool.recovery.failures import RestartBudget
from vecenv.pool.recovery.regrouping import affordable_workers
from vecenv.pool.states import Instance, State
from vecenv.pool.telemetry.event_log import EventLog
from vecenv.settings import split
from vecenv.transport import messages as m


@dataclass(eq=False)
class _Move:
    """One worker's, while it is being tried."""

    process: WorkerProcess
    size: int  # of a worker with one env
    kept: range  # the envs that stay
    histories: list[Any]  # of the others, as it began
    recordings: dict[int, Recording]  # of those that have been reset
    newcomers: list[WorkerRecord] = field(default_factory=list)
    awaited: set[int] = field(default_factory=set)  # the envs that have yet to be built, or to catch up


def _shares(env_ids: range, last_timed: int, count: int) -> list[range]:
    """For so many new workers at most. The old one keeps a like share, and the envs that have stepped."""
    first = max(last_timed + 1, env_ids.start + len(env_ids) // (max(count, 0) + 1))
    count = min(count, env_ids.stop - first)
    parts = split(env_ids.stop - first, count) if count > 0 else []
    return [range(first + part.start, first + part.stop) for part in parts]


class Moves:
    """The envs stay their old worker's until the end. If anything else happens to one of them, they all stay."""

    def __init__(self, facts: Facts, processes: Processes, commands: Commands, event_log: EventLog) -> None:
        self._facts = facts
        self._states = facts.states
        self._processes = processes
        self._commands = commands
        self._event_log = event_log
        self._moves: dict[WorkerRecord, _Move] = {}
        self._origins: dict[WorkerRecord, WorkerRecord] = {}  # by newcomer

    def review(self, worker: WorkerRecord) -> None:
        """For a worker that has envs, before anything else is made of what it has reported."""
        facts = self._facts
        process = worker.process
        move = self._moves.get(worker)
        is_going = process is None or process.exit is not None or process.stage is Stage.LEAVING
        if process is None or is_going or (move is not None and worker not in facts.untimed):
            self._stay(worker)
        elif move is not None and not move.awaited:
            self._finish(worker, move)
        elif move is None and process.timed is not None:
            if not process.timed.idle_size:  # the other workers have envs of the same kind, most likely
                facts.stop_timing([one for one in facts.untimed if not (one.process and one.process.probed)])
                process.probed.clear()
            if not (process.timed.idle_size and worker in facts.untimed and self._begin(worker, process)):
                self._stay(worker)

    def _begin(self, origin: WorkerRecord, process: WorkerProcess) -> bool:
        facts = self._facts
        assert process.timed is not None
        assert process.timed.idle_size
        taken = {worker.place for worker in facts.all_workers}
        places = [place for place in range(facts.settings.most_workers) if place not in taken]
        # Other workers' envs will want theirs.
        share = len(origin.envs) / sum(
            len(worker.envs) for worker in facts.untimed if worker not in self._moves
        )
        room = affordable_workers(self._processes, origin, process.timed.idle_size) - len(facts.newcomers)
        shares = _shares(origin.env_ids, max(process.timed.env_ids), round(share * min(room, len(places))))
        if not shares:
            return False
        kept = range(origin.env_ids.start, shares[0].start)
        movers = origin.envs[len(kept) :]
        recordings = self._recordings(movers)
        if recordings is None:
            return False
        histories = self._histories(movers, recordings)
        move = self._moves[origin] = _Move(process, process.timed.idle_size, kept, histories, recordings)
        move.awaited = {env.index for env in movers}
        for place, env_ids in zip(places, shares):
            newcomer = WorkerRecord(place, RestartBudget(facts.settings.restart), place, env_ids)
            move.newcomers.append(newcomer)
            self._origins[newcomer] = origin
        facts.newcomers += move.newcomers
        facts.unsettled.update(move.newcomers)
        return True

    def _recordings(self, movers: list[EnvRecord]) -> dict[int, Recording] | None:
        """`None` if one of these envs is at work, or has something that a new instance would lack."""
        facts = self._facts
        states = self._states
        process = facts.workers[movers[0].worker].process
        if (
            process is None
            or process.reports
            or any(asked[-1] >= movers[0].index for _, asked in process.calls)
        ):
            return None
        for env in movers:
            is_at_rest = not states.is_running(env.index) or states.of_env[env.index] == State.STEPPING
            if not is_at_rest or states.instances[env.index] > Instance.FRESH or env.unkept_calls:
                return None
        live = [env.index for env in movers if states.instances[env.index] == Instance.LIVE]
        found = facts.journal.recordings(live)
        recordings = {env: one for env, one in found.items() if isinstance(one, Recording)}
        return recordings if len(recordings) == len(live) else None

    @staticmethod
    def _histories(movers: list[EnvRecord], recordings: dict[int, Recording]) -> list[Any]:
        histories: list[Any] = [(env.restarts, env.task_kwargs, env.kept.attributes) for env in movers]
        return histories + [(env, one.start, one.rows, one.changes) for env, one in recordings.items()]

    def advance(self, newcomer: WorkerRecord) -> None:
        """For a worker that is to take envs over, or was."""
        origin = self._origins.get(newcomer)
        process = newcomer.process
        if origin is None:
            if newcomer in self._facts.newcomers and (process is None or process.exit is not None):
                self._processes.disconnect(newcomer)
                self._facts.newcomers.remove(newcomer)
            return
        move = self._moves[origin]
        if process is None:
            self._launch(newcomer, move)
            return
        problem = None if process.exit is None else process.exit.reason
        while process.reports and problem is None:
            problem = self._judge(newcomer, move, process.reports.popleft())
        if problem is not None:
            self._event_log.warn_once(
                f"The envs mostly wait, but stay in few workers, since a new instance {problem}. For a worker "
                "each, pass num_workers=num_envs.",
                "move",
            )
            self._stay(origin)
        elif not move.awaited:
            self._facts.unsettled.add(origin)

    def _launch(self, newcomer: WorkerRecord, move: _Move) -> None:
        self._processes.launch(newcomer)
        self._commands.configure(newcomer)
        envs = self._facts.objects_of(newcomer.env_ids)
        requests = {env.index: env.request_for(move.recordings.get(env.index), appends=True) for env in envs}
        self._processes.post(newcomer, m.Build(requests, probe=False))

    def _judge(self, newcomer: WorkerRecord, move: _Move, report: Any) -> str | None:
        """Returns what has gone wrong, if anything."""
        if isinstance(report, m.Replayed):
            move.awaited.discard(report.env)
            return report.problem or ("lacked what the first had carried over" if report.lacks else None)
        if not isinstance(report, m.Built):
            return None
        if report.faults:
            return f"failed ({report.faults[0].summary})"
        timeout = self._facts.settings.timeouts.replay
        for env in report.env_ids:
            if env in move.recordings:
                recording = move.recordings[env]
                carried = frozenset(key for key in recording.start.state if key.startswith(CARRIED))
                self._processes.post(newcomer, m.Replay(env, recording, timeout, carried=carried))
            else:
                move.awaited.discard(env)
        return None

    def _finish(self, origin: WorkerRecord, move: _Move) -> None:
        facts = self._facts
        movers = origin.envs[len(move.kept) :]
        if move.process.commands or move.process.calls:
            return
        recordings = self._recordings(movers)
        if recordings is None or self._histories(movers, recordings) != move.histories:
            self._stay(origin)
            return
        del self._moves[origin]
        facts.idle_size = move.size
        facts.give(origin, move.kept)
        for newcomer in move.newcomers:
            assert newcomer.process is not None
            assert newcomer.node is not None
            del self._origins[newcomer]
            facts.newcomers.remove(newcomer)
            newcomer.index = len(facts.workers)
            newcomer.admitted_on = newcomer.node.host
            newcomer.process.stage = Stage.STARTING
            facts.workers.append(newcomer)
            facts.give(newcomer, newcomer.env_ids)
        for worker in [origin, *move.newcomers]:
            self._processes.tell_assignment(worker)
        self._stay(origin)

    def _stay(self, origin: WorkerRecord) -> None:
        """Leave the envs where they now are, and have the steps taken that were left out."""
        facts = self._facts
        move = self._moves.pop(origin, None)
        for newcomer in move.newcomers if move else ():
            del self._origins[newcomer]
            if newcomer.process is not None:
                self._processes.dismiss(newcomer, 0.0)
            facts.unsettled.add(newcomer)
        process = origin.process
        if process is None:
            return
        facts.stop_timing([origin])
        timed = process.timed
        if timed is None or process.exit is not None or process.stage is Stage.LEAVING:
            return
        left_out = sorted(process.probed.difference(timed.env_ids)) if timed.idle_size else []
        process.timed = None
        process.probed.clear()
        self._commands.configure(origin)
        for env in itertools.filterfalse(self._is_lost, left_out):
            self._commands.configure(facts.worker_of(env))
            self._commands.send_again(facts.envs[env])

    def _is_lost(self, env: int) -> bool:
        """Then the rules for a lost step apply."""
        states = self._states
        is_stepping = states.of_env[env] == State.STEPPING and states.is_running(env)
        return not is_stepping or states.instances[env] != Instance.LIVE
