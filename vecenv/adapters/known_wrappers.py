"""Gymnasium's and SB3's own wrappers: what a rebuilt env must get back, and the files that it must not undo."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from vecenv.guest.layers import field, owns

_LIBRARIES = "gymnasium", "gym", "stable_baselines3"
# By class name, which the vector wrappers and old Gym's share. A version may lack some of the attributes.
_KEPT = {
    "NormalizeObservation": ("obs_rms",),
    "NormalizeReward": ("return_rms", "discounted_reward", "accumulated_reward"),
    "RecordEpisodeStatistics": ("episode_count", "time_queue", "return_queue", "length_queue"),
    "RecordVideo": ("episode_id", "step_id"),
    "Monitor": ("t_start", "total_steps", "episode_returns", "episode_lengths", "episode_times"),
}
_MOMENTS = "mean", "var", "count"
_HISTORY = {"BipedalWalker": 50_000}  # steps that a replay can take in some ten seconds
_ABSENT = object()
_COARSEST_CLOCK = 2.0  # seconds, of a file system


def kind_of(layer: Any) -> str | None:
    """The known wrapper that this is, or derives from."""
    for base in type(layer).__mro__:
        if base.__name__ in _KEPT and base.__module__.partition(".")[0] in _LIBRARIES:
            return base.__name__
    return None


def statistics_of(layer: Any) -> dict[str, Any] | None:
    """As plain values, or `None` if they are not finite."""
    kind = kind_of(layer)
    held = {name: field(layer, name, _ABSENT) for name in _KEPT[kind or ""]}
    values = {name: value for name, value in held.items() if value is not _ABSENT}
    if kind == "RecordVideo":
        values["time"] = time.time()
    elif kind in ("NormalizeObservation", "NormalizeReward"):
        numbers: list[Any] = []
        for name, value in values.items():
            if name.endswith("_rms"):
                values[name] = {moment: getattr(value, moment) for moment in _MOMENTS}
            numbers += values[name].values() if name.endswith("_rms") else [value]
        if not all(np.isfinite(number).all() for number in numbers):
            return None
    return values


def restore_statistics(layer: Any, values: dict[str, Any], for_replay: bool) -> None:
    if kind_of(layer) == "RecordVideo":
        saved_at = values.pop("time")
        if not for_replay:  # which makes the same videos again
            _skip_videos(layer, values, saved_at)
    for name, value in values.items():
        if name.endswith("_rms"):
            moments = getattr(layer, name)
            if np.size(value["mean"]) != np.size(moments.mean):
                raise ValueError(f"{name} has shape {np.shape(value['mean'])}, not {np.shape(moments.mean)}")
            vars(moments).update(value)
            value = moments  # a copy, if the layer is in another Python
        setattr(layer, name, value)


def _skip_videos(layer: Any, values: dict[str, Any], saved_at: float) -> None:
    """Count on from the videos that were written after the snapshot."""
    since = saved_at - _COARSEST_CLOCK
    for path in Path(layer.video_folder).glob("*.mp4"):
        found = re.fullmatch(rf"{re.escape(layer.name_prefix)}-(episode|step)-(\d+)", path.stem)
        if found and path.stat().st_mtime >= since:
            values[f"{found[1]}_id"] = max(values[f"{found[1]}_id"], int(found[2]))


def spans_resets(layer: Any) -> bool:
    """Whether it is a wrapper that may be in the middle of something at a reset."""
    return kind_of(layer) == "RecordVideo" or owns(layer, "was_real_done")


def is_in_the_middle(layer: Any) -> bool:
    """Of a video of a fixed length, or of a game whose lives are episodes, as under `EpisodicLifeEnv`."""
    if kind_of(layer) == "RecordVideo":
        return bool(layer.recording) and 0 < layer.video_length < math.inf
    return not layer.was_real_done


def steps_of_history(layer: Any) -> int:
    """`BipedalWalker` keeps one Box2D world, whose order of contacts depends on all its episodes so far."""
    names = {base.__name__ for base in type(layer).__mro__ if base.__module__.partition(".")[0] in _LIBRARIES}
    return max((_HISTORY.get(name, 0) for name in names), default=0)


def drop_video(layer: Any) -> None:
    """So that its `close` writes none."""
    if kind_of(layer) == "RecordVideo":
        layer.recording = False
        layer.recorded_frames = []


def expected_final_info(layers: Iterable[Any]) -> dict[str, Any]:
    """What these wrappers add to the last info of every episode."""
    recorders = [layer for layer in layers if kind_of(layer) == "RecordEpisodeStatistics"]
    return {field(layer, "_stats_key", "episode"): {"r": 0.0, "l": 0, "t": 0.0} for layer in recorders}
