"""ViZDoom: a real simulator in a child process."""

import signal

import psutil
import pytest

import vecenv
from tests.support import NO_REPLAY, is_alive, kinds, marked_processes, start_python, wait_until

pytest.importorskip("vizdoom")
DOOM = "vizdoom.gymnasium_wrapper:VizdoomBasic-v1"


@pytest.mark.parametrize(("number", "kind"), [(signal.SIGKILL, "exception"), (signal.SIGSTOP, "timeout")])
def test_a_killed_or_stopped_game_is_replaced(make, tmp_path, monkeypatch, number, kind):
    monkeypatch.chdir(tmp_path)
    envs = make(DOOM, 2, timeouts=vecenv.Timeouts(step=3, close=3), restart=NO_REPLAY)
    envs.reset(seed=0)
    envs.step(envs.sample_actions())
    (game,) = psutil.Process(envs.workers[1].pid).children()
    game.send_signal(number)
    info = wait_until(lambda: "crashed" in (info := envs.step(envs.sample_actions())[4]) and info)
    assert info["crashed"].tolist() == [False, True]
    assert kinds(envs) == [kind]
    assert not is_alive(game.pid)
    assert envs.step(envs.sample_actions())[0]["screen"][1].any()


def test_a_killed_trainer_leaves_no_game(tmp_path):
    program = (
        f"import vecenv; envs = vecenv.make({DOOM!r}, 2, device=None); envs.reset(); print('ready'); input()"
    )
    trainer = start_python(program, cwd=tmp_path)
    wait_until(lambda: trainer.stdout.readline() == "ready\n")
    assert sum(process.name() == "vizdoom" for process in marked_processes()) == 2
    trainer.kill()
    trainer.communicate()
    wait_until(lambda: not marked_processes())
