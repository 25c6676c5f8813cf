"""From ENV_OR_CONFIG to a pool, and random play in any kind of pool."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv.adapters.gym_agents import is_team
from vecenv.config import Config, load_callable, load_config
from vecenv.data.spaces import Tree, to_numpy
from vecenv.errors import StartupError
from vecenv.settings import title_of
from vecenv.vector.agents.pool import MultiAgentVectorEnv


@dataclass
class Target:
    """What a command runs: an env with `make`'s arguments."""

    arguments: dict[str, Any]
    multi_agent: bool | None  # a bare id or callable does not say, so its first pool finds out

    def make(self, **overrides: Any) -> Any:
        if self.multi_agent is None:
            try:
                envs = Config(self.arguments).make(**overrides)
            except StartupError as error:
                if "use vecenv.make_multi_agent" not in str(error):
                    raise
                self.multi_agent = True
            else:
                self.multi_agent = is_team(envs.single_observation_space, envs.single_action_space)
                if not self.multi_agent:
                    return envs
                envs.close()
        return Config(self.arguments, self.multi_agent).make(**overrides)

    @property
    def batched(self) -> bool:
        return bool(self.arguments.get("batched"))

    @property
    def title(self) -> str:
        return title_of(self.arguments["env"])

    def count(self, default: int) -> int:
        lists = [given for key in ("env", "env_kwargs") if isinstance(given := self.arguments.get(key), list)]
        return self.arguments.get("num_envs") or (len(lists[0]) if lists else default)

    def sized(self, count: int) -> dict[str, Any]:
        """Overrides for `count` envs, which take turns through any per-env lists."""
        lists = {
            key: given for key in ("env", "env_kwargs") if isinstance(given := self.arguments.get(key), list)
        }
        return {
            "num_envs": count,
            **{key: [v[i % len(v)] for i in range(count)] for key, v in lists.items() if v},
        }


def load_target(name: str, **flags: Any) -> Target:
    overrides = {key: value for key, value in flags.items() if value is not None}
    if str(overrides.get("device")).lower() == "none" and "device" in overrides:
        overrides["device"] = None
    if (workers := overrides.get("num_workers", "auto")) != "auto":
        if not workers.isdecimal():
            raise ValueError(f"--num-workers must be a whole number or auto, not {workers!r}")
        overrides["num_workers"] = int(workers)
    if name.lower().endswith((".yaml", ".yml")) or os.path.isfile(name):
        config = load_config(name)
        return Target({**config.arguments, **overrides}, config.multi_agent)
    env: Any = name
    if name.partition(":")[2].replace(".", "_").isidentifier():
        with contextlib.suppress(ValueError):  # then it is an id with no version
            env = load_callable(name)
    return Target({"env": env, **overrides}, None)


def rows_of(envs: Any, actions: Any, rows: Any) -> Any:
    """Some envs' part of a batch of actions."""
    if hasattr(actions, "shape"):
        return actions[rows]

    def part(space: Any, batch: Any) -> Any:
        tree = Tree(space, "actions")
        return tree.join(
            [tuple(v[i] for i in rows) if isinstance(v, tuple) else v[rows] for v in tree.split(batch)]
        )

    if isinstance(envs, MultiAgentVectorEnv):
        return {name: part(envs.behavior_specs[name].action_space, batch) for name, batch in actions.items()}
    return part(envs.single_action_space, actions)


def reset_finished(envs: Any, result: Any) -> None:
    """After a step of all envs, do what a disabled autoreset leaves to the caller."""
    if envs.autoreset_mode == AutoresetMode.DISABLED:
        several = isinstance(envs, MultiAgentVectorEnv)
        done = to_numpy(result.terminated | result.truncated if several else result[2] | result[3])
        if done.any():
            envs.reset(options={"reset_mask": done})


def random_step(envs: Any, count: int | None = None) -> Any:
    """Step all envs, or as a run's last step only the first `count`, and the rest of a batched worker's."""
    actions = envs.sample_actions()
    if count is not None and count < envs.num_envs:
        env_ids = np.array(envs._pool.units.with_peers(range(count)))
        envs.send(rows_of(envs, actions, env_ids), env_ids)
        return envs.recv()
    result = envs.step(actions)
    reset_finished(envs, result)
    return result
