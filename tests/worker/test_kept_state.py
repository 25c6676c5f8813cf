"""A rebuilt or recycled env gets back what the learner depends on."""

import os
import threading
import time

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers

import vecenv
from tests.envs import Levels, Runner
from tests.support import NO_REPLAY, kill, kinds, zeros
from vecenv.testing import FaultyEnv

NORMALIZED = [wrappers.RecordEpisodeStatistics, wrappers.NormalizeObservation, wrappers.NormalizeReward]
KEEP_LEVEL = vecenv.RestartPolicy(keep_attrs=("level",), backoff=0)


def run(envs, steps):
    return [envs.step(envs.sample_actions()) for _ in range(steps)]


def crash(envs, env=0):
    kill(next(worker.pid for worker in envs.workers if env in worker.env_ids))
    assert run(envs, 1)[0][4]["crashed"][env]


def test_normalised_rewards_do_not_jump_after_a_kill(make, transport):
    envs = make(
        "Pendulum-v1", 2, wrappers=NORMALIZED, seed=0, transport=transport, num_workers=1, restart=NO_REPLAY
    )
    envs.reset()
    before = max(abs(step[1]).max() for step in run(envs, 450)[100:])
    crash(envs)
    assert max(abs(step[1]).max() for step in run(envs, 5)) < 3 * before < 1
    assert all(rms.count > 50 for rms in envs.get_attr("obs_rms") + envs.get_attr("return_rms"))


def test_a_recycling_keeps_every_sample(make, transport):
    policy = vecenv.RestartPolicy(recycle_episodes=1)
    options = {"env_kwargs": {"max_episode_steps": 7}, "wrappers": NORMALIZED, "transport": transport}
    envs = make("Pendulum-v1", restart=policy, **options)
    envs.reset()
    run(envs, 22)
    assert kinds(envs) == ["recycle"] * 3
    assert envs.get_attr("episode_count") == (3,)
    assert round(envs.get_attr("obs_rms")[0].count) == 22 + 4
    assert len(envs.get_attr("return_queue")[0]) == 3
    assert round(envs.get_attr("return_rms")[0].count) == 22


@pytest.mark.parametrize("num_workers", [0, 1])
def test_snapshots_follow_steps_one_two_four_and_so_on(make, num_workers):
    envs = make(
        Levels, restart=KEEP_LEVEL, num_workers=num_workers, env_kwargs={"fault": "raise", "after": 6}
    )
    envs.reset()
    assert run(envs, 7)[-1][4]["crashed"][0]
    assert envs.get_attr("level")[0] in (4, 5, 6)  # the later ones if a second has passed
    assert envs.get_attr("level_at_first_reset") == envs.get_attr("level")


def test_snapshots_go_on_about_once_a_second(make):
    envs = make(Levels, restart=KEEP_LEVEL)
    envs.reset()
    run(envs, 9)
    time.sleep(1.1)
    run(envs, 1)
    crash(envs)
    assert envs.get_attr("level") == (10,)


def test_the_later_of_a_snapshot_and_a_set_attr_wins(make, transport):
    envs = make(Levels, restart=KEEP_LEVEL, transport=transport, wrappers=[Runner])
    envs.reset()
    envs.set_attr("level", 100)
    run(envs, 2)
    crash(envs)
    assert envs.get_attr("level") == (102,)
    envs.set_attr("level", 7)
    crash(envs)
    assert envs.get_attr("level") == (7,)
    envs.call("run", lambda env: setattr(env, "level", 50))
    crash(envs)
    assert envs.get_attr("level") == (50,)


class Tally(gymnasium.Wrapper):
    count = loads = 0

    def step(self, action):
        self.count += 1
        return self.env.step(action)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count, self.loads = state["count"], self.loads + 1


@pytest.mark.parametrize("keep_state", [False, True])
def test_each_layer_gets_its_own_state_unless_that_is_turned_off(make, keep_state):
    envs = make(FaultyEnv, wrappers=[Tally, Tally], restart=vecenv.RestartPolicy(keep_state=keep_state))
    envs.reset()
    envs.set_attr("count", 10)
    run(envs, 2)
    crash(envs)
    (inner,) = envs.get_attr("env")
    assert (*envs.get_attr("count"), inner.count, inner.loads) == ((12, 2, 1) if keep_state else (10, 0, 0))


def test_a_rebuilt_env_goes_on_through_its_list_of_initial_states(make):
    class Listed(FaultyEnv):
        next_state = 0

        def reset(self, **options):
            self.next_state += 1
            return super().reset(**options)

        def state_dict(self):
            return self.next_state

        def load_state_dict(self, state):
            self.next_state = state

    envs = make(Listed, env_kwargs={"episode_length": 3, "step_time": 0.05})
    envs.reset()
    run(envs, 7)
    crash(envs)
    assert envs.get_attr("next_state") == (4,)


def test_a_slow_state_dict_is_called_less_often(make):
    class Slow(Tally):
        saves = 0

        def state_dict(self):
            self.saves += 1
            time.sleep(0.5)
            return super().state_dict()

    envs = make(FaultyEnv, wrappers=[Slow], restart=vecenv.RestartPolicy(keep_state=True))
    envs.reset()
    run(envs, 70)
    envs.call("arm", None)
    assert envs.get_attr("saves") == (1,)


