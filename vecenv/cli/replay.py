"""`vecenv replay`: playing a crash file, and saying whether its failure came again."""

from __future__ import annotations

import faulthandler
import multiprocessing
import pdb
import time
import traceback
from pathlib import Path
from typing import Any

import gymnasium

from vecenv.cli import screen
from vecenv.cli.target import load_target
from vecenv.crashes import CrashFile, Unplayable
from vecenv.data.text import LINE_LIMIT, TRACEBACK_LIMIT, plain_text
from vecenv.options import Timeouts
from vecenv.system import trees
from vecenv.system.process import describe_exit
from vecenv.transport import heartbeat
from vecenv.transport.messages import Phase

_LOOK_EVERY = 0.05  # seconds


def replay(path: Path, target: str | None, debugs: bool, trust: bool) -> screen.Report:
    file = CrashFile(path, trust)
    target = target or _registered_id(file)
    outcome = _play(file, target, heartbeat.unwatched(1), debugs) if debugs else _play_apart(file, target)
    if "refusal" in outcome:
        raise ValueError(outcome["refusal"])
    blank = dict.fromkeys(("error", "traceback", "steps", "difference"))
    facts = {"file": str(path), "env": file.facts.index, "failure": file.facts.message}
    return {**facts, "came_again": "error" in outcome, **blank, **outcome}


def _registered_id(file: CrashFile) -> str:
    """Any other name could have a module imported, which a file must not decide."""
    env_id = file.facts.env_id
    if env_id is None or env_id not in gymnasium.registry:
        name = plain_text(repr(file.facts.name or "unknown"), LINE_LIMIT)
        raise ValueError(
            f"the file's env, {name}, is not built into Gymnasium: give its id, module:callable or config"
        )
    return env_id


def _play(file: CrashFile, target: str, beat: memoryview, debugs: bool) -> screen.Report:
    try:
        arguments = load_target(target).arguments
    except (ValueError, TypeError, OSError) as error:
        return {"refusal": str(error)}
    arguments.pop("log_dir", None)
    try:
        replayed = file.play(arguments.pop("env"), arguments, beat)
    except Unplayable as error:
        return {"refusal": str(error)}
    except Exception as error:
        stack = plain_text(traceback.format_exc(), TRACEBACK_LIMIT)
        if debugs:
            screen.note(stack)
            pdb.post_mortem(error.__traceback__)
        summary = "".join(traceback.format_exception_only(error)).strip()
        return {"error": plain_text(summary, LINE_LIMIT), "traceback": stack}
    return {"steps": replayed.steps, "difference": replayed.problem}


def _serve(file: CrashFile, target: str, shared: Any, pipe: Any) -> None:
    faulthandler.enable()
    pipe.send(_play(file, target, memoryview(shared).cast("B").cast("q"), debugs=False))


def _play_apart(file: CrashFile, target: str) -> screen.Report:
    """In a process of its own, which may die or hang."""
    context = multiprocessing.get_context("spawn")
    shared = context.RawArray("q", len(heartbeat.unwatched(1)))
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(file, target, shared, theirs))
    process.start()
    theirs.close()
    assert process.pid is not None
    limit = max(file.facts.stalled, 1.0) if file.facts.kind == "timeout" else Timeouts().reset or 0.0
    seen = 0
    moved_at = time.monotonic()
    tree = {}
    try:
        while not ours.poll(_LOOK_EVERY) and process.is_alive():
            tree.update({one.pid: one for one in trees.walk([process.pid])})
            if shared[heartbeat.COMMANDS] != seen or shared[heartbeat.PHASE] in (Phase.IDLE, Phase.BUILD):
                seen = shared[heartbeat.COMMANDS]
                moved_at = time.monotonic()
            elif time.monotonic() > moved_at + limit:
                return {"error": f"a call did not return within {limit:.3g} s"}
        try:
            if ours.poll():
                outcome = ours.recv()
                process.join(Timeouts().close)
                return outcome
        except EOFError:
            pass
        process.join()
        return {"error": f"its process {describe_exit(process.exitcode or 0)}"}
    finally:
        trees.kill([one for one in tree.values() if trees.is_alive(one)])
        process.kill()
        process.join()


def show(report: screen.Report) -> None:
    lines = [f"In the run: {report['failure']}"]
    if report["came_again"]:
        lines += filter(None, [report["traceback"], f"The crash came again: {report['error']}"])
    else:
        lines.append(f"The crash did not come again. The episode was played for {report['steps']} steps.")
    if report["difference"]:
        lines.append(
            f"But the replay {report['difference']}. Give the env as the run had it, with its keywords and wrappers."
        )
    screen.say("\n".join(lines))
