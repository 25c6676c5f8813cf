"""First-ready stepping compares no two clocks."""

from collections import Counter

import pytest

from tests.support import python_env, wait_until
from vecenv.testing import FaultyEnv

SKEW = """
import os, time
for name in ("time", "monotonic", "perf_counter"):
    setattr(time, name, lambda clock=getattr(time, name): clock() + float(os.environ.get("SKEW", 0)))
"""


@pytest.mark.windows
def test_envs_are_served_evenly_whatever_their_workers_clocks_say(make, transport, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SKEW)
    path = python_env(tmp_path)["PYTHONPATH"]
    envs = make(
        FaultyEnv, 4, transport=transport, env_vars=lambda i: {"PYTHONPATH": path, "SKEW": 30 * (i - 2)}
    )
    envs.async_reset()
    served = Counter()
    for _ in range(80):
        wait_until(lambda: envs.get_attr("resets"))  # so that all are ready, and only the order decides
        ids = envs.recv(batch_size=1)[5]
        served[ids[0]] += 1
        envs.send([0], ids)
    assert list(served.values()) == [20] * 4
