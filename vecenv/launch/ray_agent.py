"""The Ray actor on each node: it starts the supervisor there, and relays between it and the trainer."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
from dataclasses import replace

import zmq

from vecenv.options import MemoryPolicy
from vecenv.sizes import parse_size
from vecenv.supervisor.handle import SupervisorProcess
from vecenv.system.trees import system
from vecenv.transport.messages import Gone
from vecenv.transport.stream import Stream
from vecenv.transport.zeromq import ZmqChannel

_LEAD = 0.03  # of a node's memory


def ahead_of_ray(policy: MemoryPolicy) -> MemoryPolicy:
    """Ray's own monitor would kill this actor, and with it every worker of the node."""
    if policy.keep_free is None or os.environ.get("RAY_memory_monitor_refresh_ms") == "0":  # noqa: SIM112
        return policy
    total, threshold = system.memory()[0], float(os.environ.get("RAY_memory_usage_threshold", 0.95))  # noqa: SIM112
    return replace(
        policy, keep_free=max(parse_size(policy.keep_free, total), int(total * (1 - threshold + _LEAD)))
    )


def serve(sealed: bytes) -> None:
    """Returns when the supervisor has ended, which it does as soon as the trainer is out of reach."""
    config, address = pickle.loads(sealed)
    # This machine's packages come first: the trainer's paths only add its own code, where that is shared.
    path = [*sys.path, *(entry for entry in config.path if entry not in sys.path)]
    supervisor = SupervisorProcess(replace(config, path=path, memory=ahead_of_ray(config.memory)), os.environ)
    stream = Stream(supervisor.control, blocking=True)
    trainer = ZmqChannel(address, monitored=True)
    poller = zmq.Poller()
    for source in (trainer.sock, trainer.hangups, supervisor.control.fileno()):
        poller.register(source, zmq.POLLIN)
    try:
        with contextlib.suppress(EOFError):
            while trainer.hangups not in (ready := dict(poller.poll())):
                if trainer.sock in ready:
                    stream.send(trainer.receive())
                if supervisor.control.fileno() in ready:
                    for message in stream.read():
                        trainer.send(message)
    finally:
        stream.close()
        supervisor.finish(10.0)
        trainer.send(Gone())
        trainer.close(linger=1.0)
