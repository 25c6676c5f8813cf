"""The loop of `play` and `evaluate`: whole games, each from its own seed, and each until it has a result."""

from __future__ import annotations

import contextlib
import functools
import math
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from vecenv.data import batched_infos, infos
from vecenv.errors import EnvError, VecEnvError
from vecenv.pool.batch import Batch, marked
from vecenv.pool.control.pending_call import PendingCall
from vecenv.pool.members import EnvRecord, ResetRequest
from vecenv.pool.pool import Pool
from vecenv.pool.row_table import SavedRow
from vecenv.pool.states import State
from vecenv.rollouts import Episode
from vecenv.system.gradients import without_gradients
from vecenv.tasks import EpisodeSteps
from vecenv.vector.rollout.acting import Actor
from vecenv.vector.rollout.assignments import Assignments
from vecenv.vector.rollout.episode_records import EpisodeRecord
from vecenv.vector.rollout.players import Awaited, EnvPlayer
from vecenv.vector.rollout.task_errors import name_tasks

_IDLE, _UNRESET = int(State.IDLE), int(State.UNRESET)
_NO_ENDING: infos.Ending = pickle.dumps({}), math.nan, True, None


@dataclass(frozen=True)
class Rules:
    """How the games are played."""

    max_steps: int | None
    retries: int = 1
    in_lock_step: bool = False  # so that a seeded policy in the trainer repeats
    finish_record: Callable[[EpisodeRecord], EpisodeSteps | None] | None = None


class _Rows(NamedTuple):
    """What a receive has brought, by env."""

    stops: dict[int, Any]  # the outcome of each row that ends an episode or is cut
    endings: dict[int, infos.Ending]
    new_games: set[int]  # begun by a reset with no seed
    saved: dict[int, SavedRow]


