"""send and recv, resets, calls and statistics."""

import gymnasium
import numpy as np
import pytest

import vecenv
from tests.envs import Echo, Gated
from tests.support import assert_same, kill, wait_until, zeros
from vecenv.testing import FaultyEnv


def close_gate(envs, path, env):
    path.touch()
    envs.set_attr("gate", str(path), env_ids=[env])


@pytest.mark.windows
def test_first_ready_stepping_goes_on_past_a_straggler(make, transport, tmp_path):
    envs = make(FaultyEnv, 3, wrappers=[Gated], transport=transport)
    envs.reset(seed=0)
    close_gate(envs, tmp_path / "gate", 1)
    envs.send([1, 1, 1])
    served = []
    for _ in range(12):
        obs, reward, _, _, _, ids = envs.recv(batch_size=1)
        served += ids.tolist()
        assert ids.dtype == np.int64
        assert obs[0, 1] == served.count(ids[0])
        assert reward[0] == obs[0, 1] + 0.25
        envs.send([1], ids)
    assert 1 not in served
    with pytest.raises(TimeoutError):
        envs.recv(timeout=0.05)
    (tmp_path / "gate").unlink()
    obs, *_, ids = envs.recv()
    assert ids.tolist() == [0, 1, 2]
    assert obs[:, 1].tolist() == [served.count(0) + 1, 1, served.count(2) + 1]


def test_results_come_oldest_first_and_call_keeps_them(make, transport):
    envs = make(FaultyEnv, 4, num_workers=2, transport=transport)
    envs.reset(seed=0)
    for env in (3, 0, 2, 1):
        envs.send([env % 3], [env])
        assert envs.get_attr("resets", [env]) == (1,)
    obs, *_, ids = envs.recv(batch_size=4)
    assert ids.tolist() == [3, 0, 2, 1]
    assert obs[:, 2].tolist() == [0, 0, 2, 1]


def test_any_order_of_sends_gives_each_env_its_own_trajectory(make, transport, mode):
    options = {"autoreset_mode": "next_step" if mode == "disabled" else mode, "seed": 0}
    together = make(Echo, 5, num_workers=0, **options)
    together.reset()
    expected = [together.step(zeros(5)) for _ in range(80)]
    envs = make(Echo, 5, num_workers=2, transport=transport, **options)
    envs.reset()
    envs.send(zeros(5))
    rng, counts = np.random.default_rng(0), zeros(5)
    for _ in range(60):
        obs, reward, _, _, info, ids = envs.recv(batch_size=int(rng.integers(1, 6)))
        for row, env in enumerate(ids):
            want = expected[counts[env]]
            assert_same((obs[row], reward[row]), (want[0][env], want[1][env]))
            assert_same(info.get("final_obs", [None] * 5)[row], want[4].get("final_obs", [None] * 5)[env])
        counts[ids] += 1
        envs.send(zeros(len(ids)), rng.permutation(ids))


def test_misuse_is_refused_and_changes_nothing(make):
    envs = make(FaultyEnv, 3)
    with pytest.raises(ValueError, match=r"reset\(\) first"):
        envs.step(zeros(3))
    with pytest.raises(ValueError, match="no earlier observation"):
        envs.reset(options={"reset_mask": np.array([True, False, False])})
    envs.async_reset(seed=0)
    _, reward, terminated, truncated, _, _ = envs.recv()
    assert not (reward.any() or terminated.any() or truncated.any())
    envs.send([1], [0])
    for misuse, words in [
        (lambda: envs.send([1, 1], [1, 1]), "repeat"),
        (lambda: envs.send([1], [3]), "between 0 and 2"),
        (lambda: envs.send([1], [-1]), "between 0 and 2"),
        (lambda: envs.send([1], [True]), "whole numbers"),
        (lambda: envs.send([2, 2], [1, 0]), "env 0 cannot be sent more"),
        (lambda: envs.recv(batch_size=2), "only 1 envs are running"),
        (lambda: envs.recv(batch_size=0), "at least 1"),
        (lambda: envs.reset(seed=[1, 2]), "2 seeds for 3"),
        (lambda: envs.reset(options={"reset_mask": np.ones(2, bool)}), "shape"),
        (lambda: envs.call("step", 0), "behind the pool's back"),
    ]:
        with pytest.raises(ValueError, match=words):
            misuse()
    assert envs.recv()[0][:, 1:3].tolist() == [[1, 1]]
    with pytest.raises(ValueError, match="no env is running"):
        envs.recv()
    envs.close()
    with pytest.raises(vecenv.VecEnvError, match="closed"):
        envs.step(zeros(3))


def test_reset_discards_running_steps(make, transport):
    envs = make(FaultyEnv, 3, num_workers=2, transport=transport)
    first, _ = envs.reset(seed=0)
    envs.send(zeros(3))
    again, _ = envs.reset(seed=0)
    assert_same(again[:, :3], first[:, :3])
    assert envs.step(zeros(3))[0][:, 1].tolist() == [1, 1, 1]


def test_partial_reset_returns_all_rows_and_leaves_the_callers_dict(make):
    envs = make(FaultyEnv, 3, env_kwargs={"episode_length": 1}, autoreset_mode="disabled")
    envs.reset(seed=0)
    last = envs.step(zeros(3))[0]
    options = {"reset_mask": np.zeros(3, bool)}
    assert_same(envs.reset(options=options), (last, {}))
    options["reset_mask"][1] = True
    assert envs.reset(options=options)[0][:, 1].tolist() == [1, 0, 1]
    assert list(options) == ["reset_mask"]
    with pytest.raises(ValueError, match="envs 0, 2 finished"):
        envs.step(zeros(3))


