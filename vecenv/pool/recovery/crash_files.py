"""The file that each failure leaves in a `log_dir`, from which `vecenv.replay` plays it again."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from pathlib import Path
from typing import Any

from vecenv.data.descriptions import shapes_of
from vecenv.data.recordings import EpisodeStart, Recording, Stretch
from vecenv.log_folder import CRASHES
from vecenv.pool.facts import Facts
from vecenv.pool.members import EnvRecord
from vecenv.pool.states import Instance, State
from vecenv.pool.telemetry.event_log import EventLog
from vecenv.records import Event
from vecenv.transport.queues import UNPLAYED, format_of
from vecenv.version import __version__

MOST_FILES = 100
MOST_BYTES = 256 << 20
_NAME = re.compile(r"[0-9a-f]{12}-\d+-\d+\.npz")


class CrashFiles:
    """Does nothing without a `log_dir`."""

    def __init__(self, facts: Facts, event_log: EventLog) -> None:
        self._facts = facts
        self._event_log = event_log
        folder = facts.settings.log_folder.path
        self._folder = folder and folder / CRASHES
        self._numbers = itertools.count()

    def write(self, env: EnvRecord, event: Event, stalled: float) -> str | None:
        """Returns its path."""
        if self._folder is None:
            return None
        from vecenv.data import recording_files  # pydantic takes long to import

        path = self._folder / f"{event.run}-{env.index}-{next(self._numbers)}.npz"
        about = self._about(env, event, stalled)
        recording = self._up_to_the_failure(env)
        try:
            data = recording_files.encode(recording, about)
        except TypeError as error:  # with `num_workers=0`, values need not be picklable
            data = recording_files.encode(str(error), about)
        try:
            self._folder.mkdir(exist_ok=True)
            path.touch(0o600)  # it has the values from `set_attr` and the reset options, which may be secrets
            path.write_bytes(data)
            _make_room(self._folder, path)
        except OSError as error:  # a full disk must not end the run
            self.remove(str(path))
            self._event_log.warn_once(f"Could not write to {self._folder}: {error}", CRASHES)
            return None
        return str(path)

    def remove(self, path: str | None) -> None:
        if path is not None:
            with contextlib.suppress(OSError):
                os.remove(path)

    def _about(self, env: EnvRecord, event: Event, stalled: float) -> dict[str, Any]:
        settings = self._facts.settings
        description = self._facts.descriptions.of_env.get(env.index)
        return {
            "version": __version__,
            "index": env.index,
            "num_envs": settings.num_envs,
            "name": None if description is None else description.name,
            "shapes": {} if description is None else shapes_of(description),
            "env_id": None if settings.spec is None else settings.spec.id,
            "multi_agent": settings.agents is not None,
            "drop_in": settings.adapter is not None,
            "autoreset_mode": None if settings.mode is None else settings.mode.value,
            "restarts": env.restarts,
            "kind": event.kind,
            "message": event.message,
            "stalled": stalled,
        }

    def _up_to_the_failure(self, env: EnvRecord) -> Recording | str:
        facts = self._facts
        states = facts.states
        if facts.settings.batched:
            return "the episodes of a batched env are not recorded"
        if env.resumption is not None:
            recording: Recording | str = env.resumption.recording
        elif states.instances[env.index] == Instance.LIVE:
            recording = facts.journal.recordings([env.index])[env.index]
        else:
            return self._first_reset(env)
        is_unplayed = format_of(facts.queues.commands.item(env.index)) == UNPLAYED
        if isinstance(recording, str) or is_unplayed or not states.is_running(env.index):
            return recording
        if states.of_env[env.index] != State.STEPPING and not env.request.resumes:
            return recording.then(Stretch(1, seed=env.request.seed, options=env.request.options))
        columns = facts.journal.formats[format_of(facts.queues.commands.item(env.index))]
        actions = tuple(facts.rows.buffers.actions[name][env.index : env.index + 1] for name in columns)
        return recording.then(Stretch(1, columns, actions))

    def _first_reset(self, env: EnvRecord) -> Recording:
        """For an instance that has given no row."""
        is_asked = self._facts.states.is_running(env.index)
        seed = env.request.seed if is_asked and env.request.seed is not None else env.first_seed
        start = EpisodeStart(env.kept.snapshot, seed, env.ctx_seed, 0, 0, 0, False, {})
        reset = Stretch(1, seed=seed, options=env.request.options if is_asked else None)
        return Recording(start, env.kept.attributes, env.options, [reset])


def _make_room(folder: Path, newest: Path) -> None:
    """Delete the oldest crash files. Another pool may be doing the same."""
    files = []
    for path in folder.iterdir():
        if _NAME.fullmatch(path.name) and path != newest:
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                files.append((status.st_mtime_ns, len(path.name), path, status.st_size))
    total = newest.stat().st_size
    for count, (*_, path, size) in enumerate(sorted(files, reverse=True), 2):
        total += size
        if count > MOST_FILES or total > MOST_BYTES:
            path.unlink(missing_ok=True)
