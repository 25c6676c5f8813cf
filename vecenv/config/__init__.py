"""YAML configs and their schema."""

from __future__ import annotations

import os
from typing import Any

from vecenv.config.schema import Config, load_callable, load_config, options_from
from vecenv.vector.agents.pool import MultiAgentVectorEnv
from vecenv.vector.single_agent import VectorEnv

__all__ = ["Config", "load_callable", "load_config", "make_from_config", "options_from"]


def make_from_config(
    path: str | os.PathLike[str], **overrides: Any
) -> VectorEnv[Any] | MultiAgentVectorEnv[Any]:
    """Start the pool that a YAML file describes.

    Args:
        path: The file. Its keys are `make`'s arguments. It imports what it names, so trust it as a script.
        **overrides: `make`'s arguments. They win over the file.

    Returns:
        A `MultiAgentVectorEnv` if the file has `multi_agent: true`, and else a `VectorEnv`.

    Raises:
        ValueError: The file cannot be read, or has a bad key or value. The message names it.
        VecEnvError: As in `make`.

    Example:
        >>> import pathlib
        >>> _ = pathlib.Path("pool.yaml").write_text("{env: CartPole-v1, num_envs: 2}")
        >>> with vecenv.make_from_config("pool.yaml", device=None) as envs:
        ...     envs.reset()[0].shape
        (2, 4)
    """
    return load_config(path).make(**overrides)
