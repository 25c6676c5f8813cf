"""The examples in the README, the docs and the scripts."""

import importlib.util
import json
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from gymnasium.wrappers import vector

from tests.support import ROOT, examples, python_env, run, run_python, side_packages, start_python
from vecenv.config import load_config

pytest.importorskip("torch")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL, RECIPES = ROOT / "docs/tutorial.md", ROOT / "docs/recipes.md"


@pytest.mark.parametrize(
    "example",
    [pytest.param(code, id=page.name) for page in PAGES if page != TUTORIAL for code in examples(page)],
)
def test_an_example_runs(example, tmp_path):
    run_python(example, cwd=tmp_path)


def without_figures(text, language):
    """Those that differ between machines: all of a command's, and what a network has learned."""
    if language == "python":
        return re.sub(r"(mean return|greedy policy:) \d+", r"\1 #", text)
    text = text.replace(f" on {socket.gethostname()},", " on vm,")
    text = re.sub(r"Crash file: .*", "Crash file:", text)
    return re.sub(r"Run \w+|\d[\d.,:-]*( min \d+| [KMG]iB)?", "#", text)


def test_each_step_of_the_tutorial_prints_what_the_page_shows(tmp_path):
    steps = re.findall(r"```(sh|python)\n([^`]*)```\n\n```text\n([^`]*)```", TUTORIAL.read_text())
    assert len(steps) == len(examples(TUTORIAL)) + len(examples(TUTORIAL, language="sh"))
    outputs = ""
    for language, code, shown in steps:
        command = [sys.executable, "-u", *(["-c", code] if language == "python" else ["-m", *code.split()])]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        printed = subprocess.run(command, cwd=tmp_path, env=python_env(), text=True, **streams).stdout
        pattern = re.escape(without_figures(shown, language)).replace(re.escape("...\n"), r"(.*\n)*")
        assert re.fullmatch(pattern, without_figures(printed, language)), printed
        outputs += printed
    assert int(re.search(r"greedy policy: (\d+)", outputs)[1]) > 300  # random play gets 22


def recipe(word):
    (code,) = [code for code in examples(RECIPES) if word in code]
    return code


def test_the_checkpoint_recipe_saves_on_sigterm_and_resumes(tmp_path):
    # Its trainer waits after the third update, so that the signal comes before the last.
    code = recipe("SIGTERM")
    waiting = "        while update == 3 and not signals:\n            pass\n        if update % 10"
    with start_python(code.replace("        if update % 10", waiting), cwd=tmp_path) as trainer:
        assert [trainer.stdout.readline() for _ in range(3)][-1] == "update 3, 1536 steps\n"
        trainer.send_signal(signal.SIGTERM)
        assert (trainer.stdout.read(), trainer.wait()) == ("", 0)
    lines = run_python(code, cwd=tmp_path).stdout.splitlines()
    assert (lines[0], lines[-1]) == ("update 4, 2048 steps", "update 50, 25600 steps")


