"""Runs `inside_namespace.py` where Ray can reach nothing."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest

from scripts.ray_sandbox import isolated
from tests.support import ROOT, linux_only, run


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
    summary = run(*command, cwd=ROOT, timeout=1400).stdout.splitlines()[-1]
    assert "passed" in summary and "skipped" not in summary
