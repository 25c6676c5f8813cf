"""Every message between the trainer, its workers and its supervisors."""

from __future__ import annotations

import enum
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

from gymnasium.vector import AutoresetMode

from vecenv.data.buffers import Columns
from vecenv.data.factories import EnvFactory
from vecenv.data.inherited_state import InheritedState
from vecenv.data.pickling import Pickled
from vecenv.data.policies import PackedPolicy
from vecenv.data.recordings import Recording
from vecenv.data.snapshots import SavedState, Snapshot
from vecenv.options import Timeouts


class Phase(enum.IntEnum):
    """What a worker, or one of its envs, is doing."""

    IDLE = 0
    BUILD = 1
    FIRST_RESET = 2
    RESET = 3
    STEP = 4
    CALL = 5
    CLOSE = 6
    RESTORE = 7  # the end of a build, in which the env gets its kept state
    LOAD_POLICY = 8  # for the first time in its process, which may import torch
    POLICY = 9


POLICY_PHASES = Phase.LOAD_POLICY, Phase.POLICY


class Progress(NamedTuple):
    """What an env has finished since it was built."""

    steps: int
    episodes: int


# Trainer to worker. `shared` is filled in by a connection that can share memory.


class InOrder(NamedTuple):
    """Around every message to a worker: its place among the commands in shared memory."""

    sequence: int
    message: Any


class Setup(NamedTuple):
    """What holds for all of a worker's life."""

    num_envs: int
    num_workers: int
    same_step: bool
    mode: AutoresetMode | None  # as it was given to `make`
    agents: Pickled | None  # make_multi_agent's own options; None for make
    adapter: Pickled | None  # for single-agent envs, in place of the usual one
    batched: bool  # one env object has all of the worker's envs, and the first stands for them in messages
    fatal: Pickled
    raw_finals: bool  # final observations are wanted just as the env gave them
    inherited: InheritedState | None
    recycle_episodes: int | None
    keep_attrs: tuple[str, ...]
    keep_state: bool
    log_dir: str | None
    run: str
    timeouts: Timeouts
    chose_workers: bool  # the pool has, and not the caller
    replay: bool
    raises: bool = False  # an env's exception is not reported, but raised
    worker: int = 0  # its place in the queues
    sources: dict[str, tuple[str, bytes]] = {}
    shared: Any = None  # the queues


class Configure(NamedTuple):
    """What may change in a worker's life. Of `options` and `sources`, a message has only what is new."""

    env_ids: range = range(0)  # it hosts these, and closes any others
    core: int | None = None  # which to keep to, if the workers fill all of the machine's cores
    generation: int = 0  # of the buffers
    columns: Columns = {}
    formats: tuple[tuple[str, ...], ...] = ()  # the action columns that each format number stands for
    evaluating: bool = False  # then the trainer orders every reset, and one with a seed begins a whole game
    may_move: bool = False  # its envs may yet go to other workers, which must then repeat their resets
    options: dict[int, Pickled | None] = {}  # for the envs' resets
    sources: dict[str, tuple[str, bytes]] = {}
    shared: Any = None  # the buffers, if the generation is new


UNCONFIGURED = Configure()


class BuildRequest(NamedTuple):
    """All that it takes to build one instance of an env."""

    factory: EnvFactory
    ctx_seed: int
    first_seed: int | None  # for its first reset, if that brings none
    restarts: int
    replaces: bool  # an earlier instance has played
    kept: SavedState
    appends: bool  # to the files of its Monitors
    task_kwargs: Pickled | None = None  # on top of the factory's


class Prepare(NamedTuple):
    """To a spare: build an env and reset it. The next `Build` gets that env."""

    env: int
    request: BuildRequest


class Build(NamedTuple):
    """Build these envs, in place of any instances that they have."""

    requests: dict[int, BuildRequest]
    probe: bool  # stop after an env that needs a worker of its own


class Reset(NamedTuple):
    """Reset these envs, and write their first rows."""

    env_ids: list[int]
    commands: list[int]
    requests: list[tuple[int | None, Pickled | None]]  # seed and options
    probe: bool


class Step(NamedTuple):
    """A step whose actions come along."""

    env_ids: list[int]
    commands: list[int]
    actions: list[Any]  # for each column: its rows as bytes, or a list of pickles
    sent_at: float
    spin: float
    probe: bool  # the first env to get one is timed, and if it waits the others are not stepped


