"""`rollout` with one agent: against a step loop, its pace, and bad policies."""

import collections
import pickle
import sys
import warnings

import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests.envs import Echo, Gated, Scripted
from tests.support import assert_same, kill, kinds, linux_only, run_python, zeros
from vecenv.data.spaces import to_numpy
from vecenv.nests import map_leaves
from vecenv.testing import FaultyEnv

NESTED = spaces.Dict(a=spaces.Box(0, 1, (2,), np.float64), b=spaces.Tuple([spaces.Discrete(9)] * 2))
CHOICES = spaces.Dict(push=spaces.Box(-9, 9, (2,)), pick=spaces.Discrete(3))
autoreset = pytest.mark.parametrize("mode", ["same_step", "next_step"])


class Recurrent:
    """Each env's action depends on all that it has seen in its episode."""

    def __init__(self, count):
        self.memory = np.zeros(count, np.int64)

    def __call__(self, obs, env_ids, first):
        obs, env_ids, first = map_leaves(lambda _, leaf: to_numpy(leaf), (obs, env_ids, first))
        before = np.where(first, 0, self.memory[env_ids])
        self.memory[env_ids] = before + (obs["b"][0] if isinstance(obs, dict) else obs[:, 0] % 7)
        picks = self.memory[env_ids] % 3
        actions = {"push": obs["a"] * 2, "pick": picks} if isinstance(obs, dict) else picks
        return vecenv.PolicyOutput(actions, memory=before, state=(first, {"ids": env_ids}))


def stack(rows):
    leaves = collections.defaultdict(list)
    for row in rows:
        map_leaves(lambda path, leaf: leaves[path].append(leaf), row)
    return map_leaves(lambda path, _: np.stack(leaves[path]), rows[0])


def step_loop(envs, policy, steps, keys=()):
    """What a rollout should hold, from a NumPy pool that has not been reset."""
    count, same_step = envs.num_envs, envs.autoreset_mode.value == "SameStep"
    obs, _ = envs.reset()
    first, ended, rows = np.ones(count, bool), np.zeros(count, bool), []
    for _ in range(steps):
        output = policy(obs, np.arange(count), first)
        after, reward, terminated, truncated, info = envs.step(output.actions)
        crashed, ignored = info.get("crashed", np.zeros(count, bool)), ended & (not same_step)
        ended = terminated | truncated
        each = [map_leaves(lambda _, leaf, i=i: leaf[i], obs if ignored[i] else after) for i in range(count)]
        infos = {key: np.array(info.get(key, zeros(count)), np.float64) for key in keys}
        for i in np.flatnonzero(ended & same_step):
            each[i] = info["final_obs"][i]
            for key in keys:
                infos[key][i] = info["final_info"].get(key, zeros(count))[i]
        rows.append({
            "obs": obs, "first": first, "actions": output.actions, "extras": output.extras, "reward": reward,
            "terminated": terminated, "truncated": truncated, "crashed": crashed, "valid": ~crashed & ~ignored,
            "next_obs": stack(each), "infos": infos,
        })  # fmt: skip
        obs, first = after, ended if same_step else ignored
    return stack(rows), obs, first


