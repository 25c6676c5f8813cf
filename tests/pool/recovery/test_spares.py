"""A spare takes over a failed or recycled env's row."""

import math
import os
import sys

import pytest

import vecenv
from tests.envs import Echo, Levels, Runner
from tests.support import ROOT, assert_same, is_alive, kill, kinds, wait_for_spares, wait_until, zeros
from vecenv.guest.context import quietly
from vecenv.testing import FaultyEnv, SimulatorEnv
from vecenv.transport.messages import Completion, Exited, Prepared


def with_spares(count=1, **more):
    return vecenv.RestartPolicy(spares=count, backoff=0, **more)


def held_while(gate, who=lambda ctx: True):
    """A factory that cannot build while the file exists, so that only a spare can answer."""

    def factory(ctx):
        wait_until(lambda: not (gate.exists() and who(ctx)), timeout=300)
        return Levels(ctx=ctx, episode_length=3)

    return factory


@pytest.mark.parametrize("fault", ["kill", "raise"])
def test_rows_equal_those_after_a_rebuild_and_another_spare_follows(make, transport, mode, fault, tmp_path):
    options = {"seed": 0, "transport": transport, "autoreset_mode": mode}
    envs = make(held_while(gate := tmp_path / "gate"), 2, restart=with_spares(keep_attrs="level"), **options)
    plain = make(
        Levels, 2, env_kwargs={"episode_length": 3}, restart=with_spares(0, keep_attrs="level"), **options
    )

    def play(pool):
        pool.set_attr("episode_length", 4)
        pool.call("arm", fault, "step", 1, env_ids=[1])
        steps = [pool.step(zeros(2)) for _ in range(2)]
        assert steps[-1][4]["crashed"].tolist() == [False, True]
        steps.append(pool.reset() if mode == "disabled" else pool.step(zeros(2)))
        # The last column counts resets, and a spare has had one more.
        return [step[0][:, :3] for step in [*steps, pool.step(zeros(2))]], pool.get_attr("level")

    envs.reset(), plain.reset()
    (spare,), old = wait_for_spares(envs), envs.workers[1].pid
    gate.touch()
    assert_same(play(envs), play(plain))
    assert (envs.workers[1].pid, envs.workers[1].restarts, envs.get_attr("ctx")[1].index) == (spare, 1, 1)
    assert kinds(envs) == kinds(plain)
    assert envs.get_attr("episode_length") == (4, 4)
    gate.unlink()
    assert wait_for_spares(envs) != [spare]
    assert not is_alive(old)


def test_it_gets_the_rows_options_and_log(make, tmp_path):
    envs = make(
        Echo,
        2,
        wrappers=[Runner],
        restart=with_spares(replay=False),
        log_dir=tmp_path,
        env_vars=lambda i: {"I": i},
    )
    envs.set_reset_options({"hard": True}, [1])
    envs.reset()
    for expected in ("2", "1"):  # the next spare gets the variables that have come free
        wait_for_spares(envs)
        kill(envs.workers[1].pid)
        envs.step(zeros(2))
        assert envs.get_attr("options", [1]) == ([None, {"hard": True}],)
        assert envs.call("run", lambda env: print("hello") or os.environ["I"], env_ids=[1]) == (expected,)
    wait_until(lambda: (tmp_path / "worker-1.log").read_text().count("hello") == 2)


def test_a_recycling_waits_neither_for_a_start_nor_for_the_old_env_to_close(make, transport, tmp_path):
    gate = tmp_path / "gate"
    envs = make(
        held_while(gate), restart=with_spares(recycle_episodes=1, keep_attrs="level"), transport=transport
    )
    envs.reset()
    (spare,), old = wait_for_spares(envs), envs.workers[0].pid
    gate.touch()
    envs.call("arm", "hang", "close")
    obs, *_, info = [envs.step([0]) for _ in range(3)][-1]
    assert obs[0, 1] == 0
    assert info["final_obs"][0][1] == 3
    assert "crashed" not in info
    assert kinds(envs) == ["recycle"]
    assert envs.workers[0].pid == spare
    assert envs.get_attr("level") == (3,)
    kill(old)


def test_one_that_is_still_starting_holds_up_nothing(make, transport, tmp_path):
    (gate := tmp_path / "gate").touch()
    options = {"restart": with_spares(2), "transport": transport, "timeouts": vecenv.Timeouts(close=None)}
    envs = make(held_while(gate, lambda ctx: quietly(ctx, "index") >= 2), 2, **options)
    envs.reset(), envs.reset()
    kill(envs.workers[0].pid)
    assert envs.step(zeros(2))[4]["crashed"].tolist() == [True, False]
    assert [ctx.index for ctx in envs.get_attr("ctx")] == [0, 1]
    envs.close()


def unheard(envs):
    """The kinds of the messages that have arrived, and that no handler has seen yet."""
    poller = envs._pool._launcher.poller
    poller.serve(poller.wait(0))
    return [type(message) for _, message in poller.inbox]


