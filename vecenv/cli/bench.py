"""`vecenv bench`: contenders measured side by side, in interleaved rounds."""

from __future__ import annotations

import contextlib
import functools
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import psutil

from vecenv.cli import contenders, screen
from vecenv.cli.contenders import Meter
from vecenv.cli.target import Target
from vecenv.system.trees import system

LIMIT, ROLLOUT = "limit", "vecenv, rollout"
# A round is dropped if the host took more than this share of the processors during any measurement.
_STOLEN = 0.05


def stolen_seconds() -> float:
    return getattr(psutil.cpu_times(), "steal", 0.0) / (psutil.cpu_count() or 1)


def interleave(
    meters: Mapping[str, Meter], rounds: int, seconds: float, stolen: Callable[[], float] = stolen_seconds
) -> tuple[dict[str, list[float]], int]:
    """Each meter's rate in each round, and how many rounds were dropped."""
    names = list(meters)
    clean: list[dict[str, float]] = []
    noisy: list[dict[str, float]] = []
    for attempt in range(3 * rounds):
        rates, worst = {}, 0.0
        # The order rotates, so that nobody always follows the same neighbour.
        for name in names[attempt % len(names) :] + names[: attempt % len(names)]:
            began, before = time.perf_counter(), stolen()
            rates[name] = meters[name](seconds)
            worst = max(worst, (stolen() - before) / (time.perf_counter() - began))
        (clean if worst <= _STOLEN else noisy).append(rates)
        if len(clean) == rounds:
            break
    if not clean:
        screen.note(
            "The host took processor time in every round, so none was dropped: distrust these figures."
        )
    return {name: [rates[name] for rates in clean or noisy] for name in names}, len(noisy) if clean else 0


def bench(target: Target, rounds: int, seconds: float, peers: str, tune: bool) -> screen.Report:
    count, cores = target.count(default=4 * system.usable_cores()), system.usable_cores()
    limit = functools.partial(contenders.limit, target, count)
    settings = _settings_to_try(count, cores, target.batched) if tune else {}
    skipped = {}
    with contextlib.ExitStack() as stack:
        others = contenders.peers(target, count, "none" if tune else peers)
        if tune:  # it has too many pools to keep alive at once
            field = {
                name: functools.partial(contenders.ours, target, count, **s) for name, s in settings.items()
            }
            meters = {name: contenders.afresh(one) for name, one in {LIMIT: limit, **field}.items()}
        else:
            meters = {LIMIT: stack.enter_context(limit())}
            envs = stack.enter_context(target.make(**target.sized(count)))
            meters["vecenv"] = contenders.stepping(envs)
            others = {
                ROLLOUT: functools.partial(contenders.rollouts, envs),
                **({} if target.multi_agent else others),
            }
        for name, contender in others.items():
            screen.note(f"Starting {name}")
            try:
                meter = stack.enter_context(contender())
                meter(0.01)
                meters[name] = meter
            except Exception as error:
                skipped[name] = f"{type(error).__name__}: {error}"[:200]
        rates, dropped = interleave(meters, rounds, seconds)
    results = [{**_summary(name, rates), **settings.get(name, {})} for name in rates if name != ROLLOUT]
    report = {
        "env": target.title,
        "num_envs": count,
        "machine": {"cores": cores, "platform": platform.platform(), "python": platform.python_version()},
        "rounds": len(rates[LIMIT]),
        "dropped_rounds": dropped,
        "results": results,
        "rollout": _summary(ROLLOUT, rates) if ROLLOUT in rates else None,
        "skipped": skipped,
    }
    if tune:
        report["best"] = settings[max(results[1:], key=lambda result: result["steps_per_second"])["name"]]
    return report


def _settings_to_try(count: int, cores: int, batched: bool) -> dict[str, dict[str, int]]:
    counts = sorted({min(count, n) for n in (1, cores // 2 or 1, cores, 2 * cores, 4 * cores, 16 * cores)})
    return {
        f"{workers} workers, batches of {count // parts}": {
            "num_workers": workers,
            "batch_size": count // parts,
        }
        for workers in counts
        for parts in (1, 2, 4)
        if parts <= workers and (parts == 1 or not batched or count % workers == workers % parts == 0)
    }


def _summary(name: str, rates: dict[str, list[float]]) -> dict[str, Any]:
    own = rates[name]
    share = statistics.median(rate / limit for rate, limit in zip(own, rates[LIMIT]))
    return {"name": name, "steps_per_second": statistics.median(own), "share": share, "rates": own}


def show(report: screen.Report) -> None:
    rows = [
        (
            r["name"],
            f"{r['steps_per_second']:,.0f}",
            f"{min(r['rates']):,.0f} to {max(r['rates']):,.0f}",
            f"{r['share']:.2f}",
        )
        for r in filter(None, [*report["results"][:2], report["rollout"], *report["results"][2:]])
    ]
    title = f"{report['env']} x{report['num_envs']}: medians of {report['rounds']} rounds"
    screen.say(screen.table(title, ["", "Steps a second", "Spread", "Share of the limit"], rows))
    screen.say("The limit is one plain step loop on each core, side by side.")
    if report["dropped_rounds"]:
        screen.say(
            f"{report['dropped_rounds']} more rounds were dropped, since the host took processor time."
        )
    for name, reason in report["skipped"].items():
        screen.say(f"Skipped {name}: {reason}")
    if best := report.get("best"):
        screen.say(f"Best: num_workers={best['num_workers']}, with recv(batch_size={best['batch_size']})")
