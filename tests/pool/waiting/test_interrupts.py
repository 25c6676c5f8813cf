"""An exception from a signal handler may land anywhere, and the envs live on."""

import itertools
import os
import signal
import sys
import threading

import numpy as np
import pytest

import vecenv
from scripts.model.envs import KEY, STEPS, TOTAL, OneAgent, SeveralAgents
from scripts.model.machine import interrupted
from tests.envs import Gated, Runner
from tests.support import PORTABLE, kill, kinds, wait_until, zeros
from vecenv.data import pickling
from vecenv.nests import map_leaves
from vecenv.testing import FaultyEnv

BIG = b"x" * 3_000_000
MASK = {"reset_mask": np.array([True, False, False])}


class Alarm(Exception):
    pass


def send_and_recv(envs, actions):
    envs.send(actions)
    envs.recv(batch_size=1)
    envs.recv()


def acting(envs):
    return lambda seen, env_ids: map_leaves(lambda _, batch: np.asarray(batch)[env_ids], ones(envs))


USES = {
    "step": lambda envs, actions: envs.step(actions),
    "send and recv": send_and_recv,
    "rollout": lambda envs, actions: envs.rollout(acting(envs), 2, inputs=("env_ids",), batch_size=2),
    "reset": lambda envs, actions: envs.reset(seed=1),
    "async_reset": lambda envs, actions: envs.async_reset(),
    "partial reset": lambda envs, actions: (envs.send(actions), envs.reset(options=MASK)),
    "call": lambda envs, actions: envs.call("where"),
    "a large set_attr": lambda envs, actions: envs.set_attr("ballast", BIG),
    "large options": lambda envs, actions: envs.set_reset_options({"ballast": BIG}, [1]),
    "looking": lambda envs, actions: (envs.workers, envs.events, envs.stats(), envs.behavior_specs),
    "sample_actions": lambda envs, actions: envs.sample_actions(),
}


def ones(envs):
    if isinstance(envs, vecenv.VectorEnv):
        return [1] * 3
    return {name: np.ones((3, spec.max_agents), int) for name, spec in envs.behavior_specs.items()}


def observed(result):
    """One agent's observation in each env."""
    if isinstance(result, tuple):
        return result[0]
    agents = result.behaviors["p"]
    return agents.obs[range(3), agents.present.argmax(axis=1)]


def works_again(envs, seed):
    assert envs.get_attr("level") == (0, 0, 0)
    assert observed(envs.reset(seed=seed))[:, KEY].tolist() == [seed, seed + 1, seed + 2]
    after = observed(envs.step(ones(envs)))
    assert after[:, [KEY, STEPS]].tolist() == [[seed + i, 1] for i in range(3)]
    assert after[:, TOTAL].all()


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("several", [False, True], ids=["one agent", "several agents"])
@pytest.mark.all_combinations
def test_at_every_call_and_return(make, make_multi, transport, several, use):
    envs = (make_multi if several else make)(
        SeveralAgents if several else OneAgent, 3, num_workers=2, transport=transport
    )
    pids = [worker.pid for worker in envs.workers]
    works_again(envs, 0)
    # Several agents add only the assembling of steps, which is the same over ZeroMQ and in a rollout.
    stride = 3 if transport == "zmq" and not PORTABLE else 1
    if several and (use == "rollout" or transport == "zmq"):
        stride = 97 if use == "rollout" else 11
    for at in itertools.count(0, stride):
        actions = ones(envs)
        struck = interrupted(lambda actions=actions: USES[use](envs, actions), at, Alarm)
        envs.set_reset_options(None)
        works_again(envs, at)
        if not struck:
            break
    assert at > 5
    assert not envs.events
    assert [worker.pid for worker in envs.workers] == pids


def test_a_behavior_that_appears_in_an_interrupted_step_is_not_lost(make_multi):
    for at in itertools.count(0, 131):
        with make_multi(SeveralAgents, 3, num_workers=1) as envs:
            works_again(envs, 0)
            actions = ones(envs)
            struck = interrupted(lambda envs=envs, actions=actions: envs.step(actions), at)
            works_again(envs, 3)
            step = envs.step(ones(envs))
            assert step.behaviors["late"].present[:, 0].tolist() == [True, False, False]
            assert not envs.events
        if not struck:
            break


def test_at_any_point_of_a_step_that_restarts_a_worker(make, transport):
    envs = make(OneAgent, 3, transport=transport, restart=vecenv.RestartPolicy(10**6))
    works_again(envs, 0)
    for kills, at in enumerate(itertools.count(0, 13), 1):
        kill(envs.workers[1].pid)
        struck = interrupted(lambda: envs.step(ones(envs)), at)
        works_again(envs, at)
        assert kinds(envs) == ["exit"] * kills
        assert envs.stats()["resumed"] == kills
        if not struck:
            break


