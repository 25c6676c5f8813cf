"""`rollout(where="workers")`: the same result as in the trainer, the policy's way there, and bad policies."""

import faulthandler
import itertools
import os
import random
import threading
import time

import numpy as np
import pytest
from gymnasium import spaces, wrappers

import vecenv
from tests.envs import Echo, Runner
from tests.support import assert_same, has_torch, kinds, linux_only, run_python, zeros
from tests.vector.rollout import policies
from tests.vector.rollout.policies import assert_same_rollouts, drawing, idle, remembered
from tests.vector.rollout.test_rollouts import CHOICES, NESTED, autoreset
from vecenv.testing import FaultyEnv

pytestmark = pytest.mark.filterwarnings("ignore:No step has given")
LARGE = spaces.Dict(
    **NESTED, picture=spaces.Box(0, 255, (40, 40), np.uint8), depth=spaces.Box(0, 1, (200,), "d")
)


def started(make, env=FaultyEnv, count=2, **options):
    envs = make(env, count, **{"seed": 0, **options})
    envs.reset()
    return envs


def in_workers(envs, policy, steps=3, **options):
    return envs.rollout(policy, steps, where="workers", **options)


@pytest.mark.windows
@autoreset
@pytest.mark.parametrize("workers", [0, 1, 3])
def test_it_equals_a_rollout_in_the_trainer(make, transport, mode, workers):
    def run(where):
        options = {"num_workers": workers, "autoreset_mode": mode, "transport": transport, "seed": 3}
        envs = make(lambda: Echo(LARGE, CHOICES), 5, **options)
        batches = remembered(envs, where, infos=("luck", "fresh", "absent"))
        assert [episode for batch in batches for episode in batch.episodes] == envs.pop_episodes()
        stats = envs.stats()
        return batches, stats["steps"], stats["episodes"], envs.step(envs.sample_actions())

    assert_same_rollouts(run("workers"), run("trainer"))


@pytest.mark.parametrize("obs_dtype", ["float32", "bfloat16"])
def test_it_equals_one_on_a_device(make, device, obs_dtype):
    def run(where):
        options = {"num_workers": 1, "device": device, "obs_dtype": obs_dtype, "seed": 3}
        return remembered(make(lambda: Echo(LARGE, CHOICES), 3, **options), where, infos="luck")

    assert_same_rollouts(run("workers"), run("trainer"))


def test_a_network_and_its_updates_reach_the_workers(make, device):
    import torch

    cell = torch.nn.LSTM(4, 200).to(device)
    head = torch.nn.Linear(200, 2, dtype=torch.bfloat16, device=device)
    place = torch.device(device)

    def policy(obs, hidden):
        out, state = cell(obs[None], tuple(part[None] for part in hidden))
        scores = head(out[0].bfloat16())
        flags = torch.tensor([torch.is_grad_enabled(), torch.get_num_threads() > 1], device=place)
        return vecenv.PolicyOutput(
            (obs[:, 2] > 0).long(),
            hidden=tuple(part[0] for part in state),
            scores=scores,
            flags=flags.expand(len(obs), 2),
        )

    options = {"num_workers": 1, "device": device, "env_vars": {"OMP_NUM_THREADS": "2"}}
    pools = {where: started(make, "CartPole-v1", 3, **options) for where in ("workers", "trainer")}
    hidden = torch.zeros(3, 200), torch.ones(3, 200)
    for _ in range(2):
        ours, theirs = (envs.rollout(policy, 30, hidden=hidden, where=where) for where, envs in pools.items())
        torch.testing.assert_close(ours.hidden, theirs.hidden, atol=1e-2, rtol=0)
        torch.testing.assert_close(ours.extras["scores"], theirs.extras["scores"], atol=0.05, rtol=0.02)
        assert not ours.extras["flags"].any()
        hidden = ours.last_hidden
        head.bias.data += 1


