"""What worked with the release, or was stored with it, still does. The release comes from git's history."""

import inspect
import json
import pickle
import subprocess
import sys

import pytest

import vecenv
from scripts.benchmark.releases import checkout
from tests.support import assert_same, python_env, run

PLAY = """
import inspect, logging, os, pickle, random, sys
import gymnasium, numpy as np, vecenv
from vecenv.compat.gymnasium import AsyncVectorEnv
from vecenv.testing import BattleEnv, FaultyEnv
logging.disable()

class Dice(FaultyEnv):
    "It draws from the global generators."
    def _observe(self):
        return super()._observe() + random.randrange(99) + np.random.randint(99)

def play(make, env, mode, **options):
    with make(env, 4, seed=1, device=None, autoreset_mode=mode, **options) as envs:
        results = [envs.reset()]
        for turn in range(40):
            results.append(result := envs.step(envs.sample_actions()))
            ended = result[2] | result[3] if make is vecenv.make else result.terminated | result.truncated
            mask = ended if mode == "disabled" else np.arange(4) == turn % 17
            # A SMAC-like env that is reset within its first episode is rebuilt, to spare it a second game.
            if mask.any() and (mode == "disabled" or env is not BattleEnv or turn >= 20):
                results.append(envs.reset(options={"reset_mask": mask}))
        return results, envs.events, envs.workers, envs.behavior_specs, envs.stats()

faults = [dict(episode_length=5, fault=fault, after=8) for fault in (None, "raise", None, "exit")]
cases = [
    (vecenv.make, "CartPole-v1", dict(num_workers=2)),
    (vecenv.make, Dice, dict(env_kwargs=[dict(episode_length=n) for n in (2, 3, 5, 7)])),
    (vecenv.make, FaultyEnv, dict(env_kwargs=faults)),
    (vecenv.make, FaultyEnv, dict(env_kwargs=dict(episode_length=4), restart=vecenv.RestartPolicy(recycle_episodes=2))),
    (vecenv.make_multi_agent, BattleEnv, dict(num_workers=2)),
]
runs = [play(make, env, mode, **options) for make, env, options in cases for mode in ("same_step", "next_step", "disabled")]
options = [vecenv.RestartPolicy(3, keep_state=True), vecenv.Episode(0, 1.0, 2, False, {}),
           vecenv.Timeouts(step=1), vecenv.MemoryPolicy("1GB"), vecenv.RayCluster("a:1"),
           vecenv.EnvContext(0, 1, 2, 3, None), vecenv.unity_player("game"), vecenv.InsufficientMemoryError("no", 3)]
calls = {}
for name, public in [(name, getattr(vecenv, name)) for name in vecenv.__all__] + [("drop-in", AsyncVectorEnv)]:
    members = inspect.getmembers(public, inspect.isfunction) if inspect.isclass(public) else [("", public)]
    for key, member in members:
        if callable(member) and not (key.startswith("_") and key != "__init__"):
            calls[name, key] = [(p.name, p.kind, repr(p.default)) for p in inspect.signature(member).parameters.values()]
with open(sys.argv[1], "wb") as file:
    pickle.dump((runs, options, calls), file)
"""


@pytest.fixture(scope="module")
def then_and_now(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    try:
        with checkout() as released:
            run(sys.executable, "-c", PLAY, folder / "then", env=python_env(released), cwd=released)
    except subprocess.CalledProcessError:
        pytest.skip("this checkout has no history")
    run(sys.executable, "-c", PLAY, folder / "now")
    return [pickle.loads((folder / name).read_bytes()) for name in ("then", "now")]


def test_trajectories_stored_objects_and_signatures(then_and_now):
    (runs, options, calls), (our_runs, our_options, our_calls) = then_and_now
    for (results, events, workers, specs, stats), ours in zip(runs, our_runs, strict=True):
        assert_same(ours[0], results)
        assert sorted((e.kind, e.env_ids, e.step) for e in events) == sorted(
            (e.kind, e.env_ids, e.step) for e in ours[1]
        )
        assert [w.env_ids for w in workers] == [w.env_ids for w in ours[2]]
        assert specs == ours[3]
        counts = "steps", "episodes", "restarts", "recycles"
        assert list(stats) == list(ours[4])[: len(stats)]
        assert all(stats[key] == ours[4][key] for key in counts)
    assert options[:-1] == our_options[:-1]
    assert isinstance(options[-1], vecenv.InsufficientMemoryError)
    assert (options[-1].fits, options[-1].env_ids) == (3, ())
    del calls["RestartPolicy", "__init__"]  # `keep_state` has another default, as the changelog says
    for name, parameters in calls.items():
        named = [one for one in parameters if one[1] is not inspect.Parameter.VAR_KEYWORD]
        assert our_calls[name][: len(named)] == named, name
        assert set(parameters) <= set(our_calls[name]), name


def test_the_report_reads_logs_that_have_no_record_of_their_run(tmp_path):
    program = (
        "import vecenv, vecenv.testing as t\n"
        "faults = [dict(fault=f, after=2, launches=2) for f in ('raise', 'exit')]\n"
        f"envs = vecenv.make(t.FaultyEnv, env_kwargs=faults, device=None, log_dir={str(tmp_path)!r})\n"
        "envs.reset(); [envs.step([0, 0]) for _ in range(9)]"
    )
    try:
        with checkout("ac32ae6") as released:
            run(sys.executable, "-c", program, env=python_env(released), cwd=released)
    except subprocess.CalledProcessError:
        pytest.skip("this checkout has no history")
    run(sys.executable, "-c", program)
    then, now = json.loads(run(sys.executable, "-m", "vecenv", "report", tmp_path, "--json").stdout)["runs"]
    assert (then["run"], then["ending"], then["seconds_lost"], now["ending"]) == (
        None,
        "unknown",
        None,
        "closed",
    )
    causes = [sorted((one["cause"], one["count"]) for one in each["failures"]) for each in (then, now)]
    assert (
        causes[0]
        == causes[1]
        == [("RuntimeError: a planted failure", 2), ("its worker exited with code 3", 2)]
    )
