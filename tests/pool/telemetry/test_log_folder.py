"""What a pool writes in `log_dir`: beside other pools, for a long time, and when it cannot."""

import json
import os
import shutil
import time

import pytest

from tests.support import kill, supervisor_of, wait_for_spares
from vecenv import RestartPolicy, Timeouts
from vecenv.cli.report import report
from vecenv.pool.telemetry.run_record import thin
from vecenv.testing import FaultyEnv


class Talker(FaultyEnv):
    def __init__(self, build_time=0.0, ctx=None):
        super().__init__(ctx=ctx)
        time.sleep(build_time)

    def say(self, words):
        os.write(1, f"{words} in run {self.ctx.run}\n".encode())


def test_pools_that_share_a_folder_can_be_told_apart(make, tmp_path, monkeypatch):
    pools = []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        pools.append(make(Talker, log_dir=tmp_path))
    for envs, words in zip(pools, ("first", "second")):
        envs.reset()
        kill(envs.workers[0].pid)
        envs.step([0])
        envs.call("say", words)
        envs.close()
    with make(Talker, log_dir=tmp_path) as envs:
        envs.call("say", "third")
    runs = report(tmp_path)["runs"]
    first, second, third = (run["run"] for run in runs)
    assert [(run["rank"], len(run["failures"])) for run in runs] == [("0", 1), ("1", 1), ("1", 0)]
    assert [run["worker_logs"] for run in runs] == ["worker-N.log", f"worker-N.{second}.log", "worker-N.log"]
    assert (tmp_path / f"worker-0.{second}.log").read_text() == f"second in run {second}\n"
    assert (tmp_path / "worker-0.log").read_text() == (
        f"first in run {first}\n\n[vecenv: the output of run {third} follows]\nthird in run {third}\n"
    )


def test_a_week_of_samples_stays_small_and_keeps_its_peak():
    samples, week = [], range(0, 7 * 86_400, 10)
    for now in week:
        memory = [5, 999 if now == 12_340 else 7] if now else [5]
        sizes = {"memory": memory, "growth": memory, "trainer_memory": 1, "available": 2 - (now == 50)}
        samples.append({"time": now, "steps": now, **sizes})
        if len(samples) == 1024:
            samples = thin(samples, 512)
            assert len(samples) <= 512
    times = [sample["time"] for sample in samples]
    assert times == sorted(times)
    assert (times[0], times[-1]) == (0, week[-1])
    assert max(later - earlier for earlier, later in zip(times, times[1:])) < week[-1] / 150
    assert max(max(s["memory"]) for s in samples) == 999
    assert min(s["available"] for s in samples) == 1


def test_the_file_is_bounded_and_comes_back_after_failed_writes(make, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("vecenv.pool.telemetry.run_record._MOST_SAMPLES", 16)
    envs = make(FaultyEnv, log_dir=tmp_path)
    envs.reset()
    (path,) = tmp_path.glob("runs/*.jsonl")

    def sample(times):
        for _ in range(times):
            envs.step([0])
            envs._pool._record._sample()

    sample(100)
    assert len(path.read_text().splitlines()) <= 17
    shutil.rmtree(path.parent)
    sample(3)
    path.parent.mkdir()
    envs.close()
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert (lines[0]["line"], lines[-2]["steps"], lines[-1]["ending"]) == ("start", 103, "closed")
    assert caplog.text.count("Could not write") == 1


def test_a_resumed_run_counts_its_own_steps(make, tmp_path):
    first, second = make(FaultyEnv), make(FaultyEnv, log_dir=tmp_path)
    for envs in (first, second):
        envs.load_state_dict(first.state_dict())
        envs.reset()
        for _ in range(4):
            envs.step([0])
    second.close()
    assert (second.stats()["steps"], report(tmp_path)["runs"][0]["steps"]) == (8, 4)


@pytest.mark.parametrize("spares", [0, 1])
def test_time_lost_is_the_wait_for_a_replacement_counted_once(make, tmp_path, mode, spares):
    restart = RestartPolicy(spares=2 * spares)
    envs = make(
        Talker, 2, env_kwargs={"build_time": 1.5}, restart=restart, autoreset_mode=mode, log_dir=tmp_path
    )
    envs.reset()
    if spares:
        wait_for_spares(envs, 2)
    for worker in envs.workers:
        kill(worker.pid)
    began = time.monotonic()
    envs.step([0, 0])
    envs.reset()
    waited = time.monotonic() - began
    envs.close()
    lost = report(tmp_path)["runs"][0]["seconds_lost"]
    assert (0 if spares else 1) < lost <= waited + 0.001


def test_a_stopped_supervisor_does_not_hold_up_the_record(make, tmp_path):
    envs = make(FaultyEnv, log_dir=tmp_path, timeouts=Timeouts(close=0.5))
    supervisor_of(envs).suspend()
    envs.close()
    assert report(tmp_path)["runs"][0]["ending"] == "closed"
