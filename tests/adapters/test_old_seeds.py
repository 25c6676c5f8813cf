"""Old envs whose `seed` method takes no seed."""

import contextlib

import pytest

import vecenv
from tests.compat.test_mappo import Team
from tests.support import ROOT, kill, other_python, python_env, run_python, side_packages
from vecenv.compat.mappo import ShareSubprocVecEnv

FAR_ENVS = """
from far_envs import Walker

class Unseeded(Walker):
    def seed(self):
        pass

class Broken(Walker):
    def seed(self, seed):
        len(seed)
"""


def test_one_under_gyms_wrappers_runs_with_a_warning():
    program = """
        import gym, vecenv
        from gym.envs.classic_control import CartPoleEnv
        class Unseeded(CartPoleEnv):
            def seed(self):
                pass
            def reset(self):
                return super().reset()
        envs = vecenv.make(lambda: gym.wrappers.TimeLimit(Unseeded(), 9), seed=0, device=None)
        envs.reset()
        print(envs.step([0])[1])
        envs.close()
    """
    result = run_python(program, env=python_env(side_packages("gym-0.23.1")))
    assert result.stdout == "[1.]\n"
    assert "ctx.seed" in result.stderr


def test_one_in_another_python_runs_but_a_bug_in_seed_is_raised(make, tmp_path):
    (tmp_path / "seeds.py").write_text(FAR_ENVS)
    variables = {"PYTHONPATH": f"{tmp_path}:{ROOT / 'tests/external'}"}
    python = other_python("numpy-only")
    envs = make(vecenv.external_env("seeds:Unseeded", python, variables), seed=0)
    envs.reset()
    assert envs.step([2])[1].tolist() == [0.5]
    envs = make(vecenv.external_env("seeds:Broken", python, variables), seed=0)
    with pytest.raises(vecenv.EnvError, match="has no len"):
        envs.reset()


class UnseededTeam(Team):
    """A MAPPO-style env whose `seed` is a getter, as SMAC's is."""

    def seed(self):
        return self._seed


def test_a_mappo_style_one_is_rebuilt():
    with contextlib.closing(ShareSubprocVecEnv([UnseededTeam])) as envs:
        before = envs.reset()[0]
        kill(envs.pool.workers[0].pid)
        assert envs.reset()[0].shape == before.shape
