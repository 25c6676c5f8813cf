"""What errors and events say."""

import json
import os
import pickle
import traceback

import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests.adapters.envs import Village
from tests.envs import Runner, Scripted
from tests.support import kill, linux_only, run_python, wait_until, zeros
from vecenv.testing import FaultyEnv


class TwoPartError(ValueError):
    """It pickles, but does not unpickle."""

    def __init__(self, code, text):
        super().__init__(text)


def shown(error):
    return "".join(traceback.format_exception(error))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("phase", "named"), [("init", "build"), ("reset", "reset"), ("step", "step")])
def test_an_error_has_its_env_its_phase_and_the_envs_exception(make, workers, phase, named):
    with pytest.raises(vecenv.VecEnvError) as caught:
        envs = make(FaultyEnv, env_kwargs=[{}, {"fault": "bug", "phase": phase}], num_workers=workers)
        envs.reset()
        envs.step(zeros(2))
    error = caught.value
    assert (error.env_ids, error.phase) == ((1,), named)
    assert not isinstance(error, ValueError)
    assert repr(error.__cause__) == "ValueError('a planted bug')"
    assert "faulty.py" in shown(error.__cause__)
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), copy.env_ids, copy.phase, str(copy)) == (type(error), (1,), named, str(error))


def test_an_exception_that_cannot_travel_has_a_stand_in(make):
    def fail(env):
        raise TwoPartError(1, "the cause")

    envs = make(FaultyEnv, 2, wrappers=[Runner])
    with pytest.raises(TwoPartError) as caught:
        envs.call("run", fail, env_ids=[1])
    assert (caught.value.env_ids, caught.value.phase) == ((1,), "call")
    assert "in fail" in str(caught.value.__cause__)
    assert "TwoPartError: the cause" in str(caught.value.__cause__)


def test_a_spent_budget_names_all_the_envs_of_the_worker(make):
    envs = make(FaultyEnv, 4, num_workers=2, restart=vecenv.RestartPolicy(max_restarts=0))
    envs.reset()
    envs.call("arm", "segfault", env_ids=[3])
    with pytest.raises(vecenv.RestartLimitError) as caught:
        envs.step(zeros(4))
    assert (caught.value.env_ids, caught.value.phase) == ((2, 3), "step")
    assert "faulty.py" in shown(caught.value.__cause__)
    assert (vecenv.EnvError("made by hand").env_ids, vecenv.EnvError().phase) == ((), None)


@pytest.mark.parametrize("fault", ["raise", "kill"])
def test_an_event_says_where_in_its_life_the_env_failed(make, transport, fault):
    envs = make(FaultyEnv, 2, env_kwargs={"episode_length": 3}, num_workers=1, transport=transport)
    envs.reset(seed=40)
    for _ in range(2):
        envs.call("arm", fault, after=7, env_ids=[1])
        for _ in range(8):
            envs.step(zeros(2))
    first, second = envs.events
    assert (first.seed, first.episode, first.step) == (41, 2, 7)
    assert (second.episode, second.step) == (2, 7)
    assert second.seed not in (41, None)
    assert first.run == second.run


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "result",
    [lambda: {}["a bug"], {"obs": "no array"}, lambda: {"info": {"bad": TwoPartError(1, "x")}}],
    ids=["a bug", "bad data", "unreadable"],
)
def test_an_error_that_ends_the_run_is_an_event(make, tmp_path, caplog, workers, result):
    envs = make(Scripted, 2, num_workers=workers, log_dir=tmp_path)
    envs.reset(seed=40)
    envs.set_attr("result", {"over": True})
    envs.step(zeros(2))
    envs.set_attr("result", [{}, result])
    with pytest.raises(vecenv.EnvError):
        envs.step(zeros(2))
    (line,) = map(json.loads, (tmp_path / "events.jsonl").read_text().splitlines())
    assert (line["env_ids"], line["seed"], line["episode"]) == ([1], 41, 1)
    assert line["step"] in (1, 2)  # an unreadable step has been taken
    assert not caplog.records


def test_a_mismatch_at_the_start_is_an_event(make, tmp_path):
    factories = [lambda: Scripted(spaces.Discrete(2)), lambda: Scripted(spaces.Discrete(3))]
    with pytest.raises(vecenv.SpecMismatchError):
        make(factories, log_dir=tmp_path)
    (line,) = map(json.loads, (tmp_path / "events.jsonl").read_text().splitlines())
    assert line["env_ids"] == [0, 1]
    assert "disagree" in line["message"]


def test_an_event_with_no_one_env_at_fault_says_nothing_of_one(make, tmp_path):
    pools = [make(FaultyEnv, count, num_workers=1, log_dir=tmp_path) for count in (2, 1)]
    for envs in pools:
        envs.reset(seed=5)
        envs.step(zeros(envs.num_envs))
        kill(envs.workers[0].pid)
        wait_until(lambda envs=envs: envs.events)
    shared, alone = map(json.loads, (tmp_path / "events.jsonl").read_text().splitlines())
    assert [[line[key] for key in ("seed", "episode", "step")] for line in (shared, alone)] == [
        [None] * 3,
        [5, 0, 1],
    ]
    assert shared["run"] != alone["run"] == pools[1].events[0].run


