"""Errors that say which tasks they concern."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator


@contextlib.contextmanager
def naming(names: Iterable[str]) -> Iterator[None]:
    """For a block of checks. Its error says which tasks it concerns. `names` are read only then."""
    try:
        yield
    except (TypeError, ValueError) as error:
        name_tasks(error, names)
        raise


def name_tasks(error: BaseException, names: Iterable[str]) -> None:
    known = [name for name in names if name]
    if known and len(error.args) == 1:
        more = f" and {len(known) - 3} more" if len(known) > 3 else ""
        error.args = (f"In {'; '.join(known[:3])}{more}: {error}",)
