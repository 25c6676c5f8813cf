"""A head and two nodes, each in a network namespace. `test_cluster.py` starts this file."""

import contextlib
import os
import signal

import numpy as np
import psutil
import pytest

import vecenv
from scripts import ray_sandbox
from tests.envs import Echo, Gated, Levels, Runner
from tests.pool.recovery.replaying import Wander, play
from tests.support import (
    ROOT,
    assert_same,
    examples,
    kinds,
    python_env,
    run_python,
    start_python,
    wait_for_spares,
    wait_until,
    zeros,
)
from tests.vector.rollout.policies import assert_same_rollouts, drawing
from tests.vector.rollout.quests import WAYS, Quest, assert_plain, mixed_tasks
from vecenv.testing import BattleEnv, FaultyEnv, SimulatorEnv
from vecenv.transport import zeromq
from vecenv.transport.messages import encode

CLUSTER = vecenv.RayCluster(ray_sandbox.ADDRESS)


@pytest.fixture(scope="module")
def spare_nodes():
    with ray_sandbox.head():
        yield []


@pytest.fixture(autouse=True)
def nothing_left(nodes):
    yield
    wait_until(lambda: not any(map(ours_on, nodes)), "the nodes to be empty")


@pytest.fixture
def nodes(spare_nodes):
    """Two nodes of four CPUs. A test that harms one removes it from the list."""
    while len(spare_nodes) < 2:
        spare_nodes.append(ray_sandbox.Node(cpus=4))
    return spare_nodes


def ours_on(node):
    found = []
    for process in node.processes():
        with contextlib.suppress(psutil.Error):
            if any("vecenv-supervisor" in word or "simulator.py" in word for word in process.cmdline()):
                found.append(process)
    return found


def test_trajectories_equal_those_on_one_machine(make, make_multi, nodes):
    here, there = (make(Echo, 5, num_workers=4, cluster=cluster, seed=0) for cluster in (None, CLUSTER))
    assert sorted(worker.host for worker in there.workers) == sorted([node.host for node in nodes] * 2)
    assert all(worker.memory > 0 for worker in there.workers)
    assert_same(there.reset(), here.reset())
    for _ in range(50):
        assert_same(there.step(zeros(5)), here.step(zeros(5)))
    here, there = (make_multi(BattleEnv, 2, cluster=cluster, seed=0) for cluster in (None, CLUSTER))
    assert_same(there.reset(), here.reset())
    for _ in range(30):
        assert_same(there.step(there.sample_actions()), here.step(here.sample_actions()))


def test_a_rollout_in_the_workers_sends_its_weights_to_each_node_once(make, nodes, monkeypatch):
    weights = np.arange(1 << 17)

    def policy(obs):
        return vecenv.PolicyOutput(drawing(obs).actions, last=np.full(len(obs["place"]), weights[-1]))

    here, there = (make(Wander, 4, num_workers=4, cluster=cluster, seed=0) for cluster in (None, CLUSTER))
    here.reset()
    there.reset()
    sent = []
    monkeypatch.setattr(zeromq, "encode", lambda message: sent.append(encode(message)) or sent[-1])
    for _ in range(2):
        weights += 1
        assert_same_rollouts(*(envs.rollout(policy, 300, where="workers") for envs in (there, here)))
    assert 4 * weights.nbytes < sum(map(len, sent)) < 5 * weights.nbytes
    nodes.pop().kill()
    assert_same_rollouts(*(envs.rollout(policy, 30, where="workers") for envs in (there, here)))


def test_tasks_are_played_on_the_nodes(make):
    envs = make(Quest, 3, cluster=CLUSTER)
    tasks = mixed_tasks(20)
    for policy, options in WAYS.values():
        assert_plain(envs.play(policy, tasks, record=True, **options), tasks, policy)


