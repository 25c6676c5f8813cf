"""The time that restarts cost: that in which the trainer uses the pool, and some env is out of service."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Iterable

from vecenv.pool.states import EnvStates, Instance, State

# A pool in use ticks twice a second, so in a longer gap the trainer was busy elsewhere.
_LONGEST_GAP = 0.6


class Downtime:
    """Seconds lost, for the run's record."""

    def __init__(self, states: EnvStates, inline: bool) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)  # by kind of event, and none twice
        self._states = states
        self._longest_gap = math.inf if inline else _LONGEST_GAP  # there the rebuild itself is the gap
        self._replaced: dict[int, str] = {}  # envs that are not yet live again, with the kind of their event
        self._kind: str | None = None  # what the time since the last update goes to
        self._updated_at = self._counted_until = time.perf_counter()

    def begin(self, kind: str, env_ids: Iterable[int], stalled: float) -> None:
        """`stalled` is how long the call that failed had been running."""
        self.update()
        now = time.perf_counter()
        self.seconds[kind] += min(stalled, now - self._counted_until)
        self._replaced.update(dict.fromkeys(env_ids, kind))
        self._kind, self._updated_at, self._counted_until = self._kind or kind, now, now

    def update(self) -> None:
        """`reconcile` calls it each time, since an env that is being replaced may have moved on."""
        if not self._replaced:
            return
        now = time.perf_counter()
        if self._kind is not None:
            self.seconds[self._kind] += min(now - self._updated_at, self._longest_gap)
            self._counted_until = now
        self._updated_at = now
        self._replaced = {
            env: kind
            for env, kind in self._replaced.items()
            if self._states.instances[env] not in (Instance.LIVE, Instance.ABANDONED)
        }
        self._kind = next((kind for env, kind in self._replaced.items() if self._is_out(env)), None)

    def _is_out(self, env: int) -> bool:
        """One that is built, and has not been asked for its reset, keeps nobody waiting."""
        resetting = self._states.of_env[env] in (State.QUEUED, State.RESETTING)
        return resetting or self._states.instances[env] != Instance.FRESH
