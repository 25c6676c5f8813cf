"""`make`, `make_multi_agent` and `make_from_config`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from gymnasium.vector import AutoresetMode

from vecenv.options import MemoryPolicy, RayCluster, RestartPolicy, Timeouts, check_count
from vecenv.settings import resolve
from vecenv.unity import EDITOR_PORT, Player
from vecenv.vector.multi_agent import MultiAgentVectorEnv
from vecenv.vector.single_agent import VectorEnv
from vecenv.vector.tensors import make_output

Factory = str | Callable[..., Any]


def make(
    env: Factory | Sequence[Factory],
    num_envs: int | None = None,
    *,
    env_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    wrappers: Sequence[Callable[[Any], Any]] | None = None,
    num_workers: int | Literal["auto"] = "auto",
    device: Any = "cpu",
    obs_dtype: Any = None,
    autoreset_mode: AutoresetMode | str = AutoresetMode.SAME_STEP,
    seed: int | None = None,
    copy: bool = True,
    restart: RestartPolicy | None = None,
    timeouts: Timeouts | None = None,
    memory: MemoryPolicy | None = None,
    env_vars: Mapping[str, str] | Callable[[int], Mapping[str, str]] | None = None,
    log_dir: str | os.PathLike[str] | None = None,
    transport: Literal["auto", "shared_memory", "zmq"] = "auto",
    cluster: RayCluster | None = None,
) -> VectorEnv:
    """Start `num_envs` envs in supervised workers. `docs/api.md` describes each argument.

    >>> with make("CartPole-v1", 4, seed=0) as envs:
    ...     obs, info = envs.reset()
    ...     obs, reward, terminated, truncated, info = envs.step(envs.sample_actions())
    >>> reward
    tensor([1., 1., 1., 1.])
    """
    return VectorEnv(*prepare(**locals()))


def make_multi_agent(
    env: Factory | Sequence[Factory],
    num_envs: int | None = None,
    *,
    env_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    wrappers: Sequence[Callable[[Any], Any]] | None = None,
    num_workers: int | Literal["auto"] = "auto",
    device: Any = "cpu",
    obs_dtype: Any = None,
    autoreset_mode: AutoresetMode | str = AutoresetMode.SAME_STEP,
    seed: int | None = None,
    copy: bool = True,
    restart: RestartPolicy | None = None,
    timeouts: Timeouts | None = None,
    memory: MemoryPolicy | None = None,
    env_vars: Mapping[str, str] | Callable[[int], Mapping[str, str]] | None = None,
    log_dir: str | os.PathLike[str] | None = None,
    transport: Literal["auto", "shared_memory", "zmq"] = "auto",
    cluster: RayCluster | None = None,
    behavior_of: Callable[[Any], str] | Mapping[Any, str] | None = None,
    max_agents: int | Mapping[str, int] | None = None,
) -> MultiAgentVectorEnv:
    """Like `make`, for PettingZoo, SMAC-like, Unity and Tuple-per-agent envs.

    `behavior_of` maps an agent's name to its behavior's. `max_agents` fixes the number of slots.
    """
    arguments = dict(locals())
    agents = {name: arguments.pop(name) for name in ("behavior_of", "max_agents")}
    if not (behavior_of is None or callable(behavior_of) or isinstance(behavior_of, Mapping)):
        raise TypeError(f"behavior_of must be a function or a dict, not {behavior_of!r}")
    if max_agents is not None:
        for limit in max_agents.values() if isinstance(max_agents, Mapping) else [max_agents]:
            check_count("max_agents", limit, 1)
    if isinstance(env, Player) and env.file_name is None and num_envs not in (None, 1):
        raise ValueError(
            f"the Unity Editor is one env, on port {EDITOR_PORT}: for {num_envs}, pass a build's file"
        )
    return MultiAgentVectorEnv(*prepare(**arguments, agents=agents))


def make_from_config(path: str | os.PathLike[str], **overrides: Any) -> VectorEnv | MultiAgentVectorEnv:
    """The pool that a YAML file describes. `overrides` are `make`'s arguments, and win over the file."""
    from vecenv.config import load_config  # pydantic is slow to import, and workers never need it

    return load_config(path).make(**overrides)


def prepare(
    *, device: Any, obs_dtype: Any, copy: bool, agents: dict[str, Any] | None = None, **arguments: Any
) -> tuple[Any, Any]:
    """Check everything that can be checked before a process is started."""
    output = make_output(device, obs_dtype, copy)
    return resolve(**arguments, agents=agents, raw_finals=device is None), output
