"""Fast vectorized RL environments that outlive their simulators."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from vecenv.version import __version__ as __version__

if TYPE_CHECKING:
    from vecenv.config import make_from_config
    from vecenv.crashes import replay
    from vecenv.errors import (
        PROGRAMMING_ERRORS,
        EnvError,
        InsufficientMemoryError,
        RestartLimitError,
        SpecMismatchError,
        StartupError,
        VecEnvError,
    )
    from vecenv.external import external_env
    from vecenv.factory import make, make_multi_agent
    from vecenv.options import MemoryPolicy, RayCluster, RestartPolicy, Timeouts
    from vecenv.records import EnvContext, Event, WorkerStatus
    from vecenv.rollouts import Episode, MultiAgentRollout, PolicyOutput, Rollout
    from vecenv.specs import BehaviorSpec
    from vecenv.steps import AgentBatch, MultiAgentStep
    from vecenv.tasks import Task
    from vecenv.unity import unity_player
    from vecenv.vector.agents.pool import MultiAgentVectorEnv
    from vecenv.vector.single_agent import VectorEnv

__all__ = [
    "PROGRAMMING_ERRORS",
    "AgentBatch",
    "BehaviorSpec",
    "EnvContext",
    "EnvError",
    "Episode",
    "Event",
    "InsufficientMemoryError",
    "MemoryPolicy",
    "MultiAgentRollout",
    "MultiAgentStep",
    "MultiAgentVectorEnv",
    "PolicyOutput",
    "RayCluster",
    "RestartLimitError",
    "RestartPolicy",
    "Rollout",
    "SpecMismatchError",
    "StartupError",
    "Task",
    "Timeouts",
    "VecEnvError",
    "VectorEnv",
    "WorkerStatus",
    "external_env",
    "make",
    "make_from_config",
    "make_multi_agent",
    "replay",
    "unity_player",
]

# Loaded on first use, so that `vecenv doctor` starts even where NumPy or Gymnasium is broken.
_HOMES = (
    "errors",
    "options",
    "records",
    "specs",
    "steps",
    "tasks",
    "rollouts",
    "factory",
    "external",
    "unity",
    "config",
    "crashes",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "testing":
            return importlib.import_module("vecenv.testing")
        for home in _HOMES if name in __all__ else ():
            module = importlib.import_module(f"vecenv.{home}")
            if hasattr(module, name):
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module 'vecenv' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
