"""A worker's copy of the user's policy, and what surrounds each call of it."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from vecenv.data.pickling import Pickled
from vecenv.data.policies import PackedPolicy
from vecenv.guest.generators import GlobalGenerators
from vecenv.transport.heartbeat import PHASE
from vecenv.transport.messages import Phase
from vecenv.worker.policy_state import PolicyState
from vecenv.worker.reporter import Reporter

Result = TypeVar("Result")
_POLICY = int(Phase.POLICY)


class PolicyHost:
    """It keeps the latest policy, since a rollout may take several commands."""

    function: Any = None
    _state: PolicyState

    def __init__(self, reporter: Reporter, generators: GlobalGenerators) -> None:
        self._reporter = reporter
        self._heartbeat = reporter.heartbeat
        self._generators = generators
        # Torch's settings: each one's function, with its value for the policy and its value for the envs.
        self._switches: list[tuple[Callable[[Any], None], Any, Any]] = []

    def load(self, policy: PackedPolicy | Pickled, needs_torch: bool) -> None:
        is_first = self.function is None or (needs_torch and "torch" not in sys.modules)
        self._reporter.enter(Phase.LOAD_POLICY if is_first else Phase.POLICY)
        self.function = None
        self._generators.enter_policy(0)
        try:
            if needs_torch:
                importlib.import_module("torch")
            self.function = policy.open()
        except Exception as error:
            raise TypeError(f"the policy cannot be loaded in a worker ({error!r})") from error
        finally:
            self._generators.is_in_policy = False
        self._state = PolicyState(self.function)
        torch: Any = sys.modules.get("torch")
        self._switches = []
        if torch is not None:
            # Right after an env's own code, `no_grad` would run cold, and take a tenth of a small network's time.
            self._switches.append((torch._C._set_grad_enabled, False, torch.is_grad_enabled()))
        if torch is not None and self._reporter.own_process and torch.get_num_threads() > 1:
            self._switches.append((torch.set_num_threads, 1, torch.get_num_threads()))

    def run(self, seed: int, function: Callable[..., Result], *arguments: Any) -> Result:
        """With the global generators seeded for it, without gradients, and on one thread."""
        self._heartbeat[PHASE] = _POLICY
        self._generators.enter_policy(seed)
        for switch, value, _ in self._switches:
            switch(value)
        try:
            return function(*arguments)
        finally:
            self._generators.is_in_policy = False
            for switch, _, value in self._switches:
                switch(value)

    def check_unchanged(self) -> None:
        self._reporter.enter(Phase.POLICY)
        changed = self._state.first_difference(PolicyState(self.function))
        if changed is not None:
            raise ValueError(
                f"the policy changes its own state while it runs ({changed or 'itself'}), and a worker's copy would "
                "lose that change. Pass recurrent state as hidden=, draw from the global generators, and update "
                'statistics from the batch; or use where="trainer".'
            )