def test_the_policy_is_sent_as_it_is_now_with_its_modules_globals(make, monkeypatch):
    envs = started(make)
    for scale in (1, 2):
        monkeypatch.setattr(policies, "SCALE", scale)
        for policy in (policies.scaled, lambda obs: policies.scaled(obs)):
            assert (in_workers(envs, policy).extras["scale"] == scale).all()


def test_a_stochastic_policy_repeats_and_leaves_the_envs_streams_alone(make):
    def noisy():
        return wrappers.TransformReward(FaultyEnv(), lambda _: np.random.rand() + random.random())

    def run(seed, policy=drawing, workers=2):
        envs = started(make, noisy, 3, seed=seed, num_workers=workers)
        return [in_workers(envs, policy, 5) for _ in range(2)]

    batches = run(0)
    assert_same_rollouts(batches, run(0))
    noise = np.concatenate([batch.extras["noise"] for batch in batches + run(100)])
    assert len(np.unique(noise)) == noise.size
    assert_same([batch.reward for batch in batches], [batch.reward for batch in run(0, idle, 1)])


def test_an_env_that_takes_to_torch_after_the_policy_has_its_own_stream(make):
    torch = pytest.importorskip("torch")

    def reward(_):
        import torch

        return torch.rand(1).item()

    envs = started(make, lambda: wrappers.TransformReward(FaultyEnv(), reward), num_workers=1)
    batch = in_workers(envs, lambda obs: torch.randint(3, (len(obs),)), 4)
    for env in range(2):
        stream = torch.Generator().manual_seed(env)
        assert batch.reward[:, env].tolist() == [torch.rand(1, generator=stream).item() for _ in range(4)]


@linux_only
def test_a_numpy_policy_loads_no_torch_and_workers_share_large_weights(make):
    envs = started(make, num_workers=2)
    weights = np.arange(1 << 22, dtype=np.float64)
    before = sum(worker.memory for worker in envs.workers)
    batch = in_workers(
        envs, lambda obs: vecenv.PolicyOutput(idle(obs), total=np.full(len(obs), weights.sum()))
    )
    assert (batch.extras["total"] == weights.sum()).all()
    assert not any(map(has_torch, envs.workers))
    assert sum(worker.memory for worker in envs.workers) - before < 1.8 * weights.nbytes


def test_its_arrays_are_the_callers_own(make, transport):
    envs = started(make, env_kwargs={"padding": 300}, transport=transport)
    kept = in_workers(envs, idle)
    obs, next_obs = kept.obs.copy(), kept.next_obs.copy()
    part = in_workers(envs, idle).next_obs[1]
    part_then = part.copy()
    kept.obs[:] = 0
    for _ in range(5):
        batch = in_workers(envs, idle)
        assert (batch.next_obs[:, :, 1] == batch.obs[:, :, 1] + 1).all()
        batch.obs[:] = batch.next_obs[:] = -1
    envs.close()
    assert obs.any()
    assert_same((kept.next_obs, part), (next_obs, part_then))


@linux_only
def test_a_fork_keeps_the_batch_that_the_trainer_has_let_go_of():
    run_python("""
        import os, numpy as np, vecenv
        from vecenv.testing import FaultyEnv

        with vecenv.make(FaultyEnv, env_kwargs={"padding": 3000}, device=None) as envs:
            envs.reset()
            play = lambda: envs.rollout(lambda obs: [0], 5, where="workers").obs
            obs = play()
            total = obs.sum()
            reading, writing = os.pipe()
            if not (child := os.fork()):
                os.read(reading, 1)
                os._exit(int(obs.sum() != total))
            del obs
            play(), play()
            os.write(writing, b".")
            assert os.waitpid(child, 0)[1] == 0
    """)


@linux_only
def test_rollouts_leave_no_descriptors_behind(make):
    envs = started(make, count=1, env_kwargs={"padding": 300})
    weights = np.zeros(1 << 15)
    counts = []
    kept = []
    for _ in range(150):
        kept.append(in_workers(envs, lambda obs: idle(obs) + int(weights[0])))
        counts.append([len(os.listdir(f"/proc/{pid}/fd")) for pid in (os.getpid(), envs.workers[0].pid)])
    assert np.all(np.array(counts[-1]) <= np.add(counts[3], [2, 40]))


