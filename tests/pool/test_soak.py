"""A short form of scripts/soak.py."""

import json
import sys

import pytest

from tests.support import ROOT, linux_only, run


@linux_only
@pytest.mark.parametrize(
    ("transport", "flags"), [("shared_memory", ["--spares"]), ("zmq", [])], ids=["spares", "zmq"]
)
def test_mixed_faults_give_no_wrong_row_no_hang_and_no_orphan(transport, flags):
    lines = run(
        sys.executable, ROOT / "scripts/soak.py", "--faults", 24, "--transports", transport, *flags
    ).stdout
    runs = [json.loads(line) for line in lines.splitlines()]
    assert [run["mode"] for run in runs] == ["same_step", "next_step", "disabled"]
    assert all(sum(run["faults"].values()) == 8 and run["crash_rows"] > 0 for run in runs)
