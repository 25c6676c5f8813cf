"""A failure costs no episode where the env can be replayed, and gives a crash row where it cannot."""

import dataclasses
import functools
import importlib.util
import os
import random
import signal
import time
import types
from dataclasses import replace

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium import spaces, wrappers
from gymnasium.envs.registration import EnvSpec

import vecenv
from tests.envs import Mirror
from tests.pool.recovery.replaying import PATIENT, Masked, Struck, Wander, plant, play, strike
from tests.support import (
    SEGFAULT,
    assert_same,
    kill,
    kinds,
    linux_only,
    other_python,
    wait_for_spares,
    wait_until,
)
from vecenv.pool.recovery import journal
from vecenv.testing import BattleEnv, FaultyEnv, SimulatorEnv

REPLAYABLE = {"replayable": True}


def started(maker, env, count, **options):
    envs = maker(env, count, **{"seed": 0, "restart": PATIENT, **options})
    envs.reset()
    return envs


def crashed(result):
    return result[4].get("crashed", np.zeros(len(result[1]), bool)).tolist()


def steps_then_kill(envs, steps):
    """The step after the kill."""
    play(envs, steps)
    kill(envs.workers[0].pid)
    return envs.step(envs.sample_actions())


@pytest.mark.windows
def test_a_run_with_kills_equals_one_without(make, transport, mode):
    options = {"num_workers": 2, "autoreset_mode": mode, "wrappers": [wrappers.NormalizeReward]}
    envs = started(make, Wander, 4, transport=transport, **options)
    calm = started(make, Wander, 4, **{**options, "num_workers": 0})
    assert_same(play(envs, 80, kills=4), play(calm, 80))
    assert envs.events
    for event in envs.events:
        assert event.resumed == event.env_ids
        assert event.not_resumed is None
    assert envs.stats()["resumed"] == 2 * len(envs.events)
    assert envs.pop_episodes() == calm.pop_episodes()
    for key in ("steps", "episodes", "recent_returns"):
        assert envs.stats()[key] == calm.stats()[key]


class Hoard(Wander):
    """Its generators are seeded by chance, and lie in containers."""

    def __init__(self, with_torch):
        super().__init__()
        self.winds = [np.random.default_rng(), (random.Random(),)]
        self.by_agent = {"a": types.SimpleNamespace(dice=np.random.RandomState()), 7: np.random.default_rng()}
        self.torch = importlib.import_module("torch") if with_torch else None
        self.noise_source = self.torch.Generator() if with_torch else None

    def step(self, action):
        for generator in (self.winds[0], self.winds[1][0], self.by_agent["a"].dice, self.by_agent[7]):
            self.place += generator.random()
        if self.torch is not None:
            self.place += self.torch.rand(1, generator=self.noise_source).item()
        return super().step(action)


def test_generators_in_containers_and_torchs_are_replayed(make):
    envs = started(make, Hoard, 1, env_kwargs={"with_torch": importlib.util.find_spec("torch") is not None})
    assert crashed(steps_then_kill(envs, 12 + 5)) == [False]
    envs.load_state_dict(envs.state_dict())
    assert envs.resume()[1]["resumed"].all()


def test_an_unseeded_run_goes_on_too(make):
    envs = make("CartPole-v1", 2, num_workers=1)
    envs.reset()
    assert crashed(steps_then_kill(envs, 3)) == [False, False]


def test_a_long_run_of_short_episodes_is_replayed_from_an_earlier_one(make):
    envs, calm = (started(make, "CartPole-v1", 16, num_workers=workers) for workers in (1, 0))

    def play_until_a_log_spans_episodes():
        assert_same(play(envs, 50), play(calm, 50))
        recordings = envs._pool.apply(envs._pool.facts.journal.recordings, list(range(16)))
        return max(recording.rows for recording in recordings.values()) > 200

    for _ in range(3):
        wait_until(play_until_a_log_spans_episodes)  # how soon depends on the machine's speed
        kill(envs.workers[0].pid)
    assert_same(play(envs, 50), play(calm, 50))
    assert [event.resumed for event in envs.events] == [tuple(range(16))] * 3


