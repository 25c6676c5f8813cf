"""ML-Agents' `SubprocessEnvManager`, in which a failed player disturbs no other."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from vecenv.compat._options import make_arguments
from vecenv.errors import RestartLimitError, SpecMismatchError
from vecenv.factory import make
from vecenv.options import RestartPolicy, Timeouts

try:
    from mlagents.trainers.env_manager import EnvironmentStep, EnvManager
    from mlagents.trainers.settings import EnvironmentSettings, ParameterRandomizationSettings
    from mlagents_envs.side_channel.engine_configuration_channel import EngineConfig
    from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel

    from vecenv.compat._unity import UnityPlayer, View
except ImportError as error:
    raise ImportError(
        f"vecenv.compat.mlagents needs ML-Agents ({error}): run `pip install mlagents`"
    ) from error

__all__ = ["SubprocessEnvManager"]


def _restart_policy(settings: Any) -> RestartPolicy:
    """ML-Agents' own default, one restart a minute, would end a long run."""
    default = EnvironmentSettings()
    count = settings.restarts_rate_limit_n
    window = settings.restarts_rate_limit_period_s
    if (count, window) == (default.restarts_rate_limit_n, default.restarts_rate_limit_period_s):
        return RestartPolicy()
    return RestartPolicy(max_restarts=sys.maxsize if count == -1 else count, window=window)


class SubprocessEnvManager(EnvManager):
    """ML-Agents' class of this name. `vecenv mlagents-learn` puts it in the original's place.

    When a player fails, its agents' unfinished trajectories are dropped, and it is launched again with a new seed.
    The other players go on.

    Args:
        env_factory: Builds a `BaseEnv` from a worker's id and a list of side channels.
        run_options: The trainer's.
        n_env: The number of players.
        **options: Those of `vecenv.make`, such as `restart`, `timeouts` and `memory`.

    Attributes:
        pool: The `vecenv.VectorEnv` beneath, for its `events`, `workers` and `stats()`.

    Raises:
        TypeError: An option cannot apply to a drop-in.
        VecEnvError: As in `vecenv.make`.
    """

    def __init__(
        self, env_factory: Callable[..., Any], run_options: Any, n_env: int = 1, **options: Any
    ) -> None:
        super().__init__()
        settings = run_options.env_settings
        wait = settings.timeout_wait
        engine = EngineConfig(*[getattr(run_options.engine_settings, name) for name in EngineConfig._fields])
        defaults = {
            "restart": _restart_policy(settings),
            "timeouts": Timeouts(start=wait + Timeouts().start, reset=wait, step=wait),
        }
        fixed = {"autoreset_mode": "same_step", "num_workers": n_env, "wrappers": None, "env_kwargs": None}
        players = [functools.partial(UnityPlayer, env_factory, engine, wait)] * n_env
        self.pool: Any = make(
            **make_arguments(type(self).__name__, players, {**defaults, **options}, **fixed)
        )
        is_limited = settings.max_lifetime_restarts not in (-1, EnvironmentSettings().max_lifetime_restarts)
        self._most_restarts = settings.max_lifetime_restarts if is_limited else sys.maxsize
        self._restarts = [0] * n_env
        self._specs: dict[str, tuple[int, Any]] = {}  # each with the first player that had it
        self._idle: dict[int, Any] = {}  # by player: its latest step
        self._decisions: dict[int, dict[str, Any]] = {}  # by player: for the step that it is taking

    @property
    def training_behaviors(self) -> dict[str, Any]:
        return {name: spec for name, (_, spec) in self._specs.items()}

    def set_env_parameters(self, config: dict[str, Any] | None = None) -> None:
        channel = EnvironmentParametersChannel()
        for name, sampler in (config or {}).items():
            if isinstance(sampler, ParameterRandomizationSettings):
                sampler.apply(name, channel)
        self.pool.set_attr("parameters", [channel.message_queue] * self.pool.num_envs)

    def _reset_env(self, config: dict[str, Any] | None = None) -> list[Any]:
        self.set_env_parameters(config)
        views, _ = self.pool.reset()
        return [self._take(player, view, {}) for player, view in enumerate(views)]

    def _step(self) -> list[Any]:
        players = sorted(self._idle)
        for player in players:
            self._decisions[player] = {
                name: self.policies[name].get_action(deciding, player)
                for name, (deciding, _) in self._idle.pop(player).current_all_step_result.items()
                if name in self.policies
            }
        actions = [
            {name: one.env_action for name, one in self._decisions[player].items() if len(one.agent_ids)}
            for player in players
        ]
        self.pool.send(actions, players)
        views, *_, env_ids = self.pool.recv(min_size=1)
        return [
            self._take(player, view, self._decisions[player]) for player, view in zip(env_ids.tolist(), views)
        ]

    def _take(self, player: int, view: View, decisions: dict[str, Any]) -> Any:
        if view.launches > self._most_restarts:
            raise RestartLimitError(
                f"Player {player} has failed {view.launches} times, and max_lifetime_restarts is {self._most_restarts}."
            )
        if view.launches != self._restarts[player]:  # this is a reset, and no outcome of those decisions
            self._restarts[player] = view.launches
            self._forget_agents_of(player)
            decisions = {}
        for name, spec in view.specs.items():
            other, known = self._specs.setdefault(name, (player, spec))
            if spec != known:
                raise SpecMismatchError(
                    f"Player {other} and player {player} disagree about behavior {name!r}: {known}, and {spec}"
                )
        self._idle[player] = EnvironmentStep(view.steps, player, decisions, view.stats)
        return self._idle[player]

    def _forget_agents_of(self, player: int) -> None:
        """ML-Agents' public way, `end_episode`, would drop every player's."""
        for manager in self.agent_managers.values():
            for agent in list(manager._last_step_result):
                if agent.startswith(f"agent_{player}-"):
                    manager._clean_agent_data(agent)
                    manager._clear_group_status_and_obs(agent)

    def close(self) -> None:
        self.pool.close()
