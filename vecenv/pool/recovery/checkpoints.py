"""Taking a pool's checkpoint, loading one, and going on with its episodes."""

from __future__ import annotations

import base64
import pickle
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from vecenv.data import recording_files
from vecenv.data.descriptions import shapes_of
from vecenv.data.pickling import Pickled
from vecenv.data.recordings import Recording
from vecenv.data.snapshots import SavedState, Snapshot
from vecenv.errors import EnvError
from vecenv.pool.batch import Batch
from vecenv.pool.control.pending_call import PendingCall
from vecenv.pool.members import EnvRecord, ResetRequest, Resumption, derived_seed
from vecenv.pool.pool import Pool
from vecenv.pool.recovery.checkpoint_format import (
    FORMAT,
    NOT_SAVED,
    Checkpoint,
    episodes_of,
    read,
    samplers_of,
)
from vecenv.pool.recovery.incidents import HOW_TO_KEEP, lacks_effects
from vecenv.pool.states import Instance, State

# From an env that could be asked: its generators, and the seed that it has yet to use.
Answer = tuple[Snapshot, int | None]
Result = TypeVar("Result")


def save(pool: Pool, samplers: list[np.random.Generator]) -> dict[str, Any]:
    """`samplers` are the generators behind `sample_actions`."""
    pool.check_open()
    pool.end_dropped_evaluation()
    pool.finish_rollout()
    pool.catch_up()
    envs = pool.facts.objects
    call = PendingCall.of("checkpoint", [env.index for env in envs], pool.units)
    answers = pool.ask_survivors(call, pool.calls.ask_without_waiting_for_restarts)
    for name in {name for env in envs for name in env.unkept_calls}:
        pool.event_log.warn_once(f"A checkpoint {lacks_effects([name])}{HOW_TO_KEEP}")
    return pool.apply(_write, pool, answers, [sampler.bit_generator.state for sampler in samplers])


def _write(pool: Pool, answers: dict[int, Answer], samplers: list[dict[str, Any]]) -> dict[str, Any]:
    facts = pool.facts
    recordings = _recordings(pool)
    return {
        "format": FORMAT,
        "num_envs": len(facts.envs),
        "envs": [
            _entry(pool, env, answers.get(env.index), recordings.get(env.index)) for env in facts.objects
        ],
        "worker_restarts": [worker.restarts for worker in facts.workers],
        "stats": pool.counters.stats(),
        "samplers": _text(pickle.dumps(samplers)),
    }


def _recordings(pool: Pool) -> dict[int, Recording]:
    """Of the episodes under way that can be replayed."""
    facts = pool.facts
    playing = [
        env for env in facts.objects if facts.is_loaded or pool.states.of_env[env.index] != State.UNRESET
    ]
    if facts.settings.batched or facts.evaluating:
        return {}
    found = facts.journal.recordings([env.index for env in playing])
    return {
        index: recording
        for index, recording in found.items()
        if isinstance(recording, Recording) and pool.replays.refusal(facts.envs[index]) is None
    }


def _episode(recording: Recording | None) -> str | None:
    try:
        return None if recording is None else _text(recording_files.encode(recording))
    except TypeError:  # with `num_workers=0`, reset options need not be picklable
        return None


def _entry(pool: Pool, env: EnvRecord, answer: Answer | None, recording: Recording | None) -> dict[str, Any]:
    description = pool.descriptions.of_env[env.index]
    generators, next_seed = answer or ({}, env.first_seed)
    has_used_seed = pool.states.instances[env.index] == Instance.LIVE or env.resumption is not None
    if answer is None and has_used_seed:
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
        "reseeds": env.reseeds,
        "episode": _episode(recording),
    }


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def load(pool: Pool, given: Any, trust: bool, samplers: list[np.random.Generator]) -> None:
    """Nothing changes until the whole checkpoint has been checked."""
    pool.check_open()
    saved, unopened = read(given, pool.facts, trust)
    sampler_states = samplers_of(saved, len(samplers))
    episodes = episodes_of(saved, trust)
    pool.finish_rollout()
    _try_unpickling(pool, unopened)
    pool.uses += 1
    pool.end_rollout()
    pool.end_evaluation()
    pool.discard_results()
    pool.catch_up()  # for the snapshots of those steps
    pool.apply(_adopt, pool, saved, episodes)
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


def _adopt(pool: Pool, saved: Checkpoint, episodes: dict[int, Recording | str]) -> None:
    """Into the trainer's records, from which the envs then get it. No env is running."""
    facts = pool.facts
    options = {}
    for entry in saved.envs:
        env = facts.envs[entry.index]
        loaded = {one.name: Pickled.from_data(one.value) for one in entry.attributes}
        others = {name: value for name, value in env.kept.attributes.items() if name not in loaded}
        newer = frozenset(one.name for one in entry.attributes if one.newer)
        env.kept = SavedState({**others, **loaded}, entry.snapshot, newer)
        episode = episodes[entry.index]
        if isinstance(episode, Recording):
            episodes[entry.index] = replace(episode, attributes={**others, **episode.attributes})
        env.on_trial = False
        env.restarts = entry.restarts
        env.reseeds = entry.restarts if entry.reseeds is None else entry.reseeds
        facts.drop_resumption(env, "a checkpoint was loaded")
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
    facts.is_loaded = True
    for index, episode in episodes.items():
        facts.journal.adopt(facts.envs[index], episode)


def resume(pool: Pool, build: Callable[[Batch, list[bool]], Result]) -> Result:
    """What `build` makes of every env's row, and of which envs have gone on with their episodes."""
    pool.check_open()
    if not pool.facts.is_loaded:
        raise ValueError("resume() goes on from a checkpoint: call load_state_dict() just before it")
    env_ids = pool.states.everyone.env_ids
    resumptions: dict[int, Resumption] = {}
    pool.begin_reset(dict.fromkeys(env_ids, ResetRequest()), lambda: _order_replays(pool, resumptions))

    def with_outcomes(batch: Batch) -> Result:
        return build(batch, [env in resumptions and resumptions[env].has_caught_up for env in env_ids])

    return pool.end_reset(with_outcomes, env_ids, None)


def _order_replays(pool: Pool, resumptions: dict[int, Resumption]) -> None:
    """Each needs an instance that is built as the run's was, and that has none of the checkpoint's later state."""
    facts = pool.facts
    for index, recording in facts.journal.recordings([env.index for env in facts.objects]).items():
        env = facts.envs[index]
        reason = pool.replays.refusal(env, recording)
        if isinstance(recording, Recording) and reason is None:
            if recording.start.autoresets == facts.same_step:
                env.resumption = resumptions[index] = Resumption(recording, is_of_checkpoint=True)
                continue
            reason = "the checkpoint is of a pool with another autoreset_mode"
        if recording != NOT_SAVED:
            pool.event_log.warn_once(f"Env {index} begins a new episode, since {reason}.", reason)
    facts.request_rebuilds(resumptions)
