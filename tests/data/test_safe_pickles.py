"""Reading a pickle without running code."""

import collections
import os
import pathlib
import pickle
import random
import types

import cloudpickle
import numpy as np
import pytest
from gymnasium.wrappers.utils import RunningMeanStd

from tests.support import assert_same
from vecenv.data.safe_pickles import Untrusted, sanitized

ARRAY = np.arange(24.0).reshape(2, 3, 4)


def again(value, protocol=pickle.HIGHEST_PROTOCOL):
    return pickle.loads(sanitized(pickle.dumps(value, protocol)))


class Calls:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("protocol", [4, 5])
@pytest.mark.parametrize(
    "value",
    [
        {"a": [1, 2.5, None, True, "é", b"b", (1j,)], 2: {3}, 4: frozenset([5]), 6: range(3)},
        collections.OrderedDict(a=1),
        collections.defaultdict(list, a=[1]),
        collections.Counter("aab"),
        pathlib.Path("a/b"),
        types.SimpleNamespace(a=1),
        [ARRAY, ARRAY.T, ARRAY[:, ::2], ARRAY.transpose(1, 0, 2), ARRAY.astype(np.uint8), np.empty((0, 2))],
        [np.float32(1.5), np.bool_(True), np.str_("ab"), np.str_(""), np.array(3), np.array(["a", "bc"])],
        np.array([{"a": 1}, None], object),
        np.zeros(2, [("x", "f4", (2,)), ("name", "U3")]),
        np.array(["2020-01-01"], "M8[D]"),
    ],
)
def test_plain_data_and_arrays_are_read(value, protocol):
    assert_same(again(value, protocol), value)


def test_so_are_generators_and_statistics():
    for kind in (np.random.PCG64, np.random.MT19937, np.random.Philox, np.random.SFC64):
        generator = np.random.Generator(kind(3))
        assert again(generator).random() == generator.random()
    for generator in (np.random.RandomState(3), random.Random(3)):
        assert again(generator).random() == generator.random()
    statistics = RunningMeanStd(shape=(2,))
    statistics.update(ARRAY[0, :, :2])
    assert_same(vars(again(statistics)), vars(statistics))
    assert again(collections.deque([1], 5)).maxlen == 5
    assert again(ARRAY.astype(">f4")).tolist() == ARRAY.tolist()


def test_so_are_tensors():
    torch = pytest.importorskip("torch")
    weights = torch.nn.BatchNorm1d(2).state_dict()
    weights["view"] = torch.arange(12, dtype=torch.bfloat16).reshape(3, 4)[1:, ::2]
    weights["parameter"] = torch.nn.Parameter(torch.ones(2))
    for name, tensor in again(weights).items():
        assert type(tensor) is type(weights[name])
        assert tensor.equal(weights[name])


def test_nothing_else_runs(tmp_path):
    marker = tmp_path / "ran"
    attack = Calls(os.mkdir, (str(marker),))
    for value in (attack, [{"a": attack}], np.array([attack], object), lambda: None, Calls(eval, ("1",))):
        with pytest.raises(Untrusted):
            sanitized(cloudpickle.dumps(value))
    assert not marker.exists()


def test_nor_does_what_is_hidden_in_a_tensors_storage(tmp_path):
    torch = pytest.importorskip("torch")
    hidden = pickle.dumps(Calls(os.mkdir, (str(tmp_path / "ran"),)), 2)
    with pytest.raises(pickle.UnpicklingError):
        sanitized(pickle.dumps(Calls(torch.storage._load_from_bytes, (hidden,))))
    assert not (tmp_path / "ran").exists()


def test_bytes_cannot_pass_for_objects():
    with pytest.raises(TypeError):
        again(Calls(np.ndarray, ((1,), "O", b"12345678")))
    forged = Calls(np.dtype, ("O8", False, True), (3, "|", None, None, None, -1, -1, 0))
    assert again(forged).hasobject
    hiding = Calls(np.dtype, ("V8", False, True), (3, "|", None, ("a",), {"a": (np.dtype("O"), 0)}, 8, 1, 0))
    with pytest.raises(Untrusted):
        again(hiding)


def test_no_class_can_be_changed():
    change = b"cgymnasium.wrappers.utils\nRunningMeanStd\n(N}Vupdate\nNstb."
    with pytest.raises(Untrusted, match="RunningMeanStd"):
        sanitized(change)
    assert RunningMeanStd.update is not None
