"""The examples in the README, the docs and the scripts."""

import re
import sys

import pytest

from tests.support import ROOT, examples, run, run_python
from vecenv.config import load_config

pytest.importorskip("torch")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "example", [pytest.param(code, id=page.name) for page in PAGES for code in examples(page)]
)
def test_an_example_runs(example, tmp_path):
    run_python(example, cwd=tmp_path)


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
    assert "were truncated and rebuilt" in shown and "1 restart" in shown


def test_the_launcher_starts_that_many_workers():
    assert run(sys.executable, ROOT / "scripts/launch_workers.py", 3).stdout.count("WorkerStatus") == 3


def test_ppo_solves_cartpole_while_its_workers_are_killed():
    last = run(sys.executable, ROOT / "scripts/train_ppo.py").stdout.splitlines()[-1].split()
    assert float(last[-1]) >= 475 and int(last[2]) > 5


def test_the_masked_learner_clearly_beats_random_play():
    first, *_, last = run(sys.executable, ROOT / "scripts/train_battle.py").stdout.splitlines()
    assert float(last.split()[-1]) > 1.5 * float(first.split()[-1])
