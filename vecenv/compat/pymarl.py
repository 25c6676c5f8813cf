"""PyMARL's and EPyMARL's runners, with restarts."""

from __future__ import annotations

import functools
import importlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from vecenv.compat._options import make_arguments
from vecenv.config import options_from
from vecenv.errors import EnvError
from vecenv.factory import make_multi_agent
from vecenv.records import EnvContext
from vecenv.system.gradients import without_gradients

__all__ = ["EpisodeRunner", "ParallelRunner"]

# EPyMARL can load only one of these, so it registers the one in use when a run begins.
_REGISTRARS = {"sc2": "register_smac", "sc2v2": "register_smacv2"}


def _build(factory: Callable[..., Any], kwargs: dict[str, Any], ctx: EnvContext) -> Any:
    # With its first seed, a rebuilt env would replay the episodes that it has already given.
    reseed = ctx.restarts and kwargs.get("seed") is not None
    return factory(**{**kwargs, "seed": ctx.seed} if reseed else kwargs)


def _as_lists(fields: dict[str, np.ndarray]) -> dict[str, list[np.ndarray]]:
    """A list with a row for each env is the one form that both frameworks convert, unless it has bools."""
    return {key: list(rows.view(np.uint8) if rows.dtype == bool else rows) for key, rows in fields.items()}


class _Tally:
    """Episodes since the last log line, for training or for testing."""

    def __init__(self) -> None:
        self.returns: list[Any] = []
        self.sums: defaultdict[str, Any] = defaultdict(int)


