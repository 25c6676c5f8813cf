"""Pictures of the reports of `stress`, `bench` and `report`."""

from __future__ import annotations

import importlib.util
import math
from pathlib import Path
from typing import Any

from vecenv.cli.screen import Report

_MIB = 1 << 20
_OURS, _OTHERS = "#1f6fb2", "#a9b1b8"
_MOST_RUNS, _MOST_NAMED_WORKERS = 8, 5
_EVENT_COLORS = {
    "exception": "tab:orange",
    "exit": "tab:red",
    "simulator_exit": "tab:brown",
    "timeout": "tab:purple",
    "memory": "tab:pink",
    "recycle": "tab:green",
}


def check(path: Path | None) -> None:
    """Before minutes of measuring, not after."""
    if path is None:
        return
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError(
            "--plot needs matplotlib: run `pip install matplotlib`, or install vecenv's extra `plot`"
        )
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise ValueError(f"--plot needs a .png, .svg or .pdf file in a folder that exists, not {str(path)!r}")


def panels(count: int, width: float, height: float, rows: int = 1, **options: Any) -> tuple[Any, list[Any]]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width, height), dpi=110, layout="constrained")
    axes = list(figure.subplots(rows, count, squeeze=False, **options).flat)
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def stress(report: Report, path: Path) -> None:
    figure, (leak, memory, speed) = panels(3, 12, 3.6)
    figure.suptitle(report["env"], parse_math=False)
    samples, sizes = report["samples"], report["sizes"]
    counts = [size["num_envs"] for size in sizes]
    leak.plot([s["steps"] for s in samples], [s["memory"] / _MIB for s in samples], ".-", color=_OURS)
    leak.set(title="One env, over time", xlabel="steps", ylabel="MiB")
    memory.plot(counts, [size["memory"] / _MIB for size in sizes], "o-", color=_OURS, label="after reset")
    memory.axhline(report["budget"] / _MIB, color=_OTHERS, linestyle="--", label="budget")
    memory.set(title="Memory", xlabel="envs", ylabel="MiB", xticks=counts)
    memory.legend(frameon=False)
    speed.plot(counts, [size["steps_per_second"] for size in sizes], "o-", color=_OURS)
    speed.set(title="Throughput", xlabel="envs", ylabel="steps a second", xticks=counts)
    for panel in (leak, memory, speed):
        panel.set_ylim(bottom=0)
    figure.savefig(path)


def bench(reports: list[Report], path: Path) -> None:
    names = list(dict.fromkeys(result["name"] for report in reports for result in report["results"][1:]))
    figure, axes = panels(len(reports), 3.5 + 2.5 * len(reports), 1.2 + 0.35 * len(names), sharey=True)
    for panel, report in zip(axes, reports):
        limit, *results = report["results"]
        for result in results:
            shares = [rate / most for rate, most in zip(result["rates"], limit["rates"])]
            row, ours = names.index(result["name"]), result["name"] == "vecenv" or "num_workers" in result
            panel.barh(row, result["share"], color=_OURS if ours else _OTHERS)
            panel.plot([min(shares), max(shares)], [row, row], color="black", linewidth=1)
            panel.annotate(f" {result['share']:.2f}", (max(shares), row), va="center", fontsize=9)
        panel.set_title(
            f"{report['env'].rpartition(':')[2]} x{report['num_envs']}", parse_math=False, fontsize=11
        )
        panel.set(xlabel="share of the limit", xlim=(0, max(1.0, 1.15 * panel.get_xlim()[1])))
    axes[0].set_yticks(range(len(names)), names)
    axes[0].invert_yaxis()
    figure.savefig(path)


def runs(titled: list[tuple[str, Report]], path: Path) -> None:
    """A row for each of the latest runs."""
    shown = titled[-_MOST_RUNS:]
    rows = max(1, len(shown))
    figure, axes = panels(2, 13, 0.3 + 3.2 * rows, rows)
    if len(shown) < len(titled):
        figure.suptitle(f"The latest {len(shown)} of {len(titled)} runs")
    for (title, run), memory, speed in zip(shown, axes[::2], axes[1::2]):
        memory.set_title(title[:100], parse_math=False, loc="left", fontsize=11)
        _draw_run(run, memory, speed)
    figure.savefig(path)


def _draw_run(run: Report, memory: Any, speed: Any) -> None:
    units = [("hours", 3600), ("minutes", 60), ("seconds", 1)]
    unit, scale = next((entry for entry in units if run["seconds"] >= 3 * entry[1]), units[-1])
    samples = run["samples"]
    times = [(sample["time"] - run["began"]) / scale for sample in samples]
    span = max(run["seconds"] / scale, 0.1)
    _draw_memory(run, times, memory)
    rates = [math.nan if one["steps_per_second"] is None else one["steps_per_second"] for one in samples]
    speed.plot(times, rates, color=_OURS, drawstyle="steps-pre")
    moments: dict[str, list[float]] = {}
    for group in run["failures"] + run["recycles"]:
        moments.setdefault(group["kind"], []).extend(
            (e["time"] - run["began"]) / scale for e in group["events"]
        )
    for panel, label in ((memory, "MiB"), (speed, "steps a second")):
        for kind, own in moments.items():
            # Recyclings can be many, so they get short marks.
            height, known = 0.05 if kind == "recycle" else 1, kind in _EVENT_COLORS or kind == "lost"
            name = f"{kind if known else 'other'} ({len(own):,})" if panel is speed else None
            style = {"colors": _EVENT_COLORS.get(kind, "black"), "linewidth": 0.8, "alpha": 0.7, "zorder": 0}
            panel.vlines(own, 0, height, transform=panel.get_xaxis_transform(), label=name, **style)
        panel.set(xlabel=unit, ylabel=label, xlim=(-0.02 * span, 1.02 * span), ylim=(0, None))
        if panel.get_legend_handles_labels()[1]:
            panel.legend(frameon=False, fontsize=9, loc="upper left", bbox_to_anchor=(1, 1))


def _draw_memory(run: Report, times: list[float], panel: Any) -> None:
    """Each worker's, with names for those that grew most. With no workers, the trainer's."""
    samples = run["samples"]
    style = ".-" if len(samples) < 20 else "-"
    if samples and not run["workers"]:
        panel.plot(
            times, [one["trainer_memory"] / _MIB for one in samples], style, color=_OURS, label="trainer"
        )
    for place, worker in enumerate(sorted(run["workers"], key=lambda worker: -worker["growth"])):
        index = worker["index"]
        sizes = [sum(sample["memory"][index : index + 1]) / _MIB or math.nan for sample in samples]
        if worker["grew"] and place < _MOST_NAMED_WORKERS:
            panel.plot(times, sizes, style, label=f"worker {index}", zorder=3)
        else:
            panel.plot(times, sizes, style, color=_OTHERS, linewidth=1)
