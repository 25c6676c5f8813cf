"""Keeping a second thread out of a pool that is in use."""

from __future__ import annotations

import functools
from collections.abc import Callable
from threading import get_ident
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])


def one_thread_at_a_time(method: Method) -> Method:
    """For a method whose object has a dict `_user`. Its own thread may enter again, as a policy does."""

    @functools.wraps(method)
    def guarded(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        user = self._user
        me = get_ident()
        if user and user.get("thread") == me:
            return method(self, *args, **kwargs)
        # Not a lock, which an interrupt could leave held. Nothing is called in the last block, so none lands there.
        try:
            if user.setdefault("thread", me) != me:
                raise RuntimeError(
                    "another thread is using this pool. Give each thread a pool of its own, or guard it with a lock"
                )
            if len(args) == 1 and not kwargs:  # as in `step`: a call with no stars is microseconds quicker
                return method(self, args[0])
            return method(self, *args, **kwargs)
        finally:
            try:
                if user["thread"] == me:
                    del user["thread"]
            except KeyError:
                pass

    return cast(Method, guarded)
