"""Users' objects, pickled apart from the messages that carry them."""

from __future__ import annotations

import functools
import inspect
import io
import pickle
import pkgutil
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any, NoReturn

import cloudpickle

from vecenv.data.large_arrays import LargeArrays, Place
from vecenv.errors import BadData, Unreadable
from vecenv.guest.generators import name_of_global


class Unavailable:
    """An attribute whose value cannot leave another Python. A look for it succeeds, and any use is refused."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def refuse(self, *_: Any) -> NoReturn:
        raise BadData(self._reason)

    __reduce_ex__ = __iter__ = __getitem__ = __float__ = __index__ = refuse

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(self._reason)

    def __repr__(self) -> str:
        return f"<{self._reason}>"


def fails(function: Callable[..., Any], *arguments: Any) -> bool:
    """After an error: whether it comes again. One that does not was a signal handler's, and is the caller's."""
    try:
        function(*arguments)
    except Exception:
        return True
    return False


def dumps(value: Any) -> bytes:
    """Pickle data. Plain pickle is several times faster, and enough for most."""
    try:
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        # The other side has another __main__, so its classes must travel by value.
        if b"__main__" not in data:
            return data
    except Exception:
        if not fails(pickle.dumps, value, pickle.HIGHEST_PROTOCOL):
            raise
    return cloudpickle.dumps(value)


def loads(data: bytes, name: str) -> Any:
    """Unpickle what an env gave."""
    try:
        return pickle.loads(data)
    except Exception as error:
        if not fails(pickle.loads, data):
            raise
        raise Unreadable(f"{name} cannot be unpickled by the trainer ({error!r})") from error


class ValuePickler(cloudpickle.Pickler):
    """cloudpickle's, which also keeps the global generators by name, and functions' file names."""

    def reducer_override(self, value: Any) -> Any:
        place = name_of_global(value)
        if place is not None:
            return pkgutil.resolve_name, (":".join(place),)
        if type(value) is CodeType:
            return self._reduce_code(value)
        return super().reducer_override(value)

    def _reduce_code(self, value: CodeType) -> Any:
        """cloudpickle drops the name of a function's file, which tracebacks need."""
        build, arguments = self.dispatch_table[CodeType](value)
        place = arguments.index(value.co_name, 6) - 1  # in every Python, it comes just before the name
        return build, (*arguments[:place], value.co_filename, *arguments[place + 1 :])


def _dumps_by_value(value: Any, stays_inside: Callable[[pickle.PickleBuffer], bool]) -> bytes:
    ValuePickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL, stays_inside).dump(value)
    return file.getvalue()


class Pickled:
    """A value that is opened where an error can be blamed on it. A `live` one stays in this process."""

    def __init__(
        self, value: Any, name: str, *, live: bool = False, arrays: LargeArrays | None = None
    ) -> None:
        """Large arrays go to `arrays`, if that is given."""
        self._live = live
        self._places: list[Place] = []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            place = None if arrays is None else arrays.add(buffer)
            self._places += filter(None, [place])
            return place is None

        try:
            self._content = value if live else _dumps_by_value(value, stays_inside)
        except Exception as error:
            if isinstance(error, BadData) or not fails(cloudpickle.dumps, value):
                raise
            advice = "Create it inside the env"
            if "through inheritance" in str(error):
                advice = "Use a multiprocessing.Manager's instead, such as Manager().Queue()"
            raise TypeError(
                f"{culprit(value, name)} cannot be pickled, so it cannot go to another process "
                f"({error}). {advice}, or try num_workers=0."
            ) from error

    @classmethod
    def from_data(cls, data: bytes) -> Pickled:
        pickled = cls(None, "nothing")
        pickled._content = data
        return pickled

    @property
    def data(self) -> bytes:
        return Pickled(self._content, "a value of the pool's").data if self._live else self._content

    @property
    def size(self) -> int:
        return 0 if self._live else len(self._content)

    def open(self) -> Any:
        return (
            self._content if self._live else pickle.loads(self._content, buffers=map(Place.map, self._places))
        )


def culprit(value: Any, name: str, depth: int = 6) -> str:
    """The path to the innermost part of `value` that cannot be pickled."""
    for label, part in _parts(value) if depth else ():
        try:
            cloudpickle.dumps(part)
        except Exception:
            return culprit(part, name + label, depth - 1)
    return f"{name} (a {type(value).__name__})"


def _parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", part) for key, part in value.items()]
    if isinstance(value, list | tuple):
        return [(f"[{i}]", part) for i, part in enumerate(value)]
    if isinstance(value, functools.partial):
        return [(".func", value.func), (".args", value.args), (".keywords", value.keywords)]
    if inspect.ismethod(value):
        return [(".__self__", value.__self__)]
    if inspect.isfunction(value):
        try:
            used = inspect.getclosurevars(value)
        except ValueError:
            return []
        defaults = {name: p.default for name, p in inspect.signature(value).parameters.items()}
        variables = {**used.globals, **used.nonlocals, **defaults}
        return [(f"'s variable `{name}`", part) for name, part in variables.items()]
    return [(f".{name}", part) for name, part in getattr(value, "__dict__", {}).items()]
