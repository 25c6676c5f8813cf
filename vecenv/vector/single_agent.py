"""`VectorEnv`: a pool of single-agent envs."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Dict, Tuple
from gymnasium.vector.utils import batch_space

from vecenv.data.spaces import OBJECT, Tree
from vecenv.pool.batch import Batch
from vecenv.rollouts import Episode, Rollout
from vecenv.specs import BehaviorSpec
from vecenv.steps import ArrayT, Nested
from vecenv.vector.actions import Actions, SingleAgentActions
from vecenv.vector.arguments import EnvIds, Options, Seed
from vecenv.vector.base import BaseVectorEnv
from vecenv.vector.results import Results
from vecenv.vector.rollout.collecting import RolloutRequest, Where
from vecenv.vector.rollout.observers import SingleAgentObserver
from vecenv.vector.rollout.single_recorder import SingleAgentRecorder
from vecenv.vector.threads import one_thread_at_a_time


def _generators_of(space: Any) -> Iterator[np.random.Generator]:
    if not isinstance(space, Dict | Tuple) and isinstance(space.np_random.bit_generator, np.random.PCG64):
        yield space.np_random
    parts = getattr(space, "spaces", ())
    inner = [getattr(space, name, None) for name in ("feature_space", "node_space", "edge_space")]
    for part in [*(parts.values() if isinstance(parts, Mapping) else parts), *inner]:
        if isinstance(part, gymnasium.Space):
            yield from _generators_of(part)


class VectorEnv(BaseVectorEnv[ArrayT], gymnasium.vector.VectorEnv):
    """A pool of single-agent envs in supervised workers. `vecenv.make` makes one.

    Results are tensors on the pool's device, or NumPy arrays if that is `None`. Close the pool, or use it
    in a `with` block. A thread that enters it while another is in it gets a `RuntimeError`.

    Attributes:
        num_envs: The number of envs.
        device: Where results are put; `None` for NumPy.
        autoreset_mode: When an env that has ended is reset.
        spec: The `EnvSpec` of an id, or the one given; else `None`.
        single_observation_space: One env's observations. `observation_space` is a batch of them.
        single_action_space: One env's actions. `action_space` is a batch of them.

    Example:
        >>> with vecenv.make("CartPole-v1", 4) as envs:
        ...     envs
        VectorEnv('CartPole-v1', num_envs=4, num_workers=4, device='cpu')
    """

    _results_class = Results

    def _adopt_specs(self) -> None:
        behavior = self._described[0].behaviors["agent"]
        self.spec = self._pool.settings.spec
        self.single_observation_space = behavior.observation_space
        self.single_action_space = behavior.action_space
        self.observation_space = batch_space(behavior.observation_space, self.num_envs)
        self.action_space = batch_space(behavior.action_space, self.num_envs)
        if self._pool.settings.seed is not None:
            self.action_space.seed(self._pool.settings.seed)
        self._action_tree = Tree(behavior.action_space, "actions")
        self._actions = SingleAgentActions(self._action_tree)
        obs = Tree(behavior.observation_space, "obs")
        final_info = self._described[0].final_info
        self._results = self._results_class(obs, self._output, self._pool.rows.same_step, final_info)
        rows = self._pool.rows
        self._observer = SingleAgentObserver(self._results, self._actions, lambda: rows.same_step)
        self._recorder_class = SingleAgentRecorder
        if (memory := self._pool.rows.buffers.shared_memory) is not None:
            self._output.pin(memory)

    def _samplers(self) -> list[np.random.Generator]:
        return list(_generators_of(self.action_space))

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

    @one_thread_at_a_time
    def reset(self, *, seed: Seed = None, options: Options = None) -> tuple[Nested[ArrayT], dict[str, Any]]:
        """Begin new episodes. Running steps of the envs that are reset are discarded.

        Args:
            seed: A number `s` gives env `i` the seed `s + i`. A list gives each env its own.
            options: For the envs' `reset`: one dict, or a list with one for each env. With `{"reset_mask": mask}`
                only some envs are reset. The others' running steps are then waited for, and stay for the next `recv`.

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

    @one_thread_at_a_time
    def resume(self) -> tuple[Nested[ArrayT], dict[str, Any]]:
        """After `load_state_dict`, go on with the episodes that were under way. Each is replayed, and checked.

        Returns:
            `(obs, info)`, as the last step or reset before the checkpoint gave them. Where `info["resumed"]` is
            false, the env has begun a new episode instead.

        Raises:
            ValueError: No checkpoint has been loaded since the last reset.
            VecEnvError: As in `reset`.

        Example:
            >>> with vecenv.make("CartPole-v1", 2) as old, vecenv.make("CartPole-v1", 2) as new:
            ...     _ = old.reset()
            ...     last = old.step([0, 1])[0]
            ...     new.load_state_dict(old.state_dict())
            ...     obs, info = new.resume()
            >>> obs.equal(last), info["resumed"]
            (True, tensor([True, True]))
        """
        from vecenv.pool.recovery import checkpoints  # pydantic takes long to import

        return checkpoints.resume(self._pool, self._results.of_resume)

    @one_thread_at_a_time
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

    @one_thread_at_a_time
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

    @one_thread_at_a_time
    def recv(
        self, batch_size: int | None = None, timeout: float | None = None, *, min_size: int | None = None
    ) -> tuple[Nested[ArrayT], ArrayT, ArrayT, ArrayT, dict[str, Any], np.ndarray]:
        """Wait for the results of `send` or `async_reset`.

        Args:
            batch_size: Return the first so many envs to finish, oldest first. By default, return all
                that are running, in env order.
            timeout: The most seconds to wait.
            min_size: In place of `batch_size`: return all that have finished, once so many have.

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
        return self._receive(self._with_env_ids, batch_size, timeout, min_size)

    def _with_env_ids(self, batch: Batch) -> Any:
        return *self._results.of_step(batch), batch.selection.array.copy()

    @one_thread_at_a_time
    def rollout(
        self,
        policy: Callable[..., Any],
        steps: int,
        *,
        inputs: Iterable[str] = (),
        infos: Iterable[Any] = (),
        batch_size: int | None = None,
        reproducible: bool = False,
        where: Where = "trainer",
        hidden: Any = None,
    ) -> Rollout[ArrayT]:
        """Take exactly `steps` steps in every env, from where each stands, with actions from `policy`.

        Envs go at their own pace: the policy is called on those that are ready while the others simulate.
        When this returns nothing is running.

        Args:
            policy: Gets the observations of some envs, and returns their actions or a `PolicyOutput`. It
                runs in this thread, without gradients.
            steps: For each env.
            inputs: Further keywords for the policy: "env_ids", "first" (the observation begins an episode)
                and "info" (of the step or reset that gave it).
            infos: Keys of numeric infos to keep for each step.
            batch_size: How many envs a call waits for. By default the pool chooses from what it measures.
            reproducible: Call the policy on fixed groups in a fixed order, so that a seeded one repeats.
            where: With "workers", each worker calls its own copy of the policy on its own envs, on the CPU. The
                policy is sent as it is now, and must not change itself. A seeded pool then repeats.
            hidden: Recurrent state: a tensor or a nest of them, `[envs, ...]`. The policy gets its envs' rows as
                `hidden`, zeroed where an episode begins, and returns `PolicyOutput(actions, hidden=...)`.

        Returns:
            The steps, as `[steps, envs, ...]`. Learn only from the rows that are `valid`.

        Raises:
            ValueError: The policy's actions or extras do not fit, autoreset is
                disabled, or an env has to be reset or received first. If the rollout had begun, call `reset`.
                In the workers, also if the policy changes its own state.
            TypeError: The policy cannot be sent to the workers.
            InsufficientMemoryError: The rollout does not fit in memory. Nothing was sent.
            EnvError: An env has a bug, or gave data that does not fit its spaces.
            RestartLimitError: An env failed too often.

        Example:
            >>> def policy(obs):
            ...     return vecenv.PolicyOutput((obs[:, 2] > 0).long(), angle=obs[:, 2])
            >>> with vecenv.make("CartPole-v1", 4, seed=0) as envs:
            ...     _ = envs.reset()
            ...     batch = envs.rollout(policy, 128)
            >>> batch.obs.shape, batch.extras["angle"].shape
            (torch.Size([128, 4, 4]), torch.Size([128, 4]))
        """
        request = RolloutRequest(policy, steps, inputs, infos, batch_size, reproducible, where, hidden)
        return self._collector.rollout(request)

    @one_thread_at_a_time
    def collect(
        self,
        policy: Callable[..., Any],
        steps: int,
        *,
        inputs: Iterable[str] = (),
        infos: Iterable[Any] = (),
        batch_size: int | None = None,
        reproducible: bool = False,
        where: Where = "workers",
        hidden: Any = None,
    ) -> Generator[Rollout[ArrayT], None, None]:
        """Play rollouts without end. The workers simulate the next while you learn from this one.

        Each is begun, with the policy as it then stands, just before the one before is handed over. So the
        policy lags by exactly one update. `call`, `get_attr` and `state_dict` wait for the batch under way, and
        keep it. Closing or dropping the iterator ends that batch, and `reset` then makes the pool usable.

        Args:
            policy, steps, inputs, infos, batch_size, reproducible, where: As in `rollout`. Nothing overlaps
                with `where="trainer"`.
            hidden: The recurrent state for the first batch. Each later one goes on from the one before.

        Returns:
            An endless iterator of rollouts.

        Raises:
            ValueError: An argument does not fit. The iterator raises what `rollout` does.

        Example:
            >>> with vecenv.make("CartPole-v1", 4, device=None) as envs:
            ...     _ = envs.reset()
            ...     batches = envs.collect(lambda obs: (obs[:, 2] > 0).astype(int), 128)
            ...     [next(batches).obs.shape for _ in range(2)]
            [(128, 4, 4), (128, 4, 4)]
        """
        return self._collect(
            RolloutRequest(policy, steps, inputs, infos, batch_size, reproducible, where, hidden)
        )

    @one_thread_at_a_time
    def evaluate(
        self,
        policy: Callable[..., Any],
        episodes: int,
        *,
        seed: Seed = None,
        inputs: Iterable[str] = (),
        max_steps: int | None = None,
    ) -> list[Episode]:
        """Reset the envs, and play whole episodes. Call `reset` afterwards.

        Env `i` of `N` plays episodes `i`, `i + N` and so on, so short ones are not favoured. One that a failure
        truncates is played again with the same seed, and if that fails too it is returned as `crashed`. They
        reach neither `pop_episodes` nor the episodes in `stats`.

        Args:
            policy: As in `rollout`. Its extras are ignored.
            episodes: How many, in all.
            seed: Episode `k` has the seed `seed + k`. A list gives each env's first episode its own.
            inputs: As in `rollout`.
            max_steps: Truncate an episode after so many steps.

        Returns:
            The episodes, by env.

        Raises:
            ValueError: The policy's actions do not fit the space.
            EnvError: An env has a bug, or gave data that does not fit its spaces.
            RestartLimitError: An env failed too often.

        Example:
            >>> with vecenv.make("CartPole-v1", 2) as envs:
            ...     played = envs.evaluate(lambda obs: (obs[:, 2] > 0).long(), 3, seed=0)
            >>> [episode.env_id for episode in played]
            [0, 0, 1]
        """
        return self._evaluate(policy, inputs, episodes, seed, max_steps)

    @one_thread_at_a_time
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
        tree = self._action_tree
        values = self._action_tree.split(sample)
        tensors = iter(
            self._output.deliver([v for leaf, v in zip(tree.leaves, values) if leaf.dtype is not OBJECT])
        )
        return tree.join(
            [v if leaf.dtype is OBJECT else next(tensors) for leaf, v in zip(tree.leaves, values)]
        )