def assert_equals_step_loop(make, env, steps=20, keys=(), device=None, chosen=None, **options):
    """Three rollouts in a row. Returns their pool."""
    envs, stepped = make(env, seed=3, device=device, copy=False, **options), make(env, seed=3, **options)
    want, last_obs, last_first = step_loop(stepped, Recurrent(envs.num_envs), 3 * steps, keys)
    envs.reset()
    policy = Recurrent(envs.num_envs)
    chosen = {"inputs": ("env_ids", "first"), "infos": keys, **(chosen or {})}
    batches = [envs.rollout(policy, steps, **chosen) for _ in range(3)]

    def compare(ours, theirs, where):
        if device is not None:
            assert {leaf.device.type for leaf in leaves_of(ours)} <= {device}, where
            ours, theirs = (map_leaves(lambda _, leaf: narrow(to_numpy(leaf)), one) for one in (ours, theirs))
        assert_same(ours, theirs, where)

    for i, batch in enumerate(batches):
        for name, whole in want.items():
            part = map_leaves(lambda _, leaf, i=i: leaf[i * steps :][:steps], whole)
            compare(getattr(batch, name), part, f"{name} of rollout {i}")
    compare((batches[-1].last_obs, batches[-1].last_first), (last_obs, last_first), "last")
    ended = [episode for batch in batches for episode in batch.episodes]
    assert ended == envs.pop_episodes()
    assert len(ended) == (want["terminated"] | want["truncated"]).sum() > 0
    assert sorted(ended, key=lambda e: e.env_id) == sorted(stepped.pop_episodes(), key=lambda e: e.env_id)
    assert envs.stats()["steps"] == stepped.stats()["steps"]
    return envs


def narrow(array):
    return array.astype(np.float32) if array.dtype.kind == "f" else array


def leaves_of(value):
    found = []
    map_leaves(lambda _, leaf: found.append(leaf), value)
    return found


@autoreset
@pytest.mark.parametrize(
    ("workers", "chosen"),
    [(0, {}), (3, {}), (1, {"batch_size": 3}), (3, {"batch_size": 1}), (2, {"reproducible": True})],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:No step has given")
def test_it_equals_a_step_loop(make, transport, mode, workers, chosen):
    options = {"num_envs": 7, "num_workers": workers, "autoreset_mode": mode, "transport": transport}
    assert_equals_step_loop(
        make, lambda: Echo(NESTED, CHOICES), keys=("luck", "fresh", "absent"), chosen=chosen, **options
    )


@autoreset
def test_it_equals_a_step_loop_on_a_device(make, mode, device):
    options = {"num_envs": 5, "num_workers": 2, "autoreset_mode": mode}
    assert_equals_step_loop(make, lambda: Echo(NESTED, CHOICES), keys=("luck",), device=device, **options)


@autoreset
@pytest.mark.parametrize("recycle", [None, 2])
def test_it_equals_a_step_loop_through_failures_and_recyclings(make, transport, mode, recycle):
    faults = [(None, "step", 0), ("kill", "step", 7), ("raise", "step", 0), ("segfault", "reset", 1)]
    envs = assert_equals_step_loop(
        make,
        FaultyEnv,
        env_kwargs=[dict(zip(("fault", "phase", "after"), fault), episode_length=5) for fault in faults],
        restart=vecenv.RestartPolicy(recycle_episodes=recycle),
        autoreset_mode=mode,
        transport=transport,
    )
    assert set(kinds(envs)) == {"exit", "exception", *["recycle"] * bool(recycle)}


def test_a_worker_that_is_killed_meanwhile_gives_one_crash_row_for_each_env(make, transport):
    envs = make(FaultyEnv, 6, num_workers=2, env_kwargs={"episode_length": 999}, transport=transport)
    envs.reset()
    victim, calls = envs.workers[0].pid, iter(range(10**6))
    batch = envs.rollout(
        lambda obs: (next(calls) == 9 and kill(victim), zeros(len(obs)))[1], 50, batch_size=2
    )
    assert batch.crashed.sum(axis=0).tolist() == [1, 1, 1, 0, 0, 0]
    assert not batch.reward[batch.crashed].any()
    assert (batch.next_obs[..., 1] == batch.obs[..., 1] + batch.valid).all()
    lost = {episode.env_id: episode.length for episode in batch.episodes if episode.crashed}
    assert lost == dict(enumerate(batch.crashed.argmax(axis=0)[:3]))


@autoreset
def test_rollouts_steps_and_partial_resets_follow_each_other(make, mode):
    envs = make(FaultyEnv, 3, env_kwargs={"episode_length": 2}, autoreset_mode=mode)
    envs.reset(seed=0)
    envs.send([0, 0], [0, 1])
    envs.recv()
    envs.send([0], [0])
    envs.recv()
    obs, _ = envs.reset(options={"reset_mask": np.array([False, False, True])})
    batch = envs.rollout(lambda obs: zeros(len(obs)), 1)
    assert_same(batch.obs[0], obs)
    assert batch.first[0].tolist() == [mode == "same_step", False, True]
    assert batch.valid[0].tolist() == [mode == "same_step", True, True]
    assert envs.step([0] * 3)[1][2] == 2


@pytest.mark.filterwarnings("ignore:No step has given")
def test_the_policy_gets_the_info_that_came_with_its_observation(make, transport):
    class Telling(FaultyEnv):
        def reset(self, **options):
            return super().reset(**options)[0], {"steps": 0, "text": "x" * 5000}

        def step(self, action):
            *result, _ = super().step(action)
            return *result, {"steps": self._steps, "text": "y" * 5000}

    def policy(obs, info):
        assert info["steps"].tolist() == obs[:, 1].tolist()
        assert [text[0] for text in info["text"]] == ["y" if steps else "x" for steps in obs[:, 1]]
        return zeros(len(obs))

    envs = make(Telling, 3, env_kwargs={"episode_length": 3}, transport=transport)
    envs.reset()
    kept = [envs.rollout(policy, 2, inputs=("info",), infos=("steps", "text")).infos for _ in range(3)]
    assert [infos["steps"][:, 0].tolist() for infos in kept] == [[1, 2], [3, 1], [2, 3]]
    assert not kept[0]["text"].any()


def rollout_warnings(envs, keys, steps=3):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        envs.rollout(lambda obs: zeros(len(obs)), steps, infos=keys)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("key", "hint"),
    [("sucess", "Did you mean 'success'?"), ("note", "not numbers"), ("won", "gave: note, success.")],
)
def test_an_info_key_that_no_step_gives_is_named_once(make, key, hint):
    envs = make(Scripted, num_workers=0)
    envs.set_attr("result", {"info": {"success": 1.0, "note": "text"}})
    envs.reset()
    (text,) = rollout_warnings(envs, ("success", key))
    assert f"info[{key!r}]" in text
    assert hint in text
    assert rollout_warnings(envs, ("success", key)) == []


