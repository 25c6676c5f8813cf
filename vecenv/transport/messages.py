"""Every message between the trainer, its workers and its supervisors."""

from __future__ import annotations

import enum
import pickle
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from gymnasium.vector import AutoresetMode

from vecenv.data.buffers import Columns
from vecenv.data.factories import EnvFactory
from vecenv.data.heritage import Heritage
from vecenv.data.pickling import Pickled
from vecenv.data.snapshots import Kept, Snapshot

# What becomes of an observation that does not fit its space: an error; a cast at any loss, as in Gymnasium; or it
# is passed on as it is. With either of the last two, so are actions and rewards.
Misfits = Literal["refuse", "cast", "pass"]


class Phase(enum.IntEnum):
    IDLE = 0
    BUILD = 1
    FIRST_RESET = 2
    RESET = 3
    STEP = 4
    CALL = 5
    CLOSE = 6
    RESTORE = 7  # the end of a build, in which the env gets its kept state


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
    num_envs: int
    num_workers: int
    worker: int  # its place in the queues
    same_step: bool
    mode: AutoresetMode | None  # as it was given to `make`
    steps_past_end: bool
    agents: Pickled | None  # make_multi_agent's own options; None for make
    batched: bool  # one env object has all of the worker's envs, and the first stands for them in messages
    fatal: Pickled
    raw_finals: bool  # final observations are wanted just as the env gave them
    misfits: Misfits
    heritage: Heritage | None
    recycle_episodes: int | None
    keep_attrs: tuple[str, ...]
    keep_state: bool
    log_dir: str | None
    run: str
    start_timeout: float | None
    sources: dict[str, tuple[str, bytes]]
    chose_workers: bool  # the pool has, and not the caller
    shared: Any = None  # the queues


class Assign(NamedTuple):
    """Host these envs from now on, and close any others."""

    env_ids: range
    core: int | None  # which to keep to, if the workers fill all of the machine's cores
    options: dict[int, Pickled | None]  # for their resets


class Attach(NamedTuple):
    generation: int
    columns: Columns
    shared: Any = None  # the buffers


class Formats(NamedTuple):
    """The action columns that each format number stands for."""

    columns: list[tuple[str, ...]]


class SetOptions(NamedTuple):
    options: dict[int, Pickled | None]


class Evaluating(NamedTuple):
    """While it is, the trainer orders every reset, and one with a seed begins a whole game."""

    under_way: bool


class Order(NamedTuple):
    factory: EnvFactory
    ctx_seed: int
    first_seed: int | None  # for its first reset, if that brings none
    restarts: int
    replaces: bool  # an earlier instance has played
    kept: Kept
    appends: bool  # to the files of its Monitors


class Prepare(NamedTuple):
    """To a spare: build an env and reset it. The next `Build` gets that env."""

    env: int
    order: Order


class Build(NamedTuple):
    orders: dict[int, Order]
    probe: bool  # stop after an env that needs a worker of its own


class Reset(NamedTuple):
    env_ids: list[int]
    commands: list[int]
    requests: list[tuple[int | None, Pickled | None]]  # seed and options
    probe: bool


class Step(NamedTuple):
    """A step that shared memory cannot carry."""

    env_ids: list[int]
    commands: list[int]
    actions: list[Any]  # for each column, its rows as bytes, or a list of pickles
    sent_at: float
    spin: float


class Call(NamedTuple):
    verb: str
    name: str
    arguments: dict[int, Pickled]


class Retire(NamedTuple):
    """Stop between two episodes, to be replaced."""

    reason: str


class Close(NamedTuple):
    pass


# Worker to trainer.


class Hello(NamedTuple):
    """The first word over ZeroMQ. Nothing can be sent to a peer before it."""


class Attached(NamedTuple):
    generation: int


class Described(NamedTuple):
    env: int
    description: bytes


class InfoKind(NamedTuple):
    """What a number in the rows that follow stands for."""

    number: int
    signature: bytes


class Fault(NamedTuple):
    env: int
    phase: Phase
    kind: str  # "exception", "fatal", "data", "unusable", "relaunched", "exited" or "rebuild"
    summary: str
    traceback: str
    progress: Progress
    module: str  # of the exception's class
    error_class: Pickled | None
    error: Pickled | None
    exit_code: int | None  # of its simulator, if that has "exited"


class Built(NamedTuple):
    env_ids: list[int]  # those that were tried
    faults: list[Fault]
    needs_own_worker: bool


class Prepared(NamedTuple):
    faults: list[Fault]
    read_index: bool  # of its `ctx`


class Sources(NamedTuple):
    """In either direction."""

    frozen: dict[str, tuple[str, bytes]]  # by path: the name and source of a module of the user's
    installed: Sequence[str] = ()  # paths of the envs' other classes


class Snapshots(NamedTuple):
    parts: dict[int, Snapshot]
    problems: dict[str, str]  # the error, by what could not be done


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
    retiring: tuple[str, Progress] | None = None  # the reason; the worker now ignores all but `Close`
    # What the worker could not write where the trainer reads.
    payloads: dict[int, bytes] = {}
    rows: Sequence[int] = ()
    data: bytes | None = None
    columns: Columns | None = None  # of `data`, if they are not those of the attached buffers


class Returned(NamedTuple):
    results: dict[int, Pickled]
    faults: list[Fault]
    changed: bool  # a method ran, whose effects a rebuilt env may lack
    unkept: list[int]  # the envs in which it has changed something that is not plain


# Trainer to supervisor. A launch is one life of one worker.


class Launch(NamedTuple):
    launch: int
    worker: int
    env_ids: range  # none for a spare
    env_vars: dict[str, str]
    address: Any  # where to reach the trainer over ZeroMQ; None if a socket comes along


class Assigned(NamedTuple):
    launch: int
    worker: int
    env_ids: range


class Ping(NamedTuple):
    awaited: list[int]  # launches that owe the trainer a reply


class Survey(NamedTuple):
    launches: list[int]


class Settle(NamedTuple):
    """The launch is through its first reset: growth counts from here."""

    launch: int


class Rebuilt(NamedTuple):
    """An env was replaced within its worker, which has ended the old one's processes."""

    launch: int


class Inspect(NamedTuple):
    launch: int
    wait: bool  # give a dying simulator time to finish dying


class Publish(NamedTuple):
    event: dict[str, Any]


class Stop(NamedTuple):
    grace: float | None
    busy_timeout: float | None  # for workers that are still busy with an earlier call


# Supervisor to trainer.


class Pong(NamedTuple):
    pass


class Gone(NamedTuple):
    """From a remote node: its supervisor has ended, and the machine is still there."""


class Started(NamedTuple):
    launch: int
    pid: int


class Exited(NamedTuple):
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
    memory: dict[int, tuple[int, int | None]]  # by launch: its size now, and after its first reset


class OverSoftLimit(NamedTuple):
    launch: int
    reason: str


class Shortage(NamedTuple):
    message: str
    fits: int


class Warned(NamedTuple):
    message: str
    subject: str | None = None  # from a worker, the pool passes on one for each


class Surveyed(NamedTuple):
    memory: dict[int, int]
    own: dict[int, int]  # less the files that further workers would share
    available: int
    under_limit: int | None  # what is left of total_limit
    keep_free: int = 0
    per_env: int | None = None


class Inspected(NamedTuple):
    log_tail: str = ""
    dead_child: str | None = None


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
