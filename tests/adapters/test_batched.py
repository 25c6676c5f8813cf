"""`batched=True`: envs that are already vectorized."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import vecenv
from tests.envs import Echo
from tests.support import ROOT, assert_same, examples, kill, kinds, marked_processes, run_python, zeros
from tests.vector.rollout.policies import assert_same_rollouts, remembered
from tests.vector.rollout.test_rollouts import CHOICES, NESTED, assert_equals_step_loop
from vecenv.system.trees import system
from vecenv.testing import FaultyEnv

MODES = {"same_step": "SameStep", "next_step": "NextStep"}
autoreset = pytest.mark.parametrize("mode", MODES)


def vector_of(single, mode):
    return lambda num_envs: SyncVectorEnv([single] * num_envs, autoreset_mode=MODES[mode])


def faulty(mode, **options):
    """Envs with episodes of 2, 3, 4 and so on steps. Env 0 has the fault."""

    def factory(num_envs, ctx):
        each = [
            functools.partial(FaultyEnv, episode_length=2 + i, ctx=ctx, **({} if i else options))
            for i in range(ctx.index, ctx.index + num_envs)
        ]
        return SyncVectorEnv(each, autoreset_mode=MODES[mode])

    return factory


def ale(mode):
    pytest.importorskip("ale_py")
    options = {"autoreset_mode": MODES[mode], "max_num_frames_per_episode": 60, "noop_max": 9}
    return functools.partial(gymnasium.make_vec, "ale_py:ALE/Pong-v5", **options)


def envpool_cartpole():
    pytest.importorskip("envpool")

    def factory(num_envs, ctx=None):
        import envpool

        return envpool.make_gymnasium("CartPole-v1", num_envs=num_envs, seed=ctx.seed if ctx else 4)

    return factory


REAL = {
    "NumPy CartPole": lambda: functools.partial(gymnasium.make_vec, "CartPole-v1"),
    "ALE, next-step": lambda: ale("next_step"),
    "ALE, same-step": lambda: ale("same_step"),
    "EnvPool": envpool_cartpole,
}


@pytest.mark.filterwarnings("ignore:.*cannot take a seed", "ignore:EnvPool seeds")
@pytest.mark.parametrize("name", REAL)
def test_a_real_one_equals_itself_alone(make, transport, name):
    factory = REAL[name]()
    envs, alone = (
        make(factory, 3, batched=True, num_workers=1, seed=4, transport=transport),
        factory(num_envs=3),
    )
    assert envs.autoreset_mode == alone.metadata["autoreset_mode"] == envs.metadata["autoreset_mode"]
    assert_same(envs.reset()[0], alone.reset(seed=4)[0])
    for _ in range(60):
        actions = envs.sample_actions()
        (obs, reward, *flags, info), (want, want_reward, *want_flags, want_info) = (
            envs.step(actions),
            alone.step(actions),
        )
        assert_same((obs, flags, reward), (want, want_flags, want_reward.astype(float)))
        for i in np.flatnonzero(flags[0] | flags[1]) if "final_obs" in want_info else ():
            assert_same(info["final_obs"][i], want_info["final_obs"][i])
        for key in want_info.keys() - {"final_obs", "players"}:
            assert_same(info[key], want_info[key])
    assert len(envs.pop_episodes()) >= 3
    alone.close()


@pytest.mark.parametrize("name", REAL)
def test_a_real_one_survives_a_kill(make, name):
    envs, spared = (make(REAL[name](), 4, batched=True, num_workers=2, seed=0) for _ in range(2))
    before = envs.reset()[0]
    spared.reset()
    kill(envs.workers[0].pid)
    batch, want = (one.rollout(lambda obs: zeros(len(obs)), 40) for one in (envs, spared))
    assert batch.crashed[0].tolist() == [True, True, False, False]
    assert batch.crashed.sum() == 2
    assert_same(batch.next_obs[0, :2], before[:2])
    assert_same((batch.obs[:, 2:], batch.valid[:, 2:]), (want.obs[:, 2:], want.valid[:, 2:]))
    assert batch.valid[2:, :2].mean() > 0.8
    assert [e.env_ids for e in envs.events] == [(0, 1)]


@autoreset
@pytest.mark.parametrize("workers", [0, 1, 3])
def test_a_vector_of_plain_envs_equals_a_pool_of_them(make, transport, mode, workers):
    single = functools.partial(Echo, NESTED, CHOICES)
    envs = make(vector_of(single, mode), 7, batched=True, num_workers=workers, transport=transport)
    plain = make(single, 7, autoreset_mode=mode, num_workers=0)
    assert_same(envs.reset(seed=1), plain.reset(seed=1))
    for _ in range(30):
        actions = plain.sample_actions()
        assert_same(envs.step(actions), plain.step(actions))
    assert envs.pop_episodes() == plain.pop_episodes()


@autoreset
@pytest.mark.parametrize(
    ("chosen", "fault"),
    [({}, "kill"), ({"batch_size": 1}, "raise"), ({"reproducible": True}, "kill")],
    ids=str,
)
def test_a_rollout_equals_a_step_loop_through_a_failure(make, transport, mode, chosen, fault):
    options = {"num_envs": 7, "num_workers": 3, "batched": True, "transport": transport}
    envs = assert_equals_step_loop(make, faulty(mode, fault=fault, after=7), chosen=chosen, **options)
    (event,) = envs.events
    assert event.env_ids == (0, 1, 2)
    assert event.message.startswith("Envs 0, 1, 2 (worker 0) failed in step")


@autoreset
@pytest.mark.filterwarnings("ignore:No step has given")
def test_a_rollout_in_the_workers_equals_one_in_the_trainer(make, transport, mode):
    def run(env, where):
        envs = make(env, 5, num_workers=2, batched=True, transport=transport, seed=0)
        return remembered(envs, where, infos="luck")

    for env in (
        vector_of(functools.partial(Echo, NESTED, CHOICES), mode),
        faulty(mode, fault="raise", after=7),
    ):
        assert_same_rollouts(run(env, "workers"), run(env, "trainer"))


@autoreset
def test_a_rollout_keeps_infos_on_a_device(make, mode, device):
    factory = vector_of(functools.partial(Echo, NESTED, CHOICES), mode)
    assert_equals_step_loop(
        make, factory, keys=("luck",), device=device, num_envs=5, num_workers=2, batched=True
    )


def test_a_crash_between_one_envs_episodes_ends_only_the_others(make, transport):
    envs = make(faulty("next_step"), 2, batched=True, num_workers=1, transport=transport)
    envs.reset()
    assert [envs.step([0, 0])[1].tolist() for _ in range(2)] == [[1, 1], [2, 2]]
    kill(envs.workers[0].pid)
    assert envs.step([0, 0])[4]["crashed"].tolist() == [True, True]
    assert [envs.step([0, 0])[0][:, 1].tolist() for _ in range(2)] == [[0, 0], [1, 1]]
    assert [(e.env_id, e.length, e.crashed) for e in envs.pop_episodes()] == [(0, 2, False), (1, 2, True)]


def test_a_hang_and_a_bug_concern_the_whole_worker(make):
    options = {"batched": True, "num_workers": 2, "timeouts": vecenv.Timeouts(step=1)}
    envs = make(faulty("same_step", fault="hang"), 4, **options)
    envs.reset()
    assert envs.step(zeros(4))[4]["crashed"].tolist() == [1, 1, 0, 0]
    assert kinds(envs) == ["timeout"]
    envs = make(faulty("same_step", fault="bug"), 4, **options)
    envs.reset()
    with pytest.raises(vecenv.EnvError, match="a planted bug") as caught:
        envs.step(zeros(4))
    assert caught.value.env_ids == (0, 1)
    assert envs.recv()[5].tolist() == [2, 3]
    envs.reset()
    assert envs.step(zeros(4))[1].tolist() == [1] * 4


@autoreset
def test_an_evaluation_gives_each_env_its_share(make, mode):
    envs = make(faulty(mode), 4, batched=True, num_workers=2)
    played = envs.evaluate(lambda obs: zeros(len(obs)), 5)
    assert [(e.env_id, e.length) for e in played] == [(0, 2), (0, 2), (1, 3), (2, 4), (3, 5)]


def test_an_id_with_vector_wrappers_calls_and_whole_workers(make):
    wrappers = [gymnasium.wrappers.vector.RecordEpisodeStatistics]
    envs = make("CartPole-v1", 4, batched=True, num_workers=2, wrappers=wrappers)
    envs.set_attr("gravity", [1.0, 1.0, 2.0, 2.0])
    kill(envs.workers[1].pid)
    envs.async_reset(seed=0)
    first = envs.recv(2)[5]
    assert first.tolist() in ([0, 1], [2, 3])
    assert envs.get_attr("gravity", [3, 0, 2, 1]) == (2, 1, 2, 1)
    envs.send([0, 0], first)
    envs.recv()
    envs.reset(options={"reset_mask": np.isin(range(4), first)})
    episodes = envs.rollout(lambda obs: zeros(len(obs)), 30).episodes
    assert len(episodes) > 4
    assert all(e.info["episode"]["l"] == e.length for e in episodes)
    for use in (
        lambda: envs.reset(seed=[0, 1, 2, 3]),
        lambda: envs.reset(options={"reset_mask": np.array([True, False, True, True])}),
        lambda: envs.send([0], [1]),
        lambda: envs.get_attr("gravity", [0, 2]),
        lambda: envs.set_attr("gravity", [1, 2, 3, 3]),
        lambda: envs.set_reset_options({}, [3]),
        lambda: (envs.send(zeros(4)), envs.recv(3)),
    ):
        with pytest.raises(ValueError, match="batched=True"):
            use()


def test_one_worker_for_each_core_and_a_config(tmp_path):
    (path := tmp_path / "batched.yaml").write_text(
        "env: CartPole-v1\nnum_envs: 5000\nbatched: true\ndevice: none\n"
    )
    with vecenv.make_from_config(path) as envs:
        assert len(envs.workers) == system.usable_cores()
        assert len(np.unique(envs.reset()[0], axis=0)) == 5000


def test_the_example_with_envpool_runs():
    pytest.importorskip("envpool")
    run_python(*examples(ROOT / "docs/batched.md", needs="envpool"))


def test_infos_with_no_entry_for_each_env_hold_for_all(make):
    def factory(num_envs, ctx):
        env = gymnasium.make_vec("CartPole-v1", num_envs)
        info = {"fps": 30 + ctx.index / 4, "map": "town", "big": bytes(50_000)}
        env.reset = lambda reset=env.reset: (reset()[0], {**info, "own": [1, 2]} if ctx.index else info)
        return env

    info = make(factory, 4, batched=True, num_workers=2).reset()[1]
    assert info["fps"].tolist() == [30, 30, 30.5, 30.5]
    assert info["map"].tolist() == ["town"] * 4
    assert (info["own"].tolist(), info["_own"].tolist()) == ([None, None, 1, 2], [0, 0, 1, 1])


@pytest.mark.parametrize(
    ("env", "options", "error", "message"),
    [
        ("CartPole-v1", {"autoreset_mode": "same_step"}, ValueError, "next_step mode, not in same_step"),
        ("CartPole-v1", {"restart": vecenv.RestartPolicy(recycle_episodes=2)}, ValueError, "batched=True"),
        ("CartPole-v1", {"memory": vecenv.MemoryPolicy(soft_limit="1GB")}, ValueError, "batched=True"),
        ("CartPole-v1", {"env_kwargs": {"num_envs": 2}}, ValueError, "leave it out"),
        ("CartPole-v1", {"batched": "yes"}, TypeError, "True or False"),
        (["CartPole-v1"] * 4, {}, ValueError, "one factory"),
        ("Pendulum-v1", {}, ValueError, "no vector_entry_point"),
        (lambda num_envs: FaultyEnv(), {}, vecenv.StartupError, "needs a vector env.*not a FaultyEnv"),
        (lambda: FaultyEnv(), {}, vecenv.StartupError, "num_envs"),
        (
            lambda num_envs: SyncVectorEnv([FaultyEnv] * 3),
            {},
            vecenv.StartupError,
            "num_envs=2, but its env has 3",
        ),
        (vector_of(lambda: Echo(spaces.Text(3)), "next_step"), {}, vecenv.StartupError, "fixed shapes"),
        (
            lambda: SyncVectorEnv([FaultyEnv] * 3),
            {"batched": False},
            vecenv.StartupError,
            "pass batched=True",
        ),
    ],
)
def test_what_cannot_work_is_refused(env, options, error, message):
    with pytest.raises(error, match=message):
        vecenv.make(env, 4, **{"batched": True, "num_workers": 2, "device": None, **options})
    assert not marked_processes()
