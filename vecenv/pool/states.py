"""Each env's state, and the only code that changes it.

`State` is where an env stands in the caller's cycle of sending and receiving. `Instance` is the life
of the env object in its worker. They are apart because a result outlives the instance that gave it.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence

import numpy as np

from vecenv.data.buffers import FINAL, Index, index_of
from vecenv.transport.queues import BY_MESSAGE, LAST_STEP, MOVED, SEQUENCE_SHIFT, SLOT_MASK, Queues


class State(enum.IntEnum):
    IDLE = 0  # in an episode, with its last result received
    ENDED = 1  # likewise, but the episode is over and no reset has followed
    UNRESET = 2  # the caller must reset it
    STEPPING = 3  # its worker has a step, and commits it with no word to the handler
    QUEUED = 4  # it owes a reset, which waits for a rebuild or for admission
    RESETTING = 5  # its worker has that reset
    READY = 6  # the handler has its result
    HELD = 7  # a partial reset has waited for its result: the next send drops it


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
    State.STEPPING: {State.IDLE, State.ENDED, State.READY, State.QUEUED, State.HELD, State.UNRESET},
    State.QUEUED: {State.RESETTING, State.UNRESET},
    State.RESETTING: {State.READY, State.QUEUED, State.UNRESET},
    State.READY: {State.IDLE, State.ENDED, State.HELD, State.UNRESET},
    State.HELD: {State.IDLE, State.ENDED, State.UNRESET},
}
INSTANCE_TRANSITIONS: dict[Instance, set[Instance]] = {
    Instance.DOWN: {Instance.BUILDING, Instance.ABANDONED},
    Instance.BUILDING: {Instance.FRESH, Instance.DOWN},
    Instance.FRESH: {Instance.LIVE, Instance.DOWN},
    Instance.LIVE: {Instance.FRESH, Instance.DOWN},
    Instance.ABANDONED: {Instance.DOWN},
}

# As plain ints and byte tables, for the steps that handle many envs at once.
_IDLE, _ENDED, _STEPPING, _HELD = map(int, (State.IDLE, State.ENDED, State.STEPPING, State.HELD))
_IS_PENDING = bytes(state >= State.STEPPING for state in range(256))
_STATES, _INSTANCES = list(State), list(Instance)
_MOST_SELECTIONS = 512


class Selection:
    """Some envs in some order, with what it takes to index arrays by them."""

    def __init__(self, env_ids: Sequence[int], num_envs: int) -> None:
        self.env_ids = list(env_ids)
        self.count = len(env_ids)
        self.array = np.array(env_ids, np.int64)
        self.index = index_of(env_ids)
        self.final_rows = self.array + FINAL * num_envs
        self.zeros = bytes(self.count)
        # For the usual case, in which all are in one slot: that slot, and their rows in it.
        self.slots: dict[bytes, tuple[int, Index]] = {
            self.zeros: (0, self.index),
            b"\1" * self.count: (1, index_of([num_envs + env for env in env_ids])),
        }


class EnvStates:
    """An env is pending from a send or reset until its result is received.

    Its command names the slot that it writes while pending, and so afterwards its last good one.
    The methods that take a `Selection` run in the caller's thread, and each commits in one statement.
    """

    def __init__(self, queues: Queues, steps_after_end: bool) -> None:
        self._queues, self._count = queues, queues.num_envs
        self._bytes = bytearray([State.UNRESET]) * self._count
        self._array = np.frombuffer(self._bytes, np.uint8)
        self._instances = bytearray([Instance.DOWN]) * self._count
        self._instance_array = np.frombuffer(self._instances, np.uint8)
        self._steppable = bytes([State.IDLE, State.ENDED] if steps_after_end else [State.IDLE])
        self._selections: dict[bytes, Selection] = {}
        self.everyone = Selection(range(self._count), self._count)

    # Many envs at once

    def known_selection(self, env_ids: np.ndarray) -> Selection | None:
        return self._selections.get(env_ids.tobytes())

    def select(self, env_ids: np.ndarray) -> Selection:
        """`env_ids` are int64, in range, and all different."""
        selection = self.known_selection(env_ids)
        if selection is None:
            if len(self._selections) >= _MOST_SELECTIONS:
                self._selections.clear()
            selection = self._selections[env_ids.tobytes()] = Selection(env_ids.tolist(), self._count)
        return selection

    def can_step(self, selection: Selection) -> bool:
        """Whether workers can step these envs with nothing to sort out first."""
        if self._array[selection.index].tobytes().strip(self._steppable) or _HELD in self._bytes:
            return False
        return self._instances == self.everyone.zeros or not self._instance_array[selection.index].any()

    def begin_steps(self, selection: Selection, command: int) -> None:
        """Give each env `command`, with the slot that is not its last good one."""
        queues, index = self._queues, selection.index
        slots = queues.slots[index]
        shared = selection.slots.get(slots.tobytes())
        commands = command + 1 - (shared[0] if shared else slots.astype(np.int64))
        queues.commands[index], self._array[index] = commands, _STEPPING

    def pending(self) -> Selection:
        mask = self._bytes.translate(_IS_PENDING)
        if 0 not in mask:
            return self.everyone
        return self.select(np.frombuffer(mask, bool).nonzero()[0].astype(np.int64))

    def count_pending(self) -> int:
        return self._bytes.translate(_IS_PENDING).count(1)

    def all_finished(self) -> bool:
        return self._queues.commits.tobytes() == self._queues.commands.tobytes()

    def count_running(self) -> int:
        return int(np.count_nonzero(self._queues.commits != self._queues.commands))

    def running(self) -> Selection:
        return self.select((self._queues.commits != self._queues.commands).nonzero()[0].astype(np.int64))

    def all_built(self) -> bool:
        return max(self._instances) <= Instance.FRESH

    def oldest_finished(self, count: int) -> Selection:
        queues = self._queues
        finished = queues.commits == queues.commands
        finished &= np.frombuffer(self._bytes.translate(_IS_PENDING), bool)
        env_ids = finished.nonzero()[0]
        return self.select(env_ids[queues.finished[env_ids].argsort(kind="stable")[:count]].astype(np.int64))

    def rows(self, selection: Selection) -> Index:
        """The rows that these envs' latest commands name."""
        slots = self._queues.slots[selection.index]
        shared = selection.slots.get(slots.tobytes())
        return shared[1] if shared else slots.astype(np.int64) * self._count + selection.array

    def received_rows(self) -> np.ndarray:
        """Each env's row that the caller has last seen."""
        unseen = (self._array >= _STEPPING) & (self._array != _HELD)
        return (self._queues.slots ^ unseen).astype(np.int64) * self._count + self.everyone.array

    def deliver(self, selection: Selection, ended: np.ndarray | None) -> None:
        """The caller has these envs' results. `ended` marks those that now wait for a reset."""
        self._array[selection.index] = _IDLE if ended is None else ended.view(np.uint8) * _ENDED

    # One env

    def state(self, env: int) -> State:
        return _STATES[self._bytes[env]]

    def instance(self, env: int) -> Instance:
        return _INSTANCES[self._instances[env]]

    def those_in(self, state: State) -> list[int]:
        return np.flatnonzero(self._array == state).tolist()

    def move(self, env: int, state: State) -> None:
        old = self.state(env)
        assert state is old or state in TRANSITIONS[old], f"env {env}: from {old.name} to {state.name}"
        self._bytes[env] = state

    def move_instance(self, env: int, instance: Instance) -> None:
        old = self.instance(env)
        assert instance is old or instance in INSTANCE_TRANSITIONS[old], (
            f"env {env}: {old.name}, {instance.name}"
        )
        self._instances[env] = instance

    def is_pending(self, env: int) -> bool:
        return self._bytes[env] >= _STEPPING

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
        return (self.command(env) & SLOT_MASK) * self._count + env

    def last_good_row(self, env: int) -> int:
        """Of an env that is pending."""
        return (1 - (self.command(env) & SLOT_MASK)) * self._count + env

    def queue_reset(self, env: int, sequence: int) -> None:
        slot = self.command(env) & SLOT_MASK
        if not self.is_pending(env):
            slot = 1 - slot
        self.move(env, State.QUEUED)
        self._queues.commands[env] = (sequence << SEQUENCE_SHIFT) + BY_MESSAGE + slot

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
            self._queues.commands[env] = self._queues.commits[env] = self.command(env) ^ 1
        self.move(env, State.UNRESET)
        if self.instance(env) is Instance.DOWN:
            self.move_instance(env, Instance.ABANDONED)
