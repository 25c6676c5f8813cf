"""Stable-Baselines3's `SubprocVecEnv` with restarts, and a pool of several agents as its `VecEnv`."""

from __future__ import annotations

import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv.compat._options import pool_arguments, through_a_pipe
from vecenv.compat._pool import DropInPool
from vecenv.data.spaces import to_numpy
from vecenv.nests import map_leaves
from vecenv.steps import MultiAgentStep
from vecenv.vector.agents.pool import MultiAgentVectorEnv

try:
    from stable_baselines3.common.vec_env import VecEnv
except ImportError as error:
    raise ImportError(
        "vecenv.compat.sb3 needs Stable-Baselines3: run `pip install stable-baselines3`, or install vecenv's extra `sb3`"
    ) from error

__all__ = ["AgentsVecEnv", "SubprocVecEnv"]


class SubprocVecEnv(VecEnv):
    """Stable-Baselines3's class of this name, with restarts. Its methods are the original's.

    An episode that cannot be replayed after a failure ends as if by a time limit, with `info["crashed"]` set.

    Args:
        env_fns: A function for each env, which builds it.
        start_method: This changes nothing.
        **options: Those of `vecenv.make`, such as `restart` and `timeouts`.

    Attributes:
        pool: The `vecenv.VectorEnv` beneath, for its `events`, `workers`, `stats()` and checkpoints.

    Raises:
        TypeError: An option cannot apply to a drop-in.
        VecEnvError: As in `vecenv.make`.
    """

    def __init__(
        self, env_fns: Sequence[Callable[[], Any]], start_method: str | None = None, **options: Any
    ) -> None:
        fixed: dict[str, Any] = {"autoreset_mode": "same_step", "copy": True}
        self.pool = DropInPool(*pool_arguments("SubprocVecEnv", list(env_fns), options, **fixed))
        self.waiting = self.closed = False
        super().__init__(
            self.pool.num_envs, self.pool.single_observation_space, self.pool.single_action_space
        )

    def reset(self) -> Any:
        self.waiting, options = False, [one or None for one in self._options]
        obs, self.reset_infos = through_a_pipe(self.pool.reset_each, self._seeds, options)
        self._reset_seeds()
        self._reset_options()
        return obs

    def step_async(self, actions: np.ndarray) -> None:
        self.pool.send_each(actions)
        self.waiting = True

    def step_wait(self) -> Any:
        self.waiting = False
        steps = through_a_pipe(self.pool.recv_each)
        for info, timed_out in zip(steps.infos, (steps.truncated & ~steps.terminated).tolist()):
            info["TimeLimit.truncated"] = timed_out
        for env, last in steps.final_obs.items():
            self.reset_infos[env], steps.infos[env]["terminal_observation"] = steps.reset_infos[env], last
            if steps.crashed[env]:
                steps.infos[env]["crashed"] = True
        return steps.obs, steps.reward, steps.terminated | steps.truncated, steps.infos

    def close(self) -> None:
        self.closed = True
        self.pool.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        if self.render_mode == "rgb_array":
            return list(self.pool.render())
        warnings.warn(f"images need render_mode='rgb_array', not {self.render_mode!r}", stacklevel=2)
        return [None] * self.num_envs

    def _ids(self, indices: Any) -> list[int]:
        return [range(self.num_envs)[index] for index in self._get_indices(indices)]

    def has_attr(self, attr_name: str) -> bool:
        return all(self.pool.ask("has_attr", attr_name, None, None))

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return self._ask("get_attr", attr_name, None, indices)

    def _ask(self, verb: str, name: str, argument: Any, indices: Any) -> list[Any]:
        return self.pool.ask(verb, name, argument, self._ids(indices))

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        ids = self._ids(indices)
        self.pool.set_attr(attr_name, [value] * len(ids), ids)

    def env_method(
        self, method_name: str, *method_args: Any, indices: Any = None, **method_kwargs: Any
    ) -> list[Any]:
        return self._ask("call", method_name, (method_args, method_kwargs), indices)

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        return self._ask(
            "is_wrapped", f"{wrapper_class.__module__}.{wrapper_class.__qualname__}", None, indices
        )


