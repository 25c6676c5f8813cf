"""Failures in the middle of a rollout that the workers play."""

import pickle
import random
import threading

import numpy as np
import psutil
import pytest

import vecenv
from tests.pool.recovery.replaying import PATIENT, Struck, Wander, plant, strike
from tests.support import PORTABLE, SEGFAULT, kinds, linux_only, wait_for_spares
from tests.vector.rollout.policies import assert_same_rollouts, drawing, idle, remembered
from tests.vector.rollout.test_rollouts import autoreset
from vecenv.data import tapes
from vecenv.pool.control import reconcile
from vecenv.pool.control.tapes import take_last_tapes
from vecenv.testing import FaultyEnv


@autoreset
@pytest.mark.parametrize("padding", [1, 5000])
def test_with_kills_at_any_moment_a_stochastic_rollout_equals_one_without(make, transport, mode, padding):
    def run(kills):
        options = {"num_workers": 2, "transport": transport, "autoreset_mode": mode, "restart": PATIENT}
        envs = make(Wander, 3, env_kwargs={"padding": padding}, seed=0, **options)
        envs.reset()
        rng = random.Random(0)
        batches = []
        for _ in range(8):
            killer = threading.Timer(rng.random() * 0.03, strike if kills else lambda *_: None, [envs, rng])
            killer.start()
            batches.append(envs.rollout(drawing, 300, where="workers"))
            killer.join()
        return batches, envs.stats()["episodes"], envs.stats()["resumed"]

    *ours, resumed = run(kills=True)
    assert_same_rollouts(ours, run(kills=False)[:2])
    assert resumed >= 3


@pytest.mark.windows
@autoreset
def test_a_failure_at_each_point_is_replayed(make, transport, mode, tmp_path):
    options = {
        "num_workers": 1,
        "transport": transport,
        "autoreset_mode": mode,
        "restart": PATIENT,
        "seed": 0,
    }

    def run(*faults):
        envs = make(lambda: Struck(FaultyEnv(episode_length=3, replayable=True), tmp_path), 2, **options)
        plant(tmp_path, *faults)
        batches = remembered(envs, "workers", steps=4)
        assert not list(tmp_path.iterdir())
        assert len(envs.events) == len(faults)
        envs.close()
        return batches

    expected = run()
    assert_same_rollouts(run("kill-step-1", "raise-step-4", "kill-step-5"), expected)
    assert_same_rollouts(run("kill-reset-2", "raise-reset-3"), expected)


@autoreset
@pytest.mark.parametrize(
    ("fault", "phase", "after"),
    [
        ("raise", "step", 0),
        ("raise", "step", 6),
        ("raise", "reset", 2),
        ("kill", "step", 7),
        ("kill", "reset", 2),
    ],
)
def test_without_replay_no_committed_row_is_lost_and_crash_rows_are_as_in_the_trainer(
    make, mode, fault, phase, after
):
    def run(where):
        kwargs = [
            {"episode_length": 3, "fault": fault, "phase": phase, "after": after},
            {"episode_length": 4},
            {},
        ]
        transport = "zmq" if fault == "raise" and after else "auto"
        envs = make(
            FaultyEnv, env_kwargs=kwargs, num_workers=2, autoreset_mode=mode, transport=transport, seed=0
        )
        return remembered(envs, where, steps=5, **({"batch_size": 3} if where == "trainer" else {})), kinds(
            envs
        )

    if fault == "kill" and PORTABLE:
        pytest.skip("over ZeroMQ a step is committed once it is sent")
    ours = run("workers")
    assert_same_rollouts(ours, run("trainer"))
    assert len(ours[1]) == 1


def test_a_failure_that_recurs_gives_one_crash_row_at_its_own_step(make, transport):
    kwargs = {"fault": "segfault", "after": 300, "launches": 3, "episode_length": 999, "replayable": True}
    envs = make(FaultyEnv, env_kwargs=kwargs, transport=transport, seed=0)
    envs.reset()
    batch = envs.rollout(idle, 400, where="workers")
    assert np.flatnonzero(batch.crashed).tolist() == [300]
    assert {event.exit_code for event in envs.events} == {SEGFAULT[0]}


