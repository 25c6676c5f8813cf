"""PettingZoo envs, parallel and turn-based."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from gymnasium import spaces

from vecenv.adapters import base
from vecenv.adapters.agent_groups import Agent
from vecenv.adapters.agents import AgentsAdapter
from vecenv.adapters.masks import find_mask
from vecenv.data.descriptions import Behavior
from vecenv.errors import BadData


class NamedAgents(AgentsAdapter):
    """Agents with names, who may come and go."""

    def describe(self) -> None:
        roster = self._roster()
        self._fixed = roster is not None
        self.enrol((name, *self._spaces(name)) for name in roster or ())
        # state() always exists, and raises where there is none.
        for layer in (self.env, getattr(self.env, "unwrapped", None)):
            if isinstance(space := getattr(layer, "state_space", None), spaces.Space):
                self.description.state_space = space
                break

    def _roster(self) -> Any:
        return getattr(self.env, "possible_agents", None)

    def _spaces(self, name: Hashable) -> tuple[spaces.Space, spaces.Space]:
        return self.env.observation_space(name), self.env.action_space(name)

    def _join_newcomers(self, alive: Iterable[Hashable]) -> dict[Hashable, Agent]:
        """Everyone who has a slot, newcomers included."""
        known = {agent.name: agent for agent in self.agents}
        for name in alive:
            if name not in known:
                known[name] = self._admit(name)
        return known

    def _admit(self, name: Hashable) -> Agent:
        if not self._fixed:
            return self.join(name, self.group_of(name, Behavior(*self._spaces(name), named=True)))
        if not self.is_enrolled(name):
            self.enrol([(name, *self._spaces(name))])
        return self.join(name)

    def _pay_late(self, earlier: Agent, obs: Any, reward: Any) -> None:
        """An agent that has ended gets one more last row, if the env gives it a further reward."""
        if base.as_reward(reward):
            self._admit(earlier.name).report(
                obs.get(earlier.name, earlier.obs), reward, earlier.terminated, earlier.truncated
            )

    def _read_state(self) -> None:
        if self.description.state_space is not None:
            self.state = self.env.state()

    def _conclude(self) -> None:
        self._read_state()
        for agent in self.agents:
            if not agent.done:
                return
        self.terminated = all(agent.terminated for agent in self.agents)
        self.truncated = any(agent.truncated for agent in self.agents)


class Parallel(NamedAgents):
    """A PettingZoo env whose agents all act at once."""

    KIND = "a parallel PettingZoo env"
    METHODS = ("reset", "step", "observation_space(agent)", "action_space(agent)")

    @classmethod
    def fits(cls, env: Any) -> bool:
        return all(callable(getattr(env, name.partition("(")[0], None)) for name in cls.METHODS)

    def begin(self, seed: int | None, options: Mapping[str, Any] | None) -> Any:
        obs, infos = base.unpack_result(
            self.env.reset(seed=seed, options=options), "reset", base.RESET_FIELDS
        )
        self._gone: dict[Hashable, Agent] = {}  # some envs go on listing those who have ended
        self._report(obs, {}, {}, {}, infos)
        return infos

    def advance(self, actions: list[tuple[Agent, Any]]) -> Any:
        result = self.env.step({agent.name: action for agent, action in actions})
        self._report(*base.unpack_result(result, "step", base.STEP_FIELDS))
        return result[4]

    def _report(self, obs: Any, rewards: Any, terminated: Any, truncated: Any, infos: Any) -> None:
        listed, gone = self.env.agents, self._gone
        if gone:
            listed = [name for name in listed if not (name in gone and _over(name, terminated, truncated))]
        alive, known = set(listed), self._join_newcomers(listed)
        # One who joined and ended within this step is already unlisted. Other keys need not be agents.
        for name in obs:
            if name not in known and name not in gone and _over(name, terminated, truncated):
                known[name] = self._admit(name)
        for name in [name for name in rewards if name in gone and name not in known] if gone else ():
            self._pay_late(gone[name], obs, rewards[name])
        for name, agent in known.items():
            if name not in obs and name in alive and not _over(name, terminated, truncated):
                raise BadData(f"agent {name!r} is in env.agents, but has no observation")
            timed_out = bool(truncated.get(name, False))
            over = terminated.get(name, False) or (name not in alive and not timed_out)
            seen = obs.get(name, agent.obs)
            agent.report(seen, rewards.get(name, 0.0), over, timed_out, find_mask(seen, infos.get(name)))
            if agent.done:
                gone[name] = agent
        self._conclude()


def _over(name: Hashable, terminated: Any, truncated: Any) -> bool:
    return bool(terminated.get(name) or truncated.get(name))


class TurnBased(NamedAgents):
    """A PettingZoo env whose agents act in turn."""

    KIND = "a turn-based PettingZoo env"
    METHODS = ("reset", "step", "last", "observe", "agent_iter")

    def describe(self) -> None:
        super().describe()
        self.description.metadata["turn_based"] = True

    def begin(self, seed: int | None, options: Mapping[str, Any] | None) -> Any:
        self.env.reset(seed=seed, options=options)
        return self._next_turn()

    def advance(self, actions: list[tuple[Agent, Any]]) -> Any:
        self.env.step(actions[0][1] if actions else None)
        return self._next_turn()

    def _next_turn(self) -> dict[Hashable, Any]:
        """Report everyone who has finished, and then the one who must act."""
        infos = {}
        while self.env.agents:
            name = self.env.agent_selection
            agent = self._join_newcomers(self.env.agents)[name]
            if agent.done:
                raise BadData(f"agent {name!r} got another turn after its last step")
            obs, reward, terminated, truncated, infos[name] = self.env.last()
            agent.report(obs, reward, terminated, truncated, find_mask(obs, infos[name]))
            if not agent.done:
                break
            self.env.step(None)
        alive = set(self.env.agents)
        for agent in self.agents:
            if agent.name not in alive and not agent.done:  # removed without a last turn
                agent.report(agent.obs, terminated=True)
        self._conclude()
        return infos
