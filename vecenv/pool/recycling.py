"""Replacing a healthy worker between episodes. Such a worker has just one env."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from vecenv.pool.members import Worker
from vecenv.records import Event
from vecenv.transport import messages as m

if TYPE_CHECKING:
    from vecenv.pool.engine import Engine


def warn_if_due(engine: Engine, worker: Worker) -> None:
    """A worker must know that an episode is its last before that episode ends."""
    limit = engine.settings.restart.recycle_episodes
    ahead = 0 if engine.specs.of_env[worker.env_ids[0]].endless else 1
    due = worker.over_soft_limit or (limit is not None and worker.episodes + ahead >= limit)
    if due and not worker.warned and worker.connection is not None:
        worker.warned = True
        worker.connection.send(m.Retire())


def recycle_if_due(engine: Engine, worker: Worker) -> None:
    """Call it only between episodes."""
    limit, env = engine.settings.restart.recycle_episodes, engine.envs[worker.env_ids[0]]
    reason = worker.over_soft_limit
    if reason is None and limit is not None and worker.episodes >= limit:
        reason = f"it has run {worker.episodes} episodes"
    if reason is None or worker.connection is None or worker.leaving:
        return
    message = f"Env {env.index} (worker {worker.index}) is being recycled: {reason}"
    engine.record(Event(time.time(), "recycle", worker.index, (env.index,), message))
    engine.journal.recycles += 1
    worker.leaving = True
    engine.post(worker, m.Close(), [])
    env.go_down()
    engine.ledger.stale.add(env.index)
    if env.index in engine.ledger.unfinished():
        engine.answer_step(env)
