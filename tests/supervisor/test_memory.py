"""Memory limits, recycling and admission, with real memory."""

import contextlib
import json
import logging
import os
import textwrap
import time
from pathlib import Path

import numpy as np
import pytest

import vecenv
from tests.envs import Runner
from tests.support import is_alive, kinds, linux_only, run_python, wait_until, zeros
from vecenv.pool.recovery.admission import wave_size
from vecenv.sizes import parse_size
from vecenv.supervisor.memory import pick_victim
from vecenv.system import cgroups
from vecenv.testing import FaultyEnv, SimulatorEnv

MB = 1_000_000
NO_RESTARTS = vecenv.RestartPolicy(max_restarts=0)


def step_until_event(envs):
    rows = []
    wait_until(lambda: rows.append(envs.step(zeros(envs.num_envs))) or envs.events, "an event")
    return rows


@pytest.mark.parametrize("launch", ["shell", pytest.param("daemon", marks=linux_only)])
@pytest.mark.windows
def test_memory_is_the_whole_trees(make, launch):
    envs = make(SimulatorEnv, env_kwargs=[{"memory": size, "launch": launch} for size in (0, 200 * MB)])
    envs.reset()
    small, large = (worker.memory for worker in envs.workers)
    assert 180 * MB < large - small < 220 * MB


@linux_only
def test_pages_shared_within_a_tree_count_once(make):
    def fork_thrice(env):
        for _ in range(3):
            if not os.fork():
                time.sleep(600)

    envs = make(FaultyEnv, env_kwargs={"memory": 200 * MB}, wrappers=[Runner])
    envs.reset()
    envs.call("run", fork_thrice)
    assert 200 * MB < envs.workers[0].memory < 280 * MB


def test_a_leaking_simulator_is_recycled_with_no_episode_cut(make, transport, mode):
    kwargs = {"leak": 10 * MB, "episode_length": 5, "step_time": 0.02}
    options = {
        "memory": vecenv.MemoryPolicy(soft_limit="120MB"),
        "restart": NO_RESTARTS,
        "autoreset_mode": mode,
    }
    envs = make(SimulatorEnv, env_kwargs=kwargs, transport=transport, **options)
    envs.reset(seed=0)
    (simulator,) = envs.get_attr("simulator_pid")

    def step():
        _, reward, terminated, truncated, info = envs.step([0])
        assert "crashed" not in info
        assert (terminated | truncated)[0] == (reward[0] == 5)
        if mode == "disabled" and reward[0] == 5:
            envs.reset()
        return len(envs.events) >= 2

    wait_until(step, "two recyclings")
    assert set(kinds(envs)) == {"recycle"}
    assert envs.stats()["restarts"] == 0
    assert not is_alive(simulator)


