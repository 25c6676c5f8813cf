"""RLlib-style envs: dicts by agent, with "__all__". Ray is never imported."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

from gymnasium import spaces

from vecenv.adapters import base
from vecenv.adapters.agent_groups import Agent
from vecenv.adapters.masks import find_mask
from vecenv.adapters.pettingzoo import NamedAgents
from vecenv.errors import BadData

_ALL = "__all__"


def _roster_of(env: Any) -> list[Hashable] | None:
    for name in ("possible_agents", "_agent_ids", "observation_spaces"):
        if names := getattr(env, name, None):
            return sorted(names, key=str) if isinstance(names, set | frozenset) else list(names)
    names, space = getattr(env, "agents", None), getattr(env, "observation_space", None)
    if not (isinstance(space, spaces.Dict) and isinstance(names, list) and names):
        return None
    return (
        list(space) if all(isinstance(name, str | int) and name in space.spaces for name in names) else None
    )


class Rllib(NamedAgents):
    """Those in a step's observations act next. Rewards for the others wait until they are observed again."""

    KIND = "an RLlib-style env"
    METHODS = ("reset", "step", "possible_agents", "observation_spaces", "action_spaces")

    @classmethod
    def fits(cls, env: Any) -> bool:
        shared = getattr(env, "observation_space", None)
        if not (hasattr(env, "reset") and hasattr(env, "step")) or isinstance(shared, spaces.Tuple | list):
            return False
        derived = any(kind.__name__ == "MultiAgentEnv" for kind in type(env).__mro__)
        has_spaces = isinstance(shared, spaces.Space) or hasattr(env, "observation_spaces")
        return hasattr(env, "get_observation_space") or (
            has_spaces and (derived or _roster_of(env) is not None)
        )

    def _roster(self) -> list[Hashable] | None:
        return _roster_of(self.env)

    def _spaces(self, name: Hashable) -> tuple[spaces.Space, spaces.Space]:
        return self._space("observation", name), self._space("action", name)

    def _space(self, kind: str, name: Hashable) -> spaces.Space:
        if callable(getter := getattr(self.env, f"get_{kind}_space", None)):
            return getter(name)
        space: Any = getattr(self.env, f"{kind}_spaces", None) or getattr(self.env, f"{kind}_space")
        return space[name] if isinstance(space, Mapping) and name in space.keys() else space  # noqa: SIM118

    def begin(self, seed: int | None, options: Mapping[str, Any] | None) -> Any:
        result = base.gymnasium_reset(self.env, base.reset_keywords(self.env), seed, options)
        obs, infos = base.unpack_result(result, "reset", base.RESET_FIELDS)
        self._owed: defaultdict[Hashable, float] = defaultdict(float)
        self._gone: dict[Hashable, Agent] = {}  # some envs go on listing those who have ended
        self._report(obs, {}, {}, infos)
        return infos

    def advance(self, actions: list[tuple[Agent, Any]]) -> Any:
        result = self.env.step({agent.name: action for agent, action in actions})
        obs, rewards, terminated, truncated, infos = base.unpack_result(result, "step", base.STEP_FIELDS)
        if not (isinstance(terminated, Mapping) and isinstance(truncated, Mapping)):
            raise BadData(f"terminated and truncated must be dicts by agent, with {_ALL!r}")
        for name, reward in rewards.items():
            self._owed[name] += base.as_reward(reward)
        self._report(obs, terminated, truncated, infos)
        return infos

    def _report(self, obs: Any, terminated: Any, truncated: Any, infos: Any) -> None:
        self.terminated, self.truncated = bool(terminated.get(_ALL)), bool(truncated.get(_ALL))
        for name, earlier in list(self._gone.items()):
            if name in obs and not (terminated.get(name) or truncated.get(name)):  # it begins another episode
                del self._gone[name]
            else:
                self._pay_late(earlier, obs, self._owed.pop(name, 0.0))
        for name, agent in self._join_newcomers(name for name in obs if name not in self._gone).items():
            if agent.done:
                continue
            timed_out = truncated.get(name) or (self.truncated and not terminated.get(name))
            over = terminated.get(name) or (self.terminated and not truncated.get(name))
            if name in obs or over or timed_out:
                seen, reward = obs.get(name, agent.obs), self._owed.pop(name, 0.0)
                agent.report(seen, reward, bool(over), bool(timed_out), find_mask(seen, infos.get(name)))
            if agent.done:
                self._gone[name] = agent
        self._read_state()
