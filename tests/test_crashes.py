"""Crash files, and `vecenv.replay`."""

import io
import json
import os
import pickle
import shutil
import traceback
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import vecenv
from tests.pool.recovery.replaying import PATIENT, Wander, play
from tests.support import WINDOWS, kill, wait_until
from vecenv.compat.gymnasium import AsyncVectorEnv
from vecenv.pool.recovery import crash_files
from vecenv.testing import BattleEnv, FaultyEnv


class Cliff(Wander):
    """It fails where its chance and its actions have led it, and says where that was."""

    def __init__(self, error=RuntimeError, ctx=None):
        super().__init__()
        self.error, self.index = error, ctx.index

    def step(self, action):
        result = super().step(action)
        if self.place > 100 + self.index:
            raise self.error(f"env {self.index} fell at {self.place!r}")
        return result

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed, options=options)
        if self.place > 1000:
            raise self.error(f"it began at {self.place!r}")
        return result


def until_it_falls(envs):
    envs.reset()
    play(envs, 40)
    envs.set_attr("speed", 10.0, env_ids=[1])
    while not envs.events:
        play(envs, 3)


@pytest.mark.windows
def test_the_envs_own_exception_comes_again_in_the_callers_process(make, mode, tmp_path):
    envs = make(Cliff, 2, autoreset_mode=mode, log_dir=tmp_path)
    until_it_falls(envs)
    event = envs.events[0]
    assert Path(event.crash_file) == tmp_path / "crashes" / f"{event.run}-1-0.npz"
    assert (
        json.loads((tmp_path / "events.jsonl").read_text().splitlines()[0])["crash_file"] == event.crash_file
    )
    assert WINDOWS or os.stat(event.crash_file).st_mode & 0o077 == 0
    with pytest.raises(RuntimeError) as caught:
        vecenv.replay(event.crash_file, Cliff)
    assert event.message.endswith(str(caught.value))
    assert traceback.extract_tb(caught.tb)[-1].line.startswith("raise self.error")


@pytest.mark.parametrize("replay", [True, False])
def test_a_fatal_error_leaves_one_too(make, replay, tmp_path):
    kwargs = {"env_kwargs": [{}, {"error": KeyError}], "restart": vecenv.RestartPolicy(replay=replay)}
    envs = make(Cliff, 2, log_dir=tmp_path, **kwargs)
    with pytest.raises(vecenv.EnvError):
        until_it_falls(envs)
    (event,) = envs.events
    with pytest.raises(KeyError) as caught:
        vecenv.replay(event.crash_file, Cliff, num_envs=2, num_workers=2, **kwargs)
    assert event.message.endswith(str(caught.value))


@pytest.mark.parametrize("earlier_steps", [0, 5])
def test_a_failure_in_a_reset_comes_again_with_its_seed_and_options(make, earlier_steps, tmp_path):
    envs = make(Cliff, env_kwargs={"error": ValueError}, seed=3, log_dir=tmp_path)
    if earlier_steps:
        envs.reset()
        play(envs, earlier_steps)
    with pytest.raises(vecenv.EnvError):
        envs.reset(seed=8, options={"start": 1000})
    with pytest.raises(RuntimeError) as caught:
        vecenv.replay(envs.events[0].crash_file, Cliff)
    assert envs.events[0].message.endswith(str(caught.value))


def test_a_failure_in_a_constructor_comes_again(make, tmp_path):
    kwargs = {"env_kwargs": {"fault": "raise", "phase": "init"}}
    envs = make(FaultyEnv, log_dir=tmp_path, **kwargs)
    with pytest.raises(RuntimeError, match="planted"):
        vecenv.replay(envs.events[0].crash_file, FaultyEnv, **kwargs)


@pytest.fixture
def killed(make, tmp_path):
    """The file of a kill after 17 steps, in episodes of 12."""
    envs = make(Wander, 1, log_dir=tmp_path)
    envs.reset()
    play(envs, 17)
    kill(envs.workers[0].pid)
    return Path(wait_until(lambda: envs.events)[0].crash_file)


def test_with_no_failure_it_returns_the_episodes_steps_and_warns_of_a_difference(killed, recwarn):
    assert vecenv.replay(killed, Wander) == 5
    assert not recwarn
    with pytest.warns(UserWarning, match="differed in reward at step 2"):
        assert vecenv.replay(killed, Wander, env_kwargs={"noise": "reward"}) == 5


def test_several_agents_and_a_drop_in(make_multi, tmp_path):
    envs = make_multi(BattleEnv, 1, seed=0, log_dir=tmp_path)
    envs.reset()
    play(envs, 3)
    kill(envs.workers[0].pid)
    assert vecenv.replay(wait_until(lambda: envs.events)[0].crash_file, BattleEnv) == 3

    drop_in = AsyncVectorEnv([Wander], log_dir=tmp_path)
    try:
        drop_in.reset()
        drop_in.step(["1"])
        with pytest.raises(ValueError, match="invalid literal"):
            drop_in.step(["one"])
    finally:
        drop_in.close()
    path = json.loads((tmp_path / "events.jsonl").read_text().splitlines()[-1])["crash_file"]
    with pytest.raises(ValueError, match="invalid literal"):
        vecenv.replay(path, Wander)


