"""The exceptions that vecenv raises."""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

if sys.version_info >= (3, 8):  # an env's own Python may be older
    from typing import Literal

    ErrorPhase = Literal["build", "reset", "step", "call", "close"]

PROGRAMMING_ERRORS: tuple[type[BaseException], ...] = (
    AssertionError,
    TypeError,
    ValueError,
    LookupError,
    AttributeError,
    NameError,
    ImportError,
    NotImplementedError,
)


class VecEnvError(Exception):
    """Base class of every error of vecenv's own.

    If an env failed, `__cause__` is its exception, or a stand-in, with the traceback from its worker.

    Attributes:
        env_ids: The envs concerned. Empty if the error is about the pool as a whole.
        phase: What they were doing: "build", "reset", "step", "call", "close" or `None`.
    """

    env_ids: tuple[int, ...] = ()
    phase: ErrorPhase | None = None


class EnvError(VecEnvError):
    """An env has a bug, or returned data that does not fit its spaces."""


class StartupError(VecEnvError):
    """An env could not be built, or never got through its first reset."""


class RestartLimitError(VecEnvError):
    """An env or worker failed more often than the `RestartPolicy` allows."""


class SpecMismatchError(VecEnvError):
    """Two envs disagree about a space."""


class InsufficientMemoryError(VecEnvError):
    """The envs do not fit in memory. `fits` is the number that would."""

    def __init__(self, message: str, fits: int = 0) -> None:
        super().__init__(message)
        self.fits = fits


Error = TypeVar("Error", bound=VecEnvError)


def blamed(
    error: Error, env_ids: Iterable[int], phase: ErrorPhase | None, cause: BaseException | None = None
) -> Error:
    """Internal: `error`, with its attributes filled in."""
    error.env_ids, error.phase = tuple(env_ids), phase
    if cause is not None:
        error.__cause__ = cause
    return error


class RemoteError(Exception):
    """Internal: stands in for a failure in a worker. Its text has the traceback from there."""

    error_class: Any = None  # pickled


def class_of(error: VecEnvError) -> type | None:
    """Internal: the class of what the env raised, if it raised."""
    cause = error.__cause__
    if not isinstance(cause, RemoteError):
        return None if cause is None else type(cause)
    with contextlib.suppress(Exception):
        return cause.error_class.open() if cause.error_class else None
    return None


def also_of_class(error: Error, other: type | None) -> Error:
    """Internal: `error`, but also of a class that code written for another library expects."""
    own = type(error)
    if other is None or isinstance(error, other):
        return error
    members = {
        "__init__": Exception.__init__,
        "__str__": Exception.__str__,
        "__module__": "vecenv",
        "__reduce__": lambda self: (own, self.args, vars(self)),
    }
    try:
        both = type(own.__name__, (own, other), members)(*error.args)
    except Exception:  # such a class cannot always be made
        return error
    vars(both).update(vars(error))
    both.__cause__ = error.__cause__
    return both


def warn_caller(message: str) -> None:
    """Internal: warn from the nearest line outside this package."""
    home, level, frame = os.path.dirname(__file__) + os.sep, 1, sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(home):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


class BadData(Exception):
    """Internal: a value does not fit its space. A restart would not help."""


class BadEnv(Exception):
    """Internal: the env cannot be used at all. A restart would not help."""


class GameRelaunched(Exception):
    """Internal: the env replaced its own dead simulator, so only its episode is lost."""


class SimulatorExited(Exception):
    """Internal: the process of an env in another Python has ended."""

    def __init__(self, message: str, exit_code: int | None, at_rest: bool) -> None:
        super().__init__(message)
        self.exit_code = exit_code
        self.at_rest = at_rest  # it was dead before it was asked for anything


class TimedOut(Exception):
    """Internal: an async env has passed a deadline."""

    def __init__(self, message: str, stack: str) -> None:
        super().__init__(message)
        self.stack = stack


class MustRebuild(Exception):
    """Internal: a reset would damage the env, so a new instance has to take it."""


class Unreadable(Exception):
    """Internal: a value that a worker pickled cannot be unpickled by the trainer."""
