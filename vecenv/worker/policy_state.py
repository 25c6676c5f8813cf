"""Finding out whether a policy has changed its own state. A worker's copy would lose that change."""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
import pickle
import sys
import zlib
from collections.abc import Iterator, Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from vecenv.data.host_arrays import to_host
from vecenv.data.spaces import is_tensor
from vecenv.guest.generators import name_of_global
from vecenv.guest.sources import is_users

_SCALARS = {type(None), bool, int, str, bytes}
_CONTAINERS = {dict, collections.OrderedDict, list, tuple, set}
_LARGEST_ARRAY = 1 << 22  # entries; a larger one is sampled
_LARGEST_TENSOR = 1 << 12  # likewise, since a tensor also counts its changes
_DEEPEST = 60


class PolicyState:
    """Checksums of all that can be reached from a policy, nested as that is."""

    def __init__(self, policy: Any) -> None:
        self._seen: dict[int, Any] = {}
        self._state = self._of(policy, _DEEPEST)
        self._seen.clear()

    def first_difference(self, other: PolicyState) -> str | None:
        """The way to it, from the policy."""
        ours = self._state
        theirs = other._state
        if ours == theirs:
            return None
        way = []
        while type(ours) is dict and type(theirs) is dict:
            key = next(key for key in {**ours, **theirs} if ours.get(key, ...) != theirs.get(key, ...))
            way.append(str(key))
            ours = ours.get(key)
            theirs = theirs.get(key)
        return ".".join(name for name in way if name not in ("_modules", "_buffers", "_parameters"))

    def _of(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in _SCALARS:
            return value
        if kind is float:
            return value.hex()  # which is equal for two NaNs
        if (kind in _CONTAINERS and not value) or id(value) in self._seen or not depth:
            return None
        self._seen[id(value)] = value
        if isinstance(value, np.ndarray | np.generic):
            return _checksum(np.asarray(value), _LARGEST_ARRAY)
        if is_tensor(value):
            return _state_of_tensor(value)
        parts = value if isinstance(value, dict) else _parts_of(value)
        if not isinstance(parts, dict):
            return parts
        return {name: self._of(part, depth - 1) for name, part in parts.items()}


def _checksum(array: np.ndarray, largest: int) -> Any:
    sample = array if array.size <= largest else array.flat[:: 1 + array.size // largest]
    return array.shape, zlib.crc32(sample.tobytes())


def _state_of_tensor(tensor: Any) -> Any:
    try:
        checksum = _checksum(to_host(tensor)[0], _LARGEST_TENSOR)
        return checksum if tensor.numel() <= _LARGEST_TENSOR else (checksum, tensor._version)
    except (RuntimeError, TypeError):  # such as a sparse one
        return None


def _parts_of(value: Any) -> Any:
    """A dict of them, or else something that stands for the whole."""
    if isinstance(value, list | tuple | collections.deque):
        return dict(enumerate(value))
    if isinstance(value, set | frozenset):
        return frozenset(value)
    if isinstance(value, FunctionType):
        return _variables_of(value)
    if name_of_global(value) is not None or _holds_no_state(type(value)):
        return None
    if isinstance(value, MethodType | BuiltinFunctionType):
        return {"self": value.__self__, "method": getattr(value, "__func__", None)}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, **value.keywords}
    if isinstance(value, type | ModuleType):
        return _members_of(value)
    fields = {"__class__": type(value), **getattr(value, "__dict__", {})}
    for name in getattr(type(value), "__slots__", ()):
        fields[name] = getattr(value, name, None)
    fields.pop("training", None)  # a call of `eval()` loses nothing
    if len(fields) == 1 or hasattr(value, "getstate"):  # its state is in C, as a generator's is
        with contextlib.suppress(Exception):
            fields["state"] = pickle.dumps(
                value.get_state().numpy() if hasattr(value, "manual_seed") else value
            )
    return fields


def _holds_no_state(kind: type) -> bool:
    """SB3's policies hold on to their latest distribution, but never read it again."""
    is_distribution = "Distribution" in [base.__name__ for base in kind.__mro__]
    return is_distribution or issubclass(kind, logging.Logger) or kind.__module__.startswith("vecenv.")


def _is_users(namespace: Mapping[str, Any]) -> bool:
    """Of a module's variables, or of those that have come with a function."""
    path = namespace.get("__file__")
    return is_users(path) if isinstance(path, str) else namespace.get("__name__") == "__main__"


def _members_of(holder: type | ModuleType) -> dict[str, Any] | None:
    """Of the user's own. A class that has come by value may have no module here."""
    module = holder if isinstance(holder, ModuleType) else sys.modules.get(holder.__module__)
    if module is not None and module.__name__ != "__main__" and not _is_users(vars(module)):
        return None
    return {
        name: one for name, one in vars(holder).items() if not name.startswith("__") or name == "__call__"
    }


def _variables_of(function: FunctionType) -> dict[str, Any]:
    code = function.__code__
    variables = {"defaults": function.__defaults__, **(function.__kwdefaults__ or {}), **vars(function)}
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # it is empty
            variables[name] = cell.cell_contents
    if _is_users(function.__globals__):
        variables.update(
            {name: function.__globals__.get(name) for name in _names_in(code) if name not in variables}
        )
    return variables


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _names_in(constant)
