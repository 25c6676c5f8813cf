"""Envs that would spoil each other in one process, or that are more than one process can hold."""

import importlib

import gymnasium
import pytest
from gymnasium import spaces

import vecenv
from tests.envs import Echo
from tests.support import linux_only, run_python, zeros
from vecenv.testing import FaultyEnv


class Traffic(FaultyEnv):
    """Its steps are counted by a library that holds one simulation."""

    def __init__(self, late=False):
        super().__init__()
        if not late:
            importlib.import_module("libsumo")

    def reset(self, **options):
        importlib.import_module("libsumo").time = 0
        return super().reset(**options)

    def step(self, action):
        library = importlib.import_module("libsumo")
        library.time += 1
        return self._observe(), library.time, False, False, {}


@pytest.fixture
def libsumo(tmp_path, monkeypatch):
    (tmp_path / "libsumo.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("vecenv.settings.default_workers", lambda num_envs: 2)


@pytest.mark.parametrize("late", [False, True])
def test_envs_of_a_library_with_one_simulation_get_a_worker_each(make, libsumo, late):
    envs = make(Traffic, 4, env_kwargs={"late": late})
    envs.reset()
    assert envs.step(zeros(4))[1].tolist() == [1] * 4
    assert len(envs.workers) == 4


def test_where_that_shows_too_late_it_is_an_error(make, libsumo):
    with pytest.raises(vecenv.StartupError, match=r"libsumo.*num_workers=num_envs"):
        make([FaultyEnv, FaultyEnv, Traffic, Traffic]).reset()


def test_a_caller_who_has_them_share_gets_a_warning(make, libsumo, caplog):
    make(Traffic, 4, num_workers=2).reset()
    assert caplog.text.count("libsumo holds one simulation") == 1


_ONLY = FaultyEnv()


def the_only_env():
    return gymnasium.Wrapper(_ONLY)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_factory_that_returns_one_instance_is_refused(make, num_workers):
    with pytest.raises(vecenv.StartupError, match="same FaultyEnv instance as for env 0"):
        make(the_only_env, 3, num_workers=num_workers)


@linux_only
def test_only_envs_that_read_their_port_hold_a_descriptor():
    shown = run_python("""
        import resource, vecenv
        from vecenv.testing import FaultyEnv
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        def leaky():
            env = FaultyEnv()
            env.file = open("/dev/null")
            return env
        for factory in (FaultyEnv, lambda ctx: ctx.port and FaultyEnv(), leaky):
            try:
                with vecenv.make(factory, 150, num_workers=1, device=None) as envs:
                    print(len(envs.reset()[0]))
            except vecenv.StartupError as error:
                print("`ulimit -n`" in str(error), "only once" in str(error))
    """).stdout
    assert shown.splitlines() == ["150", "True False", "True False"]


class OnlyInTheTrainer:
    def __reduce__(self):
        return importlib.import_module, ("not_in_any_worker",)


def test_an_action_that_cannot_be_unpickled_is_an_error_of_its_env_alone(make, transport):
    envs = make(Echo, 3, env_kwargs={"action_space": spaces.Text(5)}, num_workers=1, transport=transport)
    envs.reset()
    pid = envs.workers[0].pid
    with pytest.raises(vecenv.EnvError, match="action cannot be unpickled") as caught:
        envs.step(("left", OnlyInTheTrainer(), "right"))
    assert caught.value.env_ids == (1,)
    assert envs.recv()[5].tolist() == [0, 2]
    assert envs.get_attr("action", [0, 2]) == ("left", "right")
    with pytest.raises(vecenv.EnvError, match="options cannot be unpickled"):
        envs.reset(options={"map": OnlyInTheTrainer()})
    envs.reset()
    assert envs.workers[0].pid == pid
    assert envs.stats()["restarts"] == 0
