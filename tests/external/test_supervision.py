"""The other Python is a simulator like any other."""

import os
import signal

import psutil
import pytest

import vecenv
from tests.support import (
    NO_REPLAY,
    WINDOWS,
    is_alive,
    kill,
    kinds,
    linux_only,
    marked_processes,
    supervisor_of,
    wait_for_spares,
    wait_until,
    zeros,
)


def pid_of(envs, env=0):
    return envs.call("where", env_ids=[env])[0][0]


def strike(envs, fault):
    envs.reset(seed=0)
    envs.set_attr("fault", fault, [0])
    envs._pool.facts.envs[0].kept.attributes.clear()  # so that the next instance is healthy
    return envs.step(zeros(envs.num_envs))


@pytest.mark.parametrize("num_workers", [0, 1, 2])
@pytest.mark.windows
def test_its_death_costs_one_episode_and_leaves_none_of_its_children(make, far, num_workers):
    envs = make(far(), 2, env_kwargs={"simulator": True}, num_workers=num_workers, restart=NO_REPLAY)
    envs.reset(seed=0)
    (first, second), pid = envs.get_attr("simulator"), pid_of(envs)
    kill(pid)
    obs, *_, info = envs.step(zeros(2))
    assert info["crashed"].tolist() == [True, False]
    assert obs[:, 0].tolist() == [0, 1]
    (event,) = envs.events
    assert event.kind == "simulator_exit"
    assert far().python in event.message
    assert WINDOWS or f"pid {pid}" in event.message  # there it is the venv's launcher that is named
    assert event.exit_code
    assert not is_alive(first)
    assert is_alive(second)


@linux_only
def test_a_segfault_leaves_its_stack_and_output(make, far, tmp_path):
    envs = make(far(), log_dir=tmp_path)
    assert strike(envs, "segfault")[4]["crashed"].all()
    (event,) = envs.events
    assert (event.kind, event.exit_code) == ("simulator_exit", -signal.SIGSEGV)
    assert "about to segfault" in event.log_tail
    assert "in segfault" in event.log_tail
    assert "about to segfault" in "".join(path.read_text() for path in tmp_path.rglob("worker-0*.log"))


def test_an_exception_leaves_its_traceback(make, far):
    envs = make(far())
    assert strike(envs, "stumble")[4]["crashed"].all()
    (event,) = envs.events
    assert event.kind == "exception"
    assert "far_envs.Trouble: the ground gave way" in event.message
    assert "in stumble" in event.traceback
    assert far().python in event.traceback


def test_a_bug_is_known_by_its_class(make, far):
    envs = make(far())
    with pytest.raises(vecenv.EnvError, match=r"(?s)KeyError: 'absent'.*in bug") as caught:
        strike(envs, "bug")
    assert isinstance(caught.value.__cause__, KeyError)
    assert envs.stats()["restarts"] == 0
    with pytest.raises(vecenv.EnvError, match="ground gave way"):
        strike(make(far(), restart=vecenv.RestartPolicy(fatal=OSError)), "stumble")


@pytest.mark.windows
def test_a_hang_is_ended(make, far):
    envs = make(far(), 2, timeouts=vecenv.Timeouts(step=2))
    pid = pid_of(envs)
    assert strike(envs, "hang")[4]["crashed"].tolist() == [True, False]
    assert kinds(envs) == ["timeout"]
    assert not is_alive(pid)


@linux_only
def test_a_hang_shows_where_the_env_is(make, far):
    envs = make(far(), timeouts=vecenv.Timeouts(step=2))
    strike(envs, "hang")
    assert "in hang" in envs.events[0].traceback


def test_its_memory_counts(make, far):
    envs = make(far(), memory=vecenv.MemoryPolicy(hard_limit="300MB"))
    assert strike(envs, "bloat")[4]["crashed"].all()
    assert kinds(envs) == ["memory"]


@pytest.mark.windows
def test_kept_attributes_spares_and_checkpoints(make, far):
    policy = vecenv.RestartPolicy(keep_attrs="level", spares=1, replay=False)
    envs, resumed = make(far(), restart=policy), make(far(), restart=policy)
    envs.reset(seed=0)
    (spare,) = wait_for_spares(envs)
    envs.step([0])
    resumed.load_state_dict(envs.state_dict())
    resumed.reset()
    ours, theirs = envs.step([0]), resumed.step([0])
    assert ours[0][0, 2] == theirs[0][0, 2] == 2
    assert ours[4]["draw"] == theirs[4]["draw"]
    envs.state_dict()
    kill(pid_of(envs))
    assert envs.step([0])[0][0, 2] == 2
    assert envs.workers[0].pid == spare


@linux_only
def test_it_outlives_a_signal_to_the_whole_job_but_not_one_to_itself(make, far):
    envs = make(far())
    envs.reset()
    pid = pid_of(envs)
    for target in (supervisor_of(envs).pid, envs.workers[0].pid, pid):
        os.kill(target, signal.SIGTERM)
    assert pid_of(envs) == pid
    assert "crashed" not in envs.step([0])[4]
    os.kill(pid, signal.SIGTERM)
    wait_until(lambda: not is_alive(pid))
    assert "crashed" not in envs.step([0])[4]
    assert kinds(envs) == ["simulator_exit"]


@pytest.mark.parametrize("num_workers", [0, 1])
def test_close_reaches_the_env_and_ends_all_that_it_started(make, far, num_workers, tmp_path):
    envs = make(far(), env_kwargs={"simulator": True, "farewell": tmp_path / "note"}, num_workers=num_workers)
    (simulator,) = envs.get_attr("simulator")
    assert psutil.Process(simulator).ppid() == pid_of(envs) or os.name == "nt"
    envs.close()
    assert (tmp_path / "note").read_text() == "closed"
    assert not is_alive(simulator)
    wait_until(lambda: not marked_processes())
