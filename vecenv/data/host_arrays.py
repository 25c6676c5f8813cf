"""Tensors as arrays on the CPU, so that they cross between processes as plain bytes."""

from __future__ import annotations

from typing import Any

import numpy as np


def to_host(value: Any) -> tuple[np.ndarray, str]:
    """A tensor or an array. A dtype that NumPy lacks is named, and the array has its bits."""
    if type(value) is np.ndarray:
        return value, ""
    try:
        return value.numpy(force=True), ""
    except TypeError:
        import torch

        bits = getattr(torch, f"int{8 * value.element_size()}")
        return value.detach().view(bits).numpy(force=True), str(value.dtype).removeprefix("torch.")


def from_host(array: np.ndarray, dtype_name: str) -> Any:
    """The array, or a tensor if its dtype is one that NumPy lacks."""
    if not dtype_name:
        return array
    import torch

    return torch.from_numpy(array).view(getattr(torch, dtype_name))
