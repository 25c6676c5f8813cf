"""One call of a method on some envs, and what came of it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from vecenv.data.pickling import Pickled, fails
from vecenv.errors import EnvError, also_of_class, blamed, class_of
from vecenv.pool.recovery.failures import Failure, cause_of
from vecenv.pool.units import Units
from vecenv.transport.messages import Fault


class PendingCall:
    """An env whose worker is lost for some other reason meanwhile is asked again."""

    def __init__(self, verb: str, name: str, arguments: dict[int, Pickled], units: Units) -> None:
        self.verb = verb
        self.name = name
        self._askers = [units.peers(env).start for env in arguments]  # who answers for each env
        self.arguments = {env: arguments[env] for env in self._askers}
        self.unasked = set(self.arguments)
        self.results: dict[int, Pickled | Fault | Failure | None] = {}  # `None` for one that was passed over

    @classmethod
    def of(cls, verb: str, env_ids: Iterable[int], units: Units) -> PendingCall:
        """One of vecenv's own that takes no argument."""
        return cls(verb, verb, dict.fromkeys(env_ids, Pickled(None, "nothing")), units)

    def pass_over(self, env: int) -> None:
        self.unasked.remove(env)
        self.results[env] = None

    def values(self) -> tuple[Any, ...]:
        values = {env: self._open(env) for env in self.arguments}
        return tuple(values[env] for env in self._askers)

    def values_of_survivors(self) -> dict[int, Any]:
        """By env, without those that were passed over or have died."""
        values = {}
        for env, result in self.results.items():
            if isinstance(result, Pickled) or (isinstance(result, Fault) and result.kind != "exited"):
                values[env] = self._open(env)
        return values

    def _open(self, env: int) -> Any:
        result = self.results[env]
        assert result is not None
        if isinstance(result, Failure):
            advice = f"The call of {self.name!r} has failed, and the worker is being replaced."
            raise result.blame(EnvError(f"{result.details}\n\n{advice}"))
        if isinstance(result, Fault):
            text = f"Env {env} failed in a call of {self.name!r}: {result.summary}\n\n{result.traceback}"
            error = blamed(EnvError(text.rstrip()), [env], "call", cause_of(result))
            raise also_of_class(error, class_of(error))
        try:
            return result.open()
        except Exception as cause:
            if not fails(result.open):
                raise
            text = f"Env {env} gave a value for {self.name!r} that the trainer cannot unpickle ({cause!r})"
            raise blamed(EnvError(text), [env], "call") from cause
