"""The drop-in for PyMARL's runner. PyMARL is no package, so its three small parts are stood in for."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support import has_torch, kill, kinds
from vecenv.testing import BattleEnv

torch = pytest.importorskip("torch")
from vecenv.compat.pymarl import EpisodeRunner, ParallelRunner  # noqa: E402

WIDTHS = {
    "state": (9,),
    "obs": (3, 10),
    "avail_actions": (3, 5),
    "actions": (3, 1),
    "reward": (1,),
    "terminated": (1,),
    "filled": (1,),
}


class EpisodeBatch:
    def __init__(self, scheme, groups, size, length, preprocess, device):
        fields = {key: torch.zeros(size, length, *shape) for key, shape in WIDTHS.items()}
        self.data = SimpleNamespace(transition_data=fields, episode_data={})

    def __getitem__(self, key):
        return self.data.transition_data[key]

    def update(self, data, bs, ts, mark_filled):
        for key, value in {**data, **({"filled": [1] * len(bs)} if mark_filled else {})}.items():
            assert isinstance(value, list | torch.Tensor)
            assert str(getattr(value[0], "dtype", "")) != "bool"  # the original PyMARL cannot convert those
            self[key][bs, ts] = torch.as_tensor(np.array(value)).float().reshape(len(bs), *WIDTHS[key])


class LastLegalAction:
    action_selector = SimpleNamespace(epsilon=0.5)

    def __init__(self):
        self.before_step = {}

    def init_hidden(self, batch_size):
        self.clock = 0

    def select_actions(self, batch, t_ep, t_env, bs, test_mode):
        assert t_ep == self.clock
        self.clock += 1
        self.before_step.pop(t_ep, lambda: None)()
        return (batch["avail_actions"][bs, t_ep] * torch.arange(1, 6)).argmax(-1)


@pytest.fixture
def runner(monkeypatch):
    registry = {"battle": lambda common_reward, reward_scalarisation, **kwargs: BattleEnv(**kwargs)}
    monkeypatch.setitem(sys.modules, "envs", SimpleNamespace(REGISTRY=registry))
    monkeypatch.setitem(sys.modules, "components.episode_buffer", SimpleNamespace(EpisodeBatch=EpisodeBatch))
    args = SimpleNamespace(
        env="battle", env_args={"seed": 3, "episode_limit": 9}, batch_size_run=4, device="cpu", common_reward=True,
        reward_scalarisation="sum", test_nepisode=4, runner_log_interval=1, vecenv={"timeouts": {"step": 30}},
    )  # fmt: skip
    logged = {}
    runner = ParallelRunner(args, SimpleNamespace(log_stat=lambda key, value, t: logged.update({key: value})))
    runner.setup(None, None, None, LastLegalAction())
    runner.logged = logged
    yield runner
    runner.close_env()


def test_a_batch_holds_each_envs_episode(runner):
    batch, lengths = runner.run(), []
    for i in range(4):
        env, over, t = BattleEnv(seed=3 + i, episode_limit=9), False, 0
        env.reset()
        while not over:
            assert batch["state"][i, t].tolist() == env.get_state().tolist()
            reward, over, info = env.step(batch["actions"][i, t, :, 0].long().tolist())
            assert (batch["reward"][i, t], batch["terminated"][i, t]) == (
                reward,
                over and "episode_limit" not in info,
            )
            t += 1
        assert batch["filled"][i].sum() == t + 1
        assert batch["avail_actions"][i, t].tolist() == env.get_avail_actions()
        lengths.append(t)
        env.close()
    assert len(set(lengths)) > 1
    assert runner.t_env == sum(lengths)
    assert runner.get_env_info()["n_agents"] == 3
    assert runner.logged["return_mean"] == batch["reward"].sum() / 4
    assert runner.logged["ep_length_mean"] == sum(lengths) / 4
    runner.run(test_mode=True)
    assert runner.t_env == sum(lengths)
    assert {"test_battle_won_mean", "test_return_std", "epsilon"} <= set(runner.logged)


@pytest.mark.parametrize("victim", ["worker", "game"])
def test_an_episode_cut_by_a_crash_is_not_learned_from(runner, victim):
    pool = runner.pool
    runner.mac.before_step[2] = lambda: kill(
        pool.workers[1].pid if victim == "worker" else pool.get_attr("game_pid")[1]
    )
    batch = runner.run()
    assert len(kinds(pool)) == 1
    assert runner.t_env == batch["filled"].sum() - 4
    for i in range(4):
        length = int(batch["filled"][i].sum()) - 1
        allies, enemies = batch["state"][i, length, :3], batch["state"][i, length, 3:6]
        decided = not (allies.any() and enemies.any())
        assert batch["terminated"][i].sum() == decided
        assert decided or length == 9
        assert batch["reward"][i].sum() == 12 - 4 * enemies.sum() + 10 * (not enemies.any())


def test_its_workers_do_not_load_torch(runner):
    runner.run()
    assert not any(map(has_torch, runner.pool.workers))


class Truncating(BattleEnv):
    """As EPyMARL's wrapper of an env whose own time limit comes before `episode_limit`."""

    def reset(self, **_):
        self.t = 0
        return super().reset()

    def step(self, actions):
        self.t += 1
        return None, super().step(actions)[0], False, self.t == 2, {}


def test_an_episode_runner_marks_a_truncated_episodes_end_as_the_original_does(runner, monkeypatch):
    with pytest.raises(ValueError, match="batch_size_run=1"):
        EpisodeRunner(runner.args, runner.logger)
    monkeypatch.setitem(sys.modules["envs"].REGISTRY, "battle", lambda **_: Truncating())
    alone = EpisodeRunner(SimpleNamespace(**{**vars(runner.args), "batch_size_run": 1}), runner.logger)
    alone.setup(None, None, None, LastLegalAction())
    batch = alone.run()
    alone.close_env()
    assert batch["filled"][0, :4, 0].tolist() == [1, 1, 1, 0]
    assert batch["terminated"][0, :3, 0].tolist() == [0, 1, 0]
