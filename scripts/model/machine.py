"""Random uses of a real pool, with kills, recyclings and interrupts, checked against the serial model.

Where a fault lands is up to the scheduler, so no rule has a precondition and nothing is shrunk: each
rule takes its draws, and makes of them whatever is legal at that moment.
"""

import contextlib
import functools
import os
import random
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import vecenv
from scripts.model.envs import OneAgent, SeveralAgents, choose
from scripts.model.serial import SerialEnv, multi_rows, rollout_rows, single_rows

COUNT = 4
MODES = "same_step", "next_step", "disabled"
LAYOUTS = (
    (1, None, 0),
    (2, None, 0),
    (4, None, 0),
    (4, 5, 0),
    (4, 20, 1),
)  # workers, episodes to a recycling, spares
NAMES = "agent", "p_0", "p_1", "p_2", "late_7"
some_envs = st.lists(st.integers(0, COUNT - 1), min_size=1, unique=True)
choices = st.integers(0, 2**30)
_UNEXCUSED = re.compile(
    "differed|failed after|could not|would|limit|not seen"
)  # reasons for not being resumed


def interrupted(work, at, error=KeyboardInterrupt):
    """Run `work`, with a real SIGINT at its `at`-th call or return. Returns whether it came to that.

    The handler raises `error`, which must reach the caller, unless Python drops it, as in a finalizer.
    """

    def handler(*_):
        raise error

    def count(frame, event, argument):
        left[0] -= frame.f_code is not interrupted.__code__
        if left[0] < 0:
            sys.setprofile(None)
            left.append(frame.f_code)
            signal.raise_signal(signal.SIGINT)

    left, dropped, before = [at], [], (signal.signal(signal.SIGINT, handler), sys.unraisablehook)
    try:
        sys.unraisablehook = dropped.append
        sys.setprofile(count)
        work()
    except error:
        pass
    else:
        assert left[0] >= 0 or dropped, f"an interrupt in {left[1]} was swallowed"
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, before[0])
        sys.unraisablehook = before[1]
    return left[0] < 0