@pytest.mark.parametrize("ends", [False, True])
def test_an_info_that_cannot_be_unpickled_costs_the_other_envs_nothing(make, transport, ends):
    envs = make(Scripted, 3, num_workers=1, transport=transport)
    envs.reset()
    envs.set_attr("result", {"reward": 2.0, "info": {"text": "fine"}})
    envs.set_attr("result", [lambda: {"over": ends, "info": {"a": 1, "bad": TwoPartError(1, "x")}}], [1])
    with pytest.raises(vecenv.EnvError, match=r"Env 1 .*info\['bad'\] cannot be unpickled") as caught:
        envs.step(zeros(3))
    assert (caught.value.env_ids, caught.value.phase, type(caught.value.__cause__)) == (
        (1,),
        "step",
        TypeError,
    )
    _, reward, _, _, info, ids = envs.recv()
    assert (ids.tolist(), reward.tolist(), info["text"].tolist()) == ([0, 2], [2, 2], ["fine"] * 2)
    envs.set_attr("result", {})
    envs.reset(options={"reset_mask": np.array([False, True, False])})
    assert envs.step(zeros(3))[4] == {}


def test_so_does_such_an_observation_or_value(make, make_multi):
    class Anything(spaces.Space):
        def sample(self, mask=None):
            return "fine"

    for envs, actions in [
        (make(lambda: Scripted(Anything()), 2), zeros(2)),
        (make_multi(lambda: Scripted(Anything()), 2), {"agent": [[0], [0]]}),
    ]:
        envs.reset()
        envs.set_attr("result", [lambda: {"obs": TwoPartError(1, "x")}], [0])
        with pytest.raises(vecenv.EnvError, match=r"Env 0 .*observation cannot be unpickled"):
            envs.step(actions)
        assert envs.recv() is not None
        with pytest.raises(vecenv.EnvError, match=r"Env 0 .*'result' that the trainer cannot unpickle"):
            envs.call("result")


def test_every_use_after_a_mismatch_raises_it_again(make_multi):
    kwargs = [{"lives": {"y_0": (0, 9)}}, {"lives": {"z_0": (0, 9), "y_0": (1, 9)}, "size": 3}]
    envs = make_multi(lambda **given: Village(fixed=False, **given), env_kwargs=kwargs)
    envs.reset()
    for use in (lambda: envs.step(envs.sample_actions()), envs.recv, lambda: envs.get_attr("t"), envs.recv):
        with pytest.raises(vecenv.SpecMismatchError) as caught:
            use()
        assert caught.value.env_ids == (0, 1)


@pytest.mark.parametrize("kind", [RuntimeError, ValueError])
def test_a_huge_text_with_escapes_is_shortened_and_escaped_everywhere(make, tmp_path, caplog, kind):
    def shout(env):
        print("\x1b]0;title\x07")
        raise kind("\x1b[2J\rfirst" + "x" * 20_000_000 + "\ud800last")

    envs = make(FaultyEnv, wrappers=[Runner], log_dir=tmp_path)
    envs.reset()
    envs.call("in_next_step", shout)
    try:
        envs.step([0])
        text = "".join(str(value) for value in vars(envs.events[0]).values()) + caplog.text
    except vecenv.EnvError as error:
        text = shown(error)
    assert "\\x1b[2J\\rfirst" in text
    assert "\\ud800last" in text
    assert "\\x1b]0;title\\x07" in text
    assert len(text) < 100_000
    assert not {"\x1b", "\r", "\x07"} & set(text)
    assert (tmp_path / "events.jsonl").stat().st_size < 100_000


@linux_only
@pytest.mark.parametrize(
    ("limit", "size", "flag"), [("RLIMIT_FSIZE", 500_000, "-f"), ("RLIMIT_AS", 3 << 30, "-v")]
)
def test_a_ulimit_that_refuses_the_buffers_is_named(limit, size, flag):
    program = f"""
        import resource, vecenv, vecenv.testing
        resource.setrlimit(resource.{limit}, ({size}, {size}))
        try:
            vecenv.make(vecenv.testing.FaultyEnv, 8, env_kwargs=dict(padding=20_000_000), num_workers=1, device=None)
        except vecenv.VecEnvError as error:
            print(error)
    """
    assert f"ulimit {flag}" in run_python(program).stdout


def test_a_deleted_working_directory_is_named(make, tmp_path, monkeypatch):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    os.rmdir(tmp_path / "gone")
    with pytest.raises(vecenv.StartupError, match="working directory has been deleted"):
        make(FaultyEnv)
    with pytest.raises(ValueError, match="log_dir 'logs' cannot be written"):
        make(FaultyEnv, log_dir="logs")


def test_common_mistakes_get_the_right_advice(make, make_multi):
    for maker in (make, make_multi):
        with pytest.raises(TypeError, match=r"env_kwargs=\{'render_mode'"):
            maker("CartPole-v1", render_mode="human")
    for dtype in ("banana", np.int32):
        with pytest.raises(ValueError, match="obs_dtype must be a floating type"):
            make(FaultyEnv, obs_dtype=dtype)
    for dtype in ("bfloat16", np.float64, float, np.dtype("f4"), "torch.half", "f8"):
        make(FaultyEnv, obs_dtype=dtype, num_workers=0)
    envs = make(Scripted)
    envs.reset()
    envs.set_attr("result", {"reward": np.ones(2)})
    with pytest.raises(vecenv.EnvError, match=r"Only the drop-ins .* take a vector"):
        envs.step([0])