def test_first_ready_steps_and_rollouts_go_on(make, transport):
    def run(envs, kills):
        rng = random.Random(0)

        def policy(obs):
            if kills and rng.random() < 0.05:
                strike(envs, rng)
            return (obs["place"][:, 0] * 100).astype(np.int64) % 3

        return envs.rollout(policy, 100, batch_size=1)

    envs = started(make, Wander, 4, num_workers=2, transport=transport)
    batch, expected = run(envs, True), run(started(make, Wander, 4, num_workers=0), False)
    assert batch.valid.all()
    for name in ("obs", "next_obs", "actions", "reward", "first"):
        assert_same(getattr(batch, name), getattr(expected, name))
    assert envs.stats()["resumed"] > 0


def test_an_evaluation_goes_on(make):
    def policy(obs):
        calls.append(None)
        if len(calls) % 17 == 0:
            kill(envs.workers[0].pid)
        return np.ones(len(obs["place"]), np.int64)

    calls = []
    envs = started(make, Wander, 1)
    expected = started(make, Wander, 1, num_workers=0).evaluate(lambda obs: [1], 4, seed=5)
    assert envs.evaluate(policy, 4, seed=5) == expected
    assert len(calls) == 4 * 12


@pytest.mark.parametrize("fault", ["raise-step-5", "kill-step-12", "raise-reset-2", "kill-reset-2"])
def test_a_failure_by_chance_is_taken_again(make, transport, mode, fault, tmp_path):
    options = {"autoreset_mode": mode, "transport": transport}
    envs = started(
        make, Wander, 2, num_workers=1, wrappers=[functools.partial(Struck, folder=tmp_path)], **options
    )
    plant(tmp_path, fault)
    assert_same(play(envs, 30), play(started(make, Wander, 2, num_workers=0, autoreset_mode=mode), 30))
    (event,) = envs.events
    assert event.resumed == ((0,) if "raise" in fault else (0, 1))


def test_an_exception_in_the_callers_process_is_replayed(make, tmp_path):
    envs = started(make, Wander, 2, num_workers=0, wrappers=[functools.partial(Struck, folder=tmp_path)])
    plant(tmp_path, "raise-step-5")
    assert_same(play(envs, 20), play(started(make, Wander, 2, num_workers=0), 20))
    assert envs.stats()["resumed"] == 1


@pytest.mark.parametrize("second", ["kill-step-2", "kill-step-5", "kill-reset-1"])
def test_a_second_kill_during_the_replay_is_survived_and_counted(make, second, tmp_path):
    envs = started(make, Wander, 2, num_workers=1, wrappers=[functools.partial(Struck, folder=tmp_path)])
    results = play(envs, 4)
    plant(tmp_path, "kill-step-5", second)
    calm = started(make, Wander, 2, num_workers=0)
    assert_same(results + play(envs, 20), play(calm, 4) + play(calm, 20))
    assert [event.resumed for event in envs.events] == [(0, 1), (0, 1)]
    assert envs.stats()["restarts"] == 2


@pytest.mark.parametrize("fault", ["raise", "segfault", "kill", "exit"])
def test_a_failure_that_recurs_gives_a_crash_row_and_counts_once(make, fault):
    faulty = {"fault": fault, "after": 5, "launches": None, **REPLAYABLE}
    policy = vecenv.RestartPolicy(max_restarts=1)
    envs = started(make, FaultyEnv, 2, env_kwargs=[REPLAYABLE, faulty], num_workers=1, restart=policy)
    results = play(envs, 8)
    assert [crashed(result) for result in results] == [[False, step == 5] for step in range(8)]
    assert results[-1][0][:, 1].tolist() == [8, 2]
    (event,) = envs.events
    assert event.resumed == (() if fault == "raise" else (0,))
    assert "recurred" in event.not_resumed
    assert envs.stats()["restarts"] == 1


def test_an_env_that_can_be_built_only_once_in_a_process_gets_a_new_one_after_its_replay(make):
    def factory():
        if os.environ.setdefault("BUILT_BY", mark := os.urandom(8).hex()) != mark:
            raise RuntimeError("there is one already")
        return FaultyEnv("raise", after=3, **REPLAYABLE)

    envs = started(make, factory, 1)
    assert crashed(play(envs, 4)[-1]) == [True]
    assert envs.stats()["restarts"] == 2  # as without replay


def test_a_step_that_fails_in_another_way_the_second_time_gives_a_crash_row(make):
    def factory(ctx):
        return FaultyEnv("segfault" if ctx.restarts else "raise", after=3, **REPLAYABLE)

    envs = started(make, factory, 1)
    assert crashed(play(envs, 4)[-1]) == [True]
    assert kinds(envs) == ["exception"]


