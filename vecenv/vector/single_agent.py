"""`VectorEnv`: a pool of single-agent envs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector.utils import batch_space

from vecenv.data.spaces import OBJECT, Tree
from vecenv.pool.batch import Batch
from vecenv.specs import BehaviorSpec
from vecenv.steps import ArrayT, Nested
from vecenv.vector.actions import Actions, SingleAgentActions
from vecenv.vector.base import BaseVectorEnv, EnvIds, Seed
from vecenv.vector.results import Results


class VectorEnv(BaseVectorEnv[ArrayT], gymnasium.vector.VectorEnv):
    """A pool of single-agent envs in supervised workers. `vecenv.make` makes one.

    Results are tensors on the pool's device, or NumPy arrays if that is `None`. Use a pool from one
    thread at a time, and close it, or use it in a `with` block.

    Attributes:
        num_envs: The number of envs.
        device: Where results are put; `None` for NumPy.
        autoreset_mode: When an env that has ended is reset.
        single_observation_space: One env's observations. `observation_space` is a batch of them.
        single_action_space: One env's actions. `action_space` is a batch of them.

    Example:
        >>> with vecenv.make("CartPole-v1", 4) as envs:
        ...     envs
        VectorEnv('CartPole-v1', num_envs=4, num_workers=4, device='cpu')
    """

    _reserves_crashed = True

    def _adopt_specs(self) -> None:
        behavior = self._described[0].behaviors["agent"]
        self.single_observation_space = behavior.observation_space
        self.single_action_space = behavior.action_space
        self.observation_space = batch_space(behavior.observation_space, self.num_envs)
        self.action_space = batch_space(behavior.action_space, self.num_envs)
        if self._pool.settings.seed is not None:
            self.action_space.seed(self._pool.settings.seed)
        self._action_tree = Tree(behavior.action_space, "actions")
        self._actions = SingleAgentActions(self._action_tree)
        obs = Tree(behavior.observation_space, "obs")
        self._results = Results(obs, self._output, self._pool.rows.same_step, self._reserves_crashed)

    @property
    def behavior_specs(self) -> dict[str, BehaviorSpec]:
        """The spaces of the one behavior, "agent"."""
        return {"agent": BehaviorSpec(self.single_observation_space, self.single_action_space, 1)}

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """A copy of each env's generator."""
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        """The seed of each env's generator."""
        return self.get_attr("np_random_seed")

    def reset(
        self, *, seed: Seed = None, options: Mapping[str, Any] | None = None
    ) -> tuple[Nested[ArrayT], dict[str, Any]]:
        """Begin new episodes. Running steps of the envs that are reset are discarded.

        Args:
            seed: A number `s` gives env `i` the seed `s + i`. A list gives each env its own.
            options: For each env's `reset`. With `{"reset_mask": mask}` only some envs are reset. The
                others' running steps are then waited for, and stay for the next `recv`.

        Returns:
            `(obs, info)`: every env's latest observation, and the infos of those that were reset.

        Raises:
            ValueError: The seeds or the mask do not fit the number of envs.
            StartupError: An env never got through its first reset.
            EnvError: An env has a bug, or gave data that does not fit its spaces.
            RestartLimitError: An env failed too often.
            InsufficientMemoryError: The first reset showed that the envs do not fit in memory.

        Example:
            >>> with vecenv.make("CartPole-v1", 2) as envs:
            ...     obs, info = envs.reset(seed=0)
            >>> obs.shape
            torch.Size([2, 4])
        """
        return self._pool.end_reset(self._results.of_reset, self._begin_reset(seed, options), None)

    def step(self, actions: Actions) -> tuple[Nested[ArrayT], ArrayT, ArrayT, ArrayT, dict[str, Any]]:
        """Step every env: `send` to all, and `recv` from all.

        Args:
            actions: One action for each env, as a tensor on any device, an array or a list. For a Dict or
                Tuple space, a dict or tuple of those.

        Returns:
            `(obs, reward, terminated, truncated, info)`. `info["crashed"]` marks rows that stand for a
            failure and are no real transitions. In same-step mode, `info["final_obs"]` has the last
            observations of the episodes that ended.

        Raises:
            ValueError: The actions do not fit the space, or an env has to be reset or received first.
            EnvError: An env has a bug, or gave data that does not fit its spaces.
            RestartLimitError: An env failed too often.

        Example:
            >>> with vecenv.make("CartPole-v1", 2, seed=0) as envs:
            ...     obs, info = envs.reset()
            ...     obs, reward, terminated, truncated, info = envs.step([0, 1])
            >>> reward, info["crashed"]
            (tensor([1., 1.]), tensor([False, False]))
        """
        self._pool.send(self._everyone, self._actions.write, actions)
        return self._pool.receive(self._results.of_step)

    def send(self, actions: Actions, env_ids: EnvIds = None) -> None:
        """Start stepping some envs, and return at once.

        Args:
            actions: As in `step`, with one action for each env in `env_ids`.
            env_ids: The envs to step; by default all.

        Raises:
            ValueError: The actions do not fit the space, or an env has to be reset or received first.

        Example:
            >>> with vecenv.make("CartPole-v1", 3) as envs:
            ...     _ = envs.reset()
            ...     envs.send([1, 0], env_ids=[2, 0])
            ...     envs.recv()[5]
            array([0, 2])
        """
        self._pool.send(self._select(env_ids), self._actions.write, actions)

    def recv(
        self, batch_size: int | None = None, timeout: float | None = None
    ) -> tuple[Nested[ArrayT], ArrayT, ArrayT, ArrayT, dict[str, Any], np.ndarray]:
        """Wait for the results of `send` or `async_reset`.

        Args:
            batch_size: Return the first so many envs to finish, oldest first. By default, return all
                that are running, in env order.
            timeout: The most seconds to wait.

        Returns:
            The five values of `step`, and the env of each row.

        Raises:
            TimeoutError: Too few envs have finished. Nothing is lost.
            ValueError: Too few envs are running.
            EnvError: An env has a bug, or gave data that does not fit its spaces.
            RestartLimitError: An env failed too often.

        Example:
            >>> with vecenv.make("CartPole-v1", 4) as envs:
            ...     envs.async_reset(seed=0)
            ...     for _ in range(10):
            ...         obs, reward, terminated, truncated, info, env_ids = envs.recv(batch_size=2)
            ...         envs.send((obs[:, 2] > 0).long(), env_ids)
            >>> obs.shape
            torch.Size([2, 4])
        """
        return self._pool.receive(self._with_env_ids, self._check_recv(batch_size, timeout), timeout)

    def _with_env_ids(self, batch: Batch) -> Any:
        return *self._results.of_step(batch), batch.selection.array.copy()

    def sample_actions(self) -> Nested[ArrayT]:
        """Draw a random action for each env. `make`'s seed makes the draws repeat.

        Returns:
            A batch for `step`, on the pool's device.

        Example:
            >>> with vecenv.make("Pendulum-v1", 3) as envs:
            ...     envs.sample_actions().shape
            torch.Size([3, 1])
        """
        sample = self.action_space.sample()
        if self.device is None:
            return sample
        tree, values = self._action_tree, self._action_tree.split(sample)
        tensors = iter(
            self._output.deliver([v for leaf, v in zip(tree.leaves, values) if leaf.dtype is not OBJECT])
        )
        return tree.join(
            [v if leaf.dtype is OBJECT else next(tensors) for leaf, v in zip(tree.leaves, values)]
        )
