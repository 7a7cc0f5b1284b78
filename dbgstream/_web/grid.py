"""Shrinks a tensor to a picture in which no NaN or infinity is lost."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .._core.dtypes import Array
from .._core.errors import InvalidArgument, OutOfRange
from .._core.stats import magnitudes
from .._query.values import parse_index, take

_BLOCK = 1 << 18
_STRING_BYTES = 200


def picture(
    array: Array, box: str, axes: tuple[int | None, int | None], rows: int, columns: int
) -> dict[str, Any]:
    """`array[box]` in at most `rows` by `columns` cells, laid out along two of its axes.

    `text` has the exact values, when each cell is one element.
    """
    spans = _spans(box, array.shape)
    view = take(array, tuple(slice(*span) for span in spans))
    row_axis, column_axis = _display_axes(axes, array.ndim)
    while view.ndim < 2:
        view, spans = view[..., None], [*spans, (0, 1)]
    view = np.moveaxis(view, (row_axis, column_axis), (0, 1))
    view = view.squeeze(tuple(axis for axis in range(2, view.ndim) if view.shape[axis] == 1))
    row_edges, column_edges = edges(view.shape[0], rows), edges(view.shape[1], columns)
    cells = _shrink(view, row_edges, column_edges)
    return {
        "row_edges": row_edges + spans[row_axis][0],
        "column_edges": column_edges + spans[column_axis][0],
        "values": cells,
        "text": [list(map(exact, row)) for row in view] if view.shape == cells.shape else None,
    }


def exact(element: Any) -> str:
    """The shortest text that reads back as this element. A long string is cut."""
    if isinstance(element, bytes):
        more = "\N{HORIZONTAL ELLIPSIS}" if len(element) > _STRING_BYTES else ""
        return element[:_STRING_BYTES].decode(errors="backslashreplace") + more
    # ml_dtypes prints six digits, and NumPy rounds a float16's 65504 to 6.55e+04.
    is_narrow = isinstance(element, np.float16) or not isinstance(element, np.number | np.bool_)
    return str(element.item() if is_narrow else element)


def _spans(box: str, shape: tuple[int, ...]) -> list[tuple[int, int]]:
    index = parse_index(box)
    if len(index) > len(shape):
        raise OutOfRange(f"the box {box!r} has more axes than the shape {list(shape)}")
    spans = [(0, size) for size in shape]
    for axis, part in enumerate(index):
        if isinstance(part, int) and -shape[axis] <= part < shape[axis]:
            spans[axis] = part % shape[axis], part % shape[axis] + 1
        elif isinstance(part, int):
            raise OutOfRange(f"index {part} is past axis {axis}, of size {shape[axis]}")
        elif isinstance(part, slice) and part.step is None:
            spans[axis] = part.indices(shape[axis])[:2]
        else:
            raise InvalidArgument(f"a box has an index or start:stop for each axis, not {box!r}")
    return spans


def _display_axes(axes: tuple[int | None, int | None], rank: int) -> tuple[int, int]:
    row, column = axes
    if row is None and column is None:
        return (rank - 2, rank - 1) if rank >= 2 else (1, 0)
    if row is None or column is None or row == column or max(row, column) >= rank:
        raise InvalidArgument(f"row_axis and column_axis must be two different axes below {rank}")
    return row, column


def edges(size: int, most: int) -> Array:
    """Where each of at most `most` near-equal cells starts, and then `size`."""
    cells = min(size, most)
    return np.array([size * cell // max(cells, 1) for cell in range(cells + 1)])


def _as_real(array: Array) -> Array:
    """Real numbers that NumPy compares quickly: magnitudes of complex, lengths of strings."""
    if array.dtype == object:
        return np.fromiter(map(len, array.ravel()), np.int64).reshape(array.shape)
    if array.dtype.kind == "c":
        return magnitudes(array)
    if array.dtype.kind in "iu" or array.dtype == np.float64:
        return array
    return array.astype(np.float32, copy=False)


def _shrink(view: Array, row_edges: Array, column_edges: Array) -> Array:
    """For each cell of the first two axes, across all others: NaN if it holds one, else its
    element of largest magnitude."""
    shape = len(row_edges) - 1, len(column_edges) - 1
    high, low = np.full(shape, -np.inf), np.full(shape, np.inf)
    with np.errstate(all="ignore"):
        for row, column, block in _blocks(view, 0, 0) if view.size else ():
            real = _as_real(block)
            rows, row_starts = _cells(row_edges, row, block.shape[0])
            columns, column_starts = _cells(column_edges, column, block.shape[1])
            for fold, total in ((np.maximum, high), (np.minimum, low)):  # both keep NaN
                plane = fold.reduce(real, tuple(range(2, real.ndim))) if real.ndim > 2 else real
                part = fold.reduceat(fold.reduceat(plane, row_starts, 0), column_starts, 1)
                fold(total[rows, columns], part, out=total[rows, columns])
        return np.where(-low > high, low, high)


def _blocks(view: Array, row: int, column: int) -> Iterator[tuple[int, int, Array]]:
    """Pieces that fit the processor's cache, each with its place on the first two axes."""
    if view.size <= _BLOCK:
        yield row, column, view
        return
    axis = max(range(view.ndim), key=lambda a: (view.shape[a] > 1, abs(view.strides[a])))
    half = view.shape[axis] // 2
    first, second = np.split(view, [half], axis)
    yield from _blocks(first, row, column)
    yield from _blocks(second, row + half * (axis == 0), column + half * (axis == 1))


def _cells(cell_edges: Array, start: int, size: int) -> tuple[slice, Array]:
    """The cells that `size` elements from `start` fall in, and where each begins among them."""
    first = int(np.searchsorted(cell_edges, start, "right")) - 1
    stop = int(np.searchsorted(cell_edges, start + size, "left"))
    return slice(first, stop), np.maximum(cell_edges[first:stop] - start, 0)
