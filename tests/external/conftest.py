import sys

import pytest

import vecenv
from tests.support import ROOT, other_python


@pytest.fixture
def far():
    """A factory for one of `far_envs`, in a Python 3.7 that has only NumPy."""
    python = sys.executable if sys.platform == "win32" else other_python("numpy-only")
    variables = {"PYTHONPATH": ROOT / "tests/external", "FAR": "away"}
    return lambda name="Walker": vecenv.external_env(f"far_envs:{name}", python, variables)
