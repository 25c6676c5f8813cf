"""Envs that run in another Python. This is the worker's side; `vecenv.guest` is the other."""

from __future__ import annotations

import os
import random
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from vecenv.errors import BadData, BadEnv
from vecenv.external.interpreter import Interpreter
from vecenv.external.proxies import RemoteEnv
from vecenv.guest.context import quietly
from vecenv.records import EnvContext
from vecenv.settings import check_env_vars
from vecenv.worker import surroundings


def external_env(
    env: str, python: str | os.PathLike[str], env_vars: Mapping[str, str] | None = None
) -> Callable[..., Any]:
    """Describe an env that runs in another Python, for `make` or `make_multi_agent`.

    That Python needs the env and NumPy, but not vecenv or Gymnasium. `env_kwargs`, `ctx`, calls and infos cross
    as plain data and arrays.

    Args:
        env: A `"module:callable"` that builds the env there, or a `"module:Id"` of Gymnasium or Gym.
        python: The interpreter, of version 3.7 or later: its file, or a name on the `PATH`.
        env_vars: Environment variables for it alone, such as `PYTHONPATH`.

    Returns:
        An env factory. Nothing is launched until a pool calls it.

    Raises:
        TypeError: `env` is no string, or `python` is no path.
        ValueError: One of them is empty, or `env_vars` has a name that cannot be a variable's.

    Example:
        >>> import sys
        >>> factory = vecenv.external_env("gymnasium:CartPole-v1", python=sys.executable)
        >>> with vecenv.make(factory, 2) as envs:
        ...     envs.reset(seed=0)[0].shape
        torch.Size([2, 4])
    """
    if not isinstance(env, str):
        raise TypeError(
            f"env must be a name such as 'my_envs:make_env', for the other Python to import, not {env!r}"
        )
    if not env.rpartition(":")[2].strip():
        raise ValueError(f"env must be a 'module:callable' or a 'module:Id', not {env!r}")
    script = getattr(sys.modules["__main__"], "__file__", None)
    path = [] if script is None else [os.path.dirname(os.path.abspath(script))]
    return ExternalEnv(env, check_python(python), check_env_vars(env_vars), path)


def check_python(python: Any) -> str:
    """Whether it is one shows in the worker, which may be on another machine."""
    if not isinstance(python, str | os.PathLike):
        raise TypeError(f"python must be the path of an interpreter, not {python!r}")
    name = os.path.expanduser(python)
    if not name.strip() or "\0" in name:
        raise ValueError(f"python must be the path of an interpreter, not {python!r}")
    # Links stay as they are: a virtual environment's Python is one.
    return os.path.abspath(name) if os.path.dirname(name) else name


@dataclass(frozen=True)
class ExternalEnv:
    """The factory that `external_env` returns."""

    name: str
    python: str
    env_vars: dict[str, str]
    path: list[str]  # where else to look for modules

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, ctx: EnvContext | None = None, **kwargs: Any) -> Any:
        interpreter = Interpreter(self.python, self.env_vars, proven=ctx is not None and ctx.restarts > 0)
        order = SimpleNamespace(
            kwargs=kwargs,
            ctx=None if ctx is None else _fields_of(ctx),
            seed=random.getrandbits(32) if ctx is None else quietly(ctx, "seed"),
            argv=sys.argv,
            path=self.path,
            watch=surroundings.watch,
            sources=surroundings.sources.known,
            appends=surroundings.appends,
        )
        try:
            interpreter.check_crosses(kwargs, "env_kwargs")
            return RemoteEnv(interpreter, interpreter.ask("build", 0, self.name, order)[1]).proxies[0]
        except BaseException as error:
            interpreter.close()
            if isinstance(error, BadData):
                raise BadEnv(str(error)) from None
            raise


def _fields_of(ctx: EnvContext) -> SimpleNamespace:
    """The other Python notes which of them its env reads."""
    fields = SimpleNamespace(port=ctx.port, restarts=ctx.restarts, log_dir=ctx.log_dir, run=ctx.run)
    fields.index = quietly(ctx, "index")
    fields.seed = quietly(ctx, "seed")
    return fields
