"""The real mlagents-envs package, driving a stand-in player over gRPC."""

import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from gymnasium import spaces

import vecenv
from tests.support import (
    ROOT,
    examples,
    kill,
    kinds,
    linux_only,
    marked_processes,
    other_python,
    python_env,
    run_python,
    side_packages,
)

pytestmark = linux_only
RUNNER, GHOST = "Runner?team=0", "Ghost?team=1"


@pytest.fixture
def build(tmp_path):
    launcher = tmp_path / "Stand In.x86_64"
    command = [sys.executable, str(Path(__file__).with_name("unity_stand_in.py"))]
    launcher.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    launcher.chmod(0o755)
    return launcher


@pytest.fixture
def make_unity(make_multi):
    """ML-Agents needs an old protobuf, so only workers and players get to see it."""
    variables = {"PYTHONPATH": side_packages("unity")}
    return lambda *args, **options: make_multi(*args, env_vars=variables, **options)


def act(step, push=0.5):
    actions = {}
    for name, batch in step.behaviors.items():
        shape = batch.active.shape
        hybrid = {"continuous": np.full((*shape, 1), push), "discrete": np.tile([0, 2], (*shape, 1))}
        actions[name] = hybrid if name == RUNNER else np.zeros((*shape, 1), int)
    return actions


@pytest.fixture(params=["our Python", "its own Python"])
def make_player(request, build, make_unity, make_multi):
    """In its own, ML-Agents has the versions that it pins, and the worker cannot import it."""

    def make(count=1, time_scale=20, **options):
        python = other_python("mlagents") if "own" in request.param else None
        player = vecenv.unity_player(build, time_scale=time_scale, python=python)
        return (make_multi if python else make_unity)(player, count, **options)

    if "own" in request.param:
        build.write_text(build.read_text().replace(sys.executable, other_python("mlagents")))
    return make


def test_it_listens_on_loopback_only(make_player):
    make_player().reset()
    sockets = [one for process in marked_processes() for one in process.net_connections("tcp")]
    hosts = {one.laddr.ip.removeprefix("::ffff:") for one in sockets if one.status == psutil.CONN_LISTEN}
    assert hosts == {"127.0.0.1"}


def test_every_row_arrives_once(make_player, transport):
    envs = make_player(2, time_scale=7, transport=transport)
    assert envs.behavior_specs == {}
    steps = [envs.reset(options={"gravity": 9})]
    for _ in range(6):
        steps.append(envs.step(act(steps[-1])))
    spec, rows = envs.behavior_specs[RUNNER], [step.behaviors[RUNNER] for step in steps]
    assert spec.action_space == spaces.Dict(
        continuous=spaces.Box(-1, 1, (1,)), discrete=spaces.MultiDiscrete([2, 3])
    )
    assert [step.new_behaviors for step in steps[:5]] == [(RUNNER,), (), (), (GHOST,), ()]

    assert [row.agent_id[1].tolist() for row in rows] == [
        [10, 11], [10, 11], [10, 11, 10], [-1, 11, 10], [-1, 11, 10], [10, 11, -1], [10, 11, -1],
    ]  # fmt: skip
    assert (rows[2].terminated[1].tolist(), rows[2].active[1].tolist()) == ([1, 0, 0], [0, 1, 1])
    assert rows[2].reward[1].tolist() == [2.5, 2.5, 0]
    assert (rows[4].terminated[1].tolist(), rows[4].truncated[1].tolist()) == ([0, 0, 1], [0, 1, 0])
    assert not rows[4].active.any()
    assert not any((step.terminated | step.truncated).any() for step in steps)

    vector, picture = rows[1].obs
    assert vector[1, 0].tolist() == [1, 0.5, 9, 7]
    assert picture[1, 0, :, 0, 0].tolist() == [1, 0, 0]
    assert rows[1].action_mask[1, 0].tolist() == [1, 1, 0, 1, 1]
    assert (rows[3].group_id[1].tolist(), rows[3].group_reward[1].tolist()) == ([0, 5, 5], [0, 0.5, 0.5])
    assert [step.behaviors[GHOST].reward[1, 0] for step in steps[3:]] == [100, 0, 0, 100]
    assert not steps[4].behaviors[GHOST].obs[0].any()
    assert steps[3].infos[1] == {"stats": {"speed": [3.0]}}
    assert envs.stats()["episodes"] == 6


def test_a_player_that_segfaults_is_reported_and_gets_its_parameters_again(make_player, tmp_path):
    envs = make_player(log_dir=tmp_path / "logs")
    step = envs.reset(options={"gravity": 3})
    for _ in range(5):
        step = envs.step(act(step))
    step = envs.step(act(step, push=-1))
    (event,) = envs.events
    assert (event.kind, event.exit_code) == ("simulator_exit", -signal.SIGSEGV)
    assert "SIGSEGV" in event.message
    ghost = step.final.behaviors[GHOST]  # it was between decisions
    assert step.crashed[0]
    assert ghost.present[0, 0]
    assert ghost.truncated[0, 0]
    assert ghost.obs[0].item() == 3
    assert step.behaviors[RUNNER].obs[0][0, 0].tolist() == [0, 0, 3, 20]
    assert not step.behaviors[GHOST].present.any()
    launches = [path.read_text().split() for path in sorted((tmp_path / "logs").glob("player-*.log"))]
    assert len({words[words.index("--mlagents-port") + 1] for words in launches}) == 2


