"""The tables of transitions."""

import re

import pytest

from tests.support import ROOT
from vecenv.pool.states import INSTANCE_TRANSITIONS, TRANSITIONS, EnvStates, Instance, State
from vecenv.transport.queues import Queues


@pytest.mark.parametrize("table", [TRANSITIONS, INSTANCE_TRANSITIONS])
def test_the_docs_have_every_transition(table):
    page = (ROOT / "docs/architecture.md").read_text()
    rows = dict(re.findall(r"^\| `([A-Z]+)` \|.*\| (.*) \|$", page, re.MULTILINE))
    for state, successors in table.items():
        assert set(re.findall(r"[A-Z]+", rows[state.name])) == {successor.name for successor in successors}


def test_a_move_that_is_not_in_the_table_is_refused():
    states = EnvStates(Queues(2, 1))
    with pytest.raises(AssertionError, match="from UNRESET to READY"):
        states.move(range(1), State.READY)
    with pytest.raises(AssertionError, match="from DOWN to LIVE"):
        states.move_instance(range(1), Instance.LIVE)
    with pytest.raises(AssertionError, match="from UNRESET to STEPPING"):
        states.plan_send(states.everyone)