def test_every_node_has_the_trainers_hash_seed(make, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    pools = [make(FaultyEnv, 2, wrappers=[Runner], cluster=cluster) for cluster in (None, CLUSTER)]
    assert len({one for envs in pools for one in envs.call("run", lambda env: hash("speed"))}) == 1


def test_a_config_names_the_cluster_and_supervision_holds_on_each_node(tmp_path):
    (tmp_path / "cluster.yaml").write_text(f"""
        factory: vecenv.testing:SimulatorEnv
        env_kwargs: [{{fault: segfault}}, {{fault: hang}}, {{leak: 300MB}}, {{}}]
        timeouts: {{step: 15}}
        memory: {{hard_limit: 200MB}}
        cluster: {{address: "{ray_sandbox.ADDRESS}", resources_per_worker: {{CPU: 0.5}}}}
        device: none
    """)
    with vecenv.make_from_config(tmp_path / "cluster.yaml") as envs:
        envs.reset()
        assert envs.step(zeros(4))[4]["crashed"][[0, 1, 3]].tolist() == [True, True, False]
        assert sorted(kinds(envs)) == ["exit", "memory", "timeout"]


def test_the_example_in_the_docs_runs():
    (example,) = examples(ROOT / "docs/cluster.md", needs="ray")
    assert len(set(run_python(example).stdout.split())) == 2


def test_admission_holds_for_each_node(make):
    options = {
        "env_kwargs": {"memory": "100MB"},
        "memory": vecenv.MemoryPolicy(total_limit="330MB"),
        "cluster": CLUSTER,
    }
    with make(SimulatorEnv, 4, **options) as envs:
        assert len(envs.reset()[0]) == 4
    with pytest.raises(vecenv.InsufficientMemoryError, match="2 fit"):
        make(SimulatorEnv, 8, **options).reset()


def test_a_spare_takes_over_with_the_kept_state_and_a_checkpoint_crosses_machines(make):
    policy = vecenv.RestartPolicy(keep_attrs="level", spares=1)
    envs, here = make(Levels, 2, cluster=CLUSTER, restart=policy), make(Levels, 2, restart=policy)
    envs.reset()
    (spare,) = wait_for_spares(envs)
    envs.call("arm", "segfault", "step", 2, env_ids=[0])
    assert [envs.step(zeros(2)) for _ in range(3)][-1][4]["crashed"].tolist() == [True, False]
    assert envs.workers[0].pid == spare
    wait_for_spares(envs)
    here.load_state_dict(envs.state_dict())
    assert here.get_attr("level") == envs.get_attr("level") == (2, 3)


def test_ray_client_is_refused_however_it_was_set_up():
    refusal = "import vecenv; vecenv.make('CartPole-v1', device=None, cluster=vecenv.RayCluster())"
    connected = "import ray.util.client; ray.util.client.ray.is_connected = lambda: True; "
    for program, address in [(refusal, "ray://127.0.0.1:10001"), (connected + refusal, "")]:
        assert "Ray Client cannot" in run_python(program, code=1, env=python_env(RAY_ADDRESS=address)).stderr


def test_missing_resources_are_named(make):
    cluster = vecenv.RayCluster(ray_sandbox.ADDRESS, {"CPU": 1, "starcraft_licence": 1})
    with pytest.raises(vecenv.StartupError, match=r"1 starcraft_licence \(of 0 "):
        make(FaultyEnv, 2, cluster=cluster, timeouts=vecenv.Timeouts(start=3))


def test_each_worker_sees_its_own_gpu(make, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 4}')
        patch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
        node = ray_sandbox.Node(cpus=0)

    def visible():
        return envs.call("run", lambda env: os.environ["CUDA_VISIBLE_DEVICES"])

    options = {
        "cluster": vecenv.RayCluster(ray_sandbox.ADDRESS, {"GPU": 1}),
        "env_vars": lambda worker: {"CUDA_VISIBLE_DEVICES": "9"} if worker == 2 else {},
        "restart": vecenv.RestartPolicy(spares=1),
    }
    try:
        with make(FaultyEnv, 3, wrappers=[Runner], **options) as envs:
            envs.reset()
            first, second, chosen = visible()
            assert len({first, second} & set("4567")) == 2
            assert chosen == "9"
            wait_for_spares(envs)
            envs.call("arm", "segfault", env_ids=[0])
            envs.step(zeros(3))
            assert visible()[0] in set("4567") - {first, second}
    finally:
        node.kill()


def test_another_version_on_a_node_is_named(make, monkeypatch):
    monkeypatch.setattr("vecenv.transport.zeromq.__version__", "99.0")
    with pytest.raises(
        vecenv.StartupError, match=f"has vecenv {vecenv.__version__} .*trainer has vecenv 99.0"
    ):
        make(FaultyEnv, cluster=CLUSTER)


def test_a_killed_supervisor_is_replaced_on_its_node(make, nodes):
    envs = make(SimulatorEnv, 2, cluster=CLUSTER)
    envs.reset()
    hosts = [worker.host for worker in envs.workers]
    node = next(node for node in nodes if node.host == hosts[0])  # Ray may put both workers on one
    next(process for process in ours_on(node) if process.name() == "vecenv-super").kill()
    wait_until(lambda: envs.events)
    assert envs.step(zeros(2))[4]["crashed"].tolist() == [host == node.host for host in hosts]
    assert [worker.host for worker in envs.workers] == hosts


def test_a_trainer_that_pauses_loses_nothing_and_one_that_is_killed_leaves_nothing(nodes):
    trainer = start_python(f"""
        import ctypes, os, signal, vecenv
        from vecenv.testing import SimulatorEnv
        cluster = vecenv.RayCluster({ray_sandbox.ADDRESS!r})
        envs = vecenv.make(SimulatorEnv, 4, env_kwargs=dict(launch="session"), cluster=cluster, device=None)
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        envs.reset()
        stop = "kill -STOP $PPID; sleep 12; kill -CONT $PPID"
        for pause in (lambda: ctypes.PyDLL(None).sleep(12), lambda: os.system(stop)):
            envs.send([0] * 4)
            pause()
            envs.recv()
        print(envs.step([0] * 4)[1].tolist(), envs.events)
        envs.call("arm", "hang")
        envs.step([0] * 4)
    """)
    # Ray also prints here, of nodes that earlier tests have ended.
    assert next(line for line in trainer.stdout if line.startswith("[")) == "[3.0, 3.0, 3.0, 3.0] []\n"
    assert all(map(ours_on, nodes))
    trainer.send_signal(signal.SIGKILL)
    trainer.communicate()


@pytest.mark.parametrize("harm", ["kill", "freeze", "unplug"])
def test_a_lost_node_costs_its_own_episodes_and_no_others(make, nodes, tmp_path, harm):
    options = {"env_kwargs": {"launch": "session", "episode_length": 99_999}, "wrappers": [Gated]}

    def two_on_each_node():
        """Ray may still be freeing an earlier pool's places, and then spreads workers unevenly."""
        envs = make(SimulatorEnv, 4, cluster=CLUSTER, **options)
        return envs if [worker.host for worker in envs.workers].count(nodes[0].host) == 2 else envs.close()

    envs = wait_until(two_on_each_node, "an even spread", timeout=120)
    last, _ = envs.reset(seed=0)
    victim = nodes.pop()
    lost = np.array([worker.host == victim.host for worker in envs.workers])
    try:
        (gate := tmp_path / "gate").touch()
        envs.set_attr("gate", str(gate))
        envs.send([1] * 4)
        getattr(victim, harm)()
        gate.unlink()
        obs, _, _, truncated, info, _ = envs.recv()
        assert lost.sum() == 2
        assert info["crashed"].tolist() == truncated.tolist() == lost.tolist()
        assert_same(np.stack(info["final_obs"][lost]), last[lost])
        assert kinds(envs) == ["lost"] * 2
        assert {worker.host for worker in envs.workers} == {nodes[0].host}
        if harm == "freeze":
            victim.freeze(False)  # its workers now finish the step, and answer

        def step():
            nonlocal obs
            before, (obs, reward, *_) = obs, envs.step([2] * 4)
            assert (obs[:, :3] == before[:, :3] + [0, 1, 2]).all()
            assert (reward == obs[:, 1] + 0.5).all()
            return not ours_on(victim)

        wait_until(step, "the lost node to end its workers")
        assert (obs[~lost, 0] == last[~lost, 0]).all()
        assert len(envs.events) == 2
    finally:
        victim.kill()


def test_the_episodes_of_a_lost_node_go_on_on_another(make, nodes):
    here, there = (make(Wander, 4, num_workers=4, cluster=cluster, seed=0) for cluster in (None, CLUSTER))
    assert_same([there.reset(), play(there, 17)], [here.reset(), play(here, 17)])
    (victim,) = [node for node in nodes if node.host == there.workers[0].host]
    nodes.remove(victim)
    victim.kill()
    assert_same(play(there, 20), play(here, 20))
    assert there.stats()["resumed"] >= 1