def test_a_rare_info_key_is_named_once_and_its_misspelling_when_it_shows_up(make):
    envs = make(Scripted, num_workers=0)
    envs.reset()
    keys = "success", "sucess"
    assert [len(rollout_warnings(envs, keys)) for _ in range(2)] == [2, 0]
    envs.set_attr("result", {"over": True, "info": {"success": True}})
    (text,) = rollout_warnings(envs, keys)
    assert "Did you mean 'success'?" in text
    envs.set_attr("result", {})
    assert rollout_warnings(envs, keys) == []


def test_an_envs_own_crashed_is_kept_under_the_name_that_step_gives_it(make):
    envs = make(Scripted, num_workers=0)
    envs.set_attr("result", {"info": {"crashed": True}})
    envs.reset()
    batch = envs.rollout(lambda obs: [0], 2, infos=("env_crashed",))
    assert batch.infos["env_crashed"].all()
    assert batch.valid.all()


def test_a_slow_env_holds_up_nobody(make, transport, tmp_path):
    envs = make(lambda: Gated(FaultyEnv()), 4, transport=transport)
    envs.reset()
    envs.rollout(lambda obs: zeros(len(obs)), 200)  # from which it may well settle on lock-step
    (gate := tmp_path / "gate").touch()
    envs.set_attr("gate", str(gate), [2])
    calls = zeros(4)

    def policy(obs, env_ids):
        calls[env_ids] += 1
        if calls.tolist() == [30, 30, 1, 30]:
            gate.unlink()
        return zeros(len(obs))

    assert envs.rollout(policy, 30, inputs=("env_ids",)).valid.all()
    assert calls.tolist() == [30] * 4


