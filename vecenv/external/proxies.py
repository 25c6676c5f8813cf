"""Stand-ins for the layers of an env in another Python.

Each has a class of its own, with the names, methods and base classes of the real one. So adapters, wrappers and
kept state treat it as they would that, and none of them knows of the other Python.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NoReturn

from gymnasium import Space
from gymnasium.vector import AutoresetMode

from vecenv.data.pickling import Unavailable
from vecenv.errors import BadData
from vecenv.external.interpreter import Interpreter
from vecenv.guest.layers import INNER, layers
from vecenv.guest.resident import RESIDENT
from vecenv.guest.server import LAYER, LAYERS, METHOD, STUCK

# Base classes that wrappers ask for, by package and name, and the modules that have them here.
_REAL_BASES = {
    ("gymnasium", "VectorEnv"): "gymnasium.vector",
    ("gymnasium", "Wrapper"): "gymnasium",
    ("gymnasium", "Env"): "gymnasium",
    ("pettingzoo", "ParallelEnv"): "pettingzoo",
    ("pettingzoo", "AECEnv"): "pettingzoo",
}


class Layer(Mapping[str, Any]):
    """The way to one remote layer. As a mapping, it is that object's `__dict__`."""

    def __init__(self, env: RemoteEnv, number: int, inner: dict[str, int]) -> None:
        self.env, self._number, self._inner = env, number, inner
        self._ask = env.interpreter.ask

    def call(self, name: str, args: Any, kwargs: Any) -> Any:
        if name not in ("step", "reset") and RESIDENT in self._inner:  # else it is the resident
            self.env.spaces.clear()
        kind, content = self._ask("call", self._number, name, (args, kwargs))
        if kind == STUCK:
            raise BadData(self.env.interpreter.refusal(content))
        return content

    def read(self, name: str, verb: str = "get") -> Any:
        if name in self._inner:
            return self.env.proxies[self._inner[name]]
        if (self._number, name) in self.env.spaces:
            return self.env.spaces[self._number, name]
        kind, content = self._ask(verb, self._number, name)
        if kind == LAYER:
            return self.env.proxies[content]
        if kind == LAYERS:
            return [self.env.proxies[number] for number in content]
        if kind == METHOD:
            return lambda *args, **kwargs: self.call(name, args, kwargs)
        if kind == STUCK:
            return Unavailable(self.env.interpreter.refusal(content))
        if isinstance(content, Space):
            self.env.spaces[self._number, name] = content
        elif name == "metadata" and isinstance(content, dict) and "autoreset_mode" in content:
            content["autoreset_mode"] = AutoresetMode(content["autoreset_mode"])
        return content

    def write(self, name: str, value: Any) -> None:
        self.env.spaces.clear()
        self._ask("set", self._number, name, value)

    def __getitem__(self, name: str) -> Any:
        if name in INNER and name not in self._inner:
            raise KeyError(name)
        return self.read(name, "field")

    def __iter__(self) -> Iterator[str]:
        return iter(self._ask("fields", self._number, "__dict__")[1])

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Proxy:
    """Stands for one layer of an env in another Python."""

    _vecenv_layer: Layer

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._vecenv_layer.read(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._vecenv_layer.write(name, value)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} in {self._vecenv_layer.env.interpreter.python}>"

    __str__ = __repr__

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise BadData(self._vecenv_layer.env.interpreter.refusal(f"the env (a {type(self).__name__})"))

    def __del__(self) -> None:
        """Gymnasium 1.1's `VectorEnv` would ask whether it is closed."""


class RemoteEnv:
    """What the stand-ins for one env share."""

    def __init__(self, interpreter: Interpreter, outlines: list[SimpleNamespace]) -> None:
        self.interpreter, self._outlines = interpreter, outlines
        # Wrappers read spaces at every step. They are kept until a method or `set_attr` may have changed them.
        self.spaces: dict[tuple[int, str], Space] = {}
        self.proxies = [self._proxy(number, outline) for number, outline in enumerate(outlines)]

    def _proxy(self, number: int, outline: SimpleNamespace) -> Any:
        layer = Layer(self, number, outline.inner)
        members: dict[str, Any] = {name: _attribute(layer, name) for name in [*outline.names, *outline.inner]}
        members.update({name: _method(layer, name) for name in outline.methods})
        if outline.reset_parameters is not None:
            members["reset"] = _method(layer, "reset", outline.reset_parameters)
        if number == 0:
            members["close"] = lambda _, **kwargs: self._close(layer, kwargs)
        members.update(_vecenv_layer=layer, __dict__=property(lambda _: layer))
        return object.__new__(_class_like(outline, members))

    def _close(self, outermost: Layer, kwargs: Any) -> None:
        try:
            if self.interpreter.is_usable and any("close" in outline.names for outline in self._outlines):
                outermost.call("close", (), kwargs)
        finally:
            self.interpreter.close()


def describe_python(env: Any) -> str | None:
    """The other Python that this env runs in, if it does."""
    for layer in layers(env):
        if isinstance(layer, Proxy):
            interpreter = layer._vecenv_layer.env.interpreter
            return f"{interpreter.python} is {interpreter.ask('versions', 0, '')[1]}"
    return None


def _attribute(layer: Layer, name: str) -> property:
    return property(lambda _: layer.read(name))


def _method(layer: Layer, name: str, parameters: list[tuple[str, Any]] | None = None) -> Callable[..., Any]:
    def method(_: Any, /, *args: Any, **kwargs: Any) -> Any:
        return layer.call(name, args, kwargs)

    if parameters is not None:
        first = inspect.Parameter("_self", inspect.Parameter.POSITIONAL_ONLY)
        vars(method)["__signature__"] = inspect.Signature(
            [first, *(inspect.Parameter(*one) for one in parameters)]
        )
    return method


def _package(module: str) -> str:
    return module.partition(".")[0]


def _class_like(outline: SimpleNamespace, members: dict[str, Any]) -> type:
    (module, name), *ancestors = outline.lineage
    # Its spaces arrive as Gymnasium's, so they no longer show that it has the old interface.
    if outline.space_lineage and "gymnasium" not in [_package(module) for module, _ in outline.space_lineage]:
        ancestors.append(("gym", "Env"))
    bases: tuple[type, ...] = (Proxy,)
    for home, kind in outline.lineage:
        if real := _REAL_BASES.get((_package(home), kind)):
            with contextlib.suppress(ImportError):
                bases += (getattr(importlib.import_module(real), kind),)
            break
    for home, kind in reversed(ancestors):
        bases = (_named(home, kind, bases, {}),)
    return _named(module, name, bases, members)


def _named(module: str, name: str, bases: tuple[type, ...], members: dict[str, Any]) -> type:
    return type(name.rpartition(".")[2], bases, {**members, "__module__": module, "__qualname__": name})
