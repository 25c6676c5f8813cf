"""The other Python's process: starting it, asking it, and ending it with all that it started."""

from __future__ import annotations

import contextlib
import functools
import os
import secrets
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from gymnasium.envs.registration import EnvSpec

from vecenv.adapters.old_gym import convert_space
from vecenv.errors import BadData, BadEnv, RemoteError, SimulatorExited
from vecenv.guest import boot
from vecenv.guest.server import RAISED
from vecenv.guest.wire import CannotCross, Wire
from vecenv.supervisor.boot import hash_seed
from vecenv.system import trees
from vecenv.system.process import TAG, describe_exit
from vecenv.worker import surroundings

_GREETING_WITHIN = 20.0  # seconds; it comes before any import
_LAST_MOMENTS = 2.0  # seconds from the end of its connection to the end of the process
_MAKERS: dict[str, Callable[..., Any]] = {
    "space": lambda kind, fields: convert_space(type(kind, (), fields)()),
    "spec": lambda fields: EnvSpec(**fields),
}


class Interpreter:
    """A running Python with one env in it."""

    def __init__(self, python: str, env_vars: Mapping[str, str], proven: bool) -> None:
        """A `proven` one has run this env before, so that if it fails to start, that is worth a retry."""
        self.python = python
        self._killed = False
        self._died_at_rest = False
        self._unanswered = True  # what it says next is no reply to a new request
        self._tag = f"{os.environ.get(TAG, '')}{secrets.token_hex(6)}:"
        environ = {name: value for name, value in os.environ.items() if name != "PYTHONHOME"}
        environ["PYTHONIOENCODING"] = "utf-8:replace"  # as a worker prints
        environ["PYTHONHASHSEED"] = hash_seed()  # with num_workers=0, no supervisor has set it
        (their_input, writing), (reading, their_output) = os.pipe(), os.pipe()
        self._wire = Wire(reading, writing, _MAKERS)
        try:
            self._process = _start(
                python, [their_input, their_output], {**environ, **env_vars, TAG: self._tag}
            )
        except OSError as error:
            self._wire.close()
            if proven:
                raise
            raise BadEnv(f"the Python {python} cannot be started: {error.strerror}") from None
        finally:
            os.close(their_input)
            os.close(their_output)
        try:
            self._greet(proven)
        except BaseException:
            self.close()
            raise

    def _greet(self, proven: bool) -> None:
        seconds = min(_GREETING_WITHIN, surroundings.time_to_start())
        alarm = threading.Timer(seconds, self._kill)
        if not proven:
            alarm.start()
        greeted = self._wire.input.read(len(boot.GREETING)) == boot.GREETING
        timed_out = self._killed
        alarm.cancel()
        if not greeted and not proven and (timed_out or (self._exit_code() or 0) >= 0):
            what = f"gave no answer within {seconds:g} s" if timed_out else describe_exit(self._exit_code())
            raise BadEnv(f"{self.python} does not seem to be a Python: it {what}")
        line = self._wire.input.readline().decode(errors="replace")
        if not line:
            self._raise_exit()
        if line.strip():
            raise BadEnv(f"{self.python} {line.strip()}")
        self._unanswered = False

    def ask(self, verb: str, target: int, name: str, arguments: Any = None) -> tuple[int, Any]:
        """The kind of the reply, and its content. What the env raises is raised here."""
        if self._unanswered:
            self._raise_exit()
        try:
            request = self._wire.encode((verb, target, name, arguments))
        except CannotCross:
            values = {**dict(enumerate(arguments[0])), **arguments[1]} if verb == "call" else arguments
            self.check_crosses(values, f"the arguments of {name}()" if verb == "call" else name)
            raise
        self._unanswered = True
        try:
            self._wire.send(request)
        except OSError:
            self._died_at_rest = True
            self._raise_exit()
        try:
            kind, content = self._wire.receive()
        except (EOFError, OSError):
            self._raise_exit()
        self._unanswered = False
        if kind == RAISED:
            lineage, text, stack = content
            error_class = _error_class(tuple(lineage))
            error = error_class(f"in {self.python}, {text}" if error_class is BadEnv else text)
            raise error from RemoteError(f"In {self.python}:\n{stack.rstrip()}")
        return kind, content

    def check_crosses(self, value: Any, name: str) -> None:
        if not self._wire.crosses(value):
            raise BadData(self.refusal(self._wire.culprit(value, name), "to")) from None

    def refusal(self, culprit: str, direction: str = "from") -> str:
        return f"{culprit} cannot cross {direction} {self.python}: only plain data and arrays can"

    def _exit_code(self) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_LAST_MOMENTS)
        return self._process.returncode

    def _raise_exit(self) -> NoReturn:
        code = self._exit_code()
        what = "stopped answering" if code is None else describe_exit(code)
        text = f"its Python {self.python} (pid {self._process.pid}) {what}"
        raise SimulatorExited(text, code, self._died_at_rest) from None

    @property
    def is_usable(self) -> bool:
        return not self._unanswered

    def _kill(self) -> None:
        """By their tag too: once it is dead, its simulators are below it no more."""
        self._killed = True
        roots = [self._process.pid] if self._process.returncode is None else []
        trees.end(trees.walk(roots) + trees.tagged(self._tag))

    def close(self) -> None:
        """One that is at rest ends as an interpreter does. The supervisor holds that to its deadline."""
        at_rest, self._unanswered = self.is_usable, True
        try:
            if at_rest:
                with contextlib.suppress(OSError):
                    self._wire.send(self._wire.encode(None))
                self._process.wait()
        finally:
            self._kill()
            self._wire.close()
            self._process.wait()


def _start(python: str, descriptors: list[int], environ: dict[str, str]) -> subprocess.Popen[bytes]:
    options: dict[str, Any] = {"pass_fds": descriptors}
    if sys.platform == "win32":
        import msvcrt

        # Handles, unlike descriptors, get through the launcher that a virtual environment's Python is.
        descriptors = list(map(msvcrt.get_osfhandle, descriptors))
        for handle in descriptors:
            os.set_handle_inheritable(handle, True)
        inherited = subprocess.STARTUPINFO(lpAttributeList={"handle_list": descriptors})
        options = {"startupinfo": inherited, "stdin": subprocess.DEVNULL}
    return subprocess.Popen([python, "-u", boot.__file__, *map(str, descriptors)], env=environ, **options)


@functools.cache
def _error_class(lineage: tuple[tuple[str, str], ...]) -> type[Exception]:
    """One of the same name, below the nearest of its classes that is loaded here, so that `fatal` knows it."""
    known = (getattr(sys.modules.get(module), name, None) for module, name in lineage)
    base = next(kind for kind in known if isinstance(kind, type) and issubclass(kind, Exception))
    if base in (BadEnv, BadData):
        return base
    module, name = lineage[0]
    members = {"__init__": Exception.__init__, "__str__": Exception.__str__, "__module__": module}
    try:
        (error_class := type(name, (base,), members))("")
    except Exception:  # such a class cannot always be made
        return type(name, (Exception,), members)
    return error_class
