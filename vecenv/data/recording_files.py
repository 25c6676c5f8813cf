"""A recording as the bytes of an `.npz` file, for crash files and checkpoints. `docs/replay.md` gives the format."""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from vecenv.data import safe_pickles
from vecenv.data.pickling import Pickled, fails
from vecenv.data.recordings import Change, EpisodeStart, Recording, Stretch

FORMAT = 1
_MOST_ROWS = 1 << 24
Count = Annotated[int, Field(ge=0, lt=1 << 63)]
Place = NonNegativeInt  # of a pickle, among the file's


class Damaged(Exception):
    """These bytes are no whole recording. The text says what is wrong."""


class Newer(Exception):
    """A later vecenv has written them. The text is their format."""


class _StoredStart(BaseModel):
    """An `EpisodeStart`."""

    state: dict[str, Place]
    seed: NonNegativeInt | None
    ctx_seed: NonNegativeInt
    steps: Count
    episodes: Count
    earlier_episodes: Count
    autoresets: bool
    file_sizes: dict[str, Count]


class _StoredStretch(BaseModel):
    """A `Stretch`. Its actions are a part of an array for each column."""

    rows: Annotated[int, Field(ge=1, le=_MOST_ROWS)]
    columns: list[str] | None
    arrays: list[tuple[str, NonNegativeInt]]  # each with the first of its rows
    seed: NonNegativeInt | None
    options: Place | None


class _StoredChange(BaseModel):
    """A `Change`."""

    after: Count
    kind: Literal["set_attr", "set_reset_options", "call"]
    name: str
    value: Place | None


class _StoredRecording(BaseModel):
    """A `Recording`, less its arrays."""

    start: _StoredStart
    attributes: dict[str, Place]
    options: Place | None
    stretches: Annotated[list[_StoredStretch], Field(min_length=1)]
    changes: list[_StoredChange]
    digests: list[str]  # the columns of the array of that name
    last: dict[str, int]
    seconds: float


class CrashFacts(BaseModel):
    """What a crash file says of its env and its failure."""

    version: str
    index: Annotated[int, Field(ge=0, lt=1_000_000)]
    num_envs: NonNegativeInt
    name: str | None  # unknown if it was never built
    shapes: dict[str, str]
    env_id: str | None
    multi_agent: bool
    drop_in: bool
    autoreset_mode: Literal["SameStep", "NextStep", "Disabled"] | None
    restarts: NonNegativeInt
    kind: str
    message: str
    stalled: Annotated[float, Field(ge=0, allow_inf_nan=False)]


class _Header(BaseModel):
    """The array `header`, which is JSON."""

    format: int
    recording: _StoredRecording | None
    problem: str | None  # why there is none
    crash: CrashFacts | None


class _Contents:
    """Gathers one file's pickles and actions."""

    def __init__(self) -> None:
        self.pickles: list[bytes] = []
        self.actions: dict[str, list[np.ndarray]] = {}
        self._names: dict[Any, str] = {}
        self._rows: dict[str, int] = {}

    def place(self, data: bytes) -> int:
        self.pickles.append(data)
        return len(self.pickles) - 1

    def value(self, value: Pickled | None) -> int | None:
        return None if value is None else self.place(value.data)

    def column(self, actions: np.ndarray) -> tuple[str, int]:
        kind = "pickled" if actions.dtype == object else "actions"
        if kind == "pickled":
            actions = np.array(list(map(self.place, actions)), np.int64)
        name = self._names.setdefault((kind, actions.dtype, actions.shape[1:]), f"{kind}{len(self._names)}")
        self.actions.setdefault(name, []).append(actions)
        first = self._rows.get(name, 0)
        self._rows[name] = first + len(actions)
        return name, first

    def outline(self, recording: Recording) -> dict[str, Any]:
        state = {key: self.place(part) for key, part in recording.start.state.items()}
        stretches = [
            {
                "rows": stretch.rows,
                "columns": stretch.columns,
                "arrays": list(map(self.column, stretch.actions)),
                "seed": stretch.seed,
                "options": self.value(stretch.options),
            }
            for stretch in recording.stretches
        ]
        return {
            "start": {**recording.start._asdict(), "state": state},
            "attributes": {name: self.value(value) for name, value in recording.attributes.items()},
            "options": self.value(recording.options),
            "stretches": stretches,
            "changes": [
                {**change._asdict(), "value": self.value(change.value)} for change in recording.changes
            ],
            "digests": list(recording.digests),
            "last": recording.last,
            "seconds": recording.seconds,
        }


