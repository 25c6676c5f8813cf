"""Commands of many steps, whose actions come from a log."""

import os
import threading

import gymnasium
import numpy as np
import pytest

from tests.support import SIGKILL, kill, kinds, linux_only
from vecenv import RestartPolicy
from vecenv.testing import FaultyEnv

STEPS = 5
LOG = [np.array([step % 3, (step + 1) % 3]) for step in range(1, STEPS + 1)]
PATIENT = RestartPolicy(max_restarts=10**6, max_in_a_row=10**6, backoff=0)


class Talking(gymnasium.Wrapper):
    """From its second step on, it has an info that is too large for shared memory."""

    def step(self, action):
        obs, *outcome, _ = self.env.step(action)
        return obs, *outcome, {"text": "x" * 9000} if obs[1] >= 2 else {}


def play(envs, log, env_ids=None):
    """For each env: the steps that it took, the steps and the sum of actions that its last row shows, and its flags."""
    (obs, reward, terminated, truncated, info), taken = envs._pool.play_log(
        envs._select(env_ids), envs._actions.write, log, envs._results.of_step
    )
    rows = []
    for i, count in enumerate(taken.tolist()):
        over = bool(terminated[i] or truncated[i])
        last = info["final_obs"][i] if over and "final_obs" in info else obs[i]
        crashed = bool("crashed" in info and info["crashed"][i])
        rows.append((count, int(last[1]), int(last[2]), over, crashed))
        assert reward[i] == 0 or not crashed
    return rows


def after(steps, env, over=False):
    return steps, steps, sum(int(batch[env]) for batch in LOG[:steps]), over, False


def crash_row_after(steps, env):
    _, shown, total, _, _ = after(steps, env)
    return steps + 1, shown, total, True, True


@pytest.mark.parametrize("workers", [0, 1, 2])
def test_a_log_equals_single_steps_and_stops_at_an_episodes_end(make, transport, mode, workers):
    lengths = [{"episode_length": 99}, {"episode_length": 3}]
    envs = make(FaultyEnv, env_kwargs=lengths, num_workers=workers, transport=transport, autoreset_mode=mode)
    envs.reset()
    assert play(envs, LOG) == [after(STEPS, 0), after(3, 1, over=True)]
    assert envs.stats()["steps"] == STEPS + 3
    assert envs.stats()["episodes"] == 1
    envs.send([0], env_ids=[0])
    assert envs.recv()[0][0, 1] == STEPS + 1


@pytest.mark.parametrize("wrappers", [[], [Talking]], ids=["commits", "messages"])
@pytest.mark.parametrize("fault", ["kill", "raise"])
@pytest.mark.all_combinations
def test_a_failure_at_each_point_leaves_the_count_and_the_last_good_row(make, transport, fault, wrappers):
    options = {"num_workers": 1, "transport": transport, "wrappers": wrappers, "restart": PATIENT}
    envs = make(FaultyEnv, 2, env_kwargs={"episode_length": 99}, **options)
    for done in range(STEPS):
        envs.reset()
        envs.call("arm", fault, "step", done, env_ids=[1])
        rows = play(envs, LOG)
        if transport == "zmq" and fault == "kill":  # a step whose message has not left counts as not taken
            assert rows[1] in [crash_row_after(steps, 1) for steps in range(done + 1)]
            assert rows[0] in [after(STEPS, 0), *(crash_row_after(steps, 0) for steps in range(STEPS))]
        else:
            assert rows == [after(STEPS, 0), crash_row_after(done, 1)]
        assert "Env 1 " in envs.events[-1].message
        assert envs.events[-1].step >= done
        envs.step([0, 0])
        envs.reset()
        assert play(envs, LOG) == [after(STEPS, 0), after(STEPS, 1)]
    assert len(envs.events) == STEPS


@linux_only
@pytest.mark.parametrize("wrappers", [[], [Talking]], ids=["commits", "messages"])
def test_a_death_in_the_autoreset_leaves_the_logs_last_step_whole(make, wrappers):
    envs = make(FaultyEnv, 2, env_kwargs={"episode_length": 3}, wrappers=wrappers)
    envs.reset()
    envs.call("arm", "kill", "reset", env_ids=[1])
    assert play(envs, LOG) == [after(3, 0, over=True), after(3, 1, over=True)]
    assert kinds(envs) == ["exit"]


def test_a_log_for_a_dead_worker_takes_no_step(make, transport):
    envs = make(FaultyEnv, 2, env_kwargs={"episode_length": 99}, transport=transport)
    for heard_of in (False, True):
        envs.reset()
        kill(envs.workers[1].pid)
        while heard_of and len(envs.events) < 2:
            pass
        assert play(envs, LOG) == [after(STEPS, 0), crash_row_after(0, 1)]


def test_kills_at_any_moment_of_a_long_log_leave_a_true_count(make, transport):
    options = {"env_kwargs": {"episode_length": 10**9, "padding": 500}, "restart": PATIENT}
    envs = make(FaultyEnv, transport=transport, **options)
    rng = np.random.default_rng(0)
    log = list(rng.integers(3, size=(400, 1)))
    totals = np.cumsum([0, *np.ravel(log)])
    for delay in rng.random(20) * 0.02:
        envs.reset()
        killer = threading.Timer(delay, os.kill, (envs.workers[0].pid, SIGKILL))
        killer.start()
        steps = total = 0
        crashed = False
        while not crashed:
            ((taken, shown, shown_total, _, crashed),) = play(envs, log)
            steps += taken - crashed
            total += totals[taken - crashed]
            assert (shown, shown_total) == (steps, total)
        killer.join()


def test_a_log_needs_steps_of_one_format(make):
    envs = make("Pendulum-v1", num_workers=0)
    envs.reset()
    for log in ([], [np.zeros((1, 1), "f"), np.zeros((1, 1), "d")]):
        with pytest.raises(ValueError, match="a log needs"):
            play(envs, log)
