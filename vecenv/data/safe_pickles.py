"""Reading a stranger's pickle without running code: plain data, arrays, generators, tensors and statistics."""

from __future__ import annotations

import collections
import contextlib
import importlib
import io
import math
import pathlib
import pickle
import pickletools
import random
import sys
import tarfile
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

_PLAIN_CLASSES = (
    bool, int, float, complex, str, bytes, bytearray, tuple, list, dict, set, frozenset, range, slice,
    collections.deque, collections.OrderedDict, collections.Counter, collections.defaultdict, SimpleNamespace,
    random.Random,
)  # fmt: skip
_BIT_GENERATORS = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}
_STATISTICS = (
    "gymnasium.wrappers.utils",
    "gym.wrappers.normalize",
    "stable_baselines3.common.running_mean_std",
)
_PATHS = "PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath"
_HAVE_STATE = (
    np.random.BitGenerator, np.random.Generator, np.random.RandomState, np.random.SeedSequence, random.Random,
    SimpleNamespace, collections.OrderedDict,
)  # fmt: skip


class Untrusted(Exception):
    """The pickle names something that could run code. Its text is that name."""


def sanitized(data: bytes) -> bytes:
    """The same value, pickled again. Raises `Untrusted`, or any other error if the pickle is damaged."""
    return pickle.dumps(_Unpickler(io.BytesIO(data)).load(), pickle.HIGHEST_PROTOCOL)


def check_whole(data: bytes) -> None:
    """Raises a `ValueError` for one that is cut short. Nothing in it is run."""
    collections.deque(pickletools.genops(data), maxlen=0)


# NumPy's own constructors would also take bytes for the pointers of an array of objects.


def _dtype(code: Any, *_: Any) -> np.dtype:
    if not isinstance(code, str):
        raise ValueError("a dtype has no code")
    return np.dtype(code, copy=True)


def _numbers_from(data: Any, dtype: Any, shape: Any = (), order: Any = "C", axes: Any = None) -> np.ndarray:
    array = np.frombuffer(data, dtype)
    if order == "K" and axes is not None:
        return array.reshape(shape).transpose(axes).copy("K")
    return array.reshape(shape, order=order).copy("K")


def _scalar(dtype: np.dtype, data: bytes) -> Any:
    return _numbers_from(data, dtype)[()] if data else dtype.type()


def _bit_generator(kind: Any = "MT19937") -> Any:
    return _BIT_GENERATORS[getattr(kind, "__name__", kind)](0)


def _holder_of(holder: Callable[[Any], Any]) -> Callable[..., Any]:
    def make(bits: Any = "MT19937", *_: Any) -> Any:
        return holder(bits if isinstance(bits, np.random.BitGenerator) else _bit_generator(bits))

    return make


def _seed_sequence(_kind: Any, _checksum: Any, state: Any) -> np.random.SeedSequence:
    sequence = np.random.SeedSequence(0)
    if state is not None:
        sequence.__setstate__(state)  # type: ignore[attr-defined]
    return sequence


def _storage(data: bytes) -> Any:
    """Torch's own function loads anything. So does `weights_only` before torch 2.6, from a tar file."""
    import torch

    def on_the_cpu(storage: Any, place: str) -> Any:
        if place != "cpu":
            raise Untrusted(f"torch.Tensor on {place}")
        return storage

    if tarfile.is_tarfile(io.BytesIO(data)):
        raise Untrusted("tarfile.TarFile")
    return torch.load(io.BytesIO(data), map_location=on_the_cpu, weights_only=True)


def _tensor(storage: Any, offset: Any, shape: Any, strides: Any, has_gradient: Any, *_: Any) -> Any:
    import torch

    if not isinstance(storage, torch.storage.TypedStorage):
        raise ValueError("a tensor has no storage")
    flat = torch.empty(0, dtype=storage.dtype, device="cpu").set_(storage._untyped_storage)
    return flat.as_strided(shape, strides, offset).requires_grad_(has_gradient)


def _parameter(tensor: Any, has_gradient: Any, *_: Any) -> Any:
    return sys.modules["torch"].nn.Parameter(tensor, has_gradient)


# By package and name, since NumPy's modules have moved.
_ALLOWED: dict[tuple[str, str], Any] = {
    **{(kind.__module__, kind.__name__): kind for kind in _PLAIN_CLASSES},
    **{("pathlib", name): getattr(pathlib, name) for name in _PATHS},
    **{("numpy", name): kind for name, kind in _BIT_GENERATORS.items()},
    ("numpy", "ndarray"): "an array's class, which cannot be called",
    ("numpy", "dtype"): _dtype,
    ("numpy", "_reconstruct"): lambda *_: np.empty(0),
    ("numpy", "_frombuffer"): _numbers_from,
    ("numpy", "scalar"): _scalar,
    ("numpy", "__bit_generator_ctor"): _bit_generator,
    ("numpy", "__generator_ctor"): _holder_of(np.random.Generator),
    ("numpy", "__randomstate_ctor"): _holder_of(np.random.RandomState),
    ("numpy", "SeedSequence"): np.random.SeedSequence,
    ("numpy", "__pyx_unpickle_SeedSequence"): _seed_sequence,
    ("torch", "_load_from_bytes"): _storage,
    ("torch", "_rebuild_tensor_v2"): _tensor,
    ("torch", "_rebuild_parameter"): _parameter,
}


class _Unpickler(pickle._Unpickler):
    """The one in Python, since the one in C lets a pickle set the state of whatever it has named."""

    dispatch = dict(pickle._Unpickler.dispatch)
    stack: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if module in _STATISTICS and name == "RunningMeanStd":
            with contextlib.suppress(ImportError):
                return getattr(importlib.import_module(module), name)
        try:
            return _ALLOWED[module.partition(".")[0], name]
        except KeyError:
            raise Untrusted(f"{module}.{name}") from None

    def get_extension(self, code: int) -> None:
        raise Untrusted(f"copyreg extension {code}")

    def _set_state(self) -> None:
        target, state = self.stack[-2:]
        if isinstance(target, np.dtype):
            self.stack[-1] = _state_of_dtype(target, state)
        elif type(target) is np.ndarray:
            _, shape, dtype, _, values = state
            if target.size or (dtype.hasobject and len(values) != math.prod(shape)):
                raise ValueError("an array does not fit its shape")
        elif not isinstance(target, _HAVE_STATE) and type(target).__name__ != "RunningMeanStd":
            raise Untrusted(f"a change to {getattr(target, '__name__', type(target).__name__)}")
        super().load_build()  # type: ignore[misc]

    dispatch[pickle.BUILD[0]] = _set_state  # type: ignore[assignment]


def _state_of_dtype(dtype: np.dtype, state: Any) -> Any:
    """That of a dtype which NumPy's constructor has made, and so has checked."""
    _, byte_order, subarray, names, fields, size, *rest = state
    if dtype.kind in "mM":
        unit, count = rest[-1][1][:2]
        made = np.dtype(f"{dtype.kind}8[{count}{unit.decode()}]")
    elif names is not None:
        formats = [fields[name][0] for name in names]
        offsets = [fields[name][1] for name in names]
        made = np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
    else:
        made = dtype if subarray is None else np.dtype(subarray)
    if (made.kind, made.itemsize, made.hasobject) != (dtype.kind, dtype.itemsize, dtype.hasobject):
        raise Untrusted(f"numpy.dtype({made})")
    return made.newbyteorder(byte_order).__reduce__()[2]
