"""Where workers run: on this machine, in the caller, or on Ray."""

from __future__ import annotations

from vecenv.launch.base import Launcher
from vecenv.launch.inline import InlineLauncher
from vecenv.launch.local import LocalLauncher
from vecenv.settings import Settings


def open_launcher(settings: Settings) -> Launcher:
    if settings.inline:
        return InlineLauncher()
    if settings.cluster is None:
        return LocalLauncher(settings)
    from vecenv.launch.ray import RayLauncher

    return RayLauncher(settings, settings.cluster)
