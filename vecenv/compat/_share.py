"""The envs of MAPPO and HARL, for their drop-in. Their values travel as they are, so that nothing is converted."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np

from vecenv.adapters import base
from vecenv.adapters.old_gym import give_seed
from vecenv.adapters.smac_game import SmacGame
from vecenv.compat._adapters import Passing

_RESET_FIELDS = "obs", "share_obs", "available_actions"
_SHORT_STEP_FIELDS = "obs", "rewards", "dones", "infos"
_STEP_FIELDS = "obs", "share_obs", "rewards", "dones", "infos", "available_actions"


def dicts_in(infos: Any) -> list[Any]:
    """An env gives one for each agent, or one for the team."""
    return [infos] if isinstance(infos, Mapping) else list(infos)


class ShareEnv(gymnasium.Env):
    """It observes what a reset returns. A step's other values are in `info["team"]`.

    An env that does not `share` gives its observations alone, as MAPPO's particle envs do.
    """

    def __init__(self, factory: Callable[[], Any], shares: bool) -> None:
        self._shares = shares
        self.env = factory()
        self.observation_space = gymnasium.Space()
        self.action_space = gymnasium.Space()
        self.game = SmacGame(self.env)

    def describe_team(self) -> tuple[Any, Any, Any, int]:
        env = self.env
        count = env.n_agents if hasattr(env, "n_agents") else len(env.action_space)
        return env.observation_space, env.share_observation_space, env.action_space, count

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:  # else a rebuilt env would replay its episodes
            give_seed(self.env, seed)
            self.game.find()
        with self.game.watching():
            result = self.env.reset()
        return tuple(base.unpack_result(result, "reset", _RESET_FIELDS)) if self._shares else (result,), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        with self.game.watching():
            result = self.env.step(action)
        if self._shares:
            obs, share_obs, rewards, dones, infos, available = base.unpack_result(
                result, "step", _STEP_FIELDS
            )
            view: tuple[Any, ...] = obs, share_obs, available
        else:
            obs, rewards, dones, infos = base.unpack_result(result, "step", _SHORT_STEP_FIELDS)
            view = (obs,)
        done = bool(np.all(dones))
        timed_out = done and bool(dicts_in(infos)[0].get("bad_transition"))
        self.game.has_ended = self.game.has_ended or done
        return (
            view,
            float(np.mean(rewards)),
            done and not timed_out,
            timed_out,
            {"team": (rewards, dones, infos)},
        )

    def draw(self, mode: str) -> Any:
        return self.env.render(mode=mode)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        setattr(self.env, name, value)
        return True

    def close(self) -> None:
        self.env.close()


class Share(Passing):
    """The adapter of a `ShareEnv`, which may be a StarCraft game."""

    READ_ONLY = ("render", "draw", "describe_team")

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._game: SmacGame = self.env.unwrapped.game
        self.keeps_spares_episode = bool(self._game)

    def _describe(self) -> None:
        super()._describe()
        if self.env.unwrapped.game:
            self.description.replayable = False

    @property
    def must_finish_episode(self) -> bool:
        return self._game.must_finish_episode
