"""`vecenv stress --chaos`: fault injection, in which workers strike themselves and their envs' simulators."""

from __future__ import annotations

import os
import random
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import psutil

from vecenv.cli import screen
from vecenv.cli.target import Target, random_step
from vecenv.errors import EnvError, VecEnvError
from vecenv.options import MemoryPolicy, RestartPolicy, Timeouts
from vecenv.records import Event
from vecenv.system import trees
from vecenv.system.process import TAG

# The kinds of event that each fault can cause. How a simulator's end shows depends on the env's own code.
_OWN_EVENTS = {
    "kill": {"exit"},
    "freeze": {"timeout"},
    "bloat": {"memory"},
    "kill_simulator": {"simulator_exit", "exception", "exit", "timeout"},
    "freeze_simulator": {"timeout", "exception", "simulator_exit"},
}
_BLOAT = 64 << 20
_NOTICE_TIMEOUT = 60.0
_TRIES = 5
_STEPS_WITHOUT = 50  # an env that takes this many does not need the process that was struck

Act = Callable[[Any], Any]


# What runs in a worker is a closure, so it travels by value: importing this module could pass the step deadline.


def _on_worker(fault: str, delay: float, bloat: int) -> Act:
    """It takes effect a moment later, and so perhaps in the middle of a step."""

    def strike(_: Any) -> bool:
        me, ballast = psutil.Process(), vars(threading.main_thread()).setdefault("ballast", [])
        acts = {"kill": me.kill, "freeze": me.suspend, "bloat": lambda: ballast.append(b"\1" * bloat)}
        threading.Timer(delay, acts[fault]).start()
        return True

    return strike


def _on_simulator(method: str) -> Act:
    """Calls a method of psutil's on the largest process that the env has started. Returns whether there is one."""

    def strike(_: Any) -> bool:
        started = trees.walk(trees.system.children(os.getpid())) + trees.tagged(os.environ[TAG])
        pids = {process.pid for process in started if process.exit_code is None} - {os.getpid()}
        if pids:
            getattr(psutil.Process(max(sorted(pids), key=trees.system.resident)), method)()
        return bool(pids)

    return strike


