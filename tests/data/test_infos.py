"""Numeric infos travel in the table's rows, and must come out as if they had not."""

import gymnasium
import numpy as np
from gymnasium.vector import SyncVectorEnv

from tests.support import assert_same, zeros
from vecenv.data.infos import summary
from vecenv.settings import parse_mode
from vecenv.testing import FaultyEnv

TYPES = float, int, bool, np.float16, np.float32, np.float64, np.int8, np.int32, np.int64, np.uint8, np.uint64


class Informed(gymnasium.Wrapper):
    """Its info is `tell(steps so far, a generator)`, in one dict that all envs of a process share."""

    shared = {}

    def __init__(self, env, tell):
        super().__init__(env)
        self.tell, self.steps = tell, 0

    def _info(self):
        self.shared.clear()
        self.shared.update(self.tell(self.steps, self.np_random))
        return self.shared

    def reset(self, **arguments):
        return self.env.reset(**arguments)[0], self._info()

    def step(self, action):
        self.steps += 1
        return *self.env.step(action)[:4], self._info()


def informed(tell, length=5):
    return lambda: Informed(FaultyEnv(episode_length=length), tell)


def changing(steps, rng):
    """Mostly the same keys in all envs, at times fewer, and new ones after every few steps."""
    chosen = [TYPES[(steps // 4 + i) % len(TYPES)] for i in range(steps // 4 % 6)]
    return {kind.__name__: kind(rng.random() * 100) for kind in chosen if rng.random() < 0.97}


def test_infos_of_changing_keys_and_types_equal_sync_vector_envs(make, transport, mode):
    ours = make(informed(changing), 3, num_workers=2, autoreset_mode=mode, transport=transport)
    theirs = SyncVectorEnv([lambda: Copied(informed(changing)())] * 3, autoreset_mode=parse_mode(mode))
    assert_same(ours.reset(seed=0), theirs.reset(seed=0))
    for step in range(300):
        expected = theirs.step(zeros(3))
        assert_same(ours.step(zeros(3)), expected)
        mask = (expected[2] | expected[3]) if mode == "disabled" else np.array([False, step % 23 == 0, False])
        if mask.any():
            assert_same(ours.reset(options={"reset_mask": mask}), theirs.reset(options={"reset_mask": mask}))


class Copied(gymnasium.Wrapper):
    """SyncVectorEnv would read a shared final info only after the reset has changed it."""

    def step(self, action):
        *result, info = self.env.step(action)
        return *result, dict(info)


def test_extreme_numbers_and_a_key_that_changes_its_type_come_through(make, transport):
    values = [
        2**63 - 1,
        2**63,
        -(2**63),
        2**70,
        3,
        0.5,
        np.uint64(2**64 - 1),
        np.uint64(1),
        np.float32("nan"),
    ]
    values += [np.float16(6e4), float("-inf"), True, 1, None, 1]
    envs = make(informed(lambda steps, _: {"key": values[steps - 1]}, 99), transport=transport)
    envs.reset()
    for value in values:
        column = envs.step([0])[4]["key"]
        assert repr(column.tolist()) == repr(np.array([value]).tolist())
        assert column.dtype == np.array([value]).dtype


def test_an_env_may_invent_keys_without_end(make, transport):
    envs = make(informed(lambda steps, _: {f"key{steps}": steps}, 999), 2, num_workers=1, transport=transport)
    envs.reset()
    for step in range(1, 400):
        expected = {f"key{step}": np.full(2, step), f"_key{step}": np.ones(2, bool)}
        assert_same(envs.step(zeros(2))[4], expected)


def test_first_ready_batches_get_their_own_envs_infos(make, transport):
    envs = make(informed(lambda steps, _: {"steps": steps}, 999), 3, transport=transport)
    envs.async_reset()
    for size in [1, 2, 3] * 10:
        obs, *_, info, ids = envs.recv(size)
        assert info["steps"].tolist() == obs[:, 1].tolist()
        assert info["_steps"].all()
        envs.send(zeros(size), ids)


def test_a_crash_row_repeats_no_earlier_info(make, transport, mode):
    factory = informed(lambda steps, _: {"steps": steps} if steps else {}, 999)
    envs = make(factory, 2, autoreset_mode=mode, transport=transport)
    envs.reset()
    for _ in range(3):
        envs.step(zeros(2))
    envs.call("arm", "kill", env_ids=[1])
    info = envs.step(zeros(2))[4]
    assert info["_steps"].tolist() == [True, False]
    assert not info.get("final_info")


def test_a_final_info_of_a_new_kind_survives_a_death_in_the_autoreset(make, transport):
    envs = make(informed(lambda steps, _: {"score": 1.5} if steps == 2 else {}, 2), transport=transport)
    envs.reset()
    envs.step([0])
    envs.call("arm", "segfault", "reset")
    info = envs.step([0])[4]
    assert info["final_info"]["score"].tolist() == [1.5]
    assert "crashed" not in info


def test_the_summary_of_an_info_that_contains_itself():
    info = {"score": np.float32(2)}
    info["again"] = info
    assert summary(info)["again"]["again"]["score"] == 2
