"""A container's limits, which /proc/meminfo and psutil do not show. Reads cgroup v1 and v2."""

from __future__ import annotations

import functools
import math
import os
import posixpath
import re

# Limits, usage, and the prefix of memory.stat's totals; for v2, then v1. Past memory.high a cgroup crawls.
_MEMORY_FILES = (
    (("memory.max", "memory.high"), "memory.current", ""),
    (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
)
_ROW = re.compile(rb"^(\w+):?\s+(\d+)", re.MULTILINE)


def read(path: str) -> bytes:
    """A kernel file, or nothing. Several times cheaper than `open`."""
    try:
        fd = os.open(path, os.O_RDONLY)
    except OSError:
        return b""
    try:
        data = b""
        while chunk := os.read(fd, 8192):
            data += chunk
        return data
    except OSError:
        return b""
    finally:
        os.close(fd)


def table(text: bytes) -> dict[str, int]:
    return {name.decode(): int(value) for name, value in _ROW.findall(text)}


@functools.cache
def own(controller: str) -> tuple[str, ...]:
    return locate(
        controller, os.fsdecode(read("/proc/self/cgroup")), os.fsdecode(read("/proc/self/mountinfo"))
    )


def locate(controller: str, membership: str, mounts: str) -> tuple[str, ...]:
    """The folders of a process's cgroup and of its ancestors, whose limits bind it too."""
    groups = {}
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        groups.update(dict.fromkeys(controllers.split(","), path))
    old = controller in groups
    for line in mounts.splitlines():
        mount, _, about = line.partition(" - ")
        (root, point), kind, options = mount.split()[3:5], about.split()[0], about.split()[-1]
        if (kind == "cgroup" and controller in options.split(",")) if old else kind == "cgroup2":
            # A container sees its own cgroup as the root of the mount.
            inside = posixpath.relpath(groups.get(controller if old else "", "/"), root)
            parts = [] if inside == "." or inside.startswith("..") else inside.split("/")
            return tuple(posixpath.join(point, *parts[:depth]) for depth in range(len(parts), -1, -1))
    return ()


def constrain(total: int, available: int, folders: tuple[str, ...]) -> tuple[int, int]:
    """Total and available bytes within the limits of these cgroups. File cache counts as free."""
    machine = total
    for folder in folders:
        for limit_files, usage_file, prefix in _MEMORY_FILES:
            texts = [read(f"{folder}/{name}").strip() for name in limit_files]
            limit = min((int(text) for text in texts if text.isdigit()), default=machine)
            # A v1 container sees the limits of the cgroups above its own only here.
            inherits = bool(prefix and texts[0]) and folder == folders[-1]
            stat = table(read(f"{folder}/memory.stat")) if limit < machine or inherits else {}
            if (limit := min(limit, stat.get("hierarchical_memory_limit", limit))) < machine:
                cache = stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0)
                used = int(read(f"{folder}/{usage_file}") or 0) - cache - stat.get("slab_reclaimable", 0)
                total, available = min(total, limit), max(0, min(available, limit - used))
    return total, available


def killed_together(folders: tuple[str, ...]) -> bool:
    """Whether the kernel kills every process of one of these cgroups when it runs out of memory."""
    return any(read(f"{folder}/memory.oom.group").strip() == b"1" for folder in folders)


def cpu_quota(folders: tuple[str, ...]) -> int | None:
    """The whole cores that these cgroups allow."""
    quotas = []
    for folder in folders:
        words = read(f"{folder}/cpu.max").split()
        words = words or (read(f"{folder}/cpu.cfs_quota_us") + read(f"{folder}/cpu.cfs_period_us")).split()
        if len(words) == 2 and words[0].isdigit():
            quotas.append(math.ceil(int(words[0]) / int(words[1])))
    return min(quotas, default=None)
