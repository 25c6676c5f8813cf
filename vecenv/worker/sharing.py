"""Envs that must not share a process."""

from __future__ import annotations

import sys

# Each of these holds one simulation in a process, so that two envs would step the same one, or refuse to start.
_ONE_FOR_EACH_PROCESS = (
    "libsumo",
    "retro",
    "stable_retro",
    "metadrive",
    "direct.showbase.ShowBase",  # Panda3D
    "pyrep",
    "isaacgym",
    "isaacsim",
    "pyswmm",
    "opendssdirect",
)


def library_for_one_env() -> str | None:
    """One that this process has imported."""
    return next((name for name in _ONE_FOR_EACH_PROCESS if name in sys.modules), None)
