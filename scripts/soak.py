"""Strike pools with mixed faults at random moments, and check every row: python scripts/soak.py

The seed fixes the faults, their targets and their delays. Where exactly each lands is up to the scheduler.
With --spares, each env has a worker, and some faults aim at spares and takeovers.
With --model, it runs random uses of a pool against a serial model instead, until as many faults have struck.
"""

import argparse
import contextlib
import ctypes
import gc
import json
import logging
import os
import random
import signal
import sys
import threading
import time
import uuid
from collections import Counter
from pathlib import Path

import gymnasium
import numpy as np
import psutil

import vecenv
from vecenv.guest.context import quietly
from vecenv.testing import FaultyEnv, SimulatorEnv

ENVS, WORKERS, LENGTH, PADDING = 6, 4, 7, 20_000
# The slow ones, which wait for a deadline, are rarer.
WEIGHTS = {
    "sigkill": 20, "sigsegv": 10, "mid-restart": 15, "mid-write": 15, "raise": 15, "exit": 10,
    "hang": 3, "freeze": 2, "bloat": 3, "simulator": 2, "supervisor": 5,
}  # fmt: skip
SPARES, SPARE_WEIGHTS = 2, {"spare": 10, "takeover": 20, "several": 10}


class Mine:
    def __array__(self, *args, **kwargs):
        os.kill(os.getpid(), signal.SIGKILL)


class Twice(gymnasium.ObservationWrapper):
    """Shows each observation twice, so that a worker can die between writing the two."""

    age = 0  # the steps of all its instances, which is kept state
    _vecenv_unkept = "fuse", "ballast"

    def __init__(self, env, is_spare):
        super().__init__(env)
        self.observation_space = gymnasium.spaces.Tuple([env.observation_space] * 2)
        self.fuse, self.is_spare = -1, is_spare

    def reset(self, **options):
        result = super().reset(**options)
        if self.is_spare:  # its first reset is no row's
            self.is_spare, self.unwrapped.resets = False, 0
        return result

    def step(self, action):
        self.age += 1
        return *super().step(action)[:4], {"age": self.age}

    def plant(self, fault, phase, after):
        if fault == "mid-write":
            self.fuse = after
        elif fault == "bloat":
            self.ballast = b"\1" * 200_000_000
        else:
            self.unwrapped.arm(fault, phase, after)

    def observation(self, observation):
        self.fuse -= 1
        return observation, Mine() if self.fuse == -1 else observation


class Oracle:
    """What one env must have produced, row by row."""

    def __init__(self, mode):
        self.mode, self.last, self.over, self.keys = mode, None, True, set()
        self.crash_rows = self.age = self.lost_states = 0
        self.rebuilt = False

    def check_age(self, age):
        """A snapshot may be some steps old, or of a step that was never delivered, but it is no other env's."""
        assert age == self.age + 1 or (self.rebuilt and age <= self.age + 2), f"age {age} after {self.age}"
        self.lost_states += age == 1 < self.age
        self.age, self.rebuilt = age, False

    def begin(self, obs):
        key, steps, total, resets = obs[:4].tolist()
        assert (steps, total) == (0, 0) and (obs[4:] == key).all(), f"not a first observation: {obs}"
        assert resets == 1 or resets == self.last[3] + 1, "a reset was lost or repeated"
        assert resets > 1 or key not in self.keys, "a rebuilt env replays an episode"
        self.keys.update([key] * (resets == 1))
        self.last, self.over, self.rebuilt = obs.copy(), False, self.rebuilt or resets == 1

    def step(self, action, obs, outcome, crashed, final):
        if self.over:
            assert outcome == (0, False, False) and not crashed, f"not a reset's row: {outcome}"
            return self.begin(obs)
        expected, wanted = self.last, (0, False, True)
        if not crashed:
            expected = self.last + 1
            expected[:4] = self.last[:4] + np.array([0, 1, action, 0])
            over, even = expected[1] == LENGTH, expected[0] % 2 == 0
            wanted = (expected[1] + action / 4, over and even, over and not even)
        self.crash_rows += crashed
        self.last, self.over = expected, wanted[1] or wanted[2]
        assert outcome == wanted, f"{outcome} is not {wanted}"
        assert (final is not None) == (self.over and self.mode == "same_step")
        assert all((half == expected).all() for half in final or [obs]), "a wrong observation"
        if final is not None:
            self.begin(obs)


