"""`vecenv report`: what happened in each run of a `log_dir`."""

from __future__ import annotations

import textwrap
import time
from pathlib import Path

from vecenv.cli import screen
from vecenv.cli.logs import Logs
from vecenv.cli.run_summary import summarize
from vecenv.data.text import LINE_LIMIT, TRACEBACK_LIMIT, plain_text
from vecenv.pool.recovery.failures import name_envs
from vecenv.sizes import format_size

_MOST_CAUSES, _MOST_EVENTS, _MOST_WORKERS = 10, 5, 8
_ENDINGS = {
    "closed": "It ran for {seconds}, and was closed.",
    "interrupted": "It ran for {seconds}, and was interrupted.",
    "error": "It ran for {seconds}, and ended with an error: {error}",
    "running": "It is still running, after {seconds}. Its pool was last used at {last_heard}.",
    "killed": "It ran for {seconds}, until {last_heard}. Its trainer was killed, or its machine went down.",
    "unknown": "Its logs span {seconds}, until {last_heard}, and do not say how it ended.",
}


def report(folder: Path) -> screen.Report:
    logs = Logs(folder.expanduser())
    return {"log_dir": str(folder), "runs": [summarize(run) for run in logs.runs], "skipped": logs.skipped}


def show(report: screen.Report) -> None:
    paragraphs = ["\n".join(_describe(run)) for run in report["runs"]]
    paragraphs = paragraphs or [f"{report['log_dir']} has no event, and no record of a run."]
    screen.say("\n\n".join(paragraphs + report["skipped"]))


def title(run: screen.Report) -> str:
    if run["run"] is None:
        return "Events without a run id, from an earlier vecenv"
    if run["env"] is None:
        return _line(f"Run {run['run']}")
    rank = "" if run["rank"] is None else f", rank {run['rank']}"
    return _line(f"Run {run['run']}: {run['env']} x{run['num_envs']}{rank}")


def _describe(run: screen.Report) -> list[str]:
    lines = [f"It began at {_clock(run['began'])}{_origin(run)}."]
    seconds, last_heard, error = (
        _duration(run["seconds"]),
        _clock(run["last_heard"]),
        _line(run["error"] or ""),
    )
    lines.append(_ENDINGS[run["ending"]].format(seconds=seconds, last_heard=last_heard, error=error))
    if run["steps"] is not None:
        rate = f", {run['steps'] / run['seconds']:,.0f} a second" if run["seconds"] else ""
        lines.append(f"Steps: {run['steps']:,}{rate}.")
        lines.append(_time_lost(run))
        lines += _memory(run)
    lines += _causes("Failures", run["failures"], with_evidence=True)
    lines += _causes("Recycled workers", run["recycles"], with_evidence=False) if run["recycles"] else []
    lines += ["The error that ended it:", _quote(run["traceback"])] if run["traceback"] else []
    return [title(run), textwrap.indent("\n".join(lines), "  ")]


def _origin(run: screen.Report) -> str:
    if run["host"] is None:
        return " or earlier"
    seed = "" if run["seed"] is None else f", with seed {run['seed']}"
    logs = "" if run["worker_logs"] is None else f". Its workers' output is in {run['worker_logs']}"
    return _line(f" in process {run['pid']} on {run['host']}{seed}{logs}")


def _time_lost(run: screen.Report) -> str:
    if not run["seconds_lost"]:
        return "Time lost to restarts: none."
    share = run["seconds_lost"] / max(run["seconds"], run["seconds_lost"])
    kinds = sorted(run["seconds_lost_by_kind"].items(), key=lambda entry: -entry[1])
    parts = ", ".join(f"{_line(kind)} {_duration(seconds)}" for kind, seconds in kinds)
    return f"Time lost to restarts: {_duration(run['seconds_lost'])}, or {share:.1%} of the run ({parts})."


def _memory(run: screen.Report) -> list[str]:
    samples = run["samples"]
    workers = max(sum(sample["memory"]) for sample in samples)
    trainer = max(sample["trainer_memory"] for sample in samples)
    lines = [
        f"Memory at its peak: {f'{format_size(workers)} in the workers, ' if workers else ''}"
        f"{format_size(trainer)} in the trainer. "
        f"At least {format_size(min(sample['available'] for sample in samples))} was available."
    ]
    grown = sorted((worker for worker in run["workers"] if worker["grew"]), key=lambda one: -one["growth"])
    for worker in grown[:_MOST_WORKERS]:
        growth, peak = format_size(worker["growth"]), format_size(worker["peak_memory"])
        lines.append(f"Worker {worker['index']} grew by {growth} after its first reset, to {peak}.")
    if len(grown) > _MOST_WORKERS:
        lines.append(f"So did {len(grown) - _MOST_WORKERS} more, by less.")
    return lines if grown or not workers else [*lines, "No worker grew."]


def _causes(heading: str, groups: list[screen.Report], with_evidence: bool) -> list[str]:
    lines = [f"{heading}: {sum(group['count'] for group in groups) or 'none'}."]
    for group in groups[:_MOST_CAUSES]:
        lines.append(_line(f"  {group['count']:,} x {group['kind']}: {group['cause']}"))
        if with_evidence:
            lines.append(textwrap.indent("\n".join(_evidence(group)), "    "))
    if rest := groups[_MOST_CAUSES:]:
        count = sum(group["count"] for group in rest)
        lines.append(f"  {count:,} more, of {len(rest):,} other causes. --json lists them all.")
    return lines


def _evidence(group: screen.Report) -> list[str]:
    events = group["events"]
    lines = [f"{_count_resumed(events)} The latest {_MOST_EVENTS}:"] if len(events) > _MOST_EVENTS else []
    for event in events[-_MOST_EVENTS:]:
        known = [f"{key} {event[key]}" for key in ("seed", "episode", "step") if event[key] is not None]
        where = ", ".join([f"worker {event['worker']}", name_envs(event["env_ids"]), *known])
        lines.append(f"{_clock(event['time'])}  {where}")
        lines += [_line(f"  {text}") for text in _aftermath(event)]
    if group["traceback"]:
        lines.append(_quote(group["traceback"]))
    if group["log_tail"]:
        lines += ["The worker's last output:", _quote(group["log_tail"])]
    return lines


def _count_resumed(events: list[screen.Report]) -> str:
    resumed = sum(len(event["resumed"]) for event in events)
    return f"Envs that were resumed: {resumed:,} of {sum(len(event['env_ids']) for event in events):,}."


def _aftermath(event: screen.Report) -> list[str]:
    lines = [f"Resumed: {name_envs(event['resumed'])}."] if event["resumed"] else []
    if event["not_resumed"]:
        lines.append(f"Not resumed: {event['not_resumed']}.")
    if event["crash_file"]:
        lines.append(f"Crash file: {event['crash_file']}")
    return lines


def _line(text: str) -> str:
    """A log's text cannot begin a line, where it would pass for the report's own."""
    return plain_text(text, LINE_LIMIT).replace("\n", r"\n")


def _quote(text: str) -> str:
    return "\n".join(f"| {line}" for line in plain_text(text, TRACEBACK_LIMIT).rstrip().splitlines())


def _clock(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.2f} s" if seconds < 1 else f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
