"""A worker's copy of the user's policy, and what surrounds each call of it."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from vecenv.data.pickling import Pickled
from vecenv.data.policies import PackedPolicy
from vecenv.guest.generators import GlobalGenerators
from vecenv.system.gradients import without_gradients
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
        self._env_threads = 1  # torch's, outside the policy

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
        if "torch" in sys.modules and self._reporter.own_process:
            self._env_threads = sys.modules["torch"].get_num_threads()

    def run(self, seed: int, function: Callable[..., Result], *arguments: Any) -> Result:
        """With the global generators seeded for it, without gradients, and on one thread."""
        self._heartbeat[PHASE] = _POLICY
        self._generators.enter_policy(seed)
        if self._env_threads > 1:
            sys.modules["torch"].set_num_threads(1)
        try:
            return without_gradients(function, *arguments)
        finally:
            self._generators.is_in_policy = False
            if self._env_threads > 1:
                sys.modules["torch"].set_num_threads(self._env_threads)

    def check_unchanged(self) -> None:
        self._reporter.enter(Phase.POLICY)
        changed = self._state.first_difference(PolicyState(self.function))
        if changed is not None:
            raise ValueError(
                f"the policy changes its own state while it runs ({changed or 'itself'}), and a worker's copy would "
                "lose that change. Pass recurrent state as hidden=, draw from the global generators, and update "
                'statistics from the batch; or use where="trainer".'
            )
