"""Placing workers with Ray: a placement group reserves each worker's resources on some node."""

from __future__ import annotations

import contextlib
import math
import os
import pickle
import secrets
import signal
import threading
import time
from dataclasses import dataclass, field
from typing import Any

from vecenv.errors import StartupError
from vecenv.launch.base import Launcher, Node, launch_over_zeromq, supervisor_config
from vecenv.options import RayCluster
from vecenv.settings import Settings
from vecenv.transport import messages as m
from vecenv.transport.poller import Connection
from vecenv.transport.zeromq import ZmqConnection, ZmqPoller, versions

try:
    import ray
    from ray.util.scheduling_strategies import (
        NodeAffinitySchedulingStrategy,
        PlacementGroupSchedulingStrategy,
    )
except ImportError as error:
    raise ImportError("cluster= needs Ray: run `pip install ray`, or install vecenv's extra `ray`") from error

_LOOK_EVERY = 0.1
# Ray takes about a minute to give up on a silent node. One that is still listed after this is back.
_QUARANTINE = 180.0


def _agent_class() -> Any:
    # Defined here, it travels by value, and so runs even on a node that lacks vecenv.
    class VecenvAgent:
        def versions(self) -> str:
            try:
                from vecenv.transport.zeromq import versions
            except ImportError as error:
                return f"no working vecenv ({error})"
            return versions()

        def serve(self, sealed: bytes) -> None:
            from vecenv.launch.ray_agent import serve

            serve(sealed)

    return ray.remote(num_cpus=0)(VecenvAgent)


def _ask_for_gpus(group: Any, amount: float) -> Any:
    """Only a task that runs in a reservation is told which GPUs that holds."""

    def visible_gpus() -> str:
        return ",".join(map(str, ray.get_gpu_ids()))

    where = PlacementGroupSchedulingStrategy(group)
    return ray.remote(num_cpus=0, num_gpus=amount, scheduling_strategy=where)(visible_gpus).remote()


class RayNode(Node):
    """The supervisor of one Ray node."""

    silence_timeout = 6.0
    connection: ZmqConnection

    def __init__(self, launcher: RayLauncher, node_id: str, host: str) -> None:
        super().__init__(host)
        self.node_id = node_id
        self._launcher = launcher
        self.connection = ZmqConnection(launcher.poller, f"node-{secrets.token_hex(8)}".encode(), self)
        where = NodeAffinitySchedulingStrategy(node_id, soft=False)
        self._agent = launcher.agent.options(scheduling_strategy=where).remote()
        self._greeting: Any = self._agent.versions.remote()

    def is_ready(self) -> bool:
        """Nothing of ours is unpickled there until its versions are known to match."""
        if self._greeting is not None and ray.wait([self._greeting], timeout=0)[0]:
            theirs = ray.get(self._greeting)
            if theirs != versions():
                raise StartupError(
                    f"The node {self.host} has {theirs}, but the trainer has {versions()}. Install the same "
                    "versions on every node."
                )
            self._greeting = None
            self._serving = self._agent.serve.remote(
                pickle.dumps((self._launcher.config, self.connection.address))
            )
        return self._greeting is None

    def launch(self, order: m.Launch, owner: Any) -> Connection:
        order = order._replace(env_vars={**self._launcher.env_vars_of(owner.place), **order.env_vars})
        return launch_over_zeromq(self._launcher.poller, self.connection, order, owner)

    def finish(self, timeout: float) -> str:
        self.connection.send(m.Stop(0.0, 0.0))  # for a silent node, should it ever wake
        self.connection.close()
        if not ray.is_initialized():  # at exit Ray may go first, and any call would start it again
            return "Ray has shut down"
        ray.kill(self._agent)  # its supervisor follows, and ends every tree
        if not self.connection.said_goodbye:
            self._launcher.avoid(self.node_id)
        return f"its supervisor on {self.host} has ended"


@dataclass
class _Reservation:
    """One worker's room on the cluster."""

    group: Any
    asked_at: float = field(default_factory=time.monotonic)
    looked_at: float = 0.0
    node_id: str | None = None
    gpu_question: Any = None
    env_vars: dict[str, str] = field(default_factory=dict)  # that name its GPUs


