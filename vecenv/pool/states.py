"""Each env's state, and the only code that changes it.

`State` is where an env stands in the caller's cycle of sending and receiving. `Instance` is the life
of the env object in its worker. They are apart because a result outlives the instance that gave it.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from vecenv.data.buffers import Index, index_of
from vecenv.transport.queues import (
    BY_MESSAGE,
    LAST_STEP,
    LATEST,
    MOVED,
    REORDERS,
    SENT_AT,
    SEQUENCE_SHIFT,
    Queues,
    fence,
)

Value = TypeVar("Value")


class State(enum.IntEnum):
    IDLE = 0  # its last result has been received, and it can step
    ENDED = 1  # likewise, but its episode is over and autoreset is disabled
    UNRESET = 2  # the caller must reset it
    STEPPING = 3  # it was sent a step, which has finished once its commit equals its command
    QUEUED = 4  # it owes a reset, which waits for a rebuild or for admission
    RESETTING = 5  # its worker has that reset
    READY = 6  # it has the result of a reset, a crash row or a skipped row


class Instance(enum.IntEnum):
    LIVE = 0
    FRESH = 1  # built, but it must be reset before it can step
    BUILDING = 2
    DOWN = 3  # to be built
    ABANDONED = 4  # not to be built until the caller resets it


TRANSITIONS: dict[State, set[State]] = {
    State.UNRESET: {State.QUEUED},
    State.IDLE: {State.STEPPING, State.QUEUED, State.UNRESET},
    State.ENDED: {State.STEPPING, State.QUEUED, State.UNRESET},
    State.STEPPING: {State.IDLE, State.ENDED, State.READY, State.QUEUED, State.UNRESET},
    State.QUEUED: {State.RESETTING, State.UNRESET},
    State.RESETTING: {State.READY, State.QUEUED, State.UNRESET},
    State.READY: {State.IDLE, State.ENDED, State.UNRESET},
}
INSTANCE_TRANSITIONS: dict[Instance, set[Instance]] = {
    Instance.DOWN: {Instance.BUILDING, Instance.ABANDONED},
    Instance.BUILDING: {Instance.FRESH, Instance.DOWN},
    Instance.FRESH: {Instance.LIVE, Instance.DOWN},
    Instance.LIVE: {Instance.FRESH, Instance.DOWN},
    Instance.ABANDONED: {Instance.DOWN},
}

_STATES, _INSTANCES = list(State), list(Instance)
_IS_PENDING = bytes(state >= State.STEPPING for state in range(256))  # for `bytes.translate`
_SOURCES = {new: bytes(old for old in State if new in TRANSITIONS[old]) for new in State}
_STATE, _INSTANCE, _SLOT = range(3)
_CACHE_BYTES = 1 << 20
MOST_PARTS = 16


class Selection:
    """Some envs in some order, with what it takes to index arrays by them."""

    def __init__(self, env_ids: np.ndarray) -> None:
        self.array, self.count, self.index = env_ids, len(env_ids), index_of(env_ids)
        self.env_ids: list[int] = env_ids.tolist()


class Change:
    """A send or a receive, worked out but not yet made."""

    def __init__(self, selection: Selection, slots: np.ndarray, after: bytes, num_envs: int) -> None:
        self.selection = selection
        self.after = after  # all states, once it is made
        self.batch: Any = None  # kept here by whoever reads its rows
        # The slots that its envs write or have written, and their rows there.
        self.slots: int | np.ndarray
        self.rows: Index
        each, index = slots.tobytes(), selection.index
        self.slots = each[0] if each and each == each[:1] * len(each) else slots.astype(np.int64)
        if isinstance(self.slots, int) and isinstance(index, slice):
            self.rows = slice(self.slots * num_envs + index.start, self.slots * num_envs + index.stop)
        else:
            self.rows = self.slots * num_envs + selection.array


class EnvStates:
    """An env is pending from a send or reset until its result is received.

    Its slot is the one that it writes while pending, and so afterwards its last good one.

    Sends and receives run in the caller's thread, so each is made in one statement, which no interrupt
    can split. A training loop meets the same few states again and again, so their changes are cached.
    """

    def __init__(self, queues: Queues) -> None:
        self._queues = queues
        self._count = count = queues.num_envs
        # A byte for each env's state, then for each instance, then for each slot.
        self._all: bytes | bytearray = bytes([State.UNRESET] * count + [Instance.DOWN] * count + [0] * count)
        self._selections: dict[bytes, Selection] = {}
        self._sends: dict[tuple[bytes, Selection], Change | None] = {}
        self._receives: dict[tuple[bytes, Selection | None], Change] = {}
        self._seen: dict[tuple[bytes, Selection], Index] = {}
        self._most_cached = max(4, min(512, _CACHE_BYTES // count))
        self.everyone = self.select(np.arange(count))

    def _table(self) -> np.ndarray:
        return np.frombuffer(self._all, np.uint8).reshape(3, self._count)

    def _remember(self, cache: dict[Any, Any], key: Any, value: Value) -> Value:
        if len(cache) >= self._most_cached:
            cache.clear()
        cache[key] = value
        return value

    def forget_batches(self) -> None:
        self._receives.clear()

    def known_selection(self, env_ids: np.ndarray) -> Selection | None:
        return self._selections.get(env_ids.tobytes())

    def select(self, env_ids: Sequence[int] | np.ndarray) -> Selection:
        """`env_ids` are in range, and all different."""
        key = np.asarray(env_ids, np.int64).tobytes()
        known = self._selections.get(key)
        return known or self._remember(self._selections, key, Selection(np.frombuffer(key, np.int64)))

    # Sending and receiving

    def _change(self, selection: Selection, state: State) -> Change:
        after, index = self._table().copy(), selection.index
        states, slots = after[_STATE], after[_SLOT]
        barred = states[index].tobytes().translate(None, _SOURCES[state])
        assert not barred, f"from {_STATES[barred[0]].name} to {state.name}"
        states[index] = int(state)
        own = slots[index]
        if state is State.STEPPING:
            slots[index] = own = own ^ 1
        return Change(selection, own, after.tobytes(), self._count)

    def plan_send(self, selection: Selection) -> Change:
        return self._change(selection, State.STEPPING)

    def plan_plain_send(self, selection: Selection) -> Change | None:
        """`None` unless these envs are idle and live."""
        key = bytes(self._all), selection
        try:
            return self._sends[key]
        except KeyError:
            pass
        idle_and_live = not self._table()[:_SLOT, selection.index].tobytes().strip(b"\0")
        return self._remember(self._sends, key, self.plan_send(selection) if idle_and_live else None)

    def send(self, change: Change, bits: int, now: float, parts: np.ndarray | None = None) -> None:
        """The one way in which steps begin. `bits` are the command's format and flags.

        `parts` has a number for every env. A worker commits those with one number before it begins the next.
        """
        queues = self._queues
        sequence = queues.sequence + 1
        command = (sequence << SEQUENCE_SHIFT) + bits + change.slots
        if parts is not None:
            command = command + (parts[change.selection.index] << SEQUENCE_SHIFT)
            sequence += MOST_PARTS
        queues.sequence, queues.times[SENT_AT] = sequence, now
        queues.commands[change.selection.index], self._all = command, change.after
        if REORDERS:
            fence()
        queues.latest[LATEST] = sequence

    def plan_receive(self, selection: Selection | None) -> Change:
        """Of these envs, or of all that are pending."""
        key = bytes(self._all), selection
        try:
            return self._receives[key]
        except KeyError:
            pass
        change = self._change(selection or self.select(self._pending().nonzero()[0]), State.IDLE)
        return self._remember(self._receives, key, change)

    def receive(self, change: Change, ended: bytes) -> None:
        """`ended` marks the envs that now wait for the caller to reset them."""
        after: Any = change.after
        if ended:
            after = bytearray(after)
            for env in itertools.compress(change.selection.env_ids, ended):
                after[env] = State.ENDED
        self._all = after

    # Looking at many envs

    def as_they_stand(self, selection: Selection) -> Change:
        """No change, for a look at these envs' latest rows."""
        return Change(selection, self._table()[_SLOT, selection.index], bytes(self._all), self._count)

    def received_rows(self, selection: Selection) -> Index:
        """The rows that the caller has last seen."""
        key = bytes(self._all), selection
        if key not in self._seen:
            slots = self._table()[_SLOT] ^ self._pending()
            self._remember(
                self._seen, key, Change(selection, slots[selection.index], key[0], self._count).rows
            )
        return self._seen[key]

    def _pending(self) -> np.ndarray:
        return np.frombuffer(self._all[: self._count].translate(_IS_PENDING), bool)

    def count_pending(self) -> int:
        return self._all[: self._count].translate(_IS_PENDING).count(1)

    def all_finished(self) -> bool:
        return self._queues.commits.tobytes() == self._queues.commands.tobytes()

    def have_finished(self, selection: Selection) -> Callable[[], bool]:
        if selection.count == self._count:
            return self.all_finished
        return lambda: 0 not in self.finished()[selection.index].tobytes()

    def finished(self) -> np.ndarray:
        """For each env, whether it is not running."""
        return self._queues.commits == self._queues.commands

    def count_running(self, among: Index = slice(None)) -> int:
        return (self._queues.commits != self._queues.commands)[among].tobytes().count(1)

    def oldest_finished(self, count: int, among: Index) -> np.ndarray:
        """Their places among those envs."""
        times = np.where(self.finished() & self._pending(), self._queues.finished, np.inf)
        return times[among].argsort(kind="stable")[:count]

    def all_built(self) -> bool:
        return bool(self._table()[_INSTANCE].max() <= int(Instance.FRESH))

    # One env. What changes it runs behind the shield.

    def _set(self, part: int, env: int, value: int) -> None:
        if isinstance(self._all, bytes):
            self._all = bytearray(self._all)
        self._all[part * self._count + env] = value

    def state(self, env: int) -> State:
        return _STATES[self._all[env]]

    def instance(self, env: int) -> Instance:
        return _INSTANCES[self._all[self._count + env]]

    def _slot(self, env: int) -> int:
        return self._all[_SLOT * self._count + env]

    def move(self, env: int, state: State) -> None:
        old = self.state(env)
        assert state is old or state in TRANSITIONS[old], f"env {env}: from {old.name} to {state.name}"
        self._set(_STATE, env, state)

    def move_instance(self, env: int, new: Instance) -> None:
        old = self.instance(env)
        assert new is old or new in INSTANCE_TRANSITIONS[old], f"env {env}: from {old.name} to {new.name}"
        self._set(_INSTANCE, env, new)

    def is_pending(self, env: int) -> bool:
        return bool(_IS_PENDING[self._all[env]])

    def command(self, env: int) -> int:
        return self._queues.commands.item(env) & ~MOVED

    def is_running(self, env: int) -> bool:
        return self._queues.commits.item(env) != self._queues.commands.item(env)

    def is_with_worker(self, env: int) -> bool:
        return self.is_running(env) and self.state(env) is not State.QUEUED

    def has_last_step(self, env: int) -> bool:
        """Whether its step got as far as the end of an episode, but not through the autoreset."""
        return self._queues.commits.item(env) == self.command(env) + LAST_STEP

    def row(self, env: int) -> int:
        return self._slot(env) * self._count + env

    def last_good_row(self, env: int) -> int:
        """Of an env that is pending."""
        return (1 - self._slot(env)) * self._count + env

    def queue_reset(self, env: int) -> None:
        if not self.is_pending(env):
            self._set(_SLOT, env, 1 - self._slot(env))
        self.move(env, State.QUEUED)
        self._queues.sequence += 1
        self._queues.commands[env] = (self._queues.sequence << SEQUENCE_SHIFT) + BY_MESSAGE + self._slot(env)

    def commit(self, env_ids: Sequence[int], when: float) -> None:
        """Steps, for a worker that has completed them by message."""
        index = index_of(env_ids)
        self._queues.finished[index], self._queues.commits[index] = when, self._queues.commands[index]

    def commit_last_step(self, env: int) -> None:
        self._queues.commits[env] = self.command(env) + LAST_STEP

    def finish(self, env: int, when: float) -> None:
        self.move(env, State.READY)
        self._queues.finished[env], self._queues.commits[env] = when, self.command(env)

    def set_moved(self, env: int, moved: bool) -> None:
        """A moved env does not count as finished, whatever its worker commits."""
        self._queues.commands[env] = self.command(env) + (MOVED if moved else 0)

    def withdraw(self, env: int) -> None:
        """Forget any work of this env's, and keep it out of use until the caller resets it."""
        if self.is_pending(env):
            self._set(_SLOT, env, 1 - self._slot(env))
            self._queues.commands[env] = self._queues.commits[env] = 0
        self.move(env, State.UNRESET)
        if self.instance(env) is Instance.DOWN:
            self.move_instance(env, Instance.ABANDONED)

    def withdraw_all(self) -> None:
        for env in range(self._count):
            self.withdraw(env)
