"""`MultiAgentVectorEnv`: a pool of envs with several agents."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from vecenv.pool.batch import Batch
from vecenv.rollouts import Episode, MultiAgentRollout
from vecenv.specs import BehaviorSpec
from vecenv.steps import ArrayT, MultiAgentStep, Nested
from vecenv.vector.actions import Actions
from vecenv.vector.agents.assembly import Assembly
from vecenv.vector.agents.observer import MultiAgentObserver
from vecenv.vector.agents.recorder import MultiAgentRecorder
from vecenv.vector.arguments import EnvIds, Options, Seed
from vecenv.vector.base import BaseVectorEnv
from vecenv.vector.rollout.collecting import RolloutRequest, Where
from vecenv.vector.threads import one_thread_at_a_time


class MultiAgentVectorEnv(BaseVectorEnv[ArrayT]):
    """A pool of envs with several agents, in supervised workers. `vecenv.make_multi_agent` makes one.

    Agents with the same spaces form a behavior, whose batches have the axes `[envs, agent slots, ...]`.

    Attributes:
        num_envs: The number of envs.
        device: Where results are put; `None` for NumPy.
        autoreset_mode: When an env that has ended is reset.

    Example:
        >>> with vecenv.make_multi_agent(vecenv.testing.BattleEnv, 2) as envs:
        ...     envs
        MultiAgentVectorEnv('BattleEnv', num_envs=2, num_workers=2, device='cpu')
    """

    _observer: MultiAgentObserver

    def _adopt_specs(self) -> None:
        pool = self._pool
        self._assembly = Assembly(self._output, pool.rows.same_step)
        self._rosters = self._assembly.rosters
        self._merge = functools.partial(self._assembly.merge, pool.descriptions.changes)
        self._observer = MultiAgentObserver(
            self._assembly,
            self._merge,
            lambda selection: (pool.rows.buffers.arrays, pool.states.received_rows(selection)),
        )
        self._recorder_class = MultiAgentRecorder
        self._rng = np.random.default_rng(pool.settings.seed)
        self._merge()

    def _samplers(self) -> list[np.random.Generator]:
        return [self._rng]

    @property
    def behavior_specs(self) -> dict[str, BehaviorSpec]:
        """Every behavior that any env has shown so far."""
        self._merge()
        return {name: roster.spec for name, roster in self._rosters.items()}

    @property
    def state_space(self) -> spaces.Space | None:
        """The space of one env's global state, if the envs have one."""
        self._merge()
        return None if self._assembly.state is None else self._assembly.state.space

    @property
    def episode_limit(self) -> int | None:
        """The longest of the envs' episode limits."""
        return self._assembly.episode_limit

    @one_thread_at_a_time
    def reset(self, *, seed: Seed = None, options: Options = None) -> MultiAgentStep[ArrayT]:
        """Begin new episodes. Running steps of the envs that are reset are discarded.

        Args:
            seed: A number `s` gives env `i` the seed `s + i`. A list gives each env its own.
            options: For the envs' `reset`: one dict, or a list with one for each env. With `{"reset_mask": mask}`
                only some envs are reset. The others' running steps are then waited for, and stay for the next `recv`.

        Returns:
            A step with every env's row. Envs that were not reset show their active agents, and no reward.

        Raises:
            ValueError: The seeds or the mask do not fit the number of envs.
            StartupError: An env never got through its first reset.
            EnvError: An env has a bug, or gave data that does not fit its spaces.
            RestartLimitError: An env failed too often.
            SpecMismatchError: Two envs disagree about a behavior's spaces.

        Example:
            >>> with vecenv.make_multi_agent(vecenv.testing.BattleEnv, 2) as envs:
            ...     envs.reset().behaviors["agent"].obs.shape
            torch.Size([2, 3, 10])
        """
        were_reset = self._begin_reset(seed, options)
        untouched = sorted(set(range(self.num_envs)).difference(were_reset))
        return self._pool.end_reset(lambda batch: self._observer.observe(batch, untouched), were_reset, None)

    @one_thread_at_a_time
    def resume(self) -> MultiAgentStep[ArrayT]:
        """After `load_state_dict`, go on with the episodes that were under way. Each is replayed, and checked.

        Returns:
            A step that shows each env's active agents, and no reward. Where `infos[i]["resumed"]` is false, the
            env has begun a new episode instead.

        Raises:
            ValueError: No checkpoint has been loaded since the last reset.
            VecEnvError: As in `reset`.

        Example:
            >>> with vecenv.make_multi_agent("CartPole-v1", 2) as envs:
            ...     _ = envs.reset()
            ...     envs.load_state_dict(envs.state_dict())
            ...     [info["resumed"] for info in envs.resume().infos]
            [True, True]
        """
        from vecenv.pool.recovery import checkpoints  # pydantic takes long to import

        return checkpoints.resume(self._pool, self._resumed_step)

    def _resumed_step(self, batch: Batch, resumed: list[bool]) -> MultiAgentStep[ArrayT]:
        step = self._observer.observe(batch, np.flatnonzero(resumed).tolist())
        for info, has_gone_on in zip(step.infos, resumed):
            info["resumed"] = has_gone_on
        return step

    @one_thread_at_a_time
    def step(self, actions: Mapping[str, Actions]) -> MultiAgentStep[ArrayT]:
        """Step every env: `send` to all, and `recv` from all.

        Args:
            actions: For each behavior with an active agent, a batch of `[envs, agent slots, ...]`.

        Returns:
            The step. Its `crashed` marks rows that stand for a failure and are no real transitions.

        Raises:
            ValueError: An action is forbidden or misshapen, a behavior is missing or unknown, or an env has
                to be reset or received first. Nothing was sent.
            EnvError: An env has a bug, or gave data that does not fit its spaces.
            RestartLimitError: An env failed too often.
            SpecMismatchError: Two envs disagree about a behavior's spaces.

        Example:
            >>> with vecenv.make_multi_agent(vecenv.testing.BattleEnv, 2) as envs:
            ...     _ = envs.reset()
            ...     envs.step({"agent": [[1, 1, 1], [1, 1, 1]]}).team_reward
            tensor([0., 0.])
        """
        self._pool.send(self._everyone, self._observer.write, actions)
        return self._pool.receive(self._observer.observe)

    @one_thread_at_a_time
    def send(self, actions: Mapping[str, Actions], env_ids: EnvIds = None) -> None:
        """Start stepping some envs, and return at once.

        Args:
            actions: As in `step`, with one row for each env in `env_ids`.
            env_ids: The envs to step; by default all.

        Raises:
            ValueError: As in `step`.

        Example:
            >>> with vecenv.make_multi_agent(vecenv.testing.BattleEnv, 2) as envs:
            ...     _ = envs.reset()
            ...     envs.send({"agent": [[1, 1, 1]]}, env_ids=[1])
            ...     envs.recv().env_ids
            array([1])
        """
        self._pool.send(self._select(env_ids), self._observer.write, actions)

    @one_thread_at_a_time
    def recv(
        self, batch_size: int | None = None, timeout: float | None = None, *, min_size: int | None = None
    ) -> MultiAgentStep[ArrayT]:
        """Wait for the results of `send` or `async_reset`.

        Args:
            batch_size: Return the first so many envs to finish, oldest first. By default, return all
                that are running, in env order.
            timeout: The most seconds to wait.
            min_size: In place of `batch_size`: return all that have finished, once so many have.

        Returns:
            Their step. Its `env_ids` names the env of each row.

        Raises:
            TimeoutError: Too few envs have finished. Nothing is lost.
            ValueError: Too few envs are running.
            EnvError: An env has a bug, or gave data that does not fit its spaces.
            RestartLimitError: An env failed too often.

        Example:
            >>> with vecenv.make_multi_agent(vecenv.testing.BattleEnv, 3) as envs:
            ...     envs.async_reset()
            ...     envs.recv(batch_size=2).first
            tensor([True, True])
        """
        return self._receive(self._observer.observe, batch_size, timeout, min_size)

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
    ) -> MultiAgentRollout[ArrayT]:
        """Take exactly `steps` steps in every env, from where each stands, with actions from `policy`.

        Args:
            policy: Gets a `MultiAgentStep` of some envs, and returns their actions or a `PolicyOutput`. An
                extra is `[envs, ...]`, or a dict by behavior of `[envs, agent slots, ...]`.
            steps, inputs, infos, batch_size, reproducible, where, hidden: As in `VectorEnv.rollout`.

        Returns:
            The steps, as `[steps, envs, ...]`. Learn only from rows that are `valid`, and agents that
            were `active`.

        Raises:
            ValueError: The policy's actions or extras do not fit, autoreset is
                disabled, or an env has to be reset or received first. If the rollout had begun, call `reset`.
            InsufficientMemoryError: The rollout does not fit in memory.
            EnvError: An env has a bug, or gave data that does not fit its spaces.
            RestartLimitError: An env failed too often.

        Example:
            >>> def policy(step):
            ...     return {"agent": step.behaviors["agent"].action_mask.float().argmax(dim=2)}
            >>> with vecenv.make_multi_agent(vecenv.testing.BattleEnv, 2) as envs:
            ...     _ = envs.reset()
            ...     envs.rollout(policy, 16).seen.behaviors["agent"].obs.shape
            torch.Size([16, 2, 3, 10])
        """
        self._merge()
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
    ) -> Generator[MultiAgentRollout[ArrayT], None, None]:
        """Play rollouts without end, as `VectorEnv.collect` does.

        Args:
            policy, steps, inputs, infos, batch_size, reproducible, where, hidden: As in `rollout`.

        Returns:
            An endless iterator of rollouts.

        Raises:
            ValueError: An argument does not fit. The iterator raises what `rollout` does.

        Example:
            >>> def policy(step):
            ...     return {"agent": step.behaviors["agent"].action_mask.argmax(axis=2)}
            >>> with vecenv.make_multi_agent(vecenv.testing.BattleEnv, 2, device=None) as envs:
            ...     _ = envs.reset()
            ...     next(envs.collect(policy, 16)).valid.shape
            (16, 2)
        """
        self._merge()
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
        """Reset the envs, and play whole episodes, as `VectorEnv.evaluate` does. Call `reset` afterwards.

        Args:
            policy: As in `rollout`. Its extras are ignored.
            episodes: How many, in all.
            seed: Episode `k` has the seed `seed + k`. A list gives each env's first episode its own.
            inputs: As in `rollout`.
            max_steps: Truncate an episode after so many steps.

        Returns:
            The episodes, by env.

        Raises:
            ValueError: The policy's actions do not fit, or the env is Unity's, which has no episodes.
            EnvError: An env has a bug, or gave data that does not fit its spaces.
            RestartLimitError: An env failed too often.

        Example:
            >>> def policy(step):
            ...     return {"agent": step.behaviors["agent"].action_mask.float().argmax(dim=2)}
            >>> with vecenv.make_multi_agent(vecenv.testing.BattleEnv, 2) as envs:
            ...     [episode.info["battle_won"] for episode in envs.evaluate(policy, 2)]
            [False, False]
        """
        return self._evaluate(policy, inputs, episodes, seed, max_steps)

    @one_thread_at_a_time
    def sample_actions(self) -> dict[str, Nested[ArrayT]]:
        """Draw random actions that the latest masks allow, for every env. `make`'s seed makes the draws repeat.

        Returns:
            A batch for each behavior, on the pool's device.

        Example:
            >>> with vecenv.make_multi_agent(vecenv.testing.BattleEnv, 2) as envs:
            ...     _ = envs.reset()
            ...     envs.sample_actions()["agent"].shape
            torch.Size([2, 3])
        """
        self._pool.check_open()
        actions = {}
        for name, turn in self._observer.turns(self._everyone).items():
            values = turn.sample(self._rng)
            arrays = iter(self._output.deliver([value for value in values if isinstance(value, np.ndarray)]))
            actions[name] = turn.roster.actions.join(
                [next(arrays) if isinstance(v, np.ndarray) else v for v in values]
            )
        return actions
