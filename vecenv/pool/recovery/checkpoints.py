"""Taking a pool's checkpoint, and loading one."""

from __future__ import annotations

import base64
import pickle
from typing import Any

import numpy as np

from vecenv.data.pickling import Pickled
from vecenv.data.snapshots import SavedState, Snapshot
from vecenv.errors import EnvError
from vecenv.pool.control.pending_call import PendingCall
from vecenv.pool.members import EnvRecord, derived_seed
from vecenv.pool.pool import Pool
from vecenv.pool.recovery.checkpoint_format import FORMAT, Checkpoint, read, samplers_of, shapes_of
from vecenv.pool.recovery.restarts import HOW_TO_KEEP, lacks_effects
from vecenv.pool.states import Instance

# From an env that could be asked: its generators, and the seed that it has yet to use.
Answer = tuple[Snapshot, int | None]


def save(pool: Pool, samplers: list[np.random.Generator]) -> dict[str, Any]:
    """`samplers` are the generators behind `sample_actions`."""
    pool.check_open()
    pool.catch_up()
    envs = pool.facts.objects
    call = PendingCall.of("checkpoint", [env.index for env in envs], pool.units)
    answers = pool.ask_survivors(call, pool.calls.ask_without_waiting_for_restarts)
    for name in {name for env in envs for name in env.unkept_calls}:
        pool.event_log.warn_once(f"A checkpoint {lacks_effects([name])}{HOW_TO_KEEP}")
    return pool.apply(_write, pool, answers, [sampler.bit_generator.state for sampler in samplers])


def _write(pool: Pool, answers: dict[int, Answer], samplers: list[dict[str, Any]]) -> dict[str, Any]:
    facts = pool.facts
    return {
        "format": FORMAT,
        "num_envs": len(facts.envs),
        "envs": [_entry(pool, env, answers.get(env.index)) for env in facts.objects],
        "worker_restarts": [worker.restarts for worker in facts.workers],
        "stats": pool.counters.stats(),
        "samplers": _text(pickle.dumps(samplers)),
    }


def _entry(pool: Pool, env: EnvRecord, answer: Answer | None) -> dict[str, Any]:
    description = pool.descriptions.of_env[env.index]
    generators, next_seed = answer or ({}, env.first_seed)
    if answer is None and pool.states.instances[env.index] == Instance.LIVE:  # it has used that seed
        next_seed = derived_seed(env.latest_seed, env.index, env.restarts, pool.counters.steps + 1)
    attributes = [
        {"name": name, "value": _text(value.data), "newer": name in env.kept.newer}
        for name, value in env.kept.attributes.items()
    ]
    return {
        "index": env.index,
        "name": description.name,
        "shapes": shapes_of(description),
        "snapshot": {key: _text(part) for key, part in {**env.kept.snapshot, **generators}.items()},
        "attributes": attributes,
        "options": None if env.options is None else _text(env.options.data),
        "restarts": env.restarts,
        "latest_seed": env.latest_seed,
        "next_seed": next_seed,
    }


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def load(pool: Pool, given: Any, trust: bool, samplers: list[np.random.Generator]) -> None:
    """Nothing changes until the whole checkpoint has been checked."""
    pool.check_open()
    saved, unopened = read(given, pool.facts, trust)
    sampler_states = samplers_of(saved, len(samplers))
    _try_unpickling(pool, unopened)
    pool.uses += 1
    pool.end_evaluation()
    pool.discard_results()
    pool.catch_up()  # for the snapshots of those steps
    pool.apply(_adopt, pool, saved)
    for sampler, state in zip(samplers, sampler_states):
        sampler.bit_generator.state = state
    arguments = {
        env.index: Pickled(
            (env.kept, env.first_seed, env.ctx_seed), "the checkpoint", live=pool.settings.inline
        )
        for env in pool.facts.objects
    }
    call = PendingCall("resume", "load_state_dict", arguments, pool.units)
    resumed = pool.ask_survivors(call, pool.calls.ask_without_building)
    pool.apply(pool.facts.request_rebuilds, [env for env, in_place in resumed.items() if not in_place])


def _try_unpickling(pool: Pool, pickles: dict[int, list[bytes]]) -> None:
    """In the workers, which may have classes that the trainer lacks."""
    arguments = {env: Pickled(own, "the checkpoint") for env, own in pickles.items()}
    call = PendingCall("unpickle", "load_state_dict", arguments, pool.units)
    try:
        pool.ask_survivors(call, pool.calls.ask_without_building)
    except EnvError as error:
        problem = str(error).partition("\n")[0]
        raise ValueError(f"the checkpoint is damaged, or names what a worker lacks. {problem}") from error


def _adopt(pool: Pool, saved: Checkpoint) -> None:
    """Into the trainer's records, from which the envs then get it. No env is running."""
    facts = pool.facts
    options = {}
    for entry in saved.envs:
        env = facts.envs[entry.index]
        loaded = {one.name: Pickled.from_data(one.value) for one in entry.attributes}
        others = {name: value for name, value in env.kept.attributes.items() if name not in loaded}
        newer = frozenset(one.name for one in entry.attributes if one.newer)
        env.kept = SavedState({**others, **loaded}, entry.snapshot, newer)
        env.on_trial = False
        env.restarts = entry.restarts
        env.latest_seed = entry.latest_seed
        env.first_seed = entry.next_seed
        # With the seed that the run began with, an env would play its first episodes again.
        unused = derived_seed(entry.latest_seed, entry.index, entry.restarts, saved.stats.steps + 1)
        env.ctx_seed = unused if entry.next_seed is None else entry.next_seed
        options[entry.index] = None if entry.options is None else Pickled.from_data(entry.options)
    facts.set_options(options)
    if len(saved.worker_restarts) == len(facts.workers):
        for worker, restarts in zip(facts.workers, saved.worker_restarts):
            worker.restarts = restarts
    pool.counters.resume(saved.stats.model_dump())
    facts.errors.clear()
    facts.withdraw_all()
