"""Calling a policy without torch's gradients."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

Result = TypeVar("Result")


def without_gradients(function: Callable[..., Result], *arguments: Any) -> Result:
    """Not `torch.no_grad`: an interrupt in its Python code would leave them off for the learner."""
    torch = sys.modules.get("torch")  # a pool with no device never imports it, but its policy may have
    if torch is None:
        return function(*arguments)
    switch = torch._C._set_grad_enabled
    restore = partial(switch, torch.is_grad_enabled())
    try:
        switch(False)
        return function(*arguments)
    finally:
        restore()
