"""`vecenv stress`: how many envs fit, and do they leak?"""

from __future__ import annotations

import math
import time
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from vecenv.cli import screen
from vecenv.cli.chaos import describe, inject_faults
from vecenv.cli.target import Target, random_step
from vecenv.errors import InsufficientMemoryError
from vecenv.factory import make
from vecenv.options import MemoryPolicy, RestartPolicy
from vecenv.settings import descriptor_room
from vecenv.sizes import format_size, parse_size
from vecenv.system.trees import system
from vecenv.testing import FaultyEnv

_MIB = 1 << 20
_SAMPLES = 20
_SLOW_START = 2.0  # seconds, from which a spare is worth its memory
# Less growth than this over a measurement is the allocator settling.
_NOISE = _MIB // 4
# In fewer steps a simulator may still be filling its caches, so only this much growth shows a leak.
_ENOUGH_STEPS, _PLAIN_LEAK = 1000, 8 * _MIB


class Measurement(NamedTuple):
    """One look at a pool's memory."""

    seconds: float
    steps: int
    episodes: int
    memory: int


def stress(target: Target, budget_text: str | None, seconds: float, chaos: bool) -> screen.Report:
    budget = _budget(budget_text, target.arguments.get("memory") or MemoryPolicy())
    most = min(target.count(default=max(16, 4 * system.usable_cores())), descriptor_room() or 1 << 16)
    # Recycling would hide a leak.
    restart = replace(target.arguments.get("restart") or RestartPolicy(), recycle_episodes=None, spares=0)
    options = {"device": None, "memory": MemoryPolicy(total_limit=budget), "restart": restart}
    sizes: list[dict[str, Any]] = []
    samples: list[Measurement] = []
    count, fits, start_seconds = 1, most, 0.0
    while True:
        screen.note(f"Measuring {count} envs")
        try:
            workers = {} if target.batched else {"num_workers": count}
            began = time.perf_counter()
            with target.make(**target.sized(count), **workers, **options) as envs:
                envs.reset()
                start_seconds = start_seconds or time.perf_counter() - began - _time_to_launch(options)
                measured = _measure(envs, budget, seconds)
        except InsufficientMemoryError as error:
            if not sizes:
                raise
            fits = max(error.fits, sizes[-1]["num_envs"])
            break
        samples = samples or measured
        first, last = measured[0], measured[-1]
        rate = last.steps / last.seconds if last.seconds else 0.0
        sizes.append(
            {"num_envs": count, "memory": first.memory, "peak_memory": last.memory, "steps_per_second": rate}
        )
        each = _marginal(sizes)
        fits = count + max(0, int((budget - first.memory) // each))
        if count >= min(most, fits):
            break
        count = min(2 * count, most, fits)
    each, growth = _marginal(sizes), growth_of(samples)
    slow_start = start_seconds >= _SLOW_START and not target.batched
    recommended = recommend(sizes, each, growth, budget, spare=slow_start)
    if target.batched:  # it cannot be recycled, and a hard limit for one env would not hold a worker's
        recommended["memory"] = {"total_limit": recommended["memory"]["total_limit"]}
    report = {
        "env": target.title,
        "budget": budget,
        "memory_per_env": each,
        "start_seconds": max(0.0, start_seconds),
        "fits": fits,
        **growth,
        "seconds_until_limit": _time_left(sizes, recommended["num_envs"], growth["growth_per_step"], budget),
        "sizes": sizes,
        "samples": [sample._asdict() for sample in samples],
        "recommended": recommended,
    }
    if chaos:
        report["chaos"] = inject_faults(
            target, min(max(2, recommended["num_envs"]), fits, most), budget, seconds
        )
    return report


def _time_to_launch(options: dict[str, Any]) -> float:
    """The part of a start that is the supervisor's, and that a restart does not repeat."""
    began = time.perf_counter()
    with make(FaultyEnv, **options):
        return time.perf_counter() - began


def _budget(text: str | None, policy: MemoryPolicy) -> int:
    total, available = system.memory()
    asked = text if text is not None else policy.total_limit
    budget, most = available // 2 if asked is None else parse_size(asked, total), int(available * 0.8)
    if budget <= 0:
        raise ValueError("--budget must be more than zero")
    if budget > most:
        screen.note(f"Only {format_size(available)} is available, so the budget is {format_size(most)}.")
    return min(budget, most)


def _measure(envs: Any, budget: int, seconds: float) -> list[Measurement]:
    """Step and sample, in stretches short enough that a leak cannot carry the pool past the budget."""

    def sample(elapsed: float) -> Measurement:
        stats = envs.stats()
        return Measurement(
            elapsed, stats["steps"], stats["episodes"], sum(worker.memory for worker in envs.workers)
        )

    samples, stretch = [sample(0.0)], 1
    if samples[0].memory > budget:
        raise InsufficientMemoryError(
            f"{envs.num_envs} envs take {format_size(samples[0].memory)}, above the budget of {format_size(budget)}",
            envs.num_envs * budget // samples[0].memory,
        )
    while stretch and (samples[-1].seconds < seconds or len(samples) < 6):
        began = time.perf_counter()
        for _ in range(stretch):
            random_step(envs)
        took = time.perf_counter() - began
        samples.append(sample(samples[-1].seconds + took))
        rounds = samples[-1].steps / envs.num_envs
        growth = max((samples[-1].memory - samples[0].memory) / rounds, 1.0)
        safe = (0.9 * budget - samples[-1].memory) / growth / 2
        stretch = max(0, int(min(2 * stretch, safe, max(1, stretch * seconds / _SAMPLES / took))))
    return samples


def _marginal(sizes: list[dict[str, Any]]) -> int:
    """What one more env costs. The first also pays for libraries that all share."""
    first, last = sizes[0], sizes[-1]
    mean = last["memory"] / last["num_envs"]
    if first is last:
        return int(mean)
    return int(max((last["memory"] - first["memory"]) / (last["num_envs"] - 1), mean / 2))


def growth_of(samples: list[Measurement]) -> dict[str, Any]:
    """The slope of memory after the warm-up. It is a leak only if it goes on into the last third."""
    last = samples[-1]
    steady = [sample for sample in samples if sample.steps >= last.steps / 4]
    earlier = [sample for sample in samples if sample.steps <= last.steps * 2 / 3]
    peak = max(sample.memory for sample in earlier if sample in steady or sample is earlier[-1])
    few, slope = last.steps < _ENOUGH_STEPS, 0.0
    least = _PLAIN_LEAK if few else _NOISE
    if len(steady) > 1 and last.memory - steady[0].memory > least and last.memory - peak > least / 4:
        slope = max(0.0, float(np.polyfit([s.steps for s in steady], [s.memory for s in steady], 1)[0]))
    # Over whole episodes, which the last, unfinished one would distort.
    ends = [b.steps for a, b in zip(samples, samples[1:]) if b.episodes > a.episodes]
    per_episode = slope * ends[-1] / last.episodes if ends else None
    return {
        "leaks": slope > 0,
        "too_few_steps": few and not slope,
        "growth_per_step": slope,
        "growth_per_episode": per_episode,
    }


def recommend(
    sizes: list[dict[str, Any]], each: int, growth: dict[str, Any], budget: int, spare: bool = False
) -> dict[str, Any]:
    """The fewest envs that give nearly the best rate and leave each room to grow, with limits to match."""
    episode = growth["growth_per_episode"] or 0.0
    need = each * (1.5 if growth["leaks"] else 1.2) + 2 * episode
    spare = spare and 2 * need <= budget
    roomy = [size for size in sizes if (size["num_envs"] + spare) * need <= budget] or sizes[:1]
    best = max(size["steps_per_second"] for size in roomy)
    chosen = next(size for size in roomy if size["steps_per_second"] >= 0.9 * best)
    policy = {"total_limit": f"{math.ceil(budget / _MIB)}MiB", "per_env": f"{math.ceil(each / _MIB)}MiB"}
    if growth["leaks"]:
        share, fresh = (budget - spare * each) / chosen["num_envs"], chosen["memory"] / chosen["num_envs"]
        soft = max(fresh, min(fresh + 0.7 * (share - fresh), share - 1.5 * episode))
        policy = {
            "soft_limit": f"{int(soft / _MIB)}MiB",
            "hard_limit": f"{math.ceil(share / _MIB)}MiB",
            **policy,
        }
    return {"num_envs": chosen["num_envs"], "memory": policy, **({"restart": {"spares": 1}} if spare else {})}


def _time_left(sizes: list[dict[str, Any]], count: int, per_step: float, budget: int) -> float | None:
    size = next(size for size in sizes if size["num_envs"] == count)
    per_second = per_step * size["steps_per_second"]
    return (budget - size["memory"]) / per_second if per_second else None


def show(report: screen.Report) -> None:
    rows = [
        (
            size["num_envs"],
            format_size(size["memory"]),
            format_size(size["peak_memory"]),
            f"{size['steps_per_second']:,.0f}",
        )
        for size in report["sizes"]
    ]
    screen.say(screen.table(report["env"], ["Envs", "After reset", "At the end", "Steps a second"], rows))
    screen.say(
        f"One more env takes {format_size(report['memory_per_env'])}: about {report['fits']} fit in "
        f"{format_size(report['budget'])}."
    )
    count, policy = report["recommended"]["num_envs"], report["recommended"]["memory"]
    if report["leaks"]:
        episode = report["growth_per_episode"]
        screen.say(
            f"It leaks {format_size(report['growth_per_step'])} a step"
            + ("" if episode is None else f" ({format_size(episode)} an episode)")
            + f": without recycling, {count} envs reach the budget in {report['seconds_until_limit']:,.1f} s."
        )
    elif report["too_few_steps"]:
        last = report["samples"][-1]
        seconds = math.ceil(2 * _ENOUGH_STEPS * last["seconds"] / max(1, last["steps"]))
        screen.say(f"{last['steps']:,} steps are too few to tell whether it leaks. Try --seconds {seconds}.")
    else:
        screen.say(f"No leak showed in {report['samples'][-1]['steps']:,} steps.")
    limits = ", ".join(f'{name}="{size}"' for name, size in policy.items())
    advice = f"Recommended: num_envs={count}, memory=vecenv.MemoryPolicy({limits})"
    if "restart" in report["recommended"]:
        screen.say(f"An env takes {report['start_seconds']:.1f} s to start, which every restart would cost.")
        advice += ", restart=vecenv.RestartPolicy(spares=1)"
    screen.say(advice)
    if "chaos" in report:
        screen.say(describe(report["chaos"]))
