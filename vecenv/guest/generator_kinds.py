"""Seeding, swapping and saving each of the global generators: those of `random`, NumPy and torch."""

from __future__ import annotations

import abc
import ctypes
import functools
import random
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

_PYTHON: Any = vars(random)["_inst"]
_NUMPY: Any = vars(np.random.mtrand)["_rand"]


class GlobalGenerator(abc.ABC):
    """`take` and `put` are quick, and hold in this process alone. `save` and `load` are for checkpoints."""

    name: str
    is_lent = False

    @abc.abstractmethod
    def seed(self, seed: int) -> None: ...

    def reseed(self, seed: int) -> None:
        """Likewise, but it may write over the state that is in place."""
        self.seed(seed)

    @abc.abstractmethod
    def take(self) -> Any: ...

    @abc.abstractmethod
    def put(self, held: Any) -> None: ...

    @abc.abstractmethod
    def save(self) -> Any: ...

    @abc.abstractmethod
    def load(self, saved: Any) -> None: ...


class PythonGenerator(GlobalGenerator):
    """That of the module `random`."""

    name = "random"

    def __init__(self) -> None:
        # `getstate` takes as long as a cheap env's step. The state has no pointers, so its bytes will do.
        size = random.Random.__mro__[1].__basicsize__ - object.__basicsize__
        self._memory = (ctypes.c_char * size).from_address(id(_PYTHON) + object.__basicsize__)

    def seed(self, seed: int) -> None:
        random.Random.seed(_PYTHON, seed)

    def take(self) -> Any:
        return self._memory.raw, _PYTHON.gauss_next

    def put(self, held: Any) -> None:
        self._memory.raw, _PYTHON.gauss_next = held

    def save(self) -> Any:
        return random.Random.getstate(_PYTHON)

    def load(self, saved: Any) -> None:
        random.Random.setstate(_PYTHON, saved)

    def notice_draws(self, claim: Callable[[], None]) -> None:
        """This misses a function that was imported by name before now."""
        for name in random.__all__:
            method = getattr(random, name)
            if getattr(method, "__self__", None) is _PYTHON:
                noticing = self._noticing(name, method, claim)
                setattr(random, name, noticing)
                setattr(_PYTHON, name, noticing)

    def _noticing(self, name: str, method: Any, claim: Callable[[], None]) -> Callable[..., Any]:
        @functools.wraps(method)
        def draw(*args: Any, **kwargs: Any) -> Any:
            if not self.is_lent:
                claim()
            return method(*args, **kwargs)

        # So that it is pickled by name.
        draw.__module__ = "random"
        draw.__qualname__ = name
        return draw


class _Tripwire(np.random.MT19937):
    """Stands in NumPy's global generator while no env has it. Any use first has the real one put there."""

    def __init__(self, claim: Callable[[], None]) -> None:
        super().__init__(0)
        self._claim = claim
        self._is_set = False

    def set(self) -> None:
        """NumPy may take the lock as it puts this in place."""
        self._is_set = False
        _NUMPY.__init__(self)
        self._is_set = True

    @property
    def lock(self) -> Any:  # type: ignore[override]
        """Every draw takes it."""
        return self

    def __enter__(self) -> None:
        if self._is_set:
            self._claim()

    def __exit__(self, *_: Any) -> None:
        pass

    def __reduce__(self) -> Any:
        return np.random.MT19937, (0,)

    def _legacy_seeding(self, seed: Any) -> None:
        self._claim()
        _NUMPY.seed(seed)

    @property
    def state(self) -> Any:
        self._claim()
        return _NUMPY._bit_generator.state

    @state.setter
    def state(self, value: Any) -> None:
        self._claim()
        _NUMPY.set_state(value)


class NumpyGenerator(GlobalGenerator):
    """That behind the functions of `numpy.random`. Each env has a bit generator, and they take turns in it."""

    name = "numpy"

    def __init__(self) -> None:
        self._tripwire: _Tripwire | None = None

    def seed(self, seed: int) -> None:
        _NUMPY.__init__(seed % 2**32)

    def reseed(self, seed: int) -> None:
        _NUMPY.seed(seed % 2**32)  # a new bit generator takes seventy times as long

    def take(self) -> Any:
        # A cached normal deviate can be read only with the whole state, which is slow unless that is empty.
        bits = _NUMPY._bit_generator
        try:
            _NUMPY._bit_generator = SimpleNamespace(state={"bit_generator": "", "state": None})
            cached = _NUMPY.get_state(legacy=False)
        finally:
            _NUMPY._bit_generator = bits
        if self._tripwire is not None:
            self._tripwire.set()
        return bits, cached

    def put(self, held: Any) -> None:
        bits, cached = held
        _NUMPY.__init__(bits)
        if cached["has_gauss"]:
            try:
                _NUMPY._bit_generator = SimpleNamespace()
                _NUMPY.set_state(cached)
            finally:
                _NUMPY._bit_generator = bits

    def save(self) -> Any:
        return _NUMPY.get_state(legacy=False)

    def load(self, saved: Any) -> None:
        _NUMPY.__init__(getattr(np.random, saved["bit_generator"])(0))
        _NUMPY.set_state(saved)

    def notice_draws(self, claim: Callable[[], None]) -> None:
        """From the next `take` on."""
        self._tripwire = _Tripwire(claim)


class TorchGenerator(GlobalGenerator):
    """Torch's for the CPU. Its draws cannot be noticed."""

    name = "torch"

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._generator = torch.default_generator

    def seed(self, seed: int) -> None:
        self._generator.manual_seed(seed % 2**63)

    def take(self) -> Any:
        return self._generator.get_state()

    def put(self, held: Any) -> None:
        self._generator.set_state(held)

    def save(self) -> Any:
        return self.take().numpy().tobytes()

    def load(self, saved: Any) -> None:
        self.put(self._torch.tensor(list(saved), dtype=self._torch.uint8, device="cpu"))
