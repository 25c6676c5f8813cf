"""Ports for `ctx.port`: free now, and promised to no other env on this machine."""

from __future__ import annotations

import os
import random
import socket
import sys

from vecenv.errors import BadEnv

# Below the ranges from which systems pick the ports of outgoing connections.
_FIRST, _END = 20000, 32768
_SPARE_DESCRIPTORS = 16  # with none left, a worker could not even report that
_unseeded = random.SystemRandom()


def is_free(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind(("", port))
        except OSError:
            return False
    return True


def claim_port() -> tuple[int, socket.socket | None]:
    """A port, and a socket that holds the claim for as long as it is open.

    A simulator may take minutes to bind its port, so a free port is not yet an unclaimed one.
    """
    for _ in range(1000):
        port = _unseeded.randrange(_FIRST, _END)
        if not is_free(port):
            continue
        if sys.platform != "linux":
            return port, None
        claim = socket.socket(socket.AF_UNIX)
        _check_room_for(claim)
        try:
            claim.bind(f"\0vecenv-port-{port}")
        except OSError:
            claim.close()
        else:
            return port, claim
    raise OSError(f"no free TCP port between {_FIRST} and {_END}")


def _check_room_for(claim: socket.socket) -> None:
    limit = os.sysconf("SC_OPEN_MAX")
    if claim.fileno() >= limit - _SPARE_DESCRIPTORS:
        claim.close()
        raise BadEnv(
            f"each env that reads ctx.port holds a file descriptor, and its worker has used up its {limit}. "
            "Raise that limit with `ulimit -n`, or raise num_workers"
        )
