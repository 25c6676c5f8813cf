"""The Ray actor on each node: it starts the supervisor there, and relays between it and the trainer."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
from dataclasses import replace

import zmq

from vecenv.supervisor.handle import SupervisorProcess
from vecenv.transport.messages import Gone
from vecenv.transport.stream import Stream
from vecenv.transport.zeromq import ZmqChannel


def serve(sealed: bytes) -> None:
    """Returns when the supervisor has ended, which it does as soon as the trainer is out of reach."""
    config, address = pickle.loads(sealed)
    # This machine's packages come first: the trainer's paths only add its own code, where that is shared.
    path = [*sys.path, *(entry for entry in config.path if entry not in sys.path)]
    supervisor = SupervisorProcess(replace(config, path=path), os.environ)
    stream, trainer = Stream(supervisor.control, blocking=True), ZmqChannel(address, monitored=True)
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
