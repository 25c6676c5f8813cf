"""The spaces of a pool's agents."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gymnasium import spaces


@dataclass(frozen=True)
class BehaviorSpec:
    """The spaces of one kind of agent.

    Attributes:
        observation_space: One agent's observations.
        action_space: One agent's actions.
        max_agents: The number of agent slots that each env has for it.
        agent_names: The name behind each `agent_id`, or `None` if the agents have only numbers.
    """

    observation_space: spaces.Space
    action_space: spaces.Space
    max_agents: int
    agent_names: Mapping[int, Any] | None = None
