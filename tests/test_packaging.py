"""A wheel and a git URL each install outside the checkout, and run the main job."""

import os
import site
import sys
import venv

import pytest

from tests.support import ROOT, run

pytest.importorskip("hatchling")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_runs(tmp_path, source):
    pip = sys.executable, "-m", "pip", "--quiet"
    offline = "--no-deps", "--no-build-isolation", "--no-index"
    if source == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    venv.create(home := tmp_path / "venv", symlinks=True)
    (packages,) = home.glob("lib/*/site-packages")
    # The dependencies are borrowed. Their folder's own .pth files, and so the checkout, are not.
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    outside = {"cwd": tmp_path, "env": {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}}
    run(home / "bin/python", *pip[1:], "install", *offline, "--ignore-installed", package, **outside)
    assert (packages / "vecenv/py.typed").exists()
    where = run(home / "bin/python", "-c", "import vecenv; print(vecenv.__file__)", **outside).stdout
    assert where.startswith(str(packages))
    battle = "vecenv.testing:BattleEnv", "--num-envs", 4, "--steps", 200, "--json"
    assert '"steps": 200' in run(home / "bin/vecenv", "run", *battle, **outside).stdout
    quick = "--num-envs", 2, "--rounds", 1, "--seconds", 0.05, "--device", "none"
    shown = run(home / "bin/vecenv", "bench", "CartPole-v1", *quick, "--peers", "gymnasium", **outside).stdout
    assert "AsyncVectorEnv" in shown