@pytest.mark.parametrize("reproducible", [False, True])
def test_the_policy_runs_while_other_envs_of_the_same_worker_step(make, transport, tmp_path, reproducible):
    envs = make(lambda: Gated(FaultyEnv()), 4, num_workers=1, transport=transport)
    envs.reset()
    (gate := tmp_path / "gate").touch()
    envs.set_attr("gate", str(gate), [3])
    seen = []

    def policy(obs, env_ids):
        seen.append(env_ids.tolist())
        if len(seen) == 3:
            gate.unlink()
        return zeros(len(obs))

    envs.rollout(policy, 3, inputs=("env_ids",), batch_size=2, reproducible=reproducible)
    assert seen[:3] == [[0, 1], [2, 3], [0, 1]]


def test_a_seeded_stochastic_policy_repeats_and_meets_one_shape(make):
    def play(delays):
        envs = make(FaultyEnv, env_kwargs=[{"step_time": delay} for delay in delays], num_workers=3, seed=0)
        envs.reset()
        rng, sizes = np.random.default_rng(0), set()
        batch = envs.rollout(
            lambda obs: sizes.add(len(obs)) or rng.integers(3, size=len(obs)), 20, reproducible=True
        )
        assert sizes == {3}
        return batch.obs, batch.actions

    assert_same(play([0.002, 0, 0, 0, 0, 0]), play([0, 0, 0, 0, 0, 0.002]))


@pytest.mark.parametrize("batch_size", [None, 12])
def test_the_policy_meets_few_shapes(make, batch_size):
    envs = make(FaultyEnv, env_kwargs=[{"step_time": 0.0002 * (i % 5)} for i in range(24)], num_workers=6)
    envs.reset()
    sizes = set()
    envs.rollout(lambda obs: sizes.add(len(obs)) or zeros(len(obs)), 40, batch_size=batch_size)
    assert sizes <= {batch_size or 24, 12, 6, 3, 1}


