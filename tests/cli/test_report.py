"""`vecenv report`, on the logs of real runs."""

import json
import os
import shutil
import time

import pytest

from tests.support import ROOT, kill, run_python, start_python, wait_until, zeros
from vecenv import EnvError, MemoryPolicy, RestartPolicy, Timeouts
from vecenv.cli.report import report, show
from vecenv.testing import FaultyEnv, SimulatorEnv


def play(envs, steps):
    envs.reset()
    for _ in range(steps):
        envs.step(zeros(envs.num_envs))


def only_run(folder):
    (run,) = report(folder)["runs"]
    return run


def event(message, **fields):
    return {
        "format": 1,
        "time": 1e9,
        "kind": "exit",
        "worker": 0,
        "env_ids": [0],
        "message": message,
        **fields,
    }


def write_events(folder, *events):
    (folder / "events.jsonl").write_text("".join(json.dumps(one) + "\n" for one in events))


def test_a_night_with_crashes(make, vecenv, tmp_path):
    pytest.importorskip("matplotlib")
    faults = [
        {"fault": "raise", "after": 25, "launches": 3},
        {"fault": "segfault", "after": 30, "launches": 2},
        {"fault": "hang", "after": 7},
        {"leak": "500KB"},
    ]
    with make(SimulatorEnv, env_kwargs=faults, seed=10, timeouts=Timeouts(step=2), log_dir=tmp_path) as envs:
        play(envs, 100)
    (run,) = vecenv("report", tmp_path, "--json", "--plot", "night.png")["runs"]
    assert (run["run"], run["ending"], run["steps"], run["seed"]) == (envs.events[0].run, "closed", 400, 10)
    groups = run["failures"]
    assert [(group["kind"], group["count"]) for group in groups] == [
        ("exception", 3),
        ("exit", 2),
        ("timeout", 1),
    ]
    firsts = [[group["events"][0][key] for key in ("seed", "episode", "step")] for group in groups]
    assert firsts == [[10, 1, 25], [11, 1, 30], [12, 0, 7]]
    assert 2 <= run["seconds_lost_by_kind"]["timeout"] < run["seconds_lost"] < run["seconds"]
    assert [worker["index"] for worker in run["workers"] if worker["grew"]] == [3]
    assert run["workers"][3]["growth"] == pytest.approx(50e6, rel=0.1)
    assert (tmp_path / "night.png").read_bytes().startswith(b"\x89PNG")
    shown = vecenv("report", tmp_path).stdout
    assert "3 x exception: RuntimeError: a planted failure" in shown
    assert shown.count("Traceback") == 1
    assert "seed 12, episode 0, step 7" in shown
    assert "Worker 3 grew by" in shown


def test_a_worker_that_was_replaced_for_its_memory_grew(make, tmp_path):
    memory = MemoryPolicy(soft_limit="100MB")
    with make(
        FaultyEnv, env_kwargs={"leak": "1MB", "step_time": 0.001}, memory=memory, log_dir=tmp_path
    ) as envs:
        envs.reset()
        wait_until(lambda: envs.step([0]) and envs.events)
    run = only_run(tmp_path)
    assert run["workers"][0]["grew"]
    assert run["workers"][0]["peak_memory"] > 100e6
    assert not run["failures"]
    assert run["recycles"][0]["count"] == 1


@pytest.mark.parametrize(
    ("last_line", "code", "ending", "error"),
    [
        ("pass", 0, "closed", None),
        ("1 / 0", 1, "error", "ZeroDivisionError: division by zero"),
        ("with envs: sys.exit(3)", 3, "error", "SystemExit: 3"),
        ("with envs: sys.exit()", 0, "closed", None),
        (
            "with contextlib.suppress(KeyboardInterrupt), envs: raise KeyboardInterrupt",
            0,
            "interrupted",
            None,
        ),
        ("os._exit(0)", 0, "killed", None),
    ],
)
def test_how_a_run_ended(tmp_path, last_line, code, ending, error):
    start = "import contextlib, os, sys, vecenv; envs = vecenv.make('CartPole-v1', device=None, log_dir='.')"
    run_python(f"{start}\n{last_line}", code=code, cwd=tmp_path)
    assert [only_run(tmp_path)[key] for key in ("ending", "error")] == [ending, error]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("mended", [False, True])
