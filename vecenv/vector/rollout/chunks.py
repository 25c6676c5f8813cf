"""Action chunks: several actions from one call of the policy, which an env's worker plays without asking again."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from vecenv.data.spaces import length, to_numpy
from vecenv.errors import BadData
from vecenv.nests import map_leaves
from vecenv.vector.rollout.observers import Observer


@dataclass
class ActionChunk:
    """One env's. Each leaf of `actions` has a row for each step."""

    actions: Any
    steps: int
    extras: dict[str, Any]  # of its call, as arrays with one row
    taken: int = 0

    @property
    def steps_left(self) -> int:
        return self.steps - self.taken

    def take(self, observer: Observer) -> Any:
        """The next action, as a batch for one env."""
        own = slice(self.taken, self.taken + 1)
        self.taken += 1
        return observer.map_actions(lambda leaf: leaf[own], self.actions)


def _describe(leaf: Any) -> str:
    return f"the shape {leaf.shape}" if isinstance(leaf, np.ndarray) else f"{leaf!r:.80}"


def _on_host(leaf: Any) -> Any:
    """Lists stay lists, since their entries may be text or differ in length."""
    return [_on_host(part) for part in leaf] if type(leaf) is list else to_numpy(leaf)


def chunks_in(observer: Observer, actions: Any, extras: dict[str, Any], count: int) -> list[ActionChunk]:
    """Of what a policy has returned for so many envs. Each action is checked when its turn comes."""

    def checked(given: Any) -> Any:
        leaf = _on_host(given)
        if length(leaf) != count or not all(map(length, leaf)):
            raise BadData(f"it must begin with the axes [{count} envs, steps], but has {_describe(leaf)}")
        return leaf

    try:
        actions = observer.map_actions(checked, actions)
        extras = map_leaves(lambda _, leaf: to_numpy(leaf), extras)
        return [_chunk_at(observer, actions, extras, position) for position in range(count)]
    except BadData as error:
        raise ValueError(f"bad chunk of actions: {error}") from None


def _chunk_at(observer: Observer, actions: Any, extras: dict[str, Any], position: int) -> ActionChunk:
    lengths = set()

    def own_part(leaf: Any) -> Any:
        lengths.add(len(leaf[position]))
        return leaf[position].copy() if isinstance(leaf, np.ndarray) else leaf[position]

    own = observer.map_actions(own_part, actions)
    if len(lengths) != 1:
        raise BadData(f"its parts must have one number of steps, but have {sorted(lengths)}")
    return ActionChunk(own, lengths.pop(), map_leaves(lambda _, leaf: np.array(leaf[position])[None], extras))
