"""`vecenv run`."""

from __future__ import annotations

import statistics

from rich.progress import Progress

from vecenv.cli import screen
from vecenv.cli.target import Target, random_step


def run(target: Target, steps: int) -> screen.Report:
    with target.make() as envs:
        envs.reset()
        with Progress(
            console=screen.errors, transient=True, disable=not screen.errors.is_terminal
        ) as progress:
            task = progress.add_task("Stepping", total=steps)
            for taken in range(0, steps, envs.num_envs):
                random_step(envs, steps - taken)
                progress.update(task, completed=taken)
        return {
            "env": target.title,
            "num_envs": envs.num_envs,
            "num_workers": len(envs.workers),
            **envs.stats(),
        }


def show(report: screen.Report) -> None:
    rows = [
        ("Envs", f"{report['num_envs']} in {report['num_workers']} workers"),
        ("Steps", f"{report['steps']:,} in {report['seconds']:.2f} s"),
        ("Steps a second", f"{report['steps_per_second']:,.0f}"),
        ("Episodes", f"{report['episodes']:,}"),
    ]
    if report["recent_returns"]:
        rows.append(
            ("Recent mean return", f"{sum(report['recent_returns']) / len(report['recent_returns']):.4g}")
        )
        rows.append(("Recent mean length", f"{statistics.mean(report['recent_lengths']):.1f}"))
    if report["step_time"]["p50"] is not None:
        rows.append(
            ("Step time", ", ".join(f"{key} {1e3 * t:.3g} ms" for key, t in report["step_time"].items()))
        )
    rows.append(("Restarts", f"{report['restarts']}, and {report['recycles']} recyclings"))
    screen.say(screen.table(report["env"], ["", ""], rows))
