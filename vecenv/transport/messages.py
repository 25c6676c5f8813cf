"""Every message between the trainer, its workers and its supervisors."""

from __future__ import annotations

import enum
import marshal
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

from vecenv.data.buffers import Columns
from vecenv.data.factories import EnvFactory
from vecenv.data.infos import Packed
from vecenv.data.pickling import Pickled


class Phase(enum.IntEnum):
    IDLE = 0
    BUILD = 1
    FIRST_RESET = 2
    RESET = 3
    STEP = 4
    CALL = 5
    CLOSE = 6

    @property
    def words(self) -> str:
        return _PHASE_WORDS[self]


_PHASE_WORDS = (
    "between calls", "while starting", "in its first reset", "in reset", "in step", "in a call", "in close",
)  # fmt: skip

# Trainer to worker. A worker obeys in order. `rows` carries what no shared table does.


class Setup(NamedTuple):
    num_envs: int
    env_ids: range
    same_step: bool
    agents: Pickled | None  # make_multi_agent's own options; None for make
    fatal: Pickled
    raw_finals: bool  # final observations are wanted just as the env gave them
    log_dir: str | None
    start_timeout: float | None
    seat: int | None  # its number, if the workers of this machine fill all of its cores


class Order(NamedTuple):
    factory: EnvFactory
    seed: int
    restarts: int
    attributes: dict[str, Pickled]


class Build(NamedTuple):
    orders: dict[int, Order]


class Attach(NamedTuple):
    columns: Columns
    table: Any = None  # over a socket it travels as a descriptor, and over ZeroMQ not at all


class SetOptions(NamedTuple):
    options: dict[int, Pickled | None]


class Reset(NamedTuple):
    requests: dict[int, tuple[int | None, Pickled | None]]  # seed and options
    bank: int
    resume: bool  # finish an interrupted autoreset: the row's outcome stands


class Step(NamedTuple):
    env_ids: list[int] | None  # None: all of the worker's
    bank: int
    columns: tuple[str, ...]
    spin: float  # seconds to poll for the next command before sleeping
    objects: Any = None
    rows: Any = None


class Collect(NamedTuple):
    """Answer the bell's last ring over the socket, if that has not been done."""


class Call(NamedTuple):
    verb: str
    name: str
    arguments: dict[int, Pickled]
    prime: dict[int, int]  # rebuilt envs to reset first, with their seeds


class Retire(NamedTuple):
    """Skip the next autoreset: this worker will be replaced instead."""


class Close(NamedTuple):
    pass


# Worker to trainer.


class Hello(NamedTuple):
    """The first word over ZeroMQ. Nothing can be sent to a peer before it."""


class Described(NamedTuple):
    env: int
    description: bytes


class Layout(NamedTuple):
    """The columns of the `rows` that follow."""

    columns: Columns


class InfoKind(NamedTuple):
    """What a number in the rows that follow stands for."""

    number: int
    signature: bytes


class Fault(NamedTuple):
    env: int
    phase: int
    kind: str  # "exception", "fatal", "data", "unusable" or "relaunched"
    summary: str
    traceback: str
    error: Pickled | None = None


class Built(NamedTuple):
    faults: list[Fault]


class Ended(NamedTuple):
    """Sent before an autoreset, where a crash in it would take along more than a seal can keep."""

    finals: dict[int, tuple[Packed | None, bytes | None]]  # info, and the raw observation
    episodes: list[tuple[float, int]]
    objects: Any
    rows: Any


class Done(NamedTuple):
    finished: float
    infos: dict[int, Packed]
    ended: Sequence[int]  # envs that now wait for a reset
    episodes: Sequence[tuple[float, int]]  # those that are not in seals
    sealed: bool  # some envs ended and were reset, with no `Ended`
    faults: Sequence[Fault]
    seconds: float  # for each env; zero if none took a real step, as opposed to a reset
    objects: Any
    rows: Any


class Returned(NamedTuple):
    results: dict[int, Pickled]
    faults: list[Fault]


# Trainer to supervisor. A launch is one life of one worker.


class Launch(NamedTuple):
    launch: int
    worker: int
    env_ids: range
    env_vars: dict[str, str]
    address: Any  # where to reach the trainer over ZeroMQ; None if a socket comes along


class Ping(NamedTuple):
    awaited: list[int]  # launches that owe the trainer a reply


class Survey(NamedTuple):
    launches: list[int]


class Settle(NamedTuple):
    """The launch is through its first reset: growth counts from here."""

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
    will: bytes | None = None


class OverSoftLimit(NamedTuple):
    launch: int
    reason: str


class Shortage(NamedTuple):
    message: str
    fits: int | None  # None: only a warning


class Surveyed(NamedTuple):
    memory: dict[int, int]
    own: dict[int, int]  # less the files that further workers would share
    available: int
    under_limit: int | None  # what is left of total_limit


class Inspected(NamedTuple):
    log_tail: str = ""
    dead_child: str | None = None


_KINDS: list[Any] = [
    kind for kind in list(globals().values()) if isinstance(kind, type) and issubclass(kind, tuple)
]
_NUMBERS = {kind: number for number, kind in enumerate(_KINDS)}


_PICKLE = pickle.PROTO[0]


def encode(message: Any) -> bytes:
    # Nearly every reply holds only builtin values, and for those marshal is lighter.
    if type(message) is Done and not message.faults and message.objects is None:
        return marshal.dumps(message[:])  # type: ignore[arg-type]
    # As a plain tuple: pickling a class by name would cost more than all the rest.
    return pickle.dumps((_NUMBERS[type(message)], message[:]), pickle.HIGHEST_PROTOCOL)


def decode(data: Any) -> Any:
    if data[0] != _PICKLE:
        return tuple.__new__(Done, marshal.loads(data))
    number, fields = pickle.loads(data)
    return tuple.__new__(_KINDS[number], fields)
