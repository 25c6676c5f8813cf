"""Launching a Unity build, or waiting for the Editor."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from vecenv.errors import BadEnv
from vecenv.options import check_amount
from vecenv.records import EnvContext
from vecenv.worker import runner

EDITOR_PORT = 5004
INSTALL = (
    "pip install --no-deps --ignore-requires-python mlagents-envs==1.1.0"
    " && pip install grpcio Pillow protobuf==3.20.3"
)
_A_YEAR = 365 * 86400
_SUPERVISORS_TURN = 4.0  # seconds; where there is one, it finds a dead player first, and says more of it


def unity_player(
    file_name: str | os.PathLike[str] | None = None,
    *,
    no_graphics: bool = True,
    time_scale: float = 20.0,
    args: Sequence[str] = (),
    side_channels: Callable[[], Sequence[Any]] | None = None,
) -> Callable[..., Any]:
    """Describe a Unity env, for `make_multi_agent`.

    Args:
        file_name: A build to launch. With `None`, the env waits for the Editor on port 5004.
        no_graphics: Run the build without rendering.
        time_scale: The simulation's speed, over real time.
        args: More arguments for the build's command line.
        side_channels: A function, run in the worker, that returns more channels for the player.

    Returns:
        An env factory. Nothing is launched until a pool calls it.

    Raises:
        ValueError: `time_scale` is not above zero.
        TypeError: `args` is one string, or `side_channels` is no function.

    Example:
        >>> player = vecenv.unity_player("builds/3DBall.x86_64", time_scale=10.0)
        >>> callable(player)
        True
    """
    check_amount("time_scale", time_scale)
    if isinstance(args, str):
        raise TypeError(f"args must be a list of arguments, not the single string {args!r}")
    if side_channels is not None and not callable(side_channels):
        raise TypeError("side_channels must be a function that returns them: each worker needs its own")
    path = None if file_name is None else os.fspath(file_name)
    return Player(path, no_graphics, time_scale, [str(arg) for arg in args], side_channels)


@dataclass(frozen=True)
class Player:
    file_name: str | None
    no_graphics: bool
    time_scale: float
    args: list[str]
    side_channels: Callable[[], Sequence[Any]] | None

    def __call__(self, ctx: EnvContext) -> Any:
        try:
            from mlagents_envs import env_utils, environment, exception
        except ImportError as error:
            raise BadEnv(f"ML-Agents cannot be imported ({error}). Install it with: {INSTALL}") from error
        if self.file_name is not None and env_utils.validate_environment_path(self.file_name) is None:
            raise BadEnv(f"there is no Unity build at {self.file_name!r}")
        port = EDITOR_PORT if self.file_name is None else ctx.port
        # Giving up just before the supervisor would lets the error say what to check.
        wait = _A_YEAR if runner.start_timeout is None else max(0.8 * runner.start_timeout - 1, 1)

        class Environment(environment.UnityEnvironment):
            @staticmethod
            def _get_communicator(worker_id: int, base_port: int, timeout_wait: int) -> Any:
                return _communicator(base_port, wait)

        try:
            env = Environment(
                file_name=self.file_name,
                base_port=port,
                seed=ctx.seed % 2**31,
                no_graphics=self.no_graphics,
                timeout_wait=5,  # left with one use: how long close() waits for the player
                additional_args=self._arguments(ctx),
                side_channels=self._channels(),
            )
        except exception.UnityTimeOutException:
            raise ConnectionError(self._advice(port, wait)) from None
        except exception.UnityWorkerInUseException:
            raise ConnectionError(f"port {port} is in use: end the trainer or player that holds it") from None
        env._communicator.timeout_wait = _A_YEAR  # from here on, the pool's deadlines apply
        return env

    def _arguments(self, ctx: EnvContext) -> list[str]:
        if any(arg.lower() == "-logfile" for arg in self.args):
            return list(self.args)
        # Without a log directory, to the worker's own output: all players would share one default file.
        if ctx.log_dir is None:
            return [*self.args, "-logFile", "-"]
        return [*self.args, "-logFile", str(ctx.log_dir / f"player-{ctx.index}-{ctx.restarts}.log")]

    def _channels(self) -> list[Any]:
        from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel
        from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel
        from mlagents_envs.side_channel.stats_side_channel import StatsSideChannel

        engine = EngineConfigurationChannel()
        engine.set_configuration_parameters(
            time_scale=self.time_scale, target_frame_rate=-1, capture_frame_rate=60
        )
        theirs = list(self.side_channels()) if self.side_channels else []
        for channel in theirs:
            if channel.channel_id == engine.channel_id:  # their settings come later, and win
                channel.message_queue[:0] = engine.message_queue
        taken = {channel.channel_id for channel in theirs}
        ours = (engine, EnvironmentParametersChannel(), StatsSideChannel())
        return theirs + [channel for channel in ours if channel.channel_id not in taken]

    def _advice(self, port: int, wait: float) -> str:
        if self.file_name is None:
            return (
                f"the Unity Editor did not connect to port {port} within {wait:.0f} s. Press Play after "
                "starting Python, and check that the agents' Behavior Type is Default."
            )
        return (
            f"the Unity player did not connect to port {port} within {wait:.0f} s. Check its log, that the "
            "agents' Behavior Type is Default, that its ML-Agents package matches mlagents-envs, and, on a "
            "machine with no display, that no_graphics is true."
        )


def _communicator(port: int, wait: float) -> Any:
    from mlagents_envs.exception import UnityTimeOutException
    from mlagents_envs.rpc_communicator import RpcCommunicator

    class Communicator(RpcCommunicator):
        def poll_for_timeout(self, poll_callback: Any = None) -> None:
            # The original polls every tenth of its timeout: for a short one, in a busy loop.
            began = time.monotonic()
            while not self.unity_to_external.parent_conn.poll(0.5):
                waited = time.monotonic() - began
                if (
                    poll_callback is not None and waited > _SUPERVISORS_TURN
                ):  # it raises if the player is dead
                    poll_callback()
                if waited > self.timeout_wait:
                    raise UnityTimeOutException("the player took too long to respond")

    return Communicator(0, port, wait)
