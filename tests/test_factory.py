"""Making a pool: factories, arguments, the workers' surroundings, and what goes wrong."""

import inspect
import os
import random
import socket
import sys
import threading
from collections import UserDict, UserList

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests.envs import Echo, Runner
from tests.support import (
    SEGFAULT,
    kill,
    kinds,
    linux_only,
    marked_processes,
    python_env,
    run,
    run_python,
    side_packages,
    zeros,
)
from vecenv.testing import FaultyEnv

QUICK = vecenv.RestartPolicy(backoff=0)


@pytest.mark.parametrize(
    ("fault", "words"), [("bug", "planted bug"), ("raise", "planted failure"), ("segfault", SEGFAULT[1])]
)
@pytest.mark.windows
def test_a_constructor_that_fails_names_its_env_and_leaves_nothing(fault, words):
    kwargs = [{}, {}, {"fault": fault, "phase": "init", "launches": None}, {}]
    with pytest.raises(vecenv.StartupError, match=f"Env 2 .* while starting.*{words}") as caught:
        vecenv.make(FaultyEnv, env_kwargs=kwargs, device=None, restart=QUICK)
    assert "faulty.py" in str(caught.value)
    assert not marked_processes()


def test_a_first_reset_that_fails_once_is_retried_on_a_new_port_with_its_seed(make, tmp_path):
    def factory(ctx):
        (tmp_path / str(ctx.port)).touch()
        return FaultyEnv("raise", "reset", ctx=ctx)

    envs = make(factory, 2)
    obs, info = envs.reset(seed=3)
    assert obs[:, 0].tolist() == [FaultyEnv().reset(seed=seed)[0][0] for seed in (3, 4)]
    assert info == {}
    assert kinds(envs) == ["exception"] * 2
    assert len(list(tmp_path.iterdir())) == 4


@pytest.mark.windows
def test_ports_are_free_across_pools_and_restarts(make):
    def factory(ctx):
        env = FaultyEnv(ctx=ctx)
        env.server = socket.create_server(("127.0.0.1", ctx.port))
        return env

    pools = [make(factory, 6, num_workers=2) for _ in range(2)]
    ports = [ctx.port for envs in pools for ctx in envs.get_attr("ctx")]
    kill(pools[0].workers[0].pid)
    pools[0].reset()
    assert len(set(ports)) == 12
    assert kinds(pools[0]) == ["exit"]
    assert not pools[1].events


def test_the_context_and_the_global_generators_follow_the_seed(make, tmp_path):
    def draws(envs):
        return envs.call("run", lambda env: (random.random(), np.random.random()))

    one, other = (make(FaultyEnv, 3, seed=10, wrappers=[Runner], log_dir=tmp_path) for _ in range(2))
    assert [(c.index, c.seed, c.restarts, c.log_dir) for c in one.get_attr("ctx")] == [
        (i, 10 + i, 0, tmp_path) for i in range(3)
    ]
    assert (drawn := draws(one)) == draws(other)
    assert len(set(drawn)) == 3
    assert one.reset()[0][:, 0].tolist() == [FaultyEnv().reset(seed=10 + i)[0][0] for i in range(3)]
    assert len(set(draws(make(FaultyEnv, 3, wrappers=[Runner])))) == 3


def test_a_script_on_standard_input_can_use_its_own_classes_and_ids():
    program = """
import gymnasium, sys, vecenv
class Note:
    pass
class Mine(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(9)
    def reset(self, seed=None, options=None):
        return 7, {"note": Note()}
gymnasium.register("Mine-v0", Mine)
gymnasium.register("Named-v0", "__main__:Mine")
for env in ("Mine-v0", "Mine", "Named-v0", Mine, lambda: gymnasium.make("Mine-v0")):
    with vecenv.make(env, 2, device=None) as envs:
        obs, info = envs.reset()
        print(obs.tolist(), isinstance(info["note"][0], Note))
print("torch" in sys.modules)
"""
    assert run(sys.executable, "-", input=program).stdout == "[7, 7] True\n" * 5 + "False\n"


