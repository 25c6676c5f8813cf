"""Runs `inside_namespace.py` where Ray can reach nothing."""

import importlib.util
import os
import re
import sys
from pathlib import Path

import pytest

from scripts.ray_sandbox import isolated
from tests.support import ROOT, linux_only, run
from vecenv import MemoryPolicy
from vecenv.launch.ray_agent import ahead_of_ray
from vecenv.system.trees import system


@linux_only
@pytest.mark.timeout(1500)
def test_workers_on_a_real_ray_cluster():
    inside = Path(__file__).with_name("inside_namespace.py")
    command = isolated([sys.executable, "-m", "pytest", "-v", "-p", "no:cacheprovider", str(inside)])
    missing = "Ray is not installed" if importlib.util.find_spec("ray") is None else None
    missing = missing or (command is None and "no network namespace can be made here")
    if missing:
        assert not os.environ.get("CI"), missing
        pytest.skip(missing)
    printed = run(*command, cwd=ROOT, timeout=1400).stdout  # Ray may print after pytest has ended
    (summary,) = re.findall(r"^=+ .*passed.* =+$", printed, re.MULTILINE)
    assert "skipped" not in summary


def test_keep_free_acts_before_rays_own_monitor(monkeypatch):
    total = system.memory()[0]
    assert ahead_of_ray(MemoryPolicy()).keep_free == pytest.approx(0.08 * total)
    assert ahead_of_ray(MemoryPolicy(keep_free="20%")).keep_free == pytest.approx(0.2 * total)
    assert ahead_of_ray(MemoryPolicy(keep_free=None)).keep_free is None
    monkeypatch.setenv("RAY_memory_usage_threshold", "0.8")
    assert ahead_of_ray(MemoryPolicy()).keep_free == pytest.approx(0.23 * total)