class Striker:
    def __init__(self, envs, rng):
        self.envs, self.rng, self.timer = envs, rng, None

    def supervisor(self):
        found = [p for p in psutil.Process().children(recursive=True) if _name(p) == "vecenv-super"]
        return found[0] if found else None

    def strike(self, fault):
        rng = self.rng
        delay, pick = rng.uniform(0, 0.01), rng.random()
        if fault in ("mid-write", "raise", "exit", "hang", "bloat"):
            plan = fault, rng.choice(["step", "step", "reset"]), rng.randrange(3)
            with contextlib.suppress(vecenv.EnvError):  # an earlier fault may strike during the call
                self.envs.call("plant", *plan, env_ids=[int(pick * ENVS)])
        elif fault in SPARE_WEIGHTS:
            rows = [worker.pid for worker in self.envs.workers]
            self.timer = threading.Timer(delay, self._kill, [fault, rows, pick, rng.uniform(0, 0.01)])
            self.timer.start()
        else:
            self.timer = threading.Timer(delay, self._signal, [fault, pick, rng.uniform(0, 0.01)])
            self.timer.start()

    def _kill(self, fault, rows, pick, later):
        with contextlib.suppress(psutil.Error, AttributeError):
            workers = self.supervisor().children()
            spares = [process for process in workers if process.pid not in rows]
            others = [process for process in workers if process.pid in rows][int(pick * 3) :]
            for process in others[: {"spare": 0, "takeover": 1, "several": SPARES + 1}[fault]]:
                process.kill()
            time.sleep(later)
            for process in spares if fault != "several" else ():
                process.kill()

    def _signal(self, fault, pick, later):
        with contextlib.suppress(psutil.Error, IndexError, AttributeError):
            supervisor = self.supervisor()
            workers = supervisor.children()
            targets = {
                "supervisor": [supervisor],
                "simulator": [p for w in workers for p in w.children()],
            }.get(fault, workers)
            number = {"sigsegv": signal.SIGSEGV, "freeze": signal.SIGSTOP}.get(fault, signal.SIGKILL)
            targets[int(pick * len(targets))].send_signal(number)
            deadline = time.monotonic() + 1
            while fault == "mid-restart" and time.monotonic() < deadline:
                if successors := set(supervisor.children()) - set(workers):
                    time.sleep(later)
                    successors.pop().kill()
                    return


def _name(process):
    with contextlib.suppress(psutil.Error):
        return process.name()


def _holdings(process):
    gc.collect()
    # Or what the allocator has kept of large messages would pass for growth, by some megabytes.
    ctypes.CDLL(None).malloc_trim(0)
    return np.array([process.memory_info().rss, process.num_fds()])


def play(envs, oracles, actions, rng):
    """Receive some rows, check them, and send those envs on."""
    *result, ids = envs.recv(rng.choice([None, rng.randint(1, ENVS)]), timeout=120)
    rows = check(oracles, actions, rng, ids, *result)
    # Whole steps too, where no env is left running or finished.
    while (
        len(ids) == ENVS and rng.random() < 0.8 and not any(o.over and o.mode == "disabled" for o in oracles)
    ):
        rows += check(oracles, actions, rng, range(ENVS), *envs.step(actions))
    manual = np.isin(np.arange(ENVS), [e for e in ids if oracles[e].over and oracles[e].mode == "disabled"])
    if manual.any():
        envs.async_reset(options={"reset_mask": manual})
    envs.send(actions[ids[~manual[ids]]], ids[~manual[ids]])
    return rows


def check(oracles, actions, rng, ids, obs, reward, terminated, truncated, info):
    assert (obs[0] == obs[1]).all(), "a half-written row"
    for row, env in enumerate(ids):
        crashed, final = bool(info.get("crashed", [0] * ENVS)[row]), info.get("final_obs", [None] * ENVS)[row]
        ages = info["final_info"] if final is not None else info
        if ages.get("_age", [False] * ENVS)[row]:
            oracles[env].check_age(ages["age"][row])
        oracles[env].step(
            actions[env], obs[0][row], (reward[row], terminated[row], truncated[row]), crashed, final
        )
        actions[env] = rng.randrange(3)
    return len(ids)


def make_env(ctx):
    index = quietly(ctx, "index")  # or the pool would use no spare
    kind = [FaultyEnv, SimulatorEnv][index % 2]
    return Twice(kind(episode_length=LENGTH, padding=PADDING), is_spare=index >= ENVS)


