"""Commands in a worker with async envs. Each env goes at its own pace, and what concerns all waits for all."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from vecenv.transport import messages as m
from vecenv.worker.host import Host
from vecenv.worker.plans import Codes


def _changes_steps(known: m.Configure, message: Any) -> bool:
    if not isinstance(message, m.Configure):
        return isinstance(message, m.Close)
    return bool(message.options) or (message.generation, message.evaluating) != (
        known.generation,
        known.evaluating,
    )


def begin(host: Host, handler: Callable[[Any], None], message: Any) -> None:
    """With `num_workers=0` it also finishes the command."""
    awaiter = host.awaiter
    assert awaiter is not None
    if _changes_steps(host.configuration, message):
        awaiter.finish()
    if isinstance(message, m.Reset | m.Step) and not host.setup.batched:
        awaiter.spawn(handler, ((m.part_of(message, i, i + 1),) for i in range(len(message.env_ids))))
    elif isinstance(message, m.Reset | m.Step | m.Replay | m.Build) or getattr(message, "is_for_task", False):
        awaiter.spawn(handler, [(message,)])
    else:
        handler(message)
    if not awaiter.is_in_own_process:
        awaiter.finish()


def begin_steps(
    host: Host, step: Callable[..., Any], env_ids: Sequence[int], codes: Codes, *common: Any
) -> None:
    """Those of one command in shared memory."""
    assert host.awaiter is not None
    each = zip(env_ids, itertools.repeat(codes) if isinstance(codes, int) else codes)
    parts = [(env_ids, codes)] if host.setup.batched else [((env,), code) for env, code in each]
    host.awaiter.spawn(step, [(*part, *common) for part in parts])