@pytest.mark.parametrize("reproducible", [False, True])
def test_the_trainer_runs_no_python_for_each_env(make, reproducible):
    def lines_run(count):
        envs = make(FaultyEnv, count, num_workers=1, env_kwargs={"episode_length": 3})
        envs.reset()
        lines, top, before = [], sys._getframe(), sys.gettrace()

        def trace(frame, event, argument):
            lines.append(event)
            # A wait takes as many lines as it takes time.
            traced = frame.f_code.co_name != "wait" and (frame.f_back is top or frame.f_back.f_trace)
            return trace if event != "call" or traced else lines.pop() and None

        sys.settrace(trace)
        try:
            envs.rollout(lambda obs: zeros(len(obs)), 12, batch_size=count // 2, reproducible=reproducible)
        finally:
            sys.settrace(before)
        return len(lines)

    assert 500 < lines_run(400) < lines_run(8) + 4 * 400


def test_everything_is_the_callers_own(make, device):
    import torch

    envs = make(FaultyEnv, 2, device=device, copy=False)
    envs.reset(seed=0)
    given, reused, weight = (
        [],
        torch.zeros(2, device=device),
        torch.ones(1, requires_grad=True, device=device),
    )

    def policy(obs):
        assert not torch.is_grad_enabled()
        given.append((obs, obs.clone()))
        reused.add_(1)
        return vecenv.PolicyOutput([0, 0], reused=reused, weight=weight.expand(2), half=reused.bfloat16())

    batch = envs.rollout(policy, 5, batch_size=2)
    before = pickle.loads(pickle.dumps(batch))
    envs.rollout(lambda obs: obs.zero_()[:, 0], 5)
    assert all(torch.equal(*pair) for pair in given)
    assert not batch.extras["weight"].requires_grad
    assert batch.extras["reused"][:, 0].tolist() == batch.extras["half"][:, 1].tolist() == [1, 2, 3, 4, 5]
    for name in ("obs", "next_obs", "last_obs", "reward", "actions"):
        assert torch.equal(getattr(batch, name), getattr(before, name))
    assert envs.rollout(lambda obs: obs.zero_()[:, 0], 2).obs[..., 0].all()
    assert b"vecenv.vector" not in pickle.dumps(batch)
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("on", [None, "cpu"])
def test_a_large_table_is_used_again_only_once_nothing_shows_it(make, on):
    if on:
        pytest.importorskip("torch")
    envs = make(FaultyEnv, 2, env_kwargs={"padding": 20_000, "episode_length": 999}, device=on)
    envs.reset()

    def one_row():
        return envs.rollout(lambda obs: zeros(len(obs)), 4).obs[3, 1, :2]

    def address(row):
        return to_numpy(row).ctypes.data

    rows = [one_row() for _ in range(3)]
    assert [int(row[1]) for row in rows] == [3, 7, 11]
    free = address(rows.pop())
    other = np.ones(5 * 2 * 20_004, np.int64)  # which would get that memory, had it been freed
    assert address(row := one_row()) == free
    assert row[1] == 15
    assert other.all()


def test_dtypes_that_numpy_or_torchs_indexing_lack(make, device):
    import torch

    space = spaces.Dict(wide=spaces.Box(0, 60000, (2,), np.uint16), real=spaces.Box(0, 1, (2,)))
    envs, stepped = (
        make(lambda: Echo(space), 3, device=device, obs_dtype="bfloat16", seed=0) for _ in range(2)
    )
    envs.reset(), stepped.reset()
    batch = envs.rollout(lambda obs: zeros(len(obs["real"])), 20, batch_size=1)
    finals = [stepped.step(zeros(3))[4]["final_obs"] for _ in range(20)]
    assert batch.obs["real"].dtype == torch.bfloat16
    assert batch.terminated.any()
    for key in space:
        assert batch.next_obs[key].tolist() == [final[key].tolist() for final in finals]


def test_actions_keep_their_precision_when_it_changes(make):
    envs = make(lambda: Echo(action_space=spaces.Box(0, 1, (1,))), 1)
    envs.reset()
    given = [np.float32([[0.5]]), np.float64([[0.1]]), np.float32([[0.25]])]
    assert_same(envs.rollout(lambda obs, each=iter(given): next(each), 3).actions, np.stack(given))  # noqa: B008


GOOD = {"value": np.zeros((2, 3)), "state": (zeros(2),)}


@pytest.mark.parametrize(
    ("actions", "extras", "message"),
    [
        (zeros(3), GOOD, r"bad actions for 2 envs.*\(3,\)"),
        (zeros(2)[:, None], GOOD, r"shape \(2, 1\)"),
        (None, GOOD, "bad actions"),
        (zeros(2), {**GOOD, "value": np.zeros((1, 3))}, r"'value' has shape \(1, 3\).*each of the 2 envs"),
        (zeros(2), {**GOOD, "value": 0.5}, r"'value' has shape \(\)"),
        (zeros(2), {**GOOD, "value": np.zeros((2, 4))}, r"'value' has shape \(2, 4\).*\(2, 3\)"),
        (zeros(2), {**GOOD, "state": (np.zeros(2),)}, r"'state'\[0\] is float64.*int64"),
        (zeros(2), {**GOOD, "value": ["a", "b"]}, "'value' cannot be kept"),
        (zeros(2), {**GOOD, "more": zeros(2)}, "keep their keys.*'more'"),
        (zeros(2), {"value": GOOD["value"]}, "keep their keys.*'state'"),
        (zeros(2), {}, "keep their keys"),
    ],
)
def test_a_bad_output_is_named_and_not_sent(make, actions, extras, message):
    envs = make(FaultyEnv, 2, num_workers=0)
    envs.reset()
    outputs = iter([vecenv.PolicyOutput(zeros(2), **GOOD), vecenv.PolicyOutput(actions, **extras)])
    with pytest.raises(ValueError, match=message):
        envs.rollout(lambda obs: next(outputs), 5, batch_size=2)
    assert envs.get_attr("_steps") == (1, 1)


def test_the_policys_error_is_the_callers_and_reset_mends_the_pool(make, transport):
    envs = make(FaultyEnv, 4, transport=transport)
    envs.reset()
    outputs = iter([zeros(1)] * 9)
    with pytest.raises(ZeroDivisionError):
        envs.rollout(lambda obs: next(outputs, None) + 1 if obs[0, 1] < 2 else 1 / 0, 9, batch_size=1)
    envs.reset()
    assert envs.rollout(lambda obs: zeros(len(obs)), 3).obs[:, 0, 1].tolist() == [0, 1, 2]
    assert not envs.events


def test_a_policy_may_call_its_envs_but_not_step_them(make):
    envs = make(FaultyEnv, 2)
    envs.reset()
    batch = envs.rollout(lambda obs, env_ids: envs.get_attr("_steps", env_ids), 3, inputs=("env_ids",))
    assert batch.actions[:, 1].tolist() == [0, 1, 2]
    for use in (envs.reset, lambda: envs.step([0, 0])):
        with pytest.raises(ValueError, match="must not step or reset"):
            envs.rollout(lambda obs, use=use: (use(), zeros(2))[1], 3, batch_size=2)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"steps": 0}, ValueError, "steps"),
        ({"steps": 1.5}, TypeError, "steps"),
        ({"policy": None}, TypeError, "callable"),
        ({"inputs": ("env_id",)}, ValueError, "'env_ids', 'first', 'info'; not 'env_id'"),
        ({"infos": 3}, TypeError, "infos"),
        ({"batch_size": 3}, ValueError, "only 2 envs"),
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"steps": 10**13}, vecenv.InsufficientMemoryError, "10000000000000 steps in 2 envs.*available"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_sent(make, options, error, message):
    envs = make(FaultyEnv, 2, num_workers=0)
    envs.reset()
    with pytest.raises(error, match=message):
        envs.rollout(**{"policy": lambda obs: 1 / 0, "steps": 3, **options})
    assert envs.step([0, 0])[1].tolist() == [1, 1]