def test_a_policy_gets_infos(make):
    def policy(obs, info):
        return vecenv.PolicyOutput(idle(obs), luck=info.get("luck", np.zeros(len(obs))))

    def run(where):
        envs = started(make, Echo, 3, num_workers=2)
        envs.send([0], [1])  # so that the first worker's envs are in different slots
        envs.recv()
        return [envs.rollout(policy, 9, inputs="info", where=where) for _ in range(2)]

    assert_same_rollouts(run("workers"), run("trainer"))


def test_over_zeromq_a_rollout_takes_a_few_messages(make, monkeypatch):
    from vecenv.transport.zeromq import ZmqConnection

    envs = started(make, count=4, num_workers=1, transport="zmq", env_kwargs={"episode_length": 3})
    in_workers(envs, idle, 5)
    arrived = ZmqConnection.arrived
    heard = []
    monkeypatch.setattr(ZmqConnection, "arrived", lambda *both: (heard.append(both[1]), arrived(*both)))
    assert len(in_workers(envs, idle, 600).episodes) == 800
    assert len(heard) < 10


# Bad policies


class Counts:
    calls = 0

    def __call__(self, obs):
        type(self).calls += 1
        return idle(obs)


def changers():
    mean = np.zeros(4)
    rng = np.random.default_rng(0)
    numbers = random.Random(0)
    state = {"calls": 0}

    def normalises(obs):
        mean[:] += obs.mean(0)
        return idle(obs)

    def counts_in_a_global(obs):
        global CALLS
        CALLS += 1
        return idle(obs)

    return {
        "mean": normalises,
        "CALLS": counts_in_a_global,
        "calls": Counts(),
        "rng": lambda obs: rng.integers(3, size=len(obs)),
        "numbers": lambda obs: idle(obs) + numbers.randrange(3),
        "state.calls": lambda obs: state.update(calls=state["calls"] + 1) or idle(obs),
    }


CALLS = 0


@pytest.mark.parametrize("workers", [0, 1])
def test_a_policy_that_changes_itself_is_refused(make, workers):
    envs = started(make, num_workers=workers)
    for name, policy in changers().items():
        with pytest.raises(ValueError, match=rf"changes its own state while it runs \(\S*{name}"):
            in_workers(envs, policy)
        envs.reset()
    assert not envs.events


def test_a_network_that_changes_itself_is_refused_and_sb3s_is_not(make):
    torch = pytest.importorskip("torch")
    sb3 = pytest.importorskip("stable_baselines3")
    envs = started(make, "CartPole-v1", device="cpu", num_workers=1)
    norm = torch.nn.BatchNorm1d(4)
    table = torch.zeros(10_000)
    with pytest.raises(ValueError, match=r"norm\.running_mean"):
        in_workers(envs, lambda obs: norm(obs)[:, :2].argmax(1))
    envs.reset()
    with pytest.raises(ValueError, match="table"):
        in_workers(envs, lambda obs: table[1:3].add_(1).long() % 2)
    envs.reset()
    network = sb3.PPO("MlpPolicy", "CartPole-v1", device="cpu").policy
    assert in_workers(envs, lambda obs: network(obs)[0], 9).valid.all()


def test_a_policy_that_cannot_travel_is_named_and_nothing_is_sent(make):
    envs = started(make)
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"the policy's variable `lock`.*cannot be pickled"):
        in_workers(envs, lambda obs: lock and idle(obs))
    with pytest.raises(TypeError, match="`envs`"):
        in_workers(envs, lambda obs: envs.sample_actions())
    envs.step(zeros(2))

    class Unloadable:
        def __reduce__(self):
            return int, ("no number",)

        def __call__(self, obs): ...

    with pytest.raises(TypeError, match=r"cannot be loaded in a worker.*no number"):
        in_workers(envs, Unloadable())


