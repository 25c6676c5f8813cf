"""The frozen option groups that `make` takes."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, fields
from typing import Any

from vecenv.errors import PROGRAMMING_ERRORS
from vecenv.sizes import Size, parse_size


def check_count(name: str, value: Any, least: int) -> int:
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, numbers.Integral)):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


def check_amount(name: str, value: Any, *, zero: bool = False) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not (float(value) > 0 or (zero and value == 0)):
        raise ValueError(f"{name} must be {'zero or more' if zero else 'more than zero'}, not {value}")


def _as_tuple(given: Any) -> tuple[Any, ...]:
    if isinstance(given, Sequence | Set) and not isinstance(given, str):
        return tuple(given)
    return (given,)


@dataclass(frozen=True)
class RestartPolicy:
    """How often to restart before giving up, and when to recycle a healthy worker.

    Args:
        max_restarts: The most failures of one env, or of one worker, within `window`.
        window: Seconds.
        max_in_a_row: The most failures with no successful step between them.
        backoff: Seconds to wait if a restart itself has failed. It doubles each time.
        recycle_episodes: Replace each worker after this many episodes. It needs one env per worker.
        fatal: Exception classes that mean a bug, and so raise `EnvError` with no restart.
        keep_attrs: Names of the env's attributes that a rebuilt env gets back, such as a curriculum's level.
        keep_state: It also gets back what each layer's `state_dict()` returned, through `load_state_dict`, and
            the plain attributes that a `call` has changed.
        spares: How many more envs to keep ready, each to take over a failed or recycled one at once. It needs
            one env per worker, one factory and one `env_kwargs`.
        replay: After a failure, the new instance plays the episode so far again, and then goes on with it. With
            `False`, or where its results differ, the episode ends in a crash row.

    Raises:
        ValueError: A number is out of range.
        TypeError: A value has the wrong type.

    Example:
        >>> policy = vecenv.RestartPolicy(max_restarts=100, recycle_episodes=500)
        >>> vecenv.make("CartPole-v1", 2, restart=policy).close()
    """

    max_restarts: int = 10
    window: float = 600.0
    max_in_a_row: int = 3
    backoff: float = 0.5
    recycle_episodes: int | None = None
    fatal: tuple[type[BaseException], ...] = PROGRAMMING_ERRORS
    keep_attrs: tuple[str, ...] = ()
    keep_state: bool = True
    spares: int = 0
    replay: bool = True

    def __post_init__(self) -> None:
        check_count("max_restarts", self.max_restarts, 0)
        check_count("max_in_a_row", self.max_in_a_row, 0)
        check_amount("window", self.window)
        check_amount("backoff", self.backoff, zero=True)
        if self.recycle_episodes is not None:
            check_count("recycle_episodes", self.recycle_episodes, 1)
        fatal = _as_tuple(self.fatal)
        if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in fatal):
            raise TypeError(f"fatal must hold exception classes, not {self.fatal!r}")
        object.__setattr__(self, "fatal", fatal)
        names = _as_tuple(self.keep_attrs)
        if not all(isinstance(name, str) for name in names):
            raise TypeError(f"keep_attrs must hold names of attributes, not {self.keep_attrs!r}")
        object.__setattr__(self, "keep_attrs", names)
        for name in ("keep_state", "replay"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}")
        check_count("spares", self.spares, 0)


@dataclass(frozen=True)
class Timeouts:
    """Seconds that one call of one env may take. `None` turns a deadline off.

    Args:
        start: For building an env, and again for its first reset.
        reset: For later resets.
        step: For a step, and for `call`.
        close: For closing an env, and for the pool's `close` as a whole.
        dead_simulator: For a call that goes nowhere after a child of the env has died, until that is blamed.
        replay: For playing one env's episode again after a failure. One that would take longer is not begun.

    Raises:
        ValueError: A deadline is not above zero.
        TypeError: It is not a number.

    Example:
        >>> vecenv.make("CartPole-v1", timeouts=vecenv.Timeouts(step=5, start=None)).close()
    """

    start: float | None = 600.0
    reset: float | None = 300.0
    step: float | None = 120.0
    close: float | None = 10.0
    dead_simulator: float | None = 1.5
    replay: float | None = 60.0

    def __post_init__(self) -> None:
        for field in fields(self):
            if (seconds := getattr(self, field.name)) is not None:
                check_amount(f"the {field.name} timeout", seconds)


@dataclass(frozen=True)
class MemoryPolicy:
    """Memory limits, as bytes or text: `"2GiB"`, `"512 MB"`, `"5%"`.

    Args:
        soft_limit: A worker whose process tree passes it is recycled at its episode's end.
        hard_limit: A worker whose process tree passes it is replaced at once. The env that has grown gets a crash row.
        total_limit: For all workers of a machine. Past it, the one that has grown most is replaced.
        keep_free: The same happens when less than this is available on the machine.
        per_env: What one env takes. All then start at once, with no first worker measured alone.

    Raises:
        ValueError: A size cannot be read, or `soft_limit` is above `hard_limit`.
        TypeError: It is neither a number nor text.

    Example:
        >>> vecenv.make("CartPole-v1", 2, memory=vecenv.MemoryPolicy(soft_limit="2GiB")).close()
    """

    soft_limit: Size | None = None
    hard_limit: Size | None = None
    total_limit: Size | None = None
    keep_free: Size | None = "5%"
    per_env: Size | None = None

    def __post_init__(self) -> None:
        sizes = {}
        for name in (field.name for field in fields(self)):
            if (size := getattr(self, name)) is not None:
                try:
                    sizes[name] = parse_size(size, machine=1 << 40)
                except (TypeError, ValueError) as error:
                    raise type(error)(f"{name}: {error}") from None
                if sizes[name] == 0 and name != "keep_free":
                    raise ValueError(f"{name} must be more than zero; None turns it off")
        # A percentage and an absolute size can only be compared on the machine that they limit.
        comparable = ("%" in str(self.soft_limit)) == ("%" in str(self.hard_limit))
        if comparable and sizes.get("soft_limit", 0) > sizes.get("hard_limit", float("inf")):
            raise ValueError(f"soft_limit ({self.soft_limit}) is above hard_limit ({self.hard_limit})")


@dataclass(frozen=True)
class RayCluster:
    """An existing Ray cluster to place workers on.

    Args:
        address: The head's address, or "auto" for the cluster that this machine belongs to.
        resources_per_worker: What each worker reserves. By default one CPU.

    Raises:
        ValueError: An amount is negative, or nothing is reserved.
        TypeError: A value has the wrong type.

    Example:
        >>> vecenv.RayCluster(resources_per_worker={"CPU": 1, "GPU": 0.25}).address
        'auto'
    """

    address: str = "auto"
    resources_per_worker: Mapping[str, float] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.address, str):
            raise TypeError(f"address must be text, such as 'auto' or 'head:6379', not {self.address!r}")
        if self.resources_per_worker is None:
            return
        if not isinstance(self.resources_per_worker, Mapping):
            raise TypeError("resources_per_worker must be a dict, such as {'CPU': 1, 'GPU': 0.25}")
        for name, amount in self.resources_per_worker.items():
            check_amount(f"resources_per_worker[{name!r}]", amount, zero=True)
        if not any(self.resources_per_worker.values()):
            raise ValueError("resources_per_worker must reserve something, such as {'CPU': 0.1}")
