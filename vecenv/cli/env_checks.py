"""`vecenv doctor ENV_OR_CONFIG`: does the env keep to its spaces and its seed, and leave its neighbours alone?"""

from __future__ import annotations

import pickle
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from vecenv.cli.findings import Finding, judge
from vecenv.cli.target import Target, load_target
from vecenv.data.spaces import OBJECT, Leaf, Tree
from vecenv.errors import VecEnvError
from vecenv.external.proxies import describe_python

_STEPS, _SECONDS = 200, 10.0
_REWARD = Leaf("the reward", spaces.Box(-np.inf, np.inf, (), np.float64), np.dtype(np.float64), ())
Seen = list[tuple[Leaf, Any]]


def check_env(name: str) -> list[Finding]:
    try:
        target = load_target(name)
        first, actions, events, python = _play(target, None)
        second, *_ = _play(target, actions)
    except VecEnvError as error:
        return [Finding("env", "error", str(error), "Mend the env, and run doctor again.")]
    values = [pair for step in first for pair in step]
    nan = next((leaf for leaf, v in values if leaf.dtype.kind == "f" and np.isnan(v).any()), None)
    outside = next(((leaf, v) for leaf, v in values if not _inside(leaf, v)), None)
    differs = next((i for i, steps in enumerate(zip(first, second)) if not _same(*steps)), None)
    return [
        *([Finding("env python", "ok", python)] if python else []),
        judge(
            "env",
            events[0].message if events else f"{len(actions)} random steps ran",
            "Pass log_dir to keep its output.",
            events,
        ),
        judge(
            "observations",
            f"{outside[0].label} is outside {outside[0].space}: {outside[1]!s:.100}"
            if outside
            else "inside their spaces",
            "Widen the space, or clip the observation: wrappers and policies trust the bounds.",
            outside,
        ),
        judge(
            "nan",
            f"{nan.label} holds NaN" if nan else "none",
            "One NaN ruins a network: find its source in the env.",
            nan,
            "error",
        ),
        judge(
            "seed",
            "the same seed repeats the run"
            if differs is None
            else f"the same seed gives another run, from step {differs}",
            "Call super().reset(seed=seed) and draw from self.np_random, or give ctx.seed to the simulator.",
            differs is not None,
        ),
        *(_check_sharing(target, len(actions)) if differs is None else []),
    ]


def _check_sharing(target: Target, steps: int) -> list[Finding]:
    """Play two envs apart, and then in one process. The seed is known to repeat their runs."""
    if target.batched:
        return []
    remedy = "Pass num_workers=num_envs, or move what the envs share into each instance."
    try:
        apart = _play_two(target, steps, num_workers=2)
        together = _play_two(target, steps, num_workers=1)
    except VecEnvError as error:
        return [Finding("sharing", "error", f"two envs do not run side by side: {error}", remedy)]
    except ValueError:  # its options give each env a worker anyway
        return []
    differs = next((i for i, both in enumerate(zip(apart, together)) if not _same(*both)), None)
    if differs is None:
        return [Finding("sharing", "ok", "two envs play the same in one process as apart")]
    detail = f"two envs play differently in one process than apart, from step {differs}"
    return [Finding("sharing", "error", detail, remedy)]


def _play_two(target: Target, steps: int, num_workers: int) -> list[Seen]:
    options = {"device": None, "seed": 0, "copy": True, "autoreset_mode": "next_step"}
    with target.make(**target.sized(2), num_workers=num_workers, **options) as envs:
        results = [envs.reset()]
        results += [envs.step(envs.sample_actions()) for _ in range(steps)]
        return [[*_values(envs, result, 0), *_values(envs, result, 1)] for result in results]


def _play(target: Target, script: list[Any] | None) -> tuple[list[Seen], list[Any], list[Any], str | None]:
    """What one env showed at each step, the actions that it got, its events, and any other Python that it is in."""
    options: dict[str, Any] = {"num_workers": 1, "device": None, "seed": 0, "copy": True}
    if not target.batched:
        options["autoreset_mode"] = "next_step"
    with target.make(**target.sized(1), **options) as envs:
        seen, actions, began = [list(_values(envs, envs.reset()))], [], time.monotonic()
        for step in range(_STEPS if script is None else len(script)):
            actions.append(envs.sample_actions() if script is None else script[step])
            try:
                seen.append(list(_values(envs, envs.step(actions[-1]))))
            except ValueError:  # the run has strayed, so a repeated action is now forbidden
                seen.append([])
                break
            if script is None and time.monotonic() > began + _SECONDS:
                break
        (python,) = envs._ask("run", "its Python", lambda adapter: describe_python(adapter.env), None)
        return seen, actions, envs.events, python


def _values(envs: Any, result: Any, env: int = 0) -> Iterator[tuple[Leaf, Any]]:
    if isinstance(result, tuple):
        tree = Tree(envs.single_observation_space, "obs")
        yield from ((leaf, batch[env]) for leaf, batch in zip(tree.leaves, tree.split(result[0])))
        if len(result) == 5:
            yield _REWARD, result[1][env]
        return
    for name, agents in result.behaviors.items():
        tree = Tree(envs.behavior_specs[name].observation_space, f"{name}'s obs")
        for slot in np.flatnonzero(agents.present[env]):
            yield from ((leaf, batch[env][slot]) for leaf, batch in zip(tree.leaves, tree.split(agents.obs)))
            yield _REWARD, agents.reward[env, slot]


def _inside(leaf: Leaf, value: Any) -> bool:
    if leaf.dtype.kind == "f" and np.isnan(value).any():  # reported on its own
        return True
    try:
        return bool(leaf.space.contains(value if leaf.dtype is OBJECT else np.asarray(value)))
    except NotImplementedError:
        return True


def _same(one: Seen, other: Seen) -> bool:
    return [pickle.dumps(value) for _, value in one] == [pickle.dumps(value) for _, value in other]
