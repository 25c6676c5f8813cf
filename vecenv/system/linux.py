"""The calls that only Linux has. `portable` offers the same names."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import mmap
import os
import resource
import signal
import weakref
from collections.abc import Callable, Sequence
from typing import BinaryIO

from vecenv.system import cgroups, portable
from vecenv.system.process import TAG, Process

FORKS = True
STACK_SIGNAL: int | None = signal.SIGRTMIN + 5  # envs claim SIGUSR1 and SIGUSR2
_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
_MFD_CLOEXEC, _PF_FORKNOEXEC = 1, 0x40
_TICKS = os.sysconf("SC_CLK_TCK")
_PAGE = resource.getpagesize()
_libc = ctypes.CDLL(None, use_errno=True)
_LISTS_CHILDREN = os.path.exists(f"/proc/self/task/{os.getpid()}/children")
_read = cgroups.read


def is_complete() -> bool:
    """WSL1 and CentOS 7 are Linux, but lack some of what this module needs."""
    try:
        os.close(memory_file("vecenv"))
    except AttributeError:  # the C library is too old
        return False
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.EPERM):
            return False
    return b"MemAvailable:" in _read("/proc/meminfo")


pids, command_of = portable.pids, portable.command_of


def children(pid: int) -> Sequence[int]:
    if not _LISTS_CHILDREN:
        return portable.children(pid)
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    return [
        int(child) for thread in threads for child in _read(f"/proc/{pid}/task/{thread}/children").split()
    ]


def look(pid: int) -> Process | None:
    head, _, tail = _read(f"/proc/{pid}/stat").rpartition(b")")
    fields = tail.split()
    if len(fields) < 20:
        return None
    code = None
    # A process whose first thread has ended shows as a zombie while the others still run.
    if fields[0] in b"ZX" and int(fields[17]) <= 1:
        code = os.waitstatus_to_exitcode(int(fields[49])) if len(fields) > 49 else 0
    name = head.partition(b"(")[2].decode(errors="replace")
    cpu = (int(fields[11]) + int(fields[12])) / _TICKS
    return Process(pid, int(fields[19]) / _TICKS, name, int(fields[2]), cpu, fields[0] in b"RD", code)


def tag_of(pid: int) -> str | None:
    for entry in _read(f"/proc/{pid}/environ").split(b"\0"):
        if entry.startswith(f"{TAG}=".encode()):
            return entry.partition(b"=")[2].decode(errors="replace")
    return None


def catches(pid: int, number: int) -> bool:
    mask = _read(f"/proc/{pid}/status").partition(b"SigCgt:")[2].split()[:1]
    return bool(mask and int(mask[0], 16) >> (number - 1) & 1)


def nap(pid: int) -> int | None:
    """If the process is in a plain timed sleep, a number that changes when it wakes."""
    call = _read(f"/proc/{pid}/syscall").split()
    # Python 3.10 sleeps in a select on no descriptors.
    empty_select = call[1:5] == [b"0x0"] * 4
    if b"nanosleep" not in _read(f"/proc/{pid}/wchan") and not empty_select:
        return None
    return cgroups.table(_read(f"/proc/{pid}/status")).get("voluntary_ctxt_switches")


def resident(pid: int) -> int:
    """Cheap, but counts every shared page in full."""
    fields = _read(f"/proc/{pid}/statm").split()
    return int(fields[1]) * _PAGE if fields else 0


def proportional(pid: int) -> tuple[int, int]:
    """The process's share of the memory that it maps, and the part of that which is not files."""
    sizes = cgroups.table(_read(f"/proc/{pid}/smaps_rollup"))
    if "Pss" not in sizes:
        return (resident(pid),) * 2
    return sizes["Pss"] * 1024, (sizes["Pss"] - sizes.get("Pss_File", 0)) * 1024


def private(pid: int) -> int:
    """What it shares with no other process."""
    sizes = cgroups.table(_read(f"/proc/{pid}/smaps_rollup"))
    return sizes["Private_Dirty"] * 1024 if "Private_Dirty" in sizes else resident(pid)


