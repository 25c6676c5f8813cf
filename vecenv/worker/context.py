"""The `ctx` that a factory gets."""

from __future__ import annotations

import dataclasses
import socket
from typing import Any

from vecenv.guest.context import NotesReads
from vecenv.records import EnvContext
from vecenv.system.ports import claim_port

UNCLAIMED = -1


class WorkerContext(NotesReads, EnvContext):
    """It notes what its env depends on, and claims a port, which takes a descriptor, only once that is read."""

    __slots__ = ("_claim", "_read")

    def __getattribute__(self, name: str) -> Any:
        if name in ("port", "__dict__") and object.__getattribute__(self, "port") == UNCLAIMED:
            port, claim = claim_port()
            object.__setattr__(self, "port", port)
            object.__setattr__(self, "_claim", claim)
        return super().__getattribute__(name)

    def __reduce__(self) -> Any:
        return EnvContext, dataclasses.astuple(self)

    def __repr__(self) -> str:
        return repr(EnvContext(*dataclasses.astuple(self)))

    def release_port(self) -> None:
        claim: socket.socket | None = getattr(self, "_claim", None)
        if claim is not None:
            claim.close()
