"""A Unity build, or the Editor, as an env factory."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from vecenv.external import external_env
from vecenv.guest.context import quietly
from vecenv.guest.unity_player import launch
from vecenv.options import check_amount
from vecenv.records import EnvContext
from vecenv.worker import surroundings

EDITOR_PORT = 5004


def unity_player(
    file_name: str | os.PathLike[str] | None = None,
    *,
    no_graphics: bool = True,
    time_scale: float = 20.0,
    args: Sequence[str] = (),
    side_channels: Callable[[], Sequence[Any]] | str | None = None,
    python: str | os.PathLike[str] | None = None,
) -> Callable[..., Any]:
    """Describe a Unity env, for `make_multi_agent`.

    Args:
        file_name: A build to launch. With `None`, the env waits for the Editor on port 5004.
        no_graphics: Run the build without rendering.
        time_scale: The simulation's speed, over real time.
        args: More arguments for the build's command line.
        side_channels: A function, run in the worker, that returns more channels for the player. With `python`,
            its name there, as `"module:callable"`.
        python: Another Python, which has `mlagents-envs`. See `external_env`.

    Returns:
        An env factory. Nothing is launched until a pool calls it.

    Raises:
        ValueError: `time_scale` is not above zero.
        TypeError: `args` is one string, or `side_channels` is neither a function nor its name.

    Example:
        >>> player = vecenv.unity_player("builds/3DBall.x86_64", time_scale=10.0)
        >>> callable(player)
        True
    """
    check_amount("time_scale", time_scale)
    if isinstance(args, str):
        raise TypeError(f"args must be a list of arguments, not the single string {args!r}")
    if python is not None and callable(side_channels):
        raise TypeError("a function cannot go to another Python: give side_channels as 'module:callable'")
    if not (side_channels is None or callable(side_channels) or isinstance(side_channels, str)):
        raise TypeError("side_channels must be a function that returns them: each worker needs its own")
    path = None if file_name is None else os.fspath(file_name)
    elsewhere = None if python is None else external_env(f"{launch.__module__}:launch", python)
    return Player(path, no_graphics, time_scale, [str(arg) for arg in args], side_channels, elsewhere)


@dataclass(frozen=True)
class Player:
    """The factory that `unity_player` returns."""

    file_name: str | None
    no_graphics: bool
    time_scale: float
    args: list[str]
    side_channels: Callable[[], Sequence[Any]] | str | None
    elsewhere: Callable[..., Any] | None = None  # `launch`, in another Python

    def __call__(self, ctx: EnvContext) -> Any:
        return (launch if self.elsewhere is None else functools.partial(self.elsewhere, ctx))(
            file_name=self.file_name,
            port=EDITOR_PORT if self.file_name is None else ctx.port,
            wait=surroundings.time_to_start(),
            time_scale=self.time_scale,
            side_channels=self.side_channels,
            seed=ctx.seed % 2**31,
            no_graphics=self.no_graphics,
            additional_args=self._arguments(ctx),
        )

    def _arguments(self, ctx: EnvContext) -> list[str]:
        if any(arg.lower() == "-logfile" for arg in self.args):
            return list(self.args)
        # Without a log directory, to the worker's own output: all players would share one default file.
        if ctx.log_dir is None:
            return [*self.args, "-logFile", "-"]
        path = ctx.log_dir / f"player-{quietly(ctx, 'index')}-{ctx.restarts}.log"
        try:
            path.touch(exist_ok=False)
        except OSError:  # another run has that name
            path = path.with_suffix(f".{ctx.run}.log")
        return [*self.args, "-logFile", str(path)]
