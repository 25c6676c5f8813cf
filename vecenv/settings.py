"""`make`'s arguments, checked and worked out before anything is launched."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode

from vecenv.data.factories import EnvFactory, is_list, make_factories, spec_of
from vecenv.data.inherited_state import InheritedState
from vecenv.data.large_arrays import LargeArrays
from vecenv.data.pickling import Pickled
from vecenv.log_folder import LogFolder
from vecenv.options import MemoryPolicy, RayCluster, RestartPolicy, Timeouts, check_count
from vecenv.system.trees import system
from vecenv.transport.heartbeat import MAX_ENVS

T = TypeVar("T")
_SPARE_DESCRIPTORS = 32
_SUPERVISOR_DESCRIPTORS_PER_WORKER = 3


@dataclass(frozen=True)
class Settings:
    """All that a pool is made from."""

    title: str
    factories: list[EnvFactory]
    shares: list[range]  # the envs of each worker
    most_workers: int  # more than there are shares, for envs that prove to be simulators or to wait
    inline: bool
    batched: bool
    mode: AutoresetMode | None  # None: a batched env's own
    seed: int | None
    restart: RestartPolicy
    timeouts: Timeouts
    memory: MemoryPolicy
    env_vars: list[dict[str, str]]  # by worker, and then for each spare
    log_folder: LogFolder
    zeromq: bool
    cluster: RayCluster | None
    agents: Pickled | None
    raw_finals: bool
    spec: EnvSpec | None
    inherited: InheritedState | None
    large_arrays: LargeArrays
    adapter: Pickled | None = None  # builds the adapter of a single-agent env, in place of `SingleAgent`

    @property
    def num_envs(self) -> int:
        return len(self.factories)

    @property
    def same_step(self) -> bool:
        """As far as is known before a batched env has named its own mode."""
        return self.mode in (AutoresetMode.SAME_STEP, None)


def resolve(
    env: Any,
    num_envs: Any,
    *,
    env_kwargs: Any,
    wrappers: Any,
    num_workers: Any,
    autoreset_mode: Any,
    seed: Any,
    restart: Any,
    timeouts: Any,
    memory: Any,
    env_vars: Any,
    log_dir: Any,
    transport: Any,
    cluster: Any,
    agents: dict[str, Any] | None,
    raw_finals: bool,
    batched: Any = False,
) -> Settings:
    if num_envs is None:
        num_envs = next((len(given) for given in (env, env_kwargs) if is_list(given)), 1)
    num_envs = check_count("num_envs", num_envs, 1)
    if num_envs > MAX_ENVS:
        raise ValueError(f"num_envs must be at most {MAX_ENVS}, not {num_envs}")
    restart = _option("restart", restart, RestartPolicy)
    memory = _option("memory", memory, MemoryPolicy)
    cluster = None if cluster is None else _option("cluster", cluster, RayCluster)
    if not isinstance(batched, bool):
        raise TypeError(f"batched must be True or False, not {batched!r}")
    count = _count_workers(num_workers, num_envs, restart, memory, cluster, batched)
    inline = count == 0
    shares = split(num_envs, max(count, 1))
    if not inline:
        _check_descriptors(count + restart.spares)
    if restart.spares:
        _check_alike(env, env_kwargs)
    variables = [_env_vars(env_vars, worker) for worker in range(len(shares) + restart.spares)]
    room = descriptor_room()
    if isinstance(num_workers, str) and not batched:
        most = num_envs if room is None else min(num_envs, room)
        # The envs may turn out to need more workers, unless `env_vars` knows of no more.
        with contextlib.suppress(LookupError):
            variables += [_env_vars(env_vars, worker) for worker in range(len(variables), most)]
    large_arrays = LargeArrays()
    arrays = large_arrays if system.FORKS and cluster is None else None
    settings = Settings(
        title=title_of(env),
        batched=batched,
        mode=None if batched and autoreset_mode is None else parse_mode(autoreset_mode),
        seed=None if seed is None else check_count("seed", seed, 0),
        timeouts=_option("timeouts", timeouts, Timeouts),
        zeromq=_uses_zeromq(transport, cluster),
        env_vars=variables,
        factories=make_factories(
            env, num_envs, env_kwargs, wrappers, live=inline, batched=batched, arrays=arrays
        ),
        spec=spec_of(env, env_kwargs),
        inherited=None if inline else InheritedState.of_this_process(),
        large_arrays=large_arrays,
        agents=None if agents is None else Pickled(agents, "the arguments", live=inline),
        log_folder=LogFolder(log_dir),
        shares=shares,
        most_workers=len(variables) - restart.spares,
        inline=inline,
        restart=restart,
        memory=memory,
        cluster=cluster,
        raw_finals=raw_finals,
    )
    large_arrays.forget_originals()
    return settings


def _option(name: str, value: Any, kind: type[T]) -> T:
    if value is not None and not isinstance(value, kind):
        raise TypeError(f"{name} must be a vecenv.{kind.__name__}, not {value!r}")
    return kind() if value is None else value


def parse_mode(mode: Any) -> AutoresetMode:
    if isinstance(mode, AutoresetMode):
        return mode
    for known in AutoresetMode:
        if isinstance(mode, str) and mode.replace("_", "").replace("-", "").lower() == known.value.lower():
            return known
    raise ValueError(f"autoreset_mode must be 'same_step', 'next_step' or 'disabled', not {mode!r}")


def default_workers(num_envs: int) -> int:
    """A process for each env keeps failures apart, but more processes than cores only cost time."""
    cores = system.usable_cores()
    if num_envs <= max(8, cores):
        return num_envs
    # A step lasts as long as the largest share, so use the fewest workers that keep that share as small.
    return math.ceil(num_envs / math.ceil(num_envs / max(2, cores)))


def _count_workers(
    given: Any,
    num_envs: int,
    restart: RestartPolicy,
    memory: MemoryPolicy,
    cluster: RayCluster | None,
    batched: bool,
) -> int:
    recycling = restart.recycle_episodes is not None or memory.soft_limit is not None
    if recycling and batched:
        raise ValueError(
            "soft_limit and recycle_episodes wait until a worker is between episodes, which with batched=True "
            "it never is. Use hard_limit."
        )
    if restart.spares and batched:
        raise ValueError("spares take over one env each, so they cannot be used with batched=True")
    if isinstance(given, str):
        if given != "auto":
            raise ValueError(f"num_workers must be a number or 'auto', not {given!r}")
        if batched:
            return min(num_envs, system.usable_cores())
        sized = memory.hard_limit is not None or memory.per_env is not None
        alone = recycling or sized or restart.spares or cluster is not None
        return num_envs if alone else default_workers(num_envs)
    count = min(check_count("num_workers", given, 0), num_envs)
    if (recycling or restart.spares) and count != num_envs:
        who = "soft_limit and recycle_episodes" if recycling else "spares"
        raise ValueError(
            f"{who} need one env per worker, but num_workers is {given} for "
            f"{num_envs} envs. Leave num_workers out."
        )
    if count == 0 and cluster is not None:
        raise ValueError("num_workers=0 runs the envs in this process, so it cannot use a cluster")
    return count


def _check_alike(env: Any, env_kwargs: Any) -> None:
    for name, given in (("factory", env), ("env_kwargs", env_kwargs)):
        if is_list(given) and not all(_same(one, given[0]) for one in given):
            raise ValueError(f"a spare may take over any env, so spares need one {name} for all, not several")


def _same(one: Any, other: Any) -> bool:
    return one is other or Pickled(one, "env").data == Pickled(other, "env").data


def split(num_envs: int, workers: int) -> list[range]:
    size, extra = divmod(num_envs, workers)
    starts = [worker * size + min(worker, extra) for worker in range(workers + 1)]
    return [range(start, stop) for start, stop in zip(starts, starts[1:])]


def _uses_zeromq(transport: Any, cluster: RayCluster | None) -> bool:
    if transport not in ("auto", "shared_memory", "zmq"):
        raise ValueError(f"transport must be 'auto', 'shared_memory' or 'zmq', not {transport!r}")
    needed = cluster is not None or not system.FORKS
    if needed and transport == "shared_memory":
        raise ValueError("transport='shared_memory' needs Linux and one machine; leave it out")
    return needed or transport == "zmq"


def _env_vars(given: Any, worker: int) -> dict[str, str]:
    return check_env_vars(given(worker) if callable(given) else given)


def check_env_vars(values: Any) -> dict[str, str]:
    if values is None:
        return {}
    if not isinstance(values, Mapping):
        raise TypeError(f"env_vars must be a dict, or a function from worker index to dict, not {values!r}")
    for name, value in values.items():
        if not isinstance(name, str) or not isinstance(value, str | int | float | os.PathLike):
            raise TypeError(f"env_vars must map names to text, not {name!r} to {value!r}")
        if not name or "=" in name or "\0" in f"{name}{value}":
            raise ValueError(f"{name!r}={value!r} cannot be an environment variable")
    return {name: str(value) for name, value in values.items()}


def title_of(env: Any) -> str:
    first = env[0] if is_list(env) and env else env
    first = first.id if isinstance(first, EnvSpec) else getattr(first, "func", first)
    return first if isinstance(first, str) else getattr(first, "__name__", type(first).__name__)


def descriptor_room() -> int | None:
    """How many workers the descriptor limits leave room for, where there are such limits."""
    if os.name == "nt":
        return None
    import resource

    soft, hard = (
        1 << 30 if n == resource.RLIM_INFINITY else n for n in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    ours = soft - len(os.listdir("/dev/fd")) - _SPARE_DESCRIPTORS
    supervisors = (
        (hard if system.FORKS else soft) - _SPARE_DESCRIPTORS
    ) // _SUPERVISOR_DESCRIPTORS_PER_WORKER
    return max(0, min(ours, supervisors))


def _check_descriptors(workers: int) -> None:
    room = descriptor_room()
    if room is not None and workers > room:
        raise ValueError(
            f"{workers} workers need more file descriptors than the limit allows: it leaves room for {room}. "
            "Raise it with `ulimit -n`, or lower num_workers."
        )
