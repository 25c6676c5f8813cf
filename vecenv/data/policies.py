"""A policy on its way to the workers: its code by value, and its arrays apart, so that a machine needs one copy."""

from __future__ import annotations

import contextlib
import gc
import io
import mmap
import pickle
import sys
import weakref
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any, BinaryIO, NamedTuple

import cloudpickle
import numpy as np

from vecenv.data import pickling
from vecenv.data.host_arrays import from_host, to_host
from vecenv.guest.sources import is_users

_ALIGNMENT = 64  # bytes, as torch's own; a matrix product's last bits depend on it
_MOST_KEPT, _MOST_KEPT_BYTES = 32, 32 << 20  # of earlier policies' weights, which cycles keep alive
_opened: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


class PackedPolicy(NamedTuple):
    """A pickle, and where each of its buffers lies among the weights."""

    code: bytes
    spans: list[tuple[int, int]]
    uses_torch: bool
    weights: bytes | str = b""  # or the path of a file that has them

    def open(self) -> Any:
        """Its arrays are this process's own, but share their pages with the file until they are written."""
        # The garbage collector counts objects and not bytes, so it would let many policies pile up.
        if len(_opened) >= _MOST_KEPT or sum(map(len, _opened)) >= _MOST_KEPT_BYTES:
            gc.collect()
        if isinstance(self.weights, str):
            with open(self.weights, "rb") as file:
                memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        else:
            memory = mmap.mmap(-1, len(self.weights) + 1, access=mmap.ACCESS_COPY)
            memory.write(self.weights)
        _opened.add(memory)
        view = memoryview(memory)
        return pickle.loads(self.code, buffers=[view[start:end] for start, end in self.spans])

    @property
    def size(self) -> int:
        """Of the weights."""
        return self.spans[-1][1] if self.spans else 0


def _users_module(value: Any) -> ModuleType | None:
    """This module, or that of this function or class, if it is one of the user's own."""
    module = value if isinstance(value, ModuleType) else sys.modules.get(getattr(value, "__module__", ""))
    path = getattr(module, "__dict__", {}).get("__file__")
    return module if isinstance(path, str) and path.endswith(".py") and is_users(path) else None


def _is_of_torch(value: Any) -> bool:
    if isinstance(value, CodeType):  # it may import torch itself
        return any(name.partition(".")[0] == "torch" for name in value.co_names)
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] == "torch"
    return any(kind.__module__.partition(".")[0] == "torch" for kind in type(value).__mro__)


def _tensor_from(array: np.ndarray, dtype_name: str, is_parameter: bool, has_gradient: bool) -> Any:
    import torch

    tensor = torch.as_tensor(from_host(array, dtype_name), device="cpu")
    return torch.nn.Parameter(tensor, has_gradient) if is_parameter else tensor.requires_grad_(has_gradient)


class _PolicyPickler(pickling.ValuePickler):
    """Pickled by name, the user's code would find its module's globals as they were at an import."""

    def __init__(
        self, file: BinaryIO, buffers: list[pickle.PickleBuffer], stack: contextlib.ExitStack
    ) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL, buffers.append)
        self.has_met_torch = False
        self._stack = stack
        self._torch: Any = sys.modules.get("torch")

    def reducer_override(self, value: Any) -> Any:
        torch = self._torch
        self.has_met_torch = self.has_met_torch or _is_of_torch(value)
        if torch is not None and isinstance(value, torch.Tensor):
            return self._reduce_tensor(value)
        if torch is not None and type(value) is torch.device:
            return torch.device, ("cpu",)
        module = _users_module(value) if isinstance(value, FunctionType | type | ModuleType) else None
        if module is not None and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self._stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return super().reducer_override(value)

    def _reduce_tensor(self, tensor: Any) -> Any:
        torch = self._torch
        is_parameter = type(tensor) is torch.nn.Parameter
        is_dense = tensor.layout is torch.strided and not tensor.is_quantized
        if not is_dense or not (is_parameter or type(tensor) is torch.Tensor):
            return NotImplemented if tensor.is_cpu else tensor.cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        arguments = (*to_host(tensor), is_parameter, tensor.requires_grad)
        if not vars(tensor):
            return _tensor_from, arguments
        return _tensor_from, arguments, vars(tensor), None, None, _set_attributes


def _set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def pack(policy: Any, file_for: Callable[[int], BinaryIO]) -> PackedPolicy:
    """As it is now. Its weights are written to the file that is given for so many bytes."""
    buffers: list[pickle.PickleBuffer] = []
    code = io.BytesIO()
    with contextlib.ExitStack() as stack:
        pickler = _PolicyPickler(code, buffers, stack)
        try:
            pickler.dump(policy)
        except Exception as error:
            if not pickling.fails(cloudpickle.dumps, policy):
                raise
            raise TypeError(
                f"{pickling.culprit(policy, 'the policy')} cannot be pickled, so it cannot go to the workers "
                f'({error}). Give the policy only what it needs, or use where="trainer".'
            ) from error
    spans = []
    end = 0
    for buffer in buffers:
        start = end + -end % _ALIGNMENT
        end = start + buffer.raw().nbytes
        spans.append((start, end))
    file = file_for(end)
    for buffer, (start, _) in zip(buffers, spans):
        file.write(bytes(start - file.tell()))
        file.write(buffer.raw())
    file.flush()
    return PackedPolicy(code.getvalue(), spans, pickler.has_met_torch)
