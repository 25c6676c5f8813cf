"""`play` through kills, hangs and tasks that always fail."""

import contextlib
import itertools
import os
import random
import threading

import gymnasium
import psutil
import pytest

import vecenv
from tests.pool.waiting.test_interrupts import interrupted
from tests.support import SIGKILL, kill, kinds, supervisor_of, wait_for_spares, zeros
from tests.vector.rollout.quests import Quest, assert_plain, choose, choose_three, mixed_tasks
from tests.vector.rollout.test_evaluation import Arcade, EndsWithEachLife
from vecenv import RestartPolicy, Task, Timeouts

PATIENT = RestartPolicy(max_restarts=10**6, max_in_a_row=10**6, backoff=0)


@contextlib.contextmanager
def random_kills(envs, every):
    supervisor = supervisor_of(envs)
    done = threading.Event()
    rng = random.Random(0)

    def strike():
        while not done.wait(rng.expovariate(1 / every)):
            with contextlib.suppress(psutil.Error, OSError, IndexError):
                os.kill(rng.choice(supervisor.children()).pid, SIGKILL)

    killer = threading.Thread(target=strike)
    killer.start()
    try:
        yield
    finally:
        done.set()
        killer.join()


@pytest.mark.parametrize("count", [300, pytest.param(5000, marks=pytest.mark.long)])
@pytest.mark.parametrize("replayable", [True, False])
def test_each_task_is_played_once_through_kills_hangs_and_a_segfault(
    make, transport, way, tmp_path, count, replayable
):
    policy, options = way
    tasks = mixed_tasks(count)
    tasks[50] = Task(50, {"length": 9, "fault": "segfault", "at": 4})
    for index in range(70, count, 1000):
        tasks[index] = Task(
            index, {"length": 9, "fault": "hang", "at": 5, "once": str(tmp_path / str(index))}
        )
    settings = {"restart": PATIENT, "timeouts": Timeouts(step=1), "transport": transport}
    envs = make(Quest, 6, num_workers=3, env_kwargs={"replayable": replayable}, **settings)
    with random_kills(envs, every=0.3):
        played = list(envs.play(policy, tasks, record=True, retries=7, **options))
    assert_plain(played, tasks, policy, crashed=[50])


@pytest.mark.parametrize("fault", ["raise", "segfault"])
@pytest.mark.parametrize("replayable", [True, False])
def test_tasks_that_always_fail_end_no_run_under_the_default_budget(make, way, fault, replayable):
    policy, options = way
    tasks = [Task(seed, {"length": 9, "fault": fault, "at": seed % 4}) for seed in range(6)]
    tasks += [Task(6, env_kwargs={"fault": fault}), 7, 8]
    envs = make(
        Quest, 2, num_workers=1, env_kwargs={"replayable": replayable}, restart=RestartPolicy(backoff=0)
    )
    assert_plain(envs.play(policy, tasks, **options), tasks, policy, crashed=range(7))
    assert envs.reset()[0].shape == (2, 5)


@pytest.mark.parametrize("retries", [0, 1, 5])
def test_a_task_is_played_again_so_many_times(make, retries):
    envs = make(Quest, env_kwargs={"replayable": False})
    (episode,) = envs.play(
        choose, [Task(0, {"length": 9, "fault": "raise", "at": 3})], retries=retries, record=True
    )
    assert episode.crashed
    assert episode.length == len(episode.steps.actions) == 2
    assert kinds(envs) == ["exception"] * (retries + 1)


@pytest.mark.parametrize("fault", ["kill", "raise"])
@pytest.mark.parametrize("where", ["trainer", "workers"])
def test_a_chunk_goes_on_after_a_failure_at_each_point_of_it(make, transport, tmp_path, fault, where):
    failing = [{"length": 7, "fault": fault, "at": at, "once": str(tmp_path / str(at))} for at in range(1, 8)]
    tasks = [Task(seed, options) for seed, options in enumerate(failing)]
    envs = make(Quest, transport=transport, restart=PATIENT)
    played = envs.play(choose_three, tasks, chunk=True, where=where, retries=0, record=True)
    assert_plain(played, tasks, choose_three)
    assert envs.stats()["resumed"] == 7


def test_a_spare_takes_over_a_task_with_kwargs_of_its_own(make):
    envs = make(Quest, restart=RestartPolicy(spares=1))
    envs.reset()
    wait_for_spares(envs)

    def policy(obs):
        if obs[0, 1] == 2:
            kill(envs.workers[0].pid)
        return choose(obs)

    tasks = [Task(0, {"length": 5}, {"bonus": 2}, {"scale": 3})]
    assert_plain(envs.play(policy, tasks, retries=0, record=True), tasks)
    assert envs.reset()[0][0, 3:].tolist() == [0, 1]


def test_a_game_of_several_lives_goes_on_after_a_kill(make):
    def factory():
        env = Arcade()
        env._vecenv_replayable = True
        env.state_dict, env.load_state_dict = env._save_resets, env._load_resets
        return EndsWithEachLife(gymnasium.wrappers.RecordEpisodeStatistics(env))

    envs = make(factory)
    calls = itertools.count()

    def policy(obs):
        if next(calls) == 8:
            kill(envs.workers[0].pid)
        return zeros(1)

    assert [episode.score for episode in envs.play(policy, range(2), retries=0)] == [90, 90]
    assert envs.stats()["resumed"] == 1


def test_a_crash_file_has_the_tasks_attrs(make, tmp_path):
    class Fragile(Quest):
        def advance(self, action):
            if self.bonus == 3:
                raise RuntimeError("too much")
            return super().advance(action)

    envs = make(Fragile, log_dir=tmp_path)
    (episode,) = envs.play(choose, [Task(0, attrs={"bonus": 3})])
    assert episode.crashed
    with pytest.raises(RuntimeError, match="too much"):
        vecenv.replay(tmp_path / envs.events[0].crash_file, Fragile)


@pytest.mark.parametrize("chunk", [False, True])
def test_after_an_interrupt_anywhere_a_reset_makes_the_pool_usable(make, chunk):
    policy = choose_three if chunk else choose
    tasks = [Task(seed, {"length": 2}, {"bonus": 1}) for seed in range(3)]
    envs = make(Quest, 2)
    for at in itertools.count(0, 41):
        struck = interrupted(lambda: list(envs.play(policy, tasks, chunk=chunk)), at)
        assert envs.reset()[0][:, 1:].tolist() == [[0, 0, 0, 1]] * 2
        assert envs.step([1, 2])[1].shape == (2,)
        if not struck:
            break
    assert at > 200
    assert not envs.events