@pytest.mark.parametrize("episodes", [1, 3])
def test_recycle_episodes_replaces_the_worker_after_just_that_many(make, mode, episodes):
    policy = vecenv.RestartPolicy(max_restarts=0, recycle_episodes=episodes)
    envs = make(FaultyEnv, 2, env_kwargs={"episode_length": 2}, restart=policy, autoreset_mode=mode)
    envs.reset(seed=0)
    finals = []
    while len(finals) < 6:
        obs, reward, terminated, truncated, info = envs.step(zeros(2))
        if (terminated | truncated).all():
            assert reward.tolist() == [2, 2]
            assert "crashed" not in info
            finals.append(info["final_obs"][0] if mode == "same_step" else obs[0])
            if mode == "disabled":
                envs.reset()
    assert [final[3] for final in finals] == list(range(1, episodes + 1)) * (6 // episodes)
    assert len({final[0] for final in finals}) == 6
    assert kinds(envs) == ["recycle"] * (12 // episodes)


def test_episodes_that_the_caller_ends_count_for_recycling(make):
    envs = make(FaultyEnv, restart=vecenv.RestartPolicy(recycle_episodes=2))
    assert [envs.reset()[0][0, 3] for _ in range(5)] == [1, 2, 1, 2, 1]


def test_a_worker_that_starts_above_the_soft_limit_is_not_recycled_for_ever(make, caplog):
    kwargs = {"memory": 100 * MB, "episode_length": 2, "step_time": 0.02}
    envs = make(SimulatorEnv, env_kwargs=kwargs, memory=vecenv.MemoryPolicy(soft_limit="50MB"))
    envs.reset()
    for _ in range(40):
        envs.step([0])
    assert not envs.events
    assert caplog.text.count("above soft_limit") == 1


@pytest.mark.parametrize("limit", [{"hard_limit": "400MB"}, {"total_limit": "700MB"}])
def test_past_a_hard_limit_the_worker_that_has_grown_is_replaced(make, limit):
    kwargs = [
        {"memory": 10 * MB, "leak": 10 * MB, "step_time": 0.01, "episode_length": 999},
        {"memory": 300 * MB},
    ]
    envs = make(SimulatorEnv, env_kwargs=kwargs, memory=vecenv.MemoryPolicy(**limit))
    envs.reset()
    rows = [*step_until_event(envs), envs.step(zeros(2))]
    assert [row[4]["crashed"].tolist() for row in rows if "crashed" in row[4]] == [[True, False]]
    assert kinds(envs) == ["memory"]
    assert next(iter(limit)) in envs.events[0].message


def test_total_limit_raises_where_a_replacement_would_free_little(make):
    kwargs = [{}, {"memory": 300 * MB}]
    envs = make(SimulatorEnv, env_kwargs=kwargs, memory=vecenv.MemoryPolicy(total_limit="250MB"))
    with pytest.raises(vecenv.InsufficientMemoryError, match="total_limit") as caught:
        envs.reset()
        step_until_event(envs)
        envs.step(zeros(2))  # the event is that of the error
    assert caught.value.fits == 1


def test_keep_free_warns_where_a_replacement_would_free_little(make, caplog):
    envs = make(FaultyEnv, 2, memory=vecenv.MemoryPolicy(keep_free="100%"))
    envs.reset()
    wait_until(lambda: envs.step(zeros(2)) and "below keep_free" in caplog.text)
    assert not envs.events
    assert [record.levelno for record in caplog.records] == [logging.WARNING]


@linux_only
@pytest.mark.parametrize("stage", ["reset", "constructor"])
def test_envs_that_do_not_fit_are_refused_before_they_take_the_memory(make, tmp_path, stage):
    class Heavy(SimulatorEnv):
        def __init__(self, ctx):
            super().__init__(memory=200 * MB, ctx=ctx)
            if stage == "constructor":
                self.reset()

        def reset(self, **kwargs):
            (tmp_path / str(self.ctx.index)).touch()
            return super().reset(**kwargs)

    policy = vecenv.MemoryPolicy(total_limit="780MB")
    with pytest.raises(vecenv.InsufficientMemoryError, match=r"one takes \d+.*is available.*3 fit") as caught:
        make(Heavy, 8, memory=policy).reset()
    assert caught.value.fits == 3
    assert os.listdir(tmp_path) == ["0"]
    envs = make(Heavy, 3, memory=policy)
    assert len(envs.reset()[0]) == 3
    assert not envs.events


def test_a_bug_in_the_measured_worker_does_not_hold_up_the_rest(make):
    envs = make(FaultyEnv, env_kwargs=[{"fault": "bug", "phase": "reset"}, {}, {}])
    with pytest.raises(vecenv.EnvError, match="Env 0"):
        envs.reset()
    assert len(envs.reset()[0]) == 3


def test_buffers_that_would_not_fit_are_refused(make):
    def giant():
        import gymnasium

        env = FaultyEnv()
        env.observation_space = gymnasium.spaces.MultiBinary([1 << 20, 1 << 20])
        return env

    with pytest.raises(vecenv.InsufficientMemoryError, match="buffers"):
        make(giant, 2)


@pytest.fixture
def cgroup():
    """A memory cgroup beneath this process's own, limited to 800 MB."""
    folders = cgroups.own("memory")
    folder = Path(folders[0] if folders else os.devnull, f"vecenv-test-{os.getpid()}")
    try:
        folder.mkdir()
        next(
            path for name in ("memory.max", "memory.limit_in_bytes") if (path := folder / name).exists()
        ).write_text(str(800 * MB))
    except (OSError, StopIteration):
        with contextlib.suppress(OSError):
            folder.rmdir()
        pytest.skip("no memory cgroup can be made here")
    yield f"import os; open({str(folder / 'cgroup.procs')!r}, 'w').write(str(os.getpid()))"
    wait_until(lambda: not (folder / "cgroup.procs").read_text(), "the cgroup to empty")
    folder.rmdir()


def run_in(cgroup, body):
    imports = "import json, vecenv; from vecenv.testing import *"
    return json.loads(run_python(f"{cgroup}\n{imports}\n" + textwrap.dedent(body)).stdout)


@linux_only
@pytest.mark.parametrize("env", ["FaultyEnv", "SimulatorEnv"])
def test_the_kernel_kills_a_worker_and_not_the_larger_trainer(cgroup, env):
    kind, message = run_in(
        cgroup,
        f"""
        ballast = b"1" * 500_000_000
        policy = vecenv.MemoryPolicy(keep_free=None)
        with vecenv.make({env}, env_kwargs=dict(leak="20MB", episode_length=999), device=None, memory=policy) as envs:
            envs.reset()
            while "crashed" not in envs.step([0])[4]:
                pass
            assert envs.step([0])[1][0] == 1
            print(json.dumps([envs.events[0].kind, envs.events[0].message]))
    """,
    )
    assert kind.endswith("exit")
    assert "SIGKILL" in message
    assert "memory ran out" in message


@linux_only
def test_a_containers_limit_decides_how_many_fit_and_its_cache_is_free(cgroup, tmp_path):
    fits = run_in(
        cgroup,
        f"""
        with open({str(tmp_path / "cached")!r}, "wb") as file:
            for _ in range(500):
                file.write(bytes(1_000_000))
            os.fsync(file.fileno())
        try:
            vecenv.make(SimulatorEnv, 8, env_kwargs=dict(memory="190MB"), device=None).reset()
        except vecenv.InsufficientMemoryError as error:
            print(error.fits)
        os.unlink(file.name)
    """,
    )
    assert fits == 3


@linux_only
def test_keep_free_replaces_the_leaker_before_the_kernel_must(cgroup):
    events = run_in(
        cgroup,
        """
        kwargs = [dict(memory="150MB"), dict(leak="5MB", step_time=0.01, episode_length=9999)]
        with vecenv.make(SimulatorEnv, env_kwargs=kwargs, device=None, memory=vecenv.MemoryPolicy(keep_free="40%")) as envs:
            envs.reset()
            while not envs.events:
                envs.step([0, 0])
            print(json.dumps([(event.kind, event.worker) for event in envs.events]))
    """,
    )
    assert events == [["memory", 1]]


@linux_only
def test_memory_that_another_program_took_gives_a_warning_once_replacing_has_proved_useless(cgroup):
    events, warnings = run_in(
        cgroup,
        """
        import logging, time
        class Loader(FaultyEnv):
            def step(self, action):
                self.assets = getattr(self, "assets", None) or b"1" * 100_000_000
                return super().step(action)
        warnings = []
        logging.getLogger("vecenv").addFilter(lambda record: warnings.append(record.getMessage()))
        with vecenv.make(Loader, 2, device=None, memory=vecenv.MemoryPolicy(keep_free="50%")) as envs:
            envs.reset(), envs.step([0, 0])
            taken = b"1" * 300_000_000
            while not any("Low on memory" in text for text in warnings):
                envs.step([0, 0])
            until = time.monotonic() + 3
            while time.monotonic() < until:
                envs.step([0, 0])
            print(json.dumps([len(envs.events), sum("Low on memory" in text for text in warnings)]))
    """,
    )
    assert events <= 2
    assert warnings == 1


@linux_only
def test_a_fast_leaker_is_replaced_again_and_again(cgroup):
    events = run_in(
        cgroup,
        """
        kwargs = dict(leak="1MB", step_time=0.01, episode_length=9999)
        with vecenv.make(FaultyEnv, env_kwargs=kwargs, device=None, memory=vecenv.MemoryPolicy(keep_free="70%")) as envs:
            envs.reset()
            while len(envs.events) < 3:
                envs.step([0])
            print(json.dumps([event.kind for event in envs.events]))
    """,
    )
    assert events == ["memory"] * 3


def test_with_per_env_all_start_at_once_or_none_does(make, tmp_path):
    class Meeting(FaultyEnv):
        def __init__(self, ctx):
            super().__init__(ctx=ctx)
            self.meet("built")

        def meet(self, stage):
            (tmp_path / f"{stage}-{self.ctx.index}").touch()
            wait_until(lambda: len(list(tmp_path.glob(f"{stage}-*"))) == 10)

        def reset(self, **options):
            self.meet("reset")
            return super().reset(**options)

    with pytest.raises(vecenv.InsufficientMemoryError, match="4 fit"):
        make(Meeting, 10, memory=vecenv.MemoryPolicy(per_env="200MB", total_limit="950MB"))
    assert not os.listdir(tmp_path)
    envs = make(Meeting, 10, memory=vecenv.MemoryPolicy(per_env="100MB", total_limit="1500MB"))
    assert len(envs.reset()[0]) == 10
    assert not envs.events


def test_the_decisions():
    assert [wave_size([10] * 8, room) for room in (1000, 100, 80, 79)] == [8, 5, 4, 0]
    sizes = {1: (900 * MB, 890 * MB), 2: (300 * MB, 100 * MB), 3: (2000 * MB, None)}
    assert [pick_victim(sizes, shortfall) for shortfall in (MB, 9000 * MB)] == [2, None]
    texts = ["2GiB", "512 MB", "2 gb", "5%", "1e3", 1e3, np.int64(7), "1.5k", "1_000"]
    assert [parse_size(text, 2000) for text in texts] == [
        2 << 30,
        512 * MB,
        2000 * MB,
        100,
        1000,
        1000,
        7,
        1500,
        1000,
    ]
