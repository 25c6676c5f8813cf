"""`make` and `make_multi_agent`."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict, TypeVar, cast, overload

import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode

from vecenv.options import MemoryPolicy, RayCluster, RestartPolicy, Timeouts, check_count
from vecenv.settings import Settings, resolve
from vecenv.unity import EDITOR_PORT, Player
from vecenv.vector.agents.pool import MultiAgentVectorEnv
from vecenv.vector.single_agent import VectorEnv
from vecenv.vector.tensors import Output, make_output

Factory = str | EnvSpec | Callable[..., Any]
Maker = TypeVar("Maker", bound=Callable[..., Any])

if TYPE_CHECKING:
    import torch
    from typing_extensions import Unpack

    Device: TypeAlias = str | int | torch.device
    DType: TypeAlias = str | type | torch.dtype | np.dtype

    # For the overloads, which tell a type checker whether results are tensors or arrays.
    class Options(TypedDict, total=False):
        env_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None
        wrappers: Sequence[Callable[[Any], Any]] | None
        num_workers: int | Literal["auto"]
        obs_dtype: DType | None
        autoreset_mode: AutoresetMode | str
        seed: int | None
        copy: bool
        restart: RestartPolicy | None
        timeouts: Timeouts | None
        memory: MemoryPolicy | None
        env_vars: Mapping[str, str] | Callable[[int], Mapping[str, str]] | None
        log_dir: str | os.PathLike[str] | None
        transport: Literal["auto", "shared_memory", "zmq"]
        cluster: RayCluster | None

    class SingleAgentOptions(Options, total=False):
        batched: bool

    class MultiAgentOptions(Options, total=False):
        behavior_of: Callable[[Any], str] | Mapping[Any, str] | None
        max_agents: int | Mapping[str, int] | None
        state: bool
        pad: bool
else:
    Device = DType = object  # annotations must resolve where torch is never imported


def _checking_keywords(maker: Maker) -> Maker:
    """For what depends on the keywords that were given. `gymnasium.make` passes unknown ones to the env."""
    known = inspect.signature(maker).parameters

    @functools.wraps(maker)
    def checked(*args: Any, **kwargs: Any) -> Any:
        for name in kwargs:
            if name not in known:
                raise TypeError(
                    f"{maker.__name__}() got an unexpected keyword argument {name!r}. If it is for the env, "
                    f"pass env_kwargs={{{name!r}: ...}}."
                )
        if kwargs.get("batched"):
            kwargs.setdefault("autoreset_mode", None)  # the env's own
        return maker(*args, **kwargs)

    return cast(Maker, checked)


@overload
def make(
    env: Factory | Sequence[Factory],
    num_envs: int | None = None,
    *,
    device: Device = ...,
    **options: Unpack[SingleAgentOptions],
) -> VectorEnv[torch.Tensor]: ...


@overload
def make(
    env: Factory | Sequence[Factory],
    num_envs: int | None = None,
    *,
    device: None,
    **options: Unpack[SingleAgentOptions],
) -> VectorEnv[np.ndarray]: ...


@overload
def make(
    env: Factory | Sequence[Factory],
    num_envs: int | None = None,
    *,
    device: Device | None,
    **options: Unpack[SingleAgentOptions],
) -> VectorEnv[Any]: ...


@_checking_keywords
def make(
    env: Factory | Sequence[Factory],
    num_envs: int | None = None,
    *,
    env_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    wrappers: Sequence[Callable[[Any], Any]] | None = None,
    num_workers: int | Literal["auto"] = "auto",
    device: Device | None = "cpu",
    obs_dtype: DType | None = None,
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
    batched: bool = False,
) -> VectorEnv[Any]:
    """Start single-agent envs in supervised worker processes.

    Args:
        env: A Gymnasium id (also `"module:Id"`), an `EnvSpec`, a callable that builds an env, or a list with
            one for each env. A callable with a parameter named `ctx` gets an `EnvContext`.
        num_envs: The number of envs. By default the length of a list in `env` or `env_kwargs`, or else 1.
        env_kwargs: Keywords for the env: one dict, or a list with one for each env.
        wrappers: Callables that are applied to each env, in its worker.
        num_workers: The number of processes. "auto" gives a few envs, or separate simulators, one each,
            and else follows the cores. 0 runs the envs in this process, for a debugger.
        device: The torch device for results. `None` gives NumPy arrays, and torch is never imported.
        obs_dtype: With a device, the type of floating observations. By default float32.
        autoreset_mode: "same_step", "next_step" or "disabled". Left out for a batched env, it is its own.
        seed: Env `i` gets `seed + i` as `ctx.seed`, and in its first reset if that has no seed.
        copy: With `False`, results may be views that last until those envs' next step or reset.
        restart: How often to restart failed envs, and when to recycle healthy ones.
        timeouts: The deadlines after which an env counts as hung.
        memory: Limits on the workers' memory.
        env_vars: Environment variables for workers: a dict, or a function from worker index to dict.
        log_dir: A folder for each worker's output, `events.jsonl` and crash files.
        transport: "shared_memory" or "zmq". "auto" takes the first wherever it works.
        cluster: A Ray cluster to place the workers on.
        batched: The env is already vectorized. Each worker builds one, with its share as `num_envs=`. An id
            needs a `vector_entry_point`, and `wrappers` are vector wrappers.

    Returns:
        The pool, with every env built. Call its `reset` next.

    Raises:
        ValueError: An argument has a bad value, or the id is unknown.
        TypeError: An argument has a bad type, or cannot be pickled.
        StartupError: An env could not be built.
        SpecMismatchError: The envs have different spaces.
        InsufficientMemoryError: The envs do not fit in memory.

    Example:
        >>> with vecenv.make("CartPole-v1", 4, seed=0) as envs:
        ...     obs, info = envs.reset()
        ...     obs, reward, terminated, truncated, info = envs.step(envs.sample_actions())
        >>> reward
        tensor([1., 1., 1., 1.])
    """
    return VectorEnv(*prepare(**locals()))


@overload
def make_multi_agent(
    env: Factory | Sequence[Factory],
    num_envs: int | None = None,
    *,
    device: Device = ...,
    **options: Unpack[MultiAgentOptions],
) -> MultiAgentVectorEnv[torch.Tensor]: ...


@overload
def make_multi_agent(
    env: Factory | Sequence[Factory],
    num_envs: int | None = None,
    *,
    device: None,
    **options: Unpack[MultiAgentOptions],
) -> MultiAgentVectorEnv[np.ndarray]: ...


@overload
def make_multi_agent(
    env: Factory | Sequence[Factory],
    num_envs: int | None = None,
    *,
    device: Device | None,
    **options: Unpack[MultiAgentOptions],
) -> MultiAgentVectorEnv[Any]: ...


@_checking_keywords
def make_multi_agent(
    env: Factory | Sequence[Factory],
    num_envs: int | None = None,
    *,
    env_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    wrappers: Sequence[Callable[[Any], Any]] | None = None,
    num_workers: int | Literal["auto"] = "auto",
    device: Device | None = "cpu",
    obs_dtype: DType | None = None,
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
    state: bool = True,
    pad: bool = False,
) -> MultiAgentVectorEnv[Any]:
    """Start PettingZoo, RLlib-style, SMAC-like, Unity or Tuple-per-agent envs in supervised workers.

    Args:
        env, num_envs, env_kwargs, wrappers, num_workers, device, obs_dtype, autoreset_mode, seed, copy,
            restart, timeouts, memory, env_vars, log_dir, transport, cluster: As in `make`.
        behavior_of: A function or dict from an agent's name to its behavior's. By default that is the
            agent's name, less a trailing number.
        max_agents: The number of agent slots: one number, or a dict by behavior. By default it grows.
        state: With `False` the global state is left out, so that envs with unequal ones can share a pool.
        pad: Pad observations and states with zeros, and masks with forbidden choices, to the largest of the
            envs', so that several maps can share a pool.

    Returns:
        The pool, with every env built. Call its `reset` next.

    Raises:
        ValueError: An argument has a bad value.
        TypeError: An argument has a bad type, or cannot be pickled.
        StartupError: An env could not be built, or is of no known kind.
        SpecMismatchError: The envs have different spaces for one behavior.
        InsufficientMemoryError: The envs do not fit in memory.

    Example:
        >>> with vecenv.make_multi_agent(vecenv.testing.BattleEnv, 2, seed=0) as envs:
        ...     step = envs.reset()
        ...     step = envs.step(envs.sample_actions())
        >>> step.behaviors["agent"].reward.shape
        torch.Size([2, 3])
    """
    arguments = dict(locals())
    agents = {name: arguments.pop(name) for name in ("behavior_of", "max_agents", "state", "pad")}
    for name in ("state", "pad"):
        if not isinstance(agents[name], bool):
            raise TypeError(f"{name} must be True or False, not {agents[name]!r}")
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


def prepare(
    *, device: Any, obs_dtype: Any, copy: bool, agents: dict[str, Any] | None = None, **arguments: Any
) -> tuple[Settings, Output]:
    """Check everything that can be checked before a process is started."""
    output = make_output(device, obs_dtype, copy)
    return resolve(**arguments, agents=agents, raw_finals=device is None), output
