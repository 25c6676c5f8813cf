"""What the trainer holds for an env, to give to its next instance. It uses none of it itself."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from vecenv.data.pickling import Pickled

Snapshot = dict[str, bytes]  # a pickle for each part; a key begins with one of these kinds
WRAPPER, ATTRIBUTE, STATE = "wrapper", "attribute", "state"
GENERATOR, GLOBAL = "generator", "global"  # an env's own generators, and its states of the global ones
CARRIED = "carried"  # only in a start: an attribute that may outlive a reset


@dataclass(frozen=True)
class SavedState:
    """An env's `set_attr` values and its latest snapshot."""

    attributes: dict[str, Pickled] = field(default_factory=dict)  # from `set_attr`, in the order of setting
    snapshot: Snapshot = field(default_factory=dict)
    newer: frozenset[str] = frozenset()  # the attributes that were set after the snapshot
    kinds: frozenset[str] = field(init=False)  # of the snapshot's parts

    def __post_init__(self) -> None:
        object.__setattr__(self, "kinds", frozenset(key.partition(":")[0] for key in self.snapshot))

    def with_attribute(self, name: str, value: Pickled) -> SavedState:
        others = {other: known for other, known in self.attributes.items() if other != name}
        return replace(self, attributes={**others, name: value}, newer=self.newer | {name})

    def with_snapshot(self, parts: Snapshot) -> SavedState:
        """A part that could not be saved keeps its earlier value."""
        return SavedState(self.attributes, {**self.snapshot, **parts})

    def without(self, *kinds: str) -> SavedState:
        return replace(
            self, snapshot={k: part for k, part in self.snapshot.items() if not k.startswith(kinds)}
        )
