"""Looking into a stack of wrappers runs none of its code, and leaves it as quick as it was."""

import functools
import gc
import sys
import types

import gymnasium
import pytest

import vecenv
from tests.support import kill, run_python
from vecenv.guest.layers import field, layers, owns, peek


class Inner:
    level = 1

    def reset(self):
        pass


class Forwarding:
    def __init__(self, env):
        self._env, self.own = env, 2

    def __getattr__(self, name):
        return getattr(self._env, name)

    @property
    def env(self):
        raise RuntimeError("a property ran")

    def reset(self):
        pass


class Lazy:
    aec_env = Inner  # a class is no wrapped env

    @functools.cached_property  # noqa: TID251 (an env may)
    def env(self):
        return Inner()


def test_no_property_runs_and_no_wrapped_env_is_asked():
    inner = Inner()
    outer = Forwarding(inner)
    assert list(layers(outer)) == [outer, inner]
    assert [owns(outer, name) for name in ("own", "env", "level")] == [True, True, False]
    assert [field(outer, name, "none") for name in ("own", "env", "level")] == [2, "none", "none"]
    assert (peek(inner, "level"), field(inner, "level")) == (1, None)
    inner.level = 3
    assert (peek(inner, "level"), field(inner, "level")) == (3, 3)


def test_an_env_that_is_made_on_demand_counts_once_it_is_there():
    lazy = Lazy()
    assert list(layers(lazy)) == [lazy]
    inner = lazy.env
    assert list(layers(lazy)) == [lazy, inner]


def test_an_object_with_its_own_lookup_is_read_through_its_dict():
    outer = types.SimpleNamespace(env=Inner())
    assert list(layers(outer)) == [outer, outer.env]


class Probe(gymnasium.Wrapper):
    @property
    def with_a_dict(self):
        """The layers whose attributes Python has moved into a dict, where they are slower to use."""
        found, layer = [], self
        while layer is not None:
            keys = {key for part in gc.get_referents(layer) if type(part) is dict for key in part}
            if keys & {"_action_space", "gravity"}:
                found.append(type(layer).__name__)
            layer = layer.env if isinstance(layer, gymnasium.Wrapper) else None
        return found


def probed():
    env = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("CartPole-v1"))
    return Probe(gymnasium.wrappers.NormalizeReward(env))


def test_a_pool_leaves_attributes_where_they_are_quickest(make):
    plain = probed()
    plain.reset()
    if plain.with_a_dict:
        pytest.skip("this Python keeps attributes in a dict anyway")
    envs = make(probed, 1, restart=vecenv.RestartPolicy(keep_attrs=("gravity",), backoff=0))
    envs.reset()
    envs.set_attr("gravity", 5.0)
    envs.step([0])
    assert envs.get_attr("with_a_dict") == (
        ["Probe"],
    )  # only the user's own layer is searched for carried state
    envs.reset()
    kill(envs.workers[0].pid)
    envs.step([0])
    assert envs.stats()["resumed"] == 1
    assert envs.get_attr("with_a_dict") == (["Probe"],)


@pytest.mark.skipif(sys.version_info[:2] not in ((3, 11), (3, 12)), reason="other Pythons do not slow down")
def test_a_dict_that_had_to_be_read_shares_no_keys_and_so_is_quick_again():
    program = """
        import sys
        from tests.guest.test_layers import probed
        from vecenv.guest.layers import fields_of
        read, quick = vars(probed().unwrapped), fields_of(probed().unwrapped)
        print(read.keys() == quick.keys(), sys.getsizeof(quick) == sys.getsizeof(dict(read.items())))
    """
    assert run_python(program).stdout == "True True\n"
