"""The pool beneath the drop-ins. It is their only way to what is private in vecenv."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector.utils import iterate

from vecenv.compat._adapters import REWARD_TYPE, WHOLE_ACTION
from vecenv.data import pickling
from vecenv.data.spaces import OBJECT, Leaf, Tree, to_numpy
from vecenv.errors import BadData
from vecenv.pool.batch import Batch
from vecenv.pool.states import Selection
from vecenv.vector.actions import pickled
from vecenv.vector.arguments import EnvIds, Seed
from vecenv.vector.results import Results
from vecenv.vector.single_agent import VectorEnv
from vecenv.vector.threads import one_thread_at_a_time

Timed = Callable[[float | None], Any]  # waits for a result, for at most some seconds


@dataclass(frozen=True)
class EnvSteps:
    """One step of every env, in same-step mode. Lists have an entry for each env."""

    obs: Any
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    crashed: np.ndarray
    infos: list[dict[Any, Any]]
    # By env, for those that were reset.
    final_obs: dict[int, Any]
    reset_infos: dict[int, dict[Any, Any]]


class DropInResults(Results):
    """Rewards may be vectors, and an env's own `info["crashed"]` keeps its name."""

    _reward_shape: tuple[int, ...] = ()

    def of_step(self, batch: Batch) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        obs, rewards, terminated, truncated, info = super().of_step(batch)
        return obs, self.rewards(rewards, batch), terminated, truncated, info

    def _set_crashed_aside(self, info: dict[str, Any], is_final: bool) -> None:
        """Code that was written for an original may read it."""

    def rewards(self, scalars: np.ndarray, batch: Batch) -> np.ndarray:
        """`scalars`, unless the envs give vectors."""
        vectors = {}
        if any("reward" in payload for payload in batch.payloads.values()):
            for position, row in enumerate(batch.rows_before_resets().tolist()):
                if "reward" in batch.payloads.get(row, ()):
                    vectors[position] = pickling.loads(batch.payloads[row]["reward"], "the reward")
                    self._reward_shape = vectors[position].shape
        if not self._reward_shape:
            return scalars
        blanks = [np.full(self._reward_shape, scalar) for scalar in scalars]
        return np.array([vectors.get(position, blank) for position, blank in enumerate(blanks)], np.float64)


