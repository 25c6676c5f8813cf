"""How much of vecenv the trainer runs for one killed worker, beyond what a plain step runs."""

import collections
import json
import os
import subprocess
import sys

from scripts.benchmark.measuring import report
from scripts.benchmark.releases import RELEASE, ROOT, checkout

_COUNT = """
import _thread, json, logging, os, sys, time
import psutil, vecenv
logging.disable()
home, seen = os.path.dirname(vecenv.__file__) + os.sep, set()

def note(frame, event, _):
    code = frame.f_code
    if event == "call" and code.co_filename.startswith(home) and not code.co_name.startswith("<"):
        seen.add((code.co_filename[len(home):], code.co_qualname))

start = _thread.start_new_thread
_thread.start_new_thread = lambda function, args: start(lambda: (sys.setprofile(note), function(*args)), ())
with vecenv.make("CartPole-v1", 2, seed=0, env_kwargs={"max_episode_steps": 10**6}) as envs:
    envs.reset()
    pid = envs.workers[0].pid
    time.sleep(0.2)
    seen.clear()
    sys.setprofile(note)
    for _ in range(2):
        envs.step([0, 0]), envs.step([1, 1])
    plain = set(seen)
    os.kill(pid, 9)
    assert envs.step([0, 0])[4]["crashed"][0] and not envs.step([1, 1])[4]["crashed"][0]
    sys.setprofile(None)
    print(json.dumps(sorted(seen - plain)))
"""


def functions_of_a_crash(folder):
    """Each as its file and its name. They are counted with `sys.setprofile`, in both of the trainer's threads."""
    variables = {**os.environ, "PYTHONPATH": str(folder)}
    done = subprocess.run([sys.executable, "-c", _COUNT], cwd=folder, env=variables, check=True, capture_output=True)
    return json.loads(done.stdout)


def crash_path():
    with checkout() as released:
        for name, folder in ((RELEASE, released), ("now", ROOT)):
            functions = functions_of_a_crash(folder)
            files = collections.Counter(file for file, _ in functions)
            report(f"A killed worker, {name}: functions in files", f"{len(functions)} in {len(files)}")