def waited_for_a_core() -> float:
    """In seconds, by this thread. Zero where the kernel does not count that."""
    fields = _read("/proc/thread-self/schedstat").split()
    return int(fields[1]) / 1e9 if fields else 0.0


def memory() -> tuple[int, int]:
    """Total and available bytes: the machine's, or a container's where that is less."""
    info = cgroups.table(_read("/proc/meminfo")[:200])
    return cgroups.constrain(info["MemTotal"] * 1024, info["MemAvailable"] * 1024, cgroups.own("memory"))


def oom_kills() -> int:
    return cgroups.table(_read("/proc/vmstat")).get("oom_kill", 0)


def usable_cores() -> int:
    return max(1, min(len(os.sched_getaffinity(0)), cgroups.cpu_quota(cgroups.own("cpu")) or 1 << 20))


def crowded(workers: int) -> bool:
    """Whether this many workers fill every core that they may run on. Under a CPU quota they seldom do."""
    return workers >= len(os.sched_getaffinity(0))


def core_returner(core: int) -> Callable[[], None]:
    """A function that moves this thread back to its own core, and leaves it free to be moved again.

    With one more polling process than cores, the kernel keeps moving one over, and as often as not
    leaves two workers on one core. Pinning would stop that, but simulators would inherit it.
    """
    cores = sorted(os.sched_getaffinity(0))
    home, current = cores[core % len(cores)], _libc.sched_getcpu

    def go_home() -> None:
        if current() != home and home in (allowed := os.sched_getaffinity(0)):
            os.sched_setaffinity(0, [home])
            os.sched_setaffinity(0, allowed)

    return go_home


def may_be_a_fork() -> bool:
    """Whether this process has been forked and has not run a new program since."""
    fields = _read("/proc/self/stat").rpartition(b")")[2].split()
    return len(fields) < 7 or bool(int(fields[6]) & _PF_FORKNOEXEC)


def prefer_as_oom_victim() -> None:
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")


def adopt_orphans() -> None:
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def set_name(name: str) -> None:
    _libc.prctl(_PR_SET_NAME, name.encode(), 0, 0, 0)


def memory_file(name: str) -> int:
    """A descriptor for memory that needs no room in /dev/shm, and goes away with its last user."""
    # Through libc, since some Pythons, conda's among them, are built without os.memfd_create.
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC))


def wakeup_descriptor() -> int:
    """A descriptor that any number of processes can write to without blocking."""
    return _checked(_libc.eventfd(0, os.O_CLOEXEC | os.O_NONBLOCK))


def _checked(fd: int) -> int:
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def scratch_file() -> tuple[BinaryIO, str]:
    """A file that leaves nothing behind, and a path by which a child can open it."""
    fd = memory_file("vecenv-heartbeat")
    return open(fd, "r+b", buffering=0), f"/proc/{os.getpid()}/fd/{fd}"


def map_privately(path: str, offset: int, size: int) -> memoryview:
    """Part of a file, copy-on-write. Through libc, since Python's mmap would keep a descriptor for each."""
    _libc.mmap.restype = ctypes.c_ssize_t
    length, access = ctypes.c_size_t(size), mmap.PROT_READ | mmap.PROT_WRITE
    with open(path, "rb") as file:
        address = _libc.mmap(None, length, access, mmap.MAP_PRIVATE, file.fileno(), ctypes.c_long(offset))
    memory = (ctypes.c_char * size).from_address(_checked(address))
    weakref.finalize(memory, _libc.munmap, ctypes.c_void_p(address), length).atexit = False
    return memoryview(memory)


def discard_scratch(path: str) -> None:
    """A memfd goes with its last descriptor."""


def kill(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)


def reap() -> list[tuple[int, int]]:
    """Pid and exit code of every child that has ended, adopted ones too."""
    ended = []
    with contextlib.suppress(ChildProcessError):
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            ended.append((found[0], os.waitstatus_to_exitcode(found[1])))
    return ended