def test_an_error_that_was_caught_is_the_ending_unless_a_reset_followed(make, tmp_path, workers, mended):
    with make(FaultyEnv, env_kwargs={"fault": "bug"}, num_workers=workers, log_dir=tmp_path) as envs:
        with pytest.raises(EnvError):
            play(envs, 1)
        if mended:
            play(envs, 1)
    run = only_run(tmp_path)
    assert run["ending"] == ("closed" if mended else "error")
    assert mended or "a planted bug" in run["traceback"]


def test_a_run_inside_an_except_block_did_not_end_with_that_error(make, tmp_path):
    try:
        raise ImportError("an optional package")
    except ImportError:
        make(FaultyEnv, log_dir=tmp_path).close()
    assert only_run(tmp_path)["ending"] == "closed"


def test_a_run_that_is_still_going_and_then_killed(tmp_path):
    trainer = start_python(
        """
        import vecenv
        envs = vecenv.make("CartPole-v1", device=None, log_dir=".")
        envs.reset()
        print("ready")
        while True:
            envs.step([0])
        """,
        cwd=tmp_path,
    )
    assert trainer.stdout.readline() == "ready\n"
    run = wait_until(
        lambda: (run := only_run(tmp_path))["steps"] and run["workers"][0]["peak_memory"] and run
    )
    assert (run["ending"], run["pid"]) == ("running", trainer.pid)
    assert run["samples"][-1]["steps_per_second"]
    kill(trainer.pid)
    assert only_run(tmp_path)["ending"] == "killed"
    trainer.communicate()


@pytest.mark.parametrize(
    ("host", "age", "ending"),
    [(None, 1e6, "killed"), ("elsewhere", 0, "running"), ("elsewhere", 1e4, "unknown")],
)
def test_a_reused_pid_and_another_machine(make, tmp_path, host, age, ending):
    make(FaultyEnv, num_workers=0, log_dir=tmp_path).close()
    (path,) = tmp_path.glob("runs/*.jsonl")
    start = json.loads(path.read_text().splitlines()[0])
    path.write_text(json.dumps({**start, "host": host or start["host"], "time": time.time() - age}))
    assert only_run(tmp_path)["ending"] == ending


def test_events_differ_in_cause_but_not_in_figures(tmp_path):
    stuck = "its simulator game (pid {}) was killed by {}, and the env is stuck waiting for it"
    frames = 'Traceback (most recent call last):\n  File "a.py", line {}, in step\nOSError'
    write_events(
        tmp_path,
        event("Env 0 (worker 0) failed in step: " + stuck.format(12, "SIGSEGV")),
        event("Envs 1, 2 and 9 more (worker 1) failed in reset: " + stuck.format(3456, "SIGSEGV")),
        event(
            "Env 0 (worker 0) failed in step: " + stuck.format(7, "SIGSEGV") + ". That was a retry, so its"
        ),
        event("Env 0 (worker 0) failed in step: " + stuck.format(12, "SIGABRT")),
        event("Env 3 (worker 3) failed in step: its worker took 990.1 MiB, above hard_limit (900.0 MiB)"),
        event("Env 4 (worker 4) failed between calls: its worker took 1.2 GiB, above hard_limit (900.0 MiB)"),
        *(event("Env 0 (worker 0) failed in step: its worker exited", exit_code=code) for code in (1, 2)),
        *(event("OSError", kind="exception", traceback=frames.format(line)) for line in (5, 50)),
    )
    assert [group["count"] for group in only_run(tmp_path)["failures"]] == [3, 2, 1, 1, 1, 1, 1]


