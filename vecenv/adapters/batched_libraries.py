"""What can be told of a vector env before it runs, and the habits of the libraries that make them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gymnasium.vector import AutoresetMode

from vecenv.data.batched_infos import FINAL_OBS_KEYS
from vecenv.errors import BadEnv
from vecenv.guest.layers import layers

NAME_THE_MODE = "Pass its mode as autoreset_mode=: 'same_step' if it resets an env in the step that ends it"
# Many of their envs reset in the same step, and do not say so.
_UNCLEAR_PACKAGES = {"isaaclab", "omni", "mjlab", "mani_skill", "pufferlib"}


def _all_layers(env: Any) -> list[Any]:
    return [*layers(env), getattr(env, "unwrapped", env)]


def _packages(layer: Any) -> set[str]:
    return {kind.__module__.partition(".")[0] for kind in type(layer).__mro__}


def envpool_config(env: Any) -> Mapping[str, Any] | None:
    """`None` unless it is one of EnvPool's."""
    for layer in _all_layers(env):
        if "envpool" in _packages(layer):
            return layer.config
    return None


def check_envpool(config: Mapping[str, Any]) -> None:
    """Its results must have a row for each env, in order."""
    if config["max_num_players"] > 1:
        raise BadEnv(
            f"this EnvPool env has {config['max_num_players']} players, with a row for each, but batched=True "
            "is for envs with one agent. Use the game's PettingZoo env with vecenv.make_multi_agent"
        )
    if config["batch_size"] not in (0, config["num_envs"]):
        raise BadEnv(
            "with a batch_size, EnvPool steps only some of its envs at a time. Leave it out, and give it to "
            "the pool's recv or rollout"
        )


def autoreset_mode(env: Any, metadata: Mapping[str, Any], given: AutoresetMode | None) -> AutoresetMode:
    """The one that the env names, or else the one given, or else Gymnasium's default."""
    named = metadata.get("autoreset_mode", getattr(env, "autoreset_mode", None))
    if named is not None:
        return AutoresetMode(named)
    if given is not None:
        return given
    for layer in _all_layers(env):
        if _packages(layer) & _UNCLEAR_PACKAGES or _mentions_final_obs(layer):
            raise BadEnv(
                f"{type(layer).__name__} names no autoreset mode, and may not reset on the next step. "
                f"{NAME_THE_MODE}, or else 'next_step' or 'disabled'"
            )
    return AutoresetMode.NEXT_STEP


def _mentions_final_obs(layer: Any) -> bool:
    """In its `step`. The infos themselves would show it only once an episode has ended, in mid-run."""
    if type(layer).__module__.startswith("gymnasium."):  # its wrappers serve every mode
        return False
    code = getattr(getattr(type(layer), "step", None), "__code__", None)
    for constant in getattr(code, "co_consts", ()):
        names = constant if isinstance(constant, tuple) else [constant]
        if any(name in FINAL_OBS_KEYS for name in names):
            return True
    return False
