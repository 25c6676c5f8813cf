"""What a call has changed in an env outlives that instance, or else the restart says that it has not."""

import json
import logging
import sys
import threading
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest

import vecenv
from tests.envs import Runner
from tests.support import ROOT, assert_same, kill, zeros
from vecenv.testing import FaultyEnv


class Course(FaultyEnv):
    def __init__(self, log=None):
        super().__init__(episode_length=2)
        self.level, self.tasks, self.weights, self.log = 0, {"easy": [1]}, np.zeros(3), log
        self.physics = SimpleNamespace(parts=[SimpleNamespace(mass=1.0)], lock=threading.Lock())
        self.logger = logging.getLogger("course")

    def promote(self):
        self.logger.debug("promoted")
        self.level += 1
        self.tasks["easy"].append(int(self.np_random.integers(1)))
        self.weights[1] = 0.5
        self.stage = "second"
        if self.log:
            with open(self.log, "a") as file:
                file.write("ran ")

    def make_heavy(self):
        self.level = 9
        self.physics.parts[0].mass = 2.0

    def look(self):
        return self.action_space.sample()


def crash(envs):
    kill(envs.workers[0].pid)
    assert envs.step(zeros(envs.num_envs))[4]["crashed"][0]


def assert_promoted(envs):
    found = [envs.get_attr(name)[0] for name in ("level", "tasks", "weights", "stage")]
    assert_same(found, [1, {"easy": [1, 0]}, np.array([0, 0.5, 0]), "second"])


@pytest.mark.parametrize("elsewhere", [False, True])
def test_plain_attributes_outlive_two_crashes_and_a_resume(make, tmp_path, transport, elsewhere, caplog):
    factory = Course
    if elsewhere:
        factory = vecenv.external_env(f"{__name__}:Course", sys.executable, {"PYTHONPATH": str(ROOT)})
    options = {
        "env_kwargs": {"log": tmp_path / "log"},
        "wrappers": [gymnasium.Wrapper],
        "transport": transport,
    }
    envs = make(factory, **options)
    envs.reset()
    envs.call("promote")
    for _ in range(2):
        crash(envs)
        assert_promoted(envs)
        envs.step([0])
    resumed = make(factory, **options)
    resumed.load_state_dict(json.loads(json.dumps(envs.state_dict())))
    assert_promoted(resumed)
    assert (tmp_path / "log").read_text() == "ran "
    assert "lacks" not in caplog.text


def test_so_they_do_in_this_process_and_with_several_agents(make, make_multi):
    for envs in (make(Course, num_workers=0), make_multi(Course)):
        envs.reset()
        envs.call("promote")
        envs.call("arm", "raise")
        envs.step(envs.sample_actions())
        assert len(envs.events) == 1
        assert_promoted(envs)


def test_so_they_do_in_sb3s_drop_in(nothing_left):
    pytest.importorskip("stable_baselines3")
    from vecenv.compat import sb3

    envs = sb3.SubprocVecEnv([Course])
    with envs.pool:
        envs.reset()
        envs.env_method("promote")
        kill(envs.pool.workers[0].pid)
        envs.step(zeros(1))
        assert envs.get_attr("level") == [1]


def test_an_attribute_is_followed_once_a_call_has_changed_it(make):
    envs = make(Course, wrappers=[Runner], restart=vecenv.RestartPolicy(recycle_episodes=1))
    envs.reset()
    envs.call("promote")
    envs.call("in_next_step", lambda env: setattr(env, "level", 5))
    for _ in range(4):
        envs.step([0])
    assert envs.get_attr("level") == (5,)


def test_nothing_is_kept_of_a_call_that_changes_more_and_the_restart_names_it(make, caplog):
    envs = make(Course)
    envs.reset()
    envs.call("promote")
    envs.call("look")
    envs.call("make_heavy")
    envs.step([0])
    envs.state_dict()
    crash(envs)
    assert envs.get_attr("level") == (1,)
    envs.step([0])
    crash(envs)
    assert ["of the call of 'make_heavy'," in event.message for event in envs.events] == [True, False]
    assert caplog.text.count("A rebuilt env lacks the effects of the call of 'make_heavy'") == 1
    assert caplog.text.count("A checkpoint lacks the effects of the call of 'make_heavy'") == 1


def test_a_method_that_has_long_changed_nothing_is_still_watched(make):
    class Rare(FaultyEnv):
        def set_level(self, level):
            if level:
                self.level = level

    envs = make(Rare)
    envs.reset()
    for level in [0] * 150 + [3]:
        envs.call("set_level", level)
    crash(envs)
    assert envs.get_attr("level") == (3,)


def test_keep_state_false_turns_it_off(make):
    envs = make(Course, restart=vecenv.RestartPolicy(keep_state=False))
    envs.reset()
    envs.call("promote")
    crash(envs)
    assert envs.get_attr("level") == (0,)


def test_set_attr_warns_of_a_name_that_no_layer_has(make, recwarn):
    envs = make(Course, 2, wrappers=[gymnasium.Wrapper])
    envs.set_attr("level", 3)
    assert not recwarn
    with pytest.warns(UserWarning, match="'levle'.*Did you mean 'level'") as caught:
        envs.set_attr("levle", 3)
    assert caught[0].filename == __file__
