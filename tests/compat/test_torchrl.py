"""`PoolEnv`, in the real TorchRL."""

import functools

import gymnasium
import pytest
from gymnasium import spaces

from tests.adapters.envs import tictactoe
from tests.envs import Echo
from tests.support import kill
from vecenv.testing import BattleEnv, FaultyEnv

torch, collectors = pytest.importorskip("torch"), pytest.importorskip("torchrl.collectors")
from tensordict.nn import TensorDictModule  # noqa: E402
from torchrl.envs import (  # noqa: E402
    ActionMask,
    GymWrapper,
    MultiAction,
    RewardSum,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    check_env_specs,
)

from vecenv.compat.torchrl import PoolEnv  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
NESTED = spaces.Dict(
    image=spaces.Box(0, 255, (2, 2), "uint8"),
    more=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]),
    speed=spaces.Box(-1, 1, (2,), "float64"),
)


def collect(env, frames, batches, between=lambda: None, policy=None):
    kind = getattr(collectors, "Collector", None) or collectors.SyncDataCollector
    collector = kind(env, policy, frames_per_batch=frames, total_frames=frames * batches, trust_policy=True)
    result = torch.cat([(batch.clone(), between())[0] for batch in collector], 1)
    collector.shutdown()
    return result


def test_the_specs_hold_for_one_agent(make, mode):
    for env, kwargs in [("Pendulum-v1", {}), (Echo, {"observation_space": NESTED, "action_space": NESTED})]:
        check_env_specs(PoolEnv(make(env, 2, env_kwargs=kwargs, device="cpu", autoreset_mode=mode)))


def test_the_specs_hold_for_several_agents(make_multi, mode):
    tasks = pytest.importorskip("mpe2.simple_speaker_listener_v4")
    check_env_specs(PoolEnv(make_multi(BattleEnv, 2, device="cpu", autoreset_mode=mode)))
    check_env_specs(env := PoolEnv(make_multi(tasks.parallel_env, 2, device="cpu", autoreset_mode=mode)))
    assert set(env.action_keys) == {("speaker", "action"), ("listener", "action")}


