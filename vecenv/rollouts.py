"""What a policy gives a rollout, and what a rollout gives the learner."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Generic

import numpy as np

from vecenv.steps import ArrayT, MultiAgentStep, Nested
from vecenv.tasks import EpisodeSteps, Task
from vecenv.transitions import AgentDecisions, OpenDecisions


class PolicyOutput:
    """A policy's actions, with further values for the rollout to keep.

    Args:
        actions: As for `step`, for the envs that the policy was given.
        **extras: Tensors or arrays with a row for each of those envs, or dicts and tuples of them. In a
            rollout with `hidden=`, the one named `hidden` is the policy's next recurrent state.
    """

    def __init__(self, actions: Any, **extras: Any) -> None:
        self.actions = actions
        self.extras = extras

    def __repr__(self) -> str:
        extras = "".join(f", {name}={value!r}" for name, value in self.extras.items())
        return f"PolicyOutput({self.actions!r}{extras})"


@dataclass(frozen=True)
class Episode:
    """An episode that has ended.

    Attributes:
        env_id: The env that played it.
        total_reward: As the pool saw it, after wrappers. With several agents it sums the team reward,
            or else every agent's.
        length: Its env steps. A crash row is none.
        crashed: A failure truncated it.
        info: The numbers, strings and small arrays of its last info, nested ones too.
        score: The return that the env's innermost `Monitor` or `RecordEpisodeStatistics` has counted, and with
            no such wrapper `total_reward`.
        task: From `play`: its task. An int has become a `Task` with that seed.
        index: From `play`: the task's place in the list.
        steps: From `play(record=True)`: its `obs`, `actions`, `reward` and `extras`, each with a time axis.
        agent_rewards: With several agents, each one's return, by its name. It is empty if the episode has crashed.
    """

    env_id: int
    total_reward: float
    length: int
    crashed: bool
    info: dict[Any, Any]
    score: float = math.nan
    task: Task | None = None
    index: int | None = None
    steps: EpisodeSteps | None = None
    agent_rewards: dict[Any, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if math.isnan(self.score):
            object.__setattr__(self, "score", self.total_reward)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """One that was stored may lack the later fields."""
        vars(self).update({"task": None, "index": None, "steps": None, "agent_rewards": {}, **state})
        self.__post_init__()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Episode) and _equal(vars(self), vars(other))

    def __repr__(self) -> str:
        shown = [name for name, value in vars(self).items() if value is not None and name != "steps"]
        if not self.agent_rewards:
            shown.remove("agent_rewards")
        return f"Episode({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"


def _equal(one: Any, other: Any) -> bool:
    if isinstance(one, Task | EpisodeSteps) and type(one) is type(other):
        return _equal(vars(one), vars(other))
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_equal, one, other))
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_equal(one[key], other[key]) for key in one)
    return one is other or bool(np.array_equal(_on_host(one), _on_host(other)))


def _on_host(value: Any) -> Any:
    return value.tolist() if hasattr(value, "requires_grad") else value


@dataclass(frozen=True, eq=False)
class Rollout(Generic[ArrayT]):
    """Some steps of every env. Arrays begin with the axes `[steps, envs]`, and are the caller's own.

    Attributes:
        obs: What the policy saw.
        first: That observation begins an episode.
        actions: What the policy chose, in the dtype that the env got.
        extras: Its other outputs, by name.
        reward: What came of the action.
        terminated: It reached a terminal state.
        truncated: The episode ended for another reason.
        crashed: That reason was a failure.
        valid: The row is a real transition. It is not for a crash, nor in next-step mode for the step
            whose action is ignored.
        infos: The values of the keys that were asked for, or zero.
        last_obs: `[envs, ...]`: where the next rollout begins.
        last_first: `[envs]`: that observation begins an episode.
        hidden: With `hidden=`: the recurrent state that each step saw.
        last_hidden: `[envs, ...]`: that state for the next rollout.
    """

    obs: Nested[ArrayT]
    first: ArrayT
    actions: Nested[ArrayT]
    extras: dict[str, Any]
    reward: ArrayT
    terminated: ArrayT
    truncated: ArrayT
    crashed: ArrayT
    valid: ArrayT
    infos: dict[Any, ArrayT]
    last_obs: Nested[ArrayT]
    last_first: ArrayT
    # Each property's value, or until its first use a function that builds it. Stored rollouts have this too.
    _later: dict[str, Any] = field(repr=False)
    hidden: Any = None
    last_hidden: Any = None

    def _get(self, name: str) -> Any:
        if callable(self._later[name]):
            self._later[name] = self._later[name]()
        return self._later[name]

    @property
    def next_obs(self) -> Nested[ArrayT]:
        """The true successor of `obs`, never a reset's observation."""
        return self._later["next_obs"]

    @property
    def episodes(self) -> list[Episode]:
        """Those that ended in these steps, oldest first."""
        return self._get("episodes")

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds data alone, and so names nothing internal."""
        return {**vars(self), "_later": {name: self._get(name) for name in self._later}}


@dataclass(frozen=True, eq=False)
class MultiAgentRollout(Generic[ArrayT]):
    """Some steps of every multi-agent env. Arrays begin with the axes `[steps, envs]`.

    Behaviors and slots that appeared meanwhile are not present in earlier rows.

    Attributes:
        seen: What the policy acted on.
        result: What came back, before any reset.
        last: Where the next rollout begins. It has no time axis.
        actions: By behavior, what the policy chose.
        extras: Its other outputs, by name.
        valid: The row is a real transition. Also mask with `seen`'s `active`.
        episodes: Those that ended in these steps, oldest first.
        infos: The values of the keys that were asked for, or zero.
        hidden: With `hidden=`: the recurrent state that each step saw.
        last_hidden: `[envs, ...]`: that state for the next rollout.
    """

    seen: MultiAgentStep[ArrayT]
    result: MultiAgentStep[ArrayT]
    last: MultiAgentStep[ArrayT]
    actions: dict[str, Nested[ArrayT]]
    extras: dict[str, Any]
    valid: ArrayT
    episodes: list[Episode]
    infos: dict[Any, ArrayT]
    hidden: Any = None
    last_hidden: Any = None
    # By behavior, from the rollout before. `None` if this one does not go on from one.
    _open: dict[str, OpenDecisions] | None = field(default=None, repr=False)

    def transitions(self, behavior: str) -> Rollout[ArrayT]:
        """Give each agent's own decisions, with the reward gathered until its next, and its next observation.

        A decision whose outcome is not yet known opens its column in the pool's next rollout.

        Args:
            behavior: The agents' behavior.

        Returns:
            A rollout with a column for each of its slots, env by env. A column has no gaps, and `valid` is false
            in the padding at its end.

        Raises:
            ValueError: There is no such behavior.
        """
        if behavior not in self.seen.behaviors:
            raise ValueError(f"there is no behavior {behavior!r}; there are {list(self.seen.behaviors)}")
        fields = AgentDecisions(self, behavior, (self._open or {}).get(behavior)).as_columns()
        later = {"next_obs": fields.pop("next_obs"), "episodes": self.episodes}
        return Rollout(**fields, _later=later)