def test_the_crash_row_and_all_that_follows_are_those_without_replay(make, mode):
    def run(replay):
        kwargs = {"fault": "segfault", "after": 5, "launches": None, **REPLAYABLE}
        restart = replace(PATIENT, replay=replay)
        envs = started(make, FaultyEnv, 1, env_kwargs=kwargs, autoreset_mode=mode, restart=restart)
        return play(envs, 20), [(event.exit_code, event.seed, event.step) for event in envs.events]

    with_replay = run(True)
    assert_same(with_replay, run(False))
    assert with_replay[1][0] == (SEGFAULT[0], 0, 5)


@pytest.mark.parametrize(
    ("noise", "source", "leaf"),
    [
        ("place", "urandom", "obs['place']"),
        ("place", "clock", "obs['place']"),
        ("place", "resets", "obs['place']"),
        ("reward", "urandom", "reward"),
        ("info", "clock", "info"),
        ("text", "urandom", "info"),
    ],
)
def test_an_env_that_is_not_deterministic_gets_crash_rows_and_one_warning(make, noise, source, leaf, caplog):
    kwargs = [{"noise": noise, "source": source}, {}]
    envs = started(make, Wander, 2, env_kwargs=kwargs, num_workers=1)
    for _ in range(5):
        assert crashed(steps_then_kill(envs, 12 + 4)) == [True, False]
    assert [event.resumed for event in envs.events] == [(1,)] * 5
    assert f"differed in {leaf} at step 2" in envs.events[0].not_resumed
    assert "earlier replays" in envs.events[-1].not_resumed
    (warning,) = [record.message for record in caplog.records if "differed" in record.message]
    assert f"{leaf} at step 2" in warning


class Curriculum:
    level = 0

    def __init__(self):
        self.visits = np.zeros(3)


class Remembers(Wander):
    """What it carries from episode to episode shows only in an episode's last reward."""

    def __init__(self):
        super().__init__()
        self.curriculum = Curriculum()
        self.total = 0
        self.layout = None
        self.tool = None
        self.has_tool = False
        self.own = os.getpid() * 1000

    def reset(self, **arguments):
        if not self.has_tool:
            self.has_tool, self.tool = True, object()
        self.layout = self.layout or str(arguments["seed"])
        self.began_at = time.time()
        self.curriculum.level += 1
        return super().reset(**arguments)

    def step(self, action):
        assert self.tool is not None
        self.total += 1
        self.own += 1
        self.curriculum.visits[action] += 1
        obs, reward, terminated, *rest = super().step(action)
        memory = (
            self.resets + self.total + self.curriculum.level + self.curriculum.visits[0] + len(self.layout)
        )
        return obs, reward + terminated * memory, terminated, *rest


@pytest.mark.parametrize("spares", [0, 1])
def test_what_outlives_a_reset_and_has_not_shown_yet_is_restored(make, spares):
    def run(kills):
        envs = started(make, Remembers, 1, restart=dataclasses.replace(PATIENT, spares=spares))

        def between(envs, step):
            if step % 12 == 11:  # an ordered reset always has a start
                envs.step([0])
                envs.reset(options={"start": 1})
            if step in kills:
                if spares:
                    wait_for_spares(envs)
                kill(envs.workers[0].pid)

        play(envs, 48, between=between)
        return play(envs, 30), envs.get_attr("own")[0] // 1000 - envs.workers[0].pid, envs.stats()

    results, pid_difference, stats = run(kills=(3, 27, 40))
    assert_same(results, run(kills=())[0])
    assert (stats["restarts"], stats["resumed"]) == (3, 3)
    assert pid_difference == 0  # each instance is built with its own, and keeps that


def test_what_outlives_a_reset_is_restored_from_a_checkpoint(make):
    envs = started(make, Remembers, 1)
    play(envs, 30)
    envs.reset(seed=12345)
    play(envs, 3)
    resumed = make(Remembers)
    resumed.load_state_dict(envs.state_dict())
    assert resumed.resume()[1]["resumed"].all()
    assert_same(play(resumed, 30), play(envs, 30))


def test_a_difference_between_the_samples_of_a_large_observation_shows_in_the_last(make):
    envs = started(make, Wander, 1, env_kwargs={"noise": "picture", "padding": 100_000})
    assert crashed(steps_then_kill(envs, 5)) == [True]
    assert "obs['picture'] at step 5" in envs.events[0].not_resumed


