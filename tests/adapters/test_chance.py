"""Batched workers never play the same episodes in silence, and envs that rightly start alike are left alone."""

import random

import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests.adapters.test_batched import envpool_cartpole
from tests.support import assert_same, kill, zeros

GENERATORS = {
    "Generator": np.random.default_rng,
    "RandomState": np.random.RandomState,
    "Random": random.Random,
}


class Dice:
    """A vector env that ignores the seed of a reset. Episodes have three steps."""

    single_observation_space = spaces.Box(0, 9, (4,))
    single_action_space = spaces.Discrete(2)

    def __init__(self, num_envs, seed=7, kind="Generator"):
        self.num_envs = num_envs
        self.parts = {"generator": GENERATORS[kind](seed)}

    def draw(self):
        return self.parts["generator"].random()

    def view(self):
        return np.float32([[self.draw() for _ in range(4)] for _ in range(self.num_envs)])

    def reset(self, seed=None):
        self.steps = 0
        return self.view(), {}

    def step(self, actions):
        self.steps = (self.steps + 1) % 4
        ended = np.full(self.num_envs, self.steps == 3)
        return self.view(), np.ones(self.num_envs), ended, np.zeros_like(ended), {}


class Hidden(Dice):
    """Its generator is out of sight, as a simulator's is."""

    def __init__(self, num_envs, seed=7):
        self.num_envs = num_envs
        generator = random.Random(seed)
        self.draw = lambda: generator.random()


class FixedStart(Dice):
    """Only its steps have chance."""

    def view(self):
        return super().view() if self.steps else np.zeros((self.num_envs, 4), np.float32)


class Still(Dice):
    """It has a generator, and never draws from it."""

    def draw(self):
        return 0


class Staggered(Dice):
    """Each of a worker's envs has a start of its own, which is always the same."""

    def view(self):
        return np.sqrt(np.arange(4 * self.num_envs) + self.steps).reshape(-1, 4)


class Reseeded(Dice):
    """It has a default seed, and heeds that of a reset. Its starts have too few values to tell by."""

    def draw(self):
        return super().draw() // 1

    def reset(self, seed=None):
        if seed is not None:
            self.parts["generator"].seed(seed)
        return super().reset()


def play(envs):
    return [envs.step(zeros(envs.num_envs))[0] for _ in range(8)]


def start(make, factory, **options):
    envs = make(factory, 5, **{"batched": True, "num_workers": 2, "seed": 0, **options})
    envs.reset()
    return envs


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("kind", GENERATORS)
def test_workers_with_one_seed_are_refused_at_the_first_reset(make, kind, seed):
    with pytest.raises(vecenv.StartupError, match=r"env 0 and env 3 .* ctx\.seed"):
        start(make, lambda num_envs, ctx: Dice(num_envs, kind=kind), seed=seed)


@pytest.mark.parametrize("factory", [Hidden, FixedStart])
def test_or_else_once_they_have_shown_chance(make, transport, factory):
    envs = start(make, factory, transport=transport)
    with pytest.raises(vecenv.StartupError, match=r"ctx\.seed"):
        play(envs)


@pytest.mark.parametrize("takes_ctx", [False, True])
def test_envpool_with_one_seed_is_refused_by_make(make, takes_ctx):
    pool = envpool_cartpole()
    factory = (lambda num_envs, ctx: pool(num_envs)) if takes_ctx else (lambda num_envs: pool(num_envs))
    with pytest.raises(vecenv.StartupError, match=r"same episodes.* ctx\.seed"):
        make(factory, 5, batched=True, num_workers=2)


@pytest.mark.filterwarnings("ignore:.*cannot take a seed")
@pytest.mark.parametrize("name", ["Dice", "EnvPool"])
def test_a_rebuilt_worker_does_not_play_its_first_episodes_again(make, name):
    factory = Dice if name == "Dice" else envpool_cartpole()
    envs = start(make, lambda num_envs: factory(num_envs), num_workers=1)
    play(envs)
    kill(envs.workers[0].pid)
    with pytest.raises(vecenv.StartupError, match=r"first episodes again.* ctx\.seed"):
        play(envs)


@pytest.mark.parametrize("kind", [Dice, Hidden, FixedStart])
def test_one_that_gets_ctx_seed_plays_as_it_would_alone_and_is_rebuilt(make, kind):
    envs = start(make, lambda num_envs, ctx: kind(num_envs, ctx.seed))
    alone = kind(2, seed=3)
    alone.reset()
    for obs in play(envs):
        assert_same(obs[3:], alone.step(None)[0])
    kill(envs.workers[0].pid)
    play(envs)


@pytest.mark.parametrize("factory", [Still, Staggered, lambda num_envs: Reseeded(num_envs, kind="Random")])
def test_envs_that_rightly_start_alike_run(make, factory):
    envs = start(make, factory)
    play(envs)
    kill(envs.workers[0].pid)
    envs.reset(seed=0)
    play(envs)
