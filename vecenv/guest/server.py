"""Builds one env in the other Python, and then reads, sets and calls what its worker asks for.

A request is `(verb, target, name, arguments)`, where the target numbers one of the env's layers.
A reply is `(kind, content)`.
"""

from __future__ import annotations

import enum
import faulthandler
import inspect
import os
import select
import signal
import struct
import sys
import traceback
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from vecenv.guest import unity
from vecenv.guest.context import GuestContext
from vecenv.guest.factories import build_env
from vecenv.guest.generators import GlobalGenerators
from vecenv.guest.layers import INNER, all_layers, copy_generator, owner_of, peek
from vecenv.guest.monitor_files import sparing_monitor_files
from vecenv.guest.resident import RESIDENT, Resident
from vecenv.guest.sources import FrozenSources
from vecenv.guest.wire import CannotCross, Wire
from vecenv.system import signals

VALUE, METHOD, LAYER, LAYERS, RAISED, STUCK = range(
    6
)  # the kinds of reply; the last is for what cannot cross
Reply = tuple  # of a kind and its content


class Server:
    """Serves one worker's requests."""

    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._targets: list[Any] = []

    def answer(self, verb: str, target: int, name: str, arguments: Any) -> list[Any]:
        try:
            kind, content = getattr(self, f"_{verb}")(target, name, arguments)
            try:
                return self._wire.encode((kind, content))
            except CannotCross:
                label = f"{name}()" if verb == "call" else name
                return self._wire.encode((STUCK, self._wire.culprit(content, label)))
        except Exception as error:
            stack = traceback.format_exception(type(error), error, error.__traceback__)
            return self._wire.encode((RAISED, (_lineage(error), str(error), "".join(stack))))

    def _call(self, target: int, name: str, arguments: Any) -> Reply:
        return VALUE, getattr(self._targets[target], name)(*arguments[0], **arguments[1])

    def _get(self, target: int, name: str, _: None) -> Reply:
        return self._reply_for(name, getattr(self._targets[target], name))

    def _field(self, target: int, name: str, _: None) -> Reply:
        return self._reply_for(name, getattr(self._targets[target], "__dict__", {})[name])

    def _versions(self, *_: Any) -> Reply:
        return VALUE, f"Python {sys.version.split()[0]}, with NumPy {np.__version__}"

    def _fields(self, target: int, *_: Any) -> Reply:
        return VALUE, list(getattr(self._targets[target], "__dict__", ()))

    def _reply_for(self, name: str, value: Any) -> Reply:
        number = self._number_of(value)
        if number is not None:
            return LAYER, number
        if name == "envs" and type(value) is list and None not in map(self._number_of, value):
            return LAYERS, list(map(self._number_of, value))
        if name == "metadata" and isinstance(value, Mapping):
            value = {key: part.value if isinstance(part, enum.Enum) else part for key, part in value.items()}
            return VALUE, {key: part for key, part in value.items() if self._wire.crosses((key, part))}
        return (METHOD, None) if callable(value) and not self._wire.crosses(value) else (VALUE, value)

    def _set(self, target: int, name: str, value: Any) -> Reply:
        owner = owner_of(self._targets[target], name)
        known = peek(owner, name)
        if isinstance(value, SimpleNamespace) and type(known).__name__ == "RunningMeanStd":
            vars(known).update(vars(value))
        elif not copy_generator(value, known):
            setattr(owner, name, value)
        return VALUE, None

    def _number_of(self, value: Any) -> int | None:
        return next((i for i, target in enumerate(self._targets) if target is value), None)

    def _build(self, _: int, name: str, order: SimpleNamespace) -> Reply:
        _join_supervision(order.watch)
        sys.argv = order.argv
        sys.path += order.path
        sources = FrozenSources()
        sources.known.update(order.sources)
        sources.install()
        ctx = None if order.ctx is None else GuestContext(**vars(order.ctx))
        generators = GlobalGenerators(own_process=True)
        generators.start(order.seed, shared=False)
        resident = Resident(generators, sources, order.seed, ctx)
        generators.enter_with_all(resident.streams)
        with sparing_monitor_files(order.appends):
            env = build_env(name, order.kwargs, ctx)
        resident.layers = resident.all_layers = all_layers(env)
        self._targets = list(resident.layers)
        innermost = getattr(env, "unwrapped", env)
        if self._number_of(innermost) is None:
            self._targets.append(innermost)
        outlines = [self._outline(target) for target in self._targets]
        if all(hasattr(type(env), part) or hasattr(env, part) for part in unity.METHODS):
            outlines[0].inner[unity.PLAIN] = len(self._targets)
            self._targets.append(unity.PlainUnity(env))
            outlines.append(self._outline(self._targets[-1]))
        for outline in outlines:
            outline.inner[RESIDENT] = len(self._targets)
        self._targets.append(resident)
        outlines.append(self._outline(resident))
        return VALUE, outlines

    def _outline(self, target: Any) -> SimpleNamespace:
        """What it takes to make a class that looks the same to the adapters."""
        own = getattr(target, "__dict__", {})
        names = [name for name in {*dir(type(target)), *own} if not name.startswith("__")]
        inner = {name: self._number_of(own.get(name)) for name in INNER}
        space = getattr(target, "observation_space", None)
        return SimpleNamespace(
            lineage=_lineage(target),
            space_lineage=_lineage(space) if self._wire.crosses(space) and hasattr(space, "__dict__") else [],
            names=names,
            methods=[name for name in names if inspect.isroutine(peek(target, name))],
            inner={name: number for name, number in inner.items() if number is not None},
            reset_parameters=_parameters(getattr(target, "reset", None)),
        )


def _lineage(value: Any) -> list[tuple[str, str]]:
    return [(kind.__module__, kind.__qualname__) for kind in type(value).__mro__[:-1]]


def _parameters(method: Any) -> list[tuple[str, int]] | None:
    try:
        return [(one.name, int(one.kind)) for one in inspect.signature(method).parameters.values()]
    except (TypeError, ValueError):  # there is none, or it is written in C
        return None


def _join_supervision(watch: tuple[str, int, int] | None) -> None:
    """Take signals as a worker does, given the file in which that shows its calls and its stacks."""
    if watch is None:
        signal.signal(signal.SIGINT, lambda *_: None)  # a Ctrl-C is the trainer's
        return
    path, count_at, stack_signal = watch
    heartbeat = os.open(path, os.O_RDWR | os.O_APPEND)
    signals.outlive_only_the_jobs(lambda: struct.unpack("q", os.pread(heartbeat, 8, count_at))[0])
    faulthandler.register(stack_signal, heartbeat)


def _waiter(reading: int) -> Callable[[], object]:
    """A read resumes after a signal without running its handler. A poll does not."""
    if sys.platform == "win32":
        return lambda: None
    poller = select.poll()
    poller.register(reading, select.POLLIN)
    return poller.poll


def serve(reading: int, writing: int) -> None:
    """Until the worker sends `None`, or is gone."""
    for descriptor in (reading, writing):
        os.set_inheritable(descriptor, False)
    faulthandler.enable()
    wire, pid = Wire(reading, writing), os.getpid()
    server, wait = Server(wire), _waiter(reading)
    try:
        while True:
            wait()
            request = wire.receive()
            if request is None:
                break
            reply = server.answer(*request)
            if os.getpid() != pid:  # an env's fork has come back to our code
                os._exit(0)
            wire.send(reply)
    except (EOFError, OSError):
        pass
    wire.close()