def test_an_unpicklable_factory_names_the_object_at_fault():
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"env's variable `lock` \(a lock\) cannot be pickled"):
        vecenv.make(lambda: lock and FaultyEnv(), device=None)
    with pytest.raises(TypeError, match=r"env_kwargs\['guard'\]"):
        vecenv.make(FaultyEnv, env_kwargs={"guard": lock}, device=None)


@pytest.mark.windows
def test_a_pool_outlives_the_thread_that_made_it(make):
    made = []
    thread = threading.Thread(target=lambda: made.append(make(FaultyEnv, 2)))
    thread.start()
    thread.join()
    made[0].reset()
    assert made[0].step(zeros(2))[1].tolist() == [1, 1]
    assert not made[0].events


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"env": "CartPol-v1"}, ValueError, "Did you mean: `CartPole`"),
        ({"env": "nowhere:Env-v0"}, vecenv.StartupError, "No module named 'nowhere'"),
        ({"env": "json:Env-v0"}, vecenv.StartupError, "does not know the env id"),
        ({"env": FaultyEnv()}, TypeError, "pass the function or class"),
        ({"env": dict}, vecenv.StartupError, "no known kind of env.*get_avail_actions"),
        ({"env": [FaultyEnv] * 2, "num_envs": 3}, ValueError, "2 entries"),
        ({"num_envs": 0}, ValueError, "at least 1"),
        ({"num_envs": 2.5}, TypeError, "whole number"),
        ({"num_workers": "many"}, ValueError, "'auto'"),
        ({"autoreset_mode": "sometimes"}, ValueError, "same_step"),
        ({"transport": "pigeon"}, ValueError, "zmq"),
        ({"restart": 3}, TypeError, "RestartPolicy"),
        ({"wrappers": Runner}, TypeError, "list of callables"),
        ({"env_vars": {"A": None}}, TypeError, "env_vars"),
        ({"log_dir": os.devnull}, ValueError, "cannot be written"),
        (
            {"num_envs": 2, "num_workers": 1, "memory": vecenv.MemoryPolicy("1GB")},
            ValueError,
            "one env per worker",
        ),
    ],
)
def test_bad_arguments_get_one_clear_error(arguments, error, words):
    with pytest.raises(error, match=words):
        vecenv.make(**{"env": FaultyEnv, "device": None, **arguments})


@pytest.mark.parametrize(
    "build",
    [
        lambda: vecenv.RestartPolicy(max_restarts=-1),
        lambda: vecenv.RestartPolicy(fatal=("ValueError",)),
        lambda: vecenv.Timeouts(step=0),
        lambda: vecenv.Timeouts(step=float("nan")),
        lambda: vecenv.MemoryPolicy(soft_limit="lots"),
        lambda: vecenv.MemoryPolicy(keep_free=0.05),
        lambda: vecenv.MemoryPolicy(keep_free="150%"),
        lambda: vecenv.MemoryPolicy(soft_limit="2GB", hard_limit="1GB"),
        lambda: vecenv.RayCluster(resources_per_worker={"CPU": -1}),
    ],
)
def test_bad_options_are_refused_where_they_are_written(build):
    with pytest.raises((ValueError, TypeError)):
        build()


@pytest.mark.parametrize("workers", [1, 3])
def test_different_spaces_are_a_mismatch_that_shows_both(workers):
    factories = [lambda: Echo(spaces.Box(0, 1, (3,)))] * 2 + [lambda: Echo(spaces.Box(0, 1, (4, 2)))]
    with pytest.raises(vecenv.SpecMismatchError, match=r"env 0 has Box.*\(3,\).*env 2 has Box.*\(4, 2\)"):
        vecenv.make(factories, num_workers=workers, device=None)


def test_envs_are_shared_out_among_workers(make):
    assert [w.env_ids for w in make(FaultyEnv, 5, num_workers=2).workers] == [(0, 1, 2), (3, 4)]
    assert len(make(FaultyEnv, 3).workers) == 3
    assert make(FaultyEnv, 2, num_workers=0).workers[0].pid == os.getpid()