class RayLauncher(Launcher):
    """Places workers on a Ray cluster."""

    poller: ZmqPoller

    def __init__(self, settings: Settings, cluster: RayCluster) -> None:
        _refuse_ray_client(cluster.address)
        if not ray.is_initialized():
            _connect(cluster.address)
        self.poller = ZmqPoller(ray.util.get_node_ip_address())
        self.config = supervisor_config(settings)
        self.agent = _agent_class()
        self._resources = {k: float(v) for k, v in (cluster.resources_per_worker or {"CPU": 1}).items() if v}
        self._deadline = settings.timeouts.start or math.inf
        self._reservations: dict[int, _Reservation] = {}
        self._nodes: dict[str, RayNode] = {}
        self._avoided: dict[str, float] = {}

    def place(self, worker: int) -> Node | None:
        reservation = self._reservations.get(worker) or self._reserve(worker)
        now = time.monotonic()
        if reservation.node_id is None and now >= reservation.looked_at + _LOOK_EVERY:
            reservation.looked_at, table = now, ray.util.placement_group_table(reservation.group)
            if table.get("state") == "CREATED":
                reservation.node_id = table["bundles_to_node_id"][0]
        node = None if reservation.node_id is None else self._node(reservation.node_id)
        if node is not None and not self._knows_gpus(reservation):
            node = None
        if node is not None:
            reservation.asked_at = math.inf
        elif now > (asked_at := min(reservation.asked_at, now)) + self._deadline:
            reason = (
                self._shortage() if reservation.node_id is None else "Ray did not start an actor on its node"
            )
            self._release(worker)
            raise StartupError(f"Worker {worker} found no place within {self._deadline:g} s: {reason}.")
        else:
            reservation.asked_at = asked_at
        return node

    def _knows_gpus(self, reservation: _Reservation) -> bool:
        if reservation.env_vars or "GPU" not in self._resources:
            return True
        if reservation.gpu_question is None:
            reservation.gpu_question = _ask_for_gpus(reservation.group, self._resources["GPU"])
        if ray.wait([reservation.gpu_question], timeout=0)[0]:
            try:
                reservation.env_vars = {"CUDA_VISIBLE_DEVICES": ray.get(reservation.gpu_question)}
            except ray.exceptions.RayError:  # it is asked again, until the deadline
                reservation.gpu_question = None
        return bool(reservation.env_vars)

    def env_vars_of(self, worker: int) -> dict[str, str]:
        return self._reservations[worker].env_vars

    def _reserve(self, worker: int) -> _Reservation:
        avoided = [node for node, until in self._avoided.items() if time.monotonic() < until]
        selector = [{"ray.io/node-id": f"!in({','.join(avoided)})"}] if avoided else None
        group = ray.util.placement_group([self._resources], "SPREAD", bundle_label_selector=selector)
        self._reservations[worker] = _Reservation(group)
        return self._reservations[worker]

    def _release(self, worker: int) -> None:
        group = self._reservations.pop(worker).group
        # Removal waits for the group's node, which may be the silent one.
        threading.Thread(target=_remove, args=[group], daemon=True).start()

    def _node(self, node_id: str) -> RayNode | None:
        node = self._nodes.get(node_id)
        if node is None or node.lost:
            host = next(entry["NodeManagerAddress"] for entry in ray.nodes() if entry["NodeID"] == node_id)
            node = self._nodes[node_id] = RayNode(self, node_id, host)
        try:
            return node if node.is_ready() else None
        except ray.exceptions.RayError:  # it went away while we were arriving
            node.lost = True
            node.finish(0.0)
            return None

    def avoid(self, node_id: str) -> None:
        self._avoided[node_id] = time.monotonic() + _QUARANTINE
        for worker in [
            worker
            for worker, reservation in self._reservations.items()
            if reservation.node_id in (node_id, None)
        ]:
            self._release(worker)

    def _shortage(self) -> str:
        nodes = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] not in self._avoided]
        taken = sum(reservation.node_id is not None for reservation in self._reservations.values())
        free = ray.available_resources()
        stock = []
        for name, amount in self._resources.items():
            total = sum(node["Resources"].get(name, 0) for node in nodes)
            left = min(free.get(name, 0), max(0, total - taken * amount))
            stock.append(f"{amount:g} {name} (of {total:g} on reachable nodes, {left:g} is free)")
        return f"no node has room for {', '.join(stock)}. Add nodes, or lower num_workers or resources_per_worker"

    def close(self) -> None:
        with contextlib.suppress(Exception):  # at exit, Ray may have gone first, and taken all this along
            for node in self._nodes.values() if ray.is_initialized() else ():
                if not node.lost:
                    node.finish(0.0)
            for worker in list(self._reservations) if ray.is_initialized() else ():
                self._release(worker)
        super().close()


def _remove(group: Any) -> None:
    with contextlib.suppress(Exception):
        if ray.is_initialized():
            ray.util.remove_placement_group(group)


def _refuse_ray_client(address: str) -> None:
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS", "")
    if ray.util.client.ray.is_connected() or (address.startswith("ray://") and not ray.is_initialized()):
        raise ValueError("Ray Client cannot be used, since workers connect to the trainer: run it on a node")


def _connect(address: str) -> None:
    # Ray would replace the caller's handler.
    before = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address=address, configure_logging=False)
    except ConnectionError as error:
        raise StartupError(
            f"There is no Ray cluster at {address!r} ({error}). Start one with `ray start`."
        ) from None
    finally:
        if before is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, before)
