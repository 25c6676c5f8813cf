"""Where workers run: on this machine, in the caller, or on Ray."""

from __future__ import annotations

from vecenv.launch.base import Launcher
from vecenv.launch.inline import InlineLauncher
from vecenv.launch.local import LocalLauncher
from vecenv.settings import Settings
from vecenv.supervisor.boot import open_standard_streams


def open_launcher(settings: Settings) -> Launcher:
    open_standard_streams()
    if settings.inline:
        return InlineLauncher()
    if settings.cluster is None:
        return LocalLauncher(settings)
    from vecenv.launch.ray import RayLauncher

    return RayLauncher(settings, settings.cluster)