@pytest.fixture
def alarm(monkeypatch):
    """Arms one real alarm. pytest-timeout has SIGALRM, so a thread sends another signal.

    Python drops an exception that lands in a finalizer or in a callback of the garbage collector, such as
    Hypothesis has. Such an alarm rings again.
    """
    armed, timers = False, []

    def raise_alarm(*_):
        nonlocal armed
        if armed:
            armed = False
            raise Alarm

    def dropped(unraisable):
        nonlocal armed
        armed = armed or unraisable.exc_type is Alarm

    def ring(seconds, stop):
        while not stop.wait(seconds):
            os.kill(os.getpid(), signal.SIGUSR1)
            seconds = 0.1

    def silence():
        for thread, stop in timers:
            stop.set()
            thread.join()

    def arm(seconds):
        nonlocal armed
        silence()
        stop = threading.Event()
        timers.append((threading.Thread(target=ring, args=(seconds, stop)), stop))
        timers[-1][0].start()
        armed = True

    monkeypatch.setattr(sys, "unraisablehook", dropped)
    before = signal.signal(signal.SIGUSR1, raise_alarm)
    yield arm
    silence()
    signal.signal(signal.SIGUSR1, before)


def test_real_signals_inside_large_writes_and_reads(make, transport, alarm):
    envs = make(OneAgent, 3, num_workers=2, transport=transport)
    works_again(envs, 0)
    for turn, delay in enumerate(np.random.default_rng(0).uniform(0, 0.05, 25)):
        with pytest.raises(Alarm):
            alarm(delay)
            while True:
                envs.set_attr("ballast", BIG)
                assert envs.get_attr("ballast") == (BIG,) * 3
                envs.step(ones(envs))
        works_again(envs, turn)
    assert not envs.events


def test_an_interrupted_wait_leaves_its_step_to_recv_and_step_says_to_reset(make, transport, alarm, tmp_path):
    envs = make(FaultyEnv, 2, wrappers=[Gated], transport=transport)
    envs.reset()
    (gate := tmp_path / "gate").touch()
    envs.set_attr("gate", str(gate), [1])
    envs.send([1, 2])
    with pytest.raises(Alarm):
        alarm(0.05)
        envs.recv()
    with pytest.raises(ValueError, match=r"After an interrupt.*reset\(\)"):
        envs.step(zeros(2))
    assert envs.get_attr("resets", [0]) == (1,)
    gate.unlink()
    assert envs.recv()[1].tolist() == [1.25, 1.5]


def test_an_interrupted_call_is_not_taken_for_the_next(make, transport, tmp_path):
    (gate := tmp_path / "gate").touch()

    def slow(env):
        os.kill(trainer, signal.SIGINT)
        wait_until(lambda: not gate.exists())
        return "slow"

    envs, trainer = make(FaultyEnv, wrappers=[Runner], transport=transport), os.getpid()
    interrupted(lambda: envs.call("run", slow), at=10**9)
    gate.unlink()
    assert envs.call("run", lambda env: "quick") == ("quick",)


def test_envs_in_the_callers_process_step_again_after_a_reset(make):
    envs = make(OneAgent, 3, num_workers=0)
    for at in itertools.count():
        envs.reset(seed=0)
        struck = interrupted(lambda: envs.step(ones(envs)), at)
        envs.reset()
        works_again(envs, at)
        if not struck:
            break


POLICY_USES = {
    "rollout": lambda envs, policy: envs.rollout(policy, 1),
    "rollout in the workers": lambda envs, policy: envs.rollout(policy, 1, where="workers"),
    "play": lambda envs, policy: list(envs.play(policy, [0], max_steps=1)),
}


@pytest.mark.parametrize("use", POLICY_USES)
def test_gradients_are_on_again_wherever_a_policys_caller_is_interrupted(make, use):
    torch = pytest.importorskip("torch")

    def policy(obs):
        assert not torch.is_grad_enabled()
        return [1]

    envs = make(OneAgent, 1, num_workers=0)
    for at in itertools.count(0, 5):
        envs.reset(seed=0)
        struck = interrupted(lambda: POLICY_USES[use](envs, policy), at)
        assert torch.is_grad_enabled()
        if not struck:
            break
    assert at > 100
    thread = threading.Thread(daemon=True)  # it ends only if no lock of that module was left held
    thread.start()
    thread.join(60)
    assert not thread.is_alive()


class Interrupting:
    """Its first pickling, or else unpickling, in this process is interrupted."""

    armed = False

    @classmethod
    def strike(cls):
        if cls.armed:
            cls.armed = False
            raise Alarm

    def __getstate__(self):
        self.strike()
        return {"not": "empty"}

    def __setstate__(self, state):
        self.strike()


def test_an_interrupt_inside_pickling_is_not_blamed_on_the_value(make):
    envs = make(FaultyEnv)
    envs.set_attr("value", Interrupting())
    data = pickling.dumps(Interrupting())
    for use in (
        lambda: envs.set_attr("value", Interrupting()),
        lambda: envs.get_attr("value"),
        lambda: pickling.dumps(Interrupting()),
        lambda: pickling.loads(data, "info"),
    ):
        Interrupting.armed = True
        with pytest.raises(Alarm):
            use()
