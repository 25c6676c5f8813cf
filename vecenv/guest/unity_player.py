"""Launching a Unity build, or waiting for the Editor, in the Python that has ML-Agents."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from vecenv.errors import BadEnv
from vecenv.guest.factories import find_callable

INSTALL = (
    "pip install --no-deps --ignore-requires-python mlagents-envs==1.1.0"
    " && pip install grpcio Pillow protobuf==3.20.3"
)
_A_YEAR = 365 * 86400
_SUPERVISORS_TURN = 4.0  # seconds; where there is one, it finds a dead player first, and says more of it


def launch(
    file_name: str | None, port: int, wait: float, time_scale: float, side_channels: Any, **options: Any
) -> Any:
    """`options` are `UnityEnvironment`'s."""
    try:
        from mlagents_envs.environment import UnityEnvironment
    except ImportError as error:
        raise BadEnv(f"ML-Agents cannot be imported ({error}). Install it with: {INSTALL}") from error
    env = UnityEnvironment.__new__(UnityEnvironment)
    channels = _channels(time_scale, side_channels)
    connect(
        env, UnityEnvironment.__init__, file_name, wait, base_port=port, side_channels=channels, **options
    )
    return env


def connect(env: Any, construct: Any, file_name: str | None, wait: float, **options: Any) -> None:
    """Run `UnityEnvironment`'s constructor on `env`, with a safe connection and errors that say what to try."""
    from mlagents_envs import env_utils, exception

    if file_name is not None and env_utils.validate_environment_path(file_name) is None:
        raise BadEnv(f"there is no Unity build at {file_name!r}")
    env._get_communicator = lambda worker_id, base_port, _: _communicator(base_port + worker_id, wait)
    options["timeout_wait"] = 5  # left with one use: how long close() waits for the player
    try:
        construct(env, file_name=file_name, **options)
    except exception.UnityTimeOutException:
        raise ConnectionError(_advice(file_name, env._port, wait)) from None
    except exception.UnityWorkerInUseException:
        raise ConnectionError(
            f"port {env._port} is in use: end the trainer or player that holds it"
        ) from None
    env._communicator.timeout_wait = _A_YEAR  # from here on, the pool's deadlines apply


def _channels(time_scale: float, given: Any) -> list[Any]:
    from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel
    from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel
    from mlagents_envs.side_channel.stats_side_channel import StatsSideChannel

    make = find_callable(given) if isinstance(given, str) else given
    if given and not make:
        raise BadEnv(f"side_channels must name a function, as in 'my_package.unity:channels', not {given!r}")
    engine = EngineConfigurationChannel()
    engine.set_configuration_parameters(time_scale=time_scale, target_frame_rate=-1, capture_frame_rate=60)
    theirs = list(make()) if make else []
    for channel in theirs:
        if channel.channel_id == engine.channel_id:  # their settings come later, and win
            channel.message_queue[:0] = engine.message_queue
    taken = {channel.channel_id for channel in theirs}
    ours = (engine, EnvironmentParametersChannel(), StatsSideChannel())
    return theirs + [channel for channel in ours if channel.channel_id not in taken]


def _advice(file_name: str | None, port: int, wait: float) -> str:
    if file_name is None:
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
    import grpc
    from mlagents_envs import rpc_communicator as rpc
    from mlagents_envs.exception import UnityTimeOutException, UnityWorkerInUseException

    class Communicator(rpc.RpcCommunicator):
        """ML-Agents' end of the connection to a player on this machine."""

        def create_server(self) -> None:
            # The original listens on every interface, and has no authentication.
            self.check_port(self.port)
            self.server = grpc.server(ThreadPoolExecutor(max_workers=10))
            self.unity_to_external = rpc.UnityToExternalServicerImplementation()
            rpc.add_UnityToExternalProtoServicer_to_server(self.unity_to_external, self.server)
            try:
                self.server.add_insecure_port(f"127.0.0.1:{self.port}")
            except RuntimeError:
                raise UnityWorkerInUseException(self.worker_id) from None
            self.server.start()
            self.is_open = True

        def poll_for_timeout(self, poll_callback: Any = None) -> None:
            # The original polls every tenth of its timeout: for a short one, in a busy loop.
            began = time.monotonic()
            while not self.unity_to_external.parent_conn.poll(0.5):
                waited = time.monotonic() - began
                if poll_callback is not None and waited > _SUPERVISORS_TURN:
                    poll_callback()  # it raises if the player is dead
                if waited > self.timeout_wait:
                    raise UnityTimeOutException("the player took too long to respond")

    return Communicator(0, port, wait)
