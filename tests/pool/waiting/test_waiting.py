"""Choosing how to wait, and parking torch's threads."""

import itertools

import pytest

from tests.support import linux_only, run_python
from vecenv.pool.waiting.strategies import PARK, POLL, SLEEP, WaitTrials
from vecenv.transport.queues import Queues


class Crowd:
    def __init__(self, busy, parkable):
        self.others_ran, self.can_park = lambda: float(busy), lambda: parkable


def time_by_strategy(trials, costs, seconds):
    """Steps on a made-up clock. Returns the share of the time that each strategy got."""
    spent, start = dict.fromkeys((POLL, PARK, SLEEP), 0.0), max(trials.sent_at, default=0.0)
    look_at, steps = start, trials._steps
    while (now := start + sum(spent.values())) < start + seconds:
        trials.sent_at.append(now)
        steps += 8
        if now >= look_at:
            look_at = now + trials.observe(steps)
        strategy = PARK if trials.parks else POLL if trials.spin else SLEEP
        spent[strategy] += costs[strategy]
    return {strategy: time / seconds for strategy, time in spent.items()}


@pytest.mark.parametrize("ranking", list(itertools.permutations((POLL, PARK, SLEEP))))
def test_the_quickest_strategy_wins_and_a_change_is_followed(ranking):
    trials = WaitTrials(Queues(8, 1), shares_cores=True)
    trials.team = Crowd(busy=True, parkable=True)
    assert time_by_strategy(trials, dict(zip(ranking, (0.0005, 0.001, 0.002))), 20)[ranking[0]] > 0.97
    assert time_by_strategy(trials, dict(zip(ranking, (0.004, 0.003, 0.002))), 10)[ranking[2]] > 0.95


@pytest.mark.parametrize(("busy", "parkable", "local"), [(0, True, True), (1, False, True), (1, True, False)])
def test_parking_is_not_tried_where_it_cannot_help(busy, parkable, local):
    trials = WaitTrials(Queues(8, 1), shares_cores=local)
    trials.team = Crowd(busy, parkable)
    assert time_by_strategy(trials, {POLL: 0.001, PARK: 0.0001, SLEEP: 0.002}, 5)[PARK] == 0


PRELUDE = """
import os, signal, time, psutil, torch
from vecenv.system.openmp import Team
torch.set_num_threads(3)
work = lambda: torch.ones(1 << 20).tanh().sum().item()
team, me = Team(), psutil.Process()
"""


@linux_only
def test_parked_threads_sleep_and_work_again_after_any_interrupt():
    program = """
from tests.support import wait_until
before = {thread.id for thread in me.threads()}
expected = work()
helpers = [psutil.Process(thread.id) for thread in me.threads() if thread.id not in before]
assert len(helpers) == 2 and team.can_park()
asleep = lambda: all(helper.status() == "sleeping" for helper in helpers)
assert team.park_during(wait_until, asleep) and abs(team.park_during(work) - expected) < 1
armed, interrupts = False, 0
def interrupt(*_):
    global armed
    if armed:
        armed = False
        raise KeyboardInterrupt
signal.signal(signal.SIGALRM, interrupt)
signal.setitimer(signal.ITIMER_REAL, 0.0003, 0.0003)
while interrupts < 500:
    try:
        armed = True
        while True:
            team.park_during(int)
    except KeyboardInterrupt:
        interrupts += 1
        assert not team.parked and not team._runtime.omp_in_parallel()
signal.setitimer(signal.ITIMER_REAL, 0)
assert work() == expected and torch.get_num_threads() == 3 and all(h.is_running() for h in helpers)
print("done")
"""
    assert run_python(PRELUDE + program).stdout == "done\n"


@linux_only
def test_no_team_is_left_where_there_was_none_and_a_fork_never_parks():
    program = """
from tests.support import wait_until
threads = me.num_threads()
print(team.can_park(), wait_until(lambda: me.num_threads() == threads))
work()
if not os.fork():
    os._exit(Team().can_park())
print(os.wait()[1], team.can_park())
"""
    assert run_python(PRELUDE + program).stdout == "False True\n0 True\n"


@linux_only
def test_a_parked_trainer_steps_receives_and_survives_a_crash():
    program = """
import vecenv, vecenv.testing
from vecenv.pool.waiting import strategies
strategies.WaitTrials._judge = lambda *_: None
expected = work()
with vecenv.make(vecenv.testing.FaultyEnv, 2, env_kwargs={"episode_length": 999}) as envs:
    envs.reset()
    assert envs._pool._trials.team.can_park()
    envs._pool._trials._adopt(strategies.PARK)
    envs.call("arm", "kill", "step", 50, env_ids=[1])
    for step in range(100):
        assert work() == expected
        obs = envs.step([0, 0])[0] if step % 4 else envs.send([0, 0]) or envs.recv()[0]
    print(obs[:, 1].tolist(), len(envs.events))
"""
    assert run_python(PRELUDE + program).stdout == "[100, 49] 1\n"
