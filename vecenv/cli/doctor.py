"""`vecenv doctor`: what would break a long run, found before it starts.

This module imports nothing that could be broken. Heavy packages are tried in a child process.
"""

from __future__ import annotations

import importlib.metadata
import json
import re
import subprocess
import sys
from collections.abc import Iterator

from vecenv.cli import screen
from vecenv.cli.findings import Finding, judge
from vecenv.sizes import format_size

# The oldest version that is supported, and the first major version that has not been tried.
_RANGES = {
    "numpy": ("1.23.5", 3), "gymnasium": ("1.1", 2), "torch": ("2.1", 3),
    "cloudpickle": ("2.2", 4), "psutil": ("5.9", 8), "pyzmq": ("25", 28),
}  # fmt: skip
_POOL_PROBE = """
import vecenv
try:
    vecenv.make("CartPole-v1", 2, device=None).reset()
except vecenv.VecEnvError as error:
    sys.exit(str(error).splitlines()[0])
"""
_TORCH_PROBE = """
import json
from vecenv.vector.tensors import exchange_problem
problem, devices = exchange_problem(), ["cpu"]
if problem is None:
    import torch
    devices += [f"cuda:{i} ({torch.cuda.get_device_name(i)})" for i in range(torch.cuda.device_count())]
    devices += ["mps"] * torch.backends.mps.is_available()
print(json.dumps([problem, devices]))
"""


def examine(target: str | None) -> screen.Report:
    findings = [*_versions(), _engine()]
    works = findings[-1].status == "ok"
    findings += [*_torch(), *_smac(), *(_machine() if works else ())]
    if target is not None and works:
        from vecenv.cli.env_checks import check_env

        findings += check_env(target)
    ok = all(finding.status != "error" for finding in findings)
    return {"ok": ok, "findings": [finding._asdict() for finding in findings]}


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version.partition("+")[0])[:3]))


def _versions() -> Iterator[Finding]:
    yield Finding("python", "ok", sys.version.split()[0])
    for name, (oldest, untried) in _RANGES.items():
        install = f"Run: pip install '{name}>={oldest},<{untried}'"
        try:
            version = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            yield Finding(name, "error", "not installed", install)
            continue
        if _numbers(version) < _numbers(oldest):
            yield Finding(name, "error", f"{version} is older than {oldest}", install)
        else:
            yield judge(name, version, f"This version is untried. {install}", _numbers(version)[0] >= untried)


def _probe(program: str) -> tuple[bool, str]:
    """Whether it ran, and its last line."""
    command = [sys.executable, "-c", f"import sys; sys.path[:] = {sys.path!r}\n{program}"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=180)
    except subprocess.TimeoutExpired:
        return False, "it did not finish within 3 minutes"
    lines = (result.stderr if result.returncode else result.stdout).strip().splitlines()
    return result.returncode == 0, lines[-1] if lines else f"Python ended with status {result.returncode}"


def _engine() -> Finding:
    ran, line = _probe(_POOL_PROBE)
    detail = "a pool of two workers starts" if ran else f"a pool does not start: {line}"
    return judge(
        "workers",
        detail,
        "Mend the errors above, or install vecenv in a new virtual environment.",
        not ran,
        "error",
    )


def _torch() -> Iterator[Finding]:
    ran, line = _probe(_TORCH_PROBE)
    problem, devices = json.loads(line) if ran else (line, [])
    remedy = "Install torch and NumPy again, in one pip command, so that their versions match."
    yield judge("tensors", problem or "torch and NumPy exchange arrays", remedy, problem, "error")
    if not problem:
        yield Finding("devices", "ok", ", ".join(devices))


def _smac() -> Iterator[Finding]:
    try:
        about = importlib.metadata.metadata("smac")
    except importlib.metadata.PackageNotFoundError:
        return
    unrelated = "starcraft" not in str(about["Summary"]).lower()
    detail = f"smac {about['Version']} is " + (
        "the unrelated hyperparameter optimizer" if unrelated else "StarCraft's"
    )
    yield judge(
        "smac", detail, "For StarCraft, uninstall it and install SMAC from its git repository.", unrelated
    )


def _machine() -> Iterator[Finding]:
    import psutil

    from vecenv.settings import descriptor_room
    from vecenv.system import cgroups
    from vecenv.system.ports import is_free
    from vecenv.system.trees import system
    from vecenv.unity import EDITOR_PORT

    cores = system.usable_cores()
    detail = f"{cores} usable, of {psutil.cpu_count()}"
    yield judge(
        "cores", detail, "Give the job more cores: with one, workers only add safety, not speed.", cores < 2
    )
    total, available = system.memory()
    whose = "the container's limit" if total < psutil.virtual_memory().total else "the machine's"
    detail = f"{format_size(available)} available, of {whose} {format_size(total)}"
    remedy = "Free some, or raise the limit. `vecenv stress` finds how many envs fit."
    yield judge("memory", detail, remedy, available < max(1 << 30, total // 10))
    if cgroups.killed_together(cgroups.own("memory")):
        yield Finding(
            "oom group",
            "warning",
            "memory.oom.group is 1: when memory runs out, the kernel kills the trainer along with its workers",
            "Set MemoryPolicy(total_limit=...) well under the container's limit, or have the kubelet run with "
            "singleProcessOOMKill.",
        )
    if (room := descriptor_room()) is not None:
        yield judge(
            "descriptors",
            f"room for {room} workers",
            "Raise the limit: ulimit -n 4096",
            room < max(64, 4 * cores),
        )
    busy = not is_free(EDITOR_PORT)
    detail = f"the Unity Editor's port, {EDITOR_PORT}, is {'in use' if busy else 'free'}"
    yield judge("unity port", detail, "To train in the Editor, end the trainer that holds it.", busy)


def show(report: screen.Report) -> None:
    for finding in report["findings"]:
        screen.say(f"{finding['status']:8}{finding['check']:14}{finding['detail']}")
        if finding["remedy"]:
            screen.say(f"{'':22}{finding['remedy']}")