class PoolMachine(RuleBasedStateMachine):
    def __init__(self, several, transports, tally, replay):
        super().__init__()
        self.several, self.transports, self.tally = several, transports, tally
        self.envs, self.faults = None, 0
        self.replay = replay
        self.traps = tempfile.TemporaryDirectory()
        self.events = {}

    @initialize(
        mode=st.sampled_from(MODES),
        layout=st.sampled_from(LAYOUTS),
        choice=choices,
    )
    def start(self, mode, layout, choice):
        workers, episodes, spares = layout
        restart = vecenv.RestartPolicy(
            10**6,
            window=1,
            max_in_a_row=200,  # a run may draw nothing but kills, and the pool must not give up
            backoff=0,
            recycle_episodes=episodes,
            spares=0 if self.several else spares,  # whose rosters depend on their rows
            replay=self.replay,
        )
        make, env = (vecenv.make_multi_agent, SeveralAgents) if self.several else (vecenv.make, OneAgent)
        transport = self.transports[choice % len(self.transports)]
        self.envs = make(
            env,
            COUNT,
            num_workers=workers,
            autoreset_mode=mode,
            restart=restart,
            transport=transport,
            device=None,
            seed=0,
            env_kwargs={"traps": self.traps.name},
        )
        self.envs.set_attr("index", list(range(COUNT)))
        self.tally[f"pools over {transport}"] += 1
        self.mode, self.models = mode, [SerialEnv(i, self.several, mode) for i in range(COUNT)]
        self.reset(choice)
        self.storm(choice)

    def teardown(self):
        if self.envs is None:
            return
        with self.traps, self.envs:
            self.envs.close()
            self._note_events()
        events = self.events.values()
        failures = [event for event in events if event.kind != "recycle"]
        assert len(failures) <= self.faults, "a failure that nobody planted"
        for i, model in enumerate(self.models):
            anew = [event for event in events if i in event.env_ids and i not in event.resumed]
            assert model.crash_rows <= sum(event.kind != "recycle" for event in anew), (
                "a crash row with no cause"
            )
            assert len(model.lineages) - 1 <= len(anew), "a new seed with no event"
        for event in failures if self.replay else ():
            assert not _UNEXCUSED.search(event.not_resumed or ""), event
        self.tally.update(event.kind for event in events)
        self.tally["crash_rows"] += sum(model.crash_rows for model in self.models)
        self.tally["resumed"] += sum(len(event.resumed) for event in events)

    def _note_events(self):
        """A pool keeps only its latest. One that is noted early is noted again with its outcome."""
        self.events.update(
            {(event.time, event.worker): event for event in self.envs._pool._incidents.events()}
        )

    def _rows(self, result):
        rows = multi_rows(result, self.envs.behavior_specs) if self.several else single_rows(*result[:5])
        self.tally["rows"] += len(rows)
        return rows

    def _pending(self):
        return [i for i, model in enumerate(self.models) if model.sent is not None]

    def _actions(self, env_ids, choice):
        """A batch for the pool, and the same by agent for each model."""
        drawn = np.random.default_rng(choice).integers(3, size=(len(env_ids), len(NAMES))).tolist()
        by_agent = [dict(zip(NAMES, row)) for row in drawn]
        return self._batch(by_agent), by_agent

    def _batch(self, by_agent):
        if not self.several:
            return [actions["agent"] for actions in by_agent]
        specs = self.envs.behavior_specs.items()
        return {b: [[row[n] for n in spec.agent_names.values()] for row in by_agent] for b, spec in specs}

    def _steppable(self, wanted):
        """Those that a send would take."""
        skips = self.mode != "disabled" or self.several
        return [i for i in wanted if self.models[i].sent is None and (skips or not self.models[i].ended)]

    def _check(self, result, env_ids):
        for env, row in zip(env_ids, self._rows(result), strict=True):
            self.models[env].receive(row)

    @rule(choice=choices, repeats=st.integers(1, 4))
    def step(self, choice, repeats):
        for turn in range(repeats):
            self.recv(None)
            if len(self._steppable(range(COUNT))) < COUNT:
                self.partial_reset([i for i, model in enumerate(self.models) if model.ended], None)
            batch, by_agent = self._actions(range(COUNT), choice + turn)
            for model, actions in zip(self.models, by_agent):
                model.send(actions)
            self._check(self.envs.step(batch), range(COUNT))

    @rule(
        choice=choices, steps=st.integers(1, 6), size=st.none() | st.integers(1, COUNT), fixed=st.booleans()
    )
    def rollout(self, choice, steps, size, fixed):
        if self.mode == "disabled":
            return
        self.recv(None)
        planned = [self._actions(range(COUNT), choice + t)[1] for t in range(steps)]
        ahead = [iter(column) for column in zip(*planned)]
        batch = self.envs.rollout(
            lambda seen, env_ids: self._batch([next(ahead[env]) for env in env_ids]),
            steps,
            inputs=("env_ids",),
            batch_size=size,
            reproducible=fixed,
        )
        self._check_rollout(batch, planned)

    @rule(choice=choices, steps=st.integers(1, 12))
    def rollout_in_workers(self, choice, steps):
        if self.mode == "disabled":
            return
        self.recv(None)
        batch = self.envs.rollout(functools.partial(choose, choice), steps, where="workers")
        chosen = choose(choice, batch.seen if self.several else batch.obs)
        planned = [[{} for _ in range(COUNT)] for _ in range(steps)]
        for behavior, spec in self.envs.behavior_specs.items():
            actions = chosen[behavior] if self.several else chosen[..., None]
            for t, env, slot in np.ndindex(actions.shape):
                planned[t][env][spec.agent_names[slot] if self.several else "agent"] = int(
                    actions[t, env, slot]
                )
        self.tally["rollouts in the workers"] += 1
        self._check_rollout(batch, planned)

    def _check_rollout(self, batch, planned):
        specs = self.envs.behavior_specs if self.several else None
        for t, by_agent in enumerate(planned):
            rows = rollout_rows(batch, t, self.mode == "same_step", specs)
            for model, actions, row, valid in zip(self.models, by_agent, rows, batch.valid[t], strict=True):
                assert valid == (not model.ended and not row.crashed)
                model.send(actions)
                model.receive(row)
        self.tally["rows"] += len(planned) * COUNT

    @rule(env_ids=some_envs, choice=choices)
    def send(self, env_ids, choice):
        self._send(self._steppable(env_ids), choice)

    def _send(self, env_ids, choice):
        batch, by_agent = self._actions(env_ids, choice)
        self.envs.send(batch, env_ids)
        for env, actions in zip(env_ids, by_agent):
            self.models[env].send(actions)

    @rule(size=st.none() | st.integers(1, COUNT))
    def recv(self, size):
        if pending := self._pending():
            size = size and min(size, len(pending))
            result = self.envs.recv(size, timeout=120)
            env_ids = (result.env_ids if self.several else result[5]).tolist()
            assert env_ids == pending if size is None else len(set(env_ids) & set(pending)) == size
            self._check(result, env_ids)

    @rule(choice=choices)
    def reset(self, choice):
        self.partial_reset(range(COUNT), choice)

    @rule(env_ids=some_envs, choice=st.none() | choices)
    def partial_reset(self, env_ids, choice):
        result = self.envs.reset(seed=choice, options={"reset_mask": np.isin(range(COUNT), env_ids)})
        rows = self._rows(result if self.several else (result[0], None, None, None, result[1]))
        for i, (model, row) in enumerate(zip(self.models, rows)):
            assert not row.rewards and (i in env_ids or not row.info)
            if i in env_ids:
                model.walk, model.crashed = model.after_its_step(), model.crashed and model.sent is None
                model.begin(row, None if choice is None else choice + i, model.level)
            elif model.sent is None:
                assert row.view == model.visible(model.walk, model.ended)

    @rule(env_ids=some_envs)
    def call(self, env_ids):
        for env, (lineage, *where) in zip(env_ids, self.envs.call("where", env_ids=env_ids)):
            walk = self.models[env].after_its_step()
            assert lineage != walk.lineage or where == [walk.key, walk.steps]
        assert self.envs.get_attr("level", env_ids) == tuple(self.models[env].level for env in env_ids)

    @rule(env_ids=some_envs, level=st.integers(0, 999))
    def set_attr(self, env_ids, level):
        self.envs.set_attr("level", level, env_ids)
        for env in env_ids:
            self.models[env].level = level

    @rule(choice=choices)
    def kill(self, choice):
        self.envs.stats()  # which lets the pool hear of its processes, and is quicker than `workers`
        processes = [worker.process for worker in self.envs._pool.facts.workers]
        if pids := [process.pid for process in processes if process and process.pid]:
            self.faults += 1
            with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
                victim = psutil.Process(pids[choice % len(pids)])
                os.kill(victim.pid, signal.SIGKILL)
                while victim.status() != psutil.STATUS_ZOMBIE:  # or a call might be its last words
                    time.sleep(0.0005)

    @rule(
        env=st.integers(0, COUNT - 1),
        how=st.sampled_from(["raise", "die"]),
        where=st.sampled_from(["step", "reset"]),
    )
    def arm(self, env, how, where):
        self.faults += 1
        self.envs.call("arm", f"{how} in {where}", env_ids=[env])

    @rule(
        env=st.integers(0, COUNT - 1),
        how=st.sampled_from(["raise", "die"]),
        where=st.sampled_from(["step", "reset"]),
    )
    def doom(self, env, how, where):
        """A failure that comes again in the replay."""
        self.faults += 2  # an instance that has given no row gets its seed once more
        self.envs.set_attr("doom", [(self.models[env].walk.lineage, f"{how} in {where}")], [env])

    @rule(call=st.integers(1, 3), choice=choices)
    def kill_twice(self, call, choice):
        """The second strikes the next instance in one of its first calls, which are most often a replay's."""
        trap = Path(self.traps.name, str(call))
        if not trap.exists():
            self.faults += 1
            self.tally["traps"] += 1
            trap.touch()
        self.kill(choice)

    @rule(choice=choices)
    def storm(self, choice, length=3):
        """Many faults in a row, which would take Hypothesis longer to draw than the pool to survive."""
        rng = random.Random(choice)
        for _ in range(length):
            env, where = rng.randrange(COUNT), rng.choice(["step", "step", "reset"])
            choice = rng.randrange(2**30)
            use = rng.choice(["step", "recv", "reset", "set_attr"])
            faults = {
                functools.partial(self.arm, env, "raise", where): 24,
                functools.partial(self.interrupt, use, rng.randrange(150), choice): 10,
                functools.partial(self.arm, env, "die", where): 1.5,
                functools.partial(self.kill, choice): 1,
                functools.partial(self.kill_twice, rng.randint(1, 3), choice): 1,
                functools.partial(self.doom, env, rng.choice(["raise", "raise", "die"]), where): 0.5,
            }
            if rng.random() < 0.3:
                self.send(rng.sample(range(COUNT), 2), choice)
            rng.choices(list(faults), faults.values())[0]()
            uses = {
                functools.partial(self.step, choice, 1): 10,
                functools.partial(self.set_attr, [env], rng.randrange(999)): 2,
                functools.partial(self.recv, 1): 1,
                functools.partial(self.call, [env]): 1,
                functools.partial(self.partial_reset, [env], rng.choice([None, choice])): 1,
                functools.partial(self.rollout, choice, 3, rng.randint(1, COUNT), False): 1,
                functools.partial(self.rollout_in_workers, choice, rng.randint(1, 9)): 4,
            }
            rng.choices(list(uses), uses.values())[0]()
        self._note_events()

    @rule(use=st.sampled_from(["step", "recv", "reset", "set_attr"]), at=st.integers(0, 150), choice=choices)
    def interrupt(self, use, at, choice):
        envs, env_ids = self.envs, self._steppable(range(COUNT))
        batch = self._actions(env_ids, choice)[0]

        def step():
            envs.send(batch, env_ids)
            return (env_ids or self._pending()) and envs.recv()

        work = {
            "step": step,
            "recv": lambda: [step(), envs.workers],
            "reset": envs.reset,
            "set_attr": lambda: envs.set_attr("level", choice),
        }[use]
        self.tally["interrupts"] += interrupted(work, at)
        for model, level in zip(self.models, envs.get_attr("level")):
            assert level == model.level or (use, level) == ("set_attr", choice)
            model.level, model.sent = level, None
        self.reset(choice)


def run(several, transports, examples, first_seed, steps=60, replay=True):
    """Returns counts of the rows that were checked, and of the events and interrupts that there were."""
    tally = Counter()
    options = settings(
        max_examples=examples, stateful_step_count=steps, phases=[Phase.generate], database=None, deadline=None,
        derandomize=False, suppress_health_check=list(HealthCheck),
    )  # fmt: skip
    machine = seed(first_seed)(lambda: PoolMachine(several, transports, tally, replay))
    run_state_machine_as_test(machine, settings=options)
    return tally


def soak(several, transports, rng, replay):
    """The tally of one pool that meets some hundreds of faults."""
    tally = Counter()
    machine = PoolMachine(several, transports, tally, replay)
    try:
        machine.start(rng.choice(MODES), rng.choice(LAYOUTS), rng.randrange(2**30))
        for _ in range(5):
            machine.storm(rng.randrange(2**30), 100)
    finally:
        machine.envs.close()
    machine.teardown()
    return tally


def count_faults(tally):
    """Those that really struck."""
    return sum(
        count for kind, count in tally.items() if kind in ("exit", "exception", "recycle", "interrupts")
    )