def test_a_collector_gets_each_transition_once_and_sees_a_crash(make, mode):
    kwargs = [{"episode_length": length} for length in (3, 5, 50)]
    pool = make(FaultyEnv, env_kwargs=kwargs, device="cpu", autoreset_mode=mode, seed=0, copy=False)
    env = PoolEnv(pool).append_transform(StepCounter())
    batch = collect(env, 36, 2, lambda: pool.events or kill(pool.workers[2].pid))
    before, after, crashed = (
        batch["observation"],
        batch["next", "observation"],
        batch["next", "crashed"][..., 0],
    )
    assert crashed.nonzero().tolist() == [[2, 12]]
    assert batch["next", "truncated"][2, 12]
    assert pool.closed
    assert (before[..., 1] == batch["step_count"][..., 0]).all()
    assert not batch["crashed"][:2].any()
    assert (after[..., 0] == before[..., 0]).all()
    assert (after[..., 1] == before[..., 1] + ~crashed).all()
    assert (batch["next", "reward"][..., 0] == (after[..., 1] + batch["action"] / 4) * ~crashed).all()
    assert before[0, :, 3].tolist() == [1 + step // 3 for step in range(24)]  # one reset for each episode


def test_a_collector_plays_legal_actions_in_groups(make_multi, mode):
    pool = make_multi(BattleEnv, 2, device="cpu", autoreset_mode=mode, env_kwargs={"episode_limit": 4})
    env = PoolEnv(pool).append_transform(RewardSum([("agent", "reward")], [("agent", "return")], ["_reset"]))
    env.append_transform(ActionMask(("agent", "action"), ("agent", "action_mask")))
    batch = collect(env, 20, 2, lambda: pool.events or kill(pool.workers[0].pid), env.rand_action)
    assert batch["agent"].batch_size == (2, 20, 3)
    assert batch["state"].shape == (2, 20, 9)
    assert batch["agent", "action_mask"].gather(-1, batch["agent", "action"][..., None]).all()
    assert batch["next", "crashed"].sum() == 1
    assert batch["next", "done"][1].sum() == 5


def test_seeds_repeat_and_a_pool_with_no_device_is_refused(make):
    env, plain = PoolEnv(make("CartPole-v1", 2, device="cpu", seed=3)), make("CartPole-v1", 2, device="cpu")
    assert env.reset()["observation"].equal(plain.reset(seed=3)[0])
    assert env.reset()["observation"].equal(plain.reset()[0])
    with pytest.raises(ValueError, match="device"):
        PoolEnv(make("CartPole-v1"))


def seeded(env):
    return env.set_seed(7), env.reset()["observation"].tolist(), env.reset()["observation"].tolist()


def statically_seeded(env):
    return env.set_seed(7, static_seed=True), env.reset()["observation"].tolist()


def reset_with_arguments(env):
    return env.reset(seed=5, options={"low": 0.01, "high": 0.02})["observation"].tolist()


def with_a_step_mask(env):
    data = env.reset(seed=0).set("action", torch.tensor([1, 0]))
    masked = env.step(data.clone().set("_step", torch.tensor([False, True])))
    return masked["next", "observation"].tolist(), env.step(data)["next", "observation"].tolist()


def pushed_right(observation):
    return torch.ones(len(observation), dtype=torch.int64)


PUSH = TensorDictModule(pushed_right, ["observation"], ["action"])


def until_all_are_done(env):
    env.set_seed(1)
    batch = env.rollout(30, PUSH, break_when_any_done=False, break_when_all_done=True)["next"]
    return [batch[key].tolist() for key in ("observation", "reward", "done")]


def through_several_episodes(env):
    env.set_seed(2)
    batch = env.rollout(30, PUSH, break_when_any_done=False)
    return [batch[key].tolist() for key in ("observation", ("next", "observation"), ("next", "truncated"))]


def in_chunks(env):
    env.set_seed(3)
    env = TransformedEnv(env, MultiAction(stack_rewards=False))
    result = env.step(env.reset().set("action", torch.ones(2, 6, dtype=torch.int64)))["next"]
    return result["observation"].tolist(), result["done"].tolist()


def test_seeds_resets_and_partial_steps_are_those_of_serial_env(make):
    factories = [functools.partial(gymnasium.make, "CartPole-v1", max_episode_steps=most) for most in (4, 50)]
    ours = PoolEnv(make(factories, device="cpu", autoreset_mode="disabled"))
    serial = SerialEnv(
        2, [lambda one=one: GymWrapper(one(), categorical_action_encoding=True) for one in factories]
    )
    programs = seeded, statically_seeded, reset_with_arguments, with_a_step_mask
    for program in (*programs, until_all_are_done, through_several_episodes, in_chunks):
        assert program(ours) == program(serial), program.__name__


def test_its_state_dict_is_the_pools_checkpoint(make):
    trained, loaded = (
        PoolEnv(make("CartPole-v1", 2, device="cpu", wrappers=[gymnasium.wrappers.NormalizeObservation]))
        for _ in range(2)
    )
    trained.rollout(30, break_when_any_done=False)
    loaded.load_state_dict(trained.state_dict())
    counts = [[stats.count for stats in env.pool.get_attr("obs_rms")] for env in (trained, loaded)]
    assert counts[0] == counts[1]


def test_batched_and_turn_based_pools_are_refused_at_once(make, make_multi):
    with pytest.raises(ValueError, match="batched"):
        PoolEnv(make("CartPole-v1", 4, batched=True, device="cpu"))
    with pytest.raises(ValueError, match="take turns"):
        PoolEnv(make_multi(tictactoe, 1, device="cpu"))
