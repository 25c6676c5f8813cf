"""One adapter for each kind of env, and the choice between them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gymnasium.vector import VectorEnv

from vecenv.adapters import old_gym
from vecenv.adapters.agents import AgentsAdapter
from vecenv.adapters.base import Adapter
from vecenv.adapters.batched import Batched
from vecenv.adapters.gym_agents import GymAgents
from vecenv.adapters.pettingzoo import Parallel, TurnBased
from vecenv.adapters.rllib import Rllib
from vecenv.adapters.row_writer import RowWriter
from vecenv.adapters.single import SingleAgent
from vecenv.adapters.smac import Smac
from vecenv.adapters.unity import Unity
from vecenv.errors import BadEnv
from vecenv.transport.messages import Setup

# The first that fits is used, so the more specific come first.
_SEVERAL: tuple[type[AgentsAdapter], ...] = (Unity, Smac, TurnBased, Parallel, Rllib, GymAgents)


def wrap(env: Any, wrapper: Callable[[Any], Any]) -> Any:
    return wrapper(env if old_gym.is_old_wrapper(wrapper) else old_gym.modernize(env))


def adapt(env: Any, index: int, writer: RowWriter, progress: memoryview, setup: Setup) -> Adapter:
    name, agents = type(env).__name__, setup.agents
    if setup.batched:
        if not Batched.fits(env):
            raise BadEnv(f"batched=True needs a vector env, with {', '.join(Batched.METHODS)}; not a {name}")
        return Batched(env, index, writer, progress, setup.mode)
    if agents is None and isinstance(env, VectorEnv) and env.num_envs > 1:
        raise BadEnv(
            f"{name} is already a vector of {env.num_envs} envs: pass batched=True, and a factory that takes "
            "num_envs"
        )
    env = old_gym.modernize(env)
    if agents is None and SingleAgent.fits(env):
        kind = SingleAgent if setup.adapter is None else setup.adapter.open()
        return kind(env, index, writer, progress)
    for kind in _SEVERAL:
        if kind.fits(env):
            if agents is None:
                raise BadEnv(f"{name} is {kind.KIND}, with several agents: use vecenv.make_multi_agent")
            return kind(env, index, writer, progress, **agents.open())
    sought = "; ".join(f"{', '.join(kind.METHODS)} ({kind.KIND})" for kind in reversed(_SEVERAL))
    raise BadEnv(f"the factory returned a {name}, which is no known kind of env. Looked for: {sought}")
