"""Gymnasium's own spaces, in place of old Gym's and of subclasses."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

from vecenv.errors import BadEnv

_LEAVES = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Text


def is_plain(space: spaces.Space) -> bool:
    """Whether it surely holds no class but Gymnasium's own."""
    if type(space) is spaces.Dict:
        return all(map(is_plain, space.spaces.values()))
    if type(space) is spaces.Tuple:
        return all(map(is_plain, space.spaces))
    return type(space) in _LEAVES


def plain_space(space: Any) -> spaces.Space:
    """The space of Gymnasium's own classes that has the same shape."""
    if isinstance(space, list):  # one for each agent
        return spaces.Tuple(map(plain_space, space))
    kinds = {kind.__name__ for kind in type(space).__mro__}
    if "Box" in kinds:
        return spaces.Box(space.low, space.high, space.shape, space.dtype)
    if "Discrete" in kinds:
        converted = spaces.Discrete(int(space.n), start=int(getattr(space, "start", 0)))
        # Gymnasium 1.1 takes no argument for it.
        converted.dtype = np.dtype(getattr(space, "dtype", np.int64))
        return converted
    if "MultiDiscrete" in kinds:
        return spaces.MultiDiscrete(space.nvec, space.dtype, start=getattr(space, "start", None))
    if "MultiBinary" in kinds:
        return spaces.MultiBinary(space.n)
    if "Tuple" in kinds:
        return spaces.Tuple(map(plain_space, space.spaces))
    if "Dict" in kinds:
        return spaces.Dict([(key, plain_space(part)) for key, part in space.spaces.items()])
    if "Text" in kinds:
        charset = getattr(space, "character_set", None) or space.charset
        return spaces.Text(space.max_length, min_length=space.min_length, charset=charset)
    if "Sequence" in kinds:
        return spaces.Sequence(plain_space(space.feature_space), stack=getattr(space, "stack", False))
    if "OneOf" in kinds:
        return spaces.OneOf(map(plain_space, space.spaces))
    if "Graph" in kinds:
        nodes: Any = plain_space(space.node_space)
        edges: Any = None if space.edge_space is None else plain_space(space.edge_space)
        return spaces.Graph(nodes, edges)
    if "Space" in kinds:
        return spaces.Space(space.shape, space.dtype)
    raise BadEnv(f"{space!r} is not a Gym or Gymnasium space")
