"""`vecenv replay`, and what `vecenv report` says of replays."""

import json

import pytest

from tests.pool.recovery.replaying import play
from tests.support import kill, wait_until
from vecenv import Timeouts
from vecenv.cli.report import report, show
from vecenv.testing import FaultyEnv


def failed(make, folder, fault):
    """A crash file, and a config of the env that left it."""
    kwargs = {"fault": fault, "after": 3}
    envs = make(FaultyEnv, env_kwargs=kwargs, log_dir=folder / "logs", timeouts=Timeouts(step=1))
    envs.reset()
    play(envs, 4)
    config = folder / "env.yaml"
    config.write_text(json.dumps({"factory": "vecenv.testing:FaultyEnv", "env_kwargs": kwargs}))
    return envs.events[0].crash_file, config


@pytest.mark.parametrize(
    ("fault", "words"), [("raise", "a planted failure"), ("segfault", "SIGSEGV"), ("hang", "did not return")]
)
def test_it_says_that_the_crash_came_again(vecenv, make, tmp_path, fault, words):
    last = vecenv("replay", *failed(make, tmp_path, fault), code=1).stdout.splitlines()[-1]
    assert last.startswith("The crash came again: ")
    assert words in last


def test_it_says_that_a_mended_env_gets_through_and_needs_to_be_told_the_env(vecenv, make, tmp_path):
    path, _ = failed(make, tmp_path, "raise")
    found = vecenv("replay", path, "vecenv.testing:FaultyEnv", "--json")
    assert (found["came_again"], found["steps"], found["difference"]) == (False, 4, None)
    assert "give its id, module:callable or config" in vecenv("replay", path, code=2).stderr
    assert "is for another env" in vecenv("replay", path, "CartPole-v1", code=2).stderr


def test_pdb_stops_in_the_envs_own_frame(vecenv, make, tmp_path):
    shown = vecenv("replay", *failed(make, tmp_path, "raise"), "--pdb", input="p error\nq\n", code=1).stdout
    assert "(Pdb) RuntimeError('a planted failure')" in shown


def test_one_of_gymnasiums_envs_is_known_and_the_report_names_its_file(vecenv, make, tmp_path, capsys):
    envs = make("Pendulum-v1", 2, num_workers=1, log_dir=tmp_path)
    envs.reset()
    play(envs, 7)
    kill(envs.workers[0].pid)
    path = wait_until(lambda: envs.events)[0].crash_file
    assert "did not come again. The episode was played for 7 steps." in vecenv("replay", path).stdout

    failed(make, tmp_path, "raise")
    for folder in (tmp_path, tmp_path / "logs"):
        show(report(folder))
    shown = capsys.readouterr().out
    assert "Resumed: envs 0, 1." in shown
    assert f"Crash file: {path}" in shown
    assert "Not resumed: this kind of env is not replayed." in shown
