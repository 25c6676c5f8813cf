"""`evaluate`: a fixed list of whole games, each from its own seed."""

from __future__ import annotations

import math
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vecenv.data import batched_infos, infos
from vecenv.errors import EnvError
from vecenv.pool.batch import Batch
from vecenv.pool.control.pending_call import PendingCall
from vecenv.pool.members import EnvRecord, ResetRequest, derived_seed
from vecenv.pool.pool import Pool
from vecenv.pool.states import ActionWriter
from vecenv.rollouts import Episode
from vecenv.vector.rollout.policy import Policy
from vecenv.vector.tensors import without_gradients

_TRIES = 2
_NO_ENDING: infos.Ending = pickle.dumps({}), math.nan, True


@dataclass
class _Game:
    """What an env has played of one evaluated episode. Under Atari's wrappers that is several lives."""

    total_reward: float = 0.0
    length: int = 0
    score: float = math.nan
    info: dict[Any, Any] = field(default_factory=dict)


@dataclass(eq=False)
class _Player:
    """An env object: one env, or a batched env, whose rows can only be reset together."""

    env: EnvRecord
    first_seed: int
    games: dict[int, _Game] = field(default_factory=dict)  # by env: those of this round that have yet to end
    round: int = -1
    tries: int = 0  # that its own failures have cut, in this round
    # The pool's counts for it as this try began.
    failures: int = 0
    restarts: int = 0


