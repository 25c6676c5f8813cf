import collections
import enum
import os
import pathlib
import pickletools
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tests.support import ROOT, assert_same, other_python, run
from vecenv.guest.wire import CannotCross, Wire


def across(value):
    wire = Wire(*os.pipe())
    parts = wire.encode([value])
    assert not {"GLOBAL", "STACK_GLOBAL"} & {code.name for code, *_ in pickletools.genops(parts[1])}
    (sender := threading.Thread(target=wire.send, args=[parts])).start()
    try:
        return wire.receive()[0]
    finally:
        sender.join()
        wire.close()


SHAPES = arrays.array_shapes(min_dims=0, min_side=0) | st.just((70, 130))
DTYPES = arrays.scalar_dtypes() | arrays.unicode_string_dtypes() | arrays.byte_string_dtypes()
LEAVES = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | st.complex_numbers()
    | arrays.arrays(DTYPES, SHAPES).map(np.transpose)
    | arrays.scalar_dtypes().flatmap(arrays.from_dtype)
)  # fmt: skip
VALUES = st.recursive(
    LEAVES,
    lambda part: st.lists(part) | st.tuples(part, part) | st.dictionaries(st.text(), part),
    max_leaves=6,
)


@settings(max_examples=150)
@given(VALUES)
def test_plain_data_and_arrays_arrive_as_they_are(value):
    assert_same(across(value), value)


def test_rarer_values():
    class Side(str, enum.Enum):
        LEFT = "left"

    records = np.array([(1, [2.5, 3])], [("a", "u1"), ("b", "f4", 2)])
    aligned = np.ones(2, np.dtype([("a", "u1"), ("b", "f8")], align=True))
    ragged = np.array([[1], [2, 3], None], object)
    for value in (
        records,
        records[0],
        aligned,
        ragged,
        np.str_(""),
        np.str_("é"),
        {1, 2},
        pathlib.Path("a/b"),
        bytearray(b"a"),
        range(3),
    ):
        assert_same(across(value), value)
    assert across(collections.deque([1], 5)).maxlen == 5
    assert across(np.zeros(9000)).flags.writeable
    assert_same(
        across([Side.LEFT, collections.defaultdict(int, a=1), {"k": 0}.keys()]), ["left", {"a": 1}, ["k"]]
    )
    for generator in (np.random.default_rng(1), np.random.RandomState(1)):
        assert across(generator).random() == generator.random()


def test_what_would_arrive_changed_is_refused():
    cycle = collections.OrderedDict()
    cycle["me"] = cycle
    for value in (np.ma.masked_equal([1, 2], 2), cycle, print, np.array([object()])):
        with pytest.raises(CannotCross):
            across(value)


def test_the_whole_package_imports_in_python_3_7_with_numpy_alone():
    modules = [f"vecenv.guest.{path.stem}" for path in (ROOT / "vecenv/guest").glob("[a-z]*.py")]
    program = f"import sys, {', '.join(modules)}; print(sys.version_info[:2])"
    assert run(other_python("numpy-only"), "-c", program).stdout == "(3, 7)\n"
