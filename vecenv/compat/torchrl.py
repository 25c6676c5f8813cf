"""A pool as a TorchRL env."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from vecenv.steps import MultiAgentStep
from vecenv.vector.agents.pool import MultiAgentVectorEnv
from vecenv.vector.single_agent import VectorEnv

try:
    from tensordict import TensorDict
    from torchrl import data
    from torchrl._utils import seed_generator
    from torchrl.envs import EnvBase
except ImportError as error:
    raise ImportError(
        "vecenv.compat.torchrl needs TorchRL: run `pip install torchrl`, or install vecenv's extra `torchrl`"
    ) from error

__all__ = ["PoolEnv"]

_ENDINGS = "done", "terminated", "truncated"
_NO_TURNS = (
    "TorchRL needs each agent's next observation in the step in which it acts, but these agents take turns. Use "
    "the pool's rollout(), and its transitions()."
)


def _parts(space: spaces.Space) -> dict[str, Any] | None:
    """A Dict's or Tuple's own keys, by their names in a TensorDict."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return {
            str(key): key for key in (space.keys() if isinstance(space, spaces.Dict) else range(len(space)))
        }
    return None


def _spec(space: Any, leading: tuple[int, ...], like: Any = None) -> Any:
    """`like` is a batch from the pool, whose dtypes may not be the space's."""
    if (parts := _parts(space)) is not None:
        specs = {name: _spec(space[key], leading, like and like[key]) for name, key in parts.items()}
        return data.Composite(specs, shape=leading)
    if not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        raise ValueError(f"TorchRL needs spaces with fixed shapes, not {space}")
    shape = *leading, *(space.shape or ())
    dtype = torch.from_numpy(np.zeros(0, space.dtype)).dtype if like is None else like.dtype
    if isinstance(space, spaces.MultiBinary):
        return data.Binary(shape=shape, dtype=dtype)
    if isinstance(space, spaces.Box):
        low = space.low
        high = space.high
    elif np.any(space.start):
        low = space.start
        high = space.start + (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1
    elif isinstance(space, spaces.Discrete):
        return data.Categorical(int(space.n), shape=shape, dtype=dtype)
    else:
        return data.MultiCategorical(torch.tensor(space.nvec).expand(shape), shape=shape, dtype=dtype)
    if not (np.isfinite(low).any() or np.isfinite(high).any()):
        return data.Unbounded(shape, dtype=dtype)
    bounds = [torch.tensor(bound).to(dtype).expand(shape).clone() for bound in (low, high)]
    return data.Bounded(*bounds, shape, dtype=dtype)


def _named(value: Any) -> Any:
    """Tuples as dicts, for a TensorDict."""
    if isinstance(value, Mapping | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {str(key): _named(part) for key, part in items}
    return value


def _unnamed(space: Any, value: Any) -> Any:
    if (parts := _parts(space)) is None:
        return value
    values = {key: _unnamed(space[key], value[name]) for name, key in parts.items()}
    return values if isinstance(space, spaces.Dict) else tuple(values.values())


def _endings(terminated: Any, truncated: Any) -> dict[str, Any]:
    flags = terminated | truncated, terminated, truncated
    return {name: flag.unsqueeze(-1) for name, flag in zip(_ENDINGS, flags)}


def _flags(*leading: int) -> Any:
    return data.Categorical(2, shape=(*leading, 1), dtype=torch.bool)


class PoolEnv(EnvBase):
    """A TorchRL env over either kind of pool, with batch size `[num_envs]`. Closing it closes the pool.

    With one agent the keys are "observation", "action" and "reward". With several, each behavior is a group
    that has those, with "mask" for the agents that must act and any "action_mask", and "state" is at the
    root. `("next", "crashed")` marks the rows that are no real transitions.

    Args:
        pool: From `make` or `make_multi_agent`, with a device, in any autoreset mode. It is reset here.

    Raises:
        ValueError: The pool has no device, is batched or turn-based, or a space has no fixed shape.
    """

    def __init__(self, pool: VectorEnv[Any] | MultiAgentVectorEnv[Any]) -> None:
        if pool.device is None:
            raise ValueError("PoolEnv needs tensors: make the pool with a device, such as 'cpu'")
        if pool.metadata.get("turn_based"):
            raise ValueError(_NO_TURNS)
        super().__init__(device=pool.device, batch_size=[pool.num_envs])
        self.pool: Any = pool
        self._several = isinstance(pool, MultiAgentVectorEnv)
        self._same_step = pool.autoreset_mode == AutoresetMode.SAME_STEP
        try:
            first = self._reset_pool([None] * pool.num_envs, None)
        except ValueError as error:
            raise ValueError(
                "TorchRL seeds, steps and resets single envs, which a batched pool cannot"
            ) from error
        self._behaviors = pool.behavior_specs
        with torch.device(pool.device):  # whatever torch's default is
            self._make_specs(first)
        # The pool's latest observations, and the envs in which they begin an episode that was not handed on.
        self._latest = self._view_of(first)
        self._unused = torch.ones(pool.num_envs, dtype=torch.bool, device=pool.device)
        self.is_closed = False

    def _make_specs(self, latest: Any) -> None:
        count = self.pool.num_envs
        seen, acts, rewards, ends = (data.Composite(shape=(count,)) for _ in range(4))
        seen["crashed"] = _flags(count)
        ends.update({name: _flags(count) for name in _ENDINGS})
        for name, behavior in self._behaviors.items():
            shape = (count, behavior.max_agents) if self._several else (count,)
            obs = latest.behaviors[name].obs if self._several else latest
            groups = [
                {"observation": _spec(behavior.observation_space, shape, obs)},
                {"action": _spec(behavior.action_space, shape)},
                {"reward": data.Unbounded((*shape, 1))},
                {name: _flags(*shape) for name in _ENDINGS if self._several},
            ]
            if self._several:
                groups[0]["mask"] = data.Categorical(2, shape=shape, dtype=torch.bool)
                if (mask := latest.behaviors[name].action_mask) is not None:
                    groups[0]["action_mask"] = data.Categorical(2, shape=mask.shape, dtype=torch.bool)
            for spec, group in zip((seen, acts, rewards, ends), groups):
                spec.update({name: data.Composite(group, shape=shape)} if self._several else group)
        if self._several and latest.state is not None:
            seen["state"] = _spec(self.pool.state_space, (count,), latest.state)
        self.full_observation_spec, self.full_action_spec, self.full_reward_spec, self.full_done_spec = (
            spec.to(self.device) for spec in (seen, acts, rewards, ends)
        )

    def _reset_pool(self, seeds: list[int | None], options: Any) -> Any:
        result = self.pool.reset(seed=seeds, options=options)
        return result if self._several else result[0]

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        """As in `SerialEnv`, each env is reset with its seed, which is a hash of the one before."""
        seeds = []
        for _ in range(self.pool.num_envs):
            seeds.append(seed)
            seed = seed if seed is None or static_seed else seed_generator(seed)
        if seed is not None:
            self._latest = self._view_of(self._reset_pool(seeds, None))
            self._unused = torch.zeros_like(self._unused)
        return seed

    def _set_seed(self, seed: int | None) -> None:
        self.set_seed(seed)

    def _reset(self, tensordict: Any = None, list_of_kwargs: Any = None, **kwargs: Any) -> Any:
        count = self.pool.num_envs
        mask = None if tensordict is None else tensordict.get("_reset", None)
        mask = torch.ones_like(self._unused) if mask is None else mask.reshape(count, -1).any(-1)
        groups = [(mask, kwargs)]
        if list_of_kwargs is not None:
            alone = torch.eye(count, dtype=torch.bool, device=mask.device)
            groups = [(mask & own, {**given, **kwargs}) for own, given in zip(alone, list_of_kwargs)]
        for envs, given in groups:
            seed = given.get("seed")
            options = given.get("options")
            needed = envs & ~self._unused if seed is None and options is None else envs
            if needed.any():
                options = options if needed.all() else {**(options or {}), "reset_mask": needed}
                self._latest = self._view_of(self._reset_pool([seed] * count, options))
        self._unused = self._unused & ~mask
        self._mask_random_actions()
        return self._latest.clone()

    def _step(self, tensordict: Any) -> Any:
        mask = tensordict.get("_step", None)
        is_partial = mask is not None and not mask.all()
        env_ids = mask.reshape(-1).nonzero()[:, 0] if is_partial else None
        stepped = env_ids if is_partial else slice(None)
        result, latest = (self._step_agents if self._several else self._step_single)(
            tensordict[stepped], env_ids
        )
        self._latest[stepped] = latest
        self._unused[stepped] = result["done"][:, 0] & self._same_step
        self._mask_random_actions()
        if not is_partial:
            return result
        whole = self._skip_tensordict(tensordict)
        whole[stepped] = result
        return whole

    def _step_single(self, tensordict: Any, env_ids: Any) -> tuple[Any, Any]:
        """Returns the step as TorchRL has it, and what the envs show now."""
        self.pool.send(_unnamed(self.pool.single_action_space, tensordict["action"]), env_ids)
        obs, reward, terminated, truncated, info, _ = self.pool.recv()
        result = self._view_of(info.get("final_obs", obs), info["crashed"])
        result["reward"] = reward.unsqueeze(-1)
        return result.update(_endings(terminated, truncated)), self._view_of(
            obs, torch.zeros_like(terminated)
        )

    def _step_agents(self, tensordict: Any, env_ids: Any) -> tuple[Any, Any]:
        actions = {
            name: _unnamed(one.action_space, tensordict[name, "action"])
            for name, one in self._behaviors.items()
        }
        self.pool.send(actions, env_ids)
        step = self.pool.recv()
        last = step.final or step
        result = self._view_of(last, step.crashed)
        for name, agents in last.behaviors.items():
            acted = self._latest[name, "mask"][step.env_ids]
            if (acted & ~agents.present).any():
                raise ValueError(_NO_TURNS)
            result[name].update(_endings(agents.terminated, agents.truncated))
            result[name, "reward"] = agents.reward.unsqueeze(-1).clone()
        result.update(_endings(step.terminated, step.truncated))
        return result, self._view_of(step, torch.zeros_like(step.crashed))

    def _view_of(self, seen: Any, crashed: Any = None) -> Any:
        if crashed is None:
            crashed = torch.zeros(self.pool.num_envs, dtype=torch.bool, device=self.device)
        fields = self._groups(seen) if self._several else {"observation": _named(seen)}
        # A copy, since TorchRL writes into what it gets, and the pool's results may be views.
        return TensorDict({**fields, "crashed": crashed.unsqueeze(-1)}, crashed.shape, self.device).clone()

    def _groups(self, step: MultiAgentStep[Any]) -> dict[str, Any]:
        fields: dict[str, Any] = {} if step.state is None else {"state": _named(step.state)}
        for name, agents in step.behaviors.items():
            if name not in self._behaviors or agents.active.shape[1] != self._behaviors[name].max_agents:
                raise ValueError(
                    f"TorchRL's specs are fixed, but behavior {name!r} is new or has gained slots. Pass "
                    "max_agents=, and have every behavior appear in the first reset."
                )
            group = {"observation": _named(agents.obs), "mask": agents.active}
            if agents.action_mask is not None:
                group["action_mask"] = agents.action_mask
            fields[name] = TensorDict(group, agents.active.shape)
        return fields

    def _mask_random_actions(self) -> None:
        for name in self._behaviors if self._several else ():
            spec = self.full_action_spec[name, "action"]
            mask = self._latest.get((name, "action_mask"), None)
            if isinstance(spec, data.Categorical) and mask is not None and mask.shape[:-1] == spec.shape:
                spec.update_mask(mask | ~mask.any(-1, keepdim=True))

    def state_dict(self, *_: Any, **__: Any) -> dict[str, Any]:
        """The pool's checkpoint."""
        return {"pool": self.pool.state_dict()}

    def load_state_dict(self, state_dict: Any, *_: Any, **__: Any) -> None:
        """The envs go on from the saved step, where they can be replayed. A reset begins new episodes."""
        if "pool" in state_dict:  # an empty one has nothing to load
            self.pool.load_state_dict(state_dict["pool"])
            result = self.pool.resume()
            self._latest = self._view_of(result if self._several else result[0])
            self._unused = torch.zeros_like(self._unused)

    def close(self, *, raise_if_closed: bool = True) -> None:
        self.pool.close()
        super().close(raise_if_closed=raise_if_closed)
