"""An env's exception, as it is reported to the trainer."""

from __future__ import annotations

import contextlib
import traceback
from bdb import BdbQuit
from typing import Any

from vecenv.data.pickling import Pickled
from vecenv.data.text import LINE_LIMIT, TRACEBACK_LIMIT, plain_text
from vecenv.errors import BadData, BadEnv, GameRelaunched, MustRebuild, SimulatorExited, TimedOut
from vecenv.transport.messages import Fault, Phase, Progress

_OWN_KINDS = {
    BadData: "data",
    BadEnv: "unusable",
    GameRelaunched: "relaunched",
    MustRebuild: "rebuild",
    SimulatorExited: "exited",
    TimedOut: "timeout",
}
_LARGEST_ERROR = 1 << 20


def describe_fault(
    env: int, phase: Phase, progress: Progress, error: Exception, fatal: Any, live: bool
) -> Fault:
    """`fatal` is the classes that count as bugs. A `live` fault stays in this process."""
    kind = _OWN_KINDS.get(type(error))
    text = str(error) if kind else "".join(traceback.format_exception_only(error)).strip()
    if isinstance(error, BdbQuit) and not live:
        kind = "fatal"
        text = "it reached a breakpoint, but a worker has no terminal: pass num_workers=0"
    summary = plain_text(text, LINE_LIMIT)
    stack = error.stack if isinstance(error, TimedOut) else "".join(traceback.format_exception(error))
    stack = plain_text(stack, TRACEBACK_LIMIT)
    error_class = pickled = None
    if kind is None:
        kind = "fatal" if isinstance(error, fatal) else "exception"
        with contextlib.suppress(TypeError):
            error_class = Pickled(type(error), "the error", live=live)
            # Python prints a cause's text as it is, so only a harmless one goes along.
            pickled = Pickled(error, "the error", live=live) if summary == text else None
    if pickled is not None and pickled.size > _LARGEST_ERROR:
        pickled = None
    code = None
    if isinstance(error, SimulatorExited):
        code = error.exit_code
        phase = Phase.IDLE if error.at_rest else phase
    return Fault(
        env, phase, kind, summary, stack, progress, type(error).__module__, error_class, pickled, code
    )
