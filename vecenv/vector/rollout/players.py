"""One env object in `play` or `evaluate`: what it is to play, and how far it has come."""

from __future__ import annotations

import enum
import math
import pickle
from dataclasses import dataclass, field
from typing import Any

from vecenv.data import tapes
from vecenv.pool.members import EnvRecord
from vecenv.pool.rollout_facts import Lane, PlayedRollout
from vecenv.pool.row_table import SavedRow
from vecenv.vector.rollout.assignments import Assignment
from vecenv.vector.rollout.chunks import ActionChunk
from vecenv.vector.rollout.episode_records import EpisodeRecord, copy_of_row
from vecenv.vector.rollout.in_workers import extras_in


class Awaited(enum.Enum):
    """What a player's next row is of."""

    GAME = enum.auto()  # a reset with a seed
    LIFE = enum.auto()  # a reset within the game
    STEP = enum.auto()


@dataclass
class Game:
    """What an env has played of one episode. Under Atari's wrappers that is several lives."""

    total_reward: float = 0.0  # of the lives that have ended
    length: int = 0
    score: float = math.nan
    info: dict[Any, Any] = field(default_factory=dict)
    agent_rewards: dict[Any, float] = field(default_factory=dict)


@dataclass(eq=False)
class EnvPlayer:
    """It has one game, unless it is a batched env."""

    env: EnvRecord
    assignment: Assignment
    games: dict[int, Game] = field(default_factory=dict)  # by env: those that have yet to end
    awaited: Awaited = Awaited.GAME
    steps: int = 0  # in this try, over all lives
    tries: int = 0  # that its own failures have cut
    forgiven: int = 0  # of the env's failures
    # The pool's counts for it as this try began.
    failures: int = 0
    reseeds: int = 0
    record: EpisodeRecord | None = None
    chunk: ActionChunk | None = None
    lane: Lane | None = None
    command: PlayedRollout | None = None  # of many steps, until its last row has come

    def begin_try(self, env_ids: Any, is_recorded: bool) -> None:
        self.games = {env: Game() for env in env_ids}
        self.awaited = Awaited.GAME
        self.steps = 0
        self.failures = self.env.failures
        self.record = EpisodeRecord(self.env.env_ids) if is_recorded else None
        self.chunk = None
        self.lane = None
        self.command = None

    def end_command(self) -> int:
        """Take in all but its last row. Returns the steps that the pool has yet to count."""
        command = self.command
        assert command is not None
        (lane,) = command.lanes
        self.command = None
        for decisions in lane.decisions:
            self._follow(decisions)
        if self.record is not None:
            self.record.rows += [SavedRow.of(command.table.buffers, row) for row in range(1, lane.step + 1)]
        self.steps += lane.step
        steps = lane.step + 1
        lane.move_on(steps)
        return steps

    def _follow(self, decisions: tapes.Decisions) -> None:
        new_chunks = decisions.of_kind(tapes.CHUNK).get("")
        if new_chunks is None and self.record is None:
            return
        actions = decisions.actions
        extras = extras_in(decisions)
        for step in range(decisions.steps):
            if new_chunks is not None:
                self.chunk = pickle.loads(new_chunks[step]) if new_chunks[step] else self.chunk
                assert self.chunk is not None
                self.chunk.taken += 1
            if self.record is not None:
                own_extras = copy_of_row(extras, step) if self.chunk is None else self.chunk.extras
                self.record.add_choice(copy_of_row(actions, step), own_extras, decisions.layout.slots)
