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

from vecenv.data.buffers import FINAL, Index, index_of
from vecenv.transport.queues import (
    BY_MESSAGE,
    FORMAT_SHIFT,
    LAST_STEP,
    LATEST,
    ORDERED_RESET,
    REORDERS,
    SENT_AT,
    SEQUENCE_SHIFT,
    UNPLAYED,
    Queues,
    fence,
    format_of,
)

Value = TypeVar("Value")


class State(enum.IntEnum):
    """Where an env stands in the caller's cycle."""

    IDLE = 0  # its last result has been received, and it can step
    ENDED = 1  # likewise, but its episode is over and autoreset is disabled
    UNRESET = 2  # the caller must reset it
    STEPPING = 3  # it was sent a step, which has finished once its commit equals its command
    QUEUED = 4  # it owes a reset, which waits for a rebuild or for admission
    RESETTING = 5  # its worker has that reset
    READY = 6  # it has the result of a reset, a crash row or a skipped row


class Instance(enum.IntEnum):
    """The life of an env object in its worker. The first two can be asked."""

    LIVE = 0
    FRESH = 1  # built, but it must be reset before it can step
    REPLAYING = 2  # built, and it has yet to catch up with its episode
    BUILDING = 3
    DOWN = 4  # to be built
    ABANDONED = 5  # not to be built until the caller resets it


TRANSITIONS: dict[State, set[State]] = {
    State.UNRESET: {State.QUEUED},
    State.IDLE: {State.STEPPING, State.QUEUED, State.UNRESET},
    State.ENDED: {State.STEPPING, State.QUEUED, State.UNRESET},
    State.STEPPING: {State.IDLE, State.ENDED, State.READY, State.QUEUED, State.UNRESET},
    State.QUEUED: {State.RESETTING, State.STEPPING, State.UNRESET},
    State.RESETTING: {State.READY, State.QUEUED, State.UNRESET},
    State.READY: {State.IDLE, State.ENDED, State.UNRESET},
}
INSTANCE_TRANSITIONS: dict[Instance, set[Instance]] = {
    Instance.DOWN: {Instance.BUILDING, Instance.ABANDONED},
    Instance.BUILDING: {Instance.FRESH, Instance.REPLAYING, Instance.DOWN},
    Instance.REPLAYING: {Instance.LIVE, Instance.DOWN},
    Instance.FRESH: {Instance.LIVE, Instance.DOWN},
    Instance.LIVE: {Instance.FRESH, Instance.DOWN},
    Instance.ABANDONED: {Instance.DOWN},
}

_IS_PENDING = bytes(state >= State.STEPPING for state in range(256))  # for `bytes.translate`
_SOURCES = {new: bytes(old for old in State if new in TRANSITIONS[old]) for new in State}
_STATE, _INSTANCE, _SLOT = range(3)
_CACHE_BYTES = 1 << 20
MOST_PARTS = 16


class Selection:
    """Some envs in some order, with what it takes to index arrays by them."""

    def __init__(self, env_ids: np.ndarray) -> None:
        self.array = env_ids
        self.count = len(env_ids)
        self.index = index_of(env_ids)
        self.env_ids: list[int] = env_ids.tolist()
        self.mask = 0  # for `EnvStates`: their bytes among all states, as a number


# Puts a batch of actions for some envs in the action columns, and names those.
ActionWriter = Callable[[Any, dict[str, np.ndarray], Selection], tuple[str, ...]]


class StateChange:
    """A send or a receive, worked out but not yet made."""

    def __init__(self, selection: Selection, slots: np.ndarray, num_envs: int) -> None:
        self.selection = selection
        self.after = b""  # all states once it is made, from those at which it was last planned
        self.batch: Any = None  # kept here by whoever reads its rows
        self.taps: Any = None  # and by the journal
        # The slots that its envs write or have written, and their rows there.
        self.slots: int | np.ndarray
        self.rows: Index
        each = slots.tobytes()
        index = selection.index
        all_alike = each and each == each[:1] * len(each)
        self.slots = each[0] if all_alike else slots.astype(np.int64)
        if isinstance(self.slots, int) and isinstance(index, slice):
            self.rows = slice(self.slots * num_envs + index.start, self.slots * num_envs + index.stop)
        else:
            self.rows = self.slots * num_envs + selection.array