def test_players_of_two_pools_keep_their_logs_apart(make_player, tmp_path):
    for envs in [make_player(log_dir=tmp_path) for _ in range(2)]:
        envs.reset()
    assert len({path.read_text() for path in tmp_path.glob("player-0-0*.log")}) == 2


def test_recycling_truncates_the_live_agents(make_unity, build):
    envs = make_unity(vecenv.unity_player(build), restart=vecenv.RestartPolicy(recycle_episodes=1))
    step = envs.reset()
    while step.final is None:
        step = envs.step(act(step))
    last = step.final.behaviors[RUNNER]
    assert kinds(envs) == ["recycle"]
    assert step.truncated[0]
    assert not step.crashed[0]
    assert step.first[0]
    assert last.truncated[0].tolist() == [0, 1, 1]
    assert last.reward[0].tolist() == [0, 3.5, 3.5]


def test_the_users_own_log_file_and_side_channels_are_kept(make_unity, build, tmp_path):
    def channels():
        from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel

        engine = EngineConfigurationChannel()
        engine.set_configuration_parameters(time_scale=2)
        return [engine]

    player = vecenv.unity_player(build, args=["-LOGFILE", tmp_path / "mine.log"], side_channels=channels)
    assert make_unity(player, log_dir=tmp_path).reset().behaviors[RUNNER].obs[0][0, 0, 3] == 2
    assert (tmp_path / "mine.log").read_text().lower().count("-logfile") == 1


def test_a_config_names_the_python_and_the_side_channels_there(build, tmp_path):
    build.write_text(build.read_text().replace(sys.executable, python := other_python("mlagents")))
    (config := tmp_path / "unity.yaml").write_text(f"""
        factory: vecenv:unity_player
        multi_agent: true
        python: {python}
        env_kwargs: {{file_name: {build}, side_channels: "far_envs:engine_channel"}}
        env_vars: {{PYTHONPATH: {ROOT / "tests/external"}}}
    """)
    with vecenv.make_from_config(config, device=None) as envs:
        assert envs.reset().behaviors[RUNNER].obs[0][0, 0, 3] == 2
    with pytest.raises(TypeError, match="'module:callable'"):
        vecenv.unity_player(build, python=python, side_channels=list)


def test_a_player_that_never_connects_gives_the_port_and_what_to_check(make_unity, build):
    options = {"timeouts": vecenv.Timeouts(start=10), "restart": vecenv.RestartPolicy(max_restarts=0)}
    with pytest.raises(vecenv.StartupError, match=r"did not connect to port \d+.*Behavior Type"):
        make_unity(vecenv.unity_player(build, args=["--silent"]), **options)


def test_the_editor_is_one_env_on_port_5004(make_unity, build):
    with pytest.raises(ValueError, match="Editor is one env"):
        make_unity(vecenv.unity_player(), 2)
    command = [
        "env",
        f"PYTHONPATH={side_packages('unity')}",
        build,
        "--mlagents-port",
        "5004",
        "-logFile",
        "-",
    ]
    with subprocess.Popen(command) as editor:
        try:
            assert make_unity(vecenv.unity_player()).reset().behaviors[RUNNER].active.all()
        finally:
            editor.kill()


def test_a_missing_build_or_package_says_so(make_unity, make_multi, build):
    with pytest.raises(vecenv.StartupError, match="no Unity build at 'nowhere'"):
        make_unity(vecenv.unity_player("nowhere"))
    with pytest.raises(vecenv.StartupError, match="pip install --no-deps"):
        make_multi(vecenv.unity_player(build))


def test_the_example_in_the_docs_runs(build):
    pytest.importorskip("torch")
    (example,) = examples(ROOT / "docs/multi-agent.md", needs="unity")
    run_python(example.replace("builds/3DBall.x86_64", str(build)), env=python_env(side_packages("unity")))


def test_a_rollout_equals_a_step_loop_and_there_are_no_episodes(make_unity, build):
    envs, stepped = (make_unity(vecenv.unity_player(build), 2) for _ in range(2))
    envs.reset()
    batch, step = envs.rollout(act, 6, batch_size=1), stepped.reset()
    for t in range(6):
        step = stepped.step(act(step))
        for name, agents in step.behaviors.items():
            ours, width = batch.result.behaviors[name], agents.reward.shape[1]
            assert ours.agent_id[t, :, :width].tolist() == agents.agent_id.tolist()
            assert ours.reward[t, :, :width].tolist() == agents.reward.tolist()
    kill(envs.workers[0].pid)
    assert envs.rollout(act, 2).result.crashed[0, 0]
    assert batch.episodes == [] == envs.pop_episodes()
    with pytest.raises(ValueError, match="Unity"):
        envs.evaluate(act, 1)


def test_a_dead_player_is_noticed_with_no_supervisor(build):
    program = f"""
        import psutil, vecenv
        policy = vecenv.RestartPolicy(max_restarts=0)
        player = vecenv.unity_player({str(build)!r})
        with vecenv.make_multi_agent(player, num_workers=0, device=None, restart=policy) as envs:
            envs.reset()
            psutil.Process().children()[0].kill()
            envs.step(envs.sample_actions())
    """
    shown = run_python(program, code=1, env=python_env(side_packages("unity")), timeout=60).stderr
    assert "RestartLimitError" in shown
    assert "SIGKILL" in shown
