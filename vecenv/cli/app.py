"""The commands' flags, and how mistakes and failures become exit statuses."""

# Commands import their modules late: `--help` stays quick, and `doctor` runs on a broken install.
import logging
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from vecenv.cli import screen
from vecenv.errors import VecEnvError
from vecenv.version import __version__

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    help="Fast vectorized RL environments that outlive their simulators.",
)
_TARGET = "An env id, a module:callable, or a YAML config. Flags override the file."
Target = Annotated[str, typer.Argument(metavar="ENV_OR_CONFIG", help=_TARGET, show_default=False)]
NumEnvs = Annotated[int | None, typer.Option(min=1, max=65_536, help="How many envs.")]
NumWorkers = Annotated[str | None, typer.Option(help="How many processes, or auto. 0 runs the envs here.")]
Device = Annotated[str | None, typer.Option(help="A torch device, or none for NumPy.")]
Seed = Annotated[int | None, typer.Option(min=0, help="Env i gets seed + i.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else.")]
Plot = Annotated[Path | None, typer.Option(metavar="FILE.png", dir_okay=False, help="Also draw the result.")]
Seconds = Annotated[float, typer.Option(min=0.01, max=86_400, help="The length of each measurement.")]


def _show_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, is_eager=True)] = False,
) -> None:
    """Fast vectorized RL environments that outlive their simulators."""


@app.command()
def run(
    target: Target,
    num_envs: NumEnvs = None,
    num_workers: NumWorkers = None,
    device: Device = None,
    steps: Annotated[int, typer.Option(min=1, help="Env steps in all.")] = 10_000,
    seed: Seed = None,
    as_json: Json = False,
) -> None:
    """Step envs with random legal actions, and summarize."""
    from vecenv.cli import run as command
    from vecenv.cli.target import load_target

    with screen.reporting(as_json, command.show) as report:
        config = load_target(target, num_envs=num_envs, num_workers=num_workers, device=device, seed=seed)
        report.update(command.run(config, steps))


@app.command()
def stress(
    target: Target,
    budget: Annotated[
        str | None, typer.Option(help="Memory to stay under. By default half of what is free.")
    ] = None,
    num_envs: Annotated[int | None, typer.Option(min=1, max=65_536, help="The most envs to try.")] = None,
    seconds: Seconds = 3.0,
    chaos: Annotated[
        bool, typer.Option("--chaos", help="Then kill and freeze workers and simulators, and bloat workers.")
    ] = False,
    seed: Seed = None,
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """Find how many envs fit in memory, and whether they leak."""
    from vecenv.cli import plots
    from vecenv.cli import stress as command
    from vecenv.cli.target import load_target

    with screen.reporting(as_json, command.show) as report:
        plots.check(plot)
        report.update(
            command.stress(load_target(target, num_envs=num_envs, seed=seed), budget, seconds, chaos)
        )
    if plot:
        plots.stress(report, plot)


@app.command()
def bench(
    target: Target,
    num_envs: NumEnvs = None,
    num_workers: NumWorkers = None,
    device: Device = None,
    rounds: Annotated[int, typer.Option(min=1, help="How often each contender is measured.")] = 5,
    seconds: Seconds = 1.0,
    peers: Annotated[
        str, typer.Option(help="all, none, or some of gymnasium,sb3,torchrl,envpool,pufferlib.")
    ] = "all",
    tune: Annotated[
        bool, typer.Option("--tune", help="Compare worker counts and batch sizes instead.")
    ] = False,
    seed: Seed = None,
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """Compare vecenv with the machine's limit and with the installed peers."""
    from vecenv.cli import bench as command
    from vecenv.cli import plots
    from vecenv.cli.target import load_target

    with screen.reporting(as_json, command.show) as report:
        plots.check(plot)
        config = load_target(target, num_envs=num_envs, num_workers=num_workers, device=device, seed=seed)
        report.update(command.bench(config, rounds, seconds, peers, tune))
    if plot:
        plots.bench([report], plot)


@app.command()
def doctor(
    target: Annotated[str | None, typer.Argument(metavar="[ENV_OR_CONFIG]", help=_TARGET)] = None,
    as_json: Json = False,
) -> None:
    """Check the install, the machine and, if one is given, an env."""
    from vecenv.cli import doctor as command

    with screen.reporting(as_json, command.show) as report:
        report.update(command.examine(target))
    raise typer.Exit(0 if report["ok"] else 1)


@app.command()
def top(
    pid: Annotated[int | None, typer.Argument(help="Only the pools of this trainer process.")] = None,
    once: Annotated[bool, typer.Option("--once", help="Print one snapshot and exit.")] = False,
    as_json: Json = False,
) -> None:
    """Watch the pools that you are running on this machine."""
    from vecenv.cli import top as command

    if once or as_json or not sys.stdout.isatty():
        with screen.reporting(as_json, command.show) as report:
            report.update(command.snapshot(pid))
    else:
        command.watch(pid)


@app.command()
def report(
    log_dir: Annotated[
        Path, typer.Argument(help="The folder that was a pool's log_dir.", show_default=False)
    ],
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """Show how each run in a log folder went: its end, its failures, its lost time and its memory."""
    from vecenv.cli import plots
    from vecenv.cli import report as command

    with screen.reporting(as_json, command.show) as found:
        plots.check(plot)
        found.update(command.report(log_dir))
    if plot:
        plots.runs([(command.title(run), run) for run in found["runs"]], plot)


@app.command()
def replay(
    file: Annotated[Path, typer.Argument(help="One from crashes/ in a log_dir.", show_default=False)],
    target: Annotated[
        str | None,
        typer.Argument(
            metavar="[ENV_OR_CONFIG]", help="The env as the run had it. One of Gymnasium's is known."
        ),
    ] = None,
    debugs: Annotated[bool, typer.Option("--pdb", help="Open a debugger where the env raises.")] = False,
    trust: Annotated[bool, typer.Option("--trust", help="Also load objects that could run code.")] = False,
    as_json: Json = False,
) -> None:
    """Play a crash file's episode again, and say whether the crash came again."""
    from vecenv.cli import replay as command

    with screen.reporting(as_json, command.show) as found:
        found.update(command.replay(file, target, debugs, trust))
    raise typer.Exit(1 if found["came_again"] else 0)


@app.command(context_settings={"ignore_unknown_options": True, "help_option_names": []})
def mlagents_learn(arguments: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    """Run ML-Agents' mlagents-learn with its own arguments, and vecenv's env manager."""
    from vecenv.cli.mlagents_learn import learn

    learn(arguments or [])


def _fail(problem: Any, status: int) -> None:
    screen.note(f"Error: {problem}")
    sys.exit(status)


def main() -> None:
    # As with `python -m`, a factory may be in a file in the working directory.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    logging.getLogger("vecenv").addHandler(screen.LogHandler())
    try:
        app(prog_name="vecenv")
    except VecEnvError as error:
        _fail(error, 1)
    except (ValueError, TypeError) as error:
        _fail(error, 2)
    except ImportError as error:
        _fail(f"{error}. `vecenv doctor` checks the install.", 1)
    except OSError as error:
        _fail(error, 1)
