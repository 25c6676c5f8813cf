"""Calling a user's policy with the inputs that it asks for, and keeping its extras."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from vecenv.data.buffers import Index, index_of
from vecenv.data.trajectory import Trajectory
from vecenv.errors import BadData
from vecenv.nests import Path, map_leaves
from vecenv.pool.batch import Batch
from vecenv.rollouts import PolicyOutput
from vecenv.vector.rollout.hidden import HIDDEN, HiddenState
from vecenv.vector.rollout.observers import Observer
from vecenv.vector.tensors import Output

_INPUTS = "env_ids", "first", "info"


def names_in(given: Any, argument: str) -> list[Any]:
    if not isinstance(given, Iterable):
        raise TypeError(f"{argument} must be a tuple of names, not {given!r}")
    return [given] if isinstance(given, str) else list(dict.fromkeys(given))


class Policy:
    """A user's policy, with the inputs that it has asked for."""

    def __init__(
        self,
        function: Any,
        inputs: Any,
        observer: Observer,
        pool: Any,
        hidden: HiddenState | None = None,
        first_env: int = 0,
        has_tasks: bool = False,
    ) -> None:
        """`pool` counts its `uses`. `hidden` has the rows of the envs from `first_env` on."""
        if not callable(function):
            raise TypeError(f"policy must be callable, not a {type(function).__name__}")
        self.inputs = names_in(inputs, "inputs")
        known = (*_INPUTS, "task") if has_tasks else _INPUTS
        if unknown := [name for name in self.inputs if name not in known]:
            raise ValueError(f"inputs may name {', '.join(map(repr, known))}; not {unknown[0]!r}")
        self.tasks: list[Any] = []  # of the envs in the next call
        self.function = function
        self.hidden = hidden
        self._observer = observer
        self._pool = pool
        self._first_env = first_env
        self._has_inputs = bool(self.inputs) or hidden is not None

    def observing(self, observe: Callable[[Batch], Any]) -> Callable[[Batch], Any]:
        """A function that gives what `act` takes: what is observed, with any further inputs."""
        sources = [
            (name, self._tasks if name == "task" else getattr(self._observer, name)) for name in self.inputs
        ]

        def with_inputs(batch: Batch) -> tuple[Any, dict[str, Any], Index, int]:
            seen = observe(batch)
            inputs = {name: source(batch, seen) for name, source in sources}
            index = batch.selection.index
            if self.hidden is not None:
                index = index_of(batch.selection.array - self._first_env)
                inputs["hidden"] = self.hidden.rows(index, self._observer.first(batch, seen))
            return seen, inputs, index, batch.selection.count

        return with_inputs if self._has_inputs else observe

    def _tasks(self, batch: Batch, seen: Any) -> list[Any]:
        return list(self.tasks)

    def act(self, given: Any) -> tuple[Any, dict[str, Any]]:
        """Its actions and extras."""
        uses = self._pool.uses
        output = self.function(given[0], **given[1]) if self._has_inputs else self.function(given)
        if self._pool.uses != uses:
            raise ValueError("the policy must not step or reset the pool that calls it; now call reset()")
        actions, extras = (
            (output.actions, output.extras) if isinstance(output, PolicyOutput) else (output, {})
        )
        if self.hidden is not None:
            extras = dict(extras)
            extras[HIDDEN] = self.hidden.keep(extras.pop("hidden", None), *given[2:])
        return actions, extras


def _label(path: Path) -> str:
    return f"the extra {path[0]!r}" + "".join(f"[{key!r}]" for key in path[1:])


def names_by_behavior(extras: dict[str, Any], slots: Mapping[str, int]) -> set[str]:
    """The extras that are dicts by behavior."""
    return {
        name
        for name, value in (extras.items() if slots else ())
        if isinstance(value, Mapping) and value.keys() <= slots.keys()
    }


def adopt_extra(output: Output, path: Path, given: Any, leading: tuple[int, ...]) -> Any:
    """One leaf, whose first axes must be `leading`."""
    try:
        value = output.adopt(given, "it")
    except BadData as error:
        raise ValueError(f"{_label(path)} cannot be kept: {error}") from None
    if value.shape[: len(leading)] != leading:
        each = f"{leading[0]} envs" + (f" and {leading[1]} agent slots" if len(leading) > 1 else "")
        raise ValueError(
            f"{_label(path)} has shape {tuple(value.shape)}, but needs a row for each of the {each}"
        )
    return value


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
            leading = (count, slots[path[1]]) if path[0] in by_behavior else (count,)
            value = adopt_extra(self._output, path, given, leading)
            self._check(path, value, leading)
            self._trajectory.put("extra", path, places, value)
            return ...

        by_behavior = names_by_behavior(extras, slots)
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