def test_a_difference_in_a_mask_is_seen(make_multi):
    class InInfo(Masked):
        def observation_space(self, agent):
            return spaces.Discrete(2)

        def reset(self, seed=None, options=None):
            super().reset()
            return {"a": 0}, {}

        def step(self, actions):
            obs, *rest, _ = super().step(actions)
            return {"a": 0}, *rest, {"a": {"action_mask": obs["a"]["action_mask"]}}

    envs = started(make_multi, InInfo, 1)
    assert steps_then_kill(envs, 2).crashed.tolist() == [True]
    assert "action_mask of behavior 'a' at step 1" in envs.events[0].not_resumed


def test_a_failed_replay_leaves_nothing_in_the_normaliser(make):
    envs = started(make, Wander, 1, env_kwargs={"noise": "reward"}, wrappers=[wrappers.NormalizeReward])
    play(envs, 8)
    envs.state_dict()  # for a snapshot of this very step
    kill(envs.workers[0].pid)
    assert crashed(envs.step([0])) == [True]
    assert round(envs.get_attr("return_rms")[0].count) == 8


@pytest.mark.parametrize(
    ("env", "options", "reason"),
    [
        (FaultyEnv, {}, "kind of env"),
        (EnvSpec("Wander-v0", Wander, nondeterministic=True), {}, "kind of env"),
        ("CartPole-v1", {"batched": True}, "kind of env"),
        ("CartPole-v1", {"restart": vecenv.RestartPolicy(replay=False)}, "replay is off"),
    ],
)
def test_some_envs_are_not_tried(make, env, options, reason):
    envs = started(make, env, 1, **options)
    assert crashed(steps_then_kill(envs, 2)) == [True]
    assert reason in envs.events[0].not_resumed
    assert envs.stats()["resumed"] == 0


def test_a_smac_like_env_is_not_tried(make_multi):
    assert steps_then_kill(started(make_multi, BattleEnv, 1), 2).crashed.tolist() == [True]


def test_settings_calls_and_options_are_replayed_where_they_came(make, mode):
    def between(envs, step):
        if step % 7 == 3:
            envs.set_attr("speed", [step, -step])
        if step % 11 == 5:
            envs.call("set_speed", step / 8, env_ids=[1])
        if step % 5 == 1:
            drawn.append(envs.call("draw"))
        if step % 17 == 9:
            envs.set_reset_options({"start": step})
        if step == 40:
            envs.reset(seed=7, options={"start": 100})
        if step % 4 == 3 and envs.workers[0].pid != os.getpid():
            kill(envs.workers[0].pid)

    drawn = []
    envs, calm = (started(make, Wander, 2, num_workers=workers, autoreset_mode=mode) for workers in (1, 0))
    assert_same(play(envs, 60, between=between), play(calm, 60, between=between))
    assert drawn[:12] == drawn[12:]
    assert envs.stats()["resumed"] == 2 * 15


def test_a_call_on_an_env_whose_result_is_yet_to_be_received(make):
    envs, calm = (started(make, Wander, 1, num_workers=workers) for workers in (1, 0))
    for pool in (envs, calm):
        pool.send([1])
        pool.set_attr("speed", 5.0)
    kill(envs.workers[0].pid)
    assert wait_until(lambda: envs.events)[0].resumed == (0,)
    assert_same([envs.recv(), envs.step([2])], [calm.recv(), calm.step([2])])


def test_a_call_whose_effects_cannot_be_kept_costs_its_own_episode_alone(make):
    envs = started(make, Wander, 1)
    play(envs, 3)
    envs.call("attach")
    assert crashed(steps_then_kill(envs, 0)) == [True]
    assert "'attach'" in envs.events[0].not_resumed
    envs.call("attach")
    assert crashed(steps_then_kill(envs, 14)) == [False]


def test_a_hung_env_is_not_resumed_and_its_neighbours_are(make):
    kwargs = [REPLAYABLE, {"fault": "hang", "after": 3, **REPLAYABLE}, REPLAYABLE]
    envs = started(make, FaultyEnv, 3, env_kwargs=kwargs, num_workers=1, timeouts=vecenv.Timeouts(step=1))
    assert crashed(play(envs, 4)[-1]) == [False, True, False]
    (event,) = envs.events
    assert (event.kind, event.resumed, event.not_resumed) == ("timeout", (0, 2), "env 1: it hung")


