"""Turning the buffers' arrays into results: NumPy arrays, or tensors on a device.

Outside `compat`, only this module imports torch, and only once a device is asked for.
"""

from __future__ import annotations

import functools
import itertools
import re
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from vecenv.errors import StartupError

_FLOAT32 = np.dtype(np.float32)
_ALIGNMENT = 64


class Output:
    """NumPy arrays."""

    device: Any = None
    casts_late = False  # `finish_obs` has work to do
    reward_dtype: np.dtype = np.dtype(np.float64)

    def __init__(self, copy: bool) -> None:
        self.copy = copy

    def obs_dtype(self, dtype: np.dtype) -> np.dtype:
        """The dtype to deliver for an observation leaf of `dtype`."""
        return dtype

    def deliver(self, arrays: Iterable[np.ndarray]) -> list[Any]:
        """One result for each array."""
        return list(arrays)

    def finish_obs(self, leaf: Any) -> Any:
        """The last cast of an observation leaf, for a dtype that NumPy lacks."""
        return leaf


class CpuOutput(Output):
    reward_dtype = _FLOAT32

    def __init__(self, copy: bool, device: Any, obs_dtype: Any) -> None:
        import torch

        super().__init__(copy)
        self.device = device
        self._from_numpy = torch.from_numpy
        self._obs_dtype = obs_dtype
        self.casts_late = obs_dtype not in (torch.float16, torch.float32, torch.float64)
        self._floats = _FLOAT32 if self.casts_late else torch.empty(0, dtype=obs_dtype).numpy().dtype
        self._has_unsigned = hasattr(torch, "uint16")

    def obs_dtype(self, dtype: np.dtype) -> np.dtype:
        if dtype.kind == "f":
            return self._floats
        return (
            np.dtype(np.int64)
            if dtype.kind == "u" and dtype.itemsize > 1 and not self._has_unsigned
            else dtype
        )

    def deliver(self, arrays: Iterable[np.ndarray]) -> list[Any]:
        return list(map(self._from_numpy, arrays))

    def finish_obs(self, leaf: Any) -> Any:
        return leaf.to(self._obs_dtype) if self.casts_late and leaf.is_floating_point() else leaf


class Staging:
    """Host buffers that take turns. One is handed out again only after its last copy has ended."""

    def __init__(self, allocate: Callable[[int], Any], record: Callable[[], Any], depth: int = 2) -> None:
        self._allocate, self._record = allocate, record
        self._slots = itertools.cycle([[None, None] for _ in range(depth)])

    def transfer(self, size: int, fill: Callable[[np.ndarray], None], upload: Callable[[Any], Any]) -> Any:
        slot = next(self._slots)
        buffer, copied = slot
        if copied is not None:
            copied.synchronize()
        if buffer is None or len(buffer) < size:
            buffer = slot[0] = self._allocate(size)
        fill(buffer.numpy())
        try:
            return upload(buffer[:size])
        finally:
            slot[1] = self._record()


class StagedOutput(CpuOutput):
    """All of a step's fields go to the device in one transfer."""

    def __init__(self, copy: bool, device: Any, obs_dtype: Any, staging: Staging | None = None) -> None:
        super().__init__(False, device, obs_dtype)  # staging is itself a copy
        self._staging = staging or _staging_for(device)

    def deliver(self, arrays: Iterable[np.ndarray]) -> list[Any]:
        arrays = list(arrays)
        sizes = [array.nbytes for array in arrays]
        starts = [0, *itertools.accumulate(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)]

        def fill(host: np.ndarray) -> None:
            for array, start, size in zip(arrays, starts, sizes):
                host[start : start + size].view(array.dtype).reshape(array.shape)[...] = array

        block = self._staging.transfer(max(starts[-1], _ALIGNMENT), fill, self._upload)
        # Views of one block would keep each other alive, and share autograd's check for in-place changes.
        return [
            block[start : start + size].view(_torch_dtype(array.dtype)).reshape(array.shape).clone()
            for array, start, size in zip(arrays, starts, sizes)
        ]

    def _upload(self, host: Any) -> Any:
        return host.to(self.device, non_blocking=self.device.type == "cuda", copy=True)


def _staging_for(device: Any) -> Staging:
    import torch

    if device.type != "cuda":  # a blocking copy has ended when it returns
        return Staging(lambda size: torch.empty(size, dtype=torch.uint8, device="cpu"), lambda: None, depth=1)
    return Staging(
        lambda size: torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True),
        lambda: torch.cuda.current_stream(device).record_event(),
    )


@functools.cache
def _torch_dtype(dtype: np.dtype) -> Any:
    import torch

    return torch.from_numpy(np.empty(0, dtype)).dtype


def to_numpy(value: Any) -> Any:
    """A tensor as an array; anything else as it is."""
    if not hasattr(type(value), "requires_grad"):
        return value
    try:
        return value.numpy()
    except (RuntimeError, TypeError):  # it has a gradient, or is elsewhere
        pass
    try:
        return value.numpy(force=True)
    except TypeError:  # bfloat16, which NumPy lacks
        return value.float().numpy(force=True)


def exchange_problem() -> str | None:
    """Why torch and NumPy cannot exchange arrays, if they cannot."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            import torch
    except Exception as error:  # a missing shared library is an OSError
        return f"torch cannot be imported ({error}). Install it, or pass device=None for NumPy results."
    try:
        torch.from_numpy(np.zeros(1, np.float32)).numpy()
    except Exception as error:
        return (
            f"torch {torch.__version__} cannot exchange arrays with NumPy {np.__version__} ({error}). "
            "Upgrade torch (2.3 is the first for NumPy 2), install 'numpy<2', or pass device=None."
        )
    return None


def make_output(device: Any, obs_dtype: Any, copy: bool) -> Output:
    if not isinstance(copy, bool | np.bool_):
        raise TypeError(f"copy must be True or False, not {copy!r}")
    if device is None:
        _check_float_name(obs_dtype)
        return Output(bool(copy))
    if problem := exchange_problem():
        raise StartupError(problem)
    import torch

    try:
        # Also pins "cuda" to the GPU that is current now.
        place = torch.empty(0, device=device).device
    except Exception as error:
        reason = str(error).strip().split("\n")[0][:200]
        raise ValueError(
            f"device {device!r} is not available to torch {torch.__version__} ({reason}). Use device='cpu', "
            "or install a build of torch for that device."
        ) from None
    kind = CpuOutput if place.type == "cpu" else StagedOutput
    return kind(bool(copy), place, _float_dtype(obs_dtype))


def _check_float_name(given: Any) -> None:
    """With no device `obs_dtype` has no effect, and torch is not there to ask."""
    try:
        name = np.dtype(given).name  # float64 for None
    except TypeError:
        name = str(given).removeprefix("torch.")
    if not re.fullmatch(r"b?float(\d\w*)?|half|double", name):
        raise _not_floating(given)


def _not_floating(given: Any) -> ValueError:
    return ValueError(f"obs_dtype must be a floating type, such as torch.float32, not {given!r}")


def _float_dtype(given: Any) -> Any:
    import torch

    dtype = torch.float32 if given is None else given
    if not isinstance(dtype, torch.dtype):
        try:
            name = given.removeprefix("torch.") if isinstance(given, str) else np.dtype(given).name
        except TypeError:
            name = ""
        dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise _not_floating(given)
    return dtype
