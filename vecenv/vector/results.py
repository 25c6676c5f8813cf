"""From a batch of single-agent rows to what `reset`, `step` and `recv` return."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

import numpy as np

from vecenv.data import infos, pickling
from vecenv.data.spaces import OBJECT, Tree
from vecenv.errors import warn_caller
from vecenv.pool.batch import Batch
from vecenv.vector.rollout.info_keys import InfoKeys
from vecenv.vector.tensors import Output

_BOOL = np.dtype(bool)
_run, _frombuffer = partial.__call__, np.frombuffer


def _gather(array: np.ndarray, rows: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return array.take(rows, 0).astype(dtype, copy=False)


def _cast(view: np.ndarray, dtype: np.dtype, copy: bool) -> partial[np.ndarray]:
    if not copy:
        return partial(view.astype, dtype, "C", "unsafe", True, False)
    return partial(view.copy) if view.dtype == dtype else partial(view.astype, dtype)


class Results:
    """Builds the results of a single-agent pool."""

    def __init__(self, obs: Tree, output: Output, same_step: bool, final_info: dict[str, Any]) -> None:
        """`final_info` is a sample of what every episode's last info is known to have."""
        self._final_keys = infos.batch([infos.pack(final_info)]) if final_info else {}
        self.obs = obs
        self.output = output
        self._same_step = same_step
        self._on_device = output.device is not None
        # Columns, each with the dtype that it is delivered in.
        self.leaf_columns = [
            (f"obs{i}", output.obs_dtype(leaf.dtype))
            for i, leaf in enumerate(obs.leaves)
            if leaf.dtype is not OBJECT
        ]
        self._outcomes = [("reward", output.reward_dtype), ("terminated", _BOOL), ("truncated", _BOOL)]
        if self._on_device:
            self._outcomes.append(("crashed", _BOOL))
        self._first_leaf = len(self._outcomes)
        self._first_final = self._first_leaf + len(self.leaf_columns)
        # `final_obs` is a copy of `obs`, but for the envs that were reset. On the CPU, a second read is cheapest.
        self._reads_twice = same_step and self._on_device and not output.uploads
        self._is_one_array = obs.flat and bool(self.leaf_columns) and not output.casts_late
        self.info_keys = InfoKeys()

    def of_reset(self, batch: Batch) -> tuple[Any, dict[str, Any]]:
        return self.observations(batch), self.infos(batch) if batch.has_infos else {}

    def of_resume(self, batch: Batch, resumed: list[bool]) -> tuple[Any, dict[str, Any]]:
        obs, info = self.of_reset(batch)
        (info["resumed"],) = self.output.deliver([np.array(resumed)])
        if not self._on_device:
            info["_resumed"] = np.ones(len(resumed), bool)
        return obs, info

    def own_leaves(self, batch: Batch) -> list[Any]:
        """The numeric leaves of the observations, and never views."""
        if "leaves" not in batch.cache:
            batch.cache["leaves"] = self._leaf_readers(batch, copy=not self.output.uploads)
        values = self.output.deliver(map(_run, batch.cache["leaves"]))
        return list(map(self.output.finish_obs, values)) if self.output.casts_late else values

    def own_observations(self, batch: Batch) -> Any:
        leaves = self.own_leaves(batch)
        return leaves[0] if self._is_one_array else self.join(leaves, batch, last=False)

    def final_leaves(self, batch: Batch) -> list[np.ndarray]:
        """Of those envs alone that were reset in this step."""
        rows = batch.final_rows
        return [
            batch.arrays[name].take(rows, 0).astype(dtype, copy=False) for name, dtype in self.leaf_columns
        ]

    def observations(self, batch: Batch) -> Any:
        values = self.output.deliver(map(_run, self._leaf_readers(batch, self.output.copy)))
        return self.join(values, batch, last=False)

    def _leaf_readers(self, batch: Batch, copy: bool) -> list[partial[np.ndarray]]:
        """Functions that give the rows as they are when called. Without `copy` they may give views."""
        arrays = batch.arrays
        rows = batch.rows
        if isinstance(rows, slice):
            return [_cast(arrays[name][rows], dtype, copy) for name, dtype in self.leaf_columns]
        return [partial(_gather, arrays[name], rows, dtype) for name, dtype in self.leaf_columns]

    def _step_readers(self, batch: Batch) -> dict[bool, list[partial[np.ndarray]]]:
        """By whether some episode has ended. Then rows of `final_obs` are written over, so it is no view."""
        records = batch.outcome_bytes.view(batch.outcome_type)[:, 0]
        reward, *flags = [_cast(records[name], dtype, copy=True) for name, dtype in self._outcomes]
        blanks = [partial(np.zeros(len(records), bool).copy)] * len(flags)
        leaves = self._leaf_readers(batch, self.output.copy)
        readers = {False: [reward, *blanks, *leaves], True: [reward, *flags, *leaves]}
        if self._reads_twice:
            readers[False] += leaves
            readers[True] += self._leaf_readers(batch, copy=True)
        return readers

    def of_step(self, batch: Batch) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if self not in batch.cache:
            batch.cache[self] = self._step_readers(batch)
        info = self.infos(batch) if batch.has_infos else {}
        arrays = list(map(_run, batch.cache[self][batch.ended != b""]))
        if batch.has_finals:
            info["final_info"] = self._final_infos(batch) if batch.has_final_infos or self._final_keys else {}
            info["_final_info"] = _frombuffer(bytearray(batch.ended), _BOOL)
            if self._reads_twice:
                self._put_final_rows(arrays[self._first_final :], batch)
        values = self.output.deliver(arrays)
        first = self._first_leaf
        obs = values[first] if self._is_one_array else self.join(values[first:], batch, last=False)
        if not self._on_device:
            if batch.ended:
                self._add_numpy_keys(info, batch)
            return obs, values[0], values[1], values[2], info
        info["crashed"] = values[3]
        if self._same_step:
            last = values[self._first_final :] if self._reads_twice else self._finals_on_device(values, batch)
            info["final_obs"] = last[0] if self._is_one_array else self.join(last, batch, last=True)
        return obs, values[0], values[1], values[2], info

    def _put_final_rows(self, leaves: list[np.ndarray], batch: Batch) -> None:
        rows = batch.final_rows_by_position()
        for leaf, (name, _) in zip(leaves, self.leaf_columns):
            source = batch.arrays[name]
            for position in rows:  # there are few, and right after a wait NumPy's own indexing runs cold
                leaf[position] = source[rows[position]]

    def _finals_on_device(self, values: list[Any], batch: Batch) -> list[Any]:
        """Only the rows of envs that were reset go up."""
        rows = batch.final_rows_by_position()
        delivered = zip(values[self._first_leaf :], self.leaf_columns)
        return [self.output.with_rows(leaf, batch.arrays[name], rows) for leaf, (name, _) in delivered]

    def join(self, numeric: list[Any], batch: Batch, last: bool) -> Any:
        """The observation whose numeric leaves are given. With `last`, as it was before any reset."""
        given = iter(numeric)
        leaves = []
        for i, leaf in enumerate(self.obs.leaves):
            if leaf.dtype is OBJECT:
                pickles = batch.arrays[f"obs{i}"][batch.rows_before_resets() if last else batch.rows]
                leaves.append(tuple(pickling.loads(data, leaf.label) for data in pickles))
            else:
                leaves.append(self.output.finish_obs(next(given)))
        return self.obs.join(leaves)

    def infos(self, batch: Batch) -> dict[str, Any]:
        info = batch.merged_infos()
        if "crashed" in info:
            self._set_crashed_aside(info, is_final=False)
        return info

    def _set_crashed_aside(self, info: dict[str, Any], is_final: bool) -> None:
        """An env's own `crashed`, such as a driving simulator's, must not pass for a crash row."""
        for key in ("crashed", "_crashed"):
            info[key.replace("crashed", "env_crashed")] = info[key].copy() if is_final else info.pop(key)
        if not is_final:
            warn_caller('info["crashed"] marks crash rows, so the env\'s own key is now "env_crashed"')

    def _final_infos(self, batch: Batch) -> dict[str, Any]:
        info = batch.merged_final_infos() if batch.has_final_infos else {}
        if "crashed" in info:
            self._set_crashed_aside(info, is_final=True)
        infos.learn_keys(self._final_keys, info)
        # Logging code indexes these without a look, and a crash row has no last info.
        if batch.records()["crashed"].any():
            infos.add_masked(info, self._final_keys, batch.selection.count)
        return info

    def _add_numpy_keys(self, info: dict[str, Any], batch: Batch) -> None:
        """As in Gymnasium, these are there only in the steps that need them."""
        if batch.has_finals:
            finals = {position: self.observation_in(batch, row) for position, row, _ in batch.last_steps()}
            info["final_obs"] = infos.objects(finals, batch.selection.count)
            info["_final_obs"] = info["_final_info"].copy()
        crashed = batch.arrays["crashed"][batch.rows].copy()
        if 1 in crashed.tobytes():
            info["crashed"] = crashed | info["crashed"].astype(bool) if "crashed" in info else crashed
            info["_crashed"] = crashed | info.get("_crashed", False)

    def observation_in(self, batch: Batch, row: int) -> Any:
        """One env's, just as it gave it."""
        if "obs" in batch.payloads.get(row, ()):
            return pickling.loads(batch.payloads[row]["obs"], "obs")
        values = []
        for i, leaf in enumerate(self.obs.leaves):
            value = batch.arrays[f"obs{i}"][row]
            values.append(pickling.loads(value, leaf.label) if leaf.dtype is OBJECT else copy.copy(value))
        return self.obs.join(values)