class Evaluation:
    """In lock-step, so that a seeded policy repeats. In round `r`, env `i` plays episode `r * N + i`."""

    def __init__(self, pool: Pool, count: int, seeds: Sequence[int], max_steps: int | None) -> None:
        self._pool = pool
        self._count = count
        self._max_steps = max_steps
        self._num_envs = pool.settings.num_envs
        self._players = {env.index: _Player(env, seeds[env.index]) for env in pool.facts.objects}
        self._played: list[Episode] = []

    def run(self, policy: Policy, observe: Callable[[Batch], Any], write: ActionWriter) -> list[Episode]:
        pool = self._pool
        observe = policy.observing(observe)
        with pool.evaluation():
            for player in self._players.values():
                self._next_round(player)
            # Those with no episode to play are reset too: a pool's first reset is of all its envs.
            self._begin_games(list(self._players.values()))
            while env_ids := [env for one in self._players.values() if one.games for env in one.env.env_ids]:
                selection = pool.states.select(env_ids)
                with without_gradients():
                    pool.send(selection, write, policy.act(pool.reread(selection, observe))[0])
                self._go_on_from(*pool.receive(self._read))
        return sorted(self._played, key=lambda episode: episode.env_id)

    def _next_round(self, player: _Player) -> None:
        player.round += 1
        player.tries = 0
        first = player.round * self._num_envs
        player.games = {env: _Game() for env in player.env.env_ids if first + env < self._count}

    def _begin_games(self, players: list[_Player]) -> None:
        self._reset({one: one.first_seed + one.round * self._num_envs for one in players})
        for player in players:
            player.failures = player.env.failures
            player.restarts = player.env.restarts

    def _reset(self, seeds: dict[_Player, int | None]) -> list[int]:
        """Returns the envs that have begun a new game, although they got no seed."""
        if not seeds:
            return []
        self._pool.begin_own_reset(
            {env: ResetRequest(seed) for one, seed in seeds.items() for env in one.env.env_ids}
        )
        return self._pool.receive(_new_games)

    def _read(self, batch: Batch) -> tuple[dict[int, Any], dict[int, infos.Ending]]:
        """By env: the outcome of each row that ends an episode or may be cut, and what is known of that end."""
        records = batch.records()
        stops = records["episode_over"] | records["crashed"]
        endings = {}
        for payload in batch.payloads.values():
            endings.update(payload.get("endings", ()))
        too_long = self._too_long(batch, stops)
        for position, summary in zip(too_long, self._summaries(batch, too_long)):
            stops[position] = True
            endings[batch.selection.env_ids[position]] = pickle.dumps(summary), math.nan, True
        return {batch.selection.env_ids[i]: records[i] for i in np.flatnonzero(stops)}, endings

    def _too_long(self, batch: Batch, stops: np.ndarray) -> list[int]:
        """The positions of games that would go on past `max_steps`."""
        if self._max_steps is None:
            return []
        positions = []
        for position, length in enumerate(batch.records()["episode_length"].tolist()):
            env = batch.selection.env_ids[position]
            game = self._player_of(env).games.get(env)
            if game is not None and not stops[position] and game.length + length >= self._max_steps:
                positions.append(position)
        return positions

    def _summaries(self, batch: Batch, positions: list[int]) -> list[dict[Any, Any]]:
        if not positions:
            return []
        if self._pool.settings.batched:
            merged = batch.merged_infos()
            return [batched_infos.summary_of(merged, i, batch.selection.count) for i in positions]
        each = batch.info_dicts()
        return [infos.summary(each[i]) for i in positions]

    def _player_of(self, env: int) -> _Player:
        return self._players[self._pool.facts.envs[env].index]

    def _go_on_from(self, outcomes: dict[int, Any], endings: dict[int, infos.Ending]) -> None:
        cut: dict[_Player, None] = {}
        lives: dict[_Player, int | None] = {}
        for env, outcome in outcomes.items():
            player = self._player_of(env)
            if env not in player.games:
                continue
            game = player.games[env]
            info, score, is_over = endings.get(env, _NO_ENDING)
            game.total_reward += float(outcome["episode_return"])
            game.length += int(outcome["episode_length"])
            if outcome["crashed"]:
                cut[player] = None
                continue
            game.info = pickle.loads(info)
            game.score = score if outcome["episode_over"] else self._score_so_far(env)
            if is_over or game.length == self._max_steps:
                self._finish(player, env)
            else:
                lives[player] = None
        new_games = self._reset(lives)
        for player in lives:
            env = player.env.index
            if player.env.restarts != player.restarts:  # it was lost between two lives
                cut[player] = None
            elif env in new_games:  # so an outer wrapper has ended the game
                self._finish(player, env)
        for player in cut:
            self._take_cut(player)
        stopped = dict.fromkeys(map(self._player_of, outcomes))
        finished = [player for player in stopped if not player.games]
        for player in finished:
            self._next_round(player)
        self._begin_games([player for player in {**cut, **dict.fromkeys(finished)} if player.games])

    def _score_so_far(self, env: int) -> float:
        if self._pool.settings.batched:
            return math.nan
        try:
            return self._pool.finish_call(PendingCall.of("score", [env], self._pool.units))[0]
        except EnvError:
            return math.nan

    def _take_cut(self, player: _Player) -> None:
        """Its games begin again, unless its own failures have now cut them twice."""
        leader = player.env.index
        if self._pool.descriptions.of_env[leader].takes_seed:
            player.tries += player.env.failures != player.failures
        if player.tries < _TRIES:
            player.games = {env: _Game() for env in player.games}
            return
        for env in list(player.games):
            self._finish(player, env, crashed=True)
        # The caller gets these failures as a result, so they do not count towards the restart limit.
        for budget in (player.env.budget, self._pool.facts.workers[player.env.worker].budget):
            self._pool.apply(budget.forgive, leader, _TRIES)

    def _finish(self, player: _Player, env: int, crashed: bool = False) -> None:
        game = player.games.pop(env)
        self._played.append(Episode(env, game.total_reward, game.length, crashed, game.info, game.score))


def unused_seed(pool: Pool) -> int:
    """`make`'s, until a reset has used it, and then one that depends on how far the run has come."""
    first = pool.facts.envs[0]
    if not pool.was_reset and first.first_seed is not None:
        return first.first_seed
    return derived_seed(first.latest_seed, pool.counters.steps, 0, 0, 1)


def _new_games(batch: Batch) -> list[int]:
    rows = zip(batch.selection.env_ids, batch.row_array().tolist())
    return [env for env, row in rows if "new_game" in batch.payloads.get(row, ())]