@pytest.mark.parametrize("neighbours", [0, 2])
def test_an_env_that_outgrew_its_memory_is_not_resumed_and_its_neighbours_are(make, neighbours):
    calm = {"episode_length": 10**6, "memory": "30MB", **REPLAYABLE}
    kwargs = [calm, {"leak": "4MB", "step_time": 0.02, **calm}, calm][
        1 - neighbours // 2 : 2 + neighbours // 2
    ]
    limit = vecenv.MemoryPolicy(hard_limit="200MB")
    envs = started(make, FaultyEnv, len(kwargs), env_kwargs=kwargs, num_workers=1, memory=limit)
    rows = wait_until(lambda: any(row := crashed(envs.step(envs.sample_actions()))) and row)
    assert rows == ["leak" in one for one in kwargs]
    (event,) = wait_until(lambda: envs.events)
    assert (event.kind, len(event.resumed)) == ("memory", neighbours)
    assert "outgrew its memory" in event.not_resumed


def test_a_retry_that_replaces_the_worker_costs_its_other_envs_nothing(make, tmp_path):
    struck = functools.partial(Struck, folder=tmp_path)
    envs = started(
        make, [lambda: struck(FaultyEnv()), functools.partial(FaultyEnv, replayable=True)], 2, num_workers=1
    )
    play(envs, 3)
    plant(tmp_path, "raise-step-4", "raise-reset-1")
    obs, *_, info = envs.step([0, 0])
    assert (info["crashed"].tolist(), obs[:, 1].tolist()) == ([True, False], [0, 4])
    assert [(event.env_ids, event.resumed) for event in envs.events] == [((0,), ()), ((0, 1), (1,))]


def test_a_replay_that_would_take_too_long_is_not_begun(make):
    kwargs = [{"step_time": 0.1, **REPLAYABLE}, REPLAYABLE]
    envs = started(make, FaultyEnv, 2, env_kwargs=kwargs, num_workers=1, timeouts=vecenv.Timeouts(replay=0.9))
    assert crashed(steps_then_kill(envs, 10)) == [True, False]
    assert "would take" in envs.events[0].not_resumed


class SlowWhenRebuilt(Wander):
    def __init__(self, ctx):
        super().__init__(length=1000)
        self.pause = 0.05 * ctx.restarts

    def step(self, action):
        time.sleep(self.pause)
        return super().step(action)


def test_a_replay_that_is_slow_or_hangs_ends_at_its_deadline(make, tmp_path):
    timeouts = vecenv.Timeouts(replay=0.5, step=None)
    envs = started(make, SlowWhenRebuilt, 1, timeouts=timeouts)
    assert crashed(steps_then_kill(envs, 50)) == [True]
    assert "timeout of 0.5 s" in envs.events[0].not_resumed

    envs = started(make, Wander, 1, timeouts=timeouts, wrappers=[functools.partial(Struck, folder=tmp_path)])
    play(envs, 5)
    plant(tmp_path, "hang-step-2")
    assert crashed(steps_then_kill(envs, 0)) == [True]
    assert kinds(envs) == ["exit"]
    assert "replay timeout of 0.5 s" in envs.events[0].not_resumed