def test_one_that_got_ready_while_the_trainer_was_away_is_used(make, tmp_path):
    class Telling(FaultyEnv):
        def reset(self, **options):
            (tmp_path / str(quietly(self.ctx, "index"))).write_text(str(os.getpid()))
            return super().reset(**options)

    envs = make(Telling, restart=with_spares())
    envs.reset()
    worker = envs.workers[0].pid
    (spare,) = envs._pool.facts.spares
    wait_until(lambda: spare.process.stage.name == "READY" or Prepared in unheard(envs))
    kill(worker)
    envs.step([0])
    assert envs.workers[0].pid == int((tmp_path / "1").read_text())


def test_a_worker_that_raises_and_then_dies_costs_one_spare(make):
    envs = make(FaultyEnv, restart=with_spares())
    envs.reset()
    (spare,) = wait_for_spares(envs)
    worker = envs.workers[0].pid
    envs.call("arm", "raise")
    envs._pool._waiter.look_at = math.inf  # so that the send hears nothing
    envs.send([0])
    wait_until(lambda: Completion in unheard(envs))
    kill(worker)
    wait_until(lambda: Exited in unheard(envs))
    envs._pool._launcher.poller.inbox.reverse()  # as when the supervisor's socket is read first
    assert envs.recv()[4]["crashed"][0]
    assert envs.workers[0].pid == spare
    assert wait_for_spares(envs) != [spare]
    assert kinds(envs) == ["exception"]


def test_more_failures_than_spares_and_the_death_of_a_spare(make, transport):
    envs = make(SimulatorEnv, 3, restart=with_spares(), transport=transport)
    envs.reset()
    (dead,) = wait_for_spares(envs)
    kill(dead)
    (spare,) = wait_for_spares(envs)
    assert not envs.events
    for worker in envs.workers:
        kill(worker.pid)
    assert envs.step(zeros(3))[4]["crashed"].all()
    assert envs.step(zeros(3))[1].tolist() == [1] * 3
    assert kinds(envs) == ["exit"] * 3
    assert spare in [worker.pid for worker in envs.workers]


def test_one_that_dies_in_its_takeover_costs_no_further_row(make, transport):
    def factory(ctx):
        return FaultyEnv("segfault" if quietly(ctx, "index") == 1 else None, "reset", 1)

    envs = make(factory, restart=with_spares(), transport=transport)
    envs.reset()
    wait_for_spares(envs)
    kill(envs.workers[0].pid)
    assert envs.step([0])[4]["crashed"][0]
    assert envs.step([0])[1][0] == 1
    assert kinds(envs) == ["exit"] * 2


@pytest.mark.parametrize(("fault", "phase"), [("bug", "init"), ("exit", "reset")])
def test_one_that_keeps_failing_is_given_up_with_a_warning(make, fault, phase, caplog):
    envs = make(lambda ctx: FaultyEnv(fault if quietly(ctx, "index") else None, phase), restart=with_spares())
    envs.reset()
    wait_until(lambda: envs.step([0]) and "given up" in caplog.text)
    assert caplog.text.count("A spare keeps failing") == 1
    assert not envs.events
    kill(envs.workers[0].pid)
    assert envs.step([0])[4]["crashed"][0]


def by_index(ctx):
    return FaultyEnv(episode_length=5 + ctx.index)


@pytest.mark.parametrize("elsewhere", [False, True])
def test_one_that_has_read_its_index_serves_no_row(make, caplog, elsewhere):
    factory = by_index
    if elsewhere:
        factory = vecenv.external_env(f"{__name__}:by_index", sys.executable, {"PYTHONPATH": str(ROOT)})
    envs = make(factory, 2, restart=with_spares())
    envs.reset()
    wait_until(lambda: envs.stats() and "The env reads ctx.index" in caplog.text)
    kill(envs.workers[1].pid)
    envs.step(zeros(2))
    assert envs.get_attr("episode_length") == (5, 6)


def test_they_wait_for_memory_and_are_the_first_to_go(make, caplog):
    options = {"env_kwargs": {"memory": "100MB"}, "restart": with_spares(), "wrappers": [Runner]}
    tight = make(FaultyEnv, memory=vecenv.MemoryPolicy(total_limit="200MB"), **options)
    tight.reset(), tight.step([0])
    assert "no memory for a spare" in caplog.text
    envs = make(FaultyEnv, memory=vecenv.MemoryPolicy(total_limit="330MB"), **options)
    envs.reset()
    (spare,) = wait_for_spares(envs)
    envs.call("run", lambda env: env._simulate(150_000_000))
    wait_until(lambda: envs.step([0]) and not is_alive(spare))
    assert not envs.events
    assert not tight.events


def test_what_spares_cannot_serve_is_refused(make):
    for arguments, text in [
        ({"env": FaultyEnv, "num_envs": 2, "num_workers": 1}, "one env per worker"),
        ({"env": FaultyEnv, "num_workers": 0}, "one env per worker"),
        ({"env": [FaultyEnv, SimulatorEnv]}, "one factory"),
        ({"env": FaultyEnv, "env_kwargs": [{}, {"padding": 0}]}, "one env_kwargs"),
        ({"env": "CartPole-v1", "batched": True}, "batched"),
    ]:
        with pytest.raises(ValueError, match=text):
            make(restart=with_spares(), **arguments)
    assert len(make([lambda: FaultyEnv() for _ in range(9)], restart=with_spares()).workers) == 9
