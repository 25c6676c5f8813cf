"""YAML configs: `make`'s arguments as a file."""

from __future__ import annotations

import builtins
import dataclasses
import difflib
import functools
import os
import pkgutil
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from vecenv.config.yaml_file import read_yaml
from vecenv.external import external_env
from vecenv.factory import make, make_multi_agent
from vecenv.options import MemoryPolicy, RayCluster, RestartPolicy, Timeouts
from vecenv.settings import parse_mode
from vecenv.unity import unity_player

MAX_CONFIG_ENVS = 65_536


def _not_a_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number, not true or false")
    return value


def _none_word(value: Any) -> Any:
    return None if isinstance(value, str) and value.lower() == "none" else value


Whole = Annotated[int, BeforeValidator(_not_a_bool)]
Number = Annotated[float, BeforeValidator(_not_a_bool)]
_NONE = BeforeValidator(_none_word)
Seconds = Annotated[Number | None, _NONE]
Size = Annotated[Any, _NONE]


class _Section(BaseModel):
    """A part of a config. It refuses keys that it does not know."""

    model_config = ConfigDict(frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in given if isinstance(given, dict) else ():
            if key not in known:
                nearest = difflib.get_close_matches(str(key).lower(), known, 1, cutoff=0)[0]
                raise ValueError(f"unknown key {key!r}; the nearest valid key is {nearest!r}")
        return given

    def given(self) -> dict[str, Any]:
        """The keys that the file sets. For the rest, `make` has the defaults."""
        fields = type(self).model_fields
        return {
            fields[name].alias or name: getattr(self, name)
            for name in fields
            if name in self.model_fields_set
        }


class _Restart(_Section):
    """The section `restart`."""

    max_restarts: Whole = 0
    window: Number = 0
    max_in_a_row: Whole = 0
    backoff: Number = 0
    recycle_episodes: Annotated[Whole | None, _NONE] = None
    fatal: list[str] = []
    keep_attrs: list[str] | str = []
    keep_state: bool = True
    spares: Whole = 0
    replay: bool = True


class _Timeouts(_Section):
    """The section `timeouts`."""

    start: Seconds = None
    reset: Seconds = None
    step: Seconds = None
    close: Seconds = None
    dead_simulator: Seconds = None
    replay: Seconds = None


class _Memory(_Section):
    """The section `memory`."""

    soft_limit: Size = None
    hard_limit: Size = None
    total_limit: Size = None
    keep_free: Size = None
    per_env: Size = None


class _Cluster(_Section):
    """The section `cluster`."""

    address: str = "auto"
    resources_per_worker: dict[str, Number] | None = None


class _Wrapper(_Section):
    """An entry of `wrappers`."""

    factory: str
    kwargs: dict[str, Any] = {}


class _File(_Section):
    """A whole config."""

    format: Literal[1] = 1
    env: str | list[str] | None = None
    factory: str | None = None
    python: str | None = None
    multi_agent: bool = False
    num_envs: Annotated[Whole, Field(ge=1, le=MAX_CONFIG_ENVS)] | None = None
    env_kwargs: dict[str, Any] | list[dict[str, Any]] | None = None
    wrappers: (
        list[Annotated[_Wrapper, BeforeValidator(lambda v: {"factory": v} if isinstance(v, str) else v)]]
        | None
    ) = None
    num_workers: Annotated[Whole, Field(ge=0)] | Literal["auto"] = "auto"
    device: Annotated[str | None, _NONE] = None
    obs_dtype: str | None = None
    autoreset_mode: Annotated[Any, BeforeValidator(parse_mode)] = None
    seed: Annotated[Annotated[Whole, Field(ge=0)] | None, _NONE] = None
    copy_: bool = Field(True, alias="copy")
    restart: _Restart | None = None
    timeouts: _Timeouts | None = None
    memory: _Memory | None = None
    env_vars: dict[str, str] | None = None
    log_dir: Annotated[str | None, _NONE] = None
    transport: Literal["auto", "shared_memory", "zmq"] = "auto"
    cluster: _Cluster | None = None
    batched: bool = False
    behavior_of: str | dict[Any, str] | None = None
    max_agents: Whole | dict[str, Whole] | None = None
    state: bool = True
    pad: bool = False


@dataclasses.dataclass(frozen=True)
class Config:
    """A config that has been read and checked."""

    arguments: dict[str, Any]
    multi_agent: bool = False

    def make(self, **overrides: Any) -> Any:
        factory: Any = make_multi_agent if self.multi_agent else make
        return factory(**{**self.arguments, **overrides})


def load_config(path: str | os.PathLike[str]) -> Config:
    """Every mistake in the file is a `ValueError` that begins with its path."""
    try:
        data = read_yaml(Path(path).expanduser(), verbatim="env_vars")
        if not isinstance(data, dict):
            raise ValueError("a config must be lines of `key: value`, such as `env: CartPole-v1`")
        return _config_of(_File.model_validate(data))
    except ValidationError as error:
        problem = _explain(error)
    except (ValueError, TypeError) as error:
        problem = str(error)
    raise ValueError(f"{os.fspath(path)}: {problem}")


def _explain(error: ValidationError) -> str:
    problems: dict[str, str] = {}
    for found in error.errors():
        # The rest of a location names the branches of a union.
        nested = found["loc"][:1] in (("restart",), ("timeouts",), ("memory",), ("cluster",), ("wrappers",))
        where = ".".join(map(str, found["loc"][: 3 if nested else 1]))
        words = found["msg"].removeprefix("Value error, ").split(" or instance of ")[0]
        problems.setdefault(
            where, words if found["type"] == "value_error" else f"{words}, not {found['input']!r:.60}"
        )
    return "; ".join(f"{where}: {words}" if where else words for where, words in problems.items())


def load_callable(name: str) -> Any:
    """What `module:attribute` names."""
    try:
        found = pkgutil.resolve_name(name) if ":" in name else getattr(builtins, name, None)
    except Exception as error:
        raise ValueError(f"{name!r} cannot be imported: {type(error).__name__}: {error}") from None
    if not callable(found):
        raise ValueError(f"{name!r} must name a function or class, as in 'my_package.envs:make_env'")
    return found


def options_from(keys: Any) -> dict[str, Any]:
    """`make`'s options from a section of some other program's config."""
    try:
        file = _File.model_validate(keys)
    except ValidationError as error:
        raise ValueError(f"the vecenv section: {_explain(error)}") from None
    if file.python is not None:
        raise ValueError(
            "the vecenv section: python cannot apply here. Register a vecenv.external_env as the env"
        )
    return _arguments(file)


def _config_of(file: _File) -> Config:
    if (file.env is None) == (file.factory is None):
        raise ValueError("give either `env` (an id) or `factory` (module:callable)")
    arguments = _arguments(file)
    if not file.multi_agent and (
        misplaced := arguments.keys() & {"behavior_of", "max_agents", "state", "pad"}
    ):
        raise ValueError(f"{min(misplaced)} needs `multi_agent: true`")
    if file.multi_agent and arguments.pop("batched", False):
        raise ValueError("batched is for envs with one agent, so it cannot go with `multi_agent: true`")
    name: Any = file.factory or file.env
    if file.factory is not None and (file.python is None or file.factory.endswith(":unity_player")):
        arguments["env"] = load_callable(file.factory)
    elif file.python is not None and isinstance(name, list):
        arguments["env"] = [external_env(one, file.python) for one in name]
    elif file.python is not None:
        arguments["env"] = external_env(name, file.python)
    if arguments["env"] is unity_player:  # it makes a factory, not an env
        options = {"python": file.python, **dict(arguments.pop("env_kwargs", None) or {})}
        if isinstance(channels := options.get("side_channels"), str) and options["python"] is None:
            options["side_channels"] = load_callable(channels)
        arguments["env"] = unity_player(**options)
    return Config(arguments, file.multi_agent)


def _arguments(file: _File) -> dict[str, Any]:
    arguments = {
        k: value
        for k, value in file.given().items()
        if k not in ("format", "factory", "python", "multi_agent")
    }
    if file.wrappers:
        arguments["wrappers"] = [
            functools.partial(load_callable(w.factory), **w.kwargs) for w in file.wrappers
        ]
    if isinstance(file.behavior_of, str):
        arguments["behavior_of"] = load_callable(file.behavior_of)
    sections = {"restart": RestartPolicy, "timeouts": Timeouts, "memory": MemoryPolicy, "cluster": RayCluster}
    for key, kind in sections.items():
        if arguments.get(key) is not None:
            values = arguments[key].given()
            if "fatal" in values:
                values["fatal"] = tuple(map(load_callable, values["fatal"]))
            arguments[key] = kind(**values)
    return arguments
