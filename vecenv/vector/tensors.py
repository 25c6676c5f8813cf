"""Turning the buffers' arrays into results: NumPy arrays, or tensors on a device.

torch is imported only once a device is asked for.
"""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from vecenv.data.spaces import as_array, is_tensor
from vecenv.data.trajectory import put_rows
from vecenv.errors import StartupError
from vecenv.vector.links import link_to

_FLOAT32 = np.dtype(np.float32)


class Output:
    """NumPy arrays."""

    device: Any = None
    uploads = False  # `deliver` copies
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

    def adopt(self, value: Any, label: str) -> Any:
        """A user's tensor, array or list, as a result."""
        return as_array(value, label)

    def with_rows(self, result: Any, source: np.ndarray, rows: dict[int, int]) -> Any:
        """A copy of a delivered tensor of observations, which at some positions has these rows of `source`."""
        raise NotImplementedError

    def on_the_cpu(self) -> Callable[[], Output]:
        """What makes its like in a worker. It can be pickled."""
        return functools.partial(Output, True)

    def pin(self, memory: np.ndarray) -> None:
        """Results will come from this shared memory, until `close`."""

    def close(self) -> None:
        pass


class CpuOutput(Output):
    """Tensors on the CPU, which share the arrays' memory."""

    reward_dtype = _FLOAT32

    def __init__(self, copy: bool, device: Any, obs_dtype: Any) -> None:
        import torch

        super().__init__(copy)
        self.device = device
        self._from_numpy = torch.from_numpy
        self._obs_dtype = obs_dtype
        self.casts_late = obs_dtype not in (torch.float16, torch.float32, torch.float64)
        self._floats = _FLOAT32 if self.casts_late else np.dtype(str(obs_dtype).removeprefix("torch."))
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

    def adopt(self, value: Any, label: str) -> Any:
        if is_tensor(value):
            return value.detach().to(self.device)
        return self.deliver([as_array(value, label).copy()])[0]

    def on_the_cpu(self) -> Callable[[], Output]:
        return functools.partial(_cpu_output, str(self._obs_dtype))

    def finish_obs(self, leaf: Any) -> Any:
        return leaf.to(self._obs_dtype) if self.casts_late and leaf.is_floating_point() else leaf


class DeviceOutput(CpuOutput):
    """Each field goes to the device in one copy, straight from the buffers where it can."""

    uploads = True

    def __init__(self, copy: bool, device: Any, obs_dtype: Any) -> None:
        super().__init__(False, device, obs_dtype)  # the way to the device is itself a copy
        self._link = link_to(device)

    def pin(self, memory: np.ndarray) -> None:
        self._link.pin(memory)

    def close(self) -> None:
        self._link.unpin()

    def with_rows(self, result: Any, source: np.ndarray, rows: dict[int, int]) -> Any:
        result = result.clone()
        if rows:
            values = source[list(rows.values())].astype(self.obs_dtype(source.dtype))
            put_rows(result, np.array(list(rows), np.int64), *self.deliver([values]))
        return result

    def deliver(self, arrays: Iterable[np.ndarray]) -> list[Any]:
        try:
            return list(map(self._link.upload, arrays))
        finally:
            self._link.wait()  # from now on, workers may write there again


@functools.cache
def _cpu_output(obs_dtype: str) -> Output:
    return make_output("cpu", obs_dtype, True)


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
    kind = CpuOutput if place.type == "cpu" else DeviceOutput
    floats = _float_dtype(obs_dtype)
    if place.type == "mps" and floats is torch.float64:
        raise ValueError("MPS has no float64: leave obs_dtype out, or use device='cpu'")
    return kind(bool(copy), place, floats)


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
