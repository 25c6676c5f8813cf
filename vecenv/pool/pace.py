"""How long the trainer and its workers poll before they sleep."""

from __future__ import annotations

import os


class Pace:
    def __init__(self, workers: int) -> None:
        self.trainer = float(os.environ.get("TS", 0.001))
        self.workers = float(os.environ.get("WS", 0.001))

    def observe(self, steps: int) -> None:
        pass
