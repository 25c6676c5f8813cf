"""An env's results depend on its seed and actions alone, whatever generators it uses and whoever shares its worker."""

import multiprocessing
import random
import sys

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import vecenv
from tests.support import PORTABLE, kill, other_python, run_python, zeros
from tests.worker.dice import DRAWS, WRAPPERS, Dice, plain_loop

draws = st.sampled_from(sorted(DRAWS.keys() - {"torch"}))
envs_kwargs = st.fixed_dictionaries(
    {
        "build": draws.filter(lambda draw: draw != "np_random"),  # which is seeded only by the first reset
        "reset": draws,
        "steps": st.lists(draws, min_size=1, max_size=5),
        "length": st.integers(1, 5),
    }
)


def rows_of(envs, script):
    rows = [envs.reset()[0].tolist()]
    for entry in script:
        if isinstance(entry, str):
            rows.append(envs.call("promote", entry))
        else:
            obs, reward, terminated, _, _ = envs.step([entry] * envs.num_envs)
            rows.append(list(zip(obs.tolist(), reward.tolist(), terminated.tolist())))
    return [list(column) for column in zip(*rows)]


def in_own_processes(jobs):
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as processes:
        rows = processes.starmap(plain_loop, jobs, chunksize=1)
        # The block's end sends SIGTERM, which a fork ignores once an earlier test has started SDL.
        processes.close()
        processes.join()
    return rows


@pytest.mark.filterwarnings("ignore:.*fork")
@settings(max_examples=25, phases=[Phase.generate])
@given(
    kwargs=st.lists(envs_kwargs, min_size=1, max_size=5),
    wrapper_names=st.lists(st.sampled_from(sorted(WRAPPERS)), unique=True),
    script=st.lists(st.integers(0, 1) | st.integers(0, 1) | draws, min_size=8, max_size=24),
    seed=st.integers(0, 2**31),
    num_workers=st.sampled_from([1, 1, 2, 0, 5]),
    transport=st.sampled_from(["zmq"] if PORTABLE else ["shared_memory", "zmq"]),
)
def test_each_envs_rows_equal_a_plain_loops_in_a_process_of_its_own(
    kwargs, wrapper_names, script, seed, num_workers, transport
):
    expected = in_own_processes([(seed + i, own, wrapper_names, script) for i, own in enumerate(kwargs)])
    options = {"num_workers": num_workers, "transport": transport, "seed": seed, "device": None}
    wrappers = [WRAPPERS[name] for name in wrapper_names]
    with vecenv.make(Dice, env_kwargs=kwargs, wrappers=wrappers, **options) as envs:
        assert rows_of(envs, script) == expected


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("build", ["torch", "nothing"])
def test_so_do_those_of_envs_that_import_torch_late(make, num_workers, build):
    torch = pytest.importorskip("torch")
    kwargs = {"build": build, "steps": ["nothing", "torch"]}
    envs = make(Dice, 3, env_kwargs=kwargs, num_workers=num_workers, seed=4)
    with torch.random.fork_rng([]):
        expected = [plain_loop(4 + i, kwargs, [], [0] * 6) for i in range(3)]
    assert rows_of(envs, [0] * 6) == expected


def test_the_callers_generators_are_left_as_they_were(make):
    torch = pytest.importorskip("torch")

    def seed_and_draw():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        random.gauss(0, 1), np.random.normal()  # which each leave a second value behind

    def draw():
        return random.gauss(0, 1), random.random(), np.random.normal(), np.random.rand(), torch.rand(1).item()

    seed_and_draw()
    expected = draw()
    seed_and_draw()
    kwargs = {"build": "reseed", "reset": "normal", "steps": ["gauss", "torch", "numpy"]}
    envs = make(Dice, 2, env_kwargs=kwargs, num_workers=0)
    rows_of(envs, [0, 0, "random", 0, 0])
    envs.load_state_dict(envs.state_dict())
    envs.close()
    assert draw() == expected


def test_a_script_that_imports_the_functions_by_name_gets_each_envs_own():
    run_python("""
        from random import gauss, random, Random
        from numpy.random import rand, RandomState
        import vecenv
        from vecenv.testing import FaultyEnv
        class Env(FaultyEnv):
            def draw(self):
                return gauss(0, 1), random(), rand()
        with vecenv.make(Env, 2, num_workers=1, seed=3, device=None) as envs:
            for seed, drawn in enumerate(envs.call("draw"), 3):
                own = Random(seed)
                assert drawn == (own.gauss(0, 1), own.random(), RandomState(seed).rand())
    """)


def test_what_a_module_draws_as_it_is_imported_is_no_envs_concern(make, tmp_path, monkeypatch):
    (tmp_path / "greedy.py").write_text("import random, numpy\nrandom.random()\nnumpy.random.seed(0)")
    monkeypatch.syspath_prepend(tmp_path)

    def factory():
        __import__("greedy")
        return Dice("by name")

    together, apart = (make(factory, 2, num_workers=count, seed=0).reset()[0] for count in (1, 2))
    assert together.tolist() == apart.tolist()
    assert together[0, 0] != together[1, 0]


def test_a_pool_with_no_seed_takes_that_of_its_first_reset(make):
    one, other = (make(Dice, 2, env_kwargs={"reset": "by name"}, num_workers=count) for count in (1, 2))
    assert one.reset(seed=7)[0].tolist() == other.reset(seed=7)[0].tolist()


def test_several_agents_have_their_own_too(make_multi):
    pools = [make_multi(Dice, 3, env_kwargs={"steps": ["by name"]}, num_workers=n, seed=0) for n in (1, 3)]
    for envs in pools:
        envs.reset()
    together, apart = (envs.step({"agent": zeros((3, 1))}).behaviors["agent"].obs for envs in pools)
    assert together.tolist() == apart.tolist()


def test_they_go_on_through_a_recycling_and_do_not_repeat_after_a_crash(make):
    kwargs = {"steps": ["by name"], "length": 2}
    plain = make(Dice, env_kwargs=kwargs, seed=0)
    recycled = make(Dice, env_kwargs=kwargs, seed=0, restart=vecenv.RestartPolicy(recycle_episodes=1))
    (rows,) = rows_of(recycled, [0] * 7)
    assert [rows] == rows_of(plain, [0] * 7)
    kill(recycled.workers[0].pid)
    later = [recycled.step([0])[1][0] for _ in range(7)]
    assert not set(later) & {reward for _, reward, _ in rows[1:]}


@pytest.mark.parametrize("python", ["this", "numpy-only"])
def test_those_of_another_python_are_seeded_and_saved(make, tmp_path, python):
    (tmp_path / "far_dice.py").write_text(
        "import random, numpy\n"
        "class Dice:\n"
        "    def get_env_info(self):\n"
        "        return dict(n_agents=1, obs_shape=1, state_shape=1, n_actions=1)\n"
        "    reset = step = get_obs = get_state = get_avail_actions = get_env_info\n"
        "    def draw(self):\n"
        "        return random.gauss(0, 1), float(numpy.random.normal())\n"
    )
    python = sys.executable if python == "this" else other_python(python)
    factory = vecenv.external_env("far_dice:Dice", python, {"PYTHONPATH": str(tmp_path)})
    with vecenv.make_multi_agent(factory, seed=2, device=None) as envs:
        assert envs.call("draw") == ((random.Random(2).gauss(0, 1), np.random.RandomState(2).normal()),)
        state = envs.state_dict()
        second = envs.call("draw")
        envs.load_state_dict(state)
        assert envs.call("draw") == second
