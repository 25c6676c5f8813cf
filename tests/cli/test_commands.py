"""The command line, run as a user would."""

import os
import socket
import stat
import sys

import pytest

from tests.support import (
    kill,
    linux_only,
    python_env,
    run,
    side_packages,
    supervisor_of,
    wait_for_spares,
    wait_until,
    zeros,
)
from vecenv import RestartPolicy
from vecenv.cli.bench import interleave
from vecenv.testing import FaultyEnv


@pytest.mark.parametrize("workers", ["0", "2"])
@pytest.mark.windows
def test_run_takes_just_that_many_steps_and_json_is_alone_on_stdout(vecenv, workers):
    report = vecenv(
        "run",
        "mine:Noisy",
        "--num-envs",
        4,
        "--num-workers",
        workers,
        "--steps",
        103,
        "--device",
        "none",
        "--json",
    )
    assert (report["steps"], report["episodes"], report["num_envs"], report["format"]) == (103, 4, 4, 1)


def test_run_follows_its_seed_and_flags_override_the_file(vecenv, tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "a b.yml").write_text("env: CartPole-v1\nnum_envs: 9\nautoreset_mode: disabled")
    one, other = (
        vecenv("run", "a b.yml", "--num-envs", 2, "--seed", 1, "--steps", 300, "--json") for _ in range(2)
    )
    assert one["num_envs"] == 2
    assert sorted(one["recent_returns"]) == sorted(other["recent_returns"]) != []


def test_run_takes_envs_with_several_agents(vecenv):
    shown = vecenv(
        "run", "vecenv.testing:BattleEnv", "--num-envs", 3, "--steps", 100, "--device", "none"
    ).stdout
    assert "100 in" in shown
    assert "Recent mean return" in shown


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "CartPol-v1", "--device", "none"], "CartPole"),
        (["run", "missing.yaml"], "cannot be read"),
        (["run", "CartPole-v1", "--num-envs", "0"], "--num-envs"),
        (["run", "CartPole-v1", "--num-workers", "few"], "whole number or auto"),
        (["stress", "CartPole-v1", "--budget", "lots"], "not a size"),
        (["bench", "CartPole-v1", "--peers", "rivals"], "--peers takes"),
    ],
)
def test_bad_usage_exits_with_2(vecenv, words, message):
    assert message in vecenv(*words, code=2).stderr


def test_a_failure_exits_with_1_and_its_text_stays_text(vecenv):
    shown = vecenv("run", "mine:rude", "--device", "none", code=1).stderr
    assert r"[bold]\x1b[2J[/nope]" in shown
    assert "\x1b" not in shown
    assert "cli/app.py" not in shown


@linux_only
def test_top_shows_spares(vecenv, make):
    envs = make(FaultyEnv, restart=RestartPolicy(spares=1))
    envs.reset()
    (first,) = wait_for_spares(envs)
    kill(envs.workers[0].pid)
    envs.step([0])
    (second,) = wait_for_spares(envs)
    (pool,) = vecenv("top", os.getpid(), "--json")["pools"]
    assert [(w["index"], w["pid"], w["restarts"]) for w in pool["workers"]] == [(0, first, 1)]
    assert [w["pid"] for w in pool["spares"]] == [second]
    assert "spare" in vecenv("top", os.getpid(), "--once").stdout


def test_a_missing_extra_says_what_to_install(tmp_path):
    hide = "import sys; sys.modules.update(dict.fromkeys(['matplotlib', 'ray', 'stable_baselines3']));"
    for program, code, words in [
        (
            "from vecenv.cli.app import main; sys.argv[1:] = 'bench X --plot p.png'.split(); main()",
            2,
            "extra `plot`",
        ),
        (
            "import vecenv; vecenv.make('CartPole-v1', device=None, cluster=vecenv.RayCluster())",
            1,
            "extra `ray`",
        ),
        ("import vecenv.compat.sb3", 1, "extra `sb3`"),
    ]:
        assert words in run(sys.executable, "-c", hide + program, code=code).stderr


QUICK = "--num-envs", 2, "--rounds", 1, "--seconds", 0.05, "--device", "none"


def test_bench_compares_with_the_limit_and_the_peers(vecenv, tmp_path):
    pytest.importorskip("matplotlib")
    report = vecenv(
        "bench", "CartPole-v1", *QUICK, "--peers", "gymnasium,sb3,torchrl", "--plot", "p.png", "--json"
    )
    names = [result["name"] for result in report["results"]]
    assert names[:4] == ["limit", "vecenv", "Gymnasium SyncVectorEnv", "Gymnasium AsyncVectorEnv"]
    assert not report["skipped"]
    assert all(result["steps_per_second"] > 0 for result in report["results"])
    assert (tmp_path / "p.png").exists()


@pytest.mark.parametrize(
    "env",
    ["vecenv.testing:BattleEnv", "mpe2.simple_spread_v4:parallel_env", "pettingzoo.classic.tictactoe_v3:env"],
)
def test_bench_takes_envs_with_several_agents(vecenv, env):
    pytest.importorskip(env.partition(":")[0])
    assert [result["name"] for result in vecenv("bench", env, *QUICK, "--json")["results"]] == [
        "limit",
        "vecenv",
    ]


