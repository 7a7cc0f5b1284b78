from itertools import pairwise

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from dbgstream import InvalidArgument, OutOfRange
from dbgstream._web import grid

DEFAULT = (None, None)


def worst(block):
    """The slow way: NaN, else the element of largest magnitude, positive on a tie."""
    items = block.astype(float).ravel().tolist()
    return np.nan if np.isnan(items).any() else max(items, key=lambda x: (abs(x), x))


@given(st.data())
def test_every_cell_is_the_worst_of_its_elements(data):
    array = data.draw(arrays.arrays("float32", arrays.array_shapes(min_dims=2, max_dims=4)))
    axes = tuple(data.draw(st.permutations(range(array.ndim)))[:2])
    size = data.draw(st.tuples(st.integers(1, 5), st.integers(1, 5)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grid, "_BLOCK", data.draw(st.integers(1, 30)))
        picture = grid.picture(array, "", axes, *size)
    laid_out = np.moveaxis(array, axes, (0, 1))
    rows, columns = picture["row_edges"], picture["column_edges"]
    assert (rows[0], columns[0], rows[-1], columns[-1]) == (0, 0, *laid_out.shape[:2])
    expected = [
        [worst(laid_out[top:bottom, left:right]) for left, right in pairwise(columns)]
        for top, bottom in pairwise(rows)
    ]
    np.testing.assert_array_equal(picture["values"], expected)


@pytest.mark.parametrize("shape", [(3_000_001,), (1500, 2001), (7, 11, 200, 201)])
@pytest.mark.parametrize("dtype", ["float32", ml_dtypes.bfloat16])
def test_one_nan_among_millions_shows(shape, dtype):
    array = np.ones(shape, dtype)
    array.flat[0], array.flat[-1], array.flat[-2] = -np.inf, np.nan, np.inf
    values = grid.picture(array, "", DEFAULT, 16, 16)["values"]
    assert np.isnan(values[-1, -1]) and values[0, 0] == -np.inf
    assert (values.ravel()[1:-1] == 1).all()


@pytest.mark.parametrize(
    ("array", "text", "values"),
    [
        (np.array(0.1, "float32"), [["0.1"]], [[np.float32(0.1)]]),
        (np.array([2**63 - 1, -(2**63)]), [[str(2**63 - 1), str(-(2**63))]], [[2**63, -(2**63)]]),
        (np.array([1 / 3], ml_dtypes.bfloat16), [["0.333984375"]], [[0.333984375]]),
        (np.array([-7], ml_dtypes.int4), [["-7"]], [[-7]]),
        (np.array([[True], [False]]), [["True"], ["False"]], [[1], [0]]),
        (np.array([3 - 4j], "complex64"), [["(3-4j)"]], [[5]]),
        (np.array([b"<b>\xff", b""], object), [["<b>\\xff", ""]], [[4, 0]]),
        (np.zeros((0, 3)), [], []),
    ],
)
def test_single_elements_come_with_their_exact_text(array, text, values):
    picture = grid.picture(array, "", DEFAULT, 8, 8)
    assert (picture["text"], picture["values"].tolist()) == (text, values)


def test_a_box_chooses_the_slice_and_edges_count_from_the_whole_tensor():
    array = np.arange(120.0).reshape(2, 3, 4, 5)
    picture = grid.picture(array, " [-1, 1:, 2, 1:4] ", (3, 1), 8, 8)
    assert picture["values"].tolist() == array[-1, 1:, 2, 1:4].T.tolist()
    assert picture["row_edges"].tolist() == [1, 2, 3, 4]
    assert picture["column_edges"].tolist() == [1, 2, 3]
    assert grid.picture(array, "", DEFAULT, 8, 8)["text"] is None  # two axes are folded


@pytest.mark.parametrize(
    ("box", "axes", "error"),
    [
        ("2", DEFAULT, OutOfRange),
        ("0, 0, 0", DEFAULT, OutOfRange),
        ("::2", DEFAULT, InvalidArgument),
        ("x", DEFAULT, InvalidArgument),
        ("", (1, 1), InvalidArgument),
        ("", (0, 2), InvalidArgument),
        ("", (0, None), InvalidArgument),
    ],
)
def test_a_bad_slice_is_refused(box, axes, error):
    with pytest.raises(error):
        grid.picture(np.zeros((2, 2)), box, axes, 8, 8)
