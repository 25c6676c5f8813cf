"""`PoolEnv`, in the real TorchRL."""

import pytest
from gymnasium import spaces

from tests.envs import Echo
from tests.support import kill
from vecenv.testing import BattleEnv, FaultyEnv

torch, collectors = pytest.importorskip("torch"), pytest.importorskip("torchrl.collectors")
from torchrl.envs import ActionMask, RewardSum, StepCounter, check_env_specs  # noqa: E402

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
    env.set_seed(7)
    assert env.reset()["observation"].equal(plain.reset(seed=7)[0])
    assert env.reset()["observation"].equal(plain.reset()[0])
    with pytest.raises(ValueError, match="device"):
        PoolEnv(make("CartPole-v1"))