@pytest.mark.parametrize("env", ["CartPole-v1", "vecenv.testing:BattleEnv"])
def test_bench_measures_rollouts(vecenv, env):
    assert vecenv("bench", env, *QUICK, "--peers", "none", "--json")["rollout"]["steps_per_second"] > 0


def test_the_commands_take_a_batched_config(vecenv, tmp_path):
    pytest.importorskip("envpool")
    (tmp_path / "b.yaml").write_text(
        "env: CartPole-v1\nbatched: true\nnum_envs: 8\nnum_workers: 2\ndevice: none"
    )
    assert vecenv("run", "b.yaml", "--steps", 10, "--json")["steps"] == 12
    report = vecenv("bench", "b.yaml", *QUICK[2:], "--json")
    assert [result["name"] for result in report["results"]][2:] == ["EnvPool", "EnvPool, half batches"]
    assert report["rollout"]
    assert not report["skipped"]
    assert vecenv("bench", "b.yaml", *QUICK[2:], "--tune", "--json")["best"]["batch_size"] <= 8
    assert "200 random steps ran" in vecenv("doctor", "b.yaml").stdout
    assert vecenv("stress", "b.yaml", "--seconds", 0.1, "--json")["sizes"][-1]["num_envs"] == 8


@pytest.mark.parametrize("env", ["CartPole-v1", "vecenv.testing:BattleEnv"])
def test_tune_names_the_best_setting(vecenv, env):
    report = vecenv("bench", env, *QUICK, "--tune", "--json")
    best = max(report["results"][1:], key=lambda result: result["steps_per_second"])
    assert len(report["results"]) == 4
    assert report["best"] == {key: best[key] for key in ("num_workers", "batch_size")}


def test_rounds_are_interleaved_and_those_with_stolen_time_are_dropped():
    order = []
    meters = {name: lambda _, name=name: order.append(name) or len(order) for name in "ab"}
    rates, dropped = interleave(meters, 2, 0, stolen=lambda: 1e6 * (len(order) >= 3))
    assert ("".join(order), rates, dropped) == ("abbaab", {"a": [1, 5], "b": [2, 6]}, 1)


def findings(report):
    assert all(bool(found["remedy"]) == (found["status"] != "ok") for found in report["findings"])
    return {found["check"]: found for found in report["findings"] if found["status"] != "ok"}


def test_doctor_passes_a_sound_env_and_finds_a_sloppy_ones_faults(vecenv):
    pytest.importorskip("torch")
    about_envs = {"env", "observations", "nan", "seed", "sharing"}
    assert not about_envs & set(findings(vecenv("doctor", "vecenv.testing:BattleEnv", "--json")))
    sloppy = findings(vecenv("doctor", "mine:Sloppy", "--json", code=1))
    assert about_envs & set(sloppy) == {"observations", "nan", "seed"}


def test_doctor_finds_envs_that_disturb_each_other_in_one_process(vecenv):
    sharing = findings(vecenv("doctor", "mine:Meddling", "--json", code=1))["sharing"]
    assert "from step 1" in sharing["detail"]
    assert "num_workers=num_envs" in sharing["remedy"]


def test_doctor_runs_on_a_broken_install(vecenv):
    broken = python_env(side_packages("broken"))
    found = findings(vecenv("doctor", "--json", code=1, env=broken))
    assert "0.29.1 is older" in found["gymnasium"]["detail"]
    assert "unrelated" in found["smac"]["detail"]
    assert "workers" in found
    assert "vecenv doctor" in vecenv("run", "CartPole-v1", code=1, env=broken).stderr


def test_doctor_sees_a_busy_unity_port(monkeypatch):
    from vecenv.cli.doctor import _machine

    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setattr("vecenv.unity.EDITOR_PORT", server.getsockname()[1])
        assert [found.status for found in _machine() if found.check == "unity port"] == ["warning"]


@linux_only
def test_top_shows_a_running_pool_to_its_owner_only(vecenv, make):
    from vecenv.supervisor.feed import socket_folder

    envs = make(FaultyEnv, 3, num_workers=2)
    envs.reset()
    kill(envs.workers[1].pid)
    envs.step(zeros(3))
    (pool,) = vecenv("top", os.getpid(), "--json")["pools"]
    shown = [(w["pid"], w["envs"], w["state"], w["restarts"], w["memory"] > 0) for w in pool["workers"]]
    assert shown == [(envs.workers[0].pid, 2, "idle", 0, True), (envs.workers[1].pid, 1, "idle", 1, True)]
    (path,) = socket_folder().glob(f"{os.getpid()}-*")
    assert (stat.S_IMODE(path.stat().st_mode), stat.S_IMODE(path.parent.stat().st_mode)) == (0o600, 0o700)

    # The publisher leaves when nobody watches, and comes back for the next reader.
    supervisor = supervisor_of(envs)
    wait_until(lambda: len(supervisor.children()) == 2, "the publisher to leave")
    assert "SIGKILL" in vecenv("top", os.getpid(), "--once").stdout
    envs.close()
    assert not path.exists()
    assert "no running pool" in vecenv("top", os.getpid(), code=1).stderr