def test_statistics_that_are_not_finite_are_not_kept(make):
    envs = make("Pendulum-v1", wrappers=[*NORMALIZED, Runner], restart=NO_REPLAY)
    envs.reset()
    run(envs, 2)
    envs.step([[np.nan]])
    run(envs, 5)
    crash(envs)
    assert all(np.isfinite(step[0]).all() and np.isfinite(step[1]).all() for step in run(envs, 3))
    assert envs.get_attr("obs_rms")[0].count > 6


@pytest.mark.parametrize("fault", ["bug", "segfault"])
def test_a_snapshot_that_the_env_fails_on_is_dropped_and_the_wrappers_keep_theirs(make, fault, caplog):
    class Poisoned(Levels):
        def reset(self, **options):
            self.arm(fault if self.level else None, "reset")
            return super().reset(**options)

    envs = make(Poisoned, restart=KEEP_LEVEL, wrappers=[wrappers.NormalizeReward])
    envs.reset()
    run(envs, 4)
    crash(envs)
    assert envs.get_attr("level") == (0,)
    assert len(envs.events) == 3
    assert "kept state is dropped" in caplog.text
    assert round(envs.get_attr("return_rms")[0].count) == 4


def test_a_constructor_that_fails_costs_no_snapshot(make, tmp_path):
    def factory(ctx):
        return Levels("raise" if ctx.restarts == 1 else None, "init")

    envs = make(factory, restart=KEEP_LEVEL)
    envs.reset()
    run(envs, 4)
    crash(envs)
    assert envs.get_attr("level") == (4,)
    assert kinds(envs) == ["exit", "exception"]


def test_what_cannot_be_saved_or_loaded_gives_one_warning_and_costs_nothing_else(make, caplog):
    class Awkward(Levels):
        lock = threading.Lock

        def reset(self, **options):
            self.lock = threading.Lock()
            return super().reset(**options)

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            raise KeyError("weights")

    envs = make(Awkward, 2, restart=vecenv.RestartPolicy(keep_attrs=("lock", "level"), keep_state=True))
    envs.reset()
    run(envs, 4)
    crash(envs, 0), crash(envs, 1)
    assert envs.get_attr("level")[1] >= 4
    assert kinds(envs) == ["exit"] * 2
    assert (
        caplog.text.count("save the lock of Awkward") == caplog.text.count("load the state of Awkward") == 1
    )


def test_a_name_that_the_env_lacks_is_an_error(make):
    with pytest.raises(vecenv.StartupError, match="keep_attrs names 'levle'"):
        make(Levels, restart=vecenv.RestartPolicy(keep_attrs="levle")).reset()


def test_a_batched_envs_wrappers_are_kept(make):
    envs = make(
        "CartPole-v1", 4, batched=True, num_workers=1, wrappers=[wrappers.vector.NormalizeObservation]
    )
    envs.reset()
    run(envs, 8)
    crash(envs)
    assert envs.get_attr("obs_rms")[0].count >= 4 * 9


@pytest.mark.parametrize("fault", ["raise", "kill"])
def test_a_monitor_keeps_its_rows(nothing_left, tmp_path, fault):
    env_util = pytest.importorskip("stable_baselines3.common.env_util")
    from vecenv.compat.sb3 import SubprocVecEnv

    envs = env_util.make_vec_env(
        lambda: FaultyEnv(episode_length=2), 1, monitor_dir=str(tmp_path), vec_env_cls=SubprocVecEnv
    )
    envs.reset()
    envs.env_method("arm", fault, "step", 10)
    reported = sum("episode" in envs.step(zeros(1))[3][0] for _ in range(15))
    assert len(envs.env_method("get_episode_rewards")[0]) >= 6
    assert len(envs.pool.events) == 1
    envs.close()
    comment, header, *rows = (tmp_path / "0.monitor.csv").read_text().splitlines()
    assert comment.startswith("#")
    assert header == "r,l,t"
    assert len(rows) == reported == 7


def test_no_video_is_overwritten(make, tmp_path):
    class Recorder(wrappers.RecordVideo):
        """It counts and names as the original does, which needs MoviePy to encode."""

        def __init__(self, env):
            gymnasium.Wrapper.__init__(self, env)
            self.video_folder, self.name_prefix, self.episode_id, self.step_id = str(tmp_path), "a.b", -1, -1

        def reset(self, **options):
            self.episode_id += 1
            os.close(os.open(tmp_path / f"a.b-episode-{self.episode_id}.mp4", os.O_CREAT | os.O_EXCL))
            return self.env.reset(**options)

        step, close, __del__ = gymnasium.Wrapper.step, gymnasium.Wrapper.close, lambda self: None

    (earlier_run := tmp_path / "a.b-episode-900.mp4").touch()
    os.utime(earlier_run, (0, 0))
    envs = make(FaultyEnv, wrappers=[Recorder], env_kwargs={"episode_length": 1})
    envs.reset()
    run(envs, 7)
    crash(envs)
    assert envs.get_attr("episode_id") == (8,)
    assert kinds(envs) == ["exit"]