class Wide(gymnasium.Env):
    """Each action takes 64 KiB."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Box(0, 1, (1 << 14,))

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 1, 0.0, False, False, {}


def test_the_log_is_bounded_and_an_episode_past_it_gives_a_crash_row(make):
    envs = started(make, Wide, 1)
    actions = envs.sample_actions()
    sizes = []
    for _ in range(3):
        for _ in range(1000):
            envs.step(actions)
        sizes.append(psutil.Process().memory_info().rss)
    assert sizes[2] - sizes[0] < journal.ENV_LIMIT
    assert crashed(steps_then_kill(envs, 0)) == [True]
    assert "limit of 8" in envs.events[0].not_resumed
    assert crashed(steps_then_kill(envs, 100)) == [False]


def test_a_long_episode_is_replayed_from_rows_that_were_digested_on_the_way(make):
    kwargs = [{"length": 10**6, "padding": 900}, {"length": 3, "padding": 900}]
    envs, calm = (started(make, Wander, 2, env_kwargs=kwargs, num_workers=workers) for workers in (1, 0))
    assert_same(play(envs, 2500, kills=2)[-3:], play(calm, 2500)[-3:])
    assert envs.stats()["resumed"] >= 2


def test_actions_of_any_kind_and_precision_come_back_as_they_were(make):
    space = spaces.Dict(text=spaces.Text(5), push=spaces.Box(0, 1, (2,)))
    envs, calm = (
        started(make, functools.partial(Mirror, action_space=space), 2, num_workers=workers)
        for workers in (1, 0)
    )
    for step in range(12):
        actions = {
            "text": ("ab"[: 1 + step % 2], "c"),
            "push": np.full((2, 2), 0.1, ["f4", "f8"][step % 3 == 0]),
        }
        assert_same(envs.step(actions), calm.step(actions))
        if step % 4 == 2:  # an info shows each action, and so would any difference
            kill(envs.workers[0].pid)
    assert envs.stats()["resumed"] == 6


def test_recyclings_come_when_they_would_have_without_kills(make, transport):
    restart = replace(PATIENT, recycle_episodes=3)
    envs, calm = (started(make, Wander, 2, restart=restart, transport=transport) for _ in range(2))
    assert_same(play(envs, 150, kills=8), play(calm, 150))
    assert envs.stats()["recycles"] == calm.stats()["recycles"]


@pytest.mark.parametrize("kills", [1, 2])
def test_a_new_instance_that_is_killed_keeps_its_seed_but_only_once(make, kills, tmp_path):
    restart = replace(PATIENT, recycle_episodes=1)
    envs = started(make, Wander, 1, restart=restart, wrappers=[functools.partial(Struck, folder=tmp_path)])
    plant(tmp_path, *["kill-reset-1"] * kills)
    ours, theirs = (play(pool, 14)[-1][1] for pool in (envs, started(make, Wander, 1, restart=restart)))
    assert (ours == theirs).all() == (kills == 1)
    assert kinds(envs) == ["recycle", *["exit"] * kills]


def test_a_spare_replays(make):
    envs = started(make, Wander, 2, restart=replace(PATIENT, spares=1))
    calm = started(make, Wander, 2, num_workers=0)
    for _ in range(3):
        assert_same(play(envs, 7), play(calm, 7))
        (spare,) = wait_for_spares(envs)
        kill(envs.workers[1].pid)
        assert_same(play(envs, 7), play(calm, 7))
        assert envs.workers[1].pid == spare


def test_an_env_whose_simulator_was_killed_goes_on(make):
    envs = started(make, SimulatorEnv, 1, env_kwargs=REPLAYABLE, timeouts=vecenv.Timeouts(dead_simulator=0.3))
    play(envs, 25)
    kill(envs.get_attr("simulator_pid")[0])
    assert envs.step([0])[0][0, [1, 3]].tolist() == [6, 2]
    assert [(event.kind, event.resumed) for event in envs.events] == [("simulator_exit", (0,))]


@linux_only
def test_the_envs_of_a_lost_supervisor_go_on(make):
    envs = started(make, Wander, 4, num_workers=2)
    calm = started(make, Wander, 4, num_workers=0)
    assert_same(play(envs, 5), play(calm, 5))
    psutil.Process(envs.workers[0].pid).parent().send_signal(signal.SIGKILL)
    assert_same(play(envs, 20), play(calm, 20))
    assert [(event.kind, len(event.resumed)) for event in envs.events] == [("lost", 2)] * 2


def test_an_env_in_another_python_goes_on(make):
    env = vecenv.external_env("gym:CartPole-v1", other_python("gym-0.21"))
    envs, calm = (started(make, env, 1) for _ in range(2))
    assert_same(play(envs, 40), play(calm, 40))
    (python,) = psutil.Process(envs.workers[0].pid).children()
    kill(python.pid)
    assert_same(play(envs, 40), play(calm, 40))
    assert envs.stats()["resumed"] == 1


def test_a_failure_is_logged_at_once_and_stored_even_if_the_pool_closes_first(make, tmp_path, caplog):
    envs = started(make, SlowWhenRebuilt, 1, log_dir=tmp_path, timeouts=vecenv.Timeouts(close=0.5))
    play(envs, 500)
    kill(envs.workers[0].pid)
    (event,) = wait_until(lambda: envs.events)
    assert event.not_resumed == "its replay is under way"
    assert event.message in caplog.text
    envs.close()
    assert "the run ended first" in (tmp_path / "events.jsonl").read_text()
