"""All workers of one trainer iterate a set of strings in one order."""

import os
import sys

import pytest

import vecenv
from tests.envs import Runner
from tests.support import kill, python_env, run, supervisor_of, wait_for_spares, wait_until, zeros
from vecenv.testing import FaultyEnv


@pytest.fixture(autouse=True)
def no_seed_given(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)


def hashes(envs):
    return set(envs.call("run", lambda env: hash("speed")))


def hash_with(seed):
    return int(run(sys.executable, "-c", "print(hash('speed'))", env=python_env(PYTHONHASHSEED=seed)).stdout)


@pytest.mark.parametrize(("given", "used"), [(None, "0"), ("random", "0"), ("7", "7")])
def test_forks_and_fresh_interpreters_share_the_users_or_a_fixed_one(make, monkeypatch, given, used):
    if given:
        monkeypatch.setenv("PYTHONHASHSEED", given)
    envs = make(FaultyEnv, 2, wrappers=[Runner], env_vars=lambda worker: {"TZ": "UTC+3"} if worker else {})
    assert hashes(envs) == {hash_with(used)}
    assert os.environ.get("PYTHONHASHSEED") == given


def test_spares_and_a_replaced_supervisor_keep_it(make):
    envs = make(FaultyEnv, wrappers=[Runner], restart=vecenv.RestartPolicy(spares=1))
    envs.reset()
    wait_for_spares(envs)
    for victim in (lambda: envs.workers[0], lambda: supervisor_of(envs)):
        kill(victim().pid)
        wait_until(lambda: "crashed" in envs.step(zeros(1))[4], "a crash row")
        assert hashes(envs) == {hash_with("0")}


def test_env_vars_may_name_another(make):
    assert hashes(make(FaultyEnv, wrappers=[Runner], env_vars={"PYTHONHASHSEED": "3"})) == {hash_with("3")}


@pytest.mark.parametrize("flag", ["-E", "-I"])
def test_a_trainer_that_ignores_the_environment_passes_on_the_seed_alone(flag):
    program = (
        "import os, sys; sys.path.insert(0, os.environ['PYTHONPATH'])\n"
        "import vecenv, vecenv.testing, tests.envs\n"
        "with vecenv.make(vecenv.testing.FaultyEnv, wrappers=[tests.envs.Runner], device=None) as envs:\n"
        "    print(*envs.call('run', lambda env: (hash('speed'), sys.flags.optimize))[0])"
    )
    shown = run(sys.executable, flag, "-c", program, env=python_env(PYTHONOPTIMIZE="1")).stdout
    assert shown == f"{hash_with('0')} 0\n"


@pytest.mark.parametrize("workers", [0, 1])
def test_another_python_has_it(make, tmp_path, workers):
    (tmp_path / "hashing.py").write_text(
        "from vecenv.testing import FaultyEnv\nclass Hashing(FaultyEnv):\n    speed = hash('speed')"
    )
    variables = {"PYTHONPATH": python_env(tmp_path)["PYTHONPATH"]}
    envs = make(vecenv.external_env("hashing:Hashing", sys.executable, variables), num_workers=workers)
    assert envs.get_attr("speed") == (hash_with("0"),)
