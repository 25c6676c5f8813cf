"""`MultiAgentVectorEnv`: a pool of envs with several agents."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from vecenv.data.spaces import Tree
from vecenv.pool.batch import Batch
from vecenv.pool.states import Selection
from vecenv.rollouts import Episode, MultiAgentRollout
from vecenv.specs import BehaviorSpec
from vecenv.steps import ArrayT, MultiAgentStep, Nested
from vecenv.vector.actions import Actions
from vecenv.vector.agents.actions import ActingAgents
from vecenv.vector.agents.assembly import Assembly
from vecenv.vector.agents.recorder import MultiAgentRecorder
from vecenv.vector.agents.roster import AgentRows, Roster
from vecenv.vector.base import BaseVectorEnv, EnvIds, Seed
from vecenv.vector.rollout.policy import Policy, Source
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

    def _adopt_specs(self) -> None:
        self._assembly = Assembly(self._output, self._pool.rows.same_step)
        self._rosters = self._assembly.rosters
        self._announced = 0  # of the behaviors, in their order
        self._episode_limit: int | None = None
        self._rng = np.random.default_rng(self._pool.settings.seed)
        self._merge()

    def _samplers(self) -> list[np.random.Generator]:
        return [self._rng]

    def _merge(self) -> None:
        """Take in what envs have said of themselves since the last time. An interrupt only makes it repeat."""
        changes = self._pool.descriptions.changes
        assembly = self._assembly
        if not changes:
            return
        taken = changes[:]
        # In env order, so that slots do not depend on which worker was faster.
        for _, described in sorted(taken, key=lambda change: change[0]):
            for name, behavior in described.behaviors.items():
                if name not in self._rosters:
                    self._rosters[name] = Roster(name, behavior)
                self._rosters[name].include(described.roster_key, behavior)
            if assembly.state is None and described.state_space is not None:
                assembly.state = Tree(described.state_space, "state")
            if described.episode_limit is not None:
                self._episode_limit = max(self._episode_limit or 0, described.episode_limit)
            assembly.team_reward = assembly.team_reward or described.team_reward
        del changes[: len(taken)]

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
        return self._episode_limit

    @one_thread_at_a_time
    def reset(self, *, seed: Seed = None, options: Mapping[str, Any] | None = None) -> MultiAgentStep[ArrayT]:
        """Begin new episodes. Running steps of the envs that are reset are discarded.

        Args:
            seed: A number `s` gives env `i` the seed `s + i`. A list gives each env its own.
            options: For each env's `reset`. With `{"reset_mask": mask}` only some envs are reset. The
                others' running steps are then waited for, and stay for the next `recv`.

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
        return self._pool.end_reset(lambda batch: self._step_of(batch, untouched), were_reset, None)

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
        step = self._step_of(batch, np.flatnonzero(resumed).tolist())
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
        self._pool.send(self._everyone, self._write_actions, actions)
        return self._pool.receive(self._step_of)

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
        self._pool.send(self._select(env_ids), self._write_actions, actions)

    @one_thread_at_a_time
    def recv(self, batch_size: int | None = None, timeout: float | None = None) -> MultiAgentStep[ArrayT]:
        """Wait for the results of `send` or `async_reset`.

        Args:
            batch_size: Return the first so many envs to finish, oldest first. By default, return all
                that are running, in env order.
            timeout: The most seconds to wait.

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
        return self._pool.receive(self._step_of, self._check_recv(batch_size, timeout), timeout)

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
    ) -> MultiAgentRollout[ArrayT]:
        """Take exactly `steps` steps in every env, from where each stands, with actions from `policy`.

        Args:
            policy: Gets a `MultiAgentStep` of some envs, and returns their actions or a `PolicyOutput`. An
                extra is `[envs, ...]`, or a dict by behavior of `[envs, agent slots, ...]`.
            steps, inputs, infos, batch_size, reproducible: As in `VectorEnv.rollout`.

        Returns:
            The steps, as `[steps, envs, ...]`. Learn only from rows that are `valid`, and agents that
            were `active`.

        Raises:
            ValueError: The policy's actions or extras do not fit, a space has no fixed shape, autoreset is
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
        recorder = functools.partial(MultiAgentRecorder, self._assembly, self._step_of, self._write_actions)
        return self._collector.rollout(
            recorder, self._policy(policy, inputs), steps, infos, batch_size, reproducible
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
        return self._evaluate(
            self._policy(policy, inputs), episodes, seed, max_steps, self._step_of, self._write_actions
        )

    def _policy(self, policy: Callable[..., Any], inputs: Iterable[str]) -> Policy:
        sources: dict[str, Source] = {
            "env_ids": self._env_ids,
            "first": lambda _, step: step.first,
            "info": lambda _, step: step.infos,
        }
        return Policy(policy, inputs, sources, self._pool)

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
        for name, turn in self._turns(self._everyone).items():
            values = turn.sample(self._rng)
            arrays = iter(self._output.deliver([value for value in values if isinstance(value, np.ndarray)]))
            actions[name] = turn.roster.actions.join(
                [next(arrays) if isinstance(v, np.ndarray) else v for v in values]
            )
        return actions

    def _write_actions(
        self, actions: Any, targets: dict[str, np.ndarray], selection: Selection
    ) -> tuple[str, ...]:
        """Returns the columns written. A bad batch is a `ValueError`, and changes nothing."""
        if not isinstance(actions, Mapping):
            raise ValueError(
                f"actions must be a dict from behavior name to batch, not a {type(actions).__name__}"
            )
        turns = self._turns(selection)
        columns = {}
        for name in actions:
            if name not in turns:
                close = difflib.get_close_matches(str(name), list(turns), 1)
                hint = f" Did you mean {close[0]!r}?" if close else ""
                raise ValueError(f"there is no behavior {name!r}; there are {list(turns)}.{hint}")
        for name, turn in turns.items():
            if name in actions:
                columns.update(turn.encode(actions[name]))
            elif turn.active.any():
                raise ValueError(f"{turn.first_active()} must act, but there are no actions for {name!r}")
        for name, array in columns.items():
            if array.dtype == object:
                targets[name][selection.index] = array
            else:
                width = min(array.shape[1], targets[name].shape[1])
                targets[name][selection.index, :width] = array[:, :width]
        return tuple(columns)

    def _turns(self, selection: Selection) -> dict[str, ActingAgents]:
        self._merge()
        arrays = self._pool.rows.buffers.arrays
        rows = self._pool.states.received_rows(selection)
        return {
            name: ActingAgents(roster, selection.env_ids, AgentRows(roster, arrays, rows))
            for name, roster in self._rosters.items()
        }

    def _step_of(self, batch: Batch, untouched: Sequence[int] = ()) -> MultiAgentStep[ArrayT]:
        self._merge()
        step = self._assembly.step(batch, tuple(self._rosters)[self._announced :], untouched)
        for roster in self._rosters.values():
            roster.earlier_slots.add(roster.slots)
        self._announced = len(self._rosters)
        return step