def at_step(step, misdeed):
    """A policy for `FaultyEnv`."""
    return lambda obs, **_: misdeed(obs) if obs[0, 1] == step else idle(obs)


def fail(obs):
    raise KeyError("a planted bug")


@pytest.mark.parametrize("workers", [0, 2])
def test_a_policys_error_is_the_callers_and_restarts_nothing(make, transport, workers):
    envs = started(make, num_workers=workers, transport=transport)
    pids = [worker.pid for worker in envs.workers]
    cases = [
        (fail, KeyError, "a planted bug"),
        (lambda obs: np.zeros((len(obs), 2), int), ValueError, "bad actions"),
        (
            lambda obs: vecenv.PolicyOutput(idle(obs), value=np.zeros(7)),
            ValueError,
            "the extra 'value' has shape",
        ),
    ]
    for (misdeed, kind, words), step in itertools.product(cases, (0, 2)):
        with pytest.raises(kind, match=words) as raised:
            in_workers(envs, at_step(step, misdeed), 5)
        if workers and kind is KeyError:
            assert "in fail" in str(raised.value.__cause__)
        with pytest.raises(ValueError, match="reset"):
            envs.step(zeros(2))
        envs.reset()
    with pytest.raises(ValueError, match="must keep their keys"):
        in_workers(envs, at_step(2, lambda obs: vecenv.PolicyOutput(idle(obs), late=idle(obs))), 5)
    envs.reset()
    assert in_workers(envs, idle).valid.all()
    assert not envs.events
    assert [worker.pid for worker in envs.workers] == pids


@pytest.mark.parametrize(
    ("misdeed", "kind", "words"),
    [
        (lambda obs: time.sleep(600), TimeoutError, "in the policy: it passed its step timeout"),
        (lambda obs: faulthandler._sigsegv(), vecenv.VecEnvError, "in the policy: its worker"),
    ],
    ids=["hang", "segfault"],
)
def test_a_policy_that_hangs_or_crashes_is_named(make, transport, misdeed, kind, words):
    options = {
        "env_kwargs": {"replayable": True},
        "timeouts": vecenv.Timeouts(step=1),
        "transport": transport,
    }
    envs = started(make, num_workers=1, **options)
    with pytest.raises(kind, match=words):
        in_workers(envs, at_step(2, misdeed), 5)
    envs.reset()
    assert in_workers(envs, idle).valid.all()


def test_bad_arguments_are_refused_at_once(make):
    envs = started(make, num_workers=0)
    with pytest.raises(ValueError, match="where must be"):
        envs.rollout(idle, 3, where="worker")
    with pytest.raises(ValueError, match="batch_size"):
        in_workers(envs, idle, batch_size=1)
    with pytest.raises(vecenv.InsufficientMemoryError):
        in_workers(envs, idle, 10**13)
    envs.step(zeros(2))


# Memory


@linux_only
def test_workers_that_torch_would_not_fit_in_are_refused(make):
    pytest.importorskip("torch")
    envs = started(make, count=8, device="cpu", memory=vecenv.MemoryPolicy(total_limit="600MB"))
    with pytest.raises(vecenv.InsufficientMemoryError, match="does not fit in 8 workers"):
        in_workers(envs, idle)
    assert sum(map(has_torch, envs.workers)) == 1
    envs.reset()
    assert envs.rollout(idle, 3).valid.all()


@linux_only
def test_torch_and_the_rollouts_own_memory_are_no_leak(make):
    pytest.importorskip("torch")
    options = {"env_kwargs": {"padding": 100_000, "step_time": 0.005}, "wrappers": [Runner], "device": "cpu"}
    envs = started(make, count=1, memory=vecenv.MemoryPolicy(soft_limit="100MB"), **options)
    assert in_workers(envs, idle, 300).valid.all()
    assert kinds(envs) == []
