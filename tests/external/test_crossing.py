"""What crosses to the other Python and back, and what is refused."""

import json
import sys
import threading

import numpy as np
import pytest

import vecenv
from tests.support import ROOT, assert_same, linux_only, marked_processes, other_python, run, wait_until


def test_kwargs_ctx_calls_and_infos_cross(make, far, tmp_path):
    table = np.arange(60_000.0).reshape(3, -1)[:, ::2]
    envs = make(far(), 2, env_kwargs={"length": 2, "table": table}, seed=40, log_dir=tmp_path)
    assert envs.reset()[0].tolist() == [[0, 40, 0], [0, 41, 0]]
    assert_same(envs.get_attr("extras")[1], {"table": table})
    ctx = envs.get_attr("ctx")[1]
    assert (ctx.index, ctx.seed, ctx.restarts, ctx.log_dir) == (1, 41, 0, tmp_path)
    _, reward, _, _, info = envs.step([1, 2])
    assert reward.tolist() == [0.25, 0.5]
    assert info["nested"]["action"].tolist() == [1, 2]
    assert envs.step([0, 0])[4]["final_obs"][0].tolist() == [2, 40, 2]
    assert_same(
        envs.call("echo", np.int8(3), by={"a": (1.5, None)})[0], ((np.int8(3),), {"by": {"a": (1.5, None)}})
    )
    assert envs.call("where")[0][2:] == ("away", False)
    assert "Walker" in repr(envs)
    with pytest.raises(AttributeError, match="nothing_here"):
        envs.get_attr("nothing_here")


@pytest.mark.windows
def test_a_large_picture_arrives_whole(make, far):
    envs = make(far("Camera"), env_kwargs={"side": 1500})
    envs.reset()
    pictures = [envs.step([0])[0] for _ in range(3)]
    assert [(picture[0, 0, -1], picture.sum()) for picture in pictures] == [(1, 1), (2, 2), (3, 3)]


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_value_that_cannot_cross_is_named(make, far, num_workers):
    def refused(kind, culprit):
        return pytest.raises(kind, match=rf"{culprit} cannot cross (to|from) .*python\S*: only plain data")

    with refused(vecenv.StartupError, r"env_kwargs\['pool'\]\[1\] \(a function\)"):
        make(far(), env_kwargs={"pool": [0, lambda: 0]}, num_workers=num_workers)
    wait_until(lambda: not marked_processes())
    envs = make(far(), num_workers=num_workers)
    envs.reset()
    with refused(vecenv.EnvError, r"lock \(a lock\)"):
        envs.get_attr("lock")
    with refused(vecenv.EnvError, r"the arguments of echo\(\)\['kind'\] \(a type\)"):
        envs.call("echo", kind=threading.Thread)
    with refused(vecenv.EnvError, r"level \(a object\)"):
        envs.set_attr("level", object())
    envs.set_attr("fault", "hand_over_a_lock")
    with refused(vecenv.EnvError, r"step\(\)\[3\]\['nested'\]\['guard'\] \(a lock\)"):
        envs.step([0])
    assert envs.stats()["restarts"] == 0


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


BAD_PYTHONS = {
    "missing": (lambda folder: folder / "python", "cannot be started: No such file"),
    "folder": (lambda folder: folder, "cannot be started: Permission denied"),
    "text": (lambda folder: ROOT / "README.md", "cannot be started"),
    "program": (lambda folder: "true", "does not seem to be a Python: it exited with code 0"),
    "silent": (lambda folder: script(folder / "wait", "sleep 600"), "gave no answer within"),
    "old": (lambda folder: other_python("too-old"), r"is Python 3\.6\.\d+, but an env needs 3\.7"),
    "no numpy": (
        lambda folder: script(folder / "bare", f'exec {sys.executable} -S "$@"'),
        "cannot import NumPy",
    ),
    "no module": (lambda folder: other_python("numpy-only"), "nowhere cannot be imported"),
}


@linux_only
@pytest.mark.parametrize("case", BAD_PYTHONS)
def test_a_bad_python_is_named_at_once(make, case, tmp_path):
    find, problem = BAD_PYTHONS[case]
    python = str(find(tmp_path))
    with pytest.raises(vecenv.StartupError, match=problem) as caught:
        make(
            vecenv.external_env("nowhere:Env", python), 2, timeouts=vecenv.Timeouts(start=8), log_dir=tmp_path
        )
    assert python in str(caught.value).splitlines()[0]
    assert len((tmp_path / "events.jsonl").read_text().splitlines()) == 1  # so it was not tried again


def test_a_name_that_is_not_there(make, far):
    for factory in (far("Runner"), vecenv.external_env("gymnasium:NoSuch-v0", sys.executable)):
        with pytest.raises(vecenv.StartupError, match="names no function or class, and no id"):
            make(factory)


def test_arguments_are_checked_at_once():
    for env, python, kind in [
        (dict, "python", TypeError),
        ("a:", "python", ValueError),
        ("a:b", 3, TypeError),
        ("a:b", "", ValueError),
    ]:
        with pytest.raises(kind, match="must be"):
            vecenv.external_env(env, python)


def test_a_module_beside_the_script_is_found(far, tmp_path):
    (tmp_path / "beside.py").write_text((ROOT / "tests/external/far_envs.py").read_text())
    (tmp_path / "train.py").write_text(
        f"import vecenv; factory = vecenv.external_env('beside:Walker', {far().python!r})\n"
        "print(vecenv.make(factory, device=None).reset(seed=4)[0])"
    )
    assert run(sys.executable, tmp_path / "train.py", cwd=ROOT).stdout == "[[0. 4. 0.]]\n"


@linux_only
def test_a_config_names_the_python_and_doctor_checks_it(tmp_path):
    def doctor(python, code):
        (config := tmp_path / "old.yaml").write_text(f"env: gym:CartPole-v1\npython: {python}\n")
        report = json.loads(run(sys.executable, "-m", "vecenv", "doctor", config, "--json", code=code).stdout)
        return {finding["check"]: finding for finding in report["findings"]}

    findings = doctor(other_python("gym-0.21"), 0)
    assert [findings[check]["status"] for check in ("env python", "env", "observations", "seed")] == [
        "ok"
    ] * 4
    assert "Python 3.8" in findings["env python"]["detail"]
    assert "NumPy 1.23.5" in findings["env python"]["detail"]
    assert "gym cannot be imported" in doctor(other_python("numpy-only"), 1)["env"]["detail"]
