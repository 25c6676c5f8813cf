"""From the steps of several agents to each agent's own decisions, with what came of each.

A decision is a slot that is active in `seen`. Its outcome is that slot's next present row in `result`: adapters
gather an agent's rewards until then.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from vecenv.nests import leaves_of, map_leaves, with_leaves

Where = tuple[np.ndarray, ...]  # steps, envs and perhaps slots, of one shape


@dataclass(frozen=True)
class OpenDecisions:
    """What one behavior carries from a rollout into the next."""

    has_decided: np.ndarray  # by env and slot: its agent has, in its episode
    envs: np.ndarray  # of the decisions whose outcome is not yet known
    slots: np.ndarray
    first: np.ndarray
    fields: dict[str, Any]  # each leaf has a row for each of them


def _on_host(flags: Any) -> np.ndarray:
    return flags if isinstance(flags, np.ndarray) else flags.numpy(force=True)


def _like(values: np.ndarray, other: Any) -> Any:
    """An array, or a tensor on the same device."""
    return values if isinstance(other, np.ndarray) else other.new_tensor(values, dtype=other.dtype)


def _zeros(leading: tuple[int, ...], like: Any) -> Any:
    shape = leading + tuple(like.shape[1:])
    return np.zeros(shape, like.dtype) if isinstance(like, np.ndarray) else like.new_zeros(shape)


def _at(leaf: Any, where: Where) -> Any:
    """A list comes as an array of objects."""
    if not isinstance(leaf, list):
        return leaf[where]
    picked = np.empty(where[0].shape, object)
    for place in np.ndindex(picked.shape):
        value = leaf
        for axis in where:
            value = value[axis[place]]
        picked[place] = value
    return picked


def _pick(nest: Any, where: Where) -> Any:
    return map_leaves(lambda _, leaf: _at(leaf, where), nest)


def _nesting(nest: Any) -> Any:
    return map_leaves(lambda _, leaf: (leaf.shape[1:], leaf.dtype), nest)


def _latest(marks: np.ndarray, initial: Any) -> np.ndarray:
    """For each step, and one more: the latest earlier step that is marked."""
    steps = np.where(marks, np.arange(len(marks))[:, None, None], -3)
    return np.maximum.accumulate(np.concatenate([np.broadcast_to(initial, steps[:1].shape), steps]))


class AgentDecisions:
    """Those of one behavior in one `MultiAgentRollout`. Step -1 stands for the rollouts before."""

    def __init__(self, rollout: Any, behavior: str, earlier: OpenDecisions | None) -> None:
        self._rollout = rollout
        self._behavior = behavior
        self._earlier = earlier
        self._seen = rollout.seen.behaviors[behavior]
        self._result = result = rollout.result.behaviors[behavior]
        active = _on_host(self._seen.active)
        steps, num_envs, slots = active.shape
        was_open = np.zeros((num_envs, slots), bool)
        has_decided = active[0] & ~_on_host(rollout.seen.first[0])[:, None]
        if earlier is not None:
            was_open[earlier.envs, earlier.slots] = True
            has_decided = np.pad(earlier.has_decided, [(0, 0), (0, slots - earlier.has_decided.shape[1])])
        env_ended = _on_host(rollout.result.terminated | rollout.result.truncated)[..., None]
        ended = _on_host(result.terminated | result.truncated) | env_ended
        # These three have a row for step -1, and then one for each step.
        self._is_decision = np.concatenate([was_open[None], active])
        self._first = np.zeros_like(self._is_decision)
        is_fresh = _latest(ended, -2) >= _latest(active, np.where(has_decided, -1, -3))
        self._first[1:] = is_fresh[:-1]
        self._has_decided = ~is_fresh[-1]
        if earlier is not None:
            self._first[0, earlier.envs, earlier.slots] = earlier.first
        closing = np.where(_on_host(result.present) | env_ended, np.arange(steps)[:, None, None], steps)
        closing = np.minimum.accumulate(closing[::-1])[::-1]
        self._outcome = np.concatenate([closing[:1], closing])
        self._is_known = self._outcome < steps

    def _choices(self, rows: np.ndarray, envs: np.ndarray, slots: np.ndarray) -> dict[str, Any]:
        """What the policy saw and gave, in these rows of `_is_decision`."""
        rollout = self._rollout
        own = np.maximum(rows - 1, 0), envs, slots
        extras = {}
        for name, value in rollout.extras.items():
            if not (isinstance(value, Mapping) and value.keys() <= rollout.seen.behaviors.keys()):
                extras[name] = _pick(value, own[:2])
            elif self._behavior in value:
                extras[name] = _pick(value[self._behavior], own)
        if (
            self._earlier is not None and not self._is_decision[1:].any()
        ):  # so the policy may have left it out
            blanks = map_leaves(lambda _, leaf: _zeros(rows.shape, leaf), self._earlier.fields["extras"])
            extras = {**blanks, **extras}
        fields = _pick({"obs": self._seen.obs, "actions": rollout.actions[self._behavior]}, own)
        fields.update(extras=extras, hidden=_pick(rollout.hidden, own[:2]))
        is_earlier = (rows == 0) & self._is_decision[0, envs, slots]
        if is_earlier.any():
            self._put_earlier(fields, is_earlier, envs[is_earlier], slots[is_earlier])
        return fields

    def _put_earlier(self, fields: Any, places: np.ndarray, envs: np.ndarray, slots: np.ndarray) -> None:
        earlier = self._earlier
        assert earlier is not None
        numbers = np.zeros(self._has_decided.shape, np.int64)
        numbers[earlier.envs, earlier.slots] = np.arange(len(earlier.envs))
        if _nesting(_pick(fields, places.nonzero())) != _nesting(earlier.fields):
            raise ValueError(
                "a decision of the rollout before has its outcome in this one, but the two have other extras or "
                "hidden states. Keep those the same, or call reset() between them."
            )
        for target, source in zip(leaves_of(fields, fields), leaves_of(fields, earlier.fields)):
            target[places.nonzero()] = source[numbers[envs, slots]]

    def still_open(self) -> OpenDecisions:
        """An earlier one that does not fit this rollout's extras is dropped: nobody may have asked for it."""
        is_open = self._is_decision & ~self._is_known
        try:
            fields = self._choices(*is_open.nonzero())
        except ValueError:
            is_open[0] = False
            fields = self._choices(*is_open.nonzero())
        rows, envs, slots = is_open.nonzero()
        return OpenDecisions(self._has_decided, envs, slots, self._first[rows, envs, slots], fields)

    def as_columns(self) -> dict[str, Any]:
        """The fields of a `Rollout`, with `next_obs`."""
        rollout = self._rollout
        result = self._result
        num_envs, width = self._has_decided.shape
        is_whole = (self._is_decision & self._is_known).reshape(len(self._is_decision), -1)
        counts = is_whole.sum(axis=0)
        filled = np.arange(counts.max(initial=0))[:, None] < counts
        rows = np.ones(filled.shape, np.int64)
        rows.T[filled.T] = is_whole.T.nonzero()[1]
        envs, slots = np.divmod(np.broadcast_to(np.arange(num_envs * width), filled.shape), max(width, 1))
        outcome = np.where(filled, self._outcome[rows, envs, slots], 0), envs, slots
        fields = self._choices(rows, envs, slots)
        outcomes = {name: getattr(result, name) for name in ("reward", "terminated", "truncated")}
        fields.update(_pick({**outcomes, "next_obs": result.obs}, outcome))
        fields.update(_pick({"crashed": rollout.result.crashed, "infos": rollout.infos}, outcome[:2]))
        fields["valid"] = result.present[outcome] & ~fields["crashed"]
        fields["first"] = _like(self._first[rows, envs, slots], fields["valid"])
        padding = (~filled).nonzero()
        for leaf in leaves_of(fields, fields):
            leaf[padding] = None if leaf.dtype == object else 0
        fields.update(self._next_decisions())
        return map_leaves(lambda _, leaf: leaf.tolist() if leaf.dtype == object else leaf, fields)

    def _next_decisions(self) -> dict[str, Any]:
        """With which each column of the next rollout begins, as far as that is known."""
        opened = self.still_open()
        num_envs, width = self._has_decided.shape
        # In a step, a leaf with no fixed shape is a tuple.
        leaves = leaves_of(self._seen.obs, self._rollout.last.behaviors[self._behavior].obs)
        last = with_leaves(
            self._seen.obs, [list(leaf) if isinstance(leaf, tuple) else leaf for leaf in leaves]
        )
        obs = _pick(last, np.divmod(np.arange(num_envs * width), max(width, 1)))
        first = ~self._has_decided.ravel()
        columns = opened.envs * width + opened.slots
        first[columns] = opened.first
        for target, source in zip(leaves_of(obs, obs), leaves_of(obs, opened.fields["obs"])):
            target[columns] = source
        return {"last_obs": obs, "last_first": _like(first, self._seen.active)}
