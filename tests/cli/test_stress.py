"""`vecenv stress`: its verdicts on memory, and its fault injection."""

import re

import pytest

from tests.support import linux_only
from vecenv.cli.stress import Measurement, growth_of

OWN_EVENTS = {"kill": "exit", "freeze": "timeout", "bloat": "memory"}
AWKWARD = """
import os, subprocess, sys, threading, time
from vecenv.testing import FaultyEnv

class SlowDisk:
    def find_spec(self, name, *_):
        time.sleep(2)
class SlowImports(FaultyEnv):
    def step(self, action):
        sys.meta_path[:] = dict.fromkeys([SlowImports.disk, *sys.meta_path])
        return super().step(action)
    disk = SlowDisk()

class Disarming(FaultyEnv):
    "No fault ever strikes: in its place the env raises."
    def __init__(self):
        super().__init__()
        threading.Timer = lambda *_: threading.Thread(target=self.arm, args=["raise"])

class WithHelper(FaultyEnv):
    def __init__(self):
        super().__init__()
        self.helper = subprocess.Popen(["sleep", "600"])
"""


@pytest.fixture
def chaos(vecenv, tmp_path):
    (tmp_path / "awkward.py").write_text(AWKWARD)
    return lambda target, *words, **options: vecenv(
        "stress", target, "--num-envs", 1, "--seconds", 0.05, "--chaos", *words, **options
    )


@linux_only
def test_stress_finds_a_leak_and_stays_under_its_budget(vecenv, tmp_path):
    (tmp_path / "leak.yaml").write_text(
        "factory: vecenv.testing:SimulatorEnv\nenv_kwargs: {memory: 100MB, leak: 2MB}"
    )
    report = vecenv("stress", "leak.yaml", "--budget", "450MB", "--seconds", 20, "--json")
    assert report["growth_per_step"] == pytest.approx(2e6, rel=0.1)
    assert report["growth_per_episode"] >= 36e6
    assert report["fits"] == 3
    assert [size["num_envs"] for size in report["sizes"]] == [1, 2, 3]
    assert 100e6 < report["memory_per_env"] < 130e6
    assert max(size["peak_memory"] for size in report["sizes"]) < 450e6
    assert set(report["recommended"]["memory"]) == {"soft_limit", "hard_limit", "total_limit", "per_env"}
    assert "restart" not in report["recommended"]
    assert report["seconds_until_limit"] > 0


@linux_only
def test_stress_strikes_any_env_and_draws_a_plot(vecenv, tmp_path):
    pytest.importorskip("matplotlib")
    words = "--num-envs", 2, "--seconds", 0.3, "--chaos", "--plot", "a plot.png"
    shown = vecenv("stress", "vecenv.testing:BattleEnv", *words).stdout
    assert "It leaks" not in shown
    assert "x kill_simulator, seen as" in shown
    for fault, kind in OWN_EVENTS.items():
        assert re.search(rf"(\d+) x {fault}, seen as \1 {kind}\n", shown)
    assert (tmp_path / "a plot.png").read_bytes().startswith(b"\x89PNG")


def test_stress_recommends_a_spare_for_a_slow_start(vecenv, tmp_path):
    (tmp_path / "slow.py").write_text(
        "import time, vecenv.testing\ndef make():\n    time.sleep(4)\n    return vecenv.testing.FaultyEnv()"
    )
    shown = " ".join(vecenv("stress", "slow:make", "--num-envs", 1, "--seconds", 0.1).stdout.split())
    assert "per_env=" in shown
    assert "RestartPolicy(spares=1)" in shown


@linux_only
def test_faults_strike_even_where_imports_are_slow(chaos):
    outcomes = chaos("awkward:SlowImports", "--json")["chaos"]["outcomes"]
    assert outcomes == {fault: {kind: 1} for fault, kind in OWN_EVENTS.items()}


@linux_only
def test_another_failure_does_not_pass_for_a_fault(chaos):
    result = chaos("awkward:Disarming", code=1)
    assert "did not strike in 5 tries" in result.stderr
    assert "survived" not in result.stdout


@linux_only
@pytest.mark.parametrize("launch", ["child", "daemon"])
def test_simulators_are_killed_and_frozen_too(chaos, tmp_path, launch):
    (tmp_path / "sim.yaml").write_text(
        f"factory: vecenv.testing:SimulatorEnv\nenv_kwargs: {{launch: {launch}}}"
    )
    report = chaos("sim.yaml", "--json")["chaos"]
    assert report["outcomes"]["kill_simulator"] == {"simulator_exit": 1}
    assert report["outcomes"]["freeze_simulator"] == {"timeout": 1}
    assert set(report["faults"].values()) == {1}
    assert len(report["faults"]) == 5
    assert not report["unnoticed"]


@linux_only
def test_a_process_that_the_env_does_not_need_is_not_counted(chaos):
    report = chaos("awkward:WithHelper", "--json", "--seed", 1)["chaos"]
    assert set(report["faults"]) == set(OWN_EVENTS)
    assert sorted(report["unnoticed"]) == ["freeze_simulator", "kill_simulator"]


def curve(points):
    return [Measurement(i, steps, 0, int((45 + mib) * 2**20)) for i, (steps, mib) in enumerate(points)]


@pytest.mark.parametrize(
    ("points", "leaks", "too_few"),
    [
        # ViZDoom's first steps, and then its wavering.
        ([(0, 0), (7, 0.7), (75, 1.21), (139, 1.6), (206, 1.6), (276, 1.73), (308, 3.05)], False, True),
        ([(0, 0), (511, 2.41), (1096, 2.41), (1697, 2.88), (2279, 2.41), (3113, 2.88), (3765, 2.89)], False, False),
        ([(steps, steps / 2) for steps in range(0, 60, 5)], True, False),
        ([(steps, steps / 2000) for steps in range(0, 3000, 200)], True, False),
        ([(steps, min(steps, 50)) for steps in range(0, 200, 10)], False, True),
        ([(0, 0), (1, 30)], False, True),
    ],
)  # fmt: skip
def test_a_leak_needs_enough_steps_or_plain_growth(points, leaks, too_few):
    growth = growth_of(curve(points))
    assert (growth["leaks"], growth["too_few_steps"]) == (leaks, too_few)


def test_a_slow_env_has_too_few_steps_to_tell(vecenv, tmp_path):
    (tmp_path / "slow.yaml").write_text(
        "factory: vecenv.testing:FaultyEnv\nenv_kwargs: {step_time: 0.004, leak: 10KB}"
    )
    shown = vecenv("stress", "slow.yaml", "--num-envs", 1, "--seconds", 1).stdout
    assert "too few to tell" in shown
    assert "Try --seconds" in shown
    assert "soft_limit" not in shown
