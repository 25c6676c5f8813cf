"""An ML-Agents `BaseEnv` in plain data and arrays, so that it can be in either Python."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from vecenv.errors import BadData
from vecenv.guest.layers import layers

METHODS = "reset", "step", "behavior_specs", "get_steps", "set_actions"
PLAIN = "_vecenv_plain_unity"  # under this name, an env in another Python has its `PlainUnity`
_COMMON = "agent_id", "obs", "reward", "group_id", "group_reward"


class PlainUnity:
    """Wraps a `BaseEnv`, and takes and gives only plain data."""

    def __init__(self, env: Any) -> None:
        self._unity = env
        # ML-Agents offers no public way to ask an env for its side channels.
        managers = [getattr(layer, "_side_channel_manager", None) for layer in layers(env)]
        channels = [c for one in managers for c in getattr(one, "_side_channels_dict", {}).values()]
        self._parameters = next((c for c in channels if hasattr(c, "set_float_parameter")), None)
        self._stats = next((c for c in channels if hasattr(c, "get_and_reset_stats")), None)

    def behaviors(self) -> dict[str, SimpleNamespace]:
        return {
            name: SimpleNamespace(
                shapes=[sensor.shape for sensor in spec.observation_specs],
                continuous=spec.action_spec.continuous_size,
                branches=list(spec.action_spec.discrete_branches),
            )
            for name, spec in self._unity.behavior_specs.items()
        }

    def begin(self, parameters: Mapping[str, Any]) -> SimpleNamespace:
        for key, value in parameters.items():
            if self._parameters is None:
                raise BadData(
                    "reset options need an EnvironmentParametersChannel among the env's side channels"
                )
            if not isinstance(value, numbers.Real):
                raise BadData(f"the environment parameter {key!r} must be a number, not {value!r}")
            self._parameters.set_float_parameter(key, float(value))
        self._unity.reset()
        return self._observe()

    def advance(self, actions: Mapping[str, list[Any]]) -> SimpleNamespace:
        """Each behavior's actions are in the order of its deciding agents."""
        for name, rows in actions.items():
            batch = self._unity.behavior_specs[name].action_spec.empty_action(len(rows))
            for row, action in enumerate(rows):
                if not isinstance(action, dict):
                    action = {"continuous" if batch.continuous.shape[1] else "discrete": action}
                for part, value in action.items():
                    getattr(batch, part)[row] = value
            self._unity.set_actions(name, batch)
        self._unity.step()
        return self._observe()

    def _observe(self) -> SimpleNamespace:
        """`steps` has each behavior's deciding and ending agents."""
        steps = {}
        for name in self._unity.behavior_specs:
            deciding, ending = self._unity.get_steps(name)
            steps[name] = _arrays(deciding, "action_mask"), _arrays(ending, "interrupted")
        stats = self._stats.get_and_reset_stats() if self._stats else {}
        return SimpleNamespace(steps=steps, stats={key: [value for value, _ in stats[key]] for key in stats})


def _arrays(steps: Any, own: str) -> SimpleNamespace:
    return SimpleNamespace(**{name: getattr(steps, name) for name in (*_COMMON, own)})