def test_extras_that_cannot_fit_are_refused_before_anything_is_sent(make):
    envs = make(FaultyEnv, 2, num_workers=0)
    envs.reset()
    with pytest.raises(vecenv.InsufficientMemoryError):
        envs.rollout(lambda obs: vecenv.PolicyOutput([0, 0], wide=np.zeros((2, 10**7))), 10**6)
    assert envs.stats()["steps"] == 0


@linux_only
@pytest.mark.parametrize(
    "pool",
    [
        "make('CartPole-v1', 2, device=None)",
        "make('CartPole-v1', 2, obs_dtype='bfloat16')",
        "make_multi_agent(vecenv.testing.BattleEnv, 2, device=None)",
    ],
    ids=["numpy", "torch", "agents"],
)
def test_a_rollout_past_the_limit_on_address_space_is_refused(pool):
    if "bfloat16" in pool:
        pytest.importorskip("torch")
    result = run_python(f"""
        import psutil, resource, vecenv, vecenv.testing
        with vecenv.{pool} as envs:
            envs.reset()
            limit = psutil.Process().memory_info().vms + 20_000_000
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
            try:
                envs.rollout(lambda obs: 1 / 0, 6_000_000)
            except vecenv.InsufficientMemoryError as error:
                print(error)
            envs.step(envs.sample_actions())
    """)
    assert "`ulimit -v` is" in result.stdout


def test_a_pool_that_cannot_give_a_rollout_says_why(make):
    envs = make(FaultyEnv, num_workers=0, autoreset_mode="disabled")
    envs.reset()
    with pytest.raises(ValueError, match="needs autoreset"):
        envs.rollout(lambda obs: 1 / 0, 1)


def test_envs_must_have_been_reset_and_received(make):
    envs = make(FaultyEnv, 2)
    with pytest.raises(ValueError, match=r"call reset\(\) first"):
        envs.rollout(lambda obs: 1 / 0, 1)
    envs.async_reset()
    with pytest.raises(ValueError, match=r"before recv\(\)"):
        envs.rollout(lambda obs: 1 / 0, 1)
