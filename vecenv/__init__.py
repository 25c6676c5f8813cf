"""Fast vectorized RL environments that outlive their simulators."""

from vecenv.errors import (
    PROGRAMMING_ERRORS,
    EnvError,
    InsufficientMemoryError,
    RestartLimitError,
    SpecMismatchError,
    StartupError,
    VecEnvError,
)
from vecenv.factory import make, make_from_config, make_multi_agent
from vecenv.multi_agent import MultiAgentVectorEnv
from vecenv.options import MemoryPolicy, RayCluster, RestartPolicy, Timeouts
from vecenv.records import EnvContext, Event, WorkerStatus
from vecenv.specs import BehaviorSpec
from vecenv.steps import AgentBatch, MultiAgentStep
from vecenv.unity import unity_player
from vecenv.vector_env import VectorEnv
from vecenv.version import __version__ as __version__

__all__ = [
    "PROGRAMMING_ERRORS",
    "AgentBatch",
    "BehaviorSpec",
    "EnvContext",
    "EnvError",
    "Event",
    "InsufficientMemoryError",
    "MemoryPolicy",
    "MultiAgentStep",
    "MultiAgentVectorEnv",
    "RayCluster",
    "RestartLimitError",
    "RestartPolicy",
    "SpecMismatchError",
    "StartupError",
    "Timeouts",
    "VecEnvError",
    "VectorEnv",
    "WorkerStatus",
    "make",
    "make_from_config",
    "make_multi_agent",
    "unity_player",
]
