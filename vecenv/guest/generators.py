"""The global generators of `random`, NumPy and torch, with a state of their own for each env.

A swap before every step would slow the many envs that never use them. So where a first draw can be
noticed, a generator is lent to an env only at that draw, and is taken back when another env runs.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import numpy as np

from vecenv.guest.generator_kinds import GlobalGenerator, NumpyGenerator, PythonGenerator, TorchGenerator
from vecenv.guest.imports import wrap_imports


class Streams:
    """One env's states of the global generators."""

    def __init__(self, seed: int, saved: dict[str, Any] | None = None) -> None:
        self.seed = seed
        self.saved = dict(saved or {})  # from a checkpoint, until each is first used
        self.held: dict[str, Any] = {}  # of those that it has used, while another env has the generator
        self.to_reseed: set[str] = set()  # of those, the ones that begin again from `seed`
        # For `GlobalGenerators.save`, each by a generator's name.
        self.unsaved: set[str] = set()  # it has had these since
        self.moved: dict[str, Any] = {}  # the saved states of those that it has drawn from
        self.as_seeded: dict[str, int] = {}  # checksums of the others' states


class GlobalGenerators:
    """Lends the process's generators to the env that runs, which is `owner`.

    Whoever changes `owner` must then call `switch`, unless nothing is `lent`. What a module draws as it is
    imported comes from other streams, since only the first env of a process would see that.
    """

    def __init__(self, own_process: bool) -> None:
        """The caller's own process is entered through `borrowed`."""
        self._for_imports = Streams(0)
        self._for_policy = Streams(0)
        self.owner = self._holder = self._for_imports
        self.lent: list[GlobalGenerator] = []
        self._own_process = own_process
        self._has_started = False
        self._callers: list[tuple[GlobalGenerator, Any]] = []
        self._undo_imports: Callable[[], None] | None = None
        self._python = PythonGenerator()
        self._numpy = NumpyGenerator()
        self._all: list[GlobalGenerator] = [self._python, self._numpy]
        self._unnoticed = list(self._all)
        self.is_in_policy = False  # from `enter_policy`, until its caller clears it
        self._policys_torch: Any = None  # torch's generator, if a policy has imported that and no env has

    def start(self, seed: int, shared: bool) -> None:
        """Before the first env is built, with its seed. `shared` says that there will be others."""
        if self._has_started:
            return
        self._has_started = True
        self._for_imports = Streams(seed)
        if shared:
            self._numpy.notice_draws(functools.partial(self._claim, self._numpy))
            self._unnoticed.remove(self._numpy)
        if shared and self._own_process:
            self._python.notice_draws(functools.partial(self._claim, self._python))
            self._unnoticed.remove(self._python)
        self.enter_with_all(self._for_imports)
        if self._own_process:
            wrap_imports(self._importing)
        if self._own_process and hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._claim_all)

    def enter(self, streams: Streams) -> None:
        """For steps and resets."""
        self.owner = streams
        if self.lent:
            self.switch()

    def enter_with_all(self, streams: Streams) -> None:
        """For all else. An env may then replace a generator, which no draw would show."""
        self.enter(streams)
        self._find_torch()
        self._claim_all()

    def restart(self, streams: Streams, seed: int) -> None:
        """They begin again from this seed. That costs nothing until they are next entered."""
        if self._holder is streams:
            self.enter(self._for_imports)
        streams.seed = seed
        streams.to_reseed = set(streams.held)
        streams.unsaved.clear()
        for known in (streams.saved, streams.moved, streams.as_seeded):
            known.clear()

    def enter_policy(self, seed: int) -> None:
        """For one call of a policy. Its draws depend on that seed alone, so they repeat in any process."""
        streams = self._for_policy
        streams.seed = seed
        if self.owner is streams:
            self.enter(self._for_imports)
        streams.to_reseed.update(streams.held)
        self.enter(streams)
        self.is_in_policy = True
        if self._policys_torch is not None:
            self._policys_torch.manual_seed(seed)

    def _leave_torch_to_policy(self) -> None:
        """Until an env imports it too, no env can draw from it, and so none pays for a swap."""
        self._policys_torch = sys.modules["torch"].default_generator
        self._policys_torch.manual_seed(self._for_policy.seed)
        original = builtins.__import__

        def noticing(name: str, *arguments: Any, **keywords: Any) -> Any:
            if self._policys_torch and not self.is_in_policy and name.partition(".")[0] == "torch":
                self._policys_torch = None
                self._find_torch()
            return original(name, *arguments, **keywords)

        builtins.__import__ = noticing

    def switch(self) -> None:
        if self._holder is self.owner:
            return
        for generator in self.lent:
            self._holder.held[generator.name] = generator.take()
            generator.is_lent = False
        self.lent = []
        for generator in self._unnoticed:
            self._claim(generator)

    def _claim(self, generator: GlobalGenerator) -> None:
        if generator.is_lent:
            return
        streams = self._holder = self.owner
        generator.is_lent = True
        self.lent.append(generator)
        streams.unsaved.add(generator.name)
        if generator.name in streams.held:
            generator.put(streams.held[generator.name])
            if generator.name in streams.to_reseed:
                generator.reseed(streams.seed)
        elif generator.name in streams.saved:
            generator.load(streams.saved.pop(generator.name))
        else:
            generator.seed(streams.seed)
        streams.to_reseed.discard(generator.name)

    def _claim_all(self) -> None:
        for generator in self._all:
            self._claim(generator)

    def _find_torch(self) -> None:
        torch: Any = sys.modules.get("torch")
        if isinstance(self._all[-1], TorchGenerator) or not hasattr(torch, "default_generator"):
            return
        if self.is_in_policy and self._own_process and not self._policys_torch:
            self._leave_torch_to_policy()
        if self._policys_torch:
            return
        generator = TorchGenerator(torch)
        if self._own_process:
            torch.manual_seed(self._for_imports.seed % 2**63)  # for its other devices
        else:
            self._callers.append((generator, generator.take()))
        self._all.append(generator)
        self._unnoticed.append(generator)
        self._claim(generator)

    @contextlib.contextmanager
    def _importing(self, name: str) -> Iterator[None]:
        owner = self.owner
        self.enter(self._for_imports)
        try:
            yield
        finally:
            if name == "torch":
                self._find_torch()
            self.enter(owner)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """The caller has its own states back after this block."""
        self._give_back()  # an interrupt may have cut the last block short
        try:
            for generator in self._all:
                self._callers.append((generator, generator.take()))
            self._undo_imports = wrap_imports(self._importing)
            self._find_torch()
            for generator in self._unnoticed:
                self._claim(generator)
            yield
        finally:
            self._give_back()

    def _give_back(self) -> None:
        while self.lent:
            generator = self.lent.pop()
            self._holder.held[generator.name] = generator.take()
        for generator in self._all:
            generator.is_lent = False
        for generator, held in self._callers:
            generator.put(held)
        self._callers = []
        if self._undo_imports is not None:
            self._undo_imports()
            self._undo_imports = None

    def save(self, streams: Streams) -> dict[str, Any]:
        """As plain data: the seed, and the state of each generator that has moved on from it."""
        if streams.unsaved:
            self.enter(streams)
        for generator in self._all:
            if generator.name in streams.unsaved:
                self._save_one(generator, streams)
        return {"seed": streams.seed, "states": {**streams.saved, **streams.moved}}

    def _save_one(self, generator: GlobalGenerator, streams: Streams) -> None:
        name = generator.name
        self._claim(generator)
        if name not in streams.as_seeded:
            held = generator.take()
            generator.seed(streams.seed)
            streams.as_seeded[name] = hash(pickle.dumps(generator.save()))
            generator.put(held)
        state = generator.save()
        if name in streams.moved or hash(pickle.dumps(state)) != streams.as_seeded[name]:
            streams.moved[name] = state
        if generator not in self._unnoticed:  # it is taken back, so that the next draw shows
            streams.held[name] = generator.take()
            generator.is_lent = False
            self.lent.remove(generator)
            streams.unsaved.remove(name)


def name_of_global(value: Any) -> tuple[str, str] | None:
    """The module and name of a global generator, or of one of its methods. A pickled copy would be neither."""
    if isinstance(value, (type, FunctionType, dict, np.ndarray)):  # as most are
        return None
    for module, name in (
        ("random", "_inst"),
        ("numpy.random.mtrand", "_rand"),
        ("torch", "default_generator"),
    ):
        generator = getattr(sys.modules.get(module), name, None)
        if generator is None:
            continue
        if value is generator:
            return module, name
        if isinstance(value, (MethodType, BuiltinMethodType)) and value.__self__ is generator:
            return module, f"{name}.{value.__name__}"
    return None