def test_the_ranks_of_the_recipe_play_different_episodes_and_share_their_logs(tmp_path):
    firsts = []
    for rank in "01":
        variables = python_env(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        firsts += json.loads(run_python(recipe("WORLD_SIZE"), cwd=tmp_path, env=variables).stdout)
    assert len(set(firsts)) == 32
    report = json.loads(run(sys.executable, "-m", "vecenv", "report", tmp_path / "logs", "--json").stdout)
    assert [one["rank"] for one in report["runs"]] == ["0", "1"]


def test_the_recipe_for_old_dependencies_runs(tmp_path):
    Path(tmp_path, "old-gym").symlink_to(side_packages("gym-0.21"))
    (code,) = examples(RECIPES, "old_gym")
    assert int(run_python(code, cwd=tmp_path).stdout.split()[0]) >= 4


@pytest.mark.parametrize(
    ("wrapper", "modes"),
    [
        (vector.NormalizeObservation, {"next_step"}),
        (vector.FlattenObservation, {"next_step", "disabled"}),
        (vector.NormalizeReward, None),
        (vector.RecordEpisodeStatistics, None),
        (vector.DictInfoToList, None),
        (vector.ClipAction, None),
    ],
)
def test_the_vector_wrappers_take_the_modes_that_the_recipes_list(make, mode, wrapper, modes):
    envs = make("Pendulum-v1", 2, num_workers=0, autoreset_mode=mode)
    if modes and mode not in modes:
        with pytest.raises((AssertionError, ValueError)):
            wrapper(envs)
    else:
        wrapped = wrapper(envs)
        wrapped.reset(seed=0)
        assert wrapped.step(envs.action_space.sample())[0].shape == (2, 3)


def test_the_example_config_loads(tmp_path):
    (text,) = examples(ROOT / "docs/command-line.md", language="yaml")
    (tmp_path / "example.yaml").write_text(text)
    assert load_config(tmp_path / "example.yaml").arguments["restart"].fatal == (AssertionError, KeyError)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if heading else []
        assert not heading or heading in [
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
        ]


def test_the_demo_survives_its_crash():
    assert "128,000 steps" in (shown := run(sys.executable, ROOT / "scripts/survive_a_crash.py").stdout)
    assert "The two runs are equal" in shown
    assert "1 restart" in shown


def test_the_launcher_starts_that_many_workers():
    assert run(sys.executable, ROOT / "scripts/launch_workers.py", 3).stdout.count("WorkerStatus") == 3


def test_ppo_solves_cartpole_while_its_workers_are_killed():
    """With a policy that lags by one update."""
    last = run(sys.executable, ROOT / "scripts/train_ppo.py", "--overlap").stdout.splitlines()[-1].split()
    assert float(last[-1]) >= 475
    assert int(last[2]) >= 2


@pytest.mark.parametrize(
    ("task", "updates"), [("CartPole-v1", 4), pytest.param("Acrobot-v1", 20, marks=pytest.mark.long)]
)
def test_ppo_ends_with_the_same_weights_through_a_kill_in_each_update_and_through_a_stop(
    tmp_path, task, updates
):
    def last(**options):
        *_, (steps, mean, restarts, weights) = train_ppo.train(task=task, **options)
        return (steps, mean, weights), restarts

    train_ppo = importlib.import_module("scripts.train_ppo")
    expected, _ = last(updates=updates)
    assert last(updates=updates, kill_every=1) == (expected, updates)
    last(updates=updates // 2 - 1, checkpoint=tmp_path / "run.pt")
    assert last(updates=updates, checkpoint=tmp_path / "run.pt") == (expected, 0)


def test_the_masked_learner_clearly_beats_random_play():
    first, *_, last = run(sys.executable, ROOT / "scripts/train_battle.py").stdout.splitlines()
    assert float(last.split()[-1]) > 1.5 * float(first.split()[-1])


def test_the_recipe_for_text_games_runs(tmp_path):
    if importlib.util.find_spec("gem") is None:
        pytest.skip("needs gem-llm")
    (code,) = examples(RECIPES, "gem")
    assert "boxed" in run_python(code, cwd=tmp_path, env=python_env(*sys.path)).stdout


def test_the_evaluation_script_prints_the_same_table_for_any_number_of_envs():
    levels = ["MiniGrid-Empty-5x5-v0", "MiniGrid-Empty-6x6-v0"]
    options = ["--import", "minigrid", "--wrapper", "minigrid.wrappers:ImgObsWrapper", "--episodes", 6]
    one, three = (
        run(sys.executable, ROOT / "scripts/evaluate.py", *levels, *options, "--num-envs", count).stdout
        for count in (1, 3)
    )
    assert one == three
    rows = [line.split() for line in one.splitlines()[-3:]]
    assert [row[:2] for row in rows] == [[levels[0], "6"], [levels[1], "6"], ["all", "12"]]
    assert float(rows[2][3]) < float(rows[2][2]) < float(rows[2][5])


def test_self_play_learns_to_beat_a_random_player():
    last = run(sys.executable, ROOT / "scripts/train_selfplay.py", "--goal", 0.9).stdout.splitlines()[-1]
    assert float(last.split()[-1]) >= 0.9