class Playing:
    """A player is pending, or ready for an action, or owes a reset. An env with nothing more to play has none."""

    def __init__(self, pool: Pool, actor: Actor, assignments: Assignments, rules: Rules) -> None:
        self._pool = pool
        self._actor = actor
        self._assignments = assignments
        self._rules = rules
        self._players: dict[EnvRecord, EnvPlayer] = {}
        self._free = list(pool.facts.objects)
        self._ready: list[EnvPlayer] = []
        self._owing: list[EnvPlayer] = []
        self._pending: dict[int, EnvPlayer] = {}  # by their first env
        self._pending_mask = 0  # with a byte for each env
        self._seen: Any = (
            None  # what the policy is to see, if the latest rows are just those of the ready players
        )
        self._played: list[Episode] = []
        self._error: Exception | None = None
        self._evaluation = pool.begin_evaluation()

    def advance(self) -> list[Episode]:
        """Go on until some episodes have ended, and return those. There are none only at the end."""
        pool = self._pool
        pool.check_open()
        if pool.evaluation is not self._evaluation:
            raise ValueError("this play() was ended by a reset, or by another use of the pool: call it again")
        pool.is_lent = False
        try:
            while not self._played and self._error is None and (self._players or self._free):
                without_gradients(self._turn)
        except Exception as error:
            self._error = error
        played = self._played
        self._played = []
        if self._error is not None and not played:
            raise self._error
        pool.is_lent = True
        return played

    def drop(self, may_end: bool) -> None:
        self._pool.drop_evaluation(self._evaluation, may_end)

    def _turn(self) -> None:
        try:
            if self._players:
                self._receive(self._wait())
            if not self._rules.in_lock_step:
                self._act()
            if self._free or self._owing:
                self._assign()
                self._reset()
            if not self._pending:
                self._act()
        except VecEnvError as error:
            envs = self._pool.facts.objects_of(error.env_ids)
            name_tasks(error, [self._players[env].assignment.name for env in envs if env in self._players])
            raise

    # Sending

    def _act(self) -> None:
        if self._ready:
            players = sorted(self._ready, key=lambda player: player.env.index)
            self._ready = []
            for player in players:
                player.awaited = Awaited.STEP
            seen = self._seen
            self._seen = None
            self._actor.act(players, seen)
            self._mark_pending(players)

    def _mark_pending(self, players: list[EnvPlayer]) -> None:
        for player in players:
            self._pending[player.env.index] = player
            self._pending_mask |= 1 << 8 * player.env.index

    def _assign(self) -> None:
        free = self._free
        self._free = []
        for env in free:
            assignment = self._assignments.next_for(env)
            if assignment is None:
                continue
            self._players[env] = player = EnvPlayer(env, assignment, forgiven=env.failures)
            self._begin_try(player, assignment.env_ids)

    def _begin_try(self, player: EnvPlayer, env_ids: Any) -> None:
        if player.assignment.kwargs is not player.env.task_kwargs:
            self._pool.apply(self._pool.facts.set_task_kwargs, player.env, player.assignment.kwargs)
        player.begin_try(env_ids, is_recorded=self._rules.finish_record is not None)
        self._owing.append(player)

    def _reset(self) -> None:
        requests = {}
        for player in self._owing:
            assignment = player.assignment
            request = ResetRequest(is_one_try=assignment.is_one_try)
            if player.awaited is Awaited.GAME:
                request = request._replace(seed=assignment.seed, options=assignment.options)
            requests.update(dict.fromkeys(player.env.env_ids, request))
        if requests:
            self._pool.begin_own_reset(requests)
            self._mark_pending(self._owing)
            self._owing = []

    # Receiving

    def _finished(self) -> int:
        """Part of the mask."""
        return int.from_bytes(self._pool.states.finished().tobytes(), "little") & self._pending_mask

    def _wait(self) -> list[EnvPlayer]:
        """Returns those that have a row, or whose reset has failed."""
        pool = self._pool
        commands = self._actor.commands
        if self._rules.in_lock_step:
            pool.wait(pool.states.all_finished, None)
        elif commands:
            pool.wait_with_commands(commands, lambda: bool(self._with_rows()))
        else:
            pool.wait(self._finished, None)  # type: ignore[arg-type]
        return self._with_rows()

    def _with_rows(self) -> list[EnvPlayer]:
        """An env counts as idle until its worker has come to the last step of a command."""
        of_env = self._pool.states.of_env
        envs = marked(self._finished().to_bytes(len(of_env), "little"))
        return [self._pending[env] for env in envs if of_env[env] != _IDLE]

    def _receive(self, players: list[EnvPlayer]) -> None:
        pool = self._pool
        delivering = []
        for player in players:
            del self._pending[player.env.index]
            self._pending_mask ^= 1 << 8 * player.env.index
            if player.command is not None:
                del self._actor.commands[player.command]
                pool.counters.steps += player.end_command()
            if pool.states.of_env[player.env.index] == _UNRESET:
                self._take_cut(player)
            else:
                player.steps += player.awaited is Awaited.STEP
                delivering.append(player)
        if not delivering:
            return
        selection = pool.states.select([env for player in delivering for env in player.env.env_ids])
        rows = pool.take(selection, functools.partial(self._read, delivering))
        for player in delivering:
            if rows is None:
                self._ready.append(player)
            elif player.awaited is Awaited.STEP:
                self._after_step(player, rows)
            else:
                self._after_reset(player, rows)

    def _read(self, players: list[EnvPlayer], batch: Batch) -> _Rows | None:
        """`None` if each has only taken a further step."""
        env_ids = batch.selection.env_ids
        too_long = self._too_long(env_ids)
        all_go_on = not (batch.ended or too_long) and all(
            player.awaited is Awaited.STEP for player in players
        )
        self._seen = self._actor.look(players, batch) if all_go_on and not self._ready else None
        if all_go_on and self._rules.finish_record is None:
            return None
        rows = _Rows({}, {}, set(), {})
        num_envs = self._pool.settings.num_envs
        for row, payload in batch.payloads.items():
            rows.endings.update(payload.get("endings", ()))
            if "new_game" in payload:
                rows.new_games.add(row % num_envs)
        if self._rules.finish_record is not None:
            for env, row in zip(env_ids, batch.row_array().tolist()):
                rows.saved[env] = SavedRow.of(self._pool.rows.buffers, row)
        if batch.ended or too_long:
            records = batch.records()
            stops = records["episode_over"] | records["crashed"]
            too_long = [position for position in too_long if not stops[position]]
            for position, summary in zip(too_long, self._summaries(batch, too_long)):
                stops[position] = True
                rows.endings[env_ids[position]] = pickle.dumps(summary), math.nan, True, None
            rows.stops.update({env_ids[i]: records[i] for i in np.flatnonzero(stops)})
        return rows

    def _too_long(self, env_ids: list[int]) -> list[int]:
        """The positions of games that have taken `max_steps`."""
        most = self._rules.max_steps
        if most is None:
            return []
        envs = self._pool.facts.envs
        return [position for position, env in enumerate(env_ids) if self._players[envs[env]].steps >= most]

    def _summaries(self, batch: Batch, positions: list[int]) -> list[dict[Any, Any]]:
        if not positions:
            return []
        if self._pool.settings.batched:
            merged = batch.merged_infos()
            return [batched_infos.summary_of(merged, i, batch.selection.count) for i in positions]
        each = batch.info_dicts()
        return [infos.summary(each[i]) for i in positions]

    # What follows from a row

    def _after_reset(self, player: EnvPlayer, rows: _Rows) -> None:
        env = player.env
        if player.awaited is Awaited.GAME:
            player.failures = env.failures
            player.reseeds = env.reseeds
            if player.record is not None:
                player.record.rows.append(rows.saved[env.index])
        elif env.reseeds != player.reseeds:  # it was lost between two lives
            self._take_cut(player)
            return
        elif env.index in rows.new_games:  # so an outer wrapper has ended the game
            self._finish(player, env.index)
            return
        elif player.record is not None:
            player.record.add_life(rows.saved[env.index])
        self._ready.append(player)

    def _after_step(self, player: EnvPlayer, rows: _Rows) -> None:
        stops = [(env, rows.stops[env]) for env in player.games if env in rows.stops]
        is_cut = any(outcome["crashed"] for _, outcome in stops)
        if player.record is not None and not is_cut:
            player.record.rows.append(rows.saved[player.env.index])
        has_lost_life = False
        for env, outcome in stops:
            game = player.games[env]
            game.total_reward += float(outcome["episode_return"])
            game.length += int(outcome["episode_length"])
            if outcome["crashed"]:
                continue
            info, score, is_over, _ = ending = rows.endings.get(env, _NO_ENDING)
            game.info = pickle.loads(info)
            game.score, returns = (score, infos.agent_returns_in(ending))
            if not outcome["episode_over"]:
                game.score, returns = self._scores_so_far(env)
            for agent, own in returns.items():
                game.agent_rewards[agent] = game.agent_rewards.get(agent, 0.0) + own
            if is_over or game.length == self._rules.max_steps:
                self._finish(player, env)
            else:
                has_lost_life = True
        if is_cut:
            self._take_cut(player)
        elif has_lost_life:
            player.awaited = Awaited.LIFE
            player.chunk = None
            self._owing.append(player)
        elif player.games:
            self._ready.append(player)

    def _scores_so_far(self, env: int) -> tuple[float, dict[Any, float]]:
        """Of the game, and of each agent. Only the env's worker knows those."""
        pool = self._pool
        is_known = pool.descriptions.of_env[env].counts_games or pool.settings.agents is not None
        if is_known and not pool.settings.batched:
            with contextlib.suppress(EnvError):
                return pool.finish_call(PendingCall.of("score", [env], pool.units))[0]
        return math.nan, {}

    def _take_cut(self, player: EnvPlayer) -> None:
        """Its games begin again, unless its own failures have now used up its tries."""
        if player.env.failures != player.failures and player.assignment.counts_tries:
            player.tries += 1
        if player.tries > 1:  # after the first, a further failure still has the worker replaced
            self._forgive(player)
        if player.tries <= self._rules.retries:
            self._begin_try(player, list(player.games))
            return
        for row in list(player.games):
            self._finish(player, row, crashed=True)

    def _forgive(self, player: EnvPlayer) -> None:
        """Its tries bound its failures, so they do not count towards the restart limit."""
        env = player.env
        count = env.failures - player.forgiven
        player.forgiven = env.failures
        if count and player.assignment.counts_tries:
            for budget in (env.budget, self._pool.facts.workers[env.worker].budget):
                self._pool.apply(budget.forgive, env.index, count)

    def _finish(self, player: EnvPlayer, env: int, crashed: bool = False) -> None:
        game = player.games.pop(env)
        assignment = player.assignment
        finish_record = self._rules.finish_record
        try:
            steps = finish_record(player.record) if finish_record and player.record else None
        except ValueError as error:
            name_tasks(error, [assignment.name])
            raise
        outcome = game.total_reward, game.length, crashed, game.info, game.score
        self._played.append(
            Episode(
                env, *outcome, assignment.task, assignment.index, steps, {} if crashed else game.agent_rewards
            )
        )
        if not player.games:
            self._forgive(player)
            del self._players[player.env]
            self._free.append(player.env)
