"""Random uses of a pool against a serial model. `scripts/soak.py --model` is the long form."""

import pytest

from scripts.model import machine


@pytest.mark.parametrize(("transport", "several"), [("auto", False), ("auto", True), ("zmq", False)])
def test_no_sequence_of_uses_and_faults_gives_a_wrong_row(transport, several):
    tally = machine.run(several, [transport], examples=8, first_seed=0)
    assert tally["rows"] > 150
    assert tally["crash_rows"] > 0
    assert machine.count_faults(tally) > 15