def test_so_does_one_whose_worker_takes_sent_rows_with_it(make, monkeypatch):
    def lose_messages(facts, worker, process, end):  # as when they still wait in its ZeroMQ queue
        for command in process.commands.values():
            command.pieces.clear()
        take_last_tapes(facts, worker, process, end)

    monkeypatch.setattr(reconcile, "take_last_tapes", lose_messages)
    kwargs = {"fault": "segfault", "after": 900, "launches": 3, "episode_length": 999, "replayable": True}
    envs = make(FaultyEnv, env_kwargs=kwargs, transport="zmq", seed=0)
    envs.reset()
    assert np.flatnonzero(envs.rollout(idle, 950, where="workers").crashed).tolist() == [900]


def test_a_hung_env_gets_a_crash_row_and_its_neighbour_goes_on(make, transport):
    kwargs = [{"fault": "hang", "after": 4, "replayable": True}, {"replayable": True}]
    options = {"num_workers": 1, "transport": transport, "timeouts": vecenv.Timeouts(step=1)}
    envs = make(FaultyEnv, env_kwargs=kwargs, **options)
    envs.reset()
    batch = envs.rollout(idle, 10, where="workers")
    assert batch.crashed.sum(0).tolist() == [1, 0]
    assert batch.next_obs[:, 1, 1].tolist() == list(range(1, 11))
    assert kinds(envs) == ["timeout"]


@autoreset
def test_recyclings_and_spares_are_as_in_the_trainer(make, transport, mode):
    def run(where):
        restart = vecenv.RestartPolicy(recycle_episodes=2, spares=1)
        options = {"restart": restart, "transport": transport, "autoreset_mode": mode, "seed": 0}
        envs = make(lambda: FaultyEnv(episode_length=4, replayable=True), **options)
        envs.reset()
        wait_for_spares(envs)
        return remembered(envs, where, steps=9), kinds(envs)

    ours = run("workers")
    assert_same_rollouts(ours, run("trainer"))
    assert ours[1].count("recycle") >= 2


@linux_only
def test_a_leaking_worker_is_recycled_in_the_middle_of_a_rollout(make, transport):
    kwargs = {"leak": "1MB", "step_time": 0.01, "episode_length": 5}
    envs = make(
        FaultyEnv, env_kwargs=kwargs, memory=vecenv.MemoryPolicy(soft_limit="60MB"), transport=transport
    )
    envs.reset()
    assert envs.rollout(idle, 250, where="workers").valid.all()
    assert set(kinds(envs)) == {"recycle"}


def test_an_envs_bug_is_raised_with_a_crash_file_that_has_the_taped_steps(make, transport, tmp_path):
    broken = {"fault": "bug", "after": 6}
    envs = make(FaultyEnv, env_kwargs=broken, transport=transport, log_dir=tmp_path)
    envs.reset()
    with pytest.raises(vecenv.EnvError, match="a planted bug"):
        envs.rollout(drawing, 10, where="workers")
    assert vecenv.replay(envs.events[-1].crash_file, FaultyEnv) == 7
    envs.reset()
    assert envs.rollout(idle, 3, where="workers").valid.all()


def test_a_lost_supervisor_costs_no_row(make):
    def run(loses):
        envs = make(Wander, 2, seed=0)
        envs.reset()
        batches = envs.collect(drawing, 500)
        first = next(batches)
        if loses:
            psutil.Process(envs.workers[0].pid).parent().kill()
        return first, next(batches), next(batches)

    assert_same_rollouts(run(True), run(False))


def test_a_tape_that_is_cut_anywhere_reads_as_its_whole_frames():
    field = tapes.DecisionField(tapes.ACTION, "a", np.dtype("u1"), (1,))
    layout = pickle.dumps(tapes.DecisionLayout(("a",), [field], {}, {}))
    frames = [tapes.frame(2**60, tapes.LAYOUT, layout), tapes.frame(2**60, tapes.STEP, None, None, b"\0")]
    frames += [tapes.frame(2**60, tapes.STEP, b"row", {}, bytes([step])) for step in (1, 2)]
    ends = np.cumsum(list(map(len, frames)))
    data = b"".join(frames)
    earlier = data.replace((2**60).to_bytes(8, "little"), b"\7" * 8)
    for cut in range(len(data) + 1):
        tape = tapes.read(data[:cut] + earlier[cut:], 2**60)
        decided = max(0, (ends <= cut).sum() - 1)
        assert [value for one in tape.decisions for value in one.arrays[0]] == list(range(decided))
        assert len(tape.rows) == max(0, decided - 1)
