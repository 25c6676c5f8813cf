"""Plain data and arrays between two Pythons.

A pickle of NumPy 2 does not load in NumPy 1. So a message's pickle names no class at all: whatever is not
built into the format is a persistent id, made of a tag and plain parts. Large arrays follow it, raw.
"""

from __future__ import annotations

import collections
import contextlib
import io
import pathlib
import pickle
import random
import struct
import sys
import types
from collections.abc import Callable, Iterable, Mapping, MappingView, MutableSequence
from typing import Any, BinaryIO

import numpy as np

_PROTOCOL = 4
_HEADER = struct.Struct("<Q")
_LARGE = 1 << 13  # bytes
_PLAIN = frozenset([type(None), bool, int, float, str, bytes, tuple, list, dict, set, frozenset])
# What a subclass of these crosses as. Not `str(value)`, which for an enum is its name.
_BASES: dict[Any, Callable[[Any], Any]] = {
    str: str.__str__, int: int, float: float, bytes: bytes, tuple: tuple, list: list, set: set, Mapping: dict,
    MappingView: list, MutableSequence: list,
}  # fmt: skip
_SPACES = {
    "Box",
    "Discrete",
    "MultiDiscrete",
    "MultiBinary",
    "Tuple",
    "Dict",
    "Text",
    "Sequence",
    "Graph",
    "OneOf",
}
_SPACE_FIELDS = (
    "low", "high", "shape", "dtype", "n", "start", "nvec", "spaces", "min_length", "max_length", "charset",
    "character_set", "feature_space", "stack", "node_space", "edge_space",
)  # fmt: skip
_SPEC_FIELDS = "id", "max_episode_steps", "reward_threshold"


class CannotCross(Exception):
    """Its text names the part of a value that is neither plain data nor an array."""


