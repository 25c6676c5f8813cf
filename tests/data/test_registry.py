"""A worker makes of an id what the trainer would."""

import gymnasium
import pytest
from gymnasium.envs.registration import EnvSpec

from tests.envs import Echo

pytestmark = pytest.mark.filterwarnings("ignore:.*out of date", "ignore:.*latest versioned")


def register(monkeypatch, name, entry_point=Echo):
    monkeypatch.setitem(gymnasium.registry, name, EnvSpec(name, entry_point))


@pytest.mark.parametrize(
    ("own", "asked"),
    [("Acrobot-v0", "Acrobot-v0"), ("Acrobot-v7", "Acrobot-v7"), ("Acrobot-v7", "Acrobot")],
)
def test_an_own_version_of_a_built_in_name(make, monkeypatch, own, asked):
    register(monkeypatch, own)
    assert make(lambda: gymnasium.make(asked)).get_attr("spec")[0].id == own


def test_an_own_version_of_a_name_that_the_factory_registers(make, monkeypatch):
    def factory():
        gymnasium.register("Harbour-v2", "gymnasium.envs.classic_control:CartPoleEnv")
        return gymnasium.make("Harbour-v1")

    register(monkeypatch, "Harbour-v1")
    assert make(factory).get_attr("spec")[0].id == "Harbour-v1"


def test_an_id_whose_entry_point_makes_another_own_id(make, monkeypatch):
    register(monkeypatch, "Acrobot-v0")
    register(monkeypatch, "Alias-v0", lambda: gymnasium.make("Acrobot-v0"))
    assert make("Alias-v0").single_observation_space == Echo().observation_space
