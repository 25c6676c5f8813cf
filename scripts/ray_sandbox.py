"""A Ray cluster of several nodes on this machine, inside network namespaces with no route out.

Ray probes cloud metadata addresses when it starts, so tests and benchmarks start it only in here.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

HEAD = "10.99.0.1"
ADDRESS = f"{HEAD}:6379"
# With a process namespace too, all that is inside ends with its first process.
_UNSHARE = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
# A shell as the first process collects orphans, as init would.
_AS_INIT = ["sh", "-c", '"$@"; exit $?', "sh"]
_RAY = [sys.executable, "-m", "ray.scripts.scripts"]
_SMALL = ["--object-store-memory=100000000", "--disable-usage-stats"]


def isolated(command: list[str]) -> list[str] | None:
    """`command`, to be run in new namespaces; `None` where none can be made."""
    if not (shutil.which("unshare") and shutil.which("ip")):
        return None
    prefix = _UNSHARE + ["--map-root-user"] * (os.geteuid() != 0)
    works = (
        subprocess.run(
            [*prefix, "ip", "link", "add", "probe", "type", "veth"], capture_output=True
        ).returncode
        == 0
    )
    return [*prefix, *_AS_INIT, *command] if works else None


def _run(*words: object) -> str:
    return subprocess.run(list(map(str, words)), check=True, capture_output=True, text=True).stdout


class Node:
    """A machine: namespaces of its own, on the head's bridge."""

    _numbers = itertools.count(2)

    def __init__(self, cpus: int) -> None:
        number = next(self._numbers)
        self.host, self._cable = f"10.99.0.{number}", f"cable{number}"
        start = [
            *_RAY,
            "start",
            f"--address={ADDRESS}",
            f"--node-ip-address={self.host}",
            f"--num-cpus={cpus}",
            *_SMALL,
        ]
        script = (
            f"echo; read _; ip link set lo up; ip addr add {self.host}/24 dev eth0; ip link set eth0 up; "
            '"$@" >/dev/null; echo $?; sleep infinity'
        )
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen([*_UNSHARE, "sh", "-c", script, "sh", *start], text=True, **pipes)
        self._process.stdout.readline()
        _run(
            "ip",
            "link",
            "add",
            self._cable,
            "type",
            "veth",
            "peer",
            "name",
            "eth0",
            "netns",
            self._process.pid,
        )
        _run("ip", "link", "set", self._cable, "master", "bridge0", "up")
        print(file=self._process.stdin, flush=True)
        if self._process.stdout.readline() != "0\n":
            raise RuntimeError(f"Ray did not start on {self.host}")

    def processes(self) -> list[psutil.Process]:
        return (
            psutil.Process(self._process.pid).children(recursive=True) if self._process.poll() is None else []
        )

    def freeze(self, frozen: bool = True) -> None:
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend() if frozen else process.resume()

    def unplug(self) -> None:
        """Packets vanish, and nobody is told."""
        _run("ip", "link", "set", self._cable, "nomaster")

    def kill(self) -> None:
        self._process.kill()
        self._process.communicate()


@contextlib.contextmanager
def head() -> Iterator[None]:
    """Start the head here. It has no CPUs to offer, so all workers go to nodes."""
    if _run("ip", "route").strip() or _run("ip", "-6", "route").strip():
        raise RuntimeError("this is not an empty network namespace: start the program through isolated()")
    _run("ip", "link", "set", "lo", "up")
    _run("ip", "link", "add", "bridge0", "address", "02:00:00:00:00:01", "type", "bridge")
    _run("ip", "addr", "add", f"{HEAD}/24", "dev", "bridge0")
    _run("ip", "link", "set", "bridge0", "up")
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home:
        # This file turns the metadata probe off, too.
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\nprovider: {type: local}\n")
        os.environ.update(
            HOME=home, RAY_TMPDIR=home, RAY_USAGE_STATS_ENABLED="0", RAY_enable_worker_prestart="0"
        )
        _run(*_RAY, "get-auth-token", "--generate")
        start = [
            *_RAY,
            "start",
            "--head",
            f"--node-ip-address={HEAD}",
            "--num-cpus=0",
            "--include-dashboard=false",
        ]
        subprocess.run([*start, *_SMALL], check=True, stdout=subprocess.DEVNULL)
        yield
