"""Checking the rows of a replay against the digests of those that the env gave the first time."""

from __future__ import annotations

import math
from time import perf_counter
from typing import Any

import numpy as np

from vecenv.data.buffers import HAS_PAYLOAD, Buffers
from vecenv.data.digests import INFO, RowDigests
from vecenv.data.recordings import Recording

_EVERY = 0.005  # seconds


class Comparison:
    """It gathers rows, and looks at many at a time."""

    def __init__(self, recording: Recording, row: int) -> None:
        self.difference: str | None = None  # the first
        self._recording = recording
        self._row = row
        self._recorded = min(map(len, recording.digests.values()), default=0)
        self._digests: RowDigests | None = None
        self._tapped: list[list[bytes]] = []
        self._steps: list[int] = []  # of those rows, each in its episode
        self._endings: list[int] = []  # the places of those that show an episode's last info
        self._compared = 0
        self._due_at = -math.inf

    def add(self, buffers: Buffers, payload: dict[str, Any] | None, step: int, is_last_step: bool) -> None:
        count = self._compared + len(self._tapped)
        if count >= self._recorded or self.difference:
            return
        if self._digests is None or self._digests.buffers is not buffers:
            self.catch_up()
            self._digests = RowDigests(buffers)
            self._taps = self._digests.taps(slice(self._row, self._row + 1))
        flags = buffers.flags[self._row]
        if payload:  # as if it had been stored
            self._digests.note_payload(self._row, payload)
            buffers.flags[self._row] = flags | HAS_PAYLOAD
        if is_last_step:
            self._endings.append(len(self._tapped))
        self._tapped.append([tap() for tap in self._taps])
        buffers.flags[self._row] = flags
        self._steps.append(step)
        is_last_row = count + 1 == self._recorded
        if is_last_row or perf_counter() >= self._due_at:
            self.catch_up()
        if is_last_row and not self.difference:
            self._compare_whole(self._digests, step)

    def catch_up(self) -> None:
        if not self._tapped or self._digests is None:
            return
        ours = self._digests.of([b"".join(pieces) for pieces in zip(*self._tapped)])
        span = slice(self._compared, self._compared + len(self._tapped))
        theirs = {name: digests[span] for name, digests in self._recording.digests.items()}
        differs = {name: np.not_equal(ours.get(name, 0), theirs.get(name, 0)) for name in ours | theirs}
        differs[INFO][self._endings] = False  # episode recorders put the time of day there
        if not self._compared:  # after an autoreset, the first row has the outcome of the episode before
            for name in self._digests.outcome_names:
                differs[name][0] = False
        firsts = {name: int(rows.argmax()) for name, rows in differs.items() if rows.any()}
        if firsts:
            name = min(firsts, key=firsts.__getitem__)
            self._note(self._digests.label_of(name), self._steps[firsts[name]])
        self._compared = span.stop
        self._tapped.clear()
        self._steps.clear()
        self._endings.clear()
        self._due_at = perf_counter() + _EVERY

    def _compare_whole(self, digests: RowDigests, step: int) -> None:
        for name, checksum in digests.whole(self._row).items():
            if self._recording.last.get(name, checksum) != checksum:
                self._note(digests.label_of(name), step)

    def _note(self, label: str, step: int) -> None:
        self.difference = self.difference or f"differed in {label} at step {step}"
