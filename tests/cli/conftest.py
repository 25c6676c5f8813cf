import json
import sys

import pytest

from tests.support import run

MODULE = """
import os, random, gymnasium, numpy as np
from vecenv.testing import FaultyEnv
class Noisy(FaultyEnv):
    def step(self, action):
        os.write(1, b"chatter\\n")
        return super().step(action)
class Meddling(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, np.inf, (1,))
    action_space = gymnasium.spaces.Discrete(2)
    steps_of_all = 0
    def reset(self, seed=None, options=None):
        return np.float32([0]), {}
    def step(self, action):
        Meddling.steps_of_all += 1
        return np.float32([Meddling.steps_of_all]), 0.0, False, False, {}
def rude():
    raise ValueError("[bold]\\x1b[2J[/nope]")
class Sloppy(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)
    def reset(self, seed=None, options=None):
        return np.float32([2 + random.SystemRandom().random()]), {}
    def step(self, action):
        return np.float32([np.nan]), 0.0, False, False, {}
"""


@pytest.fixture
def vecenv(tmp_path):
    (tmp_path / "mine.py").write_text(MODULE)

    def command(*words, **options):
        result = run(sys.executable, "-m", "vecenv", *words, cwd=tmp_path, **options)
        assert options.get("code") == 1 or "Traceback" not in result.stderr
        return json.loads(result.stdout) if "--json" in words else result

    return command
