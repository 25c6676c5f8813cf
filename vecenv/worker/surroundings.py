"""What vecenv's own env factories need to know of the worker that calls them."""

from __future__ import annotations

from vecenv.guest.sources import FrozenSources

start_timeout: float | None = None
# The heartbeat's file, where that counts job signals, and the signal for stacks.
watch: tuple[str, int, int] | None = None
appends = False  # the env that is being built has had an earlier instance, whose files it must not empty
sources = FrozenSources()
_A_YEAR = 365 * 86400


def time_to_start() -> float:
    """Giving up just before the supervisor would lets an error say what to check."""
    if start_timeout is None:
        return _A_YEAR
    return max(0.8 * start_timeout - 1, 1)
