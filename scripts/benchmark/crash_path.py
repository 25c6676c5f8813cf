"""How much of vecenv the trainer runs for one killed worker, beyond what plain steps run."""

import json
import os
import subprocess
import sys

from scripts.benchmark.measuring import report
from scripts.benchmark.releases import RELEASE, ROOT, checkout

_COUNT = """
import _thread, json, logging, os, sys, time
import vecenv
logging.disable()
home, seen = os.path.dirname(vecenv.__file__) + os.sep, set()

def note(frame, event, _):
    code = frame.f_code
    if event == "call" and code.co_filename.startswith(home) and not code.co_name.startswith("<"):
        seen.add((code.co_filename[len(home):], code.co_qualname))

def functions_of(work):
    seen.clear()
    work()
    return set(seen)

def step():
    return envs.step([0, 0])[4]["crashed"][0]

def run_for_a_while():
    deadline = time.monotonic() + 2
    while time.monotonic() < deadline:
        step()

def crash():
    os.kill(pid, 9)
    assert step() == (sys.argv[1] != "a replay")
    assert not step()

start = _thread.start_new_thread
_thread.start_new_thread = lambda function, args: start(lambda: (sys.setprofile(note), function(*args)), ())
restart = vecenv.RestartPolicy(replay=False) if sys.argv[1] == "replay=False" else None
with vecenv.make("CartPole-v1", 2, seed=0, restart=restart) as envs:
    envs.reset()
    pid = envs.workers[0].pid
    sys.setprofile(note)
    healthy = functions_of(run_for_a_while)
    one_step = min((functions_of(step) for _ in range(100)), key=len)
    crashed = functions_of(crash)
    sys.setprofile(None)
    print(json.dumps({"one step": sorted(crashed - one_step), "a healthy run": sorted(crashed - healthy)}))
"""


def functions_of_a_crash(folder, name):
    """Each as its file and its name, from `sys.setprofile` in both of the trainer's threads.

    They are given beyond the shortest step, and beyond two seconds of steps, with their episodes' ends and pings.
    """
    variables = {**os.environ, "PYTHONPATH": str(folder)}
    command = [sys.executable, "-c", _COUNT, name]
    return json.loads(subprocess.check_output(command, cwd=folder, env=variables))


def crash_path():
    with checkout() as released:
        for name, folder in ((RELEASE, released), ("replay=False", ROOT), ("a replay", ROOT)):
            for beyond, functions in functions_of_a_crash(folder, name).items():
                files = {file for file, _ in functions}
                report(
                    f"A killed worker beyond {beyond}, with {name}", f"{len(functions)} in {len(files)} files"
                )