def test_a_file_that_is_cut_damaged_or_of_another_kind_is_named(killed, tmp_path):
    whole = killed.read_bytes()
    other = io.BytesIO()
    np.savez(other, weights=np.zeros(3))
    start = whole.index(b'"recording"')
    versions = [whole[:cut] for cut in range(0, len(whole) - 1, 97)]
    versions += [other.getvalue(), b"text", whole[:start] + b"x" + whole[start + 1 :]]
    for data in versions:
        killed.write_bytes(data)
        with pytest.raises(ValueError, match="is no whole crash file"):
            vecenv.replay(killed, Wander)
    with pytest.raises(ValueError, match="cannot be read"):
        vecenv.replay(tmp_path / "absent.npz", Wander)


def test_a_file_for_another_env_is_refused(killed):
    with pytest.raises(ValueError, match="another env: its env is Wander, but this one is CartPole-v1"):
        vecenv.replay(killed, "CartPole-v1")
    with pytest.raises(
        ValueError, match=r"another env: its Wander has the shapes .*\(1,\).* this one has .*\(5,\)"
    ):
        vecenv.replay(killed, Wander, env_kwargs={"padding": 5})
    with pytest.raises(ValueError, match="several agents"):
        vecenv.replay(killed, BattleEnv)


def rewrite(path, change):
    arrays = dict(np.load(path))
    header = json.loads(arrays["header"].tobytes())
    change(header, arrays)
    np.savez(path, **{**arrays, "header": np.frombuffer(json.dumps(header).encode(), np.uint8)})


def test_a_newer_format_says_to_upgrade(killed):
    rewrite(killed, lambda header, _: header.update(format=2, recording="otherwise"))
    with pytest.raises(ValueError, match=r"format 2.*upgrade"):
        vecenv.replay(killed, Wander)


def test_opening_one_runs_no_code(killed, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    def add_a_pickle(header, arrays):
        data = np.frombuffer(pickle.dumps(Trap()), np.uint8)
        header["recording"]["attributes"]["speed"] = len(arrays["pickle_sizes"])
        arrays["pickles"] = np.concatenate([arrays["pickles"], data])
        arrays["pickle_sizes"] = np.append(arrays["pickle_sizes"], len(data))

    copy = shutil.copy(killed, tmp_path / "copy.npz")
    rewrite(killed, add_a_pickle)
    with pytest.raises(ValueError, match=r"mkdir.*trust=True"):
        vecenv.replay(killed, Wander)
    rewrite(copy, lambda _, arrays: arrays.update(digests=np.array([Trap()], object)))
    with pytest.raises(ValueError, match="is no whole crash file"):
        vecenv.replay(copy, Wander)
    assert not (tmp_path / "sprung").exists()


def test_a_failure_with_no_episode_on_record_says_why(make, tmp_path):
    envs = make("CartPole-v1", 2, batched=True, num_workers=1, log_dir=tmp_path)
    envs.reset()
    kill(envs.workers[0].pid)
    with pytest.raises(ValueError, match="no episode to play, since the episodes of a batched env"):
        vecenv.replay(wait_until(lambda: envs.events)[0].crash_file, "CartPole-v1", batched=True)


def test_the_folder_keeps_the_latest_and_leaves_other_files(make, tmp_path):
    (tmp_path / "crashes").mkdir()
    (tmp_path / "crashes/mine.npz").touch()
    kwargs = {"fault": "raise", "after": 1, "launches": None}
    envs = make(FaultyEnv, env_kwargs=kwargs, num_workers=0, restart=PATIENT, log_dir=tmp_path)
    envs.reset()
    play(envs, 2 * crash_files.MOST_FILES + 20)
    latest = {Path(event.crash_file).name for event in envs.events[-crash_files.MOST_FILES :]}
    assert {path.name for path in (tmp_path / "crashes").iterdir()} == {"mine.npz", *latest}


def test_a_folder_that_cannot_be_written_ends_no_run(make, tmp_path, caplog):
    (tmp_path / "crashes").touch()
    envs = make(FaultyEnv, env_kwargs={"fault": "raise"}, num_workers=0, log_dir=tmp_path)
    envs.reset()
    play(envs, 3)
    assert envs.events[0].crash_file is None
    assert "Could not write to" in caplog.text


def test_without_a_log_dir_there_is_none(make):
    envs = make(gymnasium.spec("CartPole-v1"))
    envs.reset()
    kill(envs.workers[0].pid)
    assert wait_until(lambda: envs.events)[0].crash_file is None
