"""Action masks, in any form that envs give them or that Gymnasium's spaces take."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from vecenv.data.spaces import Tree, as_array, length, mask_width
from vecenv.errors import BadData


def find_mask(*places: Any) -> Any:
    """The first `action_mask` in an observation or an info."""
    for place in places:
        if isinstance(place, dict) and "action_mask" in place:
            return place["action_mask"]
    return None


def flat_mask(mask: Any, space: spaces.Space, width: int) -> np.ndarray:
    """An entry for each of the `width` choices, in the space's own order. Zero forbids."""
    if type(mask) is np.ndarray and mask.shape == (width,) and mask.dtype != object:
        return mask
    if mask is None or not width:
        return np.ones(width)
    parts = _parts(mask, space)
    if parts is not None:
        return np.concatenate([flat_mask(own, part, mask_width(Tree(part, ""))) for own, part in parts])
    flat = _joined(mask)
    if (
        isinstance(space, spaces.MultiBinary) and 2 * flat.size == width
    ):  # 0 and 1 fix a bit, and 2 leaves it free
        return np.stack([flat != 1, flat != 0], axis=1).ravel()
    if flat.size != width:
        raise BadData(f"the action mask has {flat.size} entries, but the action space has {width} choices")
    return flat


def _parts(mask: Any, space: spaces.Space) -> list[tuple[Any, spaces.Space]] | None:
    """If the mask is nested as the space is."""
    if isinstance(space, spaces.Dict) and isinstance(mask, Mapping):
        if unknown := [key for key in mask if key not in space.spaces]:
            raise BadData(
                f"the action mask has the key {unknown[0]!r}, but the actions have {list(space.spaces)}"
            )
        return [(mask.get(key), part) for key, part in space.spaces.items()]
    is_alike = isinstance(space, spaces.Tuple) and length(mask) == len(space)
    if is_alike and all(own is None or isinstance(own, Mapping) or length(own) is not None for own in mask):
        return list(zip(mask, space))  # type: ignore[call-overload]
    return None


def _joined(mask: Any) -> np.ndarray:
    """Its branches may differ in length."""
    if isinstance(mask, list | tuple) and len(mask) and length(mask[0]) is not None:
        return np.concatenate(list(map(_joined, mask)))
    return as_array(mask, "the action mask").ravel()