@pytest.mark.windows
def test_workers_get_their_variables_one_thread_and_no_torch(make, tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("VALUE = 5")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "16")

    def look(env):
        variables = [os.environ.get(name) for name in ("RANK", "OMP_NUM_THREADS")]
        return *variables, os.getcwd(), __import__("only_here").VALUE, "torch" in sys.modules

    def variables(worker):
        return {"RANK": worker, **({"OMP_NUM_THREADS": "2", "PYTHONHASHSEED": "7"} if worker else {})}

    envs = make(FaultyEnv, 2, wrappers=[Runner], env_vars=variables)
    assert envs.call("run", look) == (
        ("0", "1", str(tmp_path), 5, False),
        ("1", "2", str(tmp_path), 5, False),
    )
    assert envs.call("run", lambda env: sys.flags.hash_randomization) == (0, 1)


def test_a_python_built_without_memfd_create_works(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os\nvars(os).pop('memfd_create', None)")
    program = "import vecenv; print(vecenv.make('CartPole-v1', 2, device=None).reset()[0].shape)"
    assert run_python(program, env=python_env(tmp_path)).stdout == "(2, 4)\n"


def test_the_caller_is_left_as_it_was():
    run_python("""
        import logging, multiprocessing, os, signal, sys, threading
        def state():
            handlers = [signal.getsignal(number) for number in signal.valid_signals()]
            logs = logging.root.handlers[:], logging.getLogger("vecenv").handlers[:], logging.root.level
            method = multiprocessing.get_start_method(allow_none=True)
            return handlers, signal.pthread_sigmask(signal.SIG_BLOCK, []), logs, method, threading.active_count()
        import gymnasium
        before, environ = state(), dict(os.environ)
        import vecenv
        with vecenv.make("CartPole-v1", 2, device=None) as envs:
            envs.reset()
            assert state() == before and os.environ == environ
        assert not {"torch", "typer", "rich", "pydantic", "ray"} & set(sys.modules)
        assert "gymnasium.envs.classic_control.cartpole" not in sys.modules
    """)


@linux_only
def test_the_descriptor_limit_gives_a_refusal_or_a_working_pool():
    out = run_python("""
        import re, resource, vecenv
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        try:
            vecenv.make("CartPole-v1", 200, num_workers=200, device=None)
        except ValueError as error:
            print(error)
            room = int(re.search(r"room for (\\d+)", str(error))[1])
        with vecenv.make("CartPole-v1", room, num_workers=room, device=None) as envs:
            assert len(envs.reset()[0]) == room > 20 and not envs.events
    """).stdout
    assert "ulimit -n" in out


@pytest.mark.parametrize("version", ["0.23.1", "0.26.2"])
def test_old_gym_envs_work_through_the_same_call(version):
    pytest.importorskip("pygame")
    program = """
        import functools, gym, gymnasium, vecenv
        short = functools.partial(gym.wrappers.TimeLimit, max_episode_steps=5)
        kwargs = {"disable_env_checker": True} if gym.__version__ > "0.24" else {}
        gym.register("Older-v0", entry_point="gym.envs.classic_control:CartPoleEnv")
        for env in ("Older-v0", lambda: gym.make("CartPole-v1", **kwargs)):
            with vecenv.make(env, 2, wrappers=[short, gymnasium.wrappers.RecordEpisodeStatistics], device=None) as envs:
                assert isinstance(envs.single_observation_space, gymnasium.spaces.Box)
                expected = gym.make("CartPole-v1", **kwargs).reset(seed=4)
                assert (envs.reset(seed=3)[0][1] == (expected[0] if kwargs else expected)).all()
                *_, terminated, truncated, info = [envs.step([i % 2] * 2) for i in range(5)][-1]
                assert truncated.all() and not terminated.any() and info["final_info"]["episode"]["l"][0] == 5
                envs.set_attr("gravity", 1.5)
                assert envs.get_attr("gravity") == (1.5, 1.5)
    """
    run_python(program, env=python_env(side_packages(f"gym-{version}")))


def test_gym_021s_interface_is_seeded_through_seed(make, monkeypatch):
    monkeypatch.syspath_prepend(side_packages("gym-0.26.2"))

    def factory():
        import gym

        class Old(gym.Env):
            observation_space = gym.spaces.Tuple(
                [gym.spaces.Discrete(99), gym.spaces.Dict(a=gym.spaces.MultiBinary(1))]
            )
            action_space = gym.spaces.MultiDiscrete([2, 2])

            def seed(self, seed=None):
                self.value = seed

            def reset(self):
                return self.value, {"a": [1]}

            def step(self, action):
                return self.reset(), 1.0, True, {}

        return Old()

    envs = make(factory, 2)
    assert envs.reset(seed=5)[0][0].tolist() == [5, 6]
    assert [flags.tolist() for flags in envs.step(envs.sample_actions())[2:4]] == [[True] * 2, [False] * 2]


def test_the_public_names_are_the_contracts():
    assert set(vecenv.__all__) == {
        "make", "make_multi_agent", "make_from_config", "unity_player", "VectorEnv", "MultiAgentVectorEnv",
        "MultiAgentStep", "AgentBatch", "BehaviorSpec", "EnvContext", "Event", "WorkerStatus", "RestartPolicy",
        "Timeouts", "MemoryPolicy", "RayCluster", "PROGRAMMING_ERRORS", "VecEnvError", "EnvError",
        "StartupError", "RestartLimitError", "SpecMismatchError", "InsufficientMemoryError",
        "PolicyOutput", "Rollout", "MultiAgentRollout", "Episode", "external_env", "replay", "Task",
    }  # fmt: skip
    single, multi = (inspect.signature(f).parameters for f in (vecenv.make, vecenv.make_multi_agent))
    assert list(multi.values())[:-4] == list(single.values())[:-1]
    assert list(multi)[-4:] == ["behavior_of", "max_agents", "state", "pad"]
    assert issubclass(vecenv.VectorEnv, gymnasium.vector.VectorEnv)


def test_any_sequence_or_mapping_will_do(make):
    sizes = UserList([UserDict(observation_space=spaces.Discrete(4))] * 2)
    envs = make(UserList([Echo, Echo]), env_kwargs=sizes, wrappers=UserList([Runner]))
    assert repr(envs).startswith("VectorEnv('Echo', num_envs=2")
    assert envs.single_observation_space == spaces.Discrete(4)
    assert envs.get_attr("before_step") == (None, None)
    assert make("Pendulum-v1", env_kwargs=UserList([{"g": 1}, {"g": 2}])).get_attr("g") == (1, 2)


def test_any_sequence_is_checked_as_a_list_is(make):
    kwargs = UserList([{"g": 1}, {"g": 2}])
    with pytest.raises(ValueError, match="one env_kwargs for all"):
        make("Pendulum-v1", env_kwargs=kwargs, restart=vecenv.RestartPolicy(spares=1))
    with pytest.raises(ValueError, match="one factory and one env_kwargs"):
        make("CartPole-v1", env_kwargs=kwargs, batched=True)


def test_a_hydra_config_arrives_with_the_trainers_interpolations(make):
    def factory(physics):
        return gymnasium.make("Pendulum-v1", g=physics.gravity)

    omegaconf = pytest.importorskip("omegaconf").OmegaConf
    omegaconf.register_resolver("twice", lambda value: 2 * value, replace=True)
    each = [{"physics": {"gravity": "${moon}"}}, {"physics": {"gravity": "${twice:${moon}}"}}]
    config = omegaconf.create({"moon": 1.5, "ids": ["Pendulum-v1"] * 2, "each": each})
    omegaconf.set_readonly(config, True)
    assert make(factory, env_kwargs=config.each).get_attr("g") == (1.5, 3)
    assert make(config.ids).num_envs == 2
