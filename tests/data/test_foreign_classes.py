"""Spaces and metadata of classes that only the worker has."""

import threading

import pytest
from gymnasium import spaces

from tests.adapters.envs import Village
from tests.envs import Echo
from tests.support import kill


def made_at_run_time(base):
    """As Grid2Op does: its module gets the class, so a pickle only names it."""
    name = f"Late{base.__name__}"
    globals().setdefault(name, type(name, (base,), {"__module__": __name__}))
    return globals()[name]


class Dial(spaces.Discrete):
    """A subclass that both sides can import."""


def grid():
    load = made_at_run_time(spaces.Box)(0, 5, (2,))
    env = Echo(made_at_run_time(spaces.Dict)(load=load), Dial(3))
    env.metadata = {"render_fps": 4, "rules": made_at_run_time(object)()}
    env.render_mode = made_at_run_time(str)("human")
    return env


def test_such_a_space_becomes_a_plain_one_and_others_stay(make, transport):
    envs = make(grid, 2, transport=transport)
    assert type(envs.single_observation_space) is spaces.Dict
    assert envs.single_observation_space == spaces.Dict(load=spaces.Box(0, 5, (2,)))
    assert type(envs.single_action_space) is Dial
    assert envs.metadata.keys() == {"render_fps", "autoreset_mode"}
    envs.reset()
    kill(envs.workers[0].pid)
    assert envs.step([0, 0])[0]["load"].shape == (2, 2)


@pytest.mark.parametrize("workers", [0, 1])
def test_so_does_one_that_cannot_be_pickled(make, workers):
    def factory():
        dial = Dial(3, start=1)
        dial.lock = threading.Lock()
        return Echo(action_space=dial)

    assert make(factory, num_workers=workers).single_action_space == spaces.Discrete(3, start=1)


class Substation(Village):
    """Its agents' spaces and its state's are made at run time."""

    def __init__(self):
        super().__init__({"relay_0": (0, 9)})
        self.state_space = made_at_run_time(spaces.Discrete)(4)

    def action_space(self, agent):
        return made_at_run_time(spaces.Discrete)(3)

    def state(self):
        return 2


def test_with_several_agents(make_multi):
    envs = make_multi(Substation)
    assert envs.behavior_specs["relay"].action_space == spaces.Discrete(3)
    assert envs.reset().state.tolist() == [2]