class AgentsVecEnv(VecEnv):
    """A pool of several agents, with one row for each agent slot, env by env. All agents share one policy.

    All rows of an env are done together, as its episode ends. Until then a slot that has no agent shows zeros, and
    gets no reward. An episode that cannot be replayed after a failure ends as in `SubprocVecEnv`.

    Args:
        pool: From `make_multi_agent`, in same-step mode. Closing this closes the pool.

    Raises:
        ValueError: The agents take turns, have unequal spaces or no known number, or the mode is another.
    """

    def __init__(self, pool: MultiAgentVectorEnv[Any]) -> None:
        self.pool = pool
        self._specs = specs = pool.behavior_specs
        if pool.autoreset_mode != AutoresetMode.SAME_STEP:
            raise ValueError("Stable-Baselines3 needs autoreset_mode='same_step'")
        if pool.metadata.get("turn_based"):
            raise ValueError(
                "these agents take turns, so a row would lack its outcome: use rollout() and transitions()"
            )
        self._slots = sum(spec.max_agents for spec in specs.values())
        if not self._slots:
            raise ValueError("the number of agents must be known beforehand: give the env possible_agents")
        first, *others = [(spec.observation_space, spec.action_space) for spec in specs.values()]
        if any(other != first for other in others):
            raise ValueError(
                f"one policy needs equal spaces, but the behaviors {list(specs)} have different ones"
            )
        self._masks: Any = None
        super().__init__(pool.num_envs * self._slots, *first)

    def _rows(self, step: MultiAgentStep[Any], field: str) -> Any:
        slots = {name: agents.active.shape[1] for name, agents in step.behaviors.items()}
        if slots != {name: spec.max_agents for name, spec in self._specs.items()}:
            raise ValueError(
                f"the number of rows is fixed, but the agent slots are now {slots}: pass max_agents="
            )
        nests = [getattr(agents, field) for agents in step.behaviors.values()]

        def joined(path: tuple[Any, ...], _: Any) -> np.ndarray:
            parts = [to_numpy(functools.reduce(operator.getitem, path, nest)) for nest in nests]
            return np.concatenate(parts, axis=1).reshape(self.num_envs, *parts[0].shape[2:])

        return map_leaves(joined, nests[0])

    def _infos(self, step: MultiAgentStep[Any]) -> list[dict[str, Any]]:
        """Each agent's own, or else its env's."""
        names = [
            (spec.agent_names or {}).get(number)
            for env in range(self.pool.num_envs)
            for name, spec in self.pool.behavior_specs.items()
            for number in step.behaviors[name].agent_id[env].tolist()
        ]
        infos = [step.infos[row // self._slots] for row in range(self.num_envs)]
        return [dict(info.get(name, info)) for name, info in zip(names, infos)]

    def _observe(self, step: MultiAgentStep[Any]) -> Any:
        self._masks = self._rows(step, "action_mask")
        return self._rows(step, "obs")

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        """Env `i` gets `seed + i` at the next reset."""
        return super().seed(seed)[: self.pool.num_envs]

    def reset(self) -> Any:
        options = [one or None for one in self._options[:: self._slots]]
        step = self.pool.reset(seed=self._seeds[: self.pool.num_envs], options=options)
        self._reset_seeds()
        self._reset_options()
        self.reset_infos = self._infos(step)
        return self._observe(step)

    def step_async(self, actions: np.ndarray) -> None:
        by_env = np.reshape(actions, (self.pool.num_envs, self._slots, *np.shape(actions)[1:]))
        bounds = np.cumsum([spec.max_agents for spec in self._specs.values()])[:-1]
        self.pool.send(dict(zip(self._specs, np.split(by_env, bounds, axis=1))))

    def step_wait(self) -> Any:
        step = self.pool.recv()
        last = step.final or step
        infos = self._infos(last)
        dones, crashed = (
            to_numpy(flags).repeat(self._slots) for flags in (step.terminated | step.truncated, step.crashed)
        )
        if dones.any():
            last_obs = self._rows(last, "obs")
            timed_out = self._rows(last, "truncated") & ~self._rows(last, "terminated")
            reset_infos = self._infos(step)
            for row in np.flatnonzero(dones).tolist():
                infos[row]["terminal_observation"] = map_leaves(lambda _, leaf, row=row: leaf[row], last_obs)  # type: ignore[misc]
                infos[row]["TimeLimit.truncated"] = bool(timed_out[row])
                infos[row].update({"crashed": True} if crashed[row] else {})
                self.reset_infos[row] = reset_infos[row]
        return self._observe(step), self._rows(last, "reward").astype(np.float32), dones, infos

    def close(self) -> None:
        self.pool.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        return list(self.pool.render())

    def _for_rows(self, ask: Callable[[list[int]], Sequence[Any]], indices: Any) -> list[Any]:
        """Each env is asked once."""
        envs = [range(self.num_envs)[row] // self._slots for row in self._get_indices(indices)]
        asked = sorted(set(envs))
        answers = dict(zip(asked, ask(asked)))
        return [answers[env] for env in envs]

    def has_attr(self, attr_name: str) -> bool:
        return attr_name == "action_masks" or super().has_attr(attr_name)

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        if attr_name == "render_mode":  # which not every env has
            return self._for_rows(lambda envs: [self.pool.render_mode] * len(envs), indices)
        return self._for_rows(lambda envs: self.pool.get_attr(attr_name, envs), indices)

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        envs = sorted(set(self._for_rows(list, indices)))
        self.pool.set_attr(attr_name, [value] * len(envs), envs)

    def env_method(
        self, method_name: str, *arguments: Any, indices: Any = None, **keywords: Any
    ) -> list[Any]:
        """`action_masks` gives each agent's own, for `MaskablePPO`."""
        if method_name == "action_masks":
            return [self._masks[row] for row in self._get_indices(indices)]
        return self._for_rows(
            lambda envs: self.pool.call(method_name, *arguments, env_ids=envs, **keywords), indices
        )

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        """No wrapper is around a single agent."""
        return [False] * len(list(self._get_indices(indices)))
