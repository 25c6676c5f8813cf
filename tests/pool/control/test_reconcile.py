"""The control loop's own promises."""

import ast
import sys

from tests.support import ROOT, kill, kinds, wait_until, zeros
from vecenv import RestartPolicy
from vecenv.pool.control.reconcile import Reconciler
from vecenv.testing import FaultyEnv


def test_running_it_again_changes_nothing_and_it_never_calls_itself(make, transport, mode, monkeypatch):
    original = Reconciler.reconcile
    repeats = []

    def twice(self):
        frame = sys._getframe(1)
        while frame is not None:
            assert frame.f_code is not original.__code__
            frame = frame.f_back
        original(self)
        facts = self._facts
        before = facts.queues.sequence, bytes(facts.states.of_env), bytes(facts.states.instances)
        facts.unsettle_all()
        original(self)
        after = facts.queues.sequence, bytes(facts.states.of_env), bytes(facts.states.instances)
        repeats.append(before == after)

    monkeypatch.setattr(Reconciler, "reconcile", twice)
    policy = RestartPolicy(recycle_episodes=2, backoff=0)
    options = {"restart": policy, "transport": transport, "autoreset_mode": mode}
    envs = make(FaultyEnv, 2, env_kwargs={"episode_length": 1}, **options)
    envs.reset()
    envs.call("arm", "raise", env_ids=[0])
    kill(envs.workers[1].pid)
    wait_until(lambda: envs.step(zeros(2)) and envs.reset() and kinds(envs).count("recycle") >= 2)
    assert {"exception", "exit"} <= set(kinds(envs))
    assert all(repeats)


def test_handlers_send_nothing():
    tree = ast.parse((ROOT / "vecenv/pool/control/handlers.py").read_text())
    used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    assert used.isdisjoint({"post", "send", "broadcast", "ask", "dismiss", "reconcile"})
