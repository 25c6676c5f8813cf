"""What `play` is given, and what it records."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vecenv.options import check_count


@dataclass(frozen=True)
class Task:
    """One episode for `play`.

    Args:
        seed: For its reset, and for the env's global generators. By default one is derived from the pool's seed
            and the task's place in the list.
        options: For its reset, on top of those from `set_reset_options`.
        attrs: Attributes that the env has for this episode only. They are set before the reset.
        env_kwargs: On top of the pool's. An env that was built with others is built again.

    Raises:
        TypeError: An argument has a bad type.
        ValueError: The seed is negative.

    Example:
        >>> vecenv.Task(seed=3, options={"level": 2})
        Task(seed=3, options={'level': 2})
    """

    seed: int | None = None
    options: Mapping[str, Any] | None = None
    attrs: Mapping[str, Any] | None = None
    env_kwargs: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.seed is not None:
            object.__setattr__(self, "seed", check_count("a task's seed", self.seed, 0))
        for name in ("options", "attrs", "env_kwargs"):
            given = getattr(self, name)
            if given is None:
                continue
            if not isinstance(given, Mapping):
                raise TypeError(f"a task's {name} must be a dict or None, not {given!r:.80}")
            if name != "options" and not all(isinstance(key, str) for key in given):
                raise TypeError(f"the keys of a task's {name} must be names, not {list(given)!r:.80}")
            object.__setattr__(self, name, dict(given))  # a generator may fill one dict again and again

    def __hash__(self) -> int:
        return hash(self.seed)

    def __repr__(self) -> str:
        given = ", ".join(f"{name}={value!r}" for name, value in vars(self).items() if value is not None)
        return f"Task({given})"


@dataclass(frozen=True)
class EpisodeSteps:
    """The steps of one episode. Arrays begin with the axis `[steps]`, and a leaf with no fixed shape is a list.

    With several agents, all but `extras` are dicts by behavior, of `[steps, agent slots, ...]`.

    Attributes:
        obs: What the env showed before each step.
        actions: What the policy chose.
        reward: What came of each action.
        extras: The policy's other outputs, by name. Each step of a chunk has those of its call.
        last_obs: What it showed after the last step. It has no time axis.
        active: With several agents, those that had to act. Else `None`.
    """

    obs: Any
    actions: Any
    reward: Any
    extras: dict[str, Any]
    last_obs: Any
    active: Any = None