def _fields(value: Any, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def _descr(dtype: Any) -> Any:
    if dtype.names is None:
        return (_descr(dtype.base), dtype.shape) if dtype.shape else dtype.str
    formats, offsets = zip(*[(_descr(dtype.fields[name][0]), dtype.fields[name][1]) for name in dtype.names])
    return {"names": dtype.names, "formats": formats, "offsets": offsets, "itemsize": dtype.itemsize}


class _Writer(pickle.Pickler):
    """Pickles plain data and arrays, and names no class."""

    def __init__(self, file: BinaryIO, describes: bool) -> None:
        super().__init__(file, _PROTOCOL)
        self.large: list[np.ndarray] = []
        self._describes = describes

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return None
        if kind is np.ndarray:
            return self._array(value)
        if isinstance(value, np.generic) and not value.dtype.hasobject:
            return "scalar", _descr(value.dtype), value.tobytes()
        return self._rare(value, [base.__name__ for base in kind.__mro__])

    def _array(self, array: np.ndarray) -> Any:
        if array.dtype.kind == "O":
            return "objects", array.shape, array.ravel().tolist()
        if array.dtype.hasobject:
            raise CannotCross
        if array.nbytes < _LARGE:
            return "array", _descr(array.dtype), array.shape, array.tobytes()
        self.large.append(_bytes_of(np.ascontiguousarray(array)))
        return "large", _descr(array.dtype), array.shape

    def _rare(self, value: Any, names: list[str]) -> Any:
        space = next((name for name in names if name in _SPACES or name == "Space"), None)
        if self._describes and space and _fields(value, _SPACE_FIELDS):
            return "space", space, _fields(value, _SPACE_FIELDS)
        if self._describes and "EnvSpec" in names:
            return "spec", _fields(value, _SPEC_FIELDS)
        if "GraphInstance" in names:
            return ("graph", *value)
        if "SimpleNamespace" in names or "RunningMeanStd" in names:
            return "namespace", vars(value)
        if isinstance(value, np.random.Generator):
            return "generator", value.bit_generator.state
        if isinstance(value, np.random.RandomState):
            return "random state", value.get_state(legacy=False)
        if type(value) is random.Random:
            return "python random", value.getstate()
        if isinstance(value, np.dtype):
            return "dtype", _descr(value)
        if isinstance(value, pathlib.PurePath):
            return "path", str(value)
        if isinstance(value, collections.deque):
            return "deque", list(value), value.maxlen
        if isinstance(value, range):
            return "range", value.start, value.stop, value.step
        if isinstance(value, bytearray):
            return "bytearray", bytes(value)
        if isinstance(value, complex):
            return "complex", value.real, value.imag
        for base, convert in _BASES.items():
            if isinstance(value, base):
                return "plain", convert(value)
        if hasattr(type(value), "__array__") and "MaskedArray" not in names:  # such as Gym's LazyFrames
            with contextlib.suppress(TypeError, RuntimeError):  # a tensor on a GPU
                return self._array(np.asarray(value))
        raise CannotCross


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def _objects(shape: tuple[int, ...], items: list[Any]) -> np.ndarray:
    array = np.empty(len(items), object)
    for i, item in enumerate(items):  # all at once, NumPy would look inside them
        array[i] = item
    return array.reshape(shape)


def _generator(state: dict[str, Any]) -> Any:
    generator = np.random.Generator(getattr(np.random, state["bit_generator"])())
    generator.bit_generator.state = state
    return generator


def _random_state(state: Any) -> Any:
    generator = np.random.RandomState()
    generator.set_state(state)
    return generator


def _python_random(state: Any) -> Any:
    generator = random.Random()
    generator.setstate(state)
    return generator


_MAKERS: dict[str, Callable[..., Any]] = {
    "array": lambda dtype, shape, data: np.ndarray(shape, dtype, data).copy(),
    "scalar": lambda dtype, data: np.ndarray((), dtype, data or bytes(4)).copy()[()],
    "objects": _objects,
    "graph": lambda *parts: (sys.modules.get("gymnasium") or sys.modules["gym"]).spaces.GraphInstance(*parts),
    "namespace": lambda fields: types.SimpleNamespace(**fields),
    "generator": _generator,
    "random state": _random_state,
    "python random": _python_random,
    "dtype": np.dtype,
    "path": pathlib.Path,
    "deque": collections.deque,
    "range": range,
    "bytearray": bytearray,
    "complex": complex,
    "plain": lambda value: value,
}


class Wire:
    """Spaces and specs go one way: to the side that is given `makers` for them."""

    def __init__(self, reading: int, writing: int, makers: Mapping[str, Callable[..., Any]] | None = None):
        self.input, self._output = open(reading, "rb"), open(writing, "wb")  # noqa: SIM115
        self._describes = makers is None
        self._makers = {**_MAKERS, "large": self._read_large, **(makers or {})}

    def encode(self, message: Any) -> list[Any]:
        file = io.BytesIO()
        writer = _Writer(file, self._describes)
        try:
            writer.dump(message)
        except RecursionError:
            raise CannotCross from None
        return [_HEADER.pack(file.tell()), file.getvalue(), *writer.large]

    def send(self, parts: list[Any]) -> None:
        self._output.writelines(parts)
        self._output.flush()

    def receive(self) -> Any:
        """Raises `EOFError` once the other side is gone."""
        (size,) = _HEADER.unpack(self._read(_HEADER.size))
        reader = _Reader(io.BytesIO(self._read(size)))
        reader.makers = self._makers
        return reader.load()

    def _read(self, size: int) -> bytes:
        data = self.input.read(size)
        if len(data) < size:
            raise EOFError
        return data

    def _read_large(self, dtype: Any, shape: tuple[int, ...]) -> np.ndarray:
        array = np.empty(shape, dtype)
        if self.input.readinto(_bytes_of(array).data) < array.nbytes:
            raise EOFError
        return array

    def crosses(self, value: Any) -> bool:
        try:
            self.encode(value)
        except CannotCross:
            return False
        return True

    def culprit(self, value: Any, name: str, depth: int = 8) -> str:
        """The way to the innermost part of `value` that cannot cross."""
        parts: Iterable[Any] = ()
        if isinstance(value, Mapping):
            parts = value.items()
        elif isinstance(value, (list, tuple)):
            parts = enumerate(value)
        for key, part in parts if depth else ():
            if not self.crosses(key):
                return self.culprit(key, f"a key of {name}", 0)
            if not self.crosses(part):
                return self.culprit(part, f"{name}[{key!r}]", depth - 1)
        return f"{name} (a {type(value).__name__})"

    def close(self) -> None:
        for file in (self._output, self.input):
            with contextlib.suppress(OSError):  # what could not be sent any more
                file.close()


class _Reader(pickle.Unpickler):
    """Reads what `_Writer` wrote."""

    makers: Mapping[str, Callable[..., Any]]

    def persistent_load(self, parts: Any) -> Any:
        return self.makers[parts[0]](*parts[1:])