class EnvStates:
    """An env is pending from a send or reset until its result is received.

    Its slot is the one that it writes while pending, and so afterwards its last good one.

    Sends and receives run in the caller's thread, so each is made in one statement, which no interrupt
    can split. A training loop meets the same few states again and again, so their changes are cached. Envs that go at
    their own pace seldom all repeat theirs, so a change is also found by the states of its own envs.
    """

    def __init__(self, queues: Queues) -> None:
        self._queues = queues
        self._count = count = queues.num_envs
        # A byte for each env's state, then for each instance, then for each slot.
        self._all = memoryview(bytearray([State.UNRESET] * count + [Instance.DOWN] * count + [0] * count))
        self._table = np.frombuffer(self._all, np.uint8).reshape(3, count)
        self._key = b""  # the same bytes with their hash, or nothing after a change to single envs
        self.of_env = self._all[:count]  # others only read these two
        self.instances = self._all[count : 2 * count]
        self._slots = self._all[2 * count :]
        self._selections: dict[bytes, Selection] = {}
        # Each with all states after it.
        self._sends: dict[tuple[bytes, Selection], tuple[StateChange, bytes]] = {}
        self._receives: dict[tuple[bytes, Selection | None], tuple[StateChange, bytes]] = {}
        # Each with the bits that it flips.
        self._changes: dict[tuple[Selection, State, int], tuple[StateChange, int]] = {}
        self._not_slots = (1 << 8 * 2 * count) - 1
        self._most_cached = max(4, min(2048, _CACHE_BYTES // count))
        self.everyone = self.select(np.arange(count))

    def _remember(self, cache: dict[Any, Any], key: Any, value: Value) -> Value:
        if len(cache) >= self._most_cached:
            cache.clear()
        cache[key] = value
        return value

    def forget_batches(self) -> None:
        self._receives.clear()
        self._changes.clear()

    def known_selection(self, env_ids: np.ndarray) -> Selection | None:
        return self._selections.get(env_ids.tobytes())

    def select(self, env_ids: Sequence[int] | np.ndarray) -> Selection:
        """`env_ids` are in range, and all different."""
        key = np.asarray(env_ids, np.int64).tobytes()
        known = self._selections.get(key)
        return known or self._remember(self._selections, key, Selection(np.frombuffer(key, np.int64)))

    # Sending and receiving

    def _own_states(self, selection: Selection) -> tuple[int, int]:
        """All states as a number, and that with the bytes of these envs alone."""
        if not selection.mask:
            mask = np.zeros_like(self._table)
            mask[:, selection.index] = 0xFF
            selection.mask = int.from_bytes(mask.tobytes(), "little")
        states = int.from_bytes(self._all, "little")
        return states, states & selection.mask

    def _change(self, selection: Selection, state: State) -> StateChange:
        states, own = self._own_states(selection)
        key = selection, state, own
        change, flips = self._changes.get(key) or self._remember(
            self._changes, key, self._work_out(selection, state)
        )
        change.after = (states ^ flips).to_bytes(len(self._all), "little")
        return change

    def _work_out(self, selection: Selection, state: State) -> tuple[StateChange, int]:
        after = self._table.copy()
        index = selection.index
        states = after[_STATE]
        slots = after[_SLOT]
        barred = states[index].tobytes().translate(None, _SOURCES[state])
        assert not barred, f"from {State(barred[0]).name} to {state.name}"
        states[index] = int(state)
        own = slots[index]
        if state is State.STEPPING:
            slots[index] = own = own ^ 1
        return StateChange(selection, own, self._count), int.from_bytes(
            (after ^ self._table).tobytes(), "little"
        )

    def plan_send(self, selection: Selection) -> StateChange:
        return self._change(selection, State.STEPPING)

    def plan_plain_send(self, selection: Selection) -> StateChange | None:
        """`None` unless these envs are idle and live."""
        key = self._key or bytes(self._all), selection
        known = self._sends.get(key)
        if known is not None:
            change = known[0]
            change.after = known[1]
            return change
        if self._own_states(selection)[1] & self._not_slots:
            return None
        change = self.plan_send(selection)
        self._remember(self._sends, key, (change, change.after))
        return change

    def send(self, change: StateChange, bits: int, now: float, parts: np.ndarray | None = None) -> None:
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
        queues.commands[change.selection.index], self._all[:], self._key = command, change.after, change.after
        if REORDERS:
            fence()
        queues.latest[LATEST] = sequence

    def plan_receive(self, selection: Selection | None) -> StateChange:
        """Of these envs, or of all that are pending."""
        key = self._key or bytes(self._all), selection
        known = self._receives.get(key)
        if known is not None:
            change = known[0]
            change.after = known[1]
            return change
        change = self._change(selection or self.select(self._pending().nonzero()[0]), State.IDLE)
        self._remember(self._receives, key, (change, change.after))
        return change

    def receive(self, change: StateChange, ended: bytes) -> None:
        """`ended` marks the envs that now wait for the caller to reset them."""
        after = change.after
        if ended:
            marked = bytearray(after)
            for env in itertools.compress(change.selection.env_ids, ended):
                marked[env] = State.ENDED
            after = bytes(marked)
        self._all[:], self._key = after, after

    # Looking at many envs

    def as_they_stand(self, selection: Selection) -> StateChange:
        """No change, for a look at these envs' latest rows."""
        return StateChange(selection, self._table[_SLOT, selection.index], self._count)

    def received_rows(self, selection: Selection) -> Index:
        """The rows that the caller has last seen."""
        slots = self._table[_SLOT] ^ self._pending()
        return StateChange(selection, slots[selection.index], self._count).rows

    def _pending(self) -> np.ndarray:
        return np.frombuffer(bytes(self.of_env).translate(_IS_PENDING), bool)

    def count_pending(self) -> int:
        return bytes(self.of_env).translate(_IS_PENDING).count(1)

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

    def oldest_finished(self, count: int | None, among: Index) -> np.ndarray:
        """Their places among those envs. With no `count`, all of them."""
        times = np.where(self.finished() & self._pending(), self._queues.finished, np.inf)[among]
        return times.argsort(kind="stable")[: np.isfinite(times).sum() if count is None else count]

    def all_built(self) -> bool:
        return bool(self._table[_INSTANCE].max() <= int(Instance.FRESH))

    # One env

    def is_pending(self, env: int) -> bool:
        return self.of_env[env] >= State.STEPPING

    def is_running(self, env: int) -> bool:
        return self._queues.commits.item(env) != self._queues.commands.item(env)

    def is_with_worker(self, env: int) -> bool:
        return self.is_running(env) and self.of_env[env] != State.QUEUED

    # The rows of one env object. What changes them runs behind the shield.

    def rows_of(self, env_ids: range) -> list[slice]:
        """The rows that pending envs write, their last good ones, and their final ones."""
        slot = self._slots[env_ids.start]
        starts = [one * self._count for one in (slot, 1 - slot, FINAL)]
        return [slice(start + env_ids.start, start + env_ids.stop) for start in starts]

    def align_slots(self, env_ids: range) -> list[int]:
        """Give these envs the slot of the first. Returns those that had the other."""
        slots = self._table[_SLOT, env_ids.start : env_ids.stop]
        others = (np.flatnonzero(slots != slots[0]) + env_ids.start).tolist()
        self._key = b""
        slots[:] = slots[0]
        return others

    def move(self, env_ids: range, new: State) -> None:
        for env in env_ids:
            old = self.of_env[env]
            assert new == old or old in _SOURCES[new], f"env {env}: from {State(old).name} to {new.name}"
        self._key = b""
        self.of_env[env_ids.start : env_ids.stop] = bytes([new]) * len(env_ids)

    def move_instance(self, env_ids: range, new: Instance) -> None:
        old = Instance(self.instances[env_ids.start])
        assert new is old or new in INSTANCE_TRANSITIONS[old], (
            f"env {env_ids.start}: from {old.name} to {new.name}"
        )
        self._key = b""
        self.instances[env_ids.start : env_ids.stop] = bytes([new]) * len(env_ids)

    def queue_reset(self, env_ids: range, number: int | None = ORDERED_RESET) -> None:
        """`number` goes in place of a format. Without one the reset ends a step, whose format stays."""
        queues = self._queues
        index = slice(env_ids.start, env_ids.stop)
        was_pending = self.of_env[env_ids.start] >= State.STEPPING
        self.move(env_ids, State.QUEUED)
        if not was_pending:
            self._table[_SLOT, index] ^= 1
        queues.commands[index] = self._next_command(env_ids.start, number)

    def begin_reset(self, env_ids: range) -> None:
        """One that was queued goes to its worker, and so takes its place after all that has gone there meanwhile."""
        self.move(env_ids, State.RESETTING)
        was_for_replay = format_of(self._queues.commands.item(env_ids.start)) == UNPLAYED
        command = self._next_command(env_ids.start, ORDERED_RESET if was_for_replay else None)
        self._queues.commands[env_ids.start : env_ids.stop] = command

    def _next_command(self, env: int, number: int | None) -> int:
        queues = self._queues
        queues.sequence += 1
        if number is None:
            number = format_of(queues.commands.item(env))
        return (queues.sequence << SEQUENCE_SHIFT) + BY_MESSAGE + (number << FORMAT_SHIFT) + self._slots[env]

    def send_again(self, env_ids: range) -> None:
        """Begin a step that was lost, or whose autoreset was, by message."""
        self.move(env_ids, State.STEPPING)
        self._queues.commands[env_ids.start : env_ids.stop] = self._next_command(env_ids.start, None)

    def commit(self, env_ids: Sequence[int], when: float) -> None:
        """For a worker that has completed a step by message."""
        index = np.array(env_ids, np.int64)
        self._queues.finished[index] = when
        self._queues.commits[index] = self._queues.commands[index]

    def commit_last_steps(self, env_ids: Sequence[int]) -> None:
        """For a worker whose tape has these envs' final rows."""
        index = np.array(env_ids, np.int64)
        self._queues.commits[index] = self._queues.commands[index] + LAST_STEP

    def is_in_autoreset(self, env: int) -> bool:
        """Whether its step got as far as the end of an episode, but no further."""
        return self._queues.commits.item(env) == self._queues.commands.item(env) + LAST_STEP

    def finish(self, env_ids: range, when: float) -> None:
        index = slice(env_ids.start, env_ids.stop)
        self.move(env_ids, State.READY)
        self._queues.finished[index] = when
        self._queues.commits[index] = self._queues.commands[index]

    def withdraw(self, env_ids: range) -> None:
        """Forget any work of these envs', and keep them out of use until the caller resets them."""
        first = env_ids.start
        index = slice(first, env_ids.stop)
        was_pending = self.is_pending(first)
        self.move(env_ids, State.UNRESET)
        if was_pending:
            self._table[_SLOT, index] ^= 1
            self._queues.commands[index] = 0
            self._queues.commits[index] = 0
        if self.instances[first] == Instance.DOWN:
            self.move_instance(env_ids, Instance.ABANDONED)
