"""Policies for the workers, and comparing whole rollouts. Workers get these by value, and import no torch for them."""

import dataclasses

import numpy as np

import vecenv
from tests.support import assert_same
from vecenv.data.spaces import to_numpy
from vecenv.nests import map_leaves

SCALE = 0


def idle(obs):
    return np.zeros(len(obs), np.int64)


def scaled(obs):
    return vecenv.PolicyOutput(idle(obs), scale=np.full(len(obs), SCALE))


def remembering(obs, hidden, env_ids, first):
    """Each env's action depends on all that it has seen in its episode."""
    obs, memory = map_leaves(lambda _, leaf: to_numpy(leaf), (obs, hidden["sum"]))
    memory = memory + (obs["b"][0] if isinstance(obs, dict) else obs[:, 0] % 7)
    actions = {"push": obs["a"] * 2, "pick": memory % 3} if isinstance(obs, dict) else memory % 3
    state = {"count": (hidden["count"][0] + 1,), "sum": memory}
    return vecenv.PolicyOutput(actions, hidden=state, seen=(first, {"ids": env_ids}))


def memory_for(count):
    return {"sum": np.arange(count, dtype=np.int64), "count": (np.ones((count, 2), np.float32),)}


def drawing(obs):
    count = len(obs["place"] if isinstance(obs, dict) else obs)
    return vecenv.PolicyOutput(np.random.randint(3, size=count), noise=np.random.randn(count))


def remembered(envs, where, steps=20, count=3, **options):
    """Some rollouts in a row, from a reset."""
    envs.reset()
    hidden = memory_for(envs.num_envs)
    batches = []
    for _ in range(count):
        inputs = "env_ids", "first"
        batches.append(envs.rollout(remembering, steps, inputs=inputs, hidden=hidden, where=where, **options))
        hidden = batches[-1].last_hidden
    return batches


def plain(value):
    """A rollout as dicts and arrays, with its episodes by env."""
    if dataclasses.is_dataclass(value):
        fields = {name: part for name, part in vars(value).items() if name != "_later"}
        for name in ("next_obs", "episodes"):
            if hasattr(value, name):
                fields[name] = getattr(value, name)
        if "episodes" in fields:
            fields["episodes"] = sorted(fields["episodes"], key=lambda episode: episode.env_id)
        value = fields
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    if hasattr(value, "requires_grad"):
        return str(value.dtype), str(value.device), to_numpy(value)
    return value


def assert_same_rollouts(ours, theirs):
    assert_same(plain(ours), plain(theirs))