class ParallelRunner:
    """Register it in `runners/__init__.py`: `REGISTRY["parallel"] = ParallelRunner`.

    `vecenv.make`'s options come as keywords, or from a `vecenv:` section of the run's config. An
    episode that a failure truncates is played again from its start, so a batch holds only whole ones.
    """

    def __init__(self, args: Any, logger: Any, **options: Any) -> None:
        self.args = args
        self.logger = logger
        self.batch_size = args.batch_size_run
        envs = importlib.import_module("envs")
        if registrar := getattr(envs, _REGISTRARS.get(args.env, ""), None):
            registrar()
        factories = [
            functools.partial(_build, envs.REGISTRY[args.env], self._env_args(i))
            for i in range(self.batch_size)
        ]
        options = {**options_from(getattr(args, "vecenv", None) or {}), **options}
        arguments = make_arguments(
            type(self).__name__, factories, options, autoreset_mode="disabled", copy=True
        )
        self.pool: Any = make_multi_agent(**arguments)
        (self.env_info,) = self.pool.call("get_env_info", env_ids=[0])
        self.episode_limit = self.env_info["episode_limit"]
        self.t = self.t_env = 0
        self._common_reward = getattr(args, "common_reward", True)
        self._tallies = {False: _Tally(), True: _Tally()}
        self._logged_at: int | None = None

    def _env_args(self, index: int) -> dict[str, Any]:
        kwargs = dict(self.args.env_args)
        if hasattr(self.args, "common_reward"):  # EPyMARL
            kwargs.update(
                common_reward=self.args.common_reward, reward_scalarisation=self.args.reward_scalarisation
            )
        if hasattr(self.args, "common_reward") and index:
            kwargs["seed"] += index
        return kwargs

    def setup(self, scheme: Any, groups: Any, preprocess: Any, mac: Any) -> None:
        self.scheme, self.groups, self.preprocess, self.mac = scheme, groups, preprocess, mac

    def new_batch(self) -> Any:
        kind = importlib.import_module("components.episode_buffer").EpisodeBatch
        shape = self.batch_size, self.episode_limit + 1
        return kind(self.scheme, self.groups, *shape, preprocess=self.preprocess, device=self.args.device)

    def get_env_info(self) -> dict[str, Any]:
        return self.env_info

    def save_replay(self) -> None:
        self.pool.call("save_replay", env_ids=[0])

    def close_env(self) -> None:
        self.pool.close()

    def reset(self) -> None:
        self.batch, self.t = self.new_batch(), 0
        self._record_view(self.batch, self.pool.reset(), list(range(self.batch_size)))

    def run(self, test_mode: bool = False) -> Any:
        self.reset()
        tally = self._tallies[bool(test_mode)]
        crashed = self._play(self.batch, list(range(self.batch_size)), test_mode, tally)
        while crashed:
            # The agents' hidden states have one clock for the whole batch, so a replay needs its own.
            again, self.t = self.new_batch(), 0
            step = self.pool.reset(options={"reset_mask": np.isin(np.arange(self.batch_size), crashed)})
            self._record_view(again, step, crashed)
            replayed = crashed
            crashed = self._play(again, crashed, test_mode, tally)
            for part in ("transition_data", "episode_data"):
                for key, values in getattr(self.batch.data, part).items():
                    values[replayed] = getattr(again.data, part)[key][replayed]
        self._log_if_due(tally, test_mode)
        return self.batch

    def _record_view(self, batch: Any, step: Any, envs: list[int]) -> None:
        rows, (agents,) = np.isin(step.env_ids, envs), step.behaviors.values()
        view = {"state": step.state[rows], "obs": agents.obs[rows], "avail_actions": agents.action_mask[rows]}
        batch.update(_as_lists(view), bs=envs, ts=self.t, mark_filled=True)

    def _play(self, batch: Any, running: list[int], test_mode: bool, tally: _Tally) -> list[int]:
        """Run these envs to the ends of their episodes. Returns those whose episodes a failure truncated."""
        self.mac.init_hidden(batch_size=self.batch_size)
        returns: dict[int, Any] = dict.fromkeys(running, 0.0)
        choosing = running
        crashed = []
        steps = 0
        while choosing:
            # A last state gets an action too, as in the original: some critics bootstrap from it.
            choice = {"t_ep": self.t, "t_env": self.t_env, "bs": choosing, "test_mode": test_mode}
            actions = without_gradients(functools.partial(self.mac.select_actions, batch, **choice))
            batch.update({"actions": actions.unsqueeze(1)}, bs=choosing, ts=self.t, mark_filled=False)
            if not running:
                break
            self.pool.send({"agent": actions[[choosing.index(env) for env in running]]}, running)
            step = self.pool.recv()
            if test_mode and getattr(self.args, "render", False) and 0 in running:
                self.pool.call("render", env_ids=[0])
            rewards = step.team_reward[:, None] if self._common_reward else step.behaviors["agent"].reward
            # As in the originals. Their learners would take the row after any other ending for a step.
            at_limit = np.array([bool(info.get("episode_limit")) for info in step.infos])
            outcome = {
                "reward": rewards,
                "terminated": ((step.terminated | step.truncated) & ~at_limit)[:, None],
            }
            batch.update(_as_lists(outcome), bs=running, ts=self.t, mark_filled=False)
            self.t += 1
            self._record_view(batch, step, running)
            choosing = [env for env, lost in zip(running, step.crashed) if not lost]
            running = []
            for row, env in enumerate(step.env_ids.tolist()):
                returns[env] = returns[env] + rewards[row]
                if step.crashed[row]:
                    crashed.append(env)
                elif step.terminated[row] or step.truncated[row]:
                    steps += self.t
                    tally.returns.append(returns[env])
                    for key, value in {**step.infos[row], "ep_length": self.t}.items():
                        tally.sums[key] += value
                elif self.t >= self.episode_limit:
                    raise EnvError(f"Env {env} went on past its episode_limit of {self.episode_limit} steps")
                else:
                    running.append(env)
        self.t_env += 0 if test_mode else steps
        return sorted(crashed)

    def _log_if_due(self, tally: _Tally, test_mode: bool) -> None:
        if test_mode:
            if len(tally.returns) >= max(1, self.args.test_nepisode // self.batch_size) * self.batch_size:
                self._log(tally, "test_")
        elif self._logged_at is None or self.t_env - self._logged_at >= self.args.runner_log_interval:
            self._logged_at = self.t_env
            self._log(tally, "")
            if hasattr(self.mac.action_selector, "epsilon"):
                self.logger.log_stat("epsilon", self.mac.action_selector.epsilon, self.t_env)

    def _log(self, tally: _Tally, prefix: str) -> None:
        returns = np.array(tally.returns)
        series = {"return" if self._common_reward else "total_return": returns.sum(axis=1)}
        if not self._common_reward:
            series.update({f"agent_{i}_return": column for i, column in enumerate(returns.T)})
        stats = {f"{key}_mean": total / len(returns) for key, total in tally.sums.items()}
        for name, values in series.items():
            stats.update({f"{name}_mean": values.mean(), f"{name}_std": values.std()})
        for name, value in stats.items():
            self.logger.log_stat(prefix + name, value, self.t_env)
        tally.returns.clear()
        tally.sums.clear()


class EpisodeRunner(ParallelRunner):
    """Register it in `runners/__init__.py`: `REGISTRY["episode"] = EpisodeRunner`. It has one env, in a worker."""

    def __init__(self, args: Any, logger: Any, **options: Any) -> None:
        if args.batch_size_run != 1:
            raise ValueError(
                f"EpisodeRunner needs batch_size_run=1, not {args.batch_size_run}: use ParallelRunner"
            )
        super().__init__(args, logger, **options)