def test_there_is_exactly_one_reset_for_each_episode(make, mode):
    envs = make(FaultyEnv, 2, env_kwargs={"episode_length": 2}, autoreset_mode=mode)
    assert envs.get_attr("resets") == (0, 0)
    envs.reset()
    while envs.stats()["episodes"] < 6:
        if mode == "disabled" and envs.stats()["steps"] in (4, 8):
            envs.reset()
        envs.step(zeros(2))
    assert envs.get_attr("resets") == ((4, 4) if mode == "same_step" else (3, 3))


def test_reset_options_apply_to_automatic_resets_too(make):
    envs = make(Echo, 2)
    envs.set_reset_options({"level": 1, "wind": 0}, env_ids=[1])
    envs.reset(seed=0, options={"wind": 5})
    wait_until(lambda: envs.step(zeros(2)) and min(map(len, envs.get_attr("options"))) > 1)
    assert [seen[:2] for seen in envs.get_attr("options")] == [
        [{"wind": 5}, None],
        [{"level": 1, "wind": 5}, {"level": 1, "wind": 0}],
    ]


@pytest.mark.parametrize("workers", [0, 2])
def test_calls_reach_through_wrappers_and_fail_alone(make, workers):
    envs = make("CartPole-v1", 3, num_workers=workers)
    envs.reset(seed=0)
    envs.set_attr("gravity", [1.0, 2.0], env_ids=[2, 0])
    assert envs.get_attr("gravity") == (2.0, 9.8, 1.0)
    assert envs.call("get_wrapper_attr", name="gravity", env_ids=[2, 1]) == (1.0, 9.8)
    with pytest.raises(AttributeError, match=r"Env 0 .*nonsense") as caught:
        envs.get_attr("nonsense")
    assert isinstance(caught.value, vecenv.EnvError)
    with pytest.raises(ValueError, match="2 values for 3"):
        envs.set_attr("gravity", [1, 2])
    assert envs.step(zeros(3))[1].tolist() == [1, 1, 1]
    assert not envs.events


def test_render_gives_each_envs_frame(make):
    pytest.importorskip("pygame")
    envs = make("CartPole-v1", 2, env_kwargs={"render_mode": "rgb_array"})
    envs.reset(seed=0)
    alone = gymnasium.make("CartPole-v1", render_mode="rgb_array")
    alone.reset(seed=1)
    assert envs.render_mode == "rgb_array"
    assert_same(envs.render()[1], alone.render())


def test_stats_count_steps_episodes_and_restarts(make):
    envs = make(FaultyEnv, 2, env_kwargs={"episode_length": 3, "step_time": 0.002})
    envs.reset()
    for _ in range(7):
        envs.step(zeros(2))
    kill(envs.workers[0].pid)
    envs.step(zeros(2))
    stats = envs.stats()
    assert (stats["steps"], stats["episodes"], stats["restarts"]) == (16, 4, 1)
    assert (stats["recent_returns"], stats["recent_lengths"]) == ([6.0] * 4, [3] * 4)
    assert stats["steps_per_second"] > 0
    assert 0.002 <= stats["step_time"]["p50"] <= stats["step_time"]["p99"]


def test_sampled_actions_are_legal_and_follow_the_seed(make):
    one, other = (make("Pendulum-v1", 3, seed=4, num_workers=0) for _ in range(2))
    assert_same(actions := one.sample_actions(), other.sample_actions())
    assert actions in one.action_space
    assert one.behavior_specs["agent"].action_space == one.single_action_space


def test_min_size_returns_all_that_are_ready(make, make_multi, transport, tmp_path):
    for maker, actions in ((make, zeros(4)), (make_multi, {"agent": zeros((4, 1))})):
        envs = maker(FaultyEnv, 4, wrappers=[Gated], transport=transport)
        envs.reset()
        gate = tmp_path / "gate"
        gate.touch()
        envs.set_attr("gate", str(gate), env_ids=[1])
        envs.send(actions)
        envs.get_attr("resets", env_ids=[0, 2, 3])  # which waits for their steps
        with pytest.raises(TimeoutError):
            envs.recv(min_size=4, timeout=0)
        result = envs.recv(min_size=1)
        assert sorted(getattr(result, "env_ids", None) if maker is make_multi else result[5]) == [0, 2, 3]
        with pytest.raises(ValueError, match="min_size is 2, but only 1"):
            envs.recv(min_size=2)
        with pytest.raises(ValueError, match="not both"):
            envs.recv(1, min_size=1)
        gate.unlink()


def test_reset_takes_a_list_with_options_for_each_env(make):
    envs = make("CartPole-v1", 3, num_workers=1)
    options = [{"low": 0.25, "high": 0.25}, None, {"low": 0.5, "high": 0.5}]
    obs, _ = envs.reset(options=options)
    assert obs[::2, 0].tolist() == [0.25, 0.5]
    assert abs(obs[1, 0]) <= 0.05
    for bad, words in [
        (options[:2], "2 options for 3 envs"),
        ([1, 2, 3], "a list with one"),
        ([{"reset_mask": 1}] * 3, "one dict"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            envs.reset(options=bad)
