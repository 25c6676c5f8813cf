"""Random uses of a pool against a serial model. `scripts/soak.py --model` is the long form."""

import pytest

from scripts.model import machine


@pytest.mark.parametrize(
    ("transport", "several", "replay"), [("auto", False, False), ("auto", True, True), ("zmq", False, True)]
)
def test_no_sequence_of_uses_and_faults_gives_a_wrong_row(transport, several, replay):
    tally = machine.run(several, [transport], examples=6, first_seed=0, replay=replay)
    assert tally["rows"] > 150
    assert tally["resumed" if replay else "crash_rows"] > 0
    assert machine.count_faults(tally) > 15
