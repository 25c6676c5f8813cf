"""Calling a user's policy with the inputs that it asks for, and keeping its extras."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from vecenv.data.buffers import Index
from vecenv.data.trajectory import Trajectory
from vecenv.errors import BadData
from vecenv.pool.batch import Batch
from vecenv.pool.pool import Pool
from vecenv.rollouts import PolicyOutput
from vecenv.vector.rollout.nests import Path, map_leaves
from vecenv.vector.tensors import Output

# From some rows, and what the policy sees of them, to one of its further inputs.
Source = Callable[[Batch, Any], Any]


def names_in(given: Any, argument: str) -> list[Any]:
    if not isinstance(given, Iterable):
        raise TypeError(f"{argument} must be a tuple of names, not {given!r}")
    return [given] if isinstance(given, str) else list(dict.fromkeys(given))


class Policy:
    """A user's policy, with the inputs that it has asked for."""

    def __init__(self, function: Any, inputs: Any, sources: Mapping[str, Source], pool: Pool) -> None:
        if not callable(function):
            raise TypeError(f"policy must be callable, not a {type(function).__name__}")
        names = names_in(inputs, "inputs")
        if unknown := [name for name in names if name not in sources]:
            raise ValueError(f"inputs may name {', '.join(map(repr, sources))}; not {unknown[0]!r}")
        self._function = function
        self._pool = pool
        self._sources = [(name, sources[name]) for name in names]

    def observing(self, observe: Callable[[Batch], Any]) -> Callable[[Batch], Any]:
        """A function that gives what `act` takes: what is observed, with any further inputs."""

        def with_inputs(batch: Batch) -> tuple[Any, dict[str, Any]]:
            seen = observe(batch)
            return seen, {name: source(batch, seen) for name, source in self._sources}

        return with_inputs if self._sources else observe

    def act(self, given: Any) -> tuple[Any, dict[str, Any]]:
        """Its actions and extras."""
        uses = self._pool.uses
        output = self._function(given[0], **given[1]) if self._sources else self._function(given)
        if self._pool.uses != uses:
            raise ValueError("the policy must not step or reset the pool that calls it; now call reset()")
        return (output.actions, output.extras) if isinstance(output, PolicyOutput) else (output, {})


def _label(path: Path) -> str:
    return f"the extra {path[0]!r}" + "".join(f"[{key!r}]" for key in path[1:])


class Extras:
    """Every call must give the same ones, except that those by behavior follow the behaviors and their slots."""

    def __init__(self, trajectory: Trajectory, output: Output) -> None:
        self._trajectory = trajectory
        self._fields = trajectory.fields("extra")
        self._output = output
        self._layout: dict[str, Any] | None = None  # the first call's, with `...` at each leaf
        self._by_behavior: set[str] = set()
        self.expected = True  # unless the first call has given none

    def keep(self, extras: dict[str, Any], places: Index, count: int, slots: Mapping[str, int]) -> None:
        """`slots` has each behavior's number. Extras that do not fit are a `ValueError`."""

        def keep_leaf(path: Path, given: Any) -> Any:
            try:
                value = self._output.adopt(given, "it")
            except BadData as error:
                raise ValueError(f"{_label(path)} cannot be kept: {error}") from None
            self._check(path, value, (count, slots[path[1]]) if path[0] in by_behavior else (count,))
            self._trajectory.put("extra", path, places, value)
            return ...

        by_behavior = {
            name
            for name, value in (extras.items() if slots else ())
            if isinstance(value, Mapping) and value.keys() <= slots.keys()
        }
        layout = map_leaves(keep_leaf, extras)
        if self._layout is None:
            self._layout, self._by_behavior, self.expected = layout, by_behavior, bool(layout)
        for name in by_behavior & self._by_behavior:
            self._layout[name] = {**layout[name], **self._layout[name]}
            layout[name] = {**self._layout[name], **layout[name]}
        if layout != self._layout:
            text = (
                f"the policy's extras must keep their keys, but they were {self._layout} and are now {layout}"
            )
            raise ValueError(text.replace("Ellipsis", "..."))

    def _check(self, path: Path, value: Any, leading: tuple[int, ...]) -> None:
        field = self._fields.get(path)
        axes = len(leading)
        if value.shape[:axes] != leading:
            each = f"{leading[0]} envs" + (f" and {leading[1]} agent slots" if axes > 1 else "")
            raise ValueError(
                f"{_label(path)} has shape {tuple(value.shape)}, but needs a row for each of the {each}"
            )
        if field is not None and value.shape[axes:] != field.shape[axes - 1 :]:
            raise ValueError(
                f"{_label(path)} has shape {tuple(value.shape)}, but in earlier calls it had shape "
                f"{leading + field.shape[axes - 1 :]} for as many envs"
            )
        if field is not None and value.dtype != field.flat.dtype:
            raise ValueError(
                f"{_label(path)} is {value.dtype}, but in earlier calls it was {field.flat.dtype}"
            )

    def result(self, slots: Mapping[str, int]) -> dict[str, Any]:
        def filled(path: Path, _: Any) -> Any:
            field = self._fields[path]
            if path[0] in self._by_behavior:
                field.widen(slots[path[1]])
            return field.by_step()[:-1]

        return map_leaves(filled, self._layout)
