"""`vecenv top`: the pools that this user is running, as their supervisors publish them."""

from __future__ import annotations

import contextlib
import json
import time
from pathlib import Path
from typing import Any

import psutil
import zmq
from rich.console import Group
from rich.live import Live

from vecenv.cli import screen
from vecenv.errors import VecEnvError
from vecenv.sizes import format_size
from vecenv.supervisor.feed import socket_folder

_PATIENCE = 10.0


class Feeds:
    """The latest status of each pool, or of those of one trainer."""

    def __init__(self, trainer: int | None) -> None:
        self._pattern = f"{'*' if trainer is None else trainer}-*.sock"
        self._context = zmq.Context()
        self.sockets: dict[Path, zmq.Socket] = {}
        self.statuses: dict[Path, dict[str, Any]] = {}

    def refresh(self, seconds: float) -> None:
        folder = socket_folder()
        # A socket's name ends with its supervisor's pid.
        found = {
            path: path.stem.rpartition("-")[2] for path in (folder.glob(self._pattern) if folder else ())
        }
        live = {path for path, pid in found.items() if pid.isdigit() and psutil.pid_exists(int(pid))}
        for path in self.sockets.keys() - live:
            self.sockets.pop(path).close(0)
            self.statuses.pop(path, None)
        for path in sorted(live - self.sockets.keys()):
            self.sockets[path] = sock = self._context.socket(zmq.SUB)
            sock.conflate = True
            sock.subscribe(b"")
            sock.connect(f"ipc://{path}")
        time.sleep(seconds)
        for path, sock in self.sockets.items():
            if sock.poll(0):
                self.statuses[path] = json.loads(sock.recv())

    def close(self) -> None:
        self._context.destroy(0)


def snapshot(trainer: int | None) -> screen.Report:
    with contextlib.closing(Feeds(trainer)) as feeds:
        deadline = time.monotonic() + _PATIENCE
        feeds.refresh(0)
        while len(feeds.statuses) < len(feeds.sockets) and time.monotonic() < deadline:
            feeds.refresh(0.1)
        if not feeds.statuses:
            raise VecEnvError("no running pool of yours was found on this machine")
        return {"pools": list(feeds.statuses.values())}


def watch(trainer: int | None) -> None:
    with (
        contextlib.closing(Feeds(trainer)) as feeds,
        Live(screen=True) as live,
        contextlib.suppress(KeyboardInterrupt),
    ):
        while True:
            live.update(_picture(list(feeds.statuses.values())))
            feeds.refresh(0.5)


def show(report: screen.Report) -> None:
    screen.say(_picture(report["pools"]))


def _picture(pools: list[dict[str, Any]]) -> Group:
    parts: list[Any] = [] if pools else ["Waiting for a pool. Ctrl-C quits."]
    for pool in pools:
        rows = [
            (
                w["index"], w["pid"], w["envs"],
                w["state"] + (f" {w['seconds_in_state']:.0f} s" if w["seconds_in_state"] >= 1 else ""),
                f"{w['rate']:,.0f}", format_size(w["memory"]), w["restarts"],
            )
            for w in pool["workers"]
        ]  # fmt: skip
        spares = pool.get("spares", [])  # the pool may be of an earlier version
        rows += [("spare", w["pid"], "", w["state"], "", format_size(w["memory"]), "") for w in spares]
        rate, memory = (sum(worker[key] for worker in pool["workers"] + spares) for key in ("rate", "memory"))
        title = f"{pool['env']} in process {pool['pool'].partition('-')[0]}: {rate:,.0f} steps/s, {format_size(memory)}"
        parts.append(
            screen.table(title, ["Worker", "Pid", "Envs", "State", "Steps/s", "Memory", "Relaunches"], rows)
        )
        for event in pool["events"][-5:]:
            parts.append(
                screen.text(
                    f"{time.strftime('%X', time.localtime(event['time']))} {event['kind']}: {event['message']}"
                )
            )
    return Group(*parts)