def inject_faults(target: Target, count: int, budget: int, seconds: float) -> screen.Report:
    screen.note(f"Injecting faults into {count} envs")
    options = {**target.sized(count), "num_workers": count, "device": None}
    with target.make(**options, memory=MemoryPolicy(total_limit=budget)) as envs:
        envs.reset()
        step_time, sizes = _timed(lambda: random_step(envs)), [worker.memory for worker in envs.workers]
        has_simulator = all(envs._ask("run", "a fault", _on_simulator("is_running"), None))
        reset_time = _timed(envs.reset)
    # The worker that takes the ballast must pass its limit, and the pool must still stay under the budget.
    bloat = min(max(_BLOAT, max(sizes) // 2), budget - sum(sizes))
    faults, hard = ["kill", "freeze"], None
    if bloat >= _BLOAT // 2:
        faults.append("bloat")
        hard = max(sizes) + bloat // 2
    timeouts = target.arguments.get("timeouts") or Timeouts()
    deadline = max(1.0, 20 * step_time)
    if has_simulator:
        faults += ["kill_simulator", "freeze_simulator"]
        deadline = max(deadline, 2 * (timeouts.dead_simulator or 0))  # so that a death is seen as one
    options["memory"] = MemoryPolicy(hard_limit=hard, total_limit=None if hard else budget)
    options["timeouts"] = replace(timeouts, step=deadline, reset=deadline + 5 * reset_time)
    restart = target.arguments.get("restart") or RestartPolicy()
    options["restart"] = replace(restart, max_restarts=1_000_000, max_in_a_row=10, recycle_episodes=None)
    with target.make(**options) as envs:
        envs.reset()
        injector = Injector(envs, random.Random(target.arguments.get("seed")), bloat, deadline)
        injector.run(faults, seconds)
        return {
            "num_envs": count,
            "faults": {fault: events.total() for fault, events in injector.outcomes.items()},
            "outcomes": injector.outcomes,
            "unnoticed": injector.unnoticed,
            "events": Counter(event.kind for event in envs.events),
            "crash_rows": injector.crash_rows,
            "steps": envs.stats()["steps"],
        }


def _timed(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


class Injector:
    """One fault at a time. It counts only once its own event has come, and its env has stepped again."""

    def __init__(self, envs: Any, rng: random.Random, bloat: int, deadline: float) -> None:
        self.outcomes: dict[str, Counter[str]] = {}  # the kinds of event, by fault
        self.unnoticed: list[str] = []  # faults in a process that the env went on without
        self.crash_rows = 0
        self._envs, self._rng, self._bloat, self._deadline = envs, rng, bloat, deadline

    def run(self, faults: list[str], seconds: float) -> None:
        began = time.monotonic()
        while not self.outcomes or time.monotonic() < began + seconds:
            for fault in self._rng.sample(faults, len(faults)):
                if fault not in self.unnoticed:
                    self._inject(fault)

    def _inject(self, fault: str) -> None:
        for _ in range(_TRIES):
            victim, since = self._rng.randrange(self._envs.num_envs), time.time()
            struck_at, obstacle = self._strike(fault, victim)
            event = self._await_event(fault, victim, since) if struck_at else None
            for _ in range(3):
                self._step()
            if struck_at and event is None:
                self.unnoticed.append(fault)
                self._envs._ask("run", "a fault", _on_simulator("resume"), [victim])
                return
            if struck_at and event and event.time >= struck_at and event.kind in _OWN_EVENTS[fault]:
                self.outcomes.setdefault(fault, Counter())[event.kind] += 1
                return
            obstacle = event.message if event else obstacle
            screen.note(f"The fault {fault} is not counted, since something else came first: {obstacle}")
        raise VecEnvError(
            f"the fault {fault} did not strike in {_TRIES} tries. The last met this: {obstacle}"
        )

    def _strike(self, fault: str, victim: int) -> tuple[float | None, str]:
        """When it takes effect at the earliest, or else why it does not."""
        if fault.endswith("_simulator"):
            delay, strike = 0.0, _on_simulator("kill" if fault == "kill_simulator" else "suspend")
        else:
            delay = self._rng.uniform(0.02, 0.1)
            strike = _on_worker(fault, delay, self._bloat)
        earliest = time.time() + delay
        try:
            (found,) = self._envs._ask("run", "a fault", strike, [victim])
        except EnvError as error:
            return None, str(error).partition("\n")[0]
        return (earliest, "") if found else (None, "the env had no simulator")

    def _await_event(self, fault: str, victim: int, since: float) -> Event | None:
        """The victim's first. `None` if its env does not need the process that was struck."""
        began, steps = time.monotonic(), 0
        while True:
            for event in self._envs.events:
                if event.time >= since and victim in event.env_ids:
                    return event
            waited = time.monotonic() - began
            if fault.endswith("_simulator") and steps >= _STEPS_WITHOUT and waited > self._deadline:
                return None
            if not fault.endswith("_simulator") and waited > self._deadline + _NOTICE_TIMEOUT:
                raise VecEnvError(f"the fault {fault} in env {victim} was not noticed within {waited:.0f} s")
            self._step()
            steps += 1

    def _step(self) -> None:
        result = random_step(self._envs)
        crashed = result[4].get("crashed", ()) if isinstance(result, tuple) else result.crashed
        self.crash_rows += int(sum(crashed))


def describe(chaos: screen.Report) -> str:
    lines = [f"Chaos: the pool survived every fault, and {chaos['crash_rows']} episodes were truncated."]
    for fault in filter(chaos["outcomes"].__contains__, _OWN_EVENTS):
        events = ", ".join(f"{count} {kind}" for kind, count in chaos["outcomes"][fault].items())
        lines.append(f"  {chaos['faults'][fault]} x {fault}, seen as {events}")
    lines += [f"  {fault} caused no event: the env went on by itself" for fault in chaos["unnoticed"]]
    return "\n".join(lines)
