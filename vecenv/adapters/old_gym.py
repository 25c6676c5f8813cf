"""Envs of Gym 0.21 to 0.26, dressed as Gymnasium envs. Gym itself is never imported."""

from __future__ import annotations

import functools
import itertools
import warnings
from typing import Any

import gymnasium
from gymnasium import spaces

from vecenv.adapters.base import reset_takes
from vecenv.data.plain_spaces import plain_space
from vecenv.guest.layers import layers, owns


def _from_gym(kind: Any) -> bool:
    return any(base.__module__.split(".")[0] == "gym" for base in getattr(kind, "__mro__", ()))


def is_old_wrapper(wrapper: Any) -> bool:
    return _from_gym(wrapper.func if isinstance(wrapper, functools.partial) else wrapper)


def modernize(env: Any) -> Any:
    """`env` itself, unless it is an old Gym env."""
    if isinstance(env, gymnasium.Env):
        return env
    found = [getattr(env, name, None) for name in ("observation_space", "action_space")]
    old = all(_from_gym(type(space)) for space in found) or (_from_gym(type(env)) and None not in found)
    return OldGym(env) if old else env


def convert_space(space: Any) -> spaces.Space:
    return space if isinstance(space, spaces.Space) else plain_space(space)


def give_seed(env: Any, seed: int) -> None:
    """Through the env's `seed` method, if it has one that takes a seed. Procgen's takes nothing."""
    if not hasattr(env, "seed"):
        return
    try:
        env.seed(seed)
    except TypeError as error:
        # No signature shows this through a wrapper, or from another Python.
        if "seed() takes" not in str(error):
            raise
        warnings.warn(
            "This env's seed() takes no seed. Give the factory a parameter named ctx, and hand ctx.seed to the "
            "env's constructor.",
            stacklevel=1,
        )


class OldGym(gymnasium.Env):
    """An env of the old Gym, with Gymnasium's interface."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.observation_space = convert_space(env.observation_space)
        self.action_space = convert_space(env.action_space)
        self.metadata = dict(getattr(env, "metadata", None) or {})
        self.metadata.setdefault("render_modes", self.metadata.get("render.modes", []))
        self.render_mode = getattr(env, "render_mode", None)
        # Most wrappers pass any keyword on, but some were written before there were any.
        innermost = getattr(env, "unwrapped", env)
        path = [innermost, *itertools.takewhile(lambda layer: layer is not innermost, layers(env))]
        self._keywords = {name for name in ("seed", "options") if all(reset_takes(one, name) for one in path)}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        given = {name: value for name, value in (("seed", seed), ("options", options)) if value is not None}
        if seed is not None and "seed" not in self._keywords:
            give_seed(self.env, seed)
        if options and "options" not in self._keywords:
            raise TypeError(f"this old Gym env's reset takes no options, but it was given {options!r}")
        result = self.env.reset(**{name: given[name] for name in self._keywords if name in given})
        return result if self._has_info(result) else (result, {})

    def _has_info(self, result: Any) -> bool:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            return False
        space = self.observation_space
        if isinstance(space, spaces.Tuple) and len(space) == 2 and isinstance(space[1], spaces.Dict):
            return set(result[1]) != set(space[1].spaces)  # a bare observation looks just like the pair
        return True

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        if len(result) != 4:
            return result
        obs, reward, done, info = result
        timed_out = bool(info.get("TimeLimit.truncated", False))
        if isinstance(done, list | tuple):
            done = all(done)
        return obs, reward, bool(done) and not timed_out, bool(done) and timed_out, info

    def render(self, *args: Any, **kwargs: Any) -> Any:
        if self.render_mode is None and not args and "rgb_array" in self.metadata["render_modes"]:
            kwargs.setdefault("mode", "rgb_array")
        return self.env.render(*args, **kwargs)

    def close(self) -> None:
        self.env.close()

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        # Old wrappers forward reads but not writes.
        owners = [layer for layer in layers(self.env) if owns(layer, name)]
        if owners or force:
            setattr(owners[0] if owners else self.env, name, value)
        return bool(owners) or force
