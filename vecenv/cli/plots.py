"""Pictures of the reports of `stress` and `bench`."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import Any

from vecenv.cli.screen import Report

_MIB = 1 << 20
_OURS, _OTHERS = "#1f6fb2", "#a9b1b8"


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


def panels(count: int, width: float, height: float, **options: Any) -> tuple[Any, list[Any]]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width, height), dpi=110, layout="constrained")
    axes = list(figure.subplots(1, count, squeeze=False, **options)[0])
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
