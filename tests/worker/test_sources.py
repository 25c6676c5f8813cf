"""A run keeps the code that it began with."""

import shutil
import sys

import pytest

import vecenv
from tests.support import kill, wait_for_spares

ENV = """
from vecenv.testing import FaultyEnv
from game import rules

class Env(FaultyEnv):
    def step(self, action):
        from game import scoring
        return self._observe(), rules.POINTS + scoring.BONUS, False, False, {}
"""


@pytest.fixture
def game(tmp_path, monkeypatch):
    folder = tmp_path / "game"
    folder.mkdir()
    for name, text in {"__init__": ENV, "rules": "POINTS = 1", "scoring": "BONUS = 10"}.items():
        (folder / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    return folder


def build():
    return __import__("game").Env()


def reward_after_a_kill(envs):
    kill(envs.workers[0].pid)
    envs.step([0])
    return envs.step([0])[1][0]


@pytest.mark.parametrize("where", ["worker", "spare", "another Python"])
def test_an_edit_or_a_deletion_reaches_no_rebuilt_env(make, game, transport, where):
    factory = build
    if where == "another Python":
        path = f"{game.parent}:{vecenv.__path__[0]}/.."
        factory = vecenv.external_env("game:Env", sys.executable, {"PYTHONPATH": path})
    envs = make(factory, transport=transport, restart=vecenv.RestartPolicy(spares=int(where == "spare")))
    envs.reset()
    assert envs.step([0])[1][0] == 11
    if where == "spare":
        wait_for_spares(envs)
    (game / "rules.py").write_text("POINTS = 200")
    (game / "scoring.py").write_text("BONUS = (")
    assert reward_after_a_kill(envs) == 11
    shutil.rmtree(game)
    assert reward_after_a_kill(envs) == 11


def test_an_installed_env_that_is_upgraded_is_named(make, tmp_path, monkeypatch, caplog):
    file = tmp_path / "site-packages" / "installed_env.py"
    file.parent.mkdir()
    file.write_text("import vecenv.testing\nclass Env(vecenv.testing.FaultyEnv): pass\n")
    monkeypatch.syspath_prepend(file.parent)
    envs = make(lambda: __import__("installed_env").Env())
    envs.reset()
    for addition in ("", "NEW = 1", ""):
        file.write_text(file.read_text() + addition)
        reward_after_a_kill(envs)
    assert [str(file) in event.message for event in envs.events] == [False, True, True]
    assert caplog.text.count("undo that change") == 1
