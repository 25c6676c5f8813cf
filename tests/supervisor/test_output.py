"""What workers print."""

import sys

import pytest

import vecenv
from tests.envs import LastWords, Scripted
from tests.support import ROOT, run_python, start_python

pytestmark = pytest.mark.windows


def test_output_reaches_the_terminal_and_an_unread_one_stalls_nothing():
    program = """
        import sys, vecenv
        from tests.envs import Scripted
        with vecenv.make(Scripted, device=None) as envs:
            envs.reset()
            envs.set_attr("result", lambda: print("x" * 1_000_000) or {})
            for _ in range(30):
                envs.step([0])
            print("done", len(envs.events), file=sys.stderr)
    """
    trainer = start_python(program)
    assert trainer.stderr.readline() == "done 0\n"
    assert trainer.communicate(timeout=60)[0].startswith("x" * 1000)


def test_a_flood_of_output_neither_stalls_nor_fills_the_disk(make, tmp_path):
    envs = make(Scripted, log_dir=tmp_path)
    envs.reset()
    envs.set_attr("result", lambda: print("x" * 1_000_000) or {})
    for _ in range(60):
        envs.step([0])
    envs.close()
    assert 8e6 < sum(path.stat().st_size for path in tmp_path.iterdir()) < 18e6


def test_all_that_workers_print_at_once_arrives_once():
    program = """
        import vecenv
        from tests.envs import Scripted
        with vecenv.make(Scripted, 2, device=None) as envs:
            envs.reset()
            envs.set_attr("result", [lambda text=letter * 3000: print(text) or {} for letter in "ab"])
            for _ in range(200):
                envs.step([0, 0])
    """
    assert list(map(run_python(program).stdout.count, "ab")) == [600_000] * 2


@pytest.mark.parametrize("external", [False, True])
def test_last_words_keep_their_letters_whatever_the_locale(make, tmp_path, external):
    env = vecenv.external_env("tests.envs:LastWords", sys.executable) if external else LastWords
    envs = make(env, log_dir=tmp_path, env_vars={"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONPATH": ROOT})
    envs.reset()
    envs.step([0])
    assert envs.events[0].log_tail == "café 日本" == (tmp_path / "worker-0.log").read_text("utf-8").strip()