def part_of(message: Any, start: int, stop: int) -> Any:
    """A `Reset` or a `Step`, for the envs at these places among its own."""
    part = message._replace(env_ids=message.env_ids[start:stop], commands=message.commands[start:stop])
    if isinstance(message, Reset):
        return part._replace(requests=message.requests[start:stop], probe=False)
    sizes = [len(column) // len(message.env_ids) for column in message.actions]
    return part._replace(
        actions=[rows[start * size : stop * size] for rows, size in zip(message.actions, sizes)]
    )


class Act(NamedTuple):
    """A command of many steps, whose actions come from a policy or from a chunk.

    One for a task ends with the episode, or after a while. Any other is for all of a worker's envs, and any later
    message ends it early.
    """

    env_ids: range
    is_for_task: bool
    number: int  # which marks its frames
    step: int  # of the rollout, at which they stand
    steps: int  # with none, the policy only decides, and the trainer sends that step
    slot: int
    seed: int  # of the policy's stream at step 0
    policy: PackedPolicy | Pickled | None  # `None` if the worker has it
    needs_torch: bool
    decider: Pickled  # what makes one
    # The rows that they have last delivered, which a new instance lacks.
    rows: list[int]
    data: bytes
    payloads: dict[int, bytes]
    objects: list[dict[str, Any]]  # of each row
    signatures: dict[int, bytes]
    same_step: bool
    direct: dict[
        int, int
    ]  # the parts of a row that go straight into the table's file, each with its offset there
    sent_at: float
    files: int  # descriptors that come along: the tape's, and the table's
    shared: Any = None


class Halt(NamedTuple):
    """Only ends an `Act`."""


class Replay(NamedTuple):
    """Have a new instance play this log. The trainer has its rows, so they are checked and not committed."""

    env: int
    recording: Recording
    timeout: float | None
    row: int | None = None  # where the trainer wants the last one, if it does
    weighs: bool = False  # the worker was too large, and this env may be why
    probe: bool = False
    carried: frozenset[str] = frozenset()  # the keys of the start's carried attributes that are restored
    is_strict: bool = True  # it stops at the first difference


class Call(NamedTuple):
    """Have these envs' adapters answer, with their method `verb`."""

    verb: str
    name: str
    arguments: dict[int, Pickled]
    after: int  # the sequence number of the latest command before it


class Retire(NamedTuple):
    """Stop between two episodes, to be replaced."""

    reason: str


class Close(NamedTuple):
    """Close every env, and exit."""


# Worker to trainer.


class Hello(NamedTuple):
    """The first word over ZeroMQ. Nothing can be sent to a peer before it."""


class Described(NamedTuple):
    """An env's pickled `Description`, at its build and whenever that changes."""

    env: int
    description: bytes


class InfoKind(NamedTuple):
    """What a number in the rows that follow stands for."""

    number: int
    signature: bytes


class Fault(NamedTuple):
    """An exception of an env's."""

    env: int
    phase: Phase
    kind: str  # "exception", "fatal", "data", "unusable", "relaunched", "exited", "timeout" or "rebuild"
    summary: str
    traceback: str
    progress: Progress
    module: str  # of the exception's class
    error_class: Pickled | None
    error: Pickled | None
    exit_code: int | None  # of its simulator, if that has "exited"


class Built(NamedTuple):
    """The answer to `Build`."""

    env_ids: list[int]  # those that were tried
    faults: list[Fault]
    needs_own_worker: bool


class Prepared(NamedTuple):
    """The answer to `Prepare`."""

    faults: list[Fault]
    read_index: bool  # of its `ctx`


class Sources(NamedTuple):
    """The code that a worker's envs have loaded."""

    frozen: dict[str, tuple[str, bytes]]  # by path: the name and source of a module of the user's
    installed: Sequence[str] = ()  # paths of the envs' other classes


class Snapshots(NamedTuple):
    """Kept state, by env."""

    parts: dict[int, Snapshot]
    problems: dict[str, str]  # the error, by what could not be done


class Retiring(NamedTuple):
    """A worker has stopped to be recycled, and now ignores all but `Close`."""

    reason: str
    progress: Progress


class Completion(NamedTuple):
    """In place of a commit, for a reset and for any step that needs the trainer's attention."""

    env_ids: Sequence[int] = ()
    is_reset: bool = False
    faults: Sequence[Fault] = ()
    proven: Sequence[int] = ()  # envs that took their first good step since a failure
    paused: Sequence[int] = ()  # envs that have ended, and leave their autoreset for the trainer to order
    finished: float = 0.0  # when a step did
    seconds: float = 0.0  # for each env; zero if none took a real step
    needs_own_worker: bool = False
    idle_size: int | None = None  # as in `Timed`, if that is only because its reset has waited
    retiring: Retiring | None = None
    # What the worker could not write where the trainer reads.
    payloads: dict[int, bytes] = {}
    rows: Sequence[int] = ()
    data: bytes | None = None
    generation: int = 0  # of the buffers whose columns `data` has
    columns: Columns | None = None  # in place of those, if it has outgrown them


class Timed(NamedTuple):
    """What a probe has shown of a worker's first steps."""

    env_ids: list[int]  # that took them
    idle_size: int | None  # if it mostly waited: the bytes that a worker with one env takes


class Taped(NamedTuple):
    """The answer to `Act`, ahead of its last step's completion. `data` is more of a tape that is in no file."""

    env: int  # the command's first
    data: bytes
    is_last: bool
    fault: Fault | None  # the policy's


class Returned(NamedTuple):
    """The answer to `Call`."""

    results: dict[int, Pickled]
    faults: list[Fault]
    changed: bool  # a method ran, whose effects a rebuilt env may lack
    unkept: list[int]  # the envs in which it has changed something that is not plain
    effects: dict[
        int, Snapshot | None
    ]  # by env, the parts that it has changed; `None` if a replay would lack more
    after: int  # as in the call


class Replayed(NamedTuple):
    """The answer to `Replay`."""

    env: int
    problem: str | None  # what the replay did, if it was of no use
    is_unlike: bool  # the env's own results were the problem
    has_grown: bool  # by a large part of the worker's size
    steps: int  # of its last episode
    lacks: set[str]  # the keys of further carried attributes, which another instance must be given
    row: Completion | None
    needs_own_worker: bool


# Trainer to supervisor. A launch is one life of one worker.


class Launch(NamedTuple):
    """Start a worker's process."""

    launch: int
    worker: int
    env_ids: range  # none for a spare
    env_vars: dict[str, str]
    address: Any  # where to reach the trainer over ZeroMQ; None if a socket comes along


class Assigned(NamedTuple):
    """A launch now has these envs."""

    launch: int
    worker: int
    env_ids: range


class Ping(NamedTuple):
    """Asks for a `Pong`."""

    awaited: list[int]  # launches that owe the trainer a reply


class Survey(NamedTuple):
    """Asks for the memory of these launches, as a `Surveyed`."""

    launches: list[int]


class Settle(NamedTuple):
    """The launch is through its first reset: growth counts from here."""

    launch: int


class Rebuilt(NamedTuple):
    """An env was replaced within its worker, which has ended the old one's processes."""

    launch: int


class Inspect(NamedTuple):
    """Asks what a worker has printed, and whether a child of its has died, as an `Inspected`."""

    launch: int
    wait: bool  # give a dying simulator time to finish dying


class Store(NamedTuple):
    """Keep a policy's weights for this machine's workers, in place of the last. Asks for a `Stored`."""

    data: bytes


class Publish(NamedTuple):
    """An event, for `vecenv top`."""

    event: dict[str, Any]


class Stop(NamedTuple):
    """End every worker, and then exit."""

    grace: float | None
    busy_timeout: float | None  # for workers that are still busy with an earlier call


# Supervisor to trainer.


class Pong(NamedTuple):
    """The supervisor is alive."""


class Gone(NamedTuple):
    """From a remote node: its supervisor has ended, and the machine is still there."""


class Started(NamedTuple):
    """A launch has its process."""

    launch: int
    pid: int


class Exited(NamedTuple):
    """A launch has ended, with all its processes. The texts are fit for a terminal."""

    launch: int
    kind: str
    reason: str
    exit_code: int | None = None
    stack: str | None = None
    log_tail: str = ""
    phase: int = Phase.IDLE
    env: int | None = None
    progress: Progress | None = None
    stalled: float = 0.0  # seconds in its last call


class Usage(NamedTuple):
    """Memory, for the run's record."""

    memory: dict[int, tuple[int, int | None]]  # by launch: its size now, and after its first reset


class OverSoftLimit(NamedTuple):
    """A worker should be recycled."""

    launch: int
    reason: str


class Shortage(NamedTuple):
    """The pool as a whole has run out of memory."""

    message: str
    fits: int


class Warned(NamedTuple):
    """A warning for the user, from a supervisor or a worker."""

    message: str
    subject: str | None = None  # from a worker, the pool passes on one for each


class Surveyed(NamedTuple):
    """The answer to `Survey`. Sizes are by launch."""

    memory: dict[int, int]
    own: dict[int, int]  # less the files that further workers would share
    available: int
    under_limit: int | None  # what is left of total_limit
    keep_free: int = 0
    per_env: int | None = None


class Inspected(NamedTuple):
    """The answer to `Inspect` and to `Settle`."""

    log_tail: str = ""
    dead_child: str | None = None


class Stored(NamedTuple):
    """The answer to `Store`."""

    path: str


_KINDS: list[Any] = [
    kind for kind in list(globals().values()) if isinstance(kind, type) and issubclass(kind, tuple)
]
_NUMBERS = {kind: number for number, kind in enumerate(_KINDS)}


def _plain(message: Any) -> tuple[Any, ...]:
    """Pickling a class by name would cost more than all the rest."""
    fields = (message.sequence, _plain(message.message)) if type(message) is InOrder else message[:]
    return _NUMBERS[type(message)], fields


def _typed(number: int, fields: tuple[Any, ...]) -> Any:
    kind = _KINDS[number]
    return InOrder(fields[0], _typed(*fields[1])) if kind is InOrder else kind._make(fields)


def encode(message: Any) -> bytes:
    return pickle.dumps(_plain(message), pickle.HIGHEST_PROTOCOL)


def decode(data: Any) -> Any:
    return _typed(*pickle.loads(data))