def soak(mode, transport, faults, rng, spares):
    weights, dropped = {**WEIGHTS, **(SPARE_WEIGHTS if spares else {})}, []
    logger = logging.getLogger("vecenv")
    logger.filters = [lambda record: dropped.extend([1] * ("state is dropped" in record.getMessage()))]
    options = {
        "restart": vecenv.RestartPolicy(10**6, max_in_a_row=100, backoff=0, keep_attrs="age", spares=spares),
        "timeouts": vecenv.Timeouts(start=5, reset=2.5, step=2.5, close=1),
        "memory": vecenv.MemoryPolicy(hard_limit="180MB"),
    }
    with vecenv.make(
        make_env, ENVS, num_workers=ENVS if spares else WORKERS, autoreset_mode=mode, transport=transport,
        device=None, seed=rng.randrange(2**30), **options,
    ) as envs:  # fmt: skip
        striker, chooser = Striker(envs, rng), random.Random(rng.random())
        oracles, actions = [Oracle(mode) for _ in range(ENVS)], np.zeros(ENVS, int)
        envs.async_reset()
        rows, holdings, struck = 0, [], Counter()
        for count in range(faults):
            # The last supervisor must live long enough to show any growth.
            kinds = [kind for kind in weights if kind != "supervisor" or count < faults // 4]
            (fault,) = rng.choices(kinds, [weights[kind] for kind in kinds])
            struck[fault] += 1
            since = time.time()
            striker.strike(fault)
            while time.time() < since + 1 and not any(event.time > since for event in envs.events[-1:]):
                rows += play(envs, oracles, actions, chooser)
            if striker.timer is not None:
                striker.timer.join()
            for _ in range(rng.randrange(30)):
                rows += play(envs, oracles, actions, chooser)
            if count in (faults // 2, faults - 1):
                while None in [worker.pid for worker in envs.workers]:
                    rows += play(envs, oracles, actions, chooser)
                holdings.append([_holdings(psutil.Process()), _holdings(striker.supervisor())])
        for env, oracle in enumerate(oracles):
            assert oracle.crash_rows <= sum(env in event.env_ids for event in envs.events), (
                "a crash row with no cause"
            )
        assert sum(oracle.lost_states for oracle in oracles) <= len(dropped), "kept state was lost in silence"
        events = Counter(event.kind for event in envs.events)
    growth = np.subtract(holdings[1], holdings[0])
    # A worker that is between launches accounts for a few descriptors.
    assert (growth < [4 << 20, 8 + 3 * spares]).all(), f"growth in bytes and descriptors: {growth}"
    return {
        "mode": mode, "transport": transport, "faults": struck, "events": events, "rows": rows,
        "crash_rows": sum(oracle.crash_rows for oracle in oracles), "dropped_snapshots": len(dropped),
        "trainer_growth": growth[0].tolist(), "supervisor_growth": growth[1].tolist(),
    }  # fmt: skip


def orphans(mark):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            found += [process.pid] * (process.environ().get("VECENV_SOAK") == mark)
    return found


def soak_the_model(faults, transports, rng, replay):
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from scripts.model import machine

    tally = Counter()
    while machine.count_faults(tally) < faults:
        several = rng.random() < 0.3
        tally += machine.soak(several, transports, rng, replay) + Counter(pools_with_several_agents=several)
        print(json.dumps({"faults": machine.count_faults(tally), **tally}), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--model", action="store_true")
    parser.add_argument("--no-replay", action="store_true", help="with --model")
    parser.add_argument("--spares", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--transports", nargs="+", default=["shared_memory", "zmq"])
    arguments = parser.parse_args()
    os.environ["VECENV_SOAK"] = mark = uuid.uuid4().hex
    rng = random.Random(arguments.seed)
    if arguments.model:
        logging.getLogger("vecenv").setLevel(logging.ERROR)
        soak_the_model(arguments.faults, arguments.transports, rng, not arguments.no_replay)
        assert not orphans(mark), f"orphans: {orphans(mark)}"
        return
    runs = [
        (mode, transport)
        for mode in ("same_step", "next_step", "disabled")
        for transport in arguments.transports
    ]
    for i, (mode, transport) in enumerate(runs):
        faults = max(4, (arguments.faults + i) // len(runs))
        print(json.dumps(soak(mode, transport, faults, rng, SPARES * arguments.spares)), flush=True)
        assert not orphans(mark), f"orphans: {orphans(mark)}"


if __name__ == "__main__":
    main()