def encode(recording: Recording | str, crash: dict[str, Any] | None = None) -> bytes:
    """A text says why there is no recording. Raises a `TypeError` for a value that cannot be pickled."""
    writer = _Contents()
    header: dict[str, Any] = {"format": FORMAT, "recording": None, "problem": None, "crash": crash}
    arrays: dict[str, Any] = {}
    if isinstance(recording, str):
        header["problem"] = recording
    else:
        header["recording"] = writer.outline(recording)
        arrays = {name: np.concatenate(parts) for name, parts in writer.actions.items()}
        arrays["digests"] = np.array(list(recording.digests.values()), np.uint32)
        arrays["pickles"] = np.frombuffer(b"".join(writer.pickles), np.uint8)
        arrays["pickle_sizes"] = np.array(list(map(len, writer.pickles)), np.int64)
    file = io.BytesIO()
    np.savez(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)
    return file.getvalue()


def decode(data: bytes, trust: bool) -> tuple[Recording | str, CrashFacts | None]:
    """Raises `Damaged`, `Newer` or, unless the pickles are trusted, `Untrusted`. It runs no code."""
    try:
        return _decode(data, trust)
    except (Damaged, Newer, safe_pickles.Untrusted):
        raise
    except ValidationError as error:
        found = error.errors()[0]
        raise Damaged(f"{'.'.join(map(str, found['loc']))}: {found['msg']}") from None
    except Exception as error:
        if not fails(_decode, data, trust):
            raise
        raise Damaged(repr(error)) from None


def _decode(data: bytes, trust: bool) -> tuple[Recording | str, CrashFacts | None]:
    if not zipfile.is_zipfile(io.BytesIO(data)):
        raise Damaged("it is cut short, or no .npz file")
    with np.load(io.BytesIO(data), allow_pickle=False) as file:
        if sum(member.file_size for member in file.zip.infolist()) > 64 * len(data):
            raise Damaged("it unpacks to many times its size")
        if "header" not in file:
            raise Damaged("it has no header")
        fields = json.loads(file["header"].tobytes())
        if fields["format"] > FORMAT:
            raise Newer(fields["format"])
        header = _Header.model_validate(fields)
        if header.recording is None:
            return header.problem or "nothing was recorded", header.crash
        return _recording(header.recording, dict(file), trust), header.crash


def _recording(stored: _StoredRecording, arrays: dict[str, np.ndarray], trust: bool) -> Recording:
    content = arrays["pickles"].tobytes()
    ends = arrays["pickle_sizes"].cumsum().tolist()
    checked: dict[bytes, bytes] = {}  # actions repeat

    def pickle_at(place: int) -> bytes:
        data = content[ends[place - 1] if place else 0 : ends[place]]
        if data not in checked:
            safe_pickles.check_whole(data)
            checked[data] = data if trust else safe_pickles.sanitized(data)
        return checked[data]

    def value_at(place: int | None) -> Pickled | None:
        return None if place is None else Pickled.from_data(pickle_at(place))

    state = {key: pickle_at(place) for key, place in stored.start.state.items()}
    recording = Recording(
        start=EpisodeStart(**{**stored.start.model_dump(), "state": state}),
        attributes={name: Pickled.from_data(pickle_at(place)) for name, place in stored.attributes.items()},
        options=value_at(stored.options),
        stretches=[
            _stretch(one, arrays, pickle_at)._replace(options=value_at(one.options))
            for one in stored.stretches
        ],
        changes=[Change(one.after, one.kind, one.name, value_at(one.value)) for one in stored.changes],
        digests=dict(zip(stored.digests, arrays["digests"].astype(np.uint32), strict=True)),
        last=stored.last,
        seconds=stored.seconds,
    )
    if recording.rows > _MOST_ROWS or any(digests.ndim != 1 for digests in recording.digests.values()):
        raise Damaged("its rows do not add up")
    return recording


def _stretch(
    stored: _StoredStretch, arrays: dict[str, np.ndarray], pickle_at: Callable[[int], bytes]
) -> Stretch:
    actions = []
    for name, first in stored.arrays:
        column = arrays[name][first : first + stored.rows]
        if name.startswith("pickled"):
            column = np.array(list(map(pickle_at, column.tolist())), object)
        actions.append(column)
    if len(actions) != len(stored.columns or ()) or any(len(column) != stored.rows for column in actions):
        raise Damaged("some of its actions are missing")
    return Stretch(
        stored.rows, None if stored.columns is None else tuple(stored.columns), tuple(actions), stored.seed
    )
