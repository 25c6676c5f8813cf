"""What a multi-agent pool returns, and the types of all pools' results."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor
else:
    Tensor = object  # annotations must resolve where torch is never imported

# Tensors if the pool has a device, and else NumPy arrays.
ArrayT = TypeVar("ArrayT", bound=Tensor | np.ndarray)
# One array for a Box or a discrete space. Dict and Tuple spaces keep their nesting.
Nested: TypeAlias = ArrayT | dict[str, Any] | tuple[Any, ...]


@dataclass(frozen=True)
class AgentBatch(Generic[ArrayT]):
    """The agents of one behavior. Every field begins with the axes `[envs, agent slots]`.

    Attributes:
        obs: Observations; zero for a slot that is not present.
        reward: Rewards, likewise.
        terminated: The agent's episode has reached a terminal state.
        truncated: It has ended for another reason.
        present: The slot has data in this step. True on an agent's last step.
        active: The agent must act now. Actions for other slots are ignored.
        action_mask: True for each allowed choice, or `None` if no action is discrete.
        agent_id: -1 where not present. `BehaviorSpec.agent_names` maps ids to names.
        group_id: Unity's group, where 0 is no group. `None` for other envs.
        group_reward: Unity's group reward. `None` for other envs.
    """

    obs: Nested[ArrayT]
    reward: ArrayT
    terminated: ArrayT
    truncated: ArrayT
    present: ArrayT
    active: ArrayT
    action_mask: ArrayT | None
    agent_id: ArrayT
    group_id: ArrayT | None
    group_reward: ArrayT | None


@dataclass(frozen=True)
class MultiAgentStep(Generic[ArrayT]):
    """One step or reset of some envs. Arrays begin with the axis `[envs]`.

    Attributes:
        behaviors: The agents, by the name of their behavior.
        new_behaviors: The names first seen in this step.
        state: The global state, or `None` if the envs have none.
        team_reward: The reward that all agents share, or `None`.
        first: These observations begin an episode.
        terminated: The env as a whole has reached a terminal state.
        truncated: Its episode has ended for another reason.
        crashed: That reason was a failure, so the row is no real transition.
        env_ids: The env of each row.
        infos: One dict for each env, as it gave it.
        final: In same-step mode, if an env ended: this step as it was before any reset. Else `None`.
    """

    behaviors: dict[str, AgentBatch[ArrayT]]
    new_behaviors: tuple[str, ...]
    state: Nested[ArrayT] | None
    team_reward: ArrayT | None
    first: ArrayT
    terminated: ArrayT
    truncated: ArrayT
    crashed: ArrayT
    env_ids: np.ndarray
    infos: list[dict[Any, Any]]
    final: MultiAgentStep[ArrayT] | None
