"""A digest shows any change to what a row tells, and no change to what it does not."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from vecenv.data.buffers import COMMON_COLUMNS, VIEW, Buffers, Column
from vecenv.data.digests import RowDigests


def agents(slots, dtype="float32", size=3):
    columns = {
        **COMMON_COLUMNS,
        "live": Column(VIEW, "bool", (slots,), label="present"),
        "obs": Column(VIEW, dtype, (slots, size), label="obs", shown_by=("live",)),
    }
    return Buffers(columns, 1)


def digest(buffers):
    digests = RowDigests(buffers)
    of_row = digests.of([tap() for tap in digests.taps(slice(0, 1))])
    return {name: values.item() for name, values in of_row.items()}, digests.whole(0)


@given(st.sampled_from(["uint8", "int16", "float32", "float64"]), st.sampled_from([1, 7, 3000]), st.data())
def test_any_flipped_bits_show(dtype, size, data):
    buffers = agents(2, dtype, size)
    buffers.arrays["live"][0] = True
    row = buffers.arrays["obs"][0].reshape(-1).view(np.uint8)
    row[:] = np.random.default_rng(0).integers(256, size=len(row))
    before = digest(buffers)
    for place in data.draw(st.lists(st.integers(0, 8 * len(row) - 1), min_size=1, max_size=4, unique=True)):
        row[place // 8] ^= 1 << place % 8
    assert digest(buffers) != before


def test_two_flipped_signs_and_two_swapped_values_show():
    buffers = agents(1, "float64")
    buffers.arrays["live"][0] = True
    seen = []
    for values in ([1, 2, 3], [-1, -2, 3], [2, 1, 3]):
        buffers.arrays["obs"][0, 0] = values
        seen.append(digest(buffers)[0]["obs"])
    assert len(set(seen)) == 3


@given(st.sampled_from([3, 3000]))
def test_empty_slots_count_for_nothing_whatever_is_left_in_them(size):
    narrow, wide = agents(1, size=size), agents(4, size=size)
    wide.arrays["obs"][0] = 9
    for buffers in (narrow, wide):
        buffers.arrays["live"][0, 0] = True
        buffers.arrays["obs"][0, 0] = np.arange(size)
    assert digest(narrow) == digest(wide)
