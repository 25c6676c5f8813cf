"""Ordering and answering the usual step through shared memory, with no system call.

The trainer rings one bell for all workers, and each answers in a box of its own. Neither side ever
sleeps on these words: whoever has waited long enough turns to the socket, so no wake-up can be lost.
"""

from __future__ import annotations

import marshal
import platform
import time
from typing import Any

from vecenv.data.buffers import Table
from vecenv.transport.messages import Done

# Elsewhere, as on Arm, a core may see an answer before the rows that were written ahead of it.
USABLE = platform.machine().lower() in ("x86_64", "amd64")

# Seconds. Beside a step that takes longer, the socket costs little.
PATIENCE = 0.005

# A box begins with a cache line of words. The rest holds the news, if there is any.
ANSWERED, LISTENING, SEALED, NEWS_SIZE, _SECONDS = range(5)
_HEAD = 64


def bell(table: Table) -> memoryview:
    """One word: twice the number of rings, plus the bank to write in."""
    return table.mail(range(-1, 0)).cast("q")


class Box:
    def __init__(self, table: Table, env_ids: range) -> None:
        memory = table.mail(env_ids)
        self.words = memory[:_HEAD].cast("q")
        self.seconds = memory[:_HEAD].cast("d")[_SECONDS:]  # for each env; zero if none took a real step
        self._news = memory[_HEAD:]

    def write_news(self, news: Any) -> bool:
        """`news` is a `Done`'s infos, ended and episodes. Returns whether it fits."""
        data = marshal.dumps(news)
        if len(data) > len(self._news):
            return False
        self._news[: len(data)] = data
        self.words[NEWS_SIZE] = len(data)
        return True

    def read_news(self) -> Any:
        return marshal.loads(self._news)

    def as_reply(self) -> Done:
        infos, ended, episodes = self.read_news() if self.words[NEWS_SIZE] else ({}, (), ())
        sealed = bool(self.words[SEALED])
        return Done(time.time(), infos, ended, episodes, sealed, (), self.seconds[0], None, None)
