"""The real ML-Agents trainer on a stand-in player. Its own manager listens everywhere, so all runs with no route out."""

import json
import re
import shlex
import sys

import pytest

from scripts.ray_sandbox import isolated
from tests.support import linux_only, python_env, run, side_packages

pytestmark = linux_only
CONFIG = """
default_settings:
  trainer_type: ppo
  max_steps: {steps}
  summary_freq: 500
  hyperparameters: {{batch_size: 64, buffer_size: 256, learning_rate: 0.003, learning_rate_schedule: constant}}
  network_settings: {{hidden_units: 16, num_layers: 1, goal_conditioning_type: none}}
  reward_signals: {{extrinsic: {{gamma: 0.5}}}}
behaviors:
  Picker: {{}}
  Late: {{max_steps: 50}}
environment_parameters:
  level:
    curriculum:
      - name: first
        value: 0.25
        completion_criteria: {{measure: reward, behavior: Picker, threshold: 3, min_lesson_length: 20}}
      - name: second
        value: {{sampler_type: uniform, sampler_parameters: {{min_value: 0.4, max_value: 0.5}}}}
"""
# It kills the first player once the trainer has logged something, and then prints the stats by name.
LEARN = """
import glob, json, os, subprocess, sys, time
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
trainer = subprocess.Popen([sys.executable, "-m", "vecenv", "mlagents-learn", *sys.argv[1:]], stdout=subprocess.PIPE)
for line in trainer.stdout:
    print(line.decode(), end="")
    if b"Step: 500." in line:
        os.kill(int(open("player-5005.pid").read()), 9)
logged = EventAccumulator("results/ppo/Picker").Reload()
print(json.dumps({tag: [one.value for one in logged.Scalars(tag)] for tag in logged.Tags()["scalars"]}))
sys.exit(trainer.wait())
"""


@pytest.fixture
def python(tmp_path):
    build = tmp_path / "Game.x86_64"
    build.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m tests.compat.unity_game "$@"\n')
    build.chmod(0o755)
    prefix = isolated(["sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable])
    if prefix is None:
        pytest.skip("needs a network namespace")
    env = python_env(
        side_packages("mlagents-trainer"), side_packages("unity"), PYTHONUNBUFFERED="1", OMP_NUM_THREADS="1"
    )
    return lambda *arguments, **options: run(*prefix, *arguments, env=env, cwd=tmp_path, **options)


@pytest.mark.parametrize("program", ["same_steps", "through_a_kill"])
@pytest.mark.all_combinations
def test_the_manager(python, program):
    assert "Traceback" not in python("-m", "tests.compat.mlagents_programs", program, "Game").stdout


def test_mlagents_learn_trains_through_a_kill_and_resumes(python, tmp_path):
    def learn(steps, *arguments):
        (tmp_path / "config.yaml").write_text(CONFIG.format(steps=steps))
        output = python(
            "-c", LEARN, "config.yaml", "--env=Game", "--num-envs", 2, "--seed=1", *arguments
        ).stdout
        return output, json.loads(output.splitlines()[-1])

    output, stats = learn(3000)
    assert stats["Environment/Cumulative Reward"][0] < 2.5
    assert stats["Environment/Cumulative Reward"][-1] > 4
    assert "Parameter 'level' is in lesson 'second'" in output
    assert (stats["level"][0], stats["level"][-1]) == (0.25, 0.5)
    assert stats["steps"][0] > 100, "it is a sum"
    results = tmp_path / "results" / "ppo"
    assert (results / "Late.onnx").exists()
    events = (results / "run_logs" / "vecenv" / "events.jsonl").read_text()
    assert "simulator" in events

    output, stats = learn(3500, "--resume")
    assert re.search(r"Resuming training from step 3\d{3}", output)
    assert stats["Environment/Cumulative Reward"][-1] > 4
    assert stats["level"][-1] == 0.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--env=Missing"], "no Unity build at 'Missing'"),
        (["--env=Game", "--env-args", "--broken"], "code 3"),
    ],
)
def test_a_player_that_cannot_start_is_named_and_not_waited_for(python, arguments, message):
    result = python("-m", "vecenv", "mlagents-learn", "--timeout-wait=3600", *arguments, code=1)
    assert message in result.stderr
    assert "nv 0" in result.stderr
