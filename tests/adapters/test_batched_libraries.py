"""Vector envs that name no autoreset mode, or have another library's habits."""

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import vecenv
from tests.envs import Echo
from tests.support import assert_same, zeros
from vecenv.settings import parse_mode


class Unnamed:
    """A vector of `Echo`s that does not say how it resets."""

    def __init__(self, num_envs, mode):
        self.inner = SyncVectorEnv([Echo] * num_envs, autoreset_mode=parse_mode(mode))
        self.num_envs = num_envs
        self.single_observation_space = self.inner.single_observation_space
        self.single_action_space = self.inner.single_action_space

    def reset(self, seed=None):
        return self.inner.reset(seed=seed)

    def step(self, actions):
        return self.inner.step(actions)


def idle(obs):
    return zeros(len(obs))


@pytest.mark.parametrize("workers", [0, 2])
def test_the_mode_that_is_given_is_believed(make, mode, workers):
    options = {"autoreset_mode": mode, "num_workers": workers, "seed": 0}
    envs = make(Unnamed, 4, env_kwargs={"mode": mode}, batched=True, **options)
    plain = make(Echo, 4, **options)
    assert_same(envs.reset(), plain.reset())
    for _ in range(20):
        result = envs.step(zeros(4))
        assert_same(result, plain.step(zeros(4)))
        if mode == "disabled" and (result[2] | result[3]).any():
            assert_same(envs.reset(), plain.reset())
    assert envs.pop_episodes() == plain.pop_episodes()
    assert envs.stats()["episodes"] == plain.stats()["episodes"]
    if mode != "disabled":
        ours, theirs = envs.rollout(idle, 20), plain.rollout(idle, 20)
        assert_same((ours.valid, ours.first, ours.next_obs), (theirs.valid, theirs.first, theirs.next_obs))


def test_a_final_obs_is_never_read_as_next_step(make):
    envs = make(Unnamed, 2, env_kwargs={"mode": "same_step"}, batched=True, seed=0)
    envs.reset()
    with pytest.raises(vecenv.EnvError, match="autoreset_mode="):
        envs.rollout(idle, 50)


class Counters:
    """Each env observes its steps, and is reset in its third."""

    single_observation_space = spaces.Box(0, 3, (1,))
    single_action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, num_envs):
        self.num_envs = num_envs

    def reset(self, seed=None):
        self.steps = 0
        return self.view(0), {}

    def view(self, steps):
        return np.full((self.num_envs, 1), steps, np.float32)

    def step(self, actions):
        self.steps = (self.steps + 1) % 3
        ended = np.full(self.num_envs, self.steps == 0)
        return self.view(self.steps), actions[:, 0], ended, np.zeros_like(ended), self.info(ended)

    def info(self, ended):
        return {}


class Tensors(Counters):
    """As Isaac Lab's envs: tensors both ways, and no last observation."""

    def view(self, steps):
        import torch

        return torch.as_tensor(super().view(steps))

    def step(self, actions):
        return super().step(actions.to("cpu"))

    def info(self, ended):
        return {"log": {"height": self.view(7)[0, 0]}}


class Renamed(Tensors):
    """As ManiSkill's envs."""

    def step(self, actions):
        *results, info = super().step(actions)
        if self.steps == 0:
            info = {"final_observation": self.view(3), "final_info": info, "_final_info": results[2]}
        return *results, info


class Listed(Counters):
    """A dict for each env."""

    def info(self, ended):
        last = {"terminal_observation": [3]} if ended.any() else {}
        return [{"place": place, **last} for place in range(self.num_envs)]


class Logs(Counters):
    """As PufferLib's envs: a list of what there is to report, for no env in particular."""

    def info(self, ended):
        return [{"score": 5.0, "level": 1}, {"level": 2}] if ended.any() else []


def play(make, factory, **options):
    envs = make(factory, 3, batched=True, num_workers=1, autoreset_mode="same_step", **options)
    envs.reset()
    infos = [envs.step(np.ones((3, 1)))[4] for _ in range(3)]
    episodes = envs.pop_episodes()
    assert [(episode.total_reward, episode.length) for episode in episodes] == [(3, 3)] * 3
    return infos[-1], episodes[0]


def test_a_final_observation_in_tensors(make):
    pytest.importorskip("torch")
    info, episode = play(make, Renamed)
    assert np.stack(info["final_obs"]).tolist() == [[3]] * 3
    assert "final_observation" not in info
    assert episode.info == {"log": {"height": 7}}


def test_make_asks_for_the_mode_of_an_env_that_gives_a_final_observation(make):
    with pytest.raises(vecenv.StartupError, match="autoreset_mode="):
        make(Renamed, 2, batched=True)


def test_an_env_with_no_last_observation_repeats_the_one_before_and_says_so(make, transport):
    pytest.importorskip("torch")
    info, episode = play(make, Tensors, transport=transport)
    assert np.stack(info["final_obs"]).tolist() == [[2]] * 3
    assert info["final_obs_repeated"].all()
    assert info["log"]["height"].tolist() == [7] * 3
    assert episode.info == {"log": {"height": 7}}


def test_a_list_with_an_info_for_each_env(make):
    info, _ = play(make, Listed)
    assert info["place"].tolist() == [0, 1, 2]
    assert np.stack(info["final_obs"]).tolist() == [[3]] * 3


def test_a_list_of_logs_holds_for_all_envs(make):
    info, _ = play(make, Logs)
    assert info["score"].tolist() == [5] * 3
    assert info["level"].tolist() == [[1, 2]] * 3


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [("Go9x9-v1", {}, "2 players"), ("CartPole-v1", {"batch_size": 1}, "batch_size")],
)
def test_an_envpool_without_a_row_for_each_env_is_refused(make, name, options, words):
    def factory(num_envs, ctx):
        import envpool

        return envpool.make_gymnasium(name, num_envs=num_envs, seed=ctx.seed, **options)

    pytest.importorskip("envpool")
    with pytest.raises(vecenv.StartupError, match=words):
        make(factory, 2, batched=True, num_workers=1)
