"""A fork, of the trainer or of an env, never acts for the original."""

import multiprocessing
import os

import pytest

from tests.envs import Runner
from tests.support import run_python, zeros
from vecenv.testing import FaultyEnv


def fork_and_return(env):
    """The fork comes back first, with a wrong state."""
    if child := os.fork():
        env.fork_status = os.waitpid(child, 0)[1]
    else:
        env._sum = env.resets = 99


class Forking(FaultyEnv):
    def __init__(self, where):
        self.where = where
        super().__init__(episode_length=2)

    def _enter(self, phase):
        if phase == self.where:
            fork_and_return(self)


@pytest.mark.parametrize("where", ["init", "reset", "step", "call"])
@pytest.mark.parametrize("several", [False, True])
def test_an_envs_fork_that_comes_back_just_ends(make, make_multi, transport, capfd, where, several):
    options = {"env_kwargs": {"where": where}, "wrappers": [Runner], "num_workers": 1, "transport": transport}
    envs = (make_multi if several else make)(Forking, 2, **options)
    envs.reset()
    for step in range(1, 6):
        if where == "call":
            assert envs.call("run", lambda env: fork_and_return(env) or env._sum) == (0, 0)
        obs = (
            envs.step({"agent": [[0], [0]]}).behaviors["agent"].obs[:, 0]
            if several
            else envs.step(zeros(2))[0]
        )
        assert obs[:, 1:].tolist() == [[step % 2, 0, 1 + step // 2]] * 2
    assert envs.get_attr("fork_status") == (0, 0)
    assert not envs.events
    assert "Traceback" not in capfd.readouterr().err


def test_an_env_may_still_use_forks_of_its_own(make):
    def square_elsewhere(env):
        with multiprocessing.get_context("fork").Pool(1) as helpers:
            return helpers.apply(pow, (3, 2))

    assert make(FaultyEnv, wrappers=[Runner]).call("run", square_elsewhere) == (9,)


def test_the_trainers_fork_is_refused_and_the_original_goes_on(transport):
    out = run_python(f"""
        import os, vecenv, vecenv.testing
        envs = vecenv.make(vecenv.testing.FaultyEnv, 2, device=None, transport={transport!r})
        envs.reset()
        envs.step([0, 0])
        envs.send([0], [1])
        if not os.fork():
            for use in (lambda: envs.send([0], [0]), envs.recv, envs.reset, lambda: envs.get_attr("resets")):
                try:
                    use()
                except vecenv.VecEnvError as error:
                    print("fork" in str(error), flush=True)
            os._exit(0)
        os.wait()
        envs.recv()
        print(envs.step([0, 0])[0][:, 1].tolist(), envs.events)
    """).stdout
    assert out == "True\n" * 4 + "[2, 3] []\n"
