"""Measuring this checkout and an earlier commit in the same way, each in an interpreter of its own."""

import contextlib
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
RELEASE = "00bc3e7"
_METER = """
import json, sys
from vecenv.cli import contenders, target
env, count, options = json.loads(sys.argv[1])
with contenders.ours(target.load_target(env), count, **options) as meter:
    for line in sys.stdin:
        print(meter(float(line)), flush=True)
"""


@contextlib.contextmanager
def checkout(commit=RELEASE):
    """A folder with that commit's package."""
    archive = subprocess.run(["git", "archive", commit, "vecenv"], cwd=ROOT, check=True, capture_output=True)
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
        yield Path(folder)


@contextlib.contextmanager
def pool_from(folder, env, count, **options):
    """A meter for `step`, with the package in `folder`."""
    command = [sys.executable, "-c", _METER, json.dumps([env, count, options])]
    path = os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, env={**os.environ, "PYTHONPATH": path}, **pipes) as child:

        def meter(seconds):
            print(seconds, file=child.stdin, flush=True)
            return float(child.stdout.readline())

        meter(0.5)
        yield meter