class DropInPool(VectorEnv[np.ndarray]):
    """Actions that fit their spaces exactly take the usual way. Any others travel as pickles."""

    _results: DropInResults
    _results_class = DropInResults

    def _adopt_specs(self) -> None:
        super()._adopt_specs()
        self._raw_obs: dict[int, bytes] = {}  # by env: its latest, if its row does not show that as it was

    # Actions

    @one_thread_at_a_time
    def send_batch(self, actions: Any) -> None:
        """Actions as Gymnasium batches them."""
        if not self._pool.was_reset:
            self._skip_reset()
        actions = _without_tensors(actions)
        if self._fit_exactly(actions, self._everyone):
            self._pool.send(self._everyone, self._actions.write, actions)
        else:
            self._send_pickles(list(iterate(self.action_space, actions)), self._everyone)

    @one_thread_at_a_time
    def send_each(self, actions: Any, env_ids: EnvIds = None) -> None:
        """A sequence with an entry for each env."""
        if not self._pool.was_reset:
            self._skip_reset()
        actions = _without_tensors(actions)
        envs = self._select(env_ids)
        if isinstance(actions, Mapping) or (self._action_tree.flat and self._fit_exactly(actions, envs)):
            self.send(actions, env_ids)
        else:
            self._send_pickles(list(actions), envs)

    def _skip_reset(self) -> None:
        """It is for the envs to say whether they can step as they were built."""
        self._ask("skip_reset", "step", None, None)
        self._pool.end_reset(lambda batch: None, self._begin_reset(None, None), None)

    def _fit_exactly(self, actions: Any, envs: Selection) -> bool:
        try:
            batches = self._action_tree.split(actions)
        except BadData:
            return False
        return all(self._is_exact(*pair, envs.count) for pair in zip(self._action_tree.leaves, batches))

    def _is_exact(self, leaf: Leaf, batch: Any, count: int) -> bool:
        if type(batch) is not np.ndarray or batch.shape != (count, *leaf.shape):
            return False
        return batch.dtype == leaf.dtype or (leaf.dtype.kind == "f" and batch.dtype.char in "fd")

    def _send_pickles(self, actions: list[Any], envs: Selection) -> None:
        def write(values: Any, targets: dict[str, np.ndarray], selection: Selection) -> tuple[str, ...]:
            try:
                leaf = Leaf("actions", self.single_action_space, OBJECT, ())
                targets[WHOLE_ACTION][selection.index] = pickled(values, leaf, selection.count)
            except BadData as error:
                raise ValueError(f"bad actions for {selection.count} envs: {error}") from None
            return (WHOLE_ACTION,)

        self._pool.send(envs, write, actions)

    # Results, as Gymnasium batches them

    def begin_reset(self, seed: Seed, options: Mapping[str, Any] | None) -> Timed:
        return functools.partial(
            self._pool.end_reset, self._results.of_reset, self._begin_reset(seed, options)
        )

    def begin_recv(self) -> Timed:
        return functools.partial(self._pool.receive, self._results.of_step, None)

    def begin_call(self, name: str, args: Any, kwargs: Any) -> Timed:
        call = self._method_call(name, args, kwargs, None)
        self._pool.begin_call(call)
        return functools.partial(self._pool.finish_call, call)

    def spaces_of_each(self) -> list[Any]:
        return [self._described[env].behaviors["agent"].observation_space for env in range(self.num_envs)]

    # Results, stacked as the envs gave them

    @one_thread_at_a_time
    def reset_each(
        self, seeds: Sequence[int | None], options: Sequence[Any]
    ) -> tuple[Any, list[dict[Any, Any]]]:
        self._pool.begin_reset(
            {env: self._request(*request) for env, request in enumerate(zip(seeds, options))}
        )
        return self._pool.receive(lambda batch: (self._stacked(batch), batch.info_dicts()))

    @one_thread_at_a_time
    def recv_each(self) -> EnvSteps:
        return self._pool.receive(self._env_steps)

    def _env_steps(self, batch: Batch) -> EnvSteps:
        records = batch.records()
        last_steps = batch.last_steps()
        reset_infos = batch.info_dicts() if last_steps else []
        final_obs = {
            env: self._observation(batch, row, records["crashed"][env]) for env, row, _ in last_steps
        }
        return EnvSteps(
            obs=self._stacked(batch),
            reward=self._rewards(batch),
            **{name: records[name].copy() for name in ("terminated", "truncated", "crashed")},
            infos=batch.info_dicts(before_resets=True),
            final_obs=final_obs,
            reset_infos={env: reset_infos[env] for env, _, _ in last_steps},
        )

    def _rewards(self, batch: Batch) -> np.ndarray:
        records = batch.records()
        codes = set(records[REWARD_TYPE][~records["crashed"]].tolist()) or {0}
        dtype = np.result_type(*[chr(code) if code else "d" for code in codes])
        return self._results.rewards(records["reward"], batch).astype(dtype)

    def _keep_raw(self, batch: Batch, rows: list[int]) -> None:
        for row in rows:
            if "obs" in batch.payloads.get(row, ()):
                self._raw_obs[row % self.num_envs] = batch.payloads[row]["obs"]
            else:
                self._raw_obs.pop(row % self.num_envs, None)

    def _observation(self, batch: Batch, row: int, is_crash_row: bool) -> Any:
        """A crash row is a copy of the last good row, without its payload."""
        if is_crash_row and row % self.num_envs in self._raw_obs:
            return pickling.loads(self._raw_obs[row % self.num_envs], "obs")
        return self._results.observation_in(batch, row)

    def _stacked(self, batch: Batch) -> Any:
        rows = batch.row_array().tolist() if batch.payloads or self._raw_obs else []
        self._keep_raw(batch, rows)
        if not self._raw_obs:
            return self._results.observations(batch)
        tree: Tree = self._results.obs
        each = [tree.split(self._results.observation_in(batch, row), extra_keys=True) for row in rows]
        return tree.join(
            [v if leaf.dtype is OBJECT else np.stack(v) for leaf, v in zip(tree.leaves, zip(*each))]
        )

    # Results of some envs, one by one, with autoreset disabled

    @one_thread_at_a_time
    def reset_some(self, requests: Mapping[int, tuple[int | None, Any]]) -> tuple[list[Any], list[Any]]:
        """Each has a seed and options. Returns their observations and infos. The first reset takes in every env."""
        others = {} if self._pool.was_reset else dict.fromkeys(self._everyone.env_ids, (None, None))
        resets = {env: self._request(*request) for env, request in {**others, **requests}.items()}
        self._pool.begin_reset(resets)

        def build(batch: Batch) -> tuple[list[Any], list[Any]]:
            rows = batch.row_array()[list(requests)].tolist()
            self._keep_raw(batch, rows)
            infos = batch.info_dicts()
            return [self._results.observation_in(batch, row) for row in rows], [
                infos[env] for env in requests
            ]

        return self._pool.end_reset(build, list(resets), None)

    @one_thread_at_a_time
    def recv_some(self, min_size: int, timeout: float | None) -> dict[int, tuple[Any, ...]]:
        """By env, what its `step` has returned."""

        def build(batch: Batch) -> dict[int, tuple[Any, ...]]:
            records = batch.records()
            rows = batch.row_array()
            self._keep_raw(batch, rows[~records["crashed"]].tolist())
            observations = [self._observation(batch, *row) for row in zip(rows.tolist(), records["crashed"])]
            infos = batch.info_dicts()
            for position in records["crashed"].nonzero()[0]:
                infos[position]["crashed"] = True
            outcomes = self._rewards(batch), records["terminated"].tolist(), records["truncated"].tolist()
            return dict(zip(batch.selection.env_ids, zip(observations, *outcomes, infos)))

        return self._receive(build, None, timeout, min_size)

    # Asking envs

    @one_thread_at_a_time
    def ask(self, verb: str, name: str, argument: Any, env_ids: EnvIds) -> list[Any]:
        """`verb` is a method of the adapters. Unlike `call`, this refuses no name."""
        return list(self._ask(verb, name, argument, env_ids))


def _without_tensors(actions: Any) -> Any:
    """Anything else stays as it is: a Graph's action is a named tuple."""
    if type(actions) is dict:
        return {key: _without_tensors(part) for key, part in actions.items()}
    if type(actions) in (tuple, list):
        return type(actions)(map(_without_tensors, actions))
    return to_numpy(actions)