@pytest.mark.windows
def test_a_line_may_be_cut_anywhere_and_the_next_run_writes_on(make, tmp_path):
    with make(FaultyEnv, env_kwargs={"fault": "raise", "after": 1, "launches": 2}, log_dir=tmp_path) as envs:
        play(envs, 5)
    (record,), events = tmp_path.glob("runs/*.jsonl"), tmp_path / "events.jsonl"
    first, second = events.read_bytes().splitlines(keepends=True)
    for cut in range(1, len(second.rstrip()), 7):
        for rest in (b"", first, b"\0" * 9 + first):
            events.write_bytes(first + second[:cut] + rest)
            found = report(tmp_path)
            assert found["runs"][0]["failures"][0]["count"] == 1 + bool(rest)
            assert found["skipped"] == ["Skipped 1 line of events.jsonl: cut off, damaged, or not in UTF-8."]
    whole = record.read_bytes()
    for cut in range(0, len(whole.rstrip()), 11):  # on Windows a line ends in two bytes
        record.write_bytes(whole[:cut])
        show(found := report(tmp_path))
        assert found["runs"][0]["ending"] in ("unknown", "running")


def test_files_as_editors_save_them_and_lines_that_are_no_events(tmp_path):
    write_events(tmp_path, event("one"), event("two"))
    path, clean = tmp_path / "events.jsonl", report(tmp_path)
    text = path.read_text()
    path.write_bytes(("\n" + text).replace("\n", "\r\n").encode("utf-8-sig"))
    assert report(tmp_path) == clean
    path.write_bytes(text.encode("utf-16"))
    assert "not in UTF-8" in report(tmp_path)["skipped"][0]
    odd = [[], 3, None, {}, event("x", time=1e99), event("x", worker="a"), event("x", format="1")]
    write_events(tmp_path, *odd, event("later", format=2), event("one"), event("two"))
    found = report(tmp_path)
    assert found["runs"] == clean["runs"]
    assert "7 lines" in found["skipped"][0]
    assert "newer vecenv" in found["skipped"][1]


def test_an_envs_text_stays_text(make, vecenv, tmp_path):
    pytest.importorskip("matplotlib")
    rude = "[bold]$\\nope$ {0} \x1b[2J\u202e\udc80\nFailures: none."
    write_events(tmp_path, event(rude, kind=rude, traceback=rude, log_tail=rude, run=rude))
    shown = vecenv("report", tmp_path, "--plot", "rude.svg").stdout
    assert shown.count(r"[bold]$\nope$ {0} \x1b[2J\u202e\udc80") == 5
    assert "\x1b" not in shown
    assert "Failures: none." not in [line.strip() for line in shown.splitlines()]
    assert vecenv("report", tmp_path, "--json")["runs"][0]["failures"][0]["traceback"] == rude


def test_a_folder_that_is_no_log_dir(vecenv, tmp_path):
    (tmp_path / "logs/rank 0").mkdir(parents=True)
    write_events(tmp_path / "logs/rank 0")
    assert os.path.join("logs", "rank 0") in vecenv("report", "logs", code=2).stderr
    assert "is not a folder" in vecenv("report", "nowhere", code=2).stderr
    assert "no event" in vecenv("report", "logs/rank 0").stdout


def test_format_1_of_the_record_opens(tmp_path):
    (tmp_path / "runs").mkdir()
    shutil.copy(ROOT / "tests/cli/run-1.jsonl", tmp_path / "runs/abc.jsonl")
    found = report(tmp_path)
    (run,) = found["runs"]
    assert (run["env"], run["ending"], run["steps"], found["skipped"]) == (
        "SimulatorEnv",
        "closed",
        32000,
        [],
    )
    assert [worker["grew"] for worker in run["workers"]] == [False, False, True, False]


def test_recyclings_are_no_failures(make, tmp_path, capsys):
    with make(FaultyEnv, restart=RestartPolicy(recycle_episodes=1), log_dir=tmp_path) as envs:
        play(envs, 65)
    show(report(tmp_path))
    shown = capsys.readouterr().out
    assert "Failures: none." in shown
    assert "3 x recycle" in shown
