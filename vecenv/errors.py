"""The exceptions that vecenv raises."""

from __future__ import annotations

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
    """Base class of every error of vecenv's own."""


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


class BadData(Exception):
    """Internal: a value does not fit its space. A restart would not help."""


class BadEnv(Exception):
    """Internal: the env cannot be used at all. A restart would not help."""


class GameRelaunched(Exception):
    """Internal: the env replaced its own dead simulator, so only its episode is lost."""
