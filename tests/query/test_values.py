import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as hnp

from dbgstream._core import edits
from dbgstream._core.errors import InvalidArgument, OutOfRange
from dbgstream._core.stats import summarize
from dbgstream._query import values

CUBE = np.arange(24).reshape(2, 3, 4)


@pytest.mark.parametrize(
    ("text", "index"),
    [
        ("[0, 1:3]", np.s_[0, 1:3]),
        (" 0 , 1 : 3 ", np.s_[0, 1:3]),
        ("[..., -1]", np.s_[..., -1]),
        ("[\N{HORIZONTAL ELLIPSIS}, \N{MINUS SIGN}1]", np.s_[..., -1]),
        ("[::-1,]", np.s_[::-1]),
        ("[1, 2, 3]", np.s_[1, 2, 3]),
        ("[]", np.s_[...]),
    ],
)
def test_slices_mean_what_they_do_in_numpy(text, index):
    part = values.take(CUBE, values.parse_index(text))
    np.testing.assert_array_equal(part, np.asarray(CUBE[index]), strict=True)


@pytest.mark.parametrize("text", ["[0", "[a]", "[1.5]", "[1:2:3:4]", "[0][1]", "[,]", "exit()"])
def test_unreadable_slices_are_refused(text):
    with pytest.raises(InvalidArgument, match="cannot read the slice"):
        values.parse_index(text)


@pytest.mark.parametrize("text", ["[2]", "[0,0,0,0]", "[::0]", "[...,...]", f"[{10**30}]"])
def test_impossible_slices_name_the_shape(text):
    with pytest.raises(OutOfRange, match=r"shape \[2, 3, 4\]"):
        values.take(CUBE, values.parse_index(text))


@pytest.mark.parametrize(
    ("text", "dtype", "expected"),
    [
        (" -1e4 ", "float32", np.float32(-1e4)),
        ("\N{MINUS SIGN}0.1", "bfloat16", ml_dtypes.bfloat16(-0.1)),
        ("NaN", "float16", np.float16("nan")),
        ("[-Inf, 2]", "float64", np.array([-np.inf, 2])),
        ("3.0", "int8", np.int8(3)),
        ("True", "bool", np.True_),
        ("1+2j", "complex64", np.complex64(1 + 2j)),
        (str(2**64 - 1), "uint64", np.uint64(2**64 - 1)),
        ("some text", "string", np.array(b"some text", object)),
    ],
)
def test_constants(text, dtype, expected):
    np.testing.assert_array_equal(values.parse_constant(text, dtype), expected, strict=True)


@pytest.mark.parametrize(
    ("text", "dtype"),
    [
        ("1e6", "float16"),
        ("1000", "float8_e4m3fn"),
        ("inf", "float8_e4m3fn"),
        ("100", "float4_e2m1fn"),
        ("1.5", "int32"),
        ("300", "uint8"),
        ("-1", "uint64"),
        ("9", "int4"),
        ("nan", "int64"),
        ("2", "bool"),
        ("1j", "float32"),
        (str(10**30), "int64"),
    ],
)
def test_a_constant_is_never_changed_to_fit(text, dtype):
    with pytest.raises(InvalidArgument, match=f"{dtype} cannot hold"):
        values.parse_constant(text, dtype)


@pytest.mark.parametrize("text", ["", "1,5", "1 000", "[1, [2]]", "open('x')", "'1'", "[" * 9999])
def test_unreadable_constants_are_refused(text):
    with pytest.raises(InvalidArgument, match="cannot read"):
        values.parse_constant(text, "float32")


@given(hnp.arrays(hnp.floating_dtypes(endianness="="), hnp.array_shapes(min_dims=0, min_side=0)))
def test_histogram_and_positions_account_for_every_element(array):
    array = array.T
    edges, counts = values.histogram(array, summarize(array), 8)
    finite = array[np.isfinite(array)].tolist()
    assert sum(counts) == len(finite)
    for low, high, count in zip(edges, edges[1:], counts, strict=False):
        assert count == sum(low <= x < high or x == high == edges[-1] for x in finite)
    bad = np.argwhere(~np.isfinite(array))
    assert values.nonfinite_positions(array, 3) == [tuple(row) for row in bad[:3].tolist()]
    box = [(axis.min(), axis.max() + 1) for axis in bad.T] if len(bad) else None
    assert values.nonfinite_box(array) == box


def test_positions_past_the_first_block():
    array = np.zeros((700, 1000), ml_dtypes.bfloat16)
    array[2, 7], array[650, 3] = np.nan, -np.inf
    assert values.nonfinite_positions(array, 5) == [(2, 7), (650, 3)]
    assert values.nonfinite_box(array) == [(2, 651), (3, 8)]
    fixed = values.replace_nonfinite(array, values.parse_constant("2", "bfloat16"))
    assert fixed.astype(float).sum() == 4
    assert np.isnan(array[2, 7])


def test_large_values_are_converted_and_mended_without_large_temporaries():
    wide = np.ones((2048, 2048))
    wide[-1, -1] = np.nan
    tracemalloc.start()
    try:
        narrow = edits.convert(wide, "float32")
        mended = values.replace_nonfinite(narrow.T, np.float32(2))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (mended[-1, -1], mended.sum(dtype=float)) == (2, wide.size + 1)
    assert peak < 2.1 * narrow.nbytes
    wide[-1, -2] = 1e99
    with pytest.raises(InvalidArgument, match=r"float32 cannot hold 1e\+99"):
        edits.convert(wide, "float32")


@pytest.mark.parametrize(
    ("dtype", "numbers"), [("uint64", [2**63 + 1, 1]), ("int64", [2**53 + 1, 1.0])]
)
def test_large_integers_of_a_list_stay_exact(dtype, numbers):
    assert values.parse_constant(str(numbers), dtype).tolist() == numbers
