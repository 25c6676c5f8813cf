"""`vecenv.replay`: playing a crash file in the caller's process."""

from __future__ import annotations

import functools
import inspect
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from vecenv.compat._adapters import Unchecked
from vecenv.data import recording_files, safe_pickles
from vecenv.data.buffers import COMMON_COLUMNS
from vecenv.data.descriptions import Description, mismatch, unpack
from vecenv.data.factories import is_list
from vecenv.data.pickling import Pickled
from vecenv.data.recording_files import CrashFacts
from vecenv.data.recordings import Recording
from vecenv.data.snapshots import SavedState
from vecenv.data.text import LINE_LIMIT, plain_text
from vecenv.errors import BadData, BadEnv, EnvError, warn_caller
from vecenv.factory import make, make_multi_agent, prepare
from vecenv.pool.control.commands import setup_for
from vecenv.settings import Settings
from vecenv.transport import heartbeat
from vecenv.transport import messages as m
from vecenv.worker.loop import WorkerLoop

_AGENT_OPTIONS = "behavior_of", "max_agents", "state", "pad"
_OF_THE_POOL = {
    "num_envs": 1,
    "num_workers": 0,
    "device": None,
    "obs_dtype": None,
    "memory": None,
    "cluster": None,
}


def replay(path: str | os.PathLike[str], env: Any, *, trust: bool = False, **make_kwargs: Any) -> int:
    """Play a crash file's episode again in this process, up to and including the step that failed.

    If the failure comes again, the env's own exception is raised, for a debugger to catch. A segfault ends this
    process: `vecenv replay` survives that. Results that differ from the run's get a warning.

    Args:
        path: The file, as `Event.crash_file` names it. Opening it runs no code.
        env: As it was given to `make` or `make_multi_agent`.
        trust: Also load objects of other classes than a checkpoint may hold. Unpickling those can run any code.
        **make_kwargs: Likewise, such as `env_kwargs` and `wrappers`. Those that only concern a pool are ignored.

    Returns:
        The number of steps in the episode, if nothing failed.

    Raises:
        ValueError: The file is damaged, is for another env, has no episode, or needs `trust`.
        EnvError: The env gave data that does not fit its spaces.

    Example:
        >>> from vecenv.testing import FaultyEnv
        >>> with vecenv.make(FaultyEnv, env_kwargs={"fault": "raise", "after": 2}, log_dir="logs") as envs:
        ...     _ = envs.reset(), [envs.step([0]) for _ in range(3)]
        ...     path = envs.events[0].crash_file
        >>> vecenv.replay(path, FaultyEnv, env_kwargs={"fault": "raise", "after": 2})
        Traceback (most recent call last):
        RuntimeError: a planted failure
        >>> vecenv.replay(path, FaultyEnv)
        3
    """
    replayed = CrashFile(path, trust).play(env, make_kwargs, heartbeat.unwatched(1))
    if replayed.problem is not None:
        warn_caller(
            plain_text(f"This is not quite the run's episode: the replay {replayed.problem}", LINE_LIMIT)
        )
    return replayed.steps


class CrashFile:
    """One that has been read and checked."""

    def __init__(self, path: str | os.PathLike[str], trust: bool) -> None:
        self._name = repr(os.fspath(path))
        try:
            recording, facts = recording_files.decode(Path(path).expanduser().read_bytes(), trust)
        except OSError as error:
            raise self._refusal(f"cannot be read: {error.strerror}") from None
        except recording_files.Damaged as error:
            raise self._refusal(f"is no whole crash file: {error}") from None
        except recording_files.Newer as error:
            raise self._refusal(
                f"has format {error}, but this vecenv reads only format {recording_files.FORMAT}: upgrade it"
            ) from None
        except safe_pickles.Untrusted as name:
            raise self._refusal(
                f"has a {name}, and loading that could run any code. If you trust the file, pass trust=True, "
                "or --trust to the command."
            ) from None
        if facts is None:
            raise self._refusal("is no crash file")
        if isinstance(recording, str):
            raise self._refusal(
                f"has no episode to play, since {recording}. The failure was: {facts.message}"
            )
        self.recording: Recording = recording
        self.facts: CrashFacts = facts

    def _refusal(self, problem: str) -> Unplayable:
        return Unplayable(plain_text(f"{self._name} {problem}", LINE_LIMIT))

    def play(self, env: Any, make_kwargs: dict[str, Any], beat: memoryview) -> m.Replayed:
        """In a worker's own loop, which shows what it does in the heartbeat `beat`."""
        settings = self._settings(env, make_kwargs)
        replies: list[Any] = []
        worker = WorkerLoop(replies.append, beat, own_process=False)
        index = self.facts.index
        configuration = m.Configure(range(index, index + 1), generation=1, columns=COMMON_COLUMNS)
        seed = self.recording.start.ctx_seed
        request = m.BuildRequest(
            settings.factories[0], seed, None, self.facts.restarts, False, SavedState(), True
        )
        try:
            worker.handle(setup_for(settings)._replace(num_envs=index + 1, raises=True))
            worker.handle(configuration)
            worker.handle(m.Build({index: request}, probe=False))
            description = unpack(next(one for one in replies if isinstance(one, m.Described)).description)
            self._check_env(description)
            worker.handle(configuration._replace(generation=2, columns=description.columns))
            worker.handle(m.Replay(index, self.recording, None, is_strict=False))
            return replies[-1]
        except BadEnv as error:
            raise self._refusal(f"cannot be played on this env: {error}") from None
        except BadData as error:
            raise EnvError(plain_text(f"Env {index} gave bad data: {error}", LINE_LIMIT)) from error
        finally:
            worker.handle(m.Close())
            settings.log_folder.close()

    def _check_env(self, description: Description) -> None:
        name = self.facts.name
        problem = None if name is None else mismatch(name, self.facts.shapes, description, "this one")
        if problem is not None:
            raise self._refusal(f"is for another env: {problem}")

    def _settings(self, env: Any, make_kwargs: dict[str, Any]) -> Settings:
        facts = self.facts
        try:
            given = inspect.signature(make_multi_agent if facts.multi_agent else make).bind(
                env, **make_kwargs
            )
        except TypeError as error:
            kind = "several agents" if facts.multi_agent else "one agent"
            raise self._refusal(f"is for an env with {kind}, and its maker {error}") from None
        given.apply_defaults()
        arguments = {**given.arguments, **_OF_THE_POOL, "autoreset_mode": facts.autoreset_mode}
        for key in ("env", "env_kwargs"):
            arguments[key] = self._own_entry(key, arguments[key])
        if arguments["restart"] is not None:
            arguments["restart"] = replace(arguments["restart"], spares=0, recycle_episodes=None)
        agents = {name: arguments.pop(name) for name in _AGENT_OPTIONS} if facts.multi_agent else None
        settings, _ = prepare(**arguments, agents=agents)
        if not facts.drop_in:
            return settings
        adapter = functools.partial(Unchecked, mode=settings.mode, loose=())
        return replace(settings, adapter=Pickled(adapter, "the adapter", live=True))

    def _own_entry(self, key: str, given: Any) -> Any:
        if not is_list(given):
            return given
        if len(given) != 1 and len(given) <= self.facts.index:
            raise self._refusal(f"is for env {self.facts.index}, but {key} has only {len(given)} entries")
        return given[self.facts.index if len(given) > 1 else 0]


class Unplayable(ValueError):
    """The fault is in the file or the arguments, and not in the env."""
